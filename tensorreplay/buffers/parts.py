"""A buffer's parts: how they are made from its arguments, and the record that plans go by."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from tensorreplay import registry
from tensorreplay.arena import Part, RandomStream
from tensorreplay.buffers.transforms import Transforms
from tensorreplay.buffers.watching import Figures, Watch
from tensorreplay.checks import positive_int
from tensorreplay.rate_limiter import RateLimiter
from tensorreplay.samplers import RandomSampler, Sampler
from tensorreplay.samplers.budget import TokenBudgetSampler
from tensorreplay.samplers.retiring import RetiringSampler
from tensorreplay.samplers.unseen import ConsumingSampler
from tensorreplay.schema import Leaf, Path
from tensorreplay.storages import Storage
from tensorreplay.storages.picking import Keys, Picker
from tensorreplay.views import View
from tensorreplay.writers import Writer

T = TypeVar("T")
Collate = Callable[[Any], Any]
SAMPLE_CALLS, SAMPLED_ROWS = range(2)


class Rules:
    """What one kind of buffer adds to its reads, writes and priorities, under the lock."""

    def refusal(self) -> str | None:
        """Say why there can be no sample yet, or return None."""
        return None

    def tally(self, rows: Any, batched: bool) -> Callable[[Any], Any]:
        """Check rows that are about to be written, and return what passes their index on."""
        return lambda index: index

    def priorities_of(self, rows: Any, given: Any) -> Any:
        """Return the priorities of a sample or of new rows, from `given` values or their own."""
        return given

    def kept_with(self, keys: Keys) -> Keys:
        """Return the stored keys without which a sample of `keys` could not be used."""
        return frozenset()

    def real_parts(self, storage: Storage, path: Path, slots: torch.Tensor) -> list[torch.Tensor]:
        """Return masks over the first dimensions of a key in some rows, False on stored padding."""
        return []


class BufferParts(NamedTuple):
    """A buffer as it is now. Any change to it makes a new record, and new plans."""

    storage: Storage
    sampler: Sampler
    writer: Writer
    views: tuple[View, ...]
    transforms: Transforms
    limiter: RateLimiter | None
    collate_fn: Collate | None
    pin_memory: bool
    labelled: bool
    """Whether samples carry their metadata, as those of TensorDict buffers do."""
    priority_key: Any
    dim_extend: int
    counts: memoryview
    """At `SAMPLE_CALLS` and `SAMPLED_ROWS`."""
    closed: memoryview
    """One flag, which `shutdown` sets."""
    rules: Rules | None
    watch: Watch | None
    """None for draws that are not to be noted."""
    picker: Picker | None = None
    """Set in the plan of `sample(keys=...)`."""
    on_lanes: bool = False
    """Set by `plan_read` for views that may find episodes on the rows' device."""

    @property
    def source(self) -> Storage | Picker:
        """What the rows of a batch are copied from."""
        return self.picker or self.storage

    @property
    def added_keys(self) -> list[Any]:
        """The keys that the sampler and the views put in a sample."""
        return [*self.sampler.draw_traits.keys, *(k for v in self.views for k in v.added_keys)]

    @property
    def in_ring(self) -> bool:
        """Whether the rows' order in time is that of the ring."""
        return self.writer.follows_ring and self.sampler.consumption_index is None

    def figures(self) -> Figures:
        """Return what `diagnostics` shows. The caller holds the lock."""
        assert self.watch is not None
        written = self.writer._write_count * self.storage.grid.width
        return Figures.of(
            self.watch, self.sampler, self.in_ring, written, self.counts[SAMPLED_ROWS]
        )

    def for_evaluation(self, stream: RandomStream) -> BufferParts:
        """Return the parts of a buffer on the same rows, whose draws change nothing here."""
        sampler, counts = self.sampler.for_evaluation(stream), np.zeros(2, np.int64).data
        return self._replace(sampler=sampler, counts=counts, watch=None)

    def collate(self, rows: Any) -> Any:
        """Turn what the storage returned into a batch."""
        collate = self.collate_fn or self.storage.default_collate
        return rows if collate is None else collate(rows)


def known_to_any(storages: Iterable[Storage]) -> dict[Path, Leaf]:
    """Return leaves by which a dict can be read for any of these storages, with no value lost.

    Python's floats stay float64 for a known leaf, which a storage that lacks it would then store.
    """
    each = []
    for storage in storages:
        with storage.mutex:
            each.append(storage.known_leaves())
    known: dict[Path, Leaf] = {}
    for path, leaf in (pair for leaves in each for pair in leaves.items()):
        if leaf.dtype is not torch.get_default_dtype() or all(path in other for other in each):
            other = known.get(path, leaf)
            known[path] = Leaf(leaf.dtype or other.dtype, min(leaf.shape, other.shape))
    return known


def as_ours(part: Any) -> Any:
    """Return `part`, or our equal of it if it is another library's."""
    return part if isinstance(part, Part) else registry.convert_part(part)


def made(part: Any, kind: Callable[..., T], default: Callable[[], Any] = lambda: None) -> T:
    """Return the part, calling it if it is a factory."""
    assert isinstance(kind, type)
    if part is None:
        part = default()
    elif not isinstance(part, kind) and callable(part):
        part = part()
    part = as_ours(part)
    if not isinstance(part, kind):
        name = kind.__name__
        raise TypeError(
            f"{name.lower()} must be a tensorreplay {name}, or a callable that returns one; "
            f"got {type(part).__module__}.{type(part).__name__}"
        )
    return cast(T, part)


def consuming_sampler(given: Sampler, limit: Any) -> Sampler:
    """Return the sampler that `consume_after_n_samples=limit` and `sampler=given` stand for."""
    limit = positive_int("consume_after_n_samples", limit)
    if isinstance(given, TokenBudgetSampler):
        return given.around(consuming_sampler(given.sampler, limit))
    if isinstance(given, RandomSampler):
        return ConsumingSampler(limit)
    if not isinstance(given, RetiringSampler):
        raise ValueError(
            "consume_after_n_samples only supports the default RandomSampler, a ConsumingSampler, "
            f"a PromptGroupSampler or a StalenessAwareSampler, got a {type(given).__name__}"
        )
    given.retire_after(limit)
    return given
