"""Our samplers and writers inside one of TorchRL's own buffers.

That is where they end up when a program gives them to a dataset from `torchrl.data.datasets`.
The storage that they are then handed is TorchRL's, so they get a stand-in for it.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.compat.foreign_storage import ForeignStorage
from tensorreplay.compat.grafts.base import graft
from tensorreplay.compat.registration import ON_REGISTRATION
from tensorreplay.samplers import Sampler, SamplerWithoutReplacement, updates
from tensorreplay.samplers.consuming import ConsumingSampler
from tensorreplay.samplers.slices import SliceSampler
from tensorreplay.writers import Writer

Method = Callable[..., Any]


class HostStorage(ForeignStorage):
    """Hears of writes through `mark_update`, and tells TorchRL's buffers of its own likewise."""

    def hear(self, index: Any) -> None:
        """Journal the rows that TorchRL's buffer says it has written."""
        slots = updates.as_slots(index, self).reshape(-1).numpy(force=True)
        self._record(np.unique(slots[(slots >= 0) & (slots < len(self))]), False)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        super().set(cursor, data, set_cursor=set_cursor)
        width = math.prod(self._grid[1:])
        slots = (torch.as_tensor(cursor).reshape(-1, 1) * width + torch.arange(width)).reshape(-1)
        index = self._index_of(slots)
        index = torch.stack(index, -1) if isinstance(index, tuple) else index
        self.follow()
        self.hear(index)
        for buffer in self._original()._attached_entities_iter():
            buffer.mark_update(index)

    def _append(self, data: Any, batched: bool) -> tuple[int, int]:
        self.follow()
        return super()._append(data, batched)


def _stand_in(part: Any, original: Any) -> HostStorage:
    storage: HostStorage | None = vars(part).get("_host")
    if storage is None or storage._original() is not original:
        storage = part._host = HostStorage(original)
    storage.follow()
    return storage


def _is_theirs(storage: Any) -> bool:
    return storage is not None and not hasattr(storage, "_journal")


def _drawing(method: Method) -> Method:
    def draw(self: Sampler, storage: Any, batch_size: int) -> Any:
        if hasattr(storage, "_journal"):
            return method(self, storage, batch_size)
        vars(self)["_hosted_batch_size"] = batch_size
        return method(self, _stand_in(self, storage), batch_size)

    return draw


def _updating(method: Method) -> Method:
    def update(self: Sampler, index: Any, *args: Any, storage: Any = None, **kwargs: Any) -> Any:
        if _is_theirs(storage):
            storage = _stand_in(self, storage)
            if method.__name__ == "mark_update":
                storage.hear(index)
        return method(self, index, *args, storage=storage, **kwargs)

    return update


def _registering(method: Method) -> Method:
    def register(self: Writer, storage: Any) -> None:
        method(self, _stand_in(self, storage) if _is_theirs(storage) else storage)

    return register


_WRAPPERS = {
    "sample": _drawing,
    "can_sample": _drawing,
    "update_priority": _updating,
    "mark_update": _updating,
    "register_storage": _registering,
}


def _accept_their_storage(kind: type) -> None:
    """Wrap the methods that are handed a storage. A program without TorchRL never pays for it."""
    if issubclass(kind, (Sampler, Writer)):
        for name, wrap in _WRAPPERS.items():
            method = vars(kind).get(name)
            if method is not None and not hasattr(method, "__wrapped__"):
                setattr(kind, name, functools.wraps(method)(wrap(method)))


ON_REGISTRATION.append(_accept_their_storage)


@graft(Sampler)
class _Sampler:
    """What TorchRL's buffer asks of its sampler."""

    _remaining_batches = sys.maxsize

    def _set_sample_names(self, data: Any) -> Any:
        if isinstance(self, SliceSampler) and self.output_layout != "flat":
            return self._shaped(data.flatten(0, 1), data.shape[:2])
        return data


@graft(SamplerWithoutReplacement)
class _SamplerWithoutReplacement:
    @property
    def _remaining_batches(self: Any) -> int:
        """The batches left in this epoch, past which TorchRL's buffer must not prefetch."""
        size = vars(self).get("_hosted_batch_size")
        if size is None:
            return sys.maxsize
        if isinstance(self, SliceSampler):
            size = self._adjusted_batch_size(size)[1]
        whole, rest = divmod(self._epoch.left, size)
        return 0 if self.ran_out else whole + bool(rest and not self.drop_last)


@graft(ConsumingSampler)
class _ConsumingSampler:
    def _pop_consumed_indices(self, *args: Any) -> Any:
        raise TypeError("tensorreplay's ConsumingSampler needs one of tensorreplay's buffers")

    _num_sampleable = _pop_consumed_indices
