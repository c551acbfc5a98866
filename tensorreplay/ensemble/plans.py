"""What a batch is to be made of."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.ensemble import splitting
from tensorreplay.ensemble.sources import Sources


class Plan(NamedTuple):
    """The parts of one batch: for each, its member's place and its number of rows."""

    places: list[int]
    counts: list[int]
    shares: np.ndarray | None = None
    """The fixed shares that the batch was split by."""
    scales: list[float] | None = None
    """What each part's importance weights are multiplied by."""
    picks: list[torch.Tensor] | None = None
    """Each part's slots, if its member's sampler is not to choose them."""
    said: list[dict[Any, Any]] | None = None
    """Metadata that comes with the `picks`."""
    owed: list[float] | None = None
    """The fractions of a row that each member is owed after this batch, if they change."""


def plan_rows(sizes: np.ndarray, rows: np.ndarray) -> Plan:
    """Plan to read `rows`, which count through all members' rows, one member after another."""
    ends = sizes.cumsum()
    groups = splitting.group_rows(ends.searchsorted(rows, side="right"))
    picks = [torch.from_numpy(rows[at] - (ends[place] - sizes[place])) for place, at in groups]
    return Plan([place for place, _ in groups], list(map(len, picks)), picks=picks)


def plan_drawn(sources: Sources, index: Any, info: Any) -> Plan:
    """Plan to read what a user's subclass of `SamplerEnsemble` drew."""
    places, rows = index["buffer_ids"].tolist(), index["index"]
    if rows.ndim == 1:
        raise NotImplementedError("an override of SamplerEnsemble.sample needs mix='parts'")
    picks = []
    for place, line in zip(places, rows, strict=True):
        if not 0 <= place < len(sources.storages):
            raise IndexError(f"the sampler drew member {place}, which the ensemble does not have")
        storage = sources.storages[place]
        slots = storage._slots_of(line).reshape(-1).clone()
        if not ((slots >= 0) & (slots < len(storage))).all():
            raise IndexError(f"the sampler drew rows that member {place} does not have")
        picks.append(slots)
    lines = info.unbind(0) if getattr(info, "ndim", 0) else ()
    said = [dict(line.items(True, True)) for line in lines]
    return Plan(places, list(map(len, picks)), picks=picks, said=said)
