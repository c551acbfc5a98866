"""The owner of one part's named arrays."""

from __future__ import annotations

import weakref
from multiprocessing import context, reduction
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from tensorreplay.arena import origins
from tensorreplay.arena.devices import require_device
from tensorreplay.arena.dtypes import carrier, for_keeps, to_array, to_tensor
from tensorreplay.arena.memory import CPU, ArraySpec, Files, Memory, Ram, Role, Settle, refuse_past
from tensorreplay.arena.shared import Shared
from tensorreplay.arena.space import Space

Array = np.ndarray | torch.Tensor


class Keeper(Protocol):
    """A save that is reading an arena's `Role.ROWS` arrays without the lock."""

    def keep(self, rows: np.ndarray | slice, names: tuple[str, ...] | None) -> None: ...
    def wait(self) -> None: ...


class Undoer(Protocol):
    """What puts overwritten rows back if their writer dies."""

    def saved(self, name: str) -> list[np.ndarray]: ...


class _Replaced(NamedTuple):
    name: str
    held: tuple[ArraySpec, Array] | None
    settle: Settle


class Arena:
    """Named arrays, and `notes` that describe them.

    Code that copies, saves or shares state works on arenas and knows no part's class.
    Arrays that the arena made on the host are NumPy arrays. Those on a device, and a user's
    own tensors, are tensors.
    """

    def __init__(self) -> None:
        self.memory: Memory = Ram()
        self.specs: dict[str, ArraySpec] = {}
        self.arrays: dict[str, Array] = {}
        self.notes: dict[str, Any] = {}
        self.version = 0
        """Rises whenever an array or a note is added, replaced or dropped."""
        self.counted: set[str] = set()
        """The arrays that `counters` has handed out, and that so must never be replaced."""
        self.keeper: Keeper | None = None
        self.undoer: weakref.ref[Undoer] | None = None
        self._replaced: list[_Replaced] = []
        self._marks = 0

    @property
    def is_shared(self) -> bool:
        """Whether other processes see these arrays."""
        return isinstance(self.memory, Shared)

    def __contains__(self, name: str) -> bool:
        return name in self.specs

    def changed(self) -> None:
        """Say that an array or a note was added, replaced or dropped."""
        self.version += 1
        self.memory.changed(self.specs, self.notes)

    def changing(self, rows: np.ndarray | slice, names: tuple[str, ...] | None = None) -> None:
        """Say that some rows of these `Role.ROWS` arrays, or of all, are about to be overwritten.

        A plain tensor storage must, so that a save in progress can keep what they hold.
        """
        keeper = self.keeper
        if keeper is not None:
            keeper.keep(rows, names)

    def overwritten(self, name: str) -> list[np.ndarray]:
        """Return the former rows of an array that a crash would bring back, if there are any."""
        undoer = None if self.undoer is None else self.undoer()
        return [] if undoer is None else undoer.saved(name)

    def mark(self) -> int:
        """Keep what is replaced or dropped from now on, until `keep` or `roll_back`. Marks nest."""
        self._marks += 1
        return len(self._replaced)

    def keep(self) -> None:
        """End a mark, and with the last one let go of the old arrays."""
        self._marks -= 1
        while self._replaced and not self._marks:
            self._replaced.pop().settle(False)

    def roll_back(self, mark: int) -> None:
        """End a mark, with the arrays as they were at it. The caller then says `changed`."""
        while len(self._replaced) > mark:
            name, held, settle = self._replaced.pop()
            self.memory.set_aside(name)(False)
            settle(True)
            if held is not None:
                self.specs[name], self.arrays[name] = held
            elif name in self.specs:
                del self.specs[name], self.arrays[name]
        self.keep()

    def _set_aside(self, name: str) -> None:
        held = (self.specs[name], self.arrays[name]) if name in self.specs else None
        self._replaced.append(_Replaced(name, held, self.memory.set_aside(name)))

    def allocate(self, specs: dict[str, ArraySpec], *, grow: bool = False) -> None:
        """Add zeroed arrays, replacing any of the same name: all of them, or none.

        With `grow` each begins with the one that it replaces, before another process can see it.
        """
        self.memory.check_specs(specs)
        self._check_room(specs)
        mark = self.mark()
        try:
            for name in specs:
                self._set_aside(name)
            made: dict[str, Array] = {**self.memory.make_special(specs)}
            for name, spec in specs.items():
                array: Any = made[name] if name in made else self._zeros(name, spec)
                if grow and name in self.arrays:
                    array[: len(self.arrays[name])] = self.arrays[name]
                self.specs[name], self.arrays[name] = spec, array
            self.changed()
        except BaseException:
            self.roll_back(mark)
            raise
        self.keep()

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

    def adopt(self, name: str, tensor: torch.Tensor, role: Role) -> None:
        """Hold a tensor that someone else allocated. A shared arena has to copy it."""
        spec = ArraySpec(tuple(tensor.shape), tensor.dtype, role, tensor.device)
        if not self.is_shared:
            self.put(name, (spec, tensor))
        elif name not in self or self.tensor(name).data_ptr() != tensor.data_ptr():
            self.allocate({name: spec})
            self.tensor(name).copy_(tensor)

    def put(self, name: str, held: tuple[ArraySpec, Array] | None) -> None:
        """Hold an array that lies outside this arena's memory, or with None drop one."""
        if held is None:  # Other processes hear first, so that none looks for a file that is gone.
            self.memory.changed({n: s for n, s in self.specs.items() if n != name}, self.notes)
        self.mark()
        self._set_aside(name)
        if held is None:
            del self.specs[name], self.arrays[name]
        else:
            self.specs[name], self.arrays[name] = held
        self.keep()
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
        with for_keeps():
            return to_tensor(held, dtype)

    def lent(self) -> Arena:
        """Return a private arena with these same arrays, and copies of the counters."""
        twin = Arena()
        twin.specs, twin.notes = dict(self.specs), dict(self.notes)
        twin.arrays = self.arrays | {name: self.array(name).copy() for name in self.counted}
        return twin

    def move_to(self, space: Space, key: str | None = None) -> None:
        """Move the arrays into `space`, whose lock is held. Memory-mapped ones stay put."""
        memory = Shared(space, self.memory if isinstance(self.memory, Files) else None, key)
        memory.check_specs(self.specs)
        memory.places.update(origins.places(self.arrays))
        moving = {
            name: spec
            for name, spec in self.specs.items()
            if name not in memory.places and not memory.claim(name, name)
        }
        memory.check_room(sum(spec.nbytes for spec in moving.values()))
        arrays = {}
        for name, spec in moving.items():
            arrays[name] = memory.zeros(name, spec.shape, carrier(spec.dtype)[0])
            arrays[name][...] = self.array(name)
        self.arrays.update(arrays)
        self.memory = memory
        self.changed()

    def attach(self, space: Space, files: Files | None, key: str) -> Arena:
        """Make this empty arena the process's view of the shared one called `key`."""
        self.memory = Shared(space, files, key)
        space.peek(self.pull)
        return self

    def pull(self) -> bool:
        """Take on what other processes made of a shared arena, and tell whether that is news."""
        assert isinstance(self.memory, Shared)
        news = self.memory.pull(self.specs, self.arrays)
        if news is not None:
            self.specs, self.arrays, self.notes = news
            self.version += 1
        return news is not None

    def _check_room(self, specs: dict[str, ArraySpec]) -> None:
        needed: dict[torch.device, int] = {}
        for spec in specs.values():
            needed[spec.device] = needed.get(spec.device, 0) + spec.nbytes
        for device, nbytes in needed.items():
            require_device(device)
            if device == CPU:
                self.memory.check_room(nbytes)
            elif device.type == "cuda":
                cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
                free = torch.cuda.mem_get_info(device)[0] + cached
                refuse_past(free, nbytes, str(device), "Lower max_size, or store on the CPU.")

    def _zeros(self, name: str, spec: ArraySpec) -> Array:
        if spec.dtype is None:
            return np.empty(spec.shape, object)
        if spec.device == CPU:
            return self.memory.zeros(name, spec.shape, carrier(spec.dtype)[0])
        with for_keeps():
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
                require_device(spec.device)
                with for_keeps():
                    array = to_tensor(array, spec.dtype).to(spec.device)
            self.arrays[name] = array


def _for_another_process(arena: Arena) -> Any:
    """Send a shared arena as a handle. Any other pickle of it is a private copy."""
    memory = arena.memory
    if isinstance(memory, Shared):
        return _attached, (memory.space, memory.files, memory.key)
    return object.__reduce_ex__(arena, 2)


def _attached(*handle: Any) -> Arena:
    return Arena().attach(*handle)


reduction.ForkingPickler.register(Arena, _for_another_process)
