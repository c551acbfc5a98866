"""A storage's checkpointer: the hooks that its rows pass through when saved and loaded."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.reading import PathLike
from tensorreplay.checks import is_overridden
from tensorreplay.schema import as_path

Hook = Callable[..., Any]


class StorageCheckpointerBase:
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
        pass

    def register_save_hook(self, hook: Hook) -> None:
        """Have `dumps` save `hook(rows, path=folder)` in place of the rows."""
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

    def _through(self, storage: Any, method: Callable[[PathLike], Any], path: PathLike) -> None:
        plain = copy.copy(self)
        plain.__class__ = StorageCheckpointerBase
        own, storage.checkpointer = storage.checkpointer, plain
        try:
            method(path)
        finally:
            storage.checkpointer = own


class TensorStorageCheckpointer(StorageCheckpointerBase):
    """The checkpointer that a storage has unless it is given another.

    >>> type(LazyTensorStorage(8).checkpointer).__name__
    'TensorStorageCheckpointer'
    """


class Compacting:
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
    """Return what was given as a storage's checkpointer, or the default for None."""
    if given is None:
        return TensorStorageCheckpointer()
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
