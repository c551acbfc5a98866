"""The sampler that fills a batch up to a number of elements, and not of rows."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal, SupportsInt

import numpy as np
import torch

from tensorreplay.arena import Part, RandomStream
from tensorreplay.checks import positive_int
from tensorreplay.indexes.consumption import ConsumptionIndex
from tensorreplay.indexes.drawable import Drawable
from tensorreplay.samplers.base import DrawTraits, Info, Mass, Sampler, traits_of
from tensorreplay.samplers.prompt_groups import PromptGroupSampler
from tensorreplay.samplers.retiring import VersionedSampler
from tensorreplay.samplers.softmax import SoftmaxSampler
from tensorreplay.samplers.uniform import RandomSampler
from tensorreplay.schema import NestedKey, as_path, show_key
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import WEIGHT

_FIRST_DRAW, _LARGEST_DRAW = 64, 1024
_OF_INNER = {
    *("alpha", "beta", "eps", "reduction", "priorities", "temperature"),
    *("consumer_version", "increment_consumer_version", "max_staleness"),
}


class TokenBudgetSampler(Sampler):
    """Takes the rows that `sampler` draws, in its order, for as long as they fit a budget.

    The row that does not fit begins the next batch, so long rows come as often as `sampler` draws
    them. `sample` needs no batch size; with one, it gives at most that many rows.

    Args:
        budget: The most elements in a batch. No batch has more rows than this either.
        keys: The ragged key to count, or a list of those whose lengths add up.
        sampler: Uniform by default. It may go by priorities, scores, epochs or arrival, use rows
            up, or draw groups of `samples_per_group`, which then stay whole.
        padded: Counts each key as its longest row times the rows, as `padded` lays it out.
        oversize: For a row or group that alone is over the budget, "error" refuses to sample
            until it is removed, and "alone" serves it as a batch of its own.

    >>> sampler = TokenBudgetSampler(6, "ids", SamplerWithoutReplacement(shuffle=False))
    >>> storage = LazyTensorStorage(8, ragged={"ids": 99})
    >>> rb = TensorDictReplayBuffer(storage=storage, sampler=sampler)
    >>> _ = [rb.add(TensorDict(ids=torch.arange(length))) for length in (2, 3, 4, 1, 5)]
    >>> [batch["index"].tolist() for batch in rb]
    [[0, 1], [2, 3], [4]]
    """

    _caches = ("_count", "_slots", "_generations", "_weights")
    _keeps = True

    def __init__(
        self,
        budget: SupportsInt,
        keys: NestedKey,
        sampler: Sampler | None = None,
        *,
        padded: bool = False,
        oversize: Literal["error", "alone"] = "error",
    ) -> None:
        if oversize not in ("error", "alone"):
            raise ValueError(f"oversize must be 'error' or 'alone', got {oversize!r}")
        self.budget, self.padded, self.oversize = positive_int("budget", budget), padded, oversize
        self.paths = [as_path(key) for key in (keys if isinstance(keys, list) else [keys])]
        if not self.paths:
            raise ValueError("keys must name at least one ragged key")
        self.sampler = RandomSampler() if sampler is None else sampler
        if not isinstance(self.sampler, Sampler):
            raise TypeError(f"sampler must be a tensorreplay Sampler, got {sampler!r}")
        self.random_stream = self.sampler.random_stream
        self.priority_index = self.sampler.priority_index
        self._unit = getattr(sampler, "samples_per_group", None) or 1
        self._bind()

    def _bind(self) -> None:
        """The rows that are drawn and have not been served wait in these arrays."""
        arena, room = self._arena, max(self._unit, _LARGEST_DRAW)
        self._count = arena.counters("count", 1)
        self._slots = np.asarray(arena.counters("slots", room))
        self._generations = np.asarray(arena.counters("generations", room))
        self._weights = np.asarray(arena.counters("weights", room, torch.float64))

    def around(self, sampler: Sampler) -> TokenBudgetSampler:
        """Return one with these settings that takes the rows of `sampler`."""
        if sampler is self.sampler:
            return self
        options = {"padded": self.padded, "oversize": self.oversize}
        return type(self)(self.budget, self.paths, sampler, **options)  # type: ignore[arg-type]

    @property
    def consumption_index(self) -> ConsumptionIndex | None:  # type: ignore[override]
        return self.sampler.consumption_index

    def _parts(self) -> dict[str, Part]:
        return {"inner": self.sampler}

    def _after_load(self, exact: bool) -> None:
        if not exact:
            self._count[0] = 0

    def _check_loaded(self) -> None:
        count = self._count[0]
        whole = 0 <= count <= len(self._slots) and not count % self._unit
        if not whole or (self._slots[:count] < 0).any():
            raise ValueError("the rows that wait for a batch are not rows")

    if TYPE_CHECKING:  # The inner sampler's members, where it has them.
        alpha: float
        beta: float
        eps: float
        reduction: str
        priorities: torch.Tensor
        temperature: float
        consumer_version: int
        max_staleness: int

        def increment_consumer_version(self) -> None: ...
    else:

        def __getattr__(self, name):
            if name not in _OF_INNER:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self.sampler, name)

        def __setattr__(self, name, value):
            """Let a scheduler reach the inner sampler's settings."""
            object.__setattr__(self.sampler if name in _OF_INNER else self, name, value)

    @property
    def draw_traits(self) -> DrawTraits:
        inner = self.sampler.draw_traits
        return DrawTraits(
            trusted=True,
            exact_info=True,
            flat_info=not inner.keys,
            keys=inner.keys,
            epochs=inner.epochs,
            runs_dry=inner.runs_dry,
            generations=inner.generations,
            unit=self._unit,
            most_rows=self.budget,
        )

    def use_storage(self, storage: Storage) -> None:
        if reason := _misfit(self.sampler):
            name = type(self.sampler).__name__
            raise ValueError(f"a token budget cannot go with this {name}, as {reason}")
        for path in (path for path in self.paths if path not in storage.ragged):
            raise ValueError(
                f"a token budget counts ragged keys, and {show_key(path)} is not one. Declare it "
                "with ragged= on the storage."
            )
        self.sampler.subset_index = self.subset_index
        self.sampler.use_storage(storage)
        if self._source not in (None, storage):
            self._count[0] = 0
        self._source = storage

    def for_evaluation(self, stream: RandomStream) -> Sampler:
        """It keeps no row for a later batch."""
        twin = super().for_evaluation(stream)
        inner = self.sampler.for_evaluation(stream)
        vars(twin).update(sampler=inner, _count=np.zeros(1, np.int64).data, _keeps=False)
        return twin

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        inner, unit = self.sampler, self._unit
        most = max(unit, min(batch_size, self.budget) // unit * unit)
        if batch_size < unit:
            raise ValueError(f"batch_size={batch_size} has no room for a group of {unit}")
        with (storage := self._meet(storage)).mutex:
            traits, (slots, weights) = inner.draw_traits, self._waiting(storage)
            key = WEIGHT if self.priority_index else next(iter(traits.keys), None)
            costs = self._costs(storage, slots)
            while not len(slots) or (len(slots) < most and costs[-1] <= self.budget):
                if len(slots) and (inner.ran_out or not inner.can_sample(storage, unit)):
                    break
                index, info = inner.sample(storage, self._next_draw(costs, most))
                drawn = storage.grid.slots_of(index).numpy(force=True)
                own = info[key].numpy(force=True) if key else np.ones(len(drawn))
                slots, weights = np.concatenate([slots, drawn]), np.concatenate([weights, own])
                costs = self._costs(storage, slots)
            count = min(most, int(costs.searchsorted(self.budget, "right")) // unit * unit)
            count = count or unit * (self.oversize == "alone")
            # Independent draws after the first that did not fit have decided nothing.
            end = len(slots) if traits.epochs or traits.runs_dry else count + unit
            self._keep(storage, slots[count:end], weights[count:end])
        if not count:
            raise ValueError(
                f"the row{'s' * (unit > 1)} at {slots[:unit].tolist()} alone would take "
                f"{costs[unit - 1]} of a budget of {self.budget}. Raise it, remove such rows, or "
                "pass oversize='alone'."
            )
        on_device = functools.partial(torch.as_tensor, device=storage.grid.device)
        dtype = getattr(inner, "dtype", torch.float32)
        info = {key: on_device(weights[:count], dtype=dtype)} if key else {}
        return storage.grid.index_of(on_device(slots[:count])), info

    def _costs(self, storage: Storage, slots: np.ndarray) -> np.ndarray:
        """Return what a batch costs that ends at each of these rows."""
        if not len(slots):
            return slots
        lengths = np.stack([storage.read_lengths(path, slots) for path in self.paths])
        if self.padded:
            return np.maximum.accumulate(lengths, 1).sum(0) * np.arange(1, len(slots) + 1)
        return lengths.sum(0).cumsum()

    def _next_draw(self, costs: np.ndarray, most: int) -> int:
        """Return about as many rows as will still fit. Groups come one by one."""
        if isinstance(self.sampler, PromptGroupSampler):
            return self._unit
        if not len(costs):
            return min(most, _FIRST_DRAW)
        expected = len(costs) * self.budget // max(1, int(costs[-1]))
        return min(most - len(costs), expected - len(costs) + 8, _LARGEST_DRAW)

    def _waiting(self, storage: Storage) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that were kept, less the groups of any that are overwritten or barred."""
        count = self._count[0]
        slots, weights = self._slots[:count].copy(), self._weights[:count].copy()
        if not count:
            return slots, weights
        kept = slots < len(storage)
        kept[kept] = _generations(storage, slots[kept]) == self._generations[:count][kept]
        if (drawable := self.drawable(storage)) is not None:
            kept[kept] = drawable.flags[slots[kept]]
        kept = kept.reshape(-1, self._unit).all(1).repeat(self._unit)
        return slots[kept], weights[kept]

    def _keep(self, storage: Storage, slots: np.ndarray, weights: np.ndarray) -> None:
        if not self._keeps:
            return
        if self.sampler.draw_traits.runs_dry:  # A waiting row would count as used up.
            self.sampler.undo_draws(slots)
            return
        count = len(slots)
        self._slots[:count], self._weights[:count] = slots, weights
        self._generations[:count], self._count[0] = _generations(storage, slots), count

    def drawable(self, storage: Storage) -> Drawable | None:
        return self.sampler.drawable(storage)

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        with (storage := self._meet(storage)).mutex:
            waiting = len(self._waiting(storage)[0])
            return bool(waiting) or self.sampler.can_sample(storage, self._unit)

    def live_length(self, storage: Storage) -> int:
        return self.sampler.live_length(storage)

    def priority_mass(self, storage: Storage, length: int | None = None) -> Mass | None:
        return self.sampler.priority_mass(storage, length)

    def mark_update(self, index: int | torch.Tensor, *, storage: Storage | None = None) -> None:
        self.sampler.mark_update(index, storage=storage)

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> Any:
        return self.sampler.update_priority(index, priority, storage=storage)

    @property
    def default_priority(self) -> float:
        return self.sampler.default_priority

    @property
    def ran_out(self) -> bool:
        with self._locked():
            storage = self._source
            return self.sampler.ran_out and not (storage and len(self._waiting(storage)[0]))

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self.sampler.ran_out = value  # type: ignore[misc]

    def _empty(self) -> None:
        self._count[0] = 0
        self.sampler._empty()

    def __repr__(self) -> str:
        keys = ", ".join(map(show_key, self.paths))
        return f"{type(self).__name__}({self.budget}, {keys}, {self.sampler!r})"


def _generations(storage: Storage, slots: np.ndarray) -> np.ndarray:
    return storage.journal.generations(torch.from_numpy(slots.copy())).numpy()


def _misfit(sampler: Sampler) -> str | None:
    """Say why a sampler's draws cannot be cut to a budget, or return None."""
    traits, retires = traits_of(sampler), sampler.consumption_index is not None
    if isinstance(sampler, PromptGroupSampler):
        if sampler.samples_per_group is None:
            return "the budget decides num_groups: give it samples_per_group"
        if retires and not sampler.whole_groups:
            return "it retires rows: give it whole_groups=True"
    if isinstance(sampler, VersionedSampler):
        if traits.keys and not retires:
            return "a row could go stale while it waits for the next batch: retire rows too"
    elif getattr(sampler, "drop_last", False):
        return "drop_last needs batches of one size"
    elif traits.keys or traits.slices or traits.most_rows:
        return "its batches cannot be cut short"
    elif not (traits.independent or traits.epochs or traits.runs_dry):
        return None if type(sampler) is SoftmaxSampler else "its batches cannot be cut short"
    return None if traits.trusted else "it has a sample method of its own"
