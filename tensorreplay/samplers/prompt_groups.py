"""The sampler for group-relative training of language models."""

from __future__ import annotations

import warnings
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.checks import positive_int
from tensorreplay.indexes.groups import GroupIndex, row_values
from tensorreplay.kernels.scores import WIDE
from tensorreplay.samplers.base import DrawTraits, Info, Sampler
from tensorreplay.schema import as_key, as_path, show_key
from tensorreplay.storages import Storage

_STRATEGIES = ("random", "recency", "reward", "variance")


class PromptGroupSampler(Sampler):
    """Draws groups of rows that share their `group_key`, and lays them out group by group.

    Give `num_groups` or `samples_per_group`; the batch size decides the other. Groups are drawn
    uniformly. Within one, `strategy` takes rows at random, the newest, those of the highest mean
    reward, or those whose rewards vary most. Too few groups or rows are filled up with repeats,
    with one warning. `cache_groups=False` rereads every key for each batch.

    >>> sampler = PromptGroupSampler(num_groups=1, group_key="prompt", strategy="recency")
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=sampler)
    >>> _ = rb.extend(TensorDict(prompt=torch.tensor([7, 7, 7]), batch_size=[3]))
    >>> rb.sample(2)["index"]
    tensor([1, 2])
    """

    _warned = False
    draw_traits = DrawTraits(trusted=True)

    def __init__(
        self,
        *,
        num_groups: int | None = None,
        samples_per_group: int | None = None,
        group_key: Any = "query",
        strategy: str = "random",
        reward_key: Any = ("next", "reward"),
        cache_groups: bool = True,
    ) -> None:
        if (num_groups is None) == (samples_per_group is None):
            raise TypeError("Exactly one of num_groups or samples_per_group must be given")
        if strategy not in _STRATEGIES:
            raise ValueError(f"Unknown strategy={strategy!r}: expected one of {_STRATEGIES}")
        self.num_groups = self.samples_per_group = None
        if num_groups is not None:
            self.num_groups = positive_int("num_groups", num_groups)
        else:
            self.samples_per_group = positive_int("samples_per_group", samples_per_group)
        self.group_key, self.reward_key = as_key(group_key), as_key(reward_key)
        self.strategy, self.cache_groups = strategy, cache_groups
        self._groups = GroupIndex(as_path(group_key))

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "groups": self._groups}

    def _shape(self, batch_size: int) -> tuple[int, int]:
        name = "samples_per_group" if self.num_groups is None else "num_groups"
        given = getattr(self, name)
        other, rest = divmod(batch_size, given)
        if rest:
            raise ValueError(f"batch_size={batch_size} is not divisible by {name}={given}")
        return (other, given) if self.num_groups is None else (given, other)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with (storage := self._meet(storage)).mutex:
            self._require_rows(storage)
            count, size = self._shape(batch_size)
            index, rng = self._groups, self.random_stream.numpy_generator()
            if not self.cache_groups:
                index.reread()
            index.catch_up()
            known = len(index.values)
            places = self._filled(rng.choice(known, min(known, count), replace=False), count, rng)
            groups = [index.members[index.values[place]] for place in places.tolist()]
            chosen = [
                self._filled(slots[self._within(len(slots), size, scores, rng)], size, rng)
                for slots, scores in zip(groups, self._scores(storage, groups), strict=True)
            ]
        slots = torch.from_numpy(np.concatenate(chosen)).to(storage.grid.device)
        return storage.grid.index_of(slots), {}

    def _scores(self, storage: Storage, groups: list[np.ndarray]) -> list[Any]:
        """Return for each group what the strategy ranks its rows by."""
        if self.strategy == "random":
            return [None] * len(groups)
        slots, key = np.concatenate(groups), as_path(self.reward_key)
        if self.strategy == "recency":
            scores = storage.journal.stamps[slots]
        else:
            rewards = row_values(storage, key, slots)
            try:
                scores = np.array([np.mean(r) if type(r) is tuple else r + 0.0 for r in rewards])
                if np.abs(scores).max() >= WIDE:
                    scores = np.array(list(map(_exact_mean, rewards)), object)
            except TypeError:
                raise TypeError(
                    f"the {self.strategy!r} strategy needs numbers, none NaN, under {show_key(key)}"
                ) from None
        return np.split(scores, np.cumsum([len(group) for group in groups[:-1]], dtype=np.int64))

    def _within(self, rows: int, size: int, scores: Any, rng: np.random.Generator) -> np.ndarray:
        """Return the positions of up to `size` distinct rows of a group."""
        size = min(rows, size)
        if scores is None:
            return rng.choice(rows, size, replace=False)
        ascending: np.ndarray = scores.argsort(kind="stable")
        if self.strategy == "recency":
            return ascending[-size:]
        if self.strategy == "reward":
            return ascending[::-1][:size]
        low = _lowest_of_widest(scores[ascending], size)
        return np.concatenate([ascending[:low], ascending[rows - size + low :]])

    def _filled(self, distinct: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        if len(distinct) == count:
            return distinct
        if not self._warned:
            self._warned = True
            warnings.warn(
                "There are too few groups, or too few rows in one, so the batch is completed "
                "with replacement.",
                stacklevel=2,
            )
        return np.concatenate([distinct, rng.choice(distinct, count - len(distinct))])

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_groups={self.num_groups}, "
            f"samples_per_group={self.samples_per_group}, group_key={self.group_key!r}, "
            f"strategy={self.strategy!r})"
        )


def _exact_mean(reward: Any) -> Any:
    values = np.array(reward, object).ravel().tolist()
    whole = all(type(value) is int for value in values)
    return Fraction(sum(values), len(values)) if whole else float(np.mean(values))


def _lowest_of_widest(ascending: np.ndarray, size: int) -> int:
    """The subset of most variance takes some lowest values and the rest from the top: how many?

    Of equal variances, the one with the fewest low values wins.
    """
    if ascending.dtype == object:
        ascending = (ascending - ascending[0]).astype(np.float64)
    centred = ascending - ascending.mean()
    powers = np.stack([centred, centred**2])
    swaps = powers[:, :size] - powers[:, len(centred) - size :]
    sums = powers[:, -size:].sum(1, keepdims=True) + np.pad(swaps.cumsum(1), ((0, 0), (1, 0)))
    variances = sums[1] / size - (sums[0] / size) ** 2
    return int(np.isclose(variances, variances.max(), rtol=1e-12, atol=1e-12).argmax())
