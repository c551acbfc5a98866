"""What a command's first argument names, and the options for reading it."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from tensorreplay import checkpoint
from tensorreplay.checkpoint.reading import MANIFEST
from tensorreplay.datasets import sources
from tensorreplay.datasets.lerobot.frames import Choice, Frames
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.datasets.tables.steps import Steps
from tensorreplay.datasets.torchrl_dump import Dump, open_dump


class Source(NamedTuple):
    """`format` is a key of `sources.FORMATS`."""

    path: Path
    format: str
    reading: Reading
    datasets: list[Path]
    """Where the datasets that a checkpoint refers to have moved."""
    choice: Choice

    def steps(self) -> contextlib.AbstractContextManager[Steps | Frames]:
        """Open a dataset: anything but a checkpoint or a TorchRL folder."""
        return sources.open_steps(self.path, self.reading, self.choice)

    def dumps(self) -> dict[str, Dump]:
        """Open a TorchRL folder's buffers, by the names that a checkpoint gives storages."""
        return dict(_buffers_in(open_dump(self.path, self.reading), ""))

    @property
    def nbytes(self) -> int:
        """The size of its files."""
        files = self.path.rglob("*") if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files if file.is_file())

    def checkpoints(self) -> dict[str, Path]:
        """Return a checkpoint's folder, or each shard's, by the prefix of its parts' names."""
        return {f"{shard.name}/": shard for shard in _shards(self.path)} or {"": self.path}

    def contents(self, verify: bool) -> Iterator[tuple[str, checkpoint.Contents]]:
        """Open each of `checkpoints` in turn."""
        for prefix, folder in self.checkpoints().items():
            yield prefix, checkpoint.contents(folder, verify=verify, datasets=self.datasets)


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
    kind = "checkpoint" if _shards(path) else sources.format_of(path)
    if kind != "lerobot":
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


def _buffers_in(dump: Dump, prefix: str) -> Iterator[tuple[str, Dump]]:
    for number, member in enumerate(dump.members):
        yield from _buffers_in(member, f"{prefix}member{number}/")
    if not dump.members:
        yield f"{prefix}storage", dump
