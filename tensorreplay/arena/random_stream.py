"""Where samplers get their randomness."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import pins
from tensorreplay.arena.part import Part

_MASK = 2**63 - 1


class RandomStream(Part):
    """One seed per draw, from `generator` or else from torch's global generator.

    Kernels expand a seed into a whole batch. A child process inherits its parent's generator,
    so each one salts the seeds with its own number: different streams, and still repeatable.
    """

    _caches = ("_scratch",)
    _pin: pins.Pin | None = None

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
        if generator is None:
            # Drawn even if pinned, so that a save changes nothing for the rest of the program.
            seed: Any = scratch.random_().item()
            if pins.LIVE.data:  # type: ignore[attr-defined]
                pins.notice_draw(seed)
                generator = self._pinned()
        if generator is not None:
            seed = scratch.random_(generator=generator).item()
        return seed ^ self._salt

    def numpy_generator(self) -> np.random.Generator:
        """Return a NumPy generator for one draw."""
        return np.random.Generator(np.random.SFC64(self.seed()))

    def generator_on(self, device: torch.device) -> torch.Generator:
        """Return a generator for one draw with torch's own functions on `device`."""
        generator = self.generator
        if generator is not None and generator.device.type == device.type and not self._salt:
            return generator
        return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(self.seed())

    def _pinned(self) -> torch.Generator | None:
        return None if self._pin is None else self._pin.generator

    def _saved_state(self) -> dict[str, Any]:
        pinned = self.generator is None
        generator = self._pinned() if pinned else self.generator
        return {"generator": generator, "pinned": pinned, "salt": self._salt}

    def _load_state(self, state: Any, on_failure: Callable[[Callable[[], Any]], None]) -> None:
        saved, own = state["generator"], self.generator
        if not isinstance(saved, torch.Generator) or not 0 <= state["salt"] <= _MASK:
            raise ValueError("a random stream has no generator")
        on_failure(functools.partial(vars(self).update, {"_pin": None, **vars(self)}))
        self._salt = self._salt or int(state["salt"])  # Workers stay apart after loading.
        if own is None and state["pinned"]:
            self._pin = pins.Pin(saved)
        elif own is None:
            self.generator = saved
        elif own.device.type == saved.device.type:
            on_failure(functools.partial(own.set_state, own.get_state()))
            own.set_state(saved.get_state())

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


def pin(streams: Iterable[RandomStream]) -> None:
    """Make the streams that draw from the global generator draw from one copy of it."""
    pins.notice_seeding()
    loose = [each for each in streams if each.generator is None and each._pinned() is None]
    if loose:
        shared = pins.Pin.of_global_generator()
        for stream in loose:
            stream._pin = shared
