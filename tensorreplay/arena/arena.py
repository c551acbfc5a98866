"""The owner of one part's named arrays."""

from __future__ import annotations

import enum
import math
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import shared
from tensorreplay.arena.dtypes import carrier, to_array, to_tensor
from tensorreplay.arena.memory import CPU, Memory, Ram, refuse_past


class Role(enum.Enum):
    """What an array is for, which decides how much of it a copy needs."""

    STATE = "state"
    """Kept whole."""
    ROWS = "rows"
    """One entry per slot along the first dimension; entries past the length mean nothing."""
    DERIVED = "derived"
    """Recomputed by its owner's `_restored`."""


class ArraySpec(NamedTuple):
    """An array's description. A `dtype` of None means Python objects."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    role: Role = Role.STATE
    device: torch.device = CPU

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (8 if self.dtype is None else self.dtype.itemsize)


class Arena:
    """Named arrays, and `notes` that describe them.

    Code that copies, saves or shares state works on arenas and knows no part's class.
    Arrays that the arena made on the host are NumPy arrays. Those on a device, and a user's
    own tensors, are tensors.
    """

    def __init__(self) -> None:
        self.memory: Memory = Ram()
        self.specs: dict[str, ArraySpec] = {}
        self.arrays: dict[str, np.ndarray | torch.Tensor] = {}
        self.notes: dict[str, Any] = {}
        self.version = 0
        """Rises whenever an array or a note is added, replaced or dropped."""
        self.counted: set[str] = set()
        """The arrays that `counters` has handed out, and that so must never be replaced."""
        self.keeper: Any = None
        """A save that is reading the `Role.ROWS` arrays without the lock. See `changing`."""

    def __contains__(self, name: str) -> bool:
        return name in self.specs

    def changed(self) -> None:
        """Say that an array or a note was added, replaced or dropped."""
        self.version += 1
        self.memory.changed(self)

    def changing(self, rows: np.ndarray | slice, names: tuple[str, ...] | None = None) -> None:
        """Say that some rows of these `Role.ROWS` arrays, or of all, are about to be overwritten.

        A plain tensor storage must, so that a save in progress can keep what they hold.
        """
        keeper = self.keeper
        if keeper is not None:
            keeper.keep(rows, names)

    def allocate(self, specs: dict[str, ArraySpec]) -> None:
        """Add zeroed arrays, replacing any of the same name: all of them, or none."""
        self.memory.check_specs(specs)
        self._check_room(specs)
        made: dict[str, np.ndarray | torch.Tensor] = {**self.memory.make_special(specs)}
        try:
            for name, spec in specs.items():
                if name not in made:
                    made[name] = self._zeros(name, spec)
        except BaseException:
            for name in made.keys() - self.specs.keys():
                self.memory.release(name)
            raise
        self.arrays.update(made)
        self.specs.update(specs)
        self.changed()

    def counters(
        self, name: str, count: int, dtype: torch.dtype = torch.int64, role: Role = Role.STATE
    ) -> memoryview[Any]:
        """Return a few numbers, made on first use, in the form that Python reads fastest."""
        self.counted.add(name)
        if name not in self.specs:
            self.specs[name] = ArraySpec((count,), dtype, role)
            self.arrays[name] = self._zeros(name, self.specs[name])
            self.changed()
        return self.array(name).data

    def grow(self, name: str, length: int) -> None:
        """Lengthen an array's first dimension, keeping its entries."""
        old, spec = self.arrays[name], self.specs[name]
        self.allocate({name: spec._replace(shape=(length, *spec.shape[1:]))})
        self.arrays[name][: len(old)] = old  # type: ignore[assignment]

    def adopt(self, name: str, tensor: torch.Tensor, role: Role) -> None:
        """Hold a tensor that someone else allocated. A shared arena has to copy it."""
        spec = ArraySpec(tuple(tensor.shape), tensor.dtype, role, tensor.device)
        if isinstance(self.memory, shared.Shared):
            if name not in self or self.tensor(name).data_ptr() != tensor.data_ptr():
                self.allocate({name: spec})
                self.tensor(name).copy_(tensor)
            return
        self.specs[name] = spec
        self.arrays[name] = tensor
        self.changed()

    def drop(self, name: str) -> None:
        """Remove an array."""
        del self.specs[name], self.arrays[name]
        self.memory.release(name)
        self.changed()

    def note(self, name: str, value: Any) -> None:
        """Record a description that rarely changes, such as the schema."""
        self.notes[name] = value
        self.changed()

    def array(self, name: str) -> np.ndarray:
        """Return an array as NumPy: live if it is on the host, else a copy."""
        held = self.arrays[name]
        return held if isinstance(held, np.ndarray) else to_array(held)

    def tensor(self, name: str) -> torch.Tensor:
        """Return a live tensor over an array."""
        held, dtype = self.arrays[name], self.specs[name].dtype
        if isinstance(held, torch.Tensor):
            return held
        assert dtype is not None
        return to_tensor(held, dtype)

    def _check_room(self, specs: dict[str, ArraySpec]) -> None:
        needed: dict[torch.device, int] = {}
        for spec in specs.values():
            needed[spec.device] = needed.get(spec.device, 0) + spec.nbytes
        for device, nbytes in needed.items():
            if device == CPU:
                self.memory.check_room(nbytes)
            elif device.type == "cuda":
                cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
                free = torch.cuda.mem_get_info(device)[0] + cached
                refuse_past(free, nbytes, str(device), "Lower max_size, or store on the CPU.")

    def _zeros(self, name: str, spec: ArraySpec) -> np.ndarray | torch.Tensor:
        if spec.dtype is None:
            return np.empty(spec.shape, object)
        if spec.device == CPU:
            return self.memory.zeros(name, spec.shape, carrier(spec.dtype)[0])
        with torch.inference_mode(False):
            return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        spawning = context.get_spawning_popen() is not None
        return _for_another_process(self) if spawning else object.__reduce_ex__(self, 2)

    def __getstate__(self) -> dict[str, Any]:
        # As NumPy, because torch's process pickler would move tensors from under the kernels.
        arrays = {name: self.array(name) for name in self.specs}
        return {"specs": self.specs, "arrays": arrays, "notes": self.notes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Arena.__init__(self)
        self.specs, self.notes = dict(state["specs"]), dict(state["notes"])
        for name, array in state["arrays"].items():
            spec = self.specs[name]
            array = np.require(array, requirements=["C", "W"])
            if spec.dtype is not None and spec.device != CPU:
                array = to_tensor(array, spec.dtype).to(spec.device)
            self.arrays[name] = array


def _for_another_process(arena: Arena) -> Any:
    """Send a shared arena as a handle. Any other pickle of it is a private copy."""
    memory = arena.memory
    if isinstance(memory, shared.Shared):
        return _attached, (memory.space, memory.files, memory.key)
    return object.__reduce_ex__(arena, 2)


def _attached(*handle: Any) -> Arena:
    return shared.attach(Arena(), *handle)


reduction.ForkingPickler.register(Arena, _for_another_process)
