"""Turn joint steps into rows for each buffer, and write all of them or none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.buffers.writes import Offer, write_all
from tensorreplay.multi_agent import joint, streams
from tensorreplay.multi_agent.joint import Entry, Roster
from tensorreplay.multi_agent.policy import PolicyReplayBuffer
from tensorreplay.multi_agent.streams import Key, Stream, Timeline, Unfinished
from tensorreplay.multi_agent.units import MASK, Leaves, leaves_of, owner
from tensorreplay.schema.flatten import flatten
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import NEXT

JOINT = "joint"


class Write:
    """One call's rows and changes to unfinished streams. Nothing changes before `commit`."""

    def __init__(
        self, buffers: Mapping[str, PolicyReplayBuffer], unfinished: Unfinished, lockstep: bool
    ) -> None:
        self._buffers, self._unfinished, self._lockstep = buffers, unfinished, lockstep
        self._rows: list[tuple[PolicyReplayBuffer, TensorDictBase]] = []
        self._changes: dict[Key, Stream] = {}

    def route(self, data: TensorDictBase, roster: Roster, timed: bool, env: int) -> None:
        """Take in joint steps. With `timed` their last dimension is time. Any other is envs."""
        found, shared, shared_next = roster.split(data)
        lead = data.batch_size
        grid = (lead[0] if len(lead) > timed else 1, lead[-1] if timed else 1)
        if self._lockstep:
            self._together(joint.with_masks(data, found, shared_next), found, grid, env)
            return
        timelines: list[Timeline] = []
        for entry in found:
            own, present = joint.own_steps(data, entry, shared, shared_next)
            for policy in entry.targets:
                if self._buffers[policy].row_unit.kind == "timesteps":
                    self._timesteps(policy, entry, own, present)
                else:
                    timelines = timelines or _shared_timelines(data, shared, shared_next, grid)
                    self._units(policy, entry, own, present, grid, env, timelines)
        if (shared or shared_next) and (absent := self._absent(range(env, env + grid[0]))):
            # The episodes of agents that have left end when their environment's does.
            timelines = timelines or _shared_timelines(data, shared, shared_next, grid)
            for key in absent:
                if timelines[key[0] - env].cuts(self._unfinished.streams[key]["episode"]):
                    self.close(key, False)

    def _absent(self, envs: range) -> list[Key]:
        """Return the unfinished streams of these environments that got no new steps."""
        streams = self._unfinished.streams
        return [key for key in streams if key[0] in envs and key not in self._changes]

    def _timesteps(
        self, policy: str, entry: Entry, own: TensorDictBase, keep: torch.Tensor | None
    ) -> None:
        if len(entry.targets) > 1:
            mine = torch.tensor([each == policy for each in entry.policies]).expand(own.shape)
            keep = mine if keep is None else mine & keep.cpu()
        if keep is not None and not keep.all():
            if not keep.any():
                return
            own = own[keep]
        self._rows.append((self._buffers[policy], _flat(own)))

    def _units(
        self,
        policy: str,
        entry: Entry,
        own: TensorDictBase,
        present: torch.Tensor | None,
        grid: tuple[int, int],
        env: int,
        timelines: list[Timeline],
    ) -> None:
        there = None if present is None else present.reshape(*grid, -1).numpy(force=True)
        for number, group in enumerate(_by_env(own, grid, own.batch_dims - entry.grouped)):
            for place, agent in enumerate(entry.agents):
                if entry.policies[place] == policy:
                    steps = {k: v[:, place] for k, v in group.items()} if entry.grouped else group
                    timeline = Timeline.of(steps).merged(timelines[number])
                    mask = None if there is None else there[number, :, place]
                    self._advance((env + number, policy, agent), steps, timeline, mask)

    def _together(
        self, data: TensorDictBase, found: list[Entry], grid: tuple[int, int], env: int
    ) -> None:
        buffer, names = self._buffers[JOINT], [entry.name for entry in found]
        if buffer.row_unit.kind == "timesteps":
            self._rows.append((buffer, _flat(data)))
            return
        for number, steps in enumerate(_by_env(data, grid, data.batch_dims)):
            timeline = Timeline.of(steps)
            if timeline.ends is None:
                masks = [steps[name, MASK] for name in names]
                timeline = timeline._replace(ends=streams.joint_ends(steps, names, masks))
            self._advance((env + number, JOINT, ""), steps, timeline, None)

    def _advance(
        self, key: Key, steps: Leaves, timeline: Timeline, present: np.ndarray | None
    ) -> None:
        buffer, old = self._buffers[key[1]], self._unfinished.streams.get(key)
        rows, stream = streams.advance(buffer.row_unit, old, steps, timeline, present)
        if stream["count"] and (old is None or stream["like"].keys() != old["like"].keys()):
            # Steps that the buffer would refuse are refused now, not when their row is due.
            trial = buffer.row_unit.cut(stream["like"], 0, True)[0]
            if not buffer.transform.writes:  # They may keep state, so they cannot be tried out.
                with buffer.storage.mutex:
                    for offer in self._offers([(buffer, trial)]):
                        offer.rehearse().abandon()
        self._rows += [(buffer, each) for each in rows]
        self._changes[key] = stream

    def close(self, key: Key, drop: bool) -> None:
        """End a stream's episode here, and unless `drop` is set make rows of its last steps."""
        buffer = self._buffers[key[1]]
        rows, self._changes[key] = streams.drain(
            buffer.row_unit, self._unfinished.streams[key], True
        )
        self._rows += [] if drop else [(buffer, each) for each in rows]

    def commit(self) -> None:
        """Write the rows and change the streams, or do neither."""
        write_all(self._offers(self._rows))
        if self._changes:
            self._unfinished.commit(self._changes)

    def _offers(self, writes: list[tuple[PolicyReplayBuffer, TensorDictBase]]) -> list[Offer]:
        offers = []
        for buffer, rows in writes:
            offer = buffer._own_port.offer(rows, bool(rows.batch_size))
            if offer is not None:
                offers.append(offer)
                if self._lockstep:
                    offer.within = functools.partial(_with_every_agent, offer.storage)
        return offers


def _flat(rows: TensorDictBase) -> TensorDictBase:
    return rows.reshape(-1) if len(rows.batch_size) > 1 else rows


def _shared_timelines(
    data: TensorDictBase, shared: Iterable[str], shared_next: Iterable[str], grid: tuple[int, int]
) -> list[Timeline]:
    """Return what the entries that belong to no agent say of each environment's episodes."""
    common = data.select(*shared, *((NEXT, key) for key in shared_next))
    return list(map(Timeline.of, _by_env(common, grid, common.batch_dims)))


def _by_env(data: TensorDictBase, grid: tuple[int, int], dims: int) -> list[Leaves]:
    leaves = {k: v.reshape(*grid, *v.shape[dims:]) for k, v in leaves_of(data).items()}
    return [{path: leaf[env] for path, leaf in leaves.items()} for env in range(grid[0])]


@contextlib.contextmanager
def _with_every_agent(storage: Storage, rows: TensorDictBase) -> Iterator[TensorDictBase]:
    """Yield joint rows with the agents that only stored rows have, as absent.

    Meanwhile they may bring a new agent without a warning: zeros in older rows mean the same.
    """
    optional, columns, given = (
        storage.optional_keys,
        storage.current_columns(),
        joint.items_of(rows),
    )
    paths = () if columns is None else columns.schema.paths
    known = {path[0] for path in paths if path[1:] == (MASK,) and path[0] != NEXT}
    new = {
        name
        for name, value in given.items()
        if name not in known and joint.is_nested(value) and MASK in joint.items_of(value)
    }
    if new and known:
        storage.optional_keys |= {path for path in flatten(rows, 0)[1] if owner(path) in new}
    try:
        whole = columns is None or known <= given.keys()
        yield (
            rows if columns is None or whole else joint.with_absent(rows, columns.view((1,), (0,)))
        )
    finally:
        storage.optional_keys = optional
