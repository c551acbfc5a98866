"""Parts that save themselves: a user's subclass or checkpointer, with TorchRL's methods."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorreplay.checkpoint import journal, names
from tensorreplay.checkpoint.arrays import file_in
from tensorreplay.checkpoint.checkpointers import has_own_files
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checks import is_overridden
from tensorreplay.interrupts import interruptible

_CALLED: contextvars.ContextVar[Any] = contextvars.ContextVar("called", default=None)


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
