"""The base class of views."""

from __future__ import annotations

from typing import Any

from tensorreplay.arena import Part
from tensorreplay.storages import Storage


class View(Part):
    """Turns drawn slots into a batch. Both steps run under the storage's lock.

    >>> class WithPrevious(View):
    ...     def apply(self, batch, index, info, storage):
    ...         return batch.set("previous", storage.get((index - 1).clamp(min=0))["x"])
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), views=[WithPrevious()])
    >>> _ = rb.extend(TensorDict(x=torch.tensor([7]), batch_size=[1]))
    >>> rb.sample(1)["previous"]
    tensor([7])
    """

    _metadata_keys: tuple[Any, ...] = ()
    """Keys that this view adds to a sample, which is never refused for them on a write."""

    def _attach(self, buffer: Any) -> None:
        """Learn of the buffer, whose parts are all set. Refuse here one that cannot work."""

    def expand(
        self, index: Any, info: dict[Any, Any], storage: Storage
    ) -> tuple[Any, dict[Any, Any]]:
        """Return the index to read in place of the drawn one, and metadata for each of its rows."""
        return index, info

    def apply(self, batch: Any, index: Any, info: dict[Any, Any], storage: Storage) -> Any:
        """Return the batch to hand on. `batch` is a copy, which may be edited."""
        return batch

    def _write_back(
        self, sample: Any, update: tuple[Any, ...], storage: Storage
    ) -> tuple[Any, ...]:
        """Redirect a sample's (slots, priorities, generations), say to the rows that were drawn."""
        return update

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
