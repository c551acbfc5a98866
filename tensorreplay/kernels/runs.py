"""Copy runs of unlike length out of a ring of elements, with plain torch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from tensorreplay.arena.dtypes import selected
from tensorreplay.schema.transfers import send

Gather = Callable[[torch.Tensor, np.ndarray], torch.Tensor]


def gather(values: torch.Tensor, spans: np.ndarray) -> torch.Tensor:
    """Return runs of contiguous `values`, end to end. `spans` has their starts and lengths.

    A start is taken modulo the length of `values`, and a run may wrap around.
    """
    starts, lengths = spans.T
    places = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    places += np.arange(len(places))
    places %= max(1, len(values))
    return selected(values, send(places, values.device))
