"""What a command's first argument names, and the options for reading it."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from tensorreplay.checkpoint.reading import MANIFEST
from tensorreplay.datasets import sources
from tensorreplay.datasets.lerobot.folder import is_lerobot
from tensorreplay.datasets.lerobot.frames import Choice, Frames
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.datasets.tables.steps import Steps
from tensorreplay.datasets.torchrl_dump import Dump

FORMAT_NAMES = {
    "checkpoint": "tensorreplay checkpoint",
    "torchrl": "TorchRL folder",
    "minari": "Minari dataset",
    "hdf5": "HDF5 dataset",
    "npz": "NumPy .npz dataset",
    "zarr": "zarr store",
    "files": "folder of files",
    "lerobot": "LeRobot dataset",
}


class Source(NamedTuple):
    """`format` is a key of `FORMAT_NAMES`."""

    path: Path
    format: str
    reading: Reading
    datasets: list[Path]
    """Where the datasets that a checkpoint refers to have moved."""
    choice: Choice

    @contextlib.contextmanager
    def steps(self) -> Iterator[Steps | Frames]:
        """Open a dataset: anything but a checkpoint or a TorchRL folder."""
        if self.format == "lerobot":
            yield Frames(self.path, self.reading, self.choice)
        else:
            with sources.open_steps(self.path, self.reading) as steps:
                yield steps

    @property
    def nbytes(self) -> int:
        """The size of its files."""
        files = self.path.rglob("*") if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files if file.is_file())

    def checkpoints(self) -> dict[str, Path]:
        """Return a checkpoint's folder, or each shard's, by the prefix of its parts' names."""
        return {f"{shard.name}/": shard for shard in _shards(self.path)} or {"": self.path}


def source_of(options: argparse.Namespace) -> Source:
    """Find the source, and refuse options that do not apply to it."""
    reading = Reading(
        dict(options.key),
        tuple(options.exclude),
        options.max_episode_steps,
        options.ends,
        options.final_step,
        options.time_dim,
        options.dtype and getattr(torch, options.dtype),
        options.progress,
        layout=options.layout,
    )
    path = sources.locate(options.source)
    choice = Choice(options.episodes, options.image_size, getattr(options, "video", "decode"))
    if is_lerobot(path):
        kind = "lerobot"
    else:
        kind = "checkpoint" if _shards(path) else sources.format_of(path)
        choice.refuse()
    if kind == "checkpoint" and reading != Reading():
        raise ValueError(f"{path} is a checkpoint, which takes no options for reading datasets")
    if options.dataset and kind != "checkpoint":
        raise ValueError(f"--dataset is for checkpoints, and {path} is none")
    return Source(path, kind, reading, [folder.expanduser() for folder in options.dataset], choice)


def _shards(path: Path) -> list[Path]:
    """Return every folder that a sharded buffer saved, also those that are missing."""
    found = sorted(path.glob("shard-*-of-*")) if path.is_dir() else []
    total = found[0].name.rpartition("-")[2] if found else ""
    if (path / MANIFEST).exists() or not total.isdecimal() or len(total) > 4:
        return []
    return [path / f"shard-{number}-of-{total}" for number in range(int(total))]


def buffers_in(dump: Dump, prefix: str = "") -> Iterator[tuple[str, Dump]]:
    """Yield the buffers of a TorchRL folder, by the names that a checkpoint gives storages."""
    for number, member in enumerate(dump.members):
        yield from buffers_in(member, f"{prefix}member{number}/")
    if not dump.members:
        yield f"{prefix}storage", dump
