"""Builds a buffer for a folder that TorchRL's `dumps` wrote, or gives one its contents."""

from __future__ import annotations

import contextlib
import functools
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.buffers.parts import SAMPLE_CALLS, SAMPLED_ROWS
from tensorreplay.checkpoint.restore import undone_on_failure
from tensorreplay.datasets import memmaps
from tensorreplay.datasets.errors import DatasetError, blaming, warn
from tensorreplay.datasets.tables.arrays import progress_bar, spans
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.datasets.torchrl_dump import Dump, is_dump, members_of, open_dump
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.indexes.priority import PriorityIndex
from tensorreplay.interrupts import poll
from tensorreplay.journal import CURSOR, LAST, LENGTH
from tensorreplay.kernels.contract import ALPHA, BETA, EPS
from tensorreplay.samplers import PrioritizedSampler, Sampler, SamplerWithoutReplacement
from tensorreplay.storages import LazyMemmapStorage, LazyTensorStorage, Storage, TensorStorage
from tensorreplay.storages.labels import INDEX, RESERVED
from tensorreplay.writers import (
    ImmutableDatasetWriter,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    Writer,
)

_UNKNOWN_CAPACITY = 1000
_YOURSELF = "build the buffer and call its loads"
_Pair = tuple[ReplayBuffer, Dump]
_Run = tuple[int, int]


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


def _sampler(dump: Dump, capacity: int) -> Sampler | None:
    if dump.sampler:
        return PrioritizedSampler(capacity, **dump.sampler)
    drop_last = dump.sampler_folder / "drop_last.memmap"
    if drop_last.is_file():
        return SamplerWithoutReplacement(drop_last=any(drop_last.read_bytes()))
    return None


def _writer(dump: Dump, first: Any) -> Writer | None:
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


def restore(buffer: object, dump: Dump, progress: bool | None, *, mapped: bool = False) -> None:
    """Replace the buffer's contents, or on an error change nothing.

    A `mapped` buffer has its rows already.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise DatasetError(f"{dump.path} is TorchRL's, which only a buffer or a storage can load")
    by_storage: dict[int, list[_Pair]] = {}
    for member, saved in _pairs(buffer, dump):
        _check(member, saved)
        by_storage.setdefault(id(member.storage), []).append((member, saved))
    _report_transforms(dump)
    plans = [(pairs, [] if mapped else _runs(*pairs[0])) for pairs in by_storage.values()]
    total = sum(stop - start for _, runs in plans for start, stop in runs)
    guard = contextlib.nullcontext() if mapped else undone_on_failure(buffer)
    with progress_bar(total, "importing", False if mapped else progress) as bar, guard:
        for pairs, runs in plans:
            with pairs[0][0].storage.mutex:
                _refill(pairs, None if mapped else runs, bar)
    port = buffer._own_port
    if port.prefetcher is not None:
        port.prefetcher.refill()
    buffer._batch_size = dump.settings.get("batch_size") or buffer.batch_size
    port.parts.counts[SAMPLE_CALLS] = dump.settings.get("sample_calls") or 0
    port.parts.counts[SAMPLED_ROWS] = dump.settings.get("sampled_items") or 0
    if dump.generator is not None:
        buffer.set_rng(dump.generator)


def _pairs(buffer: ReplayBuffer, dump: Dump) -> list[_Pair]:
    members = members_of(buffer)
    if len(members) != len(dump.members):
        saved, here = (
            f"an ensemble of {len(parts)}" if parts else "one buffer"
            for parts in (dump.members, members)
        )
        raise DatasetError(f"{dump.folder} holds {saved}, but this is {here}")
    pairs = zip(members, dump.members, strict=True)
    return [pair for member in pairs for pair in _pairs(*member)] or [(buffer, dump)]


def _check(buffer: ReplayBuffer, dump: Dump) -> None:
    """Refuse rows of another layout, and warn of what the buffer cannot take over."""
    storage = buffer.storage
    if dump.rows is None:
        return
    lanes = dump.rows.shape[1 : storage.ndim]
    if len(lanes) != storage.ndim - 1 or math.prod(lanes) != math.prod(dump.lanes):
        raise DatasetError(
            f"{dump.folder} has ndim={1 + len(dump.lanes)}, but this storage has {storage.ndim}"
        )
    if (
        isinstance(storage, TensorStorage)
        and storage.initialized
        and storage.grid.shape[1:] != lanes
    ):
        raise DatasetError(
            f"{dump.folder} has {list(lanes)} environments, but this storage has "
            f"{list(storage.grid.shape[1:])}"
        )
    if dump.sampler and buffer.sampler.priority_index is None:
        warn(f"{dump.sampler_folder} holds priorities, which this buffer's sampler does not use.")
    elif not dump.sampler and any(dump.sampler_folder.glob("*")):
        warn(f"The sampler's progress in {dump.sampler_folder} is not restored; it starts afresh.")


def _report_transforms(dump: Dump) -> None:
    for path in (dump.path / "transform.t", *dump.folder.glob("*_transform.pt")):
        if path.is_file() and (path.suffix == ".t" or _holds_tensors(path)):
            warn(
                f"{path} holds a transform's state as a pickle, which is not read. If you "
                "trust it, restore it with transform.load_state_dict(torch.load(...))."
            )


def _holds_tensors(path: Path) -> bool:
    with blaming(path), zipfile.ZipFile(path) as archive:
        return any("/data/" in name for name in archive.namelist())


def _runs(buffer: ReplayBuffer, dump: Dump) -> list[_Run]:
    """Return the runs of saved slots to write, oldest first."""
    room = -(-buffer.storage.max_size // math.prod(dump.lanes))
    cursor, steps = dump.cursor, dump.steps
    if not buffer.writer.follows_ring:
        return [(cursor, steps), (0, cursor)]
    if room == steps:
        # Going round once more leaves each row in its old slot, with the cursor where it was.
        return [(0, steps), (0, cursor)]
    lost = max(steps - room, 0)
    if lost and "rank_key" in dump.writer:
        raise DatasetError(
            f"{dump.folder} holds {steps} ranked rows, of which none is newest. To keep the best "
            f"{room}, give this buffer a TensorDictMaxValueWriter."
        )
    return [(min(cursor + lost, steps), steps), (max(cursor + lost - steps, 0), cursor)]


def _refill(pairs: list[_Pair], runs: list[_Run] | None, bar: Any) -> None:
    """Restore the buffers on one storage. TorchRL saved its rows once for each of them."""
    for buffer, _ in () if runs is None else pairs:
        if not isinstance(buffer.writer, ImmutableDatasetWriter):
            buffer.writer._empty()
        buffer.sampler._empty()
        buffer.storage._empty()
    indexes = [(index, dump) for buffer, dump in pairs if (index := _tuned(buffer, dump))]
    written = _in_place(pairs[0][1]) if runs is None else _written(*pairs[0], runs)
    for start, stop, slots in written:
        for index, dump in indexes:
            if dump.masses is not None:
                index.update(slots, dump.priorities(start, stop))
        bar.update(stop - start)
        poll()
    for index, dump in indexes:
        index.raise_highest(dump.highest)
    for buffer, dump in pairs:
        buffer.writer._write_count = dump.write_count or dump.steps


def _tuned(buffer: ReplayBuffer, dump: Dump) -> PriorityIndex | None:
    """Return the buffer's priorities, set to the saved exponents, if both sides have some."""
    index = buffer.sampler.priority_index
    if not dump.sampler or index is None:
        return None
    for place, name in ((ALPHA, "alpha"), (BETA, "beta"), (EPS, "eps")):
        index.settings[place] = dump.sampler[name]
    return index


def _written(
    buffer: ReplayBuffer, dump: Dump, runs: list[_Run]
) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Write the rows, and yield each piece's saved run with its new slots."""
    storage = buffer.storage
    for run in runs if dump.steps else ():
        for start, stop, rows in dump.chunks(*run):
            if buffer.writer.follows_ring:
                first, count = storage.append_rows(rows, True)
                yield start, stop, torch.arange(first, first + count) % storage.max_size
            else:
                yield start, stop, buffer.writer.extend(rows)


def _in_place(dump: Dump) -> Iterator[tuple[int, int, torch.Tensor]]:
    width = math.prod(dump.lanes)
    for start, stop in spans(0, dump.steps, 8 * width):
        yield start, stop, torch.arange(start * width, stop * width)
