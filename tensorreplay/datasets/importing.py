"""The one way in for every supported dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.checkpoint.journal import COLUMNS
from tensorreplay.checks import Count
from tensorreplay.datasets import sources, torchrl_import
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.lerobot.frames import Choice, Frames
from tensorreplay.datasets.stored_episodes import column
from tensorreplay.datasets.tables.arrays import progress_bar, spans
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.datasets.tables.steps import EPISODE, Steps
from tensorreplay.datasets.torchrl_dump import members_of, open_dump
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.storages import LazyTensorStorage
from tensorreplay.storages.labels import BY_ID


class Target(Protocol):
    """A buffer of any kind: local, or on Ray."""

    @property
    def write_count(self) -> int: ...
    def __len__(self) -> int: ...
    def extend(self, data: Any, /) -> object: ...
    def empty(self) -> object: ...


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Buffer = TypeVar("Buffer", bound=Target, default=TensorDictReplayBuffer)
else:
    Buffer = Target


def import_dataset(
    source: str | os.PathLike[str] | Iterable[Any] | Mapping[Any, Any] | TensorDictBase,
    buffer: Buffer | Callable[[int], Buffer] | None = None,
    *,
    keys: Mapping[str, str | Sequence[str] | None] | None = None,
    exclude: Sequence[str] = (),
    max_episode_steps: int | None = None,
    ends: Literal["auto", "flags", "jumps"] = "auto",
    final_step: Literal["drop", "keep"] | None = None,
    time_dim: int | None = None,
    dtype: torch.dtype | None = None,
    progress: bool | None = None,
    layout: Literal["plain", "dreamer", "dreamer3", "rlds", "ogbench", "autoreset"] | None = None,
    episodes: Iterable[SupportsIndex] | None = None,
    image_size: Count | Sequence[Count] | None = None,
    video: Literal["decode", "on_demand"] = "decode",
) -> Buffer:
    """Stream a dataset into a buffer, as steps in TorchRL's layout, and return the buffer.

    Args:
        source: An HDF5 or .npz file, a folder or list of those, a zarr store, a Minari dataset (its
            folder, id or object), a folder from TorchRL's `dumps`, a dict of arrays, or a list
            with such a dict for each episode. A LeRobot folder keeps its own keys.
        buffer: A buffer to extend, or a function from the number of rows to one. By default, a
            `TensorDictReplayBuffer` in RAM that the rows fill.
        keys: The array for a role whose usual names do not fit, or None for no array. Roles are
            observation, next_observation, action, reward, terminated, truncated, done,
            not_done, start, episode and offsets. Several arrays may make the observation.
        exclude: Arrays or groups to leave out, such as "infos" or "infos/qpos".
        max_episode_steps: The time limit, for files that do not record where it struck.
        ends: "flags" never infers an end. "jumps" also ends an episode wherever the next
            observation is not the following row's. "auto" does that if timeouts are missing.
        final_step: What becomes of a truncated episode's last step if its next observation was
            not saved: "drop" it, or "keep" it with its own observation as the next.
        time_dim: 0 for arrays of [time, envs], or 1 for [episodes, time].
        dtype: The dtype for all floating-point arrays. By default each keeps its own.
        progress: Whether to show a bar. By default only a terminal shows it.
        layout: How rows line up, where a file does not show it: "plain", "dreamer", "dreamer3",
            "rlds", "ogbench" or "autoreset".
        episodes: The numbers of a LeRobot folder's episodes to import. By default, all.
        image_size: A side, or (height, width), to resize a LeRobot folder's images to.
        video: "decode" stores a LeRobot folder's frames. "on_demand" leaves them in its videos,
            and decodes those that are read.

    >>> rb = import_dataset({
    ...     "observations": [0.0, 1.0, 5.0], "next_observations": [1.0, 2.0, 6.0],
    ...     "actions": [1, 0, 1], "rewards": [1, 1, 1], "terminals": [0.0, 0.0, 1.0]})
    >>> rb["episode"], rb["next", "truncated"].flatten()
    (tensor([0, 0, 1]), tensor([False,  True, False]))
    """
    if not (buffer is None or hasattr(buffer, "extend") or callable(buffer)):
        raise TypeError(f"buffer must be a buffer or a function, got {type(buffer).__name__}")
    if not isinstance(keys, Mapping | None):
        raise TypeError(f"keys must be a dict from roles to names, got {keys!r}")
    excluded = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    options = (max_episode_steps, ends, final_step, time_dim, dtype, progress)
    reading = Reading(dict(keys or {}), excluded, *options, layout=layout, in_ram=buffer is None)
    choice = Choice(episodes, image_size, video)
    if isinstance(source, (str, os.PathLike)):
        source = sources.locate(source)
        if sources.format_of(source) == "torchrl":
            choice.refuse()
            return cast(Buffer, _from_torchrl(source, buffer, reading))
    with sources.open_steps(source, reading, choice) as steps:
        made = _made(buffer, steps.rows)
        write(steps, made, progress)
    return cast(Buffer, made)


def write(steps: Steps | Frames, buffer: Target, progress: bool | None) -> None:
    """Extend a buffer by all steps. If the file turns out to be damaged, by none."""
    if isinstance(buffer, ReplayBufferEnsemble):
        raise TypeError("a dataset's steps go into one member of an ensemble: pass rb[i]")
    if isinstance(steps, Frames):
        _write_frames(steps, buffer, progress)
    else:
        _write_steps(steps, buffer, progress)


def _write_frames(frames: Frames, buffer: Target, progress: bool | None) -> None:
    """Also give the storage the dataset's facts, and its videos."""
    storage: Any = buffer.storage if isinstance(buffer, ReplayBuffer) else None
    refers = frames.on_demand and bool(frames.sizes)
    plain = isinstance(storage, LazyTensorStorage) and storage.keeps_rows_as == COLUMNS
    if refers and not (plain and storage.current_columns() is None):
        raise ValueError(
            "video='on_demand' needs a new LazyTensorStorage or LazyMemmapStorage, without "
            "deduplicate, compress or dtypes. To mix datasets, make each a member of an ensemble."
        )
    if storage is None:
        return _write_steps(frames, buffer, progress)
    before, about = storage.about, frames.about
    if len(storage):
        unlike = [name for name in about if name != BY_ID and before.get(name) != about[name]]
        if unlike:
            warn(
                f"The buffer's earlier rows differ from the dataset in {unlike}, so storage.about "
                "leaves that out. In an ensemble each dataset keeps its own."
            )
        about = {name: fact for name, fact in (before | about).items() if name not in unlike}
    else:
        about = {name: fact for name, fact in before.items() if name != BY_ID} | about
    storage.about = about
    try:
        _write_steps(frames, buffer, progress)
        if refers:
            storage.refer_to(frames.videos, frames.sizes)
    except BaseException:
        storage.about = before
        if refers:  # Its rows would pass references for frames.
            buffer.empty()
        raise


def _write_steps(steps: Steps | Frames, buffer: Target, progress: bool | None) -> None:
    if isinstance(buffer, ReplayBuffer):
        if buffer.storage.ndim > 1:
            raise ValueError("a dataset's steps need a one-dimensional storage")
        if steps.rows > buffer.storage.max_size:
            warn(f"The buffer holds only {buffer.storage.max_size} of the {steps.rows} steps.")
    fresh = not (len(buffer) or buffer.write_count)
    if not fresh:
        read_through(steps, progress)
    with progress_bar(steps.rows, "importing", progress) as bar:
        try:
            for chunk in steps.chunks(_unused_episode(buffer)):
                buffer.extend(chunk)
                bar.update(len(chunk))
        except DatasetError:
            if fresh:
                buffer.empty()
            raise


def read_through(steps: Steps | Frames, progress: bool | None) -> None:
    """Read every step, which finds the damage that a file's checksums or codecs can show."""
    with progress_bar(steps.rows, "checking", progress) as bar:
        for chunk in steps.chunks():
            bar.update(len(chunk))


def _made(buffer: Target | Callable[[int], Target] | None, rows: int) -> Target:
    if buffer is None:
        return TensorDictReplayBuffer(storage=LazyTensorStorage(rows))
    made = buffer(rows) if callable(buffer) else buffer
    if not (hasattr(made, "extend") and hasattr(made, "write_count")):
        raise TypeError(f"expected a buffer, got {type(made).__name__}")
    return made


def _from_torchrl(path: Path, buffer: Any, reading: Reading) -> Target:
    dump = open_dump(path, reading, buffer)
    if buffer is None:
        return torchrl_import.build(dump, progress=reading.progress)
    buffer = _made(buffer, dump.capacity)
    if any(len(member) for member in members_of(buffer) or [buffer]):
        raise ValueError("a TorchRL folder replaces a buffer's rows: to do that, use buffer.loads")
    torchrl_import.restore(buffer, dump, reading.progress)
    return buffer


def _unused_episode(buffer: Target) -> int:
    """Return an episode number above every stored one, so that two imports stay apart."""
    if not isinstance(buffer, ReplayBuffer):  # Its rows are elsewhere. No episode is empty.
        return buffer.write_count
    storage, highest = buffer.storage, -1
    with storage.mutex:
        for start, stop in spans(0, len(storage), 1 << 12):
            ids = column(storage, EPISODE, np.arange(start, stop))
            if ids is None:
                return 0
            highest = max(highest, int(ids.max()))
    return highest + 1


def open_named(name: str, **options: Any) -> Target:
    """Import the dataset that a path, or one of TorchRL's ids such as "minari:ID", names."""
    if name.startswith("d4rl:"):
        raise DatasetError(
            f"{name} would have to be downloaded: give the path of its HDF5 file, or a dataset "
            "from torchrl.data.datasets"
        )
    return import_dataset(name.removeprefix("minari:"), **options)
