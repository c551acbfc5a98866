"""Sample units: what each drawn row, its anchor, stands for in a batch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.checks import positive_int
from tensorreplay.errors import PriorityError
from tensorreplay.indexes.arrays import namespace, placed
from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.indexes.episodes import as_index, flat_slots
from tensorreplay.indexes.updates import Update, on_host
from tensorreplay.kernels.contract import priority_error
from tensorreplay.samplers.base import Info
from tensorreplay.schema import NestedKey, as_key
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, StandIn
from tensorreplay.views.base import EpisodeView, Neighbours, View

ANCHOR, VALID, STEP = "anchor_index", "validity_mask", "step_in_sequence"
LEARNED, OFFSET = "learning_mask", "step_offset"


class SampleUnit(View, ABC):
    """The base class of sample units. A subclass defines `expand`.

    If it reports each row's `anchor_index`, an anchor's priority becomes the highest among its
    rows, less those that `validity_mask` rules out.

    >>> class Twice(SampleUnit):
    ...     def expand(self, index, info, storage):
    ...         return index.repeat_interleave(2), info
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(4), sample_unit=Twice())
    >>> _ = rb.add(torch.tensor(7))
    >>> rb.sample(1)
    tensor([7, 7])
    """

    @abstractmethod
    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        """Return the index to read in place of the anchors, and metadata for each of its rows."""

    @staticmethod
    def _repeat_info(info: Info, repeats: int) -> Info:
        """Repeat what the sampler said of each anchor for each of its rows."""
        tensors = {key: torch.as_tensor(value) for key, value in info.items()}
        return {
            key: value.repeat_interleave(repeats, 0) if value.ndim else info[key]
            for key, value in tensors.items()
        }

    def redirect_update(self, sample: Any, update: Update, storage: Storage) -> Update:
        anchor, validity = get_entry(sample, ANCHOR), get_entry(sample, VALID)
        if anchor is None or not len(update[0]):
            return update
        count = len(update.slots)
        if anchor.numel() % (count * storage.ndim) or not anchor.numel():
            raise PriorityError(f"{ANCHOR!r} and 'index' differ in size")
        if not anchor.is_cpu:
            given = (each for each in (anchor, validity, *update) if each is not None)
            if {each.device for each in given} == {storage.grid.device}:
                return _to_anchors_on_device(update, anchor, validity, storage)
            anchor, validity, *fields = on_host(anchor, validity, *update)
            update = Update(*fields)
        slots, values = (part.numpy(force=True) for part in update[:2])
        anchors = flat_slots(storage, anchor).reshape(count, -1)[:, 0]
        kept = (slots >= 0) & (anchors >= 0)
        if validity is not None:
            kept &= validity.numpy(force=True).reshape(count, -1).any(1)
        slots, values = slots[kept], values[kept]
        bad = values[~(np.isfinite(values) & (values >= 0))]
        if len(bad):  # The maximum could hide it.
            raise priority_error(float(bad[0]))
        targets, group = np.unique(anchors[kept], return_inverse=True)
        highest = np.zeros(len(targets), values.dtype)
        np.maximum.at(highest, group, values)
        generations, writes = None, storage.journal.writes
        if update[2] is not None and len(writes):
            stale = writes.take(slots, mode="clip") - 1 != update[2].numpy(force=True)[kept]
            own = slots == targets[group]
            # An anchor that its window skipped is judged by the rows around it.
            judges = own | (np.bincount(group, own, len(targets)) == 0)[group]
            late = np.bincount(group, stale & judges, len(targets)) > 0
            generations = torch.from_numpy(writes.take(targets, mode="clip") - 1 - late)
        return Update(torch.from_numpy(targets), torch.from_numpy(highest), generations)


def _to_anchors_on_device(
    update: Update, anchor: torch.Tensor, validity: torch.Tensor | None, storage: Storage
) -> Update:
    """Do `redirect_update` without a wait. One entry of each anchor counts; others get slot -1."""
    (slots, values, generations), count = update, len(update.slots)
    anchors = storage.grid.slots_of(anchor).reshape(count, -1)[:, 0]
    skipped = slots < 0
    if validity is not None:
        skipped |= ~validity.bool().reshape(count, -1).any(1)
    anchors = anchors.masked_fill(skipped, -1)
    values = values.masked_fill(anchors < 0, 0)
    ranked, order = anchors.sort()
    leader = order[torch.searchsorted(ranked, anchors)]

    def highest(each: torch.Tensor) -> torch.Tensor:
        return each.scatter_reduce(0, leader, each, "amax")

    if generations is not None and (size := storage.journal.size):
        now = storage.journal.generations(torch.stack([slots, anchors]).clamp_(0, size - 1))
        # An anchor's own row outranks the others, which judge it only if its window skipped it.
        verdicts = torch.add((now[0] != generations).float(), slots == anchors, alpha=2)
        generations = now[1] - (highest(verdicts) % 2).long()
    else:
        generations = None
    good = values >= 0  # A negative value or NaN stays, to be refused. The maximum keeps infinity.
    follows = good & (leader != namespace(leader).arange(count))
    return Update(
        anchors.masked_fill(follows, -1), highest(values).where(good, values), generations
    )


class Transition(SampleUnit):
    """Each anchor stands for itself, as in a buffer without a sample unit.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(4), sample_unit=Transition())
    >>> _ = rb.add(torch.tensor(7))
    >>> rb.sample(2)
    tensor([7, 7])
    """

    def __init__(self) -> None:
        """Take no argument, which a type checker can only tell from a constructor."""

    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        return index, info


class Sequence(SampleUnit, EpisodeView):
    """Each anchor stands for `burn_in` steps before it, `length` from it on, and `bootstrap` more.

    The batch is flat. Its metadata is `sequence_id`, `step_in_sequence`, `anchor_index`,
    `learning_mask` for the `length` steps, and `validity_mask`, which is False on padding.

    Args:
        episode_boundary: `"pad"` repeats an episode's first or last row. `"stop"` first moves the
            window back to fit. `"include_reset"` runs on into the neighbouring episodes.
        done_key: Flags each episode's last row. With None, no stored flag is a boundary.
        dilation: The distance between a window's steps.
        traj_key: Holds episode ids. By default a slice sampler's usual keys do, if stored.
        fragmented: Follows those ids through interleaved rows.

    >>> rb = TensorDictReplayBuffer(
    ...     storage=LazyTensorStorage(8),
    ...     sampler=SamplerWithoutReplacement(shuffle=False),
    ...     sample_unit=Sequence(2, burn_in=1),
    ... )
    >>> _ = rb.extend(TensorDict(episode=torch.tensor([0, 0, 1]), batch_size=[3]))
    >>> batch = rb.sample(2)
    >>> batch["index"], batch["validity_mask"]
    (tensor([0, 0, 1, 0, 1, 1]), tensor([False,  True,  True,  True,  True, False]))
    """

    added_keys = ("sequence_id", STEP, LEARNED, ANCHOR, VALID)

    def __init__(
        self,
        length: int,
        episode_boundary: Literal["pad", "stop", "include_reset"] = "pad",
        done_key: NestedKey | None = DONE,
        burn_in: int = 0,
        bootstrap: int = 0,
        dilation: int = 1,
        *,
        traj_key: NestedKey | None = None,
        fragmented: bool = False,
    ) -> None:
        if episode_boundary not in ("pad", "stop", "include_reset"):
            raise ValueError(
                "episode_boundary must be 'pad', 'stop' or 'include_reset', "
                f"got {episode_boundary!r}"
            )
        self.length, self.dilation = (
            positive_int("length", length),
            positive_int("dilation", dilation),
        )
        self.burn_in, self.bootstrap = _count("burn_in", burn_in), _count("bootstrap", bootstrap)
        self.episode_boundary = episode_boundary
        self.done_key = as_key(done_key)
        if episode_boundary == "include_reset":
            if traj_key is not None or fragmented:
                raise ValueError("'include_reset' ignores episodes, so it cannot follow their ids")
            self._boundaries = Boundaries(endless=True)
        elif done_key is not None:
            self._boundaries = Boundaries.of_views(
                traj_key, self.done_key, fragmented, self.done_key == DONE
            )
        elif traj_key is not None or fragmented:
            self._boundaries = Boundaries.of_slices(traj_key, fragmented=fragmented, step_key=None)

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """Another member's rows are sequences of one real step, which has no anchor of ours."""
        return {"sequence_id": _numbered, STEP: 0, LEARNED: True, ANCHOR: -1, VALID: True}

    def join_buffer(self, parts: Neighbours) -> None:
        if parts.sampler.draw_traits.slices:
            raise ValueError(
                f"a {type(parts.sampler).__name__} already draws runs of steps, and a Sequence "
                "would make another of each row. Use one of the two."
            )
        for earlier in self._views_around(parts)[0]:
            if isinstance(earlier, EpisodeView):
                raise ValueError(f"a Sequence cannot come after a {type(earlier).__name__}")
        super().join_buffer(parts)

    def _reach(self, storage: Storage) -> tuple[int, int]:
        ahead = (self.length + self.bootstrap - 1) * self.dilation
        return self.burn_in * self.dilation + ahead * (self.episode_boundary == "stop"), ahead

    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        total = self.burn_in + self.length + self.bootstrap
        steps = np.arange(total)
        with storage.mutex:
            finder, anchors = self._anchors(self._table(storage), index)
            xp = namespace(anchors)
            offsets = xp.asarray((steps[None] - self.burn_in) * self.dilation)
            if self.episode_boundary == "stop":
                before, after = finder.locate(anchors)
                offsets = offsets - xp.clip(offsets[0, -1] - after, 0, before)[:, None]
            slots, held = finder.window(anchors, offsets)
        learning = (steps >= self.burn_in) & (steps < self.burn_in + self.length)
        added = {
            "sequence_id": xp.repeat(xp.arange(len(anchors)), total),
            STEP: xp.tile(steps, len(anchors)),
            LEARNED: xp.tile(learning, len(anchors)),
            VALID: ~held.reshape(-1),
        }
        info, slots, grid = self._repeat_info(info, total), slots.reshape(-1), storage.grid
        info.update({key: placed(v, grid.device) for key, v in added.items()})
        info[ANCHOR] = grid.stacked_index_of(placed(xp.repeat(anchors, total), grid.device))
        return as_index(storage, slots), info

    def __repr__(self) -> str:
        names = ("length", "episode_boundary", "burn_in", "bootstrap", "dilation")
        return f"Sequence({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def _numbered(rows: TensorDictBase) -> torch.Tensor:
    return torch.arange(rows.batch_size.numel(), device=rows.device).view(rows.batch_size)


def _count(name: str, value: Any) -> int:
    if value < 0:
        raise ValueError(f"{name} must be non-negative, got {value}")
    return positive_int(name, value) if value else 0


class SubgoalTriplet(SampleUnit, EpisodeView):
    """Each anchor stands for four rows of its episode: a state, a subgoal, a goal, a policy goal.

    The state is the anchor, or the row before it if the anchor ends its episode. Both goals come
    later, and the subgoal is uniform from the state up to just before the goal. The batch is
    flat. Its metadata is `step_offset` from the state, `anchor_index`, and `validity_mask`, which
    is False for an episode of one row.

    Args:
        goal_discount: The goal's distance is geometric with this ratio, cut off at the episode's
            end. With None it is uniform over the rest of the episode.
        policy_goal_discount: The same for the policy goal, which is drawn independently.
        done_key: Flags each episode's last row. Stored episode ids count too, as for `Sequence`.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sample_unit=SubgoalTriplet())
    >>> _ = rb.extend(TensorDict({"next": {"done": torch.tensor([False, True])}}, batch_size=[2]))
    >>> rb.sample(1)["index"]
    tensor([0, 0, 1, 1])
    """

    num_records = 4
    added_keys = (OFFSET, ANCHOR, VALID)

    def __init__(
        self,
        *,
        goal_discount: float | None = 0.99,
        policy_goal_discount: float | None = None,
        done_key: NestedKey = DONE,
    ) -> None:
        self.goal_discount = _discount("goal_discount", goal_discount)
        self.policy_goal_discount = _discount("policy_goal_discount", policy_goal_discount)
        self.done_key = as_key(done_key)
        self._boundaries = Boundaries.of_views(None, self.done_key, False, self.done_key == DONE)

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """Another member's rows are real, but have no `step_offset`."""
        return {ANCHOR: -1, VALID: True}

    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        anchors, rows = flat_slots(storage, index), self.num_records
        noise = self._stream(storage).numpy_generator().random((3, len(anchors)))
        with storage.mutex:
            table = self._table(storage)
            before, after = table.locate(anchors)
            back = (after == 0) & (before > 0)
            reach = after + back
            offsets = np.zeros((len(anchors), rows), np.int64)
            offsets[:, 2] = _distances(noise[0], reach, self.goal_discount)
            offsets[:, 3] = _distances(noise[1], reach, self.policy_goal_discount)
            offsets[:, 1] = noise[2] * offsets[:, 2]
            slots = table.shift(anchors, offsets - back[:, None]).reshape(-1)
        info, grid = self._repeat_info(info, rows), storage.grid
        info[OFFSET] = placed(offsets.reshape(-1), grid.device)
        info[VALID] = placed((reach > 0).repeat(rows), grid.device)
        info[ANCHOR] = grid.stacked_index_of(placed(anchors.repeat(rows), grid.device))
        return as_index(storage, slots), info

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(goal_discount={self.goal_discount}, "
            f"policy_goal_discount={self.policy_goal_discount})"
        )


def _discount(name: str, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise ValueError(f"{name} must be in (0, 1) or None, got {value}")
    return value


def _distances(noise: np.ndarray, reach: np.ndarray, discount: float | None) -> np.ndarray:
    """Turn uniform noise into distances from 1 to `reach`, or 0 where that is 0."""
    beyond_first = noise * reach if discount is None else np.log1p(-noise) / math.log(discount)
    return np.minimum(1 + np.floor(beyond_first), reach)
