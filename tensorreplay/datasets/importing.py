"""The one way in for every supported dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.datasets import sources, torchrl_import
from tensorreplay.datasets.arrays import progress_bar, spans
from tensorreplay.datasets.errors import warn
from tensorreplay.datasets.steps import Reading
from tensorreplay.storages import LazyTensorStorage


def import_dataset(
    source: Any,
    buffer: ReplayBuffer | Callable[[int], ReplayBuffer] | None = None,
    *,
    keys: Mapping[str, str | None] | None = None,
    exclude: Sequence[str] = (),
    max_episode_steps: int | None = None,
    ends: Literal["auto", "flags", "jumps"] = "auto",
    final_step: Literal["drop", "keep"] | None = None,
    time_dim: Literal[0, 1] | None = None,
    dtype: torch.dtype | None = None,
    progress: bool | None = None,
) -> ReplayBuffer:
    """Stream a dataset into a buffer, as steps in TorchRL's layout, and return the buffer.

    Args:
        source: An HDF5 or .npz file, a dict of arrays, a Minari dataset (its folder, id or
            object), or a folder from TorchRL's `dumps`.
        buffer: A buffer to extend, or a function from the number of rows to one. By default, a
            `TensorDictReplayBuffer` in RAM that the rows fill.
        keys: The array for a role whose usual names do not fit, or None for no array. Roles are
            observation, next_observation, action, reward, terminated, truncated, done,
            not_done, start and episode.
        exclude: Arrays or groups to leave out, such as "infos" or "infos/qpos".
        max_episode_steps: The time limit, for files that do not record where it struck.
        ends: "flags" never infers an end. "jumps" also ends an episode wherever the next
            observation is not the following row's. "auto" does that if timeouts are missing.
        final_step: What becomes of a truncated episode's last step if its next observation was
            not saved: "drop" it, or "keep" it with its own observation as the next.
        time_dim: 0 for arrays of [time, envs], or 1 for [episodes, time].
        dtype: The dtype for all floating-point arrays. By default each keeps its own.
        progress: Whether to show a bar. By default only a terminal shows it.

    >>> rb = import_dataset({
    ...     "observations": [0.0, 1.0, 5.0], "next_observations": [1.0, 2.0, 6.0],
    ...     "actions": [1, 0, 1], "rewards": [1, 1, 1], "terminals": [0.0, 0.0, 1.0]})
    >>> rb["episode"], rb["next", "truncated"].flatten()
    (tensor([0, 0, 1]), tensor([False,  True, False]))
    """
    if not (buffer is None or isinstance(buffer, ReplayBuffer) or callable(buffer)):
        raise TypeError(f"buffer must be a buffer or a function, got {type(buffer).__name__}")
    excluded = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    reading = Reading(keys or {}, excluded, max_episode_steps, ends, final_step, time_dim, dtype)
    name = "import"
    if isinstance(source, (str, os.PathLike)):
        source = sources.locate(source)
        name = source.name
        if sources.format_of(source) == "torchrl":
            return _from_torchrl(source, buffer, reading, progress)
    with sources.open_steps(source, reading) as steps:
        if buffer is None:
            buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps.rows))
        elif not isinstance(buffer, ReplayBuffer):
            buffer = buffer(steps.rows)
        if buffer.storage.ndim > 1:
            raise ValueError("a dataset's steps need a one-dimensional storage")
        if steps.rows > buffer.storage.max_size:
            warn(f"The buffer holds only {buffer.storage.max_size} of the {steps.rows} steps.")
        with progress_bar(steps.rows, name, progress) as bar:
            for chunk in steps.chunks(_unused_episode(buffer)):
                buffer.extend(chunk)
                bar.update(len(chunk))
    return buffer


def _from_torchrl(path: Path, buffer: Any, reading: Reading, progress: bool | None) -> ReplayBuffer:
    if reading != Reading():
        raise ValueError("a TorchRL folder is read as it was saved, and takes no reading options")
    if buffer is None:
        return torchrl_import.load(path, progress=progress)
    if not isinstance(buffer, ReplayBuffer):
        buffer = buffer(torchrl_import.capacity_of(path))
    if any(len(member) for member in getattr(buffer, "_rbs", [buffer])):
        raise ValueError("a TorchRL folder replaces a buffer's rows: to do that, use buffer.loads")
    torchrl_import.load_into(buffer, path, progress=progress)
    return buffer  # type: ignore[no-any-return]


def _unused_episode(buffer: ReplayBuffer) -> int:
    """Return an episode number above every stored one, so that two imports stay apart."""
    storage, highest = buffer.storage, -1
    with storage._lock:
        try:
            for start, stop in spans(0, len(storage), 1 << 12):
                ids = storage._column(("episode",), torch.arange(start, stop))
                highest = max(highest, int(ids.max()))
        except (LookupError, TypeError):
            return 0
    return highest + 1
