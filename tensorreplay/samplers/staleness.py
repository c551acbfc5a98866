"""The sampler that prefers rows from recent policies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.indexes.groups import GroupIndex
from tensorreplay.kernels.scores import WIDE
from tensorreplay.samplers.base import DrawTraits, Info
from tensorreplay.samplers.retiring import VersionedSampler
from tensorreplay.schema import NestedKey, as_path
from tensorreplay.schema.transfers import send_all
from tensorreplay.storages import Storage

_ROUNDS = 4


class StalenessAwareSampler(VersionedSampler):
    """Weighs each row by its staleness: `consumer_version` less its value under `version_key`.

    The weight is 1 / (1 + staleness), or what `staleness_weight_fn` returns for a tensor of the
    distinct stalenesses. Rows past `max_staleness`, unless that is negative, are never drawn.
    A batch has distinct rows whenever there are enough, and carries their `staleness`.

    With `max_sample_count`, which a buffer's `consume_after_n_samples` sets, a row is retired
    after that many draws or once it is too stale, and a batch is cut short to the rows left.

    >>> sampler = StalenessAwareSampler(max_staleness=1)
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=sampler)
    >>> _ = rb.extend(TensorDict(policy_version=torch.tensor([0, 0, 4]), batch_size=[3]))
    >>> sampler.consumer_version = 5
    >>> rb.sample(2)["staleness"]
    tensor([1., 1.])
    """

    _renamed: ClassVar[dict[str, str]] = {"_groups": "_versions"}
    _versions: GroupIndex

    def __init__(
        self,
        max_staleness: int = -1,
        staleness_weight_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
        version_key: NestedKey = "policy_version",
        *,
        max_sample_count: int | None = None,
    ) -> None:
        if staleness_weight_fn is not None and not callable(staleness_weight_fn):
            raise TypeError(f"staleness_weight_fn must be callable, got {staleness_weight_fn!r}")
        self._weight_fn = staleness_weight_fn
        self._bound_staleness(GroupIndex(as_path(version_key)), max_staleness)
        if max_sample_count is not None:
            self.retire_after(max_sample_count)

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "groups": self._versions}

    @property
    def draw_traits(self) -> DrawTraits:
        dry = self.consumption_index is not None
        return DrawTraits(trusted=True, runs_dry=dry, keys=("staleness",))

    def _fresh(self, storage: Storage) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the versions that may be drawn: their places in the index, staleness and size."""
        self.live_length(self._meet(storage))
        versions, sizes = self._versions.numbers()
        now, limit = self.consumer_version, self.max_staleness
        if len(versions) and max(abs(now), -versions[0], versions[-1]) >= WIDE:
            versions = np.array(self._versions.values, object)
        staleness = now - versions
        places = np.arange(len(sizes)) if limit < 0 else np.flatnonzero(staleness <= limit)
        return places, staleness[places].astype(np.float64, copy=False), sizes[places]

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        with storage.mutex:
            return int(self._fresh(storage)[2].sum())

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        with (storage := self._meet(storage)).mutex:
            length = self._require_rows(storage)
            places, staleness, sizes = self._fresh(storage)
            if self.consumption_index is not None and not len(places):
                raise RuntimeError(
                    f"Cannot sample: each row is used up, or exceeds max_staleness="
                    f"{self.max_staleness} (consumer_version={self.consumer_version})"
                )
            if not len(places):
                raise RuntimeError(
                    f"All {length} entries in the buffer exceed max_staleness={self.max_staleness} "
                    f"(consumer_version={self.consumer_version})"
                )
            rng, weights = self.random_stream.numpy_generator(), self._weights(staleness)
            if self.consumption_index is not None:
                batch_size = min(batch_size, int(sizes[weights > 0].sum()))
            groups, offsets = _draw(rng, weights, sizes, batch_size)
            members, values = self._versions.members, self._versions.values
            pairs = zip(places[groups].tolist(), offsets.tolist(), strict=True)
            slots = np.array([members[values[place]][offset] for place, offset in pairs], np.int64)
            self._spend(storage, slots, batch_size)
        index, ages = send_all([slots, staleness[groups].astype(np.float32)], storage.grid.device)
        return storage.grid.index_of(index), {"staleness": ages}

    def _weights(self, staleness: np.ndarray) -> np.ndarray:
        if self._weight_fn is None:
            with np.errstate(divide="ignore"):
                weights = 1 / (1 + staleness)
        else:
            weights = self._weight_fn(torch.from_numpy(staleness).float())
            weights = torch.as_tensor(weights).cpu().double().numpy(force=True)
        usable = weights.shape == staleness.shape and (np.isfinite(weights) & (weights >= 0)).all()
        if not (usable and weights.any()):
            raise RuntimeError(
                "staleness weights must be finite, not negative and not all zero, but the "
                f"stalenesses {staleness} got {weights} (consumer_version={self.consumer_version})"
            )
        return weights

    def __repr__(self) -> str:
        settings = f"consumer_version={self.consumer_version}, max_staleness={self.max_staleness}"
        return f"{type(self).__name__}({settings})"


def _draw(
    rng: np.random.Generator, weights: np.ndarray, sizes: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw rows of groups whose rows weigh alike. Returns each one's group and place in it."""
    masses, starts = weights / weights.max() * sizes, sizes.cumsum() - sizes
    chances = masses / masses.sum()

    def independent(count: int) -> np.ndarray:
        groups = rng.choice(len(sizes), count, p=chances)
        return starts[groups] + rng.integers(sizes[groups])

    rows = independent(count)
    if count <= sizes[weights > 0].sum():
        # Dropping repeats from independent draws is the same as drawing without replacement.
        for _ in range(_ROUNDS):
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])][:count]
            if len(rows) == count:
                break
            rows = np.concatenate([rows, independent(count)])
        else:  # A few rows hold nearly all the weight. The rest race on exponential clocks.
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])][:count]
            with np.errstate(divide="ignore"):
                times = np.log(rng.exponential(size=sizes.sum())) - np.log(weights).repeat(sizes)
            times[rows] = np.inf
            rows = np.concatenate([rows, times.argsort()[: count - len(rows)]])
    groups = starts.searchsorted(rows, "right") - 1
    return groups, rows - starts[groups]
