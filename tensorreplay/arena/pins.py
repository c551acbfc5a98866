"""Exact resumption for streams that draw from torch's global generator.

Loading a buffer must not move the global generator. So a save pins each such stream to a
private copy of it, which the checkpoint records: from then on the saved and the loaded buffer
draw alike, whatever else uses random numbers. `torch.manual_seed` releases every pin.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

LIVE: weakref.WeakSet[Pin] = weakref.WeakSet()
_PLACE = slice(8, 24)
"""Where a generator's state says how far it is from its last seeding."""
_JUST_SEEDED = torch.Generator().manual_seed(0).get_state().numpy()[_PLACE].tobytes()
_known_seeding: int | None = None


class Pin:
    """A private generator that stands in for the global one, until it is released."""

    def __init__(self, generator: torch.Generator | None) -> None:
        notice_seeding()
        self.generator = generator
        if generator is not None:
            LIVE.add(self)

    @classmethod
    def of_global_generator(cls) -> Pin:
        """Return a pin that goes on as the global generator would have."""
        notice_seeding()
        generator = torch.Generator().set_state(torch.default_generator.get_state())
        taken = {_spelled(pin.generator) for pin in list(LIVE) if pin.generator is not None}
        # Two buffers that are saved one after the other must not draw alike from then on.
        while _spelled(generator) in taken:
            generator.manual_seed(int(torch.randint(2**62, (), generator=generator, device="cpu")))
        return cls(generator)

    def __reduce__(self) -> tuple[Any, ...]:
        notice_seeding()
        return Pin, (self.generator,)


def notice_seeding() -> None:
    """Release every pin if the global generator has been seeded, and not used since."""
    global _known_seeding
    generator = torch.default_generator
    fresh = generator.get_state().numpy()[_PLACE].tobytes() == _JUST_SEEDED
    seeding = generator.initial_seed() if fresh else None
    if fresh and seeding != _known_seeding:
        _release()
    _known_seeding = seeding


def notice_draw(drawn: int) -> None:
    """Do the same, at a fraction of the cost, given an int64 just drawn from that generator."""
    global _known_seeding
    seeding = torch.default_generator.initial_seed()
    if drawn == _first_draw(seeding) and seeding != _known_seeding:
        _release()
    _known_seeding = None


@functools.lru_cache(maxsize=1)
def _first_draw(seeding: int) -> int:
    scratch = torch.zeros((), dtype=torch.int64, device="cpu")
    return int(scratch.random_(generator=torch.Generator().manual_seed(seeding)))


def _release() -> None:
    for pin in list(LIVE):
        pin.generator = None
    LIVE.clear()


def _spelled(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()
