"""n-step returns, computed as a batch is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsInt

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.checks import positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.indexes.arrays import Array, namespace, placed
from tensorreplay.indexes.boundaries import MissingKeyError, holds, holds_one, missing, require
from tensorreplay.indexes.episodes import read_rows
from tensorreplay.samplers.base import Info
from tensorreplay.schema import NestedKey, Path, as_key, as_path, show_key
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, IS_INIT, NEXT, STEPS, StandIn
from tensorreplay.storages.lookup import Lookups, copied_column
from tensorreplay.storages.picking import listed_paths
from tensorreplay.views.base import EpisodeView, Neighbours
from tensorreplay.views.flags import Flags
from tensorreplay.views.hindsight import GOAL_SLOT, Hindsight, rows_at


class NStep(EpisodeView):
    """Turns each row into a transition over up to `n` steps, fewer at its episode's stored end.

    `next` becomes that of the last step taken, with the discounted sum under `reward_key`.
    `steps_to_next_obs` counts the steps, as TorchRL's losses expect. `discount_key` holds
    gamma ** steps, or 0 after termination, so the target is reward + discount * value(next).

    Args:
        next_keys: What is taken from the last step, apart from its end flags.
        done_key: Flags each episode's last row. That is a termination if its sibling `terminated`
            is set or, where none is stored, unless its sibling `truncated` is.
        terminated_key, truncated_key: Name those two flags if they are stored elsewhere.
        env_discount_key: Holds each step's own factor for what follows it, as dm_env's `discount`
            does. It multiplies gamma, and tells terminations by being 0, in place of `done_key`.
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

    _caches = ("_settings", "_end_flags", "widest")
    follows_goals = reads_stored = True
    env_discount_key: Any = None
    widest = 1
    """No row of the batch that is being made takes more steps, whatever `n` has become."""

    def __init__(
        self,
        n: SupportsInt,
        gamma: float,
        *,
        reward_key: NestedKey = ("next", "reward"),
        next_keys: Iterable[NestedKey] = ("next",),
        done_key: NestedKey = DONE,
        terminated_key: NestedKey | None = None,
        truncated_key: NestedKey | None = None,
        discount_key: NestedKey = "discount",
        env_discount_key: NestedKey | None = None,
        traj_key: NestedKey | None = None,
        fragmented: bool | None = None,
    ) -> None:
        if isinstance(next_keys, str):
            raise TypeError(f"next_keys takes a list of keys, such as [{next_keys!r}]")
        self._bind()
        self.n, self.gamma = n, gamma
        self.reward_key, self.next_keys = as_key(reward_key), [*map(as_key, next_keys)]
        self.done_key, self.discount_key = as_key(done_key), as_key(discount_key)
        self.env_discount_key = as_key(env_discount_key)
        self.added_keys = (STEPS, self.discount_key)
        self._given_settings = {"n": self.n, "gamma": self.gamma}
        self._find_episodes_by(traj_key, done_key, fragmented, terminated_key, truncated_key)

    def _bind(self) -> None:
        self._settings = self._arena.counters("settings", 2, torch.float64)
        self._end_flags: Lookups[tuple[list[Path], bool]] = Lookups()

    @property
    def n(self) -> int:
        """The most steps in one transition. It may be set at any time."""
        return int(self._settings[0])

    @n.setter
    def n(self, value: SupportsInt) -> None:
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
        keys = self.reward_key, self._boundaries.end_keys, self.env_discount_key
        return {
            STEPS: _SingleSteps(self.discount_key, self._advise),
            self.discount_key: _OneStep(self.gamma, *keys, self._advise_on),
        }

    def needed_keys(self) -> Iterable[NestedKey]:
        factor = () if self.env_discount_key is None else (self.env_discount_key,)
        return (self.reward_key, *self._boundaries.end_keys, *factor)

    def join_buffer(self, parts: Neighbours) -> None:
        for later in self._views_around(parts)[1]:
            if isinstance(later, Hindsight):
                raise ValueError("list Hindsight before NStep, which sums the relabelled rewards")
            if isinstance(later, NStep):
                raise ValueError("a buffer takes one NStep: set its n and gamma to change them")
        if any(type(step).__name__ == "MultiStepTransform" for step in parts.transforms):
            raise _summed_twice()
        super().join_buffer(parts)

    def _find_end_flags(self, storage: Storage) -> tuple[list[Path], bool]:
        """Check the keys, and return the end flags that are stored, and whether `is_init` is."""
        require(storage, reward := as_path(self.reward_key), "reward_key")
        if reward in storage.ragged:
            raise SchemaError(f"NStep cannot add up {show_key(reward)}, as it is ragged")
        paths, end_keys = listed_paths(storage), self._boundaries.end_keys
        if (STEPS,) in paths:
            if ("nonterminal",) in paths:
                raise _summed_twice()
            self._advise(
                f"takes each row for one step, and replaces the stored {STEPS!r}. Rewards that are "
                "sums already get summed again: store single steps, without that key."
            )
        if self.env_discount_key is not None:
            require(storage, path := as_path(self.env_discount_key))
            if not holds_one(storage, path):
                raise SchemaError(f"env_discount_key {show_key(path)} must hold one number a row")
        self._advise_on(paths)
        return [path for path in end_keys if holds(storage, path)], holds(storage, IS_INIT)

    def _advise_on(self, paths: list[Path]) -> None:
        """Warn of keys that may tell how steps end, and that are not read."""
        factors = self.env_discount_key is not None and as_path(self.env_discount_key) in paths
        self._advise_of_flags(paths, "done_key", only_ends=factors)
        if not factors and (STEPS,) not in paths:
            self._advise(self._unread_discount(paths))

    def _unread_discount(self, paths: list[Path]) -> str | None:
        own = as_path(self.discount_key)
        others = ((NEXT, "discount"), (NEXT, "discounts"), ("discounts",))
        path = next((path for path in (*others, own) if path in paths), None)
        if path is None:
            return None
        advice = (
            f"does not read the stored {show_key(path)}. If it is each step's own factor, 0 at a "
            f"termination, pass env_discount_key={as_key(path)!r}."
        )
        if own in paths:
            advice += f" To keep {show_key(own)}, which is replaced, name another discount_key."
        return advice

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        self._check_batch(batch)
        end_flags, inits = self._end_flags.get(storage, self._find_end_flags)
        window, steps = self._window(index, storage, end_flags, inits)
        slots = placed(window.reshape(-1), storage.grid.device)
        rewards = storage.read_column(as_path(self.reward_key), slots)
        rewards, factors = rewards.view(*window.shape, *rewards.shape[1:]), None
        if self.env_discount_key is not None:
            factors = _values(storage, as_path(self.env_discount_key), window)[..., 0]
            steps = _until(factors[..., None] == 0, steps)
        which = np.flatnonzero(info.pop(GOAL_SLOT).numpy() >= 0) if GOAL_SLOT in info else ()
        if len(which):
            last = self._follow_goals(batch, rewards, window, steps, np.asarray(which), storage)
            end_flags = [p for p in self._boundaries.end_keys if last.get(p, None) is not None]
        else:
            last = self._read_rows(storage, _last_of(window, steps))
        self._take_outcome(batch, last, end_flags, storage)
        total, discount = _discounted(rewards, steps, self.gamma, factors)
        flags = Flags.of(last, self._boundaries.end_keys)
        ended = _terminal(flags, factors is not None)
        if ended is not None:
            discount.masked_fill_(ended.reshape(discount.shape).to(discount.device), 0)
        batch.set(self.reward_key, total)
        batch.set(self.discount_key, discount)
        batch.set(STEPS, placed(steps, total.device))
        self._carry_flags(flags._replace(terminated=ended), info)
        return batch

    def _reach(self, storage: Storage) -> tuple[int, int]:
        return 0, self.widest - 1

    def _window(
        self, index: Any, storage: Storage, end_flags: list[Path], inits: bool
    ) -> tuple[Array, Array]:
        """Return the slots from each one on as a row, and how many of them are steps to take."""
        table, self.widest = self._table(storage), self.n
        finder, slots = self._anchors(table, index)
        xp = namespace(slots)
        steps = xp.minimum(finder.locate(slots)[1] + 1, self.widest)
        if xp is np:
            width = steps.max(initial=1)
        else:  # The shape must not depend on the steps.
            width = min(self.widest, len(storage) // storage.grid.width)
        window = finder.shift(slots, xp.arange(width)[None])
        if table.boundaries != self._boundaries:
            for path in end_flags:  # A sampler's episodes may run past them.
                steps = _until(_values(storage, path, window), steps)
            if inits and width > 1:
                steps = _until(_values(storage, IS_INIT, window[:, 1:]), steps)
        return window, steps

    def _follow_goals(
        self,
        batch: Any,
        rewards: torch.Tensor,
        window: np.ndarray,
        steps: np.ndarray,
        which: np.ndarray,
        storage: Storage,
    ) -> Any:
        """Bring `rewards` and `steps` in line with the new goals, and return the last steps."""
        view = next(v for v in self._views_with(storage) if isinstance(v, Hindsight))
        found = view.relabel_windows(batch, which, window[which], storage)
        if view.reward_key == self.reward_key:
            rewards[rows_at(which)] = found.rewards
        for flag in found.flags or ():
            if flag is not None:
                ends = flag.numpy(force=True).reshape(len(which), window.shape[1], -1)
                steps[which] = _until(ends, steps[which])
        last = self._read_rows(storage, _last_of(window, steps))
        view.relabel_outcomes(last, found, steps)
        return last

    def _take_outcome(self, batch: Any, last: Any, end_flags: list[Path], storage: Storage) -> None:
        """Put the next state and the end flags of the last steps into the batch."""
        others = [path for path in end_flags if path[0] not in self.next_keys]
        for key in (*self.next_keys, *others):
            if (value := last.get(key, None)) is not None:
                batch.set(key, value)
            elif self._source_of(storage) is storage or not _is_stored(storage, key):
                problem = missing(storage, as_path(key))
                raise MissingKeyError(f"{problem}. Give those of the next state as next_keys.")

    def _carry_flags(self, flags: Flags, info: Info) -> None:
        """Bring a slice sampler's end flags, which replace the batch's, up to the last step."""
        for key, flag in zip(map(as_key, self._boundaries.end_keys), flags, strict=True):
            if flag is not None and key in info:
                info[key] = info[key].logical_or(flag.reshape(info[key].shape))

    def __repr__(self) -> str:
        return f"NStep(n={self.n}, gamma={self.gamma})"


def _is_stored(storage: Storage, key: NestedKey) -> bool:
    columns, path = storage.current_columns(), as_path(key)
    if columns is None:
        return read_rows(storage, np.zeros(1, np.int64)).get(key, None) is not None
    return any(stored[: len(path)] == path for stored in columns.schema.paths)


def _values(storage: Storage, path: Path, window: Array) -> Array:
    """Return a key of the rows in a window, where that is, as [rows, steps, values]."""
    if type(window) is np.ndarray:
        return copied_column(storage, path, window.flatten()).reshape(*window.shape, -1)
    return storage.read_column(path, window.flatten()).reshape(*window.shape, -1)


def _last_of(window: Array, steps: Array) -> Array:
    return window[namespace(steps).arange(len(steps)), steps - 1]


def _until(flags: Array, steps: Array) -> Array:
    """Shorten each row's `steps` so that they go no further than the first with all its flags."""
    return namespace(steps).minimum(steps, (flags.all(2).cumsum(1) == 0).sum(1) + 1)


def _terminal(flags: Flags, has_factors: bool) -> torch.Tensor | None:
    """Tell which rows terminate. Where steps have their own factors, `done` does not say so."""
    return (flags._replace(done=None) if has_factors else flags).terminal()


@dataclasses.dataclass(frozen=True)
class _SingleSteps:
    """Counts each row of a member without `NStep` as one step."""

    discount_key: Any = dataclasses.field(compare=False)
    advise: Callable[[str], None] = dataclasses.field(compare=False)

    def __call__(self, rows: TensorDictBase) -> torch.Tensor:
        if rows.get(self.discount_key, None) is not None:
            self.advise(
                f"is not in every member, and another one stores {self.discount_key!r}, which "
                "stays as it is, without gamma. Give that one an NStep too, or name another "
                "discount_key."
            )
        return torch.ones(rows.batch_size, dtype=torch.int64, device=rows.device)


@dataclasses.dataclass(frozen=True)
class _OneStep:
    """Gives the rows of a member without `NStep` their discount."""

    gamma: float
    reward_key: Any
    end_keys: tuple[Path, ...]
    env_discount_key: Any
    advise_on: Callable[[list[Path]], None] = dataclasses.field(compare=False)

    def __call__(self, rows: TensorDictBase) -> torch.Tensor:
        count, rewards = rows.batch_size.numel(), rows.get(self.reward_key, None)
        factor = None if self.env_discount_key is None else rows.get(self.env_discount_key, None)
        ended = _terminal(Flags.of(rows, self.end_keys), factor is not None)
        known = ended if factor is None else factor
        if known is None or known.numel() != count:
            flags = " or ".join(map(show_key, self.end_keys[:2]))
            raise SchemaError(f"a discount needs one flag for each row under {flags}")
        self.advise_on([as_path(key) for key in rows.keys(True, True)])
        wide = rewards is not None and rewards.dtype is torch.float64
        dtype, dims = torch.float64 if wide else torch.float32, getattr(rewards, "ndim", known.ndim)
        shape = (*rows.batch_size, *(1,) * (dims - rows.ndim))
        steps = rows.get(STEPS, None)  # Rows that were summed as they were written.
        discount = torch.full(shape, self.gamma, dtype=dtype, device=known.device)
        if steps is not None and steps.numel() == count:
            discount = discount ** steps.reshape(shape).to(discount)
        if factor is not None:
            discount = discount * factor.reshape(shape).to(dtype)
        return discount if ended is None else discount.masked_fill(ended.reshape(shape), 0)


def _discounted(
    rewards: torch.Tensor, steps: Array, gamma: float, factors: Array | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the discounted sum of the first `steps` of each row of rewards, and their discount."""
    dtype = rewards.dtype if rewards.is_floating_point() else torch.get_default_dtype()
    exact: Any = np.float64 if dtype is torch.float64 else np.float32
    ahead, trailing = np.arange(rewards.shape[1] + 1), (1,) * (rewards.ndim - 2)
    xp = namespace(steps)
    powers, taken = xp.asarray(gamma**ahead, exact), xp.asarray(ahead[:-1]) < steps[:, None]
    weights, discount = powers[:-1] * taken, powers[steps]
    if factors is not None:
        products = xp.where(taken, xp.asarray(factors, exact), 1).cumprod(1)
        weights[:, 1:] *= products[:, :-1]
        discount *= products[:, -1]
    weights = weights.reshape(*weights.shape, *trailing)
    # Padding is masked rather than multiplied away, as it may repeat an infinite reward.
    if rewards.is_cpu and rewards.dtype in (torch.float32, torch.float64):
        terms = torch.from_numpy(np.where(weights == 0, 0, rewards.numpy(force=True)) * weights)
    else:
        scale = placed(weights, rewards.device)
        terms = rewards.masked_fill(scale == 0, 0) * scale
    return terms.sum(1).to(dtype), placed(discount.reshape(-1, *trailing), rewards.device)


def _summed_twice() -> ValueError:
    return ValueError("MultiStepTransform stores n-step sums, which NStep would sum again")
