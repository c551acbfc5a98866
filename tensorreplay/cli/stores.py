"""The rows of every format, seen alike and without reading their bulk."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorreplay import checkpoint
from tensorreplay.cli.source import Source, buffers_in
from tensorreplay.datasets import sources
from tensorreplay.datasets import stored_episodes as stored
from tensorreplay.datasets.streaming import spans
from tensorreplay.datasets.tables.arrays import Key, show
from tensorreplay.datasets.tables.steps import Steps
from tensorreplay.datasets.torchrl_dump import Dump, open_dump
from tensorreplay.schema import Leaf
from tensorreplay.storages.labels import RESERVED


class Store(NamedTuple):
    """One storage or table. A table has no capacity."""

    name: str
    rows: int
    capacity: int | None
    lanes: int
    leaves: dict[tuple[Any, ...], Leaf]
    pieces: Callable[[Key | None], Iterable[tuple[int, stored.Columns]]]
    """Yields the rows in time order, with at least their ids, flags and the given key."""
    priorities: Callable[[], Iterable[np.ndarray]] | None = None


def stores_in(source: Source, details: dict[str, Any], verify: bool) -> Iterator[Store]:
    """Yield each store while it is open. What only a checkpoint knows goes in `details`."""
    if source.format == "checkpoint":
        for prefix, folder in source.checkpoints().items():
            yield from _of_checkpoint(prefix, checkpoint.contents(folder, verify=verify), details)
    elif source.format == "torchrl":
        for name, dump in buffers_in(open_dump(source.path, source.reading)):
            yield _of_dump(name, dump)
    else:
        with sources.open_steps(source.path, source.reading) as steps:
            yield _of_steps(steps)


def _of_checkpoint(
    prefix: str, found: checkpoint.Contents, details: dict[str, Any]
) -> Iterator[Store]:
    details["version"] = found.version
    details.setdefault("parts", {}).update(
        {f"{prefix}{path}".rstrip("/"): kind for path, kind in found.classes.items()}
    )
    details.setdefault("needs", {}).update(found.needs)
    for name, storage in found.storages.items():
        yield _of_storage(prefix + name, storage, found.priorities.get(name))


def _of_storage(name: str, storage: Any, priorities: Any) -> Store:
    leaves = _own(stored.leaves_in(stored.first_row(storage), 0)) if len(storage) else {}

    def pieces(_: Key | None) -> Iterator[tuple[int, stored.Columns]]:
        for slots, columns in stored.in_time_order(storage, stored.bytes_of(leaves)):
            yield len(slots), columns

    def weights() -> Iterator[np.ndarray]:
        return (np.asarray(priorities[a:b]) for a, b in spans(0, len(priorities), 8))

    capacity = storage.max_size if storage.max_size <= 2**40 else None
    lanes = storage.grid.width
    return Store(
        name, len(storage), capacity, lanes, leaves, pieces, None if priorities is None else weights
    )


def _of_dump(name: str, dump: Dump) -> Store:
    lanes, lead = math.prod(dump.lanes), 1 + len(dump.lanes)
    leaves = _own(stored.leaves_in(dump.rows.read(0, 1), lead)) if dump.rows else {}

    def pieces(reward: Key | None) -> Iterator[tuple[int, stored.Columns]]:
        light = dump.only([*stored.MARK_KEYS, *([reward] if reward else [])])
        for run in ((dump.cursor, dump.steps), (0, dump.cursor)):
            for start, stop, rows in light.chunks(*run):
                count = (stop - start) * lanes
                yield count, functools.partial(_column, rows, count)

    def weights() -> Iterator[np.ndarray]:
        return (dump.priorities(a, b).numpy() for a, b in spans(0, dump.steps, 8 * lanes))

    weighted = None if dump.masses is None else weights
    return Store(name, dump.steps * lanes, dump.capacity or None, lanes, leaves, pieces, weighted)


def _of_steps(steps: Steps) -> Store:
    def pieces(reward: Key | None) -> Iterator[tuple[int, stored.Columns]]:
        for rows in steps.chunks(only=[reward] if reward else []):
            yield len(rows), functools.partial(_column, rows, len(rows))

    return Store("steps", steps.rows, None, 1, stored.leaves_in(next(steps.chunks()), 1), pieces)


def _own(leaves: dict[tuple[Any, ...], Leaf]) -> dict[tuple[Any, ...], Leaf]:
    """Leave out the keys that describe a sample."""
    return {key: leaf for key, leaf in leaves.items() if show(key) not in RESERVED}


def _column(rows: Any, count: int, key: Key) -> np.ndarray | None:
    for part in key:
        rows = rows.get(part, None) if hasattr(rows, "get") else None
    return stored.as_column(rows, count)
