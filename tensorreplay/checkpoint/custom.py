"""Parts that save themselves: a user's subclass with methods in TorchRL's style."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorreplay.checkpoint import journal, names
from tensorreplay.checkpoint.arrays import file_in
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checks import is_overridden

PLAIN = {
    "TensorStorage": "TensorStorage",
    "LazyTensorStorage": "TensorStorage",
    "LazyMemmapStorage": "TensorStorage",
    "ListStorage": "ListStorage",
    "LazyStackStorage": "ListStorage",
}
"""Storages with the same entry keep their rows in the same arrays, whatever their arguments."""


def family(storage: Any) -> str:
    """Name the way in which a storage keeps its rows."""
    name = names.nearest_ours(storage)
    return PLAIN.get(name, name)


def save(part: Any, is_root: bool, add_folder: Any) -> tuple[Any, dict[str, Any]]:
    """Call a part's own methods. Return its state dict, or None, and the folders it wrote.

    The root's override of the method in progress has already run, and has called ours.
    """
    state, folders = None, {}
    own_dumps = is_overridden(part, "dumps")
    if own_dumps and add_folder is not None and not is_root:
        with contextlib.suppress(NotImplementedError):
            folders["dumps"] = add_folder(part.dumps)
    running = is_root and (add_folder is None or own_dumps)
    if is_overridden(part, "state_dict") and not running:
        with contextlib.suppress(NotImplementedError):
            state = part.state_dict()
    rows_elsewhere = journal.is_storage(part) and family(part) == "Storage" and len(part)
    answered = state is not None or folders or is_overridden(part, "state_dict") or own_dumps
    if rows_elsewhere and not (answered and (is_root or state is not None or folders)):
        raise CheckpointError(
            f"{type(part).__name__} keeps its rows itself, so it needs its own state_dict and "
            "load_state_dict to be saved"
        )
    return state, folders


def load(part: Any, record: Any, state: Callable[[], Any], folder: Path | None) -> None:
    """Undo `save`."""
    for method, saved in (("loads", "folders"), ("load_state_dict", "own_state")):
        if saved in record and not is_overridden(part, method):
            raise CheckpointError(
                f"the checkpoint's {record.get('user_class')} saved its own state, which a "
                f"{type(part).__name__} has no {method} for"
            )
    if "folders" in record and folder is not None:
        part.loads(file_in(folder, record["folders"]["dumps"]["name"]))
    if "own_state" in record:
        part.load_state_dict(state())
