"""The ground truth that a pool's slots start from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.errors import SchemaError
from tensorreplay.rollouts.ledger import CURSOR_KEYS, Cursors
from tensorreplay.rollouts.states import Leaves, States, finite_rows, leaves_of
from tensorreplay.schema import private_api

SeedFn = Callable[[int, torch.Generator], Any]
_SEED_KEYS = frozenset({"state", *CURSOR_KEYS})


class Seeds(NamedTuple):
    """Checked ground truth for some slots."""

    states: Leaves
    cursors: Cursors


def checked_seeds(given: Any, count: int, store: States, known: dict[str, np.ndarray]) -> Seeds:
    """Return what a `seed_fn` gave, held to the states and the cursors that are `known`."""
    if type(given) is TensorDict:
        entries = private_api.entries(given)
    elif isinstance(given, (Mapping, TensorDictBase)):
        entries = dict(given.items())
    elif isinstance(given, torch.Tensor):
        entries = {"state": given}
    else:
        raise TypeError(f"seed_fn must return a TensorDict, got {type(given).__name__}")
    if "state" not in entries or not _SEED_KEYS.issuperset(entries):
        raise SchemaError(
            f"seed_fn must return 'state' and any of {list(CURSOR_KEYS)}, got {list(entries)}"
        )
    states = store.checked(entries["state"], count, "seed_fn's state")
    if finite_rows(states) is not None:
        raise ValueError("seed_fn returned a state that is not finite in the stored dtype")
    cursors = {key: _cursor(key, entries.get(key), count, known.get(key)) for key in CURSOR_KEYS}
    if not len(store.storage):
        store.adopt_form(leaves_of(entries["state"]))
    return Seeds(states, cursors)


def _cursor(key: str, given: Any, count: int, known: np.ndarray | None) -> np.ndarray | int:
    if given is None:
        return int(key == "stride")
    values = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    inner = known.shape[1:] if known is not None else values.shape[1:] * (key == "stride")
    if values.dtype.kind not in "iu" or values.shape not in ((count, *inner), ()):
        raise SchemaError(
            f"seed_fn's {key!r}: expected integers of shape {[count, *inner]}, "
            f"got {values.dtype} of {list(values.shape)}"
        )
    if key == "lead" and values.min() < 0:
        raise ValueError("seed_fn returned a negative lead")
    return values
