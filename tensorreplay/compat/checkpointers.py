"""TorchRL's checkpointer and hook classes, over the one checkpoint format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorreplay.checkpoint.checkpointers import (
    Compacting,
    TensorStorageCheckpointer,
)
from tensorreplay.errors import warn
from tensorreplay.schema import NestedKey

_DONE_KEYS = ("done", "truncated", "terminated")
_NO_HDF5 = (
    "{} writes no HDF5 file: one cannot be checksummed, patched and replaced as a part of a "
    "checkpoint is. It saves as FlatStorageCheckpointer does; export_minari writes HDF5."
)


class _StepHook(Compacting):
    def __init__(
        self,
        done_key: NestedKey,
        shift_key: NestedKey,
        is_full_key: NestedKey,
        done_keys: Iterable[NestedKey],
        reward_keys: Iterable[NestedKey],
    ) -> None:
        # Rows are compared, so the result is the same whichever keys mark ends and positions.
        self.done_key, self.shift_key, self.is_full_key = done_key, shift_key, is_full_key
        self.done_keys, self.reward_keys = set(done_keys), set(reward_keys)
        super().__init__(self.done_keys | self.reward_keys)

    def __call__(self, data: Any, path: Any = None, out: Any = None) -> Any:
        name = type(self).__name__
        raise NotImplementedError(
            f"{name} works only as a hook: rb.register_save_hook(TED2Flat()). To convert a "
            f"TensorDict yourself, use torchrl.data.{name}."
        )


class TED2Flat(_StepHook):
    """A save hook with the effect of `FlatStorageCheckpointer`.

    >>> ReplayBuffer(storage=LazyTensorStorage(8)).register_save_hook(TED2Flat())
    """

    shift: int | None = None
    is_full: bool | None = None

    def __init__(
        self,
        done_key: NestedKey = ("next", "done"),
        shift_key: NestedKey = "shift",
        is_full_key: NestedKey = "is_full",
        done_keys: Iterable[NestedKey] = _DONE_KEYS,
        reward_keys: Iterable[NestedKey] = ("reward",),
    ) -> None:
        super().__init__(done_key, shift_key, is_full_key, done_keys, reward_keys)


class Flat2TED(_StepHook):
    """The load hook for `TED2Flat`. A compact checkpoint loads with it or without it.

    >>> ReplayBuffer(storage=LazyTensorStorage(8)).register_load_hook(Flat2TED())
    """

    def __init__(
        self,
        done_key: NestedKey = "done",
        shift_key: NestedKey = "shift",
        is_full_key: NestedKey = "is_full",
        done_keys: Iterable[NestedKey] = _DONE_KEYS,
        reward_keys: Iterable[NestedKey] = ("reward",),
    ) -> None:
        super().__init__(done_key, shift_key, is_full_key, done_keys, reward_keys)


class TED2Nested(TED2Flat):
    """The same as `TED2Flat`: a checkpoint has one layout.

    >>> ReplayBuffer(storage=LazyTensorStorage(8)).register_save_hook(TED2Nested())
    """


class Nested2TED(Flat2TED):
    """The same as `Flat2TED`.

    >>> ReplayBuffer(storage=LazyTensorStorage(8)).register_load_hook(Nested2TED())
    """


class FlatStorageCheckpointer(TensorStorageCheckpointer):
    """Saves a key under `next` only where it differs from that key of the following step.

    Nothing is assumed of the rows, so nothing is lost. `done_keys` and `reward_keys` are saved
    whole.

    >>> import tempfile, tensorreplay
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), checkpointer=FlatStorageCheckpointer())
    >>> x = torch.arange(5.0)[:, None].expand(5, 9)
    >>> _ = rb.extend(TensorDict(x=x[:-1], next={"x": x[1:]}, batch_size=[4]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rb.dumps(folder)
    ...     tensorreplay.load(folder)[:]["next", "x"][:, 0]
    tensor([1., 2., 3., 4.])
    """

    def __init__(
        self,
        done_keys: Iterable[NestedKey] | None = None,
        reward_keys: Iterable[NestedKey] | None = None,
    ) -> None:
        given: dict[str, Any] = {"done_keys": done_keys, "reward_keys": reward_keys}
        self.register_save_hook(TED2Flat(**{k: v for k, v in given.items() if v is not None}))


class NestedStorageCheckpointer(FlatStorageCheckpointer):
    """The same as `FlatStorageCheckpointer`: a checkpoint has one layout.

    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), checkpointer=NestedStorageCheckpointer())
    """


class H5StorageCheckpointer(NestedStorageCheckpointer):
    """The same as `FlatStorageCheckpointer`, with a warning. Options of HDF5 files are refused.

    >>> H5StorageCheckpointer(h5_kwargs={"compression": "gzip"})
    Traceback (most recent call last):
    NotImplementedError: H5StorageCheckpointer writes no HDF5 file: ...
    """

    def __init__(
        self,
        *,
        checkpoint_file: str = "checkpoint.h5",
        done_keys: Iterable[NestedKey] | None = None,
        reward_keys: Iterable[NestedKey] | None = None,
        h5_kwargs: Mapping[str, Any] | None = None,
        done_key: NestedKey = ("next", "done"),
        shift_key: NestedKey = "shift",
        is_full_key: NestedKey = "is_full",
    ) -> None:
        if checkpoint_file != "checkpoint.h5" or h5_kwargs:
            raise NotImplementedError(_NO_HDF5.format(type(self).__name__))
        warn(_NO_HDF5.format(type(self).__name__))
        super().__init__(done_keys, reward_keys)
        self.checkpoint_file, self.kwargs = checkpoint_file, dict(h5_kwargs or {})
        (hook,) = self._save_hooks
        hook.done_key, hook.shift_key, hook.is_full_key = done_key, shift_key, is_full_key


class H5Split(TED2Flat):
    """The same as `TED2Flat`: a checkpoint has one layout.

    >>> ReplayBuffer(storage=LazyTensorStorage(8)).register_save_hook(H5Split())
    """


class H5Combine(Flat2TED):
    """The same as `Flat2TED`.

    >>> ReplayBuffer(storage=LazyTensorStorage(8)).register_load_hook(H5Combine())
    """

    def __init__(self) -> None:
        super().__init__()
