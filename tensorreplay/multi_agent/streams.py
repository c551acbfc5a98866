"""Steps that wait for the rest of their sequence or episode."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.arena import ArraySpec, Part
from tensorreplay.multi_agent.units import Leaves, Unit, check_alike, concatenate, step_count
from tensorreplay.storages.labels import END_NAMES, EPISODE_IDS, IS_INIT, NEXT

Key = tuple[int, str, str]
"""Names a stream of steps by environment, policy and agent."""
Stream = dict[str, Any]
"""One stream's `chunks` of steps, a `like` leaf for each of their paths, their `count`, the
`context` that `Unit.cut` takes, and their `episode` id if the data has one. Never edited."""
_EMPTY: Stream = {"chunks": [], "like": {}, "count": 0, "context": 0, "episode": None}


class Unfinished(Part):
    """Each process has its own environments, so a child begins without its parent's steps."""

    def __init__(self) -> None:
        self._arena.allocate({"streams": ArraySpec((1,), None)})

    @property
    def streams(self) -> dict[Key, Stream]:
        """The streams that hold steps."""
        held = self._arena.array("streams")
        if held[0] is None:
            held[0] = {}
        return held[0]

    def commit(self, changes: dict[Key, Stream]) -> None:
        """Replace some streams."""
        streams = self.streams
        for key, stream in changes.items():
            if stream["count"]:
                streams[key] = stream
            else:
                streams.pop(key, None)

    def _forked(self, child: bool) -> None:
        if child and "streams" in self._arena:
            self.streams.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(Unfinished()) if get_spawning_popen() is not None else super().__getstate__()


class Timeline(NamedTuple):
    """What some steps say about episodes, with one entry per step. None where they do not say."""

    ends: np.ndarray | None
    begins: np.ndarray | None
    episodes: np.ndarray | None

    @classmethod
    def of(cls, steps: Leaves) -> Timeline:
        """Read the flags that are at the top level of `steps`."""
        ids = next((steps[path] for path in EPISODE_IDS if path in steps), None)
        return cls(
            any_of(steps, [(NEXT, name) for name in END_NAMES]),
            any_of(steps, [IS_INIT]),
            None if ids is None else ids.reshape(len(ids), -1)[:, 0].numpy(force=True),
        )

    def merged(self, other: Timeline) -> Timeline:
        """Return the timeline that has the boundaries of both."""
        ends, begins = (
            b if a is None else a if b is None else a | b
            for a, b in ((self.ends, other.ends), (self.begins, other.begins))
        )
        return Timeline(ends, begins, other.episodes if self.episodes is None else self.episodes)

    def cuts(self, episode: Any) -> list[int]:
        """Return the steps before which an episode has ended. `episode` is the one so far."""
        found: set[int] = set()
        if self.ends is not None:
            found.update((self.ends.nonzero()[0] + 1).tolist())
        if self.begins is not None:
            found.update(self.begins.nonzero()[0].tolist())
        if self.episodes is not None:
            found.update((np.diff(self.episodes).nonzero()[0] + 1).tolist())
            if episode is not None and self.episodes[0] != episode:
                found.add(0)
        return sorted(found)


def any_of(steps: Leaves, paths: list[Any], each: bool = False) -> np.ndarray | None:
    """Tell for each step whether any of these flags is set: for `each` agent, or for the step."""
    flags = [steps[path].bool().numpy(force=True) for path in paths if path in steps]
    if not flags:
        return None
    flags = [flag.reshape(len(flag), -1) for flag in flags]
    return np.any([flag if each else flag.all(1) for flag in flags], 0)


def joint_ends(steps: Leaves, names: list[str], present: list[torch.Tensor]) -> np.ndarray | None:
    """Return the steps at which every agent that is present is done."""
    over, anyone = np.ones(step_count(steps), bool), np.zeros(step_count(steps), bool)
    for name, mask in zip(names, present, strict=True):
        paths = [path for end in END_NAMES for path in ((name, NEXT, end), (NEXT, name, end))]
        done = any_of(steps, paths, each=True)
        if done is None:
            return None
        there = mask.reshape(len(mask), -1).numpy(force=True)
        over &= (done | ~there).all(1)
        anyone |= there.any(1)
    return over & anyone


def advance(
    unit: Unit, stream: Stream | None, steps: Leaves, timeline: Timeline, present: np.ndarray | None
) -> tuple[list[TensorDict], Stream]:
    """Return the rows that new steps complete, and the stream after them. Nothing is changed."""
    stream, rows = stream or _EMPTY, []
    count = step_count(steps)
    if unit.kind == "fragments":
        cuts = [count]
    elif all(each is None for each in timeline):
        raise KeyError(
            f"{unit.kind} need to know where episodes end: give ('next', 'done'), 'terminated' or "
            "'truncated' for each agent or for the joint step"
        )
    else:
        cuts = timeline.cuts(stream["episode"])
    for number, chunk in enumerate(_pieces(steps, [0, *cuts, count], present)):
        if chunk is not None:
            stream = _joined(stream, chunk)
        made, stream = drain(unit, stream, closed=number < len(cuts))
        rows += made
    if timeline.episodes is not None:
        stream = {**stream, "episode": timeline.episodes[-1].item()}
    return rows, stream


def _pieces(steps: Leaves, edges: list[int], present: np.ndarray | None) -> Iterator[Leaves | None]:
    for start, end in itertools.pairwise(edges):
        places = np.arange(start, end)
        places = places if present is None else places[present[start:end]]
        index = torch.from_numpy(places)
        # Indexing copies, so that the caller may reuse its tensors.
        yield {path: leaf.detach()[index] for path, leaf in steps.items()} if len(places) else None


def _joined(stream: Stream, chunk: Leaves) -> Stream:
    if stream["like"]:
        check_alike(stream["like"], chunk)
    new = {path: leaf[:1].clone() for path, leaf in chunk.items() if path not in stream["like"]}
    return {
        **stream,
        "chunks": [*stream["chunks"], chunk],
        "like": {**stream["like"], **new},
        "count": stream["count"] + step_count(chunk),
    }


def drain(unit: Unit, stream: Stream, closed: bool) -> tuple[list[TensorDict], Stream]:
    """Return the rows that a stream's steps make, and what is left of it."""
    if not unit.is_due(stream["count"] - stream["context"], closed):
        return [], _EMPTY if closed else stream
    steps = concatenate(stream["chunks"])
    rows, end = unit.cut(steps, stream["context"], closed)
    if closed:
        return [rows], _EMPTY
    start = max(0, end - unit.burn_in - 1)  # One more step, for the state that left it.
    rest = {path: leaf[start:].clone() for path, leaf in steps.items()}
    return [rows], {**stream, "chunks": [rest], "count": step_count(rest), "context": end - start}
