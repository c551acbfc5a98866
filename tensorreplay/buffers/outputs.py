"""Two ways to spend less on a sample's tensors: reuse old ones, or make many at once."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch.autograd.graph import increment_version

from tensorreplay.buffers.reading import Reading
from tensorreplay.buffers.wiring import SAMPLE_CALLS, SAMPLED_ROWS
from tensorreplay.errors import SchemaError
from tensorreplay.samplers import SamplerWithoutReplacement
from tensorreplay.schema import show_key
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.private_api import one_level, set_flat_entries
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.journal import LENGTH
from tensorreplay.storages.labels import INDEX


class Outputs(Reading):
    """The short ways behind `sample(out=...)` and `sample_many`."""

    def _direct_columns(self) -> Columns | None:
        """Return the columns if a batch is just a copy of their rows, with flat metadata."""
        usual = self._plain and not self._transform.reads and type(self)._sample is Reading._sample
        return self._storage._direct_columns() if usual else None

    def _sample_into(self, out: Any, size: int) -> tuple[Any, Any]:
        """Return a batch and its metadata. The batch is `out` if rows can go straight into it."""
        storage = self._storage
        with storage._lock:
            columns = self._direct_columns()
            leaves = None if columns is None else columns.reusable(out, size)
            if columns is not None and leaves is not None:
                info = self._draw(size)
                if info[INDEX].numel() != size:  # The end of an epoch.
                    return self._finish(self._fetch(info), info)
                columns.mover.gather_into(leaves, 0, info[INDEX], storage._header[LENGTH])
                increment_version(leaves)  # So that autograd refuses a graph over the old rows.
                if out.is_locked or not set_flat_entries(out, info):
                    copy_into(out, info)
                return out, info
        return self._sample(size)

    def _sample_together(self, count: int, size: int) -> list[Any] | None:
        """Return `count` batches from one draw, or None if they would differ from single ones."""
        if self._prefetcher is not None or isinstance(self._sampler, SamplerWithoutReplacement):
            return None
        with self._storage._lock:
            columns = self._direct_columns()
            if columns is None:
                return None
            info = self._draw(count * size)
            batches = columns.gather_batches(info[INDEX], count, len(self._storage))
            self._counts[SAMPLE_CALLS] += count
            self._counts[SAMPLED_ROWS] += count * size
        parts = zip(*(value.view(count, size).unbind() for value in info.values()), strict=True)
        for batch, values in zip(batches, parts, strict=True):
            labels = dict(zip(info, values, strict=True))
            if not set_flat_entries(batch, labels):
                batch.update(labels)
        return batches


def check_out(out: Any) -> None:
    """Refuse an `out` that cannot be an earlier sample."""
    known = type(out) is TensorDict or isinstance(out, torch.Tensor) or is_tensor_collection(out)
    if not (known or one_level(out)[0]):
        raise TypeError(f"out must be an earlier sample, got {type(out).__name__}")


def copy_into(out: Any, batch: Any) -> Any:
    """Overwrite the tensors of `out` with those of `batch`, all or none, and return it."""
    pairs: list[tuple[Any, torch.Tensor]] = []
    targets, sources = _tensors(out), _tensors(batch)
    for path, source in sources.items():
        target = targets.get(path)
        if not isinstance(source, torch.Tensor):
            raise SchemaError(f"{show_key(path)} is not a tensor, so this sample cannot use out=")
        if not _fits(target, source):
            raise SchemaError(
                f"{show_key(path)}: the sample has {_form(source)}, and out has {_form(target)}"
            )
        pairs.append((target, source))
    for target, source in pairs:
        target.copy_(source)
    return out


def _tensors(data: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """Return the live leaves of `data`. Those of a lazy stack are in its members."""
    if isinstance(data, TensorDictBase):
        members = getattr(data, "tensordicts", None)
        pairs = data.items() if members is None else enumerate(members)
        return {
            found: leaf
            for key, value in pairs
            for found, leaf in _tensors(value, (*path, key)).items()
        }
    return {(*path, *key): leaf for key, leaf in flatten(data, 0)[1].items()}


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
    flaws = " that requires grad" * value.requires_grad + " that is expanded" * _is_expanded(value)
    return f"{value.dtype}{list(value.shape)}{flaws}"


def _is_expanded(tensor: torch.Tensor) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in steps)
