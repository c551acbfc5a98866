"""Restores a buffer from a folder that TorchRL's `dumps` wrote."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.buffers.wiring import SAMPLE_CALLS, SAMPLED_ROWS
from tensorreplay.datasets.arrays import progress_bar, spans
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.memmaps import read_json
from tensorreplay.datasets.torchrl_dump import Dump, is_dump, open_dump, parsing
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.kernels.contract import ALPHA, BETA, EPS
from tensorreplay.samplers import PrioritizedSampler, SamplerWithoutReplacement
from tensorreplay.storages import LazyTensorStorage, Storage, TensorStorage
from tensorreplay.storages.journal import CURSOR, LAST, LENGTH
from tensorreplay.storages.labels import INDEX, RESERVED
from tensorreplay.writers import ImmutableDatasetWriter, RoundRobinWriter, TensorDictMaxValueWriter

_UNKNOWN_CAPACITY = 1000
_YOURSELF = "build the buffer and call its loads"


def capacity_of(path: Path) -> int:
    """Return the saved buffer's capacity, or the largest of an ensemble's."""
    return _capacity(open_dump(path))


def load_foreign(path: Path, part: Any) -> Any:
    """Serve `tensorreplay.load` and `loads`. Returns None for a folder that is not TorchRL's."""
    if not is_dump(path):
        return None
    if part is None:
        return load(path)
    load_into(ReplayBuffer(storage=part) if isinstance(part, Storage) else part, path)
    return part


def load(path: Path, *, mmap: bool = False, progress: bool | None = None) -> ReplayBuffer:
    """Build a buffer from the folder alone. With `mmap`, it reads the files where they lie."""
    dump = open_dump(path)
    if dump.members:
        warn(
            "TorchRL does not save how an ensemble mixes its members, so they are drawn evenly. "
            f"For another mix, {_YOURSELF}."
        )
    buffer = _built(dump, mmap, _capacity(dump))
    _restore(buffer, dump, path, progress, mapped=mmap)
    return buffer


def load_into(buffer: Any, path: Path, *, progress: bool | None = None) -> None:
    """Replace the buffer's contents. All is checked first, so that an error changes nothing."""
    if not isinstance(buffer, ReplayBuffer):
        raise DatasetError(f"{path} is TorchRL's, which only a buffer or a storage can load")
    _restore(buffer, open_dump(path), path, progress, mapped=False)


def _capacity(dump: Dump) -> int:
    if dump.rows is not None:
        return dump.rows.shape[0] * math.prod(dump.lanes)
    return max(map(_capacity, dump.members), default=0)


def _built(dump: Dump, mmap: bool, largest: int) -> ReplayBuffer:
    if dump.members:
        members = (_built(member, mmap, largest) for member in dump.members)
        return ReplayBufferEnsemble(*members)
    capacity, ndim = _capacity(dump), 1 + len(dump.lanes)
    if not capacity:
        warn(
            f"{dump.folder} is empty, and TorchRL does not save an empty storage's capacity; it "
            f"gets {largest or _UNKNOWN_CAPACITY} rows. For another, {_YOURSELF}."
        )
    capacity = capacity or largest or _UNKNOWN_CAPACITY
    parts: dict[str, Any] = {"storage": LazyTensorStorage(capacity, ndim=ndim)}
    first = dump.rows.read(0, 1) if dump.rows else None
    labelled = first is None or (isinstance(first, TensorDictBase) and INDEX in first)
    if dump.sampler:
        parts["sampler"] = PrioritizedSampler(capacity, **dump.sampler)  # type: ignore[arg-type]
    elif (dump.sampler_folder / "drop_last.memmap").exists():
        drop_last = any((dump.sampler_folder / "drop_last.memmap").read_bytes())
        parts["sampler"] = SamplerWithoutReplacement(drop_last=drop_last)
    if "rank_key" in dump.writer:
        key, labelled = dump.writer["rank_key"], True
        key = tuple(key) if isinstance(key, list) else key
        with parsing(dump.folder):
            parts["writer"] = TensorDictMaxValueWriter(rank_key=key)
            several = first is not None and first[key].numel() > 1
        if several:
            warn(f"A writer's reduction is not saved, so it is 'sum'. For another, {_YOURSELF}.")
    elif "generation_shape" in dump.writer:
        parts["writer"] = RoundRobinWriter(track_generations=True)
    if mmap and dump.rows is not None:
        parts["storage"], parts["writer"] = _mapped(dump, labelled), ImmutableDatasetWriter()
    for name in ("batch_size", "consume_after_n_samples"):
        if dump.settings.get(name):
            parts[name] = dump.settings[name]
    return (TensorDictReplayBuffer if labelled else ReplayBuffer)(**parts)


def _mapped(dump: Dump, labelled: bool) -> TensorStorage:
    assert dump.rows is not None
    rows = dump.rows.mapped()
    storage = TensorStorage(rows.exclude(*RESERVED) if labelled else rows, ndim=1 + len(dump.lanes))
    width, header = math.prod(dump.lanes), storage._header
    header[LENGTH] = dump.steps * width
    header[LAST] = ((dump.cursor - dump.shift) % dump.steps or dump.steps) * width
    header[CURSOR] = header[LAST] % storage.max_size
    storage._journal.stamps[: header[LENGTH]] = 1
    storage._journal.writes[: header[LENGTH]] = 1
    storage._journal.edit_all()
    return storage


def _pairs(buffer: ReplayBuffer, dump: Dump) -> list[tuple[ReplayBuffer, Dump]]:
    members = getattr(buffer, "_rbs", ())
    if len(members) != len(dump.members):
        saved, here = (
            f"an ensemble of {len(parts)}" if parts else "one buffer"
            for parts in (dump.members, members)
        )
        raise DatasetError(f"{dump.folder} holds {saved}, but this is {here}")
    pairs = zip(members, dump.members, strict=True)
    return [pair for member in pairs for pair in _pairs(*member)] or [(buffer, dump)]


def _restore(
    buffer: ReplayBuffer, dump: Dump, path: Path, progress: bool | None, mapped: bool
) -> None:
    pairs = _pairs(buffer, dump)
    if not mapped:
        for member, saved in pairs:
            _check(member, saved)
    generator = _generator(dump, path)
    if (path / "transform.t").exists():
        warn(
            f"{path / 'transform.t'} holds a transform's state as a pickle, which is not read. If "
            "you trust it, restore it with transform.load_state_dict(torch.load(...))."
        )
    runs = [[] if mapped else _runs(member, saved) for member, saved in pairs]
    total = sum(stop - start for each in runs for start, stop in each)
    with progress_bar(total, path.name, False if mapped else progress) as bar:
        for (member, saved), own in zip(pairs, runs, strict=True):
            with member.storage._lock:
                _refill(member, saved, own, bar, mapped)
    if buffer._prefetcher is not None:
        buffer._prefetcher.refill((), ())
    buffer._batch_size = dump.settings.get("batch_size") or buffer._batch_size
    buffer._counts[SAMPLE_CALLS] = dump.settings.get("sample_calls") or 0
    buffer._counts[SAMPLED_ROWS] = dump.settings.get("sampled_items") or 0
    if generator is not None:
        buffer.set_rng(generator)


def _generator(dump: Dump, path: Path) -> torch.Generator | None:
    if dump.rng_state is None:
        return None
    if read_json(path / "rng_state" / "meta.json").get("device") != "cpu":
        warn(f"{path / 'rng_state'} is an accelerator's generator, and is not restored.")
        return None
    try:
        return torch.Generator().set_state(dump.rng_state)
    except (RuntimeError, TypeError) as error:
        raise DatasetError(f"{path / 'rng_state'} is damaged: {error}") from error


def _check(buffer: ReplayBuffer, dump: Dump) -> None:
    """Raise what writing would, and warn of what the buffer cannot take over."""
    storage = buffer.storage
    if dump.rows is None:
        return
    lanes = dump.rows.shape[1 : storage.ndim]
    if len(lanes) != storage.ndim - 1 or math.prod(lanes) != math.prod(dump.lanes):
        raise DatasetError(
            f"{dump.folder} has ndim={1 + len(dump.lanes)}, but this storage has {storage.ndim}"
        )
    if isinstance(storage, TensorStorage) and storage.initialized:
        if storage._grid[1:] != lanes:
            raise DatasetError(
                f"{dump.folder} has {list(lanes)} environments, but this storage has "
                f"{list(storage._grid[1:])}"
            )
        with storage._lock:
            storage._check(dump.rows.read(0, 1), (1, *lanes), storage._grid)
    if dump.sampler and not isinstance(buffer.sampler, PrioritizedSampler):
        warn(f"{dump.sampler_folder} holds priorities, which this buffer's sampler does not use.")
    elif not dump.sampler and any(dump.sampler_folder.glob("*")):
        warn(f"The sampler's progress in {dump.sampler_folder} is not restored; it starts afresh.")


def _runs(buffer: ReplayBuffer, dump: Dump) -> list[tuple[int, int]]:
    """Return the runs of saved slots to write, oldest first."""
    room = -(-buffer.storage.max_size // math.prod(dump.lanes))
    cursor, steps = dump.cursor, dump.steps
    if not _is_ring(buffer):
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


def _is_ring(buffer: ReplayBuffer) -> bool:
    return isinstance(buffer.writer, (RoundRobinWriter, ImmutableDatasetWriter))


def _refill(
    buffer: ReplayBuffer, dump: Dump, runs: list[tuple[int, int]], bar: Any, mapped: bool
) -> None:
    storage, sampler = buffer.storage, buffer.sampler
    if not mapped:
        if not isinstance(buffer.writer, ImmutableDatasetWriter):
            buffer.writer._empty()
        sampler._empty()
        storage._empty()
    index = sampler._index if dump.sampler and isinstance(sampler, PrioritizedSampler) else None
    if index is not None:
        for place, name in ((ALPHA, "alpha"), (BETA, "beta"), (EPS, "eps")):
            index.settings[place] = dump.sampler[name]
    weighted, width = index is not None and dump.masses is not None, math.prod(dump.lanes)
    for run in runs if dump.steps else ():
        for start, stop, rows in dump.chunks(*run):
            if _is_ring(buffer):
                first, count = storage._append(rows, True)
                slots = torch.arange(first, first + count) % storage.max_size
            else:
                slots = buffer.writer.extend(rows)
            if index is not None and weighted:
                index.update(slots, dump.priorities(start, stop))
            bar.update(stop - start)
    if index is not None and weighted and mapped:
        for start, stop in spans(0, dump.steps, 8 * width):
            slots = torch.arange(start * width, stop * width)
            index.update((slots - dump.shift) % len(storage), dump.priorities(start, stop))
    tree = None if index is None else index.current()
    if tree is not None:
        tree.highest.fill_(dump.highest)
    buffer.writer._write_count = dump.write_count or dump.steps
