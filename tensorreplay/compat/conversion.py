"""Turn one of TorchRL's storages, samplers, writers or sample units into ours.

A program may get a part from an import that it did not change, or from TorchRL itself, as
`CatFrames.make_rb_transform_and_sampler` returns a sampler.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from tensorreplay.compat.registration import THEIRS, twin_of
from tensorreplay.errors import warn
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.slices import SliceSampler
from tensorreplay.storages import ListStorage, Storage, TensorStorage
from tensorreplay.storages.foreign import take_cursor
from tensorreplay.views import View
from tensorreplay.writers import Writer

_RENAMED = {"staleness_weight_fn": "_weight_fn"}
_PROGRESS = ("_batch_size_multiplier", "consumer_version")
"""Settings that a sampler gets after it is made."""
_STORAGES: weakref.WeakKeyDictionary[Any, tuple[int, Storage]] = weakref.WeakKeyDictionary()
"""What each storage became, and its length then, so that buffers go on sharing it."""


def convert(part: Any) -> Any:
    """Return our equal of one of TorchRL's parts, and anything else as it is."""
    kind = type(part)
    if not any(base.__module__.startswith(THEIRS) for base in kind.__mro__):
        return part
    ours = twin_of(kind)
    convertible = ours is not None and issubclass(ours, (Storage, Sampler, Writer, View))
    if ours is None or not convertible or kind.__name__.endswith("Ensemble"):
        raise TypeError(
            f"{kind.__name__} is built on TorchRL's classes, and only its own plain storages, "
            "samplers, writers and sample units can be converted: derive it from tensorreplay's"
        )
    converted: Any
    if issubclass(ours, Storage):
        converted = _storage(part, ours)
    else:
        converted = ours(**_settings(part, ours))
        for name in _PROGRESS:
            if hasattr(part, name):
                setattr(converted, name, getattr(part, name))
    warn(
        f"TorchRL's {kind.__name__} was replaced by tensorreplay's, with the same settings. The "
        "object that you passed is not kept up to date: reach the new one through the buffer."
    )
    return converted


def _settings(part: Any, ours: type) -> dict[str, Any]:
    """Return the constructor's arguments, as far as the part has kept them."""
    kept, found = vars(part), {}
    for name, parameter in inspect.signature(type(part).__init__).parameters.items():
        places = [place for place in (name, f"_{name}", _RENAMED.get(name)) if place in kept]
        if places and parameter.kind is not parameter.VAR_KEYWORD:
            found[name] = kept[places[0]]
    if issubclass(ours, SliceSampler):
        if "static-stop-and-length" in part._cache:
            raise TypeError("with ends or trajectories, import the sampler from tensorreplay")
        if part._traj_key_auto:
            found["traj_key"] = None
        if part._traj_key_auto or found["traj_key"] is not None:
            found["end_key"] = None
    if kept.get("_scratch_dir_is_temp"):
        found.pop("scratch_dir")
    for name, value in found.items():
        if callable(value) and getattr(value, "__module__", "").startswith(THEIRS):
            found[name] = None  # TorchRL's default function.
    return found


def _storage(original: Any, ours: type[Storage]) -> Storage:
    length, converted = _STORAGES.get(original, (None, None))
    if converted is not None and length == len(original):
        return converted
    if issubclass(ours, TensorStorage) and original.initialized:
        converted = TensorStorage(original._storage, device="auto", ndim=original.ndim)
        converted.set_length(len(original))
    else:
        converted = ours(**_settings(original, ours))
        if isinstance(converted, ListStorage) and len(original):
            converted.set(range(len(original)), [original[i] for i in range(len(original))])
    if len(converted) == converted.max_size:
        take_cursor(converted, original)
    _STORAGES[original] = len(original), converted
    return converted
