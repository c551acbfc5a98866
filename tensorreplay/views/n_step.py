"""n-step returns, computed as a batch is read."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorreplay.checks import positive_int
from tensorreplay.indexes.boundaries import DONE, Boundaries, holds, missing
from tensorreplay.indexes.episodes import flat_slots
from tensorreplay.schema import as_path
from tensorreplay.storages import Storage
from tensorreplay.views.episodic import EpisodeView, read_rows
from tensorreplay.views.hindsight import GOAL_SLOT, Hindsight
from tensorreplay.views.units import Info

STEPS = "steps_to_next_obs"


class NStep(EpisodeView):
    """Turns each row into a transition over up to `n` steps, fewer at its episode's stored end.

    `next` becomes that of the last step taken, with the discounted sum under `reward_key`.
    `steps_to_next_obs` counts the steps, as TorchRL's losses expect. `discount_key` holds
    gamma ** steps, or 0 after termination, so the target is reward + discount * value(next).

    Args:
        done_key: Flags each episode's last row. That is a termination if its sibling `terminated`
            is set or, where none is stored, unless its sibling `truncated` is.
        traj_key: Holds episode ids. By default a slice sampler's usual keys do, if stored.
        fragmented: Follows those ids through interleaved rows; by default, if `ndim` is 1.

    >>> rb = TensorDictReplayBuffer(
    ...     storage=LazyTensorStorage(8),
    ...     sampler=SamplerWithoutReplacement(shuffle=False),
    ...     views=[NStep(n=2, gamma=0.5)],
    ... )
    >>> after = {"reward": [1.0, 1.0, 1.0], "done": [False, False, True]}
    >>> _ = rb.extend(TensorDict({"next": after}, [3]))
    >>> batch = rb.sample(3)
    >>> batch["next", "reward"].tolist(), batch["discount"].tolist()
    ([1.5, 1.5, 1.0], [0.25, 0.0, 0.0])
    """

    _caches = ("_settings",)
    _follows_goals = True

    def __init__(
        self,
        n: int,
        gamma: float,
        *,
        reward_key: Any = ("next", "reward"),
        done_key: Any = DONE,
        discount_key: Any = "discount",
        traj_key: Any = None,
        fragmented: bool | None = None,
    ) -> None:
        self._bind()
        self.n, self.gamma = n, gamma
        self.reward_key, self.done_key, self.discount_key = reward_key, done_key, discount_key
        self._metadata_keys = (STEPS, discount_key)
        self._boundaries = Boundaries.of_views(traj_key, done_key, fragmented)
        self._defers = self._boundaries == Boundaries.of_views(None, DONE, None)

    def _bind(self) -> None:
        self._settings = self._arena.counters("settings", 2, torch.float64)

    @property
    def n(self) -> int:
        """The most steps in one transition. It may be set at any time."""
        return int(self._settings[0])

    @n.setter
    def n(self, value: int) -> None:
        self._settings[0] = positive_int("n", value)

    @property
    def gamma(self) -> float:
        """The discount per step. It may be set at any time."""
        return float(self._settings[1])

    @gamma.setter
    def gamma(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise ValueError(f"gamma must be in [0, 1], got {value}")
        self._settings[1] = float(value)

    def _attach(self, buffer: Any) -> None:
        views = buffer._views
        for later in views[[view is self for view in views].index(True) + 1 :]:
            if isinstance(later, Hindsight):
                raise ValueError("list Hindsight before NStep, which sums the relabelled rewards")
            if isinstance(later, NStep):
                raise ValueError("a buffer takes one NStep: set its n and gamma to change them")
        if any(type(step).__name__ == "MultiStepTransform" for step in buffer._transform):
            raise ValueError("MultiStepTransform stores n-step sums, which NStep would sum again")
        super()._attach(buffer)

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        self._check_batch(batch)
        reward_path = as_path(self.reward_key)
        if batch.get(self.reward_key, None) is None:
            raise missing(storage, reward_path)
        window, steps = self._window(flat_slots(storage, index), storage)
        rewards = storage._column(reward_path, torch.from_numpy(window.reshape(-1)))
        rewards = rewards.unflatten(0, window.shape)
        last = read_rows(storage, window[np.arange(len(steps)), steps - 1])
        if GOAL_SLOT in info:
            which = np.flatnonzero(info.pop(GOAL_SLOT).numpy() >= 0)
            self._follow_goals(batch, last, rewards, window, which, storage)
        if last.get("next", None) is not None:
            batch.set("next", last.get("next"))
        gamma, ahead, device = self.gamma, np.arange(window.shape[1]), rewards.device
        dtype = rewards.dtype if rewards.is_floating_point() else torch.get_default_dtype()
        precise, trailing = torch.promote_types(dtype, torch.float32), (1,) * (rewards.ndim - 2)
        weights = (gamma**ahead * (ahead < steps[:, None])).reshape(*window.shape, *trailing)
        factors = torch.from_numpy(weights).to(device, precise)
        batch.set(
            self.reward_key, (rewards.masked_fill(factors == 0, 0) * factors).sum(1).to(dtype)
        )
        discount = torch.from_numpy((gamma**steps).reshape(-1, *trailing)).to(device, precise)
        ended = self._terminated(last)
        if ended is not None:
            discount = discount.masked_fill(ended.reshape(discount.shape).to(device), 0)
        batch.set(self.discount_key, discount)
        batch.set(STEPS, torch.from_numpy(steps).to(device))
        self._carry_flags(last, info)
        return batch

    def _window(self, slots: np.ndarray, storage: Storage) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots from each one on, as [rows, steps], and how many of them count."""
        table = self._table(storage)
        steps = np.minimum(table.locate(slots)[1] + 1, self.n)
        window = table.shift(slots, np.arange(steps.max(initial=1))[None])
        if table.boundaries != self._boundaries:  # A sampler's episodes may run past end flags.
            where = torch.from_numpy(window.reshape(-1))
            for path in self._boundaries.end_keys:
                if holds(storage, path):
                    ends = storage._column(path, where).bool().numpy(force=True)
                    ends = ends.reshape(*window.shape, -1).all(2)
                    steps = np.where(ends.any(1), np.minimum(steps, ends.argmax(1) + 1), steps)
        return window, steps

    def _follow_goals(
        self,
        batch: Any,
        last: Any,
        rewards: torch.Tensor,
        window: np.ndarray,
        which: np.ndarray,
        storage: Storage,
    ) -> None:
        """Give the windows of the relabelled rows their goal, and the rewards for it."""
        if not len(which):
            return
        hindsight = next(v for v in self._buffer_on(storage)._views if isinstance(v, Hindsight))
        chosen = torch.from_numpy(which)
        goals = batch.get(hindsight.goal_key)[chosen]
        hindsight._set_goals(last, chosen, goals)
        rows = read_rows(storage, window[which].reshape(-1))
        hindsight._set_goals(rows, slice(None), goals.repeat_interleave(window.shape[1], 0))
        relabelled = hindsight._rewards(rows).unflatten(0, (len(which), -1))
        if as_path(hindsight.reward_key) == as_path(self.reward_key):
            rewards[chosen] = relabelled
        else:
            leaf = last.get(hindsight.reward_key)
            leaf[chosen] = hindsight._rewards(last[chosen])
            last.set(hindsight.reward_key, leaf)

    def _terminated(self, rows: Any) -> torch.Tensor | None:
        done, terminated, truncated = (rows.get(key, None) for key in self._boundaries.end_keys)
        if terminated is not None or done is None:
            return None if terminated is None else terminated.bool()
        return done.bool() if truncated is None else done.bool() & ~truncated.bool()  # type: ignore[no-any-return]

    def _carry_flags(self, last: Any, info: Info) -> None:
        """Bring a slice sampler's end flags, which replace the batch's, up to the last step."""
        for path in self._boundaries.end_keys:
            flags = last.get(path, None) if path in info else None
            if path in info and path[-1] == "terminated":
                flags = self._terminated(last)
            if flags is not None:
                info[path] = info[path].logical_or(flags.reshape(info[path].shape))

    def __repr__(self) -> str:
        return f"NStep(n={self.n}, gamma={self.gamma})"
