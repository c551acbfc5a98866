"""`tensorreplay convert`. Rows pass through files beside the destination, never through RAM."""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
from pathlib import Path
from typing import TypeVar

from tensorreplay.arena import Files
from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.cli.source import Source, source_of
from tensorreplay.datasets import export_minari, torchrl_import
from tensorreplay.datasets.importing import write
from tensorreplay.datasets.minari_export import appearing, declare_namespaces, folder_for
from tensorreplay.datasets.torchrl_dump import Dump, open_dump
from tensorreplay.errors import plain
from tensorreplay.indexes.drawable import drawable_of
from tensorreplay.storages import LazyTensorStorage, Storage

Chosen = TypeVar("Chosen")
_FOR_MINARI = ("storage", "env", "observation_key", "action_key")


def run(options: argparse.Namespace) -> str:
    """Write the destination, which appears whole or not at all."""
    source = source_of(options)
    folder, rows = (_to_minari if options.to == "minari" else _to_checkpoint)(source, options)
    return plain(f"{folder}: wrote {rows:,} rows")


def _to_checkpoint(source: Source, options: argparse.Namespace) -> tuple[Path, int]:
    for name in _FOR_MINARI:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --to minari")
    if source.format == "checkpoint":
        raise ValueError(f"{source.path} is a checkpoint already. To export it, pass --to minari.")
    folder = Path(options.destination).expanduser()
    if os.path.lexists(folder) and not _is_vacant(folder):
        raise FileExistsError(f"{folder} already exists, and is not an empty folder to replace")
    with appearing(folder) as draft:
        buffer = _staged(source, draft.parent)
        buffer.dumps(draft)
        return folder, int(buffer.stats()["size"])


def _is_vacant(folder: Path) -> bool:
    """Tell whether a path is an empty folder that another can be renamed to."""
    pinned = folder.is_symlink() or folder.is_mount() or folder.samefile(os.curdir)
    return not pinned and folder.is_dir() and not any(folder.iterdir())


def _to_minari(source: Source, options: argparse.Namespace) -> tuple[Path, int]:
    named = Path(options.destination).expanduser()
    is_path = named.is_absolute() or options.destination.startswith(".")
    root, dataset_id = (named.parent, named.name) if is_path else (None, options.destination)
    folder = folder_for(dataset_id, root)
    observed = [tuple(key.split("/")) for key in options.observation_key or ["observation"]]
    with appearing(folder) as draft:
        storage = _one_storage(source, options.storage, draft.parent)
        export_minari(
            storage,
            dataset_id,
            root=draft.with_name("export"),
            env=options.env,
            observation_key=observed if len(observed) > 1 else observed[0],
            action_key=tuple((options.action_key or "action").split("/")),
            progress=options.progress,
        ).rename(draft)
        drawable = drawable_of(storage, None)
    declare_namespaces(folder, dataset_id)
    return folder, len(storage) if drawable is None else drawable.count()


def _one_storage(source: Source, name: str | None, scratch: Path) -> Storage:
    if source.format == "checkpoint":
        each = source.contents(verify=True)
        storages = {prefix + n: s for prefix, found in each for n, s in found.storages.items()}
        return _chosen(storages, name, source)
    if source.format == "torchrl":
        return _staged(source, scratch, _chosen(source.dumps(), name, source)).storage
    _chosen({"steps": None}, name, source)
    return _staged(source, scratch).storage


def _chosen(choices: dict[str, Chosen], name: str | None, source: Source) -> Chosen:
    if name is None and len(choices) == 1:
        return next(iter(choices.values()))
    if name is None or name not in choices:
        raise ValueError(f"{source.path} holds {list(choices)}: choose one with --storage NAME")
    return choices[name]


def _staged(source: Source, scratch: Path, member: Dump | None = None) -> ReplayBuffer:
    progress, on_disk = source.reading.progress, functools.partial(_on_disk, scratch)
    if source.format == "torchrl":
        dump = member or open_dump(source.path, source.reading)
        return torchrl_import.build(dump, on_disk, progress=progress)
    with source.steps() as steps:
        buffer = TensorDictReplayBuffer(storage=on_disk(steps.rows))
        write(steps, buffer, progress)
    return buffer


def _on_disk(scratch: Path, capacity: int, ndim: int = 1) -> Storage:
    """Return a storage that is in files now, and that `tensorreplay.load` will put in RAM."""
    storage = LazyTensorStorage(capacity, ndim=ndim)
    storage._arena.memory = Files(tempfile.mkdtemp(dir=scratch))
    return storage
