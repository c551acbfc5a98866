"""n-step returns, computed as a batch is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.checks import positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.indexes.boundaries import MissingKeyError, holds, missing, require
from tensorreplay.indexes.episodes import flat_slots, read_rows
from tensorreplay.schema import Path, as_key, as_path, show_key
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, StandIn
from tensorreplay.storages.lookup import Lookups, copied_column, on_device
from tensorreplay.views.base import EpisodeView, Neighbours
from tensorreplay.views.hindsight import GOAL_SLOT, Hindsight
from tensorreplay.views.units import Info

STEPS = "steps_to_next_obs"


class NStep(EpisodeView):
    """Turns each row into a transition over up to `n` steps, fewer at its episode's stored end.

    `next` becomes that of the last step taken, with the discounted sum under `reward_key`.
    `steps_to_next_obs` counts the steps, as TorchRL's losses expect. `discount_key` holds
    gamma ** steps, or 0 after termination, so the target is reward + discount * value(next).

    Args:
        next_keys: What is taken from the last step, apart from its end flags.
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

    _caches = ("_settings", "_end_flags")
    follows_goals = True

    def __init__(
        self,
        n: int,
        gamma: float,
        *,
        reward_key: Any = ("next", "reward"),
        next_keys: Iterable[Any] = ("next",),
        done_key: Any = DONE,
        discount_key: Any = "discount",
        traj_key: Any = None,
        fragmented: bool | None = None,
    ) -> None:
        if isinstance(next_keys, str):
            raise TypeError(f"next_keys takes a list of keys, such as [{next_keys!r}]")
        self._bind()
        self.n, self.gamma = n, gamma
        self.reward_key, self.next_keys = as_key(reward_key), [*map(as_key, next_keys)]
        self.done_key, self.discount_key = as_key(done_key), as_key(discount_key)
        self.added_keys = (STEPS, self.discount_key)
        self._given_settings = {"n": self.n, "gamma": self.gamma}
        self._find_episodes_by(traj_key, done_key, fragmented)

    def _bind(self) -> None:
        self._settings = self._arena.counters("settings", 2, torch.float64)
        self._end_flags: Lookups[list[Path]] = Lookups()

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

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """Another member's rows are single steps, with the same gamma."""
        one_step = _OneStep(self.gamma, self.reward_key, self._boundaries.end_keys)
        return {STEPS: 1, self.discount_key: one_step}

    def needed_keys(self) -> Iterable[Any]:
        return (self.reward_key, *self._boundaries.end_keys)

    def join_buffer(self, parts: Neighbours) -> None:
        views = parts.views
        for later in views[[view is self for view in views].index(True) + 1 :]:
            if isinstance(later, Hindsight):
                raise ValueError("list Hindsight before NStep, which sums the relabelled rewards")
            if isinstance(later, NStep):
                raise ValueError("a buffer takes one NStep: set its n and gamma to change them")
        if any(type(step).__name__ == "MultiStepTransform" for step in parts.transforms):
            raise _summed_twice()
        super().join_buffer(parts)

    def _find_end_flags(self, storage: Storage) -> list[Path]:
        """Check the keys, and return the end flags that are stored."""
        require(storage, as_path(self.reward_key))
        if holds(storage, (STEPS,)) and holds(storage, ("nonterminal",)):
            raise _summed_twice()
        return [path for path in self._boundaries.end_keys if holds(storage, path)]

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        self._check_batch(batch)
        end_flags = self._end_flags.get(storage, self._find_end_flags)
        window, steps = self._window(flat_slots(storage, index), storage, end_flags)
        rewards = storage.read_column(
            as_path(self.reward_key), torch.from_numpy(window.reshape(-1))
        )
        rewards = rewards.unflatten(0, window.shape)
        last = self._read_rows(storage, np.ascontiguousarray(window[:, -1]))
        if GOAL_SLOT in info:
            which = np.flatnonzero(info.pop(GOAL_SLOT).numpy() >= 0)
            self._follow_goals(batch, last, rewards, window, which, storage)
        self._take_outcome(batch, last, end_flags, storage)
        total, discount = _discounted(rewards, steps, self.gamma)
        ended = _terminated(last, self._boundaries.end_keys)
        if ended is not None:
            discount = discount.masked_fill(ended.reshape(discount.shape).to(discount.device), 0)
        batch.set(self.reward_key, total)
        batch.set(self.discount_key, discount)
        batch.set(STEPS, on_device(steps, total.device))
        self._carry_flags(last, ended, info)
        return batch

    def _window(
        self, slots: np.ndarray, storage: Storage, end_flags: list[Path]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each slot's steps as a row, padded with the last one, and how many they are."""
        table = self._table(storage)
        steps = np.minimum(table.locate(slots)[1] + 1, self.n)
        ahead = np.arange(steps.max(initial=1))[None]
        window = table.shift(slots, ahead)
        if table.boundaries == self._boundaries:
            return window, steps
        for path in end_flags:  # A sampler's episodes may run past them.
            flags = copied_column(storage, path, window.reshape(-1))
            ends = np.logical_and.reduce(flags.reshape(*window.shape, -1), 2)
            steps = np.where(ends.any(1), np.minimum(steps, ends.argmax(1) + 1), steps)
        return np.take_along_axis(window, np.minimum(ahead, steps[:, None] - 1), 1), steps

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
        if len(which):
            parts = self._neighbours(storage)
            view = next(v for v in (parts.views if parts else ()) if isinstance(v, Hindsight))
            relabelled = view.relabel_windows(batch, which, window[which], last, storage)
            if view.reward_key == self.reward_key:
                rewards[torch.from_numpy(which)] = relabelled

    def _take_outcome(self, batch: Any, last: Any, end_flags: list[Path], storage: Storage) -> None:
        """Put the next state and the end flags of the last steps into the batch."""
        others = [path for path in end_flags if path[0] not in self.next_keys]
        for key in (*self.next_keys, *others):
            if (value := last.get(key, None)) is not None:
                batch.set(key, value)
            elif self._source_of(storage) is storage or not _is_stored(storage, key):
                problem = missing(storage, as_path(key))
                raise MissingKeyError(f"{problem}. Give those of the next state as next_keys.")

    def _carry_flags(self, last: Any, ended: torch.Tensor | None, info: Info) -> None:
        """Bring a slice sampler's end flags, which replace the batch's, up to the last step."""
        for path in self._boundaries.end_keys:
            key = as_key(path)
            if key in info:
                flags = ended if path[-1] == "terminated" else last.get(key, None)
                if flags is not None:
                    info[key] = info[key].logical_or(flags.reshape(info[key].shape))

    def __repr__(self) -> str:
        return f"NStep(n={self.n}, gamma={self.gamma})"


def _is_stored(storage: Storage, key: Any) -> bool:
    columns, path = storage.current_columns(), as_path(key)
    if columns is None:
        return read_rows(storage, np.zeros(1, np.int64)).get(key, None) is not None
    return any(stored[: len(path)] == path for stored in columns.schema.paths)


def _terminated(rows: Any, end_keys: Sequence[Path]) -> torch.Tensor | None:
    flags: list[torch.Tensor | None] = [rows.get(key, None) for key in end_keys]
    done, terminated, truncated = flags
    if terminated is not None or done is None:
        return None if terminated is None else terminated.bool()
    return done.bool() if truncated is None else done.bool() & ~truncated.bool()


@dataclasses.dataclass(frozen=True)
class _OneStep:
    """Gives single steps their discount."""

    gamma: float
    reward_key: Any
    end_keys: tuple[Path, ...]

    def __call__(self, rows: TensorDictBase) -> torch.Tensor:
        ended, rewards = _terminated(rows, self.end_keys), rows.get(self.reward_key, None)
        if ended is None or ended.numel() != rows.batch_size.numel():
            flags = " or ".join(map(show_key, self.end_keys[:2]))
            raise SchemaError(f"a discount needs one flag for each row under {flags}")
        wide = rewards is not None and rewards.dtype is torch.float64
        dtype, dims = torch.float64 if wide else torch.float32, getattr(rewards, "ndim", ended.ndim)
        shape = (*rows.batch_size, *(1,) * (dims - rows.ndim))
        return (~ended).reshape(shape).to(dtype) * self.gamma


def _discounted(
    rewards: torch.Tensor, steps: np.ndarray, gamma: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the discounted sum of the first `steps` of each row of rewards, and gamma ** steps."""
    dtype = rewards.dtype if rewards.is_floating_point() else torch.get_default_dtype()
    powers = gamma ** np.arange(rewards.shape[1] + 1)
    powers = powers.astype(np.float64 if dtype is torch.float64 else np.float32)
    weights = powers[:-1] * (np.arange(rewards.shape[1]) < steps[:, None])
    trailing = (1,) * (rewards.ndim - 2)
    factors = on_device(weights.reshape(*weights.shape, *trailing), rewards.device)
    # Padding is masked rather than multiplied away, as it may repeat an infinite reward.
    total = (rewards.masked_fill(factors == 0, 0) * factors).sum(1).to(dtype)
    return total, on_device(powers[steps].reshape(-1, *trailing), rewards.device)


def _summed_twice() -> ValueError:
    return ValueError("MultiStepTransform stores n-step sums, which NStep would sum again")
