"""A pool's own random numbers."""

from __future__ import annotations

import numpy as np

from tensorreplay.arena import Part

_KEY, _ROLLS = range(2)
_MASK = 2**64 - 1


class Dice(Part):
    """SplitMix64, from a key and a count of rolls.

    Those two numbers are all of its state, so a checkpoint holds it exactly, and the processes
    that share a pool take turns in one stream.
    """

    _caches = ("_state",)

    def __init__(self, seed: int, rank: int) -> None:
        self._bind()
        sequence = np.random.SeedSequence(seed & _MASK, spawn_key=[rank])
        self._state[_KEY] = int(sequence.generate_state(1, np.uint64)[0]) >> 1

    def _bind(self) -> None:
        self._state = self._arena.counters("state", 2)

    def roll(self, sides: int = 2**63) -> int:
        """Return a number below `sides`, uniformly."""
        state = self._state
        state[_ROLLS] = rolls = state[_ROLLS] + 1
        bits: int = (state[_KEY] + rolls * 0x9E3779B97F4A7C15) & _MASK
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
        return (bits ^ bits >> 31) % sides

    def take_over(self, other: Dice) -> None:
        """Go on from where `other` is."""
        self._state[:] = other._state
