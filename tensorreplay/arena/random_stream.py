"""Where samplers get their randomness."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar

import numpy as np
import torch

from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.arena.part import Part

_MASK = 2**63 - 1
LIVE: weakref.WeakSet[Pin] = weakref.WeakSet()
_PLACE = slice(8, 24)
"""Where a generator's state says how far it is from its last seeding."""
_JUST_SEEDED = torch.Generator().manual_seed(0).get_state().numpy()[_PLACE].tobytes()
_known_seeding: int | None = None


class RandomStream(Part):
    """One seed per draw, from `generator` or else from torch's global generator.

    Kernels expand a seed into a whole batch. A child process inherits its parent's generator,
    so each one salts the seeds with its own number: different streams, and still repeatable.
    """

    _caches = ("_scratch", "_seeded")
    _renamed: ClassVar[dict[str, str]] = {"_salt": "salt"}
    _pin: Pin | None = None
    generator: torch.Generator | None = None
    salt = _children = 0

    def __init__(self) -> None:
        self._bind()

    def _bind(self) -> None:
        self._scratch: torch.Tensor | None = None
        self._seeded: dict[torch.device, torch.Generator] = {}

    def seed(self) -> int:
        """Return the next 63-bit seed."""
        generator = self.generator
        if generator is not None and generator.device.type != "cpu":
            drawn = torch.randint(_MASK, (), generator=generator, device=generator.device)
            return int(drawn) ^ self.salt
        scratch = self._scratch
        if scratch is None:
            with for_keeps():
                scratch = self._scratch = torch.zeros((), dtype=torch.int64, device="cpu")
        if generator is None:
            # Drawn even if pinned, so that a save changes nothing for the rest of the program.
            seed: Any = scratch.random_().item()
            if LIVE.data:  # type: ignore[attr-defined]
                notice_draw(seed)
                generator = self._pinned()
        if generator is not None:
            seed = scratch.random_(generator=generator).item()
        return seed ^ self.salt

    def numpy_generator(self) -> np.random.Generator:
        """Return a NumPy generator for one draw."""
        return np.random.Generator(np.random.SFC64(self.seed()))

    def generator_on(self, device: torch.device) -> torch.Generator:
        """Return a generator for one draw with torch's own functions on `device`."""
        generator = self.generator
        if generator is not None and generator.device.type == device.type and not self.salt:
            return generator
        generator = self._seeded.get(device)
        if generator is None:
            generator = torch.Generator("cpu" if device.type == "meta" else device)
            self._seeded[device] = generator
        return generator.manual_seed(self.seed())

    def bookmark(self) -> Callable[[], object]:
        """Return what takes back the draws that are made from now on."""
        generators = [self.generator or torch.default_generator, self._pinned()]
        states = [(each, each.get_state()) for each in generators if each is not None]
        return lambda: [each.set_state(state) for each, state in states]

    @classmethod
    def pin(cls, streams: Iterable[RandomStream]) -> None:
        """Make the streams that draw from the global generator draw from one copy of it."""
        notice_seeding()
        loose = [each for each in streams if each.generator is None and not cls._pinned(each)]
        shared = Pin.of_global_generator() if loose else None
        for stream in loose:
            vars(stream)["_pin"] = shared

    def _pinned(self) -> torch.Generator | None:
        return None if self._pin is None else self._pin.generator

    def _saved_state(self) -> dict[str, Any]:
        pinned = self.generator is None
        generator = self._pinned() if pinned else self.generator
        return {"generator": generator, "pinned": pinned, "salt": self.salt}

    def _load_state(self, state: Any, on_failure: Callable[[Callable[[], Any]], None]) -> None:
        saved, own = state["generator"], self.generator
        if not isinstance(saved, torch.Generator) or not 0 <= state["salt"] <= _MASK:
            raise ValueError("a random stream has no generator")
        on_failure(
            functools.partial(
                vars(self).update, {"_pin": None, "salt": 0, "generator": None, **vars(self)}
            )
        )
        self.salt = self.salt or int(state["salt"])  # Workers stay apart after loading.
        if own is None and state["pinned"]:
            self._pin = Pin(saved)
        elif own is None:
            self.generator = saved
        elif own.device.type == saved.device.type:
            on_failure(functools.partial(own.set_state, own.get_state()))
            own.set_state(saved.get_state())

    def _child_salt(self) -> int:
        return ((self.salt * 31 + self._children) * 0x2545F4914F6CDD1D) & _MASK

    def _forked(self, child: bool) -> None:
        if child:
            self.salt, self._children = self._child_salt(), 0
        else:
            self._children += 1

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if get_spawning_popen() is not None:
            self._children += 1
            state.update(salt=self._child_salt(), _children=0)
        return state


class Pin:
    """A private generator that stands in for the global one, until `torch.manual_seed`.

    Loading a buffer must not move the global generator. So a save pins each stream that uses it
    to a copy, which the checkpoint records: from then on the saved and the loaded buffer draw
    alike, whatever else uses random numbers.
    """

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
