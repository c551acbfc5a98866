"""Pass a tensor storage's rows through the user's save and load hooks."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.checkpointers import hooks_of
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.checkpoint.sources import Held, packed
from tensorreplay.interrupts import interruptible
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.tree import leaves_of, show_key


def on_save(storage: Any, folder: Path) -> Any:
    """Return what the hooks make of the rows, or None if that is the rows themselves."""
    hooks = list(hooks_of(storage, saving=True))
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
        if leaf.dtype is None:
            image.arrays[key] = packed(rows, True, None)
        else:
            image.arrays[key] = Held(rows.detach().to(leaf.dtype))
        entry = record["arrays"][journal.column_name(path)]
        entry.pop("follows", None)
        entry.update(data=key, rows=count)
    record.pop("hooked", None)


def _through(hook: Callable[..., Any], data: Any, **options: Any) -> Any:
    with interruptible():
        data = hook(data, **options)
    if data is None:
        raise CheckpointError(f"a hook must return the rows, and {hook!r} returned None")
    return data
