"""Where samplers get their randomness."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from tensorreplay.arena.part import Part

_MASK = 2**63 - 1


class RandomStream(Part):
    """One seed per draw, from `generator` or else from torch's global generator.

    Kernels expand a seed into a whole batch. A child process inherits its parent's generator,
    so each one salts the seeds with its own number: different streams, and still repeatable.
    """

    _caches = ("_scratch",)

    def __init__(self) -> None:
        self.generator: torch.Generator | None = None
        self._salt = 0
        self._children = 0
        self._bind()

    def _bind(self) -> None:
        self._scratch: torch.Tensor | None = None

    def seed(self) -> int:
        """Return the next 63-bit seed."""
        generator = self.generator
        if generator is not None and generator.device.type != "cpu":
            drawn = torch.randint(_MASK, (), generator=generator, device=generator.device)
            return int(drawn) ^ self._salt
        scratch = self._scratch
        if scratch is None:
            with torch.inference_mode(False):
                scratch = self._scratch = torch.zeros((), dtype=torch.int64, device="cpu")
        drawn = scratch.random_() if generator is None else scratch.random_(generator=generator)
        return drawn.item() ^ self._salt  # type: ignore[operator]

    def generator_on(self, device: torch.device) -> torch.Generator:
        """Return a generator for one draw with torch's own functions on `device`."""
        generator = self.generator
        if generator is not None and generator.device.type == device.type and not self._salt:
            return generator
        return torch.Generator(device).manual_seed(self.seed())

    def _child_salt(self) -> int:
        return ((self._salt * 31 + self._children) * 0x2545F4914F6CDD1D) & _MASK

    def _forked(self, child: bool) -> None:
        if not hasattr(self, "_salt"):
            return
        if child:
            self._salt, self._children = self._child_salt(), 0
        else:
            self._children += 1

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if get_spawning_popen() is not None:
            self._children += 1
            state.update(_salt=self._child_salt(), _children=0)
        return state
