"""`tensorreplay warmup`: compile the kernels by running a small program of each kind."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.arena import CPU
from tensorreplay.kernels import backend_for, portable

_ROWS = 64
_LONG_BATCH = 1 << 13
"""Enough rows for the copies that let other threads run."""


def run(options: argparse.Namespace) -> str:
    """Fill the cache, and say where it is."""
    if backend_for(CPU) is portable.BACKEND:
        return "nothing to compile: Numba is not in use"
    from tensorreplay.kernels.cpu import cache, jit

    if cache.folder() is None:
        raise OSError("no folder for the kernels can be written to: set NUMBA_CACHE_DIR")
    patience, jit.PATIENCE, jit.NOTICE.is_due = jit.PATIENCE, 0.0, False
    try:
        for program in (_rows, _priorities, _episodes, _subsets, _scores, _frames, _ragged):
            program()
    finally:
        jit.PATIENCE = patience
    return f"the kernels are ready in {cache.folder()}"


def _steps(count: int = _ROWS) -> TensorDict:
    time = torch.arange(count)
    seen, done = torch.zeros(count, 16), time[:, None] % 8 == 7
    after = {"observation": seen, "reward": torch.zeros(count, 1), "done": done}
    return TensorDict(observation=seen, episode=time // 8, next=after, batch_size=[count])


def _used(rows: TensorDict | None = None, storage: Any = None, **parts: Any) -> Any:
    """Return a buffer that was sampled after a large write, and after a small one."""
    rows = _steps() if rows is None else rows
    storage = tr.LazyTensorStorage(len(rows)) if storage is None else storage
    buffer = tr.TensorDictReplayBuffer(storage=storage, **parts)
    for some in (rows, rows[:2], rows[2:4]):
        buffer.extend(some)
        buffer.sample(8)
    return buffer


def _rows() -> None:
    buffer = _used(_steps(_LONG_BATCH), sampler=tr.SamplerWithoutReplacement())
    buffer[torch.arange(2)] = _steps(2)
    buffer.extend(_steps(2))
    buffer.sample(_LONG_BATCH)
    ensemble = tr.ReplayBufferEnsemble(_used(), _used(), sample_from_all=True)
    for size in (8, _LONG_BATCH):
        ensemble.sample(size)
    tr.ReplayBufferEnsemble(_used(), pad_to={"observation": 32}).sample(8)


def _priorities() -> None:
    for dtype in (torch.float32, torch.float64):
        buffer = _used(sampler=tr.PrioritizedSampler(_ROWS, 0.6, 0.4, dtype=dtype))
        buffer.update_priority(torch.arange(2), torch.ones(2))


def _episodes() -> None:
    for interleave in (False, True):
        for flag in ((), (1,)):
            rows, storage = _steps(), tr.LazyTensorStorage(_ROWS, interleave=interleave)
            rows["next", "done"] = rows["next", "done"].reshape(-1, *flag)
            _used(rows, storage, sampler=tr.SliceSampler(slice_len=4))
    buffer = _used(sampler=tr.PrioritizedSliceSampler(_ROWS, 0.6, 0.4, slice_len=4))
    buffer.update_priority(torch.arange(2), torch.ones(2))
    tr.Episodes(buffer)[0]
    _used(views=[tr.NStep(n=3, gamma=0.9)])
    _used(views=[tr.Sequence(4)])


def _subsets() -> None:
    buffer = _used(count_draws=True)
    subset = buffer.subset(lambda rows: rows["episode"] > 1)
    for _ in range(2):
        subset.sample(8)
        buffer.extend(_steps(2))


def _scores() -> None:
    for dtype in (torch.float32, torch.float64):
        rows = _steps().set("score", torch.arange(_ROWS, dtype=dtype))
        rows["observation"] = rows["observation"].to(dtype) + rows["score"][:, None]
        _used(rows, writer=tr.TensorDictMaxValueWriter("score"), sampler=tr.SoftmaxSampler("score"))
        _used(rows, writer=tr.DiversityWriter("score", "observation", cutoff=1))


def _frames() -> None:
    _used(storage=tr.LazyTensorStorage(_ROWS, deduplicate={"observation": 1})).sample(_LONG_BATCH)


def _ragged() -> None:
    rows = _steps().set("ids", torch.zeros(_ROWS, 16, dtype=torch.int64))
    _used(rows, tr.LazyTensorStorage(_ROWS, ragged={"ids": 16 * _ROWS})).sample(_LONG_BATCH)
