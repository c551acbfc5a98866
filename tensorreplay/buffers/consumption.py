"""Wire a `ConsumingSampler` to the writer that refills the slots it frees."""

from __future__ import annotations

from typing import Any

from tensorreplay.buffers.wiring import as_ours
from tensorreplay.checks import positive_int
from tensorreplay.samplers import RandomSampler, Sampler
from tensorreplay.samplers.consuming import ConsumingSampler
from tensorreplay.writers import RoundRobinWriter, Writer


def consuming_sampler(given: Any, limit: Any) -> ConsumingSampler:
    """Return the sampler that `consume_after_n_samples=limit` and `sampler=given` stand for."""
    limit = positive_int("consume_after_n_samples", limit)
    if not isinstance(given, Sampler) and callable(given):
        given = given()
    given = as_ours(given)
    if given is None or isinstance(given, RandomSampler):
        return ConsumingSampler(limit)
    if not isinstance(given, ConsumingSampler):
        raise ValueError(
            "consume_after_n_samples only supports the default RandomSampler or a "
            f"ConsumingSampler, got a {type(given).__name__}"
        )
    if given.max_sample_count != limit:
        raise ValueError(
            f"consume_after_n_samples={limit} conflicts with the sampler's "
            f"max_sample_count={given.max_sample_count}"
        )
    return given


def connect_consumption(sampler: Sampler, writer: Writer, prefetch: bool) -> None:
    """Tell the writer where the spent slots are listed, or that there are none."""
    if not isinstance(sampler, ConsumingSampler):
        vars(writer).pop("_vacancies", None)
    elif prefetch:
        raise ValueError("Prefetching is not supported with a ConsumingSampler")
    elif not isinstance(writer, RoundRobinWriter):
        raise TypeError(
            "a ConsumingSampler needs a round-robin writer, whose write_at refills used slots; "
            f"got a {type(writer).__name__}"
        )
    else:
        writer._vacancies = sampler._index
