"""Hindsight experience replay, as a view."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict

from tensorreplay import kernels
from tensorreplay.arena import CPU
from tensorreplay.indexes.arrays import placed
from tensorreplay.indexes.boundaries import holds, missing, require
from tensorreplay.indexes.episodes import flat_slots
from tensorreplay.interrupts import interruptible
from tensorreplay.kernels.episodes.reading import CLOSES
from tensorreplay.samplers.base import Info
from tensorreplay.schema import NestedKey, Path, as_key, as_path
from tensorreplay.schema.transfers import send
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE
from tensorreplay.storages.lookup import Lookups
from tensorreplay.storages.picking import listed_paths
from tensorreplay.views.base import EpisodeView, Neighbours
from tensorreplay.views.flags import FlagEdits, Flags, completed
from tensorreplay.views.units import STEP

GOAL_SLOT = "hindsight_goal_slot"
"""Metadata from `expand` for the views' own use: the row that gives each new goal, or -1."""


class Relabelled(NamedTuple):
    """The steps that follow some rows of a batch, as they are for those rows' new goals."""

    which: np.ndarray
    goals: torch.Tensor
    rewards: torch.Tensor
    """One line of steps for each row."""
    flags: Flags | None
    """The flags of those steps, end to end, if `reward_fn` set any."""


class HindsightStrategy(enum.StrEnum):
    """Which step's outcome becomes the goal.

    `future` is the sampled step or a later one of its episode, `final` that episode's last stored
    step, `episode` any of its steps, and `random` any stored step.

    >>> HindsightStrategy("final") is HindsightStrategy.FINAL
    True
    """

    FUTURE = "future"
    FINAL = "final"
    EPISODE = "episode"
    RANDOM = "random"


class Hindsight(EpisodeView):
    """Gives the first `her_ratio` of a batch goals that were achieved, and recomputes rewards.

    All rows of a slice or sequence get the same goal. Stored rows never change.

    Args:
        reward_fn: Takes the relabelled rows, before any transform, and returns their rewards.
            It may also set their end flags, which then count in the batch and for `NStep`.
        goal_key: The goal to replace, also under `next` if it is stored there.
        achieved_goal_key: The source of goals: under `next` if it is stored there.
        end_key: Flags each episode's last row, as do its siblings `terminated` and `truncated`.
        terminated_key, truncated_key: Name those two flags if they are stored elsewhere.
        traj_key: Holds episode ids. By default a slice sampler's usual keys do, if stored.
        fragmented: Follows those ids through interleaved rows; by default, if `ndim` is 1.
        reward_inputs: The keys that `reward_fn` reads beside the goals. With them, even as `[]`,
            `sample(keys=...)` can leave the other keys uncopied.

    >>> def reached(rows):
    ...     return rows["next", "achieved_goal"] == rows["desired_goal"]
    >>> view = Hindsight(reached, her_ratio=1, strategy="final")
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), views=[view])
    >>> after = {"achieved_goal": [1, 2, 3], "reward": [0.0] * 3, "done": [False, False, True]}
    >>> _ = rb.extend(TensorDict({"desired_goal": [9, 9, 9], "next": after}, [3]))
    >>> rb.sample(4)["desired_goal"]
    tensor([3, 3, 3, 3])
    """

    _caches = ("_settings", "_source")
    reads_stored = True
    on_lanes = False
    reward_inputs: tuple[Any, ...] | None = None

    def __init__(
        self,
        reward_fn: Callable[[Any], torch.Tensor],
        *,
        her_ratio: float = 0.8,
        strategy: HindsightStrategy | str = "future",
        goal_key: NestedKey = "desired_goal",
        achieved_goal_key: NestedKey = "achieved_goal",
        reward_key: NestedKey = ("next", "reward"),
        end_key: NestedKey = DONE,
        terminated_key: NestedKey | None = None,
        truncated_key: NestedKey | None = None,
        traj_key: NestedKey | None = None,
        fragmented: bool | None = None,
        reward_inputs: Iterable[NestedKey] | None = None,
    ) -> None:
        if isinstance(reward_inputs, str):
            raise TypeError(f"reward_inputs takes a list of keys, such as [{reward_inputs!r}]")
        self.reward_inputs = None if reward_inputs is None else tuple(map(as_key, reward_inputs))
        if not callable(reward_fn):
            raise TypeError(f"reward_fn must be callable, got {reward_fn!r}")
        self._bind()
        self.reward_fn, self.her_ratio, self.strategy = reward_fn, her_ratio, strategy
        self.goal_key, self.achieved_goal_key = as_key(goal_key), as_key(achieved_goal_key)
        self.reward_key, self.end_key = as_key(reward_key), as_key(end_key)
        self._given_settings = {"her_ratio": self.her_ratio, "strategy": self.strategy.value}
        self._find_episodes_by(traj_key, end_key, fragmented, terminated_key, truncated_key)

    def _bind(self) -> None:
        self._settings = self._arena.counters("settings", 2, torch.float64)
        self._source: Lookups[Path] = Lookups()

    @property
    def her_ratio(self) -> float:
        """The share of each batch that is relabelled. It may be set at any time."""
        return float(self._settings[0])

    @her_ratio.setter
    def her_ratio(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise ValueError(f"her_ratio must be in [0, 1], got {value}")
        self._settings[0] = float(value)

    @property
    def strategy(self) -> HindsightStrategy:
        """Where goals come from. It may be set at any time."""
        return list(HindsightStrategy)[int(self._settings[1])]

    @strategy.setter
    def strategy(self, value: HindsightStrategy | str) -> None:
        self._settings[1] = list(HindsightStrategy).index(HindsightStrategy(value))

    def needed_keys(self) -> Iterable[NestedKey] | None:
        if self.reward_inputs is None:
            return None
        goals = (self.goal_key, self.achieved_goal_key)
        outcome = (*(("next", key) for key in goals), self.reward_key, *self._boundaries.end_keys)
        return (*goals, *outcome, *self.reward_inputs)

    def touched_keys(self) -> Iterable[NestedKey]:
        return self.goal_key, ("next", self.goal_key), self.reward_key

    def join_buffer(self, parts: Neighbours) -> None:
        if sum(isinstance(view, Hindsight) for view in parts.views) > 1:
            raise ValueError("a buffer takes one Hindsight: a second would undo the first")
        if any(getattr(v, "episode_boundary", "") == "include_reset" for v in parts.views):
            raise ValueError(
                "a sequence gets one goal, so with Hindsight it must stay within one episode: "
                "episode_boundary cannot be 'include_reset'"
            )
        super().join_buffer(parts)

    def _find_source(self, storage: Storage) -> Path:
        """Check the keys, and return the one that goals come from."""
        require(storage, as_path(self.goal_key), "goal_key")
        require(storage, as_path(self.reward_key), "reward_key")
        self._advise_of_flags(listed_paths(storage), "end_key", only_ends=True)
        achieved = as_path(self.achieved_goal_key)
        for path in (("next", *achieved), achieved):
            if holds(storage, path):
                return path
        raise missing(storage, achieved, option="achieved_goal_key")

    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        self._source.get(storage, self._find_source)
        slots = flat_slots(storage, index)
        firsts = (info[STEP] == 0).numpy(force=True) if STEP in info else None
        firsts = getattr(info, "firsts", firsts)
        ends = np.arange(1, len(slots) + 1)
        if firsts is not None:
            ends = np.append(np.flatnonzero(firsts)[1:], len(slots))
        ends = ends[: int(len(ends) * self.her_ratio)]
        goals = np.full(len(slots), -1)
        if len(ends):
            chosen = self._choose(slots[ends - 1], storage)
            goals[: ends[-1]] = (
                chosen if firsts is None else chosen.repeat(np.diff(ends, prepend=0))
            )
        shape = (index[0] if isinstance(index, tuple) else index).shape
        info[GOAL_SLOT] = torch.from_numpy(goals.reshape(shape))
        return index, info

    def _choose(self, slots: np.ndarray, storage: Storage) -> np.ndarray:
        """Return the row that gives a goal to each of `slots`."""
        stream, strategy = self._stream(storage), self.strategy
        noise = kernels.backend_for(CPU).uniform(stream, len(slots), 2**52, CPU).numpy()
        if strategy is HindsightStrategy.RANDOM:
            parts = self._neighbours(storage)
            drawable = None if parts is None else parts.sampler.drawable(storage)
            if drawable is not None:
                return drawable.draw(noise.item(0), len(slots))
            return noise % len(storage)
        table = self._table(storage)
        before, offsets = table.locate(slots)
        if strategy is HindsightStrategy.FUTURE:
            offsets = noise % (offsets + 1)
        elif strategy is HindsightStrategy.EPISODE:
            offsets = noise % (before + offsets + 1) - before
        return table.shift(slots, offsets)

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        self._check_batch(batch)
        needed_later = any(view.follows_goals for view in self._views_with(storage))
        sources = (info[GOAL_SLOT] if needed_later else info.pop(GOAL_SLOT)).numpy()
        which = np.flatnonzero(sources >= 0)
        if len(which):
            source = self._source.get(storage, self._find_source)
            goals = storage.read_column(source, torch.from_numpy(sources[which]))
            rows = rows_at(which)
            self._set_goals(batch, rows, goals)
            rewards, flags = self._judge(batch[rows])
            _fill(batch, self.reward_key, rows, rewards)
            if flags is not None:
                self._set_flags(batch, rows, flags)
                self._mark_slices(info, rows, flags)
        return batch

    def relabel_windows(
        self, batch: Any, which: np.ndarray, window: np.ndarray, storage: Storage
    ) -> Relabelled:
        """Return what the steps in `window` are for the goals of the batch's rows `which`."""
        goals = batch.get(self.goal_key)[rows_at(which)]
        rows = self._read_rows(storage, window.reshape(-1))
        self._set_goals(rows, slice(None), goals.repeat_interleave(window.shape[1], 0))
        rewards, flags = self._judge(rows)
        return Relabelled(which, goals, rewards.unflatten(0, window.shape), flags)

    def relabel_outcomes(self, last: Any, found: Relabelled, steps: np.ndarray) -> None:
        """Relabel `last`, which has the step at which each row's window ends after `steps`."""
        chosen, (count, width) = rows_at(found.which), found.rewards.shape[:2]
        at = placed(np.arange(count) * width + steps[found.which] - 1, found.rewards.device)
        self._set_goals(last, chosen, found.goals)
        _fill(last, self.reward_key, chosen, found.rewards.flatten(0, 1)[at])
        if found.flags is not None:
            taken = (f if f is None else f[at.to(f.device)] for f in found.flags)
            self._set_flags(last, chosen, Flags(*taken))

    def _set_flags(self, batch: Any, rows: Any, flags: Flags) -> None:
        """Give some rows new flags. The others get what theirs imply for one that is not stored."""
        stored = Flags.of(batch, self._boundaries.end_keys)
        for at, (path, flag) in enumerate(zip(self._boundaries.end_keys, flags, strict=True)):
            if flag is not None:
                leaf = stored[at]
                if leaf is None:
                    leaf = completed(stored, flag.new_empty((len(batch), *flag.shape[1:])))[at]
                leaf = leaf.clone()  # An implied flag may be the very tensor that implies it.
                leaf[rows] = flag.to(leaf).reshape(-1, *leaf.shape[1:])
                batch.set(path, leaf)

    def _mark_slices(self, info: Info, rows: Any, flags: Flags) -> None:
        """Do the same for a slice sampler's flags, which replace the batch's and mark its ends."""
        marks = getattr(info, "flags", None)
        for path, flag in zip(self._boundaries.end_keys, flags, strict=True):
            shown = info.get(as_key(path))
            if flag is not None and shown is not None and marks is not None:
                values = flag.to(shown.device).reshape(-1, *shown.shape[1:])
                if path[-1] != "terminated":
                    closes = marks[CLOSES].reshape(-1, *(1,) * (shown.ndim - 1))
                    values = values | placed(closes, shown.device)[rows]
                shown[rows] = values.to(shown)

    def _set_goals(self, batch: Any, rows: Any, goals: torch.Tensor) -> None:
        _fill(batch, self.goal_key, rows, goals)
        following = ("next", *as_path(self.goal_key))
        if batch.get(following, None) is not None:
            _fill(batch, following, rows, goals)

    def _judge(self, rows: Any) -> tuple[torch.Tensor, Flags | None]:
        """Return the rewards of `rows` in the stored form, and their flags if any was set."""
        if isinstance(rows, LazyStackedTensorDict):  # Its members are the batch's own.
            rows = rows.clone(False)
        stored, edits = rows.get(self.reward_key), FlagEdits(rows, self._boundaries.end_keys)
        with interruptible():
            rewards = torch.as_tensor(self.reward_fn(rows)).detach()
        if rewards.numel() != stored.numel():
            raise RuntimeError(
                f"reward_fn must return rewards of shape {list(stored.shape)}, "
                f"got {list(rewards.shape)}"
            )
        cast = send(rewards.to(stored.dtype), stored.device)
        if not (stored.is_floating_point() or rewards.dtype is stored.dtype):
            back = cast.to(rewards.device).to(rewards.dtype)
            if not torch.equal(back, rewards):
                raise RuntimeError(f"reward_fn's rewards do not fit the stored {stored.dtype}")
        return cast.reshape(stored.shape), edits.result()

    def __repr__(self) -> str:
        return (
            f"Hindsight(strategy={self.strategy.value!r}, her_ratio={self.her_ratio}, "
            f"goal_key={self.goal_key!r}, achieved_goal_key={self.achieved_goal_key!r})"
        )


def rows_at(which: np.ndarray) -> slice | torch.Tensor:
    """Return an index of some ascending rows. The first ones need none sent to a device."""
    return slice(len(which)) if which[-1] < len(which) else torch.from_numpy(which)


def _fill(batch: Any, key: NestedKey, rows: Any, values: torch.Tensor) -> None:
    leaf = batch.get(key)
    if leaf.shape[1:] != values.shape[1:]:
        raise RuntimeError(
            f"{key!r} has the shape {list(leaf.shape[1:])}, and the achieved goal "
            f"{list(values.shape[1:])}"
        )
    leaf[rows] = values.to(leaf)
    batch.set(key, leaf)  # A lazy stack's leaves are copies.
