"""The rows of every format seen alike, and what `inspect` finds out about them in one pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tensorreplay import checkpoint
from tensorreplay.cli.source import Source
from tensorreplay.datasets import stored_episodes as stored
from tensorreplay.datasets.lerobot.frames import Frames
from tensorreplay.datasets.stored_episodes import Numbering, bytes_of
from tensorreplay.datasets.tables.arrays import Key, progress_bar, show, spans
from tensorreplay.datasets.tables.steps import REWARD, Steps
from tensorreplay.datasets.torchrl_dump import Dump
from tensorreplay.indexes.drawable import drawable_of
from tensorreplay.schema import Leaf
from tensorreplay.schema.tree import VARIES
from tensorreplay.storages.labels import BY_ID, END_NAMES, EPISODE_IDS, RESERVED

_BINS, _STRIP = 40, 8
_FLAGS = tuple(("next", name) for name in END_NAMES)
_LENGTH, _RETURN, _DONE, _TERMINATED = range(4)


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
    removed: int = 0
    dataset: str | None = None
    """The folder that a checkpoint refers to for these rows."""
    ended: bool = False
    """Whether every episode is whole, with or without a flag on its last row."""
    by_id: bool = False
    """Whether only ids part episodes, as flags may come before their last rows."""
    strip: Callable[[int], dict[str, np.ndarray]] | None = None
    """Returns that many frames of one episode, for each camera."""
    ragged: Mapping[Key, tuple[int, int]] = MappingProxyType({})
    """Each ragged key's elements, and its room."""


def stores_in(source: Source, details: dict[str, Any], verify: bool) -> Iterator[Store]:
    """Yield each store while it is open. What only a checkpoint knows goes in `details`."""
    if source.format == "checkpoint":
        for prefix, found in source.contents(verify):
            yield from _of_checkpoint(prefix, found, details)
    elif source.format == "torchrl":
        for name, dump in source.dumps().items():
            yield _of_dump(name, dump)
    else:
        with source.steps() as steps:
            yield _of_frames(steps, details) if isinstance(steps, Frames) else _of_steps(steps)


def _of_checkpoint(
    prefix: str, found: checkpoint.Contents, details: dict[str, Any]
) -> Iterator[Store]:
    details["version"] = found.version
    details.setdefault("parts", {}).update(
        {f"{prefix}{path}".rstrip("/"): kind for path, kind in found.classes.items()}
    )
    details.setdefault("needs", {}).update(found.needs)
    for name, storage in found.storages.items():
        store = _of_storage(prefix + name, storage, found.priorities.get(name))
        drawable, dataset = drawable_of(storage, None), found.datasets.get(name)
        removed = 0 if drawable is None else len(storage) - drawable.count()
        by_id = bool(storage.about.get(BY_ID))
        yield store._replace(
            removed=removed, dataset=str(dataset) if dataset else None, by_id=by_id
        )


def _of_storage(name: str, storage: Any, priorities: Any) -> Store:
    first = 0 if storage.ndim == 1 else (0,) * storage.ndim
    leaves = _own(stored.leaves_in(storage.get(first), 0)) if len(storage) else {}
    ragged = {
        key: (int(storage.read_lengths(key, np.arange(len(storage))).sum()), room)
        for key, room in storage.ragged.items()
        if key in leaves
    }

    def pieces(_: Key | None) -> Iterator[tuple[int, stored.Columns]]:
        for slots, columns in stored.in_time_order(storage, stored.bytes_of(leaves)):
            yield len(slots), columns

    def weights() -> Iterator[np.ndarray]:
        return (np.asarray(priorities[a:b]) for a, b in spans(0, len(priorities), 8))

    capacity = storage.max_size if storage.max_size <= 2**40 else None
    weighted = None if priorities is None else weights
    lanes = storage.grid.width
    return Store(name, len(storage), capacity, lanes, leaves, pieces, weighted, ragged=ragged)


def _of_dump(name: str, dump: Dump) -> Store:
    lanes, lead = math.prod(dump.lanes), 1 + len(dump.lanes)
    leaves = _own(stored.leaves_in(dump.rows.read(0, 1), lead)) if dump.rows else {}

    def pieces(reward: Key | None) -> Iterator[tuple[int, stored.Columns]]:
        light = dump.only([*EPISODE_IDS, *_FLAGS, *([reward] if reward else [])])
        for run in ((dump.cursor, dump.steps), (0, dump.cursor)):
            for start, stop, rows in light.chunks(*run):
                count = (stop - start) * lanes
                yield count, functools.partial(_column, rows, count)

    def weights() -> Iterator[np.ndarray]:
        return (dump.priorities(a, b).numpy() for a, b in spans(0, dump.steps, 8 * lanes))

    weighted = None if dump.masses is None else weights
    return Store(name, dump.steps * lanes, dump.capacity or None, lanes, leaves, pieces, weighted)


def _of_frames(frames: Frames, details: dict[str, Any]) -> Store:
    about = frames.about
    details |= {"version": frames.folder.version, "fps": about["fps"]}
    details |= {"robot_type": about["robot_type"], "tasks": frames.tasks}
    return _of_steps(frames)._replace(ended=True, by_id=True, strip=frames.strip)


def _of_steps(steps: Steps | Frames) -> Store:
    def pieces(reward: Key | None) -> Iterator[tuple[int, stored.Columns]]:
        for rows in steps.chunks(only=[*_FLAGS, *([reward] if reward else [])]):
            yield len(rows), functools.partial(_column, rows, len(rows))

    return Store("steps", steps.rows, None, 1, stored.leaves_in(next(steps.chunks()), 1), pieces)


def _own(leaves: dict[tuple[Any, ...], Leaf]) -> dict[tuple[Any, ...], Leaf]:
    """Leave out the keys that describe a sample."""
    return {key: leaf for key, leaf in leaves.items() if show(key) not in RESERVED}


def _column(rows: Any, count: int, key: Key) -> np.ndarray | None:
    for part in key:
        rows = rows.get(part, None) if hasattr(rows, "get") else None
    return stored.as_column(rows, count)


class Summary(NamedTuple):
    """`facts` are as the JSON has them. The arrays are what a plot shows."""

    facts: dict[str, Any]
    lengths: np.ndarray | None = None
    returns: np.ndarray | None = None
    priorities: tuple[np.ndarray, np.ndarray] | None = None
    """A histogram: counts, and the edges of their bins."""
    frames: dict[str, np.ndarray] | None = None


def summarize(
    store: Store, reward_name: str | None, progress: bool | None, frames: bool = False
) -> Summary:
    """Describe a store. Returns add up the key of this name, or by default the reward."""
    schema: dict[str, dict[str, Any]] = {
        show(key): {"dtype": str(dtype or "object").removeprefix("torch."), "shape": list(shape)}
        for key, (dtype, shape) in sorted(store.leaves.items(), key=lambda item: show(item[0]))
    }
    row_bytes = bytes_of({k: leaf for k, leaf in store.leaves.items() if k not in store.ragged}, 0)
    ragged_bytes = 0
    for key, (elements, room) in store.ragged.items():
        dtype, (_, *element) = store.leaves[key]
        schema[show(key)] |= {"shape": [VARIES, *element], "elements": elements, "room": room}
        ragged_bytes += bytes_of({key: Leaf(dtype, (elements, *element))})
    facts: dict[str, Any] = {
        "name": store.name,
        "rows": store.rows,
        "removed": store.removed,
        "capacity": store.capacity,
        "dataset": store.dataset,
        "row_bytes": row_bytes + ragged_bytes // max(1, store.rows),
        "schema": schema,
        **dict.fromkeys(("episodes", "lengths", "returns", "priorities")),
    }
    summary, reward = Summary(facts), _reward_key(store, reward_name)
    totals = _episode_totals(store, reward, progress) if store.rows else None
    if totals is not None:
        finished, terminated = (
            (totals[_DONE] > 0) | store.ended,
            int(np.count_nonzero(totals[_TERMINATED])),
        )
        facts["episodes"] = {
            "count": len(finished),
            "terminated": terminated,
            "truncated": int(finished.sum()) - terminated,
            "unfinished": int((~finished).sum()),
        }
        counted = totals[:, finished] if finished.any() else totals
        facts["lengths"] = _statistics(counted[_LENGTH])
        summary = summary._replace(lengths=counted[_LENGTH])
        if reward is not None:
            facts["returns"] = {"key": show(reward), **_statistics(counted[_RETURN])}
            summary = summary._replace(returns=counted[_RETURN])
    if store.priorities is not None and store.rows:
        facts["priorities"], histogram = _priorities(store)
        summary = summary._replace(priorities=histogram)
    if frames and store.strip is not None:
        summary = summary._replace(frames=store.strip(_STRIP))
    return summary


def _reward_key(store: Store, name: str | None) -> Key | None:
    numeric = [key for key, (dtype, _) in store.leaves.items() if dtype and not dtype.is_complex]
    numeric = [key for key in numeric if key not in store.ragged]
    if name is not None:
        return next((key for key in numeric if show(key) == name), None)
    rewards = (key for key in numeric if key[:1] == REWARD[:1] and key[-1] == REWARD[-1])
    return min(rewards, key=len, default=None)


def _episode_totals(store: Store, reward: Key | None, progress: bool | None) -> np.ndarray | None:
    """Return a column for each episode, or None if the rows are not steps."""
    numbering, totals = Numbering(store.lanes, store.by_id), np.zeros((4, 0))
    with progress_bar(store.rows, "inspecting", progress) as bar:
        for count, columns in store.pieces(reward):
            found = numbering(columns)
            if found is None:
                return None
            if numbering.numbers.count > totals.shape[1]:
                totals = np.pad(totals, ((0, 0), (0, numbering.numbers.count)))
            rewards = None if reward is None else columns(reward)
            with np.errstate(all="ignore"):
                gains = math.nan if rewards is None else rewards.sum(1, dtype=np.float64)
                for total, values in zip(
                    totals, (1.0, gains, found.done * 1.0, found.terminated * 1.0), strict=True
                ):
                    np.add.at(total, found.episode, values)
            bar.update(count)
    return totals[:, : numbering.numbers.count]


def _statistics(values: np.ndarray) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    measures: dict[str, Any] = {
        "min": np.min,
        "median": np.median,
        "mean": np.mean,
        "max": np.max,
        "std": np.std,
    }
    with np.errstate(all="ignore"):
        found = {
            name: _number(of(finite)) if len(finite) else None for name, of in measures.items()
        }
    return {"count": len(values), "not_finite": len(values) - len(finite), **found}


def _priorities(store: Store) -> tuple[dict[str, Any], tuple[np.ndarray, np.ndarray] | None]:
    """Return the statistics, and a histogram of the positive ones on a logarithmic scale."""
    assert store.priorities is not None
    least, highest, total, zeros = math.inf, 0.0, 0.0, 0
    for values in store.priorities():
        least = min(least, float(values.min(where=values > 0, initial=math.inf)))
        highest, total = max(highest, float(values.max())), total + float(values.sum())
        zeros += int((values == 0).sum())
    measures = {"min": 0.0 if zeros else least, "mean": total / store.rows, "max": highest}
    facts = {**{name: _number(value) for name, value in measures.items()}, "zeros": zeros}
    if not 0 < highest < math.inf:
        return facts, None
    edges = np.geomspace(least / 1.1, highest * 1.1, _BINS + 1)
    counts = np.sum([np.histogram(values, edges)[0] for values in store.priorities()], axis=0)
    return facts, (counts, edges)


def _number(value: float) -> float | None:
    """Return a number that JSON can hold."""
    return float(value) if math.isfinite(value) else None
