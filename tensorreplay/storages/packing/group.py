"""The leaves whose frames share one pool: a key and its next key, or one compressed key."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from tensorreplay.arena import Arena
from tensorreplay.arena.dtypes import carrier, to_array, to_tensor
from tensorreplay.checkpoint.arenas import ADMITTED
from tensorreplay.errors import SchemaError
from tensorreplay.journal import LENGTH
from tensorreplay.kernels import frame_kernels
from tensorreplay.kernels.frames import UNSHIFTED
from tensorreplay.schema import Leaf, Path, as_key, show_key
from tensorreplay.storages.labels import END_NAMES, ENV_IDS, EPISODE_IDS, IS_INIT
from tensorreplay.storages.packing.options import Overlap
from tensorreplay.storages.packing.pool import CompressedPool, Pool

_MOST_OPEN = 1 << 16
"""Episodes that never say that they ended are forgotten, oldest first, past this many."""


Step = tuple[int, Any, int | None]
"""A row or slot, its episode id, and in a shared storage a hash of the frames that it hands on."""


class Links(NamedTuple):
    """The outcome of `Succession.link`."""

    previous: np.ndarray
    """For each row: an earlier row of the write, -1 for none, or `-2 - i` for `stored[i]`."""
    stored: list[int]
    """The slots of the stored rows that are continued."""
    latest: dict[Any, Step | None]
    """For each stream in the write, its last step, or None if that has ended its episode."""


class Succession:
    """Remembers the last stored step of each unfinished episode.

    A stream is a lane, else an environment id, else an episode id. This is only a hint: whatever
    is shared is compared first. A copied or loaded storage starts without it, and so lets its
    environments start afresh. Each process has its own.
    """

    def __init__(self, overlap: Overlap, leaves: dict[Path, Leaf]) -> None:
        tensors = [path for path, leaf in leaves.items() if leaf.dtype is not None]
        for path in (overlap.traj_key, overlap.end_key):
            if path is not None and path not in tensors:
                raise missing_key(path, "deduplicate", tensors)
        ids = (overlap.traj_key,) if overlap.traj_key else EPISODE_IDS
        self._traj = next((path for path in ids if path in tensors), None)
        self._ends = (
            ([overlap.end_key] if overlap.end_key else [])
            or [("next", name) for name in END_NAMES if ("next", name) in tensors]
            or [(name,) for name in END_NAMES if (name,) in tensors]
        )
        self._starts = [IS_INIT] if IS_INIT in tensors else []
        self._open: dict[Any, Step] = {}
        self._streams: dict[int, Any] = {}

    def link(self, leaves: dict[Path, Any], count: int, width: int, ring: bool) -> Links:
        """Link `count` rows, `width` to a time step. Only `ring` writes continue stored rows.

        An edit of some keys may lack the ids and flags.
        """
        ids = _ids(leaves[self._traj], count) if self._traj in leaves else [None] * count
        streams: Iterable[Any] = itertools.cycle(range(width))
        if width == 1:
            streams = _ids(leaves[ENV_IDS], count) if ENV_IDS in leaves else ids
        starts, ends = _any(leaves, self._starts, count), _any(leaves, self._ends, count)
        previous, stored = [-1] * count, []
        latest: dict[Any, Step | None] = {}
        for row, (stream, episode) in enumerate(zip(streams, ids, strict=False)):
            inside = stream in latest
            last = latest[stream] if inside else self._open.get(stream) if ring else None
            if last is not None and last[1] == episode and not starts[row]:
                if not inside:
                    stored.append(last[0])
                previous[row] = last[0] if inside else -1 - len(stored)
            latest[stream] = None if ends[row] else (row, episode, None)
        return Links(np.array(previous, np.int64), stored, latest if ring else {})

    def advance(self, links: Links | None, slots: np.ndarray, first_kept: int) -> None:
        """Hear that the rows from `first_kept` on were written, each to its entry of `slots`."""
        for slot in self._streams.keys() & slots.tolist():
            del self._open[self._streams.pop(slot)]
        for stream, last in links.latest.items() if links else ():
            self._close(stream)
            if last is not None and last[0] >= first_kept:
                slot = int(slots[last[0]])
                self._open[stream], self._streams[slot] = (slot, last[1], last[2]), stream
        if len(self._open) > 2 * _MOST_OPEN:
            for stream in list(self._open)[:-_MOST_OPEN]:
                self._close(stream)

    def verify(self, links: Links, stored: np.ndarray, written: np.ndarray) -> None:
        """Unlink the stored steps that another process has replaced, and sign the write's last.

        `stored` and `written` have the frames that `links.stored` and the write's rows hand on.
        """
        for place, (slot, tail) in enumerate(zip(links.stored, stored, strict=True)):
            if self._open[self._streams[slot]][2] != xxh3_64_intdigest(tail.data):
                links.previous[links.previous == -2 - place] = -1
        for stream, last in links.latest.items():
            if last is not None:
                links.latest[stream] = last[0], last[1], xxh3_64_intdigest(written[last[0]].data)

    def inherit(self, other: Succession) -> None:
        """Go on with the episodes that `other` knows."""
        self._open, self._streams = other._open, other._streams

    def clear(self) -> None:
        """Forget every episode."""
        self._open, self._streams = {}, {}

    def _close(self, stream: Any) -> None:
        if stream in self._open:
            del self._streams[self._open.pop(stream)[0]]


def missing_key(path: Path, argument: str, tensors: list[Path]) -> SchemaError:
    """Return the error for a key that an argument names and the data lacks."""
    known = [as_key(key) for key in tensors]
    return SchemaError(f"{argument} needs {show_key(path)}, but the data's tensors are {known}")


def _rows(leaf: torch.Tensor, count: int) -> np.ndarray:
    leaf = leaf.float() if leaf.itemsize < 4 and leaf.is_floating_point() else leaf
    return leaf.numpy(force=True).reshape(count, math.prod(leaf.shape) // count)


def _ids(leaf: torch.Tensor, count: int) -> list[Any]:
    rows = _rows(leaf, count)
    return rows[:, 0].tolist() if rows.shape[1] == 1 else list(map(tuple, rows.tolist()))


def _any(leaves: dict[Path, Any], paths: list[Path], count: int) -> list[Any]:
    """Tell for each row whether any entry of any of these flags is set."""
    paths = [path for path in paths if path in leaves]
    if count == 1:
        return [any(any(_rows(leaves[path], 1).tolist()[0]) for path in paths)]
    found = np.zeros(count, bool)
    for path in paths:
        found |= _rows(leaves[path], count).any(1)
    return found.tolist()


class OverlapError(SchemaError):
    """A write's observations do not overlap as the storage's `deduplicate` promises.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(4, deduplicate="x"))
    >>> rb.add(TensorDict(x=0.0, next={"x": 1.0, "done": False}))
    0
    >>> rb.add(TensorDict(x=7.0, next={"x": 8.0, "done": False}))
    Traceback (most recent call last):
    tensorreplay.storages.packing.group.OverlapError: key 'x' in row 0 of this write does not ...
    """


class Plan(NamedTuple):
    """A write's frames, compared and not stored yet."""

    frames: list[np.ndarray]
    """For each leaf, uint8[rows, depth, bytes]."""
    table: np.ndarray
    """See `kernels.frames.match`."""
    links: Links | None


class Staged(NamedTuple):
    """A plan cut down to the rows that stay, and for which the pool has room."""

    table: np.ndarray
    fresh: np.ndarray
    """Which entries of `table` are new frames."""
    numbers: np.ndarray
    """For each of those, which of the new frames it is."""
    blocks: np.ndarray
    ends: np.ndarray | None
    gained: np.ndarray
    lost: np.ndarray


def packed_name(path: Path) -> str:
    """Return the name of the array of a leaf that is not stored as it is read."""
    return f"packed{list(path)!r}"


class Group:
    """Turns its leaves into frames and ids, and back. `leaves` has each one's stored dtype."""

    def __init__(
        self, arena: Arena, overlap: Overlap, leaves: dict[Path, Leaf], rows: int, codec: str | None
    ) -> None:
        self._arena, self.overlap, self.paths = arena, overlap, overlap.paths
        dtype, self._shape = leaves[overlap.key]
        assert dtype is not None
        self._dtype, self.depth = dtype, overlap.frames
        self._outer = _outer_size(overlap, self._shape)
        size = math.prod(self._shape) * dtype.itemsize // self.depth
        length = self.depth * len(self.paths)
        sizes = (arena, f"pool{list(overlap.key)!r}", size, rows, length)
        self.pool = Pool(*sizes) if codec is None else CompressedPool(*sizes, codec)
        self._carried = self.depth - (len(self.paths) == 1)
        self.succession = Succession(overlap, leaves) if length > 1 else None
        self._no_tails = np.zeros((0, self._carried, size), np.uint8)
        self._no_ids = np.zeros((0, self._carried), carrier(self.pool.id_dtype)[0])
        self._match, self._shared = frame_kernels().match, arena.is_shared

    def decode(self, ids: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return each leaf's rows, given its ids of any leading shape."""
        lead = ids[0].shape[:-1]
        parts = self.pool.read([part.numpy().ravel() for part in ids])
        return [self._joined(frames, lead) for frames in parts]

    def plan(self, leaves: dict[Path, Any], slots: np.ndarray, width: int, ring: bool) -> Plan:
        """Check and compare the rows for `slots`, changing nothing.

        At the `ring`'s cursor they may continue stored rows. Elsewhere they may repeat the rows
        that they replace, and promise nothing about each other.
        """
        count = len(slots)
        frames = [self._split(leaves[path], count) for path in self.paths]
        if self.succession is None:
            return Plan(frames, np.arange(count)[:, None], None)
        if self._shared and not self._arena.array("header")[LENGTH]:
            self.succession.clear()
        links = self.succession.link(leaves, count, width, ring)
        tails, ids, first = self._no_tails, self._no_ids, self.depth - self._carried
        if links.stored:  # Another process may have lowered the capacity.
            ids = np.ascontiguousarray(self._ids(-1).take(links.stored, 0, mode="clip")[:, first:])
            tails = self.pool.read([ids.reshape(-1)])[0].reshape(*ids.shape, -1)
        if self._shared:
            self.succession.verify(links, tails, frames[-1][:, first:])
        afters = frames[1] if len(frames) > 1 else np.empty((count, 0, tails.shape[2]), np.uint8)
        table, flaws = self._match(frames[0], afters, links.previous, tails, ids)
        if self.overlap.strict and flaws.any() and not ADMITTED.get():
            self._refuse(flaws if ring else flaws & UNSHIFTED, width)
        if not ring and packed_name(self.paths[0]) in self._arena:
            self._keep_unchanged(frames, table, slots)
        return Plan(frames, table, links)

    def stage(self, plan: Plan, slots: np.ndarray, kept: Any) -> Staged:
        """Make room for the rows `kept`, which go to the distinct `slots`. No row changes."""
        table = plan.table[kept]
        fresh = table >= 0
        entries = table[fresh]
        needed = np.zeros(plan.table.size, bool)
        needed[entries] = True
        sources = needed.nonzero()[0]
        blocks, ends = self.pool.encode(self._picked(plan.frames, sources))
        gained = ~table[~fresh]
        lost = np.concatenate([self._ids(leaf)[slots] for leaf in range(len(self.paths))], None)
        self.pool.reserve(len(blocks), gained, lost)
        return Staged(table, fresh, sources.searchsorted(entries), blocks, ends, gained, lost)

    def commit(self, staged: Staged, count: int, kept: Any) -> list[torch.Tensor]:
        """Store the new frames, and return each leaf's ids, which the caller must now write."""
        uses = np.bincount(staged.numbers)
        new = self.pool.store(staged.blocks, staged.ends, uses, staged.gained, staged.lost)
        found = ~staged.table
        found[staged.fresh] = new[staged.numbers]
        ids = np.zeros((len(self.paths), count, self.depth), self._no_ids.dtype)
        ids[:, kept] = found.reshape(len(found), -1, self.depth).swapaxes(0, 1)
        return list(map(torch.from_numpy, ids))

    def recount(self, length: int, ahead: np.ndarray | None = None) -> None:
        """Let go of all that is not held by the first `length` rows, or by later slots `ahead`."""
        held: list[np.ndarray] = []
        for column in map(self._ids, range(len(self.paths))):
            stray = length + np.flatnonzero(column[length:].any(1))
            column[stray if ahead is None else np.setdiff1d(stray, ahead)] = 0
            held += [column[:length]] if ahead is None else [column[:length], column[ahead]]
        self.pool.reset(held)

    def _ids(self, leaf: int) -> np.ndarray:
        return self._arena.array(packed_name(self.paths[leaf]))

    def _split(self, leaf: torch.Tensor, count: int) -> np.ndarray:
        array = to_array(leaf.detach() if leaf.requires_grad else leaf)
        if self._outer > 1:
            array = array.reshape(count, self._outer, self.depth, -1).swapaxes(1, 2)
        return array.ravel().view(np.uint8).reshape(count, self.depth, -1)

    def _joined(self, frames: np.ndarray, lead: tuple[int, ...]) -> torch.Tensor:
        array = frames.view(carrier(self._dtype)[0])
        if self._outer > 1:
            inner = array.shape[1] // self._outer
            stacks = array.reshape(-1, self.depth, self._outer, inner)
            array = np.empty((len(stacks), self._outer, self.depth, inner), array.dtype)
            for at in range(self.depth):
                array[:, :, at] = stacks[:, at]
        return to_tensor(array.reshape((*lead, *self._shape)), self._dtype)

    def _picked(self, frames: list[np.ndarray], sources: np.ndarray) -> np.ndarray:
        """Return the frames at flat positions of a plan's table."""
        if len(frames) == 1:
            every = frames[0].reshape(-1, self.pool.frame_bytes)
            return every if len(sources) == len(every) else every[sources]
        rows, places = np.divmod(sources, 2 * self.depth)
        picked = frames[1][rows, places % self.depth]
        early = (places < self.depth).nonzero()[0]
        if len(early):
            picked[early] = frames[0][rows[early], places[early]]
        return picked

    def _keep_unchanged(
        self, frames: list[np.ndarray], table: np.ndarray, slots: np.ndarray
    ) -> None:
        """Point at the old frames wherever a row brings the same ones, as a written-back sample."""
        olds = [self._ids(leaf)[slots] for leaf in range(len(frames))]
        rows = np.flatnonzero(olds[0][:, 0])
        if len(rows):
            stored = self.pool.read([old[rows].reshape(-1) for old in olds])
            same = [
                (new[rows] == old.reshape(len(rows), self.depth, -1)).all(2)
                for new, old in zip(frames, stored, strict=True)
            ]
            table[rows] = np.where(np.hstack(same), ~np.hstack(olds)[rows], table[rows])

    def _refuse(self, flaws: np.ndarray, width: int) -> None:
        if not flaws.any():
            return
        row, overlap = int(flaws.nonzero()[0][0]), self.overlap
        where = f"row {row}" if width == 1 else f"step {row // width} of environment {row % width}"
        if flaws[row] & UNSHIFTED:
            problem = (
                f"{show_key(self.paths[1])} in {where} of this write is not "
                f"{show_key(overlap.key)} moved on by one of {self.depth} frames along dim "
                f"{overlap.dim}. Check frames and dim."
            )
        else:
            problem = (
                f"{show_key(overlap.key)} in {where} of this write does not follow from the step "
                "before it, which did not end its episode. Flag each episode's last step as done, "
                "and write several environments with integrations.add_steps, or to ndim=2."
            )
        raise OverlapError(f"{problem} With the option strict=False, such rows are stored whole.")


def _outer_size(overlap: Overlap, shape: tuple[int, ...]) -> int:
    """Return how many runs of frames a row holds: 1 if frames lie along its first dimension."""
    if overlap.frames == 1 and overlap.dim == 0:
        return 1
    if not -len(shape) <= overlap.dim < len(shape) or shape[overlap.dim] % overlap.frames:
        raise SchemaError(
            f"{show_key(overlap.key)} has shape {list(shape)}, which does not hold "
            f"{overlap.frames} frames along dim {overlap.dim}"
        )
    return math.prod(shape[: overlap.dim]) if overlap.frames > 1 else 1
