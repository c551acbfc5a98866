"""Put a batch into the tensors of an earlier one, where that is safe."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

from tensorreplay.arena.dtypes import overlap, require_memory
from tensorreplay.errors import SchemaError
from tensorreplay.interrupts import atomic
from tensorreplay.schema import Path, show_key
from tensorreplay.schema.batches import walk_leaves
from tensorreplay.schema.jagged import is_jagged
from tensorreplay.schema.private_api import is_tensordict, one_level
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import GENERATION

_address = torch.Tensor.data_ptr


class Reuse:
    """Checks the tensors of an `out`, unless they are the ones that it passed last."""

    def __init__(self) -> None:
        self._passed: list[int] = []
        self._apart = True

    def allows(self, leaves: Sequence[torch.Tensor], storage: Storage) -> bool:
        """Refuse tensors that are freed or lie in the stored rows. Tell whether all lie apart."""
        addresses = list(map(_address, leaves))
        if addresses != self._passed:
            require_memory(leaves, "a tensor of out")
            if storage.overlaps_rows(leaves):
                raise SchemaError(
                    "out overlaps the stored rows, as a live view such as rb[:n] does"
                )
            self._apart = not any(itertools.starmap(overlap, itertools.combinations(leaves, 2)))
            self._passed = addresses
        return self._apart


def tensors_of(out: Any) -> list[torch.Tensor]:
    """Return the tensors of an `out`, or refuse one that cannot be an earlier sample."""
    if not (isinstance(out, torch.Tensor) or is_tensor_collection(out) or one_level(out)[0]):
        raise TypeError(f"out must be an earlier sample, got {type(out).__name__}")
    leaves = (leaf for _, leaf in walk_leaves(out) if isinstance(leaf, torch.Tensor))
    return [leaf for leaf in leaves if leaf.layout is torch.strided and not leaf.is_nested]


def copy_into(out: Any, batch: Any, apart: bool) -> Any:
    """Overwrite the tensors of `out` with those of `batch`, all or none, and return it.

    A jagged leaf is replaced instead, as its size is never the same.
    """
    targets, sources = dict(walk_leaves(out)), dict(walk_leaves(batch))
    late = (GENERATION,) not in targets and is_tensordict(out) and not out.is_locked
    generations = sources.pop((GENERATION,), None) if late else None  # `update` turns them on.
    ragged = {path: sources.pop(path) for path in list(sources) if is_jagged(sources[path])}
    holders = [_holder(out, path, targets.get(path), leaf) for path, leaf in ragged.items()]
    for path, source in sources.items():
        target = targets.get(path)
        if not isinstance(source, torch.Tensor):
            raise SchemaError(f"{show_key(path)} is not a tensor, so this sample cannot use out=")
        if not _fits(target, source):
            raise SchemaError(
                f"{show_key(path)}: the sample has {_form(source)}, and out has {_form(target)}"
            )
    for one, other in () if apart else itertools.combinations(sources, 2):
        # A transform may show one tensor under two keys, in every sample alike.
        if sources[one] is not sources[other] and overlap(targets[one], targets[other]):
            raise SchemaError(f"{show_key(one)} and {show_key(other)} of out share their memory")
    with atomic:
        for path, source in sources.items():
            targets[path].copy_(source)
        for holder, (path, leaf) in zip(holders, ragged.items(), strict=True):
            holder[path[-1]] = leaf
        if generations is not None:
            out.set(GENERATION, generations)
    return out


def _holder(out: Any, path: Path, target: Any, source: torch.Tensor) -> Any:
    """Return the container of `out` in which a jagged leaf can be replaced, or refuse."""
    if not is_jagged(target) or target.size(0) != source.size(0):
        raise SchemaError(f"{show_key(path)}: out needs a jagged tensor of {source.size(0)} rows")
    for key in path[:-1]:
        lazy = isinstance(out, LazyStackedTensorDict)
        out = out.tensordicts[key] if lazy else out[key] if isinstance(out, Mapping) else None
    if not (path and isinstance(out, dict | TensorDict)) or getattr(out, "is_locked", False):
        raise SchemaError(f"{show_key(path)} is jagged, so out must hold it in an unlocked dict")
    return out


def _fits(target: Any, source: torch.Tensor) -> bool:
    return (
        isinstance(target, torch.Tensor)
        and target.shape == source.shape
        and target.dtype is source.dtype
        and not (target.requires_grad or _is_expanded(target))
    )


def _form(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return "no tensor there"
    if value.is_nested:
        return "a jagged tensor"
    flaws = " that requires grad" * value.requires_grad + " that is expanded" * _is_expanded(value)
    return f"{value.dtype}{list(value.shape)}{flaws}"


def _is_expanded(tensor: torch.Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in steps)
