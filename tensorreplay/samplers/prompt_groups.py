"""The sampler for group-relative training of language models."""

from __future__ import annotations

from fractions import Fraction
from typing import Any, SupportsInt

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.checks import positive_int
from tensorreplay.errors import warn
from tensorreplay.indexes.groups import GroupIndex, row_values
from tensorreplay.kernels.scores import WIDE
from tensorreplay.samplers.base import DrawTraits, Info
from tensorreplay.samplers.retiring import VersionedSampler
from tensorreplay.schema import NestedKey, as_key, as_path, show_key
from tensorreplay.storages import Storage

_STRATEGIES = ("random", "recency", "reward", "variance")


class PromptGroupSampler(VersionedSampler):
    """Draws groups of rows that share their `group_key`, and lays them out group by group.

    Give `num_groups` or `samples_per_group`; the batch size decides the other. Groups are drawn
    uniformly. Within one, `strategy` takes rows at random, the newest, those of the highest mean
    reward, or those whose rewards vary most. Too few groups or rows are filled up with repeats,
    with one warning. `cache_groups=False` rereads every key for each batch.

    With `whole_groups` nothing is repeated: there is no batch until enough groups have all their
    `samples_per_group` rows. A key with more rows has several groups, in the order of writing.
    With `max_staleness`, rows count only while `consumer_version` is at most that far above their
    `version_key`, and carry their `staleness`. With `max_sample_count`, which a buffer's
    `consume_after_n_samples` sets, a row is retired after that many draws or once it is too stale.

    >>> sampler = PromptGroupSampler(num_groups=1, group_key="prompt", strategy="recency")
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=sampler)
    >>> _ = rb.extend(TensorDict(prompt=torch.tensor([7, 7, 7]), batch_size=[3]))
    >>> rb.sample(2)["index"]
    tensor([1, 2])
    """

    _warned = False
    whole_groups = False

    def __init__(
        self,
        *,
        num_groups: SupportsInt | None = None,
        samples_per_group: SupportsInt | None = None,
        group_key: NestedKey = "query",
        strategy: str = "random",
        reward_key: NestedKey = ("next", "reward"),
        cache_groups: bool = True,
        whole_groups: bool = False,
        max_staleness: int | None = None,
        version_key: NestedKey = "policy_version",
        max_sample_count: int | None = None,
    ) -> None:
        if (num_groups is None) == (samples_per_group is None):
            raise TypeError("Exactly one of num_groups or samples_per_group must be given")
        if whole_groups and samples_per_group is None:
            raise TypeError("whole_groups needs samples_per_group, to tell when a group is whole")
        if strategy not in _STRATEGIES:
            raise ValueError(f"Unknown strategy={strategy!r}: expected one of {_STRATEGIES}")
        self.num_groups = self.samples_per_group = None
        if num_groups is not None:
            self.num_groups = positive_int("num_groups", num_groups)
        else:
            self.samples_per_group = positive_int("samples_per_group", samples_per_group)
        self.group_key, self.reward_key = as_key(group_key), as_key(reward_key)
        self.strategy, self.cache_groups = strategy, cache_groups
        self.whole_groups = bool(whole_groups)
        self._bind()
        if max_staleness is not None:
            self._bound_staleness(GroupIndex(as_path(version_key)), max_staleness)
        size = (self.samples_per_group or 0) if whole_groups else 0
        self._groups = GroupIndex(as_path(group_key), size, self._versions)
        if max_sample_count is not None:
            self.retire_after(max_sample_count)

    def _parts(self) -> dict[str, Part]:
        versions = {} if self._versions is None else {"versions": self._versions}
        return {**super()._parts(), "groups": self._groups, **versions}

    @property
    def draw_traits(self) -> DrawTraits:
        return DrawTraits(
            trusted=True,
            runs_dry=self.consumption_index is not None,
            unit=(self.samples_per_group or 1) if self.whole_groups else 1,
            keys=() if self._versions is None else ("staleness",),
        )

    def _shape(self, batch_size: int) -> tuple[int, int]:
        name = "samples_per_group" if self.num_groups is None else "num_groups"
        given = getattr(self, name)
        other, rest = divmod(batch_size, given)
        if rest:
            raise ValueError(f"batch_size={batch_size} is not divisible by {name}={given}")
        return (other, given) if self.num_groups is None else (given, other)

    def _current(self, storage: Storage) -> GroupIndex:
        """Return the groups of the rows that may be drawn now. The caller holds the lock."""
        if not self.cache_groups:
            for index in filter(None, (self._versions, self._groups)):
                index.reread()
        self.live_length(storage)
        self._groups.keep_from(self._oldest_version)
        return self._groups

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        if not self.whole_groups and self._versions is None:
            return self.live_length(storage)
        with self._meet(storage).mutex:
            index = self._current(storage)
            if self.whole_groups:
                return len(index.whole) // self._shape(batch_size)[0]
            return len(index.values)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        device, info = (storage := self._meet(storage)).grid.device, {}
        with storage.mutex:
            self._require_rows(storage)
            (count, size), index = self._shape(batch_size), self._current(storage)
            if len(index.whole) < count if self.whole_groups else not index.values:
                raise RuntimeError(self._shortage(count))
            draw = self._whole if self.whole_groups else self._repeating
            slots = np.concatenate(draw(storage, count, size, self.random_stream.numpy_generator()))
            if self._versions is not None:
                now = self.consumer_version
                ages = [float(now - version) for version in self._versions.values_at(slots)]
                info["staleness"] = torch.tensor(ages, dtype=torch.float32, device=device)
            self._spend(storage, slots, batch_size)
        return storage.grid.index_of(torch.from_numpy(slots).to(device)), info

    def _shortage(self, count: int) -> str:
        found = "no group has a row left"
        if self.whole_groups:
            found = f"the batch needs {count} whole groups, and there are {len(self._groups.whole)}"
        if self.max_staleness >= 0:
            found += f" of version {self._oldest_version} or later"
        return f"Cannot sample: {found}. Pass wait=True to wait for more."

    def _repeating(
        self, storage: Storage, count: int, size: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return the slots of `count` groups, with repeats where groups or rows are lacking."""
        index, known = self._groups, len(self._groups.values)
        places = self._filled(rng.choice(known, min(known, count), replace=False), count, rng)
        groups = [index.members[index.values[place]] for place in places.tolist()]
        return [
            self._filled(slots[self._within(len(slots), size, scores, rng)], size, rng)
            for slots, scores in zip(groups, self._scores(storage, groups), strict=True)
        ]

    def _whole(
        self, storage: Storage, count: int, size: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return the slots of `count` whole groups, which have no row in common."""
        index, stamps, chosen = self._groups, storage.journal.stamps, []
        left: dict[Any, np.ndarray] = {}
        for place in rng.choice(len(index.whole), count, replace=False).tolist():
            value, number = index.whole[place]
            slots = left.get(value, index.members[value])
            slots = slots[stamps[slots].argsort(kind="stable")]
            if self.strategy == "random":
                chosen.append(slots[number * size : (number + 1) * size])
            else:
                taken = self._within(len(slots), size, self._scores(storage, [slots])[0], rng)
                chosen.append(slots[taken])
                left[value] = np.delete(slots, taken)
        return chosen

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
                    f"the {self.strategy!r} strategy requires reward_key, {show_key(key)}, to hold "
                    "numbers, none NaN"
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
            warn(
                "There are too few groups, or too few rows in one, so the batch is completed "
                "with replacement."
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
