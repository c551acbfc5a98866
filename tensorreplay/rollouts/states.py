"""A pool's states and seeds: checked against the first seed, and stored in their own dtype."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena import CPU, Part, Ram
from tensorreplay.arena.devices import held_as
from tensorreplay.errors import SchemaError
from tensorreplay.interrupts import atomic
from tensorreplay.rollouts.ledger import CURSOR_KEYS, Cursors
from tensorreplay.schema import Leaf, Path, as_path, private_api, show_key
from tensorreplay.schema.batches import sent
from tensorreplay.schema.flatten import Reading, flatten
from tensorreplay.schema.transfers import has_pinned_memory, send
from tensorreplay.storages import Storage

Leaves = dict[Path, torch.Tensor]
"""A batch of states. A plain tensor is the one leaf with the path ()."""
_SMALL = 1 << 14
"""Numbers up to which NumPy checks a tensor sooner than torch."""
SeedFn = Callable[[int, torch.Generator], Any]
_SEED_KEYS = frozenset({"state", *CURSOR_KEYS})


class Pinned(Ram):
    """Page-locked memory, which an accelerator copies from without blocking."""

    def zeros(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        block = torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return block.numpy().view(dtype).reshape(shape)


def leaves_of(states: Any, known: Mapping[Path, Leaf] = MappingProxyType({})) -> Leaves:
    """Return the detached tensors of a tensor, an array, a TensorDict or a dict."""
    if isinstance(states, dict | np.ndarray):
        found = flatten(states, 1, (), Reading(known, True))[1]
        for path, leaf in found.items():
            if not isinstance(leaf, torch.Tensor):
                raise SchemaError(f"{show_key(path)}: a state is made of numbers only")
        return {path: leaf.detach() for path, leaf in found.items()}
    if isinstance(states, torch.Tensor):
        return {(): states.detach() if states.requires_grad else states}
    if not isinstance(states, TensorDictBase):
        raise TypeError(
            f"a state is a tensor or a TensorDict, or arrays, got {type(states).__name__}"
        )
    return {as_path(key): leaf.detach() for key, leaf in states.items(True, True)}


def finite_rows(leaves: Leaves) -> np.ndarray | None:
    """Tell for each row whether all of it is finite, or return None if every row is."""
    finite = None
    for leaf in leaves.values():
        if not _seems_finite(leaf):
            rows = leaf.isfinite().reshape(len(leaf), -1).all(1).numpy(force=True)
            finite = rows if finite is None else finite & rows
    return None if finite is None or finite.all() else finite


def _seems_finite(leaf: torch.Tensor) -> bool:
    """Clear a whole batch at once. A sum can overflow, so False calls for a closer look."""
    if leaf.dtype is torch.float32 and leaf.is_cpu and leaf.numel() <= _SMALL:
        values = np.isfinite(leaf.numpy())
        return np.count_nonzero(values) == values.size
    return cmath.isfinite(leaf.sum().item())


def staged(leaves: Leaves, device: torch.device) -> tuple[Leaves, list[Any]]:
    """Start copying states to `device`. Return the copies, and the events that say they are in."""
    if device != CPU:
        copies = sent({path: v if v.is_cpu else v.clone() for path, v in leaves.items()}, device)
    else:  # Torch copies into page-locked memory of its own.
        copies = {
            path: v.to(CPU, non_blocking=has_pinned_memory(v.device), copy=True)
            for path, v in leaves.items()
        }
    sources = filter(has_pinned_memory, {leaf.device for leaf in leaves.values()})
    return copies, [torch.accelerator.current_stream(each).record_event() for each in sources]


class States(Part):
    """Moves states into and out of `storage`. The note `form` has each leaf's shape and dtype."""

    _caches = ("_form", "_known")

    def __init__(self, storage: Storage, dtype: torch.dtype | None) -> None:
        self.storage, self._dtype = storage, dtype
        self._bind()

    def _bind(self) -> None:
        self._form = {path: rest for path, *rest in self._arena.notes.get("form", ())}
        self._known = {
            path: Leaf(dtype, tuple(shape)) for path, (shape, dtype) in self._form.items()
        }

    def adopt_form(self, leaves: Leaves) -> None:
        """Hold all later states to the shapes and dtypes of these."""
        form = tuple((path, tuple(leaf.shape[1:]), leaf.dtype) for path, leaf in leaves.items())
        self._arena.note("form", form)
        self._bind()

    def checked(self, states: Any, count: int, name: str) -> Leaves:
        """Return `count` states as they would be stored, or raise if they do not fit."""
        leaves = leaves_of(states, self._known)
        form = self._form or {path: [v.shape[1:], v.dtype] for path, v in leaves.items()}
        if leaves.keys() != form.keys() or not leaves:
            raise SchemaError(f"{name}: expected {_keys(form)}, got {_keys(leaves)}")
        for path, (shape, dtype) in form.items():
            leaf = leaves[path]
            if leaf.shape != (count, *shape):
                raise SchemaError(
                    f"{_where(name, path)}: expected shape {[count, *shape]}, "
                    f"got {list(leaf.shape)}"
                )
            if leaf.dtype is not dtype and _kind(leaf.dtype) != _kind(dtype):
                raise SchemaError(f"{_where(name, path)}: expected dtype {dtype}, got {leaf.dtype}")
            stored = self._dtype if self._dtype is not None and dtype.is_floating_point else dtype
            if leaf.dtype is not stored:
                leaves[path] = leaf.to(held_as(stored, leaf.device))
        return leaves

    def write(self, slots: np.ndarray, leaves: Leaves, rows: Collection[int] | None = None) -> None:
        """Store checked states, or only those in `rows`, each in its entry of `slots`."""
        kept = None if rows is None or len(rows) == len(slots) else np.array(list(rows))
        if kept is None or len(kept):
            pending = self.storage.prepare_new(slots, _joined(leaves, len(slots)), kept)
            if not pending.fallible:
                return pending.commit()
            with atomic:  # The ledger has to follow, even if the storage is a user's.
                pending.commit()

    def read(self, slots: torch.Tensor) -> Any:
        """Return copies of some states, in the dtypes that the seeds had."""
        storage = self.storage
        device = storage.grid.device
        states = storage.gather_rows(slots if device == CPU else send(slots, device), False)
        states = torch.stack(states) if isinstance(states, list) else states
        if isinstance(states, torch.Tensor) and states.dtype is self._form[()][1]:
            return states
        leaves = leaves_of(states)
        return _joined(
            {
                path: leaves[path].to(held_as(d, leaves[path].device))
                for path, (_, d) in self._form.items()
            },
            len(slots),
        )


def _joined(leaves: Leaves, count: int) -> Any:
    return leaves[()] if () in leaves else TensorDict(leaves, batch_size=[count])


def _where(name: str, path: Path) -> str:
    return f"{name}, {show_key(path)}" if path else name


def _kind(dtype: torch.dtype) -> object:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else dtype


def _keys(leaves: dict[Path, Any]) -> str:
    if () in leaves:
        return "a tensor"
    return f"a TensorDict of {sorted('/'.join(map(str, path)) for path in leaves)}"


class Seeds(NamedTuple):
    """Checked ground truth for some slots."""

    states: Leaves
    cursors: Cursors


def checked_seeds(given: Any, count: int, store: States, known: dict[str, np.ndarray]) -> Seeds:
    """Return what a `seed_fn` gave, held to the states and the cursors that are `known`."""
    if type(given) is TensorDict:
        entries = private_api.entries(given)
    elif isinstance(given, (Mapping, TensorDictBase)):
        entries = dict(given.items())
    elif isinstance(given, torch.Tensor | np.ndarray):
        entries = {"state": given}
    else:
        raise TypeError(f"seed_fn must return a TensorDict, got {type(given).__name__}")
    if "state" not in entries or not _SEED_KEYS.issuperset(entries):
        raise SchemaError(
            f"seed_fn must return 'state' and any of {list(CURSOR_KEYS)}, got {list(entries)}"
        )
    states = store.checked(entries["state"], count, "seed_fn's state")
    if finite_rows(states) is not None:
        raise ValueError("seed_fn returned a state that is not finite in the stored dtype")
    cursors = {key: _cursor(key, entries.get(key), count, known.get(key)) for key in CURSOR_KEYS}
    if not len(store.storage):
        store.adopt_form(leaves_of(entries["state"]))
    return Seeds(states, cursors)


def _cursor(key: str, given: Any, count: int, known: np.ndarray | None) -> np.ndarray | int:
    if given is None:
        return int(key == "stride")
    values = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    inner = known.shape[1:] if known is not None else values.shape[1:] * (key == "stride")
    if values.dtype.kind not in "iu" or values.shape not in ((count, *inner), ()):
        raise SchemaError(
            f"seed_fn's {key!r}: expected integers of shape {[count, *inner]}, "
            f"got {values.dtype} of {list(values.shape)}"
        )
    if key == "lead" and values.min() < 0:
        raise ValueError("seed_fn returned a negative lead")
    return values
