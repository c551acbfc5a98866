"""Builds a buffer for a folder that TorchRL's `dumps` wrote."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.datasets import memmaps
from tensorreplay.datasets.errors import blaming, warn
from tensorreplay.datasets.tables.reading import Reading
from tensorreplay.datasets.torchrl_dump import Dump, is_dump, open_dump
from tensorreplay.datasets.torchrl_restore import restore
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.journal import CURSOR, LAST, LENGTH
from tensorreplay.samplers import PrioritizedSampler, SamplerWithoutReplacement
from tensorreplay.storages import LazyMemmapStorage, LazyTensorStorage, Storage, TensorStorage
from tensorreplay.storages.labels import INDEX, RESERVED
from tensorreplay.writers import ImmutableDatasetWriter, RoundRobinWriter, TensorDictMaxValueWriter

_UNKNOWN_CAPACITY = 1000
_YOURSELF = "build the buffer and call its loads"


def load_foreign(path: Path, part: Any, **options: Any) -> Any:
    """Serve `tensorreplay.load` and `loads`. Returns None for a folder that is not TorchRL's."""
    if not is_dump(path):
        return None
    if part is None:
        return _load(path, **options)
    buffer = ReplayBuffer(storage=part) if isinstance(part, Storage) else part
    restore(buffer, open_dump(path, Reading(), buffer), None)
    return part


def _load(
    path: Path,
    *,
    mmap: bool = False,
    max_size: int | None = None,
    device: Any = "cpu",
    scratch_dir: Any = None,
    **code: Any,
) -> ReplayBuffer:
    for name in code.keys() - {"transform", "collate_fn"}:
        raise TypeError(f"{path} is TorchRL's, for which load takes no {name}: {_YOURSELF}")
    dump = open_dump(path, Reading())
    storage: Callable[..., Storage] = functools.partial(LazyTensorStorage, device=device)
    if scratch_dir is not None:
        if dump.members:
            raise ValueError(f"each member of an ensemble needs its own scratch_dir: {_YOURSELF}")
        storage = functools.partial(LazyMemmapStorage, scratch_dir=scratch_dir, device=device)
    return build(dump, None if mmap else storage, max_size=max_size, **code)


def build(
    dump: Dump,
    storage: Callable[..., Storage] | None = LazyTensorStorage,
    *,
    max_size: int | None = None,
    progress: bool | None = None,
    **code: Any,
) -> ReplayBuffer:
    """Make a buffer like the saved one, and fill it.

    `storage(capacity, ndim=)` makes each storage. With None, rows are read where they lie.
    """

    def buffer_for(saved: Dump, **code: Any) -> ReplayBuffer:
        if saved.members:
            warn(
                "TorchRL does not save how an ensemble mixes its members, so they are drawn "
                f"evenly. For another mix, {_YOURSELF}."
            )
            return ReplayBufferEnsemble(*map(buffer_for, saved.members), **code)
        capacity = max_size or saved.capacity or _guessed_capacity(saved, dump)
        return _single(saved, storage, capacity, code)

    buffer = buffer_for(dump, **code)
    restore(buffer, dump, progress, mapped=storage is None)
    return buffer


def _guessed_capacity(empty: Dump, whole: Dump) -> int:
    capacity = whole.capacity or _UNKNOWN_CAPACITY
    warn(
        f"{empty.folder} is empty, and TorchRL does not save an empty storage's capacity; it "
        f"gets {capacity} rows. For another, {_YOURSELF}."
    )
    return capacity


def _single(
    dump: Dump, storage: Callable[..., Storage] | None, capacity: int, code: dict[str, Any]
) -> ReplayBuffer:
    first = dump.rows.read(0, 1) if dump.rows else None
    labelled = first is None or (isinstance(first, TensorDictBase) and INDEX in first)
    labelled |= "rank_key" in dump.writer
    parts = {"sampler": _sampler(dump, capacity), **code}
    if storage is None and dump.rows is not None:
        parts |= {"storage": _mapped(dump, labelled), "writer": ImmutableDatasetWriter()}
    else:
        made = (storage or LazyTensorStorage)(capacity, ndim=1 + len(dump.lanes))
        parts |= {"storage": made, "writer": _writer(dump, first)}
    parts |= {
        name: dump.settings.get(name) or None for name in ("batch_size", "consume_after_n_samples")
    }
    given = {name: part for name, part in parts.items() if part is not None}
    return (TensorDictReplayBuffer if labelled else ReplayBuffer)(**given)


def _sampler(dump: Dump, capacity: int) -> Any:
    if dump.sampler:
        return PrioritizedSampler(capacity, **dump.sampler)
    drop_last = dump.sampler_folder / "drop_last.memmap"
    if drop_last.is_file():
        return SamplerWithoutReplacement(drop_last=any(drop_last.read_bytes()))
    return None


def _writer(dump: Dump, first: Any) -> Any:
    if "rank_key" not in dump.writer:
        return (
            RoundRobinWriter(track_generations=True) if "generation_shape" in dump.writer else None
        )
    key = dump.writer["rank_key"]
    key = tuple(key) if isinstance(key, list) else key
    with blaming(dump.folder):
        if first is not None and first[key].numel() > 1:
            warn(f"A writer's reduction is not saved, so it is 'sum'. For another, {_YOURSELF}.")
        return TensorDictMaxValueWriter(rank_key=key)


def _mapped(dump: Dump, labelled: bool) -> TensorStorage:
    assert dump.rows is not None
    rows = memmaps.mapped(dump.rows)
    storage = TensorStorage(rows.exclude(*RESERVED) if labelled else rows, ndim=1 + len(dump.lanes))
    width, header = math.prod(dump.lanes), storage.journal.header
    header[LENGTH] = dump.steps * width
    header[LAST] = (dump.cursor or dump.steps) * width
    header[CURSOR] = header[LAST] % storage.max_size
    storage.journal.edit_all()
    return storage
