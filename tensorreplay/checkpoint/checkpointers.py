"""The user's code in a save or a load: checkpointers, hooks, and parts that save themselves."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from tensorreplay.arena import Arena, text
from tensorreplay.arena.signatures import Checked
from tensorreplay.checkpoint import journal, names
from tensorreplay.checkpoint.arrays import file_in
from tensorreplay.checkpoint.encoding import dtype_name
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.checkpoint.reading import PathLike
from tensorreplay.checkpoint.sources import Held, packed
from tensorreplay.checks import is_overridden
from tensorreplay.interrupts import interruptible
from tensorreplay.schema import as_path
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.tree import leaves_of, show_key

Hook = Callable[..., Any]
_CALLED: contextvars.ContextVar[Any] = contextvars.ContextVar("called", default=None)


class StorageCheckpointerBase(Checked):
    """Holds a storage's hooks. A subclass's `dumps` and `loads` get a folder of their own.

    That folder is a part of the checkpoint, beside the rows, which are saved in any case.

    >>> import tempfile
    >>> checkpointer, storage = StorageCheckpointerBase(), TensorStorage(torch.arange(3))
    >>> checkpointer.register_load_hook(lambda saved, out: saved * 10)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpointer.dumps(storage, folder)
    ...     checkpointer.loads(storage, folder)
    >>> storage[:]
    tensor([ 0, 10, 20])
    """

    _save_hooks: tuple[Any, ...] = ()
    _load_hooks: tuple[Any, ...] = ()

    def __init__(self) -> None:
        """Take no arguments."""

    def register_save_hook(self, hook: Hook) -> None:
        """Have `dumps` save `hook(rows, path=folder)` in place of the rows.

        A hook that has the attributes `shift` and `is_full` first gets in them the time step after
        the newest row, and whether the ring is full.
        """
        self._save_hooks = (*self._save_hooks, _checked(hook))

    def register_load_hook(self, hook: Hook) -> None:
        """Have `loads` take the rows from `hook(saved, out=None)`."""
        self._load_hooks = (*self._load_hooks, _checked(hook))

    def dumps(self, storage: Any, path: PathLike) -> None:
        """Save a storage with these hooks."""
        self._through(storage, storage.dumps, path)

    def loads(self, storage: Any, path: PathLike) -> None:
        """Load a storage with these hooks."""
        self._through(storage, storage.loads, path)

    def _set_hooks_shift_is_full(self, storage: Any) -> None:
        oldest = storage.oldest_slot() // storage.grid.width
        ring = {
            "shift": oldest or storage.live_shape()[0],
            "is_full": len(storage) >= storage.max_size,
        }
        for hook, (name, value) in itertools.product(self._save_hooks, ring.items()):
            if hasattr(hook, name):
                setattr(hook, name, value)

    def _through(self, storage: Any, method: Callable[[PathLike], Any], path: PathLike) -> None:
        plain = copy.copy(self)
        plain.__class__ = StorageCheckpointerBase
        own, storage.checkpointer = storage.checkpointer, plain
        try:
            method(path)
        finally:
            storage.checkpointer = own


class TensorStorageCheckpointer(StorageCheckpointerBase):
    """The checkpointer that a tensor storage has unless it is given another.

    >>> type(LazyTensorStorage(8).checkpointer).__name__
    'TensorStorageCheckpointer'
    """


class ListStorageCheckpointer(StorageCheckpointerBase):
    """A list storage's checkpointer. Its rows are saved like any other's.

    >>> rb = ReplayBuffer(storage=ListStorage(8), checkpointer=ListStorageCheckpointer())
    """


class CompressedListStorageCheckpointer(StorageCheckpointerBase):
    """A `CompressedListStorage`'s checkpointer, which saves its rows as they are.

    >>> storage = CompressedListStorage(8)
    >>> storage.checkpointer = CompressedListStorageCheckpointer()
    """


class StorageEnsembleCheckpointer(StorageCheckpointerBase):
    """A `StorageEnsemble`'s checkpointer, which saves each storage with that one's own.

    >>> storages = StorageEnsemble(LazyTensorStorage(8))
    >>> storages.checkpointer = StorageEnsembleCheckpointer()
    """


class Compacting(Checked):
    """A hook that is not called. It asks that columns under `next` be saved compactly."""

    def __init__(self, spared: Iterable[Any]) -> None:
        self.spared = sorted(map(as_path, spared))
        """The keys, under `next`, that are saved whole."""


def _checked(hook: Any) -> Any:
    if not (callable(hook) or isinstance(hook, Compacting)):
        raise TypeError(f"a hook must be callable, got {hook!r}")
    if type(hook).__module__.startswith("torchrl."):
        name = type(hook).__name__
        raise TypeError(f"TorchRL's {name} needs TorchRL's storages. Import it from tensorreplay.")
    return hook


def checked_checkpointer(given: Any) -> StorageCheckpointerBase:
    """Return what was given as a storage's checkpointer, or refuse it."""
    if not isinstance(given, StorageCheckpointerBase):
        raise TypeError(
            "checkpointer must be a tensorreplay StorageCheckpointerBase, got "
            f"{type(given).__module__}.{type(given).__name__}. Import its class from tensorreplay."
        )
    return given


def hooks_of(storage: Any, *, saving: bool) -> Iterator[Hook]:
    """Yield the hooks that are to be called."""
    hooks = storage.checkpointer._save_hooks if saving else storage.checkpointer._load_hooks
    if hooks:
        require_columns(storage)
    return (hook for hook in hooks if not isinstance(hook, Compacting))


def require_columns(storage: Any) -> None:
    """Refuse hooks on a storage that has no columns to pass to them."""
    if storage.keeps_rows_as != journal.COLUMNS:
        raise NotImplementedError(
            "save and load hooks, and compact checkpointers, need a tensor storage without "
            f"deduplicate, compress or dtypes, and this is a {type(storage).__name__}. In an "
            "ensemble, give them to the members."
        )


def has_own_files(storage: Any, method: str) -> bool:
    """Tell whether a storage's checkpointer is a user's, with its own `dumps` or `loads`."""
    return journal.is_storage(storage) and is_overridden(storage.checkpointer, method)


def on_save(storage: Any, folder: Path) -> Any:
    """Return what the hooks make of the rows, or None if that is the rows themselves."""
    hooks = list(hooks_of(storage, saving=True))
    if storage.checkpointer._save_hooks:
        storage.checkpointer._set_hooks_shift_is_full(storage)  # noqa: SLF001
    if not hooks or not len(storage):
        return None
    rows = data = storage.live_rows()
    before = flatten(rows, storage.ndim)[1]
    for hook in hooks:
        data = _through(hook, data, path=folder)
    if data is rows:
        after = flatten(rows, storage.ndim)[1]
        if after.keys() == before.keys() and all(_same(before[k], after[k]) for k in before):
            return None
    return data


def _same(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return False
    return first.dtype == second.dtype and first.is_set_to(second)


def on_load(
    storage: Any, image: Image, record: Record, layout: Any, saved: Callable[[], Any]
) -> None:
    """Make the image's columns what the hooks return for the `saved` rows."""
    hooks = list(hooks_of(storage, saving=False))
    if record.get("load_hooks") and not hooks:
        raise CheckpointError(
            f"{record['path'] or 'the storage'!r} was saved with load hooks. Make the buffer, "
            "register them, and call its loads(path)."
        )
    if not record["length"] or not (hooks or "hooked" in record):
        return
    if record["keeps_rows_as"] != journal.COLUMNS:
        raise CheckpointError("load hooks need the checkpoint of a plain tensor storage")
    data, count = saved(), record["length"]
    for hook in hooks:
        data = _through(hook, data, out=None)
    found = flatten(data, len(layout.grid))[1]
    for path, leaf in leaves_of(layout.root):
        shape, rows = (count, *leaf.shape), found.get(path)
        if rows is None or (len(rows.flatten()), *rows.shape[len(layout.grid) :]) != (
            torch.Size(shape).numel(),
            *leaf.shape,
        ):
            raise CheckpointError(
                f"after the hooks, {show_key(path)} is not {count} rows of shape "
                f"{list(leaf.shape)}. A load hook has to undo what the save hooks did."
            )
        rows, key = rows.reshape(shape), f"hooked {record['path']}{path}"
        entry = record["arrays"][name := journal.column_name(path)]
        if leaf.dtype is None:
            _put_objects(image, record, name, rows, key)
        else:
            image.arrays[key] = Held(rows.detach().to(leaf.dtype))
        entry.pop("follows", None)
        entry.update(data=key, rows=count)
    record.pop("hooked", None)


def _put_objects(image: Image, record: Record, name: str, rows: Any, key: str) -> None:
    """Give the image a non-tensor column under `key`, with its table if it is text."""
    arena, entries = Arena(), record["arrays"]
    text.TextColumn.store(arena, name, rows)
    for table in itertools.chain(*text.table_names(name)):
        entries.pop(table, None)
    for own, spec in arena.specs.items():
        array, data = arena.array(own), key if own == name else f"{key} {own}"
        image.arrays[data] = Held(array) if spec.dtype else packed(array, True, None)
        entry = {"shape": list(spec.shape), "role": spec.role.value, "device": "cpu"}
        dtype = spec.dtype and dtype_name(spec.dtype)
        entries.setdefault(own, entry).update(dtype=dtype, rows=len(array), data=data)


def _through(hook: Callable[..., Any], data: Any, **options: Any) -> Any:
    with interruptible():
        data = hook(data, **options)
    if data is None:
        raise CheckpointError(f"a hook must return the rows, and {hook!r} returned None")
    return data


def is_covered(part: Any) -> bool:
    """Tell whether a save or a load that covers `part` is calling the user's methods for it.

    Those may call ours in turn, which then have nothing left to do.
    """
    return _CALLED.get() is part


@contextlib.contextmanager
def _calling(part: Any) -> Iterator[None]:
    token = _CALLED.set(part)
    try:
        yield
    finally:
        _CALLED.reset(token)


def save(part: Any, is_root: bool, add_folder: Any) -> tuple[Any, dict[str, Any]]:
    """Call a part's own methods. Return its state dict, or None, and the folders it wrote.

    The root's override of the method in progress has already run, and has called ours.
    """
    state, writers, folders = None, {}, {}
    own_dumps, own_state = is_overridden(part, "dumps"), is_overridden(part, "state_dict")
    running = is_root and (own_state if add_folder is None else own_dumps)
    if add_folder is not None and own_dumps and not running:
        writers["dumps"] = part.dumps
    if add_folder is not None and has_own_files(part, "dumps"):
        writers["checkpointer"] = functools.partial(part.checkpointer.dumps, part)
    with _calling(part):
        for name, writer in writers.items():
            with contextlib.suppress(NotImplementedError):
                folders[name] = add_folder(writer)
        if own_state and not running:
            with contextlib.suppress(NotImplementedError), interruptible():
                state = part.state_dict()
    has_rows = journal.is_storage(part) and names.nearest_ours(part) == "Storage" and len(part)
    if has_rows and not (running or state or any(each["files"] for each in folders.values())):
        raise CheckpointError(
            f"{type(part).__name__} keeps its rows itself, so it needs its own state_dict and "
            "load_state_dict to be saved"
        )
    return state, folders


def check(part: Any, record: Any) -> None:
    """Refuse a part that has no method to load what the saved one saved itself."""
    folders = record.get("folders", {})
    if "checkpointer" in folders and not has_own_files(part, "loads"):
        raise CheckpointError(
            f"{record['path'] or 'the storage'!r} was saved with a checkpointer of yours. Make the "
            "buffer with it, and call its loads(path)."
        )
    for method, saved in (
        ("loads", "dumps" in folders),
        ("load_state_dict", "own_state" in record),
    ):
        if saved and not is_overridden(part, method):
            raise CheckpointError(
                f"the checkpoint's {record.get('user_class')} saved its own state, which a "
                f"{type(part).__name__} has no {method} for"
            )


def load(part: Any, record: Any, state: Callable[[], Any], folder: Path | None) -> None:
    """Undo `save`."""
    if "own_state" not in record and "folders" not in record:
        return
    with _calling(part), interruptible():
        for name, entry in record.get("folders", {}).items() if folder is not None else ():
            assert folder is not None
            if name == "checkpointer":
                part.checkpointer.loads(part, file_in(folder, entry["name"]))
            else:
                part.loads(file_in(folder, entry["name"]))
        if "own_state" in record:
            part.load_state_dict(state())
