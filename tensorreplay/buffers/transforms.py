"""A buffer's transforms: plain callables, and objects like TorchRL's that have an `inv`."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import is_tensor_collection

from tensorreplay.arena.devices import indexed
from tensorreplay.checkpoint import CheckpointError
from tensorreplay.interrupts import interruptible
from tensorreplay.schema.batches import sent, shallow_copy
from tensorreplay.schema.private_api import edit_count, get_entry, is_tensordict, without_dispatch

Transform = Callable[[Any], Any]


class Inverted:
    """Swaps a transform's directions: its call runs on write, and its `inv`, if any, on read."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __call__(self, data: Any) -> Any:
        return self.transform.inv(data) if hasattr(self.transform, "inv") else data

    def inv(self, data: Any) -> Any:
        return self.transform(data)

    def __repr__(self) -> str:
        return f"Inverted({self.transform!r})"


class Transforms:
    """Calls run first to last on read, and `inv` methods last to first on write."""

    _watchers: tuple[weakref.WeakMethod[Callable[[], None]], ...] = ()

    def __init__(self, transform: Transform | None = None) -> None:
        self.transforms: list[Any] = []
        self.reads: list[Any] = []
        self.writes: list[Any] = []
        self._given: list[Any] = []  # TorchRL's transforms hold their Compose only weakly.
        if transform is not None:
            self.append(transform)

    def append(self, transform: Transform, *, invert: bool = False) -> None:
        """Add a transform at the end."""
        self.insert(len(self), transform, invert=invert)

    def insert(self, index: int, transform: Transform, *, invert: bool = False) -> None:
        """Add a transform, in eval mode, before position `index`."""
        if not callable(transform):
            raise TransformTypeError(f"a transform must be callable, got {transform!r}")
        if abs(index) > len(self):
            raise ValueError(f"index {index} is out of range for {len(self)} transforms")
        if callable(getattr(transform, "eval", None)):
            transform.eval()  # type: ignore[attr-defined]
        self._given.append(transform)
        steps: Any = [transform]
        if invert:
            steps = [Inverted(transform)]
        elif isinstance(transform, Transforms) or _is_compose(transform):
            steps = list(transform.transforms)  # type: ignore[attr-defined]
        self.transforms[index:index] = steps
        self._edited()

    def pop(self, index: int = -1) -> Transform:
        """Remove a transform, and return it."""
        removed = self.transforms.pop(index)
        self._edited()
        return removed

    def __delitem__(self, index: int) -> None:
        self.pop(index)

    def __setitem__(self, index: int, transform: Transform) -> None:
        place = range(len(self))[index]
        self.insert(place + 1, transform)
        self.pop(place)

    def _module(self) -> torch.nn.Module:
        """Return the transforms that are modules, under the names that a `Compose` gives them."""
        kind, holder = torch.nn.Module, torch.nn.Module()
        steps = [step if isinstance(step, kind) else kind() for step in map(bare, self)]
        holder.transforms = torch.nn.ModuleList(steps)
        return holder

    def to(self, target: torch.device | torch.dtype | str | int) -> Self:
        """Move the transforms that are modules to a device, or cast them."""
        for step in self._module().get_submodule("transforms").children():
            step.to(target)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the transforms that are modules."""
        return self._module().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Undo `state_dict`."""
        self._module().load_state_dict(state_dict)

    def train(self, mode: bool = True) -> Self:
        """Put the transforms that are modules in training mode, or take them out of it."""
        self._module().train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def share_memory_(self) -> Self:
        """Move the state of each transform that can into shared memory."""
        for step in _single(self):
            if callable(getattr(step, "share_memory_", None)):
                step.share_memory_()
        return self

    def watch(self, method: Callable[[], None]) -> None:
        """Call a bound method after every edit, for as long as its object lives."""
        others = (each for each in self._watchers if each() not in (None, method))
        self._watchers = (*others, weakref.WeakMethod(method))

    def followed_by(self, *steps: Transform) -> Transforms:
        """Return transforms for reading only, which call `steps` after these."""
        joined = Transforms()
        joined.reads = [*self.reads, *steps]
        return joined

    def _edited(self) -> None:
        self.writes = [step for step in reversed(self.transforms) if hasattr(step, "inv")]
        self.reads = [
            step
            for step in self.transforms
            if not isinstance(step, Inverted) or hasattr(step.transform, "inv")
        ]
        for watcher in self._watchers:
            if (method := watcher()) is not None:
                method()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watchers": ()}

    def __call__(self, data: Any) -> Any:
        for step in self.reads:
            data = _call(step, data)
        return data

    forward = __call__

    @property
    def only_move(self) -> bool:
        """Whether a read goes through `ToDevice` and nothing else."""
        return set(map(type, self.reads)) == {ToDevice}

    def following(self, data: Any, key: str) -> tuple[Any, bool]:
        """Do the call, and tell whether the leaf under `key` has surely kept all its values."""
        kept = True
        for step in self.reads:
            leaf = get_entry(data, key) if is_tensordict(data) else None
            edits = edit_count(leaf) if type(leaf) is torch.Tensor else None
            data = _call(step, data)
            if kept and type(step) is not ToDevice:
                same = is_tensordict(data) and get_entry(data, key) is leaf
                kept = same and leaf is not None and edits is not None and edit_count(leaf) == edits
        return data, kept

    def inv(self, data: Any) -> Any:
        """Return what to write for `data`, or None. The caller's containers are left alone."""
        data = shallow_copy(data)
        for step in self.writes:
            if data is None:
                break
            data = _call(step.inv, data)
        return data

    def __len__(self) -> int:
        return len(self.transforms)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __getitem__(self, index: int | slice) -> Any:
        return self.transforms[index]

    def __repr__(self) -> str:
        return f"Transforms({', '.join(map(repr, self.transforms))})"


class TransformTypeError(TypeError, RuntimeError):
    """A transform is not callable: a TypeError, and a RuntimeError as in TorchRL."""


def _is_compose(transform: Any) -> bool:
    kind = type(transform)
    return kind.__name__ == "Compose" and kind.__module__.startswith("torchrl.")


def _single(transform: Any) -> Iterator[Any]:
    """Yield the transforms that a chain is made of, however deep."""
    transform = bare(transform)
    if isinstance(transform, Transforms) or _is_compose(transform):
        for step in transform.transforms:
            yield from _single(step)
    else:
        yield transform


def check_shareable(transform: Transform) -> None:
    """Refuse a transform that says that writers must share its state, but cannot share it."""
    for step in _single(transform):
        if getattr(step, "requires_shared_write_state", False) and not callable(
            getattr(step, "share_memory_", None)
        ):
            raise RuntimeError(
                f"a {type(step).__name__} keeps write state, of which each process would get its "
                "own, as it has no share_memory_(). Give it one, or use a RayReplayBuffer."
            )


def bare(step: Any) -> Any:
    """Return a transform as the user gave it."""
    return step.transform if isinstance(step, Inverted) else step


def _call(function: Transform, data: Any) -> Any:
    with interruptible():
        if is_tensor_collection(data):
            return function(data)
        with without_dispatch():
            return function(data)


def append_saved(chain: Transforms, given: Any, inverted: list[bool]) -> None:
    """Append the transforms that a load was given, each in the direction that it was saved in."""
    for transform in given if isinstance(given, list | tuple | Transforms) else [given]:
        invert = inverted[len(chain) :][:1] == [True]
        chain.append(bare(transform) if invert else transform, invert=invert)
    if len(chain) != len(inverted):
        raise CheckpointError(
            f"the buffer was saved with {len(inverted)} transform(s), and load got "
            f"{len(chain)}. Pass them all, in order, as transform=[...]."
        )


def saved_states(chains: Sequence[Transforms]) -> dict[str, tuple[str, Any]]:
    """Return the class and the state of each transform that has any, by its position."""
    return {
        key: (type(step).__name__, state)
        for key, step in _by_position(chains).items()
        if hasattr(step, "state_dict") and (state := step.state_dict())
    }


def load_states(
    chains: Sequence[Transforms], states: dict[str, Any], on_failure: Callable[[Any], None]
) -> None:
    """Undo `saved_states`, and give `on_failure` what takes that back."""
    steps = _by_position(chains)
    for key, (kind, saved) in states.items():
        step: Any = steps.get(key)
        if not hasattr(step, "load_state_dict"):
            raise CheckpointError(
                f"the checkpoint holds the state of a {kind} transform, at position "
                f"{key.partition('.')[2]}, which this buffer lacks"
            )
        on_failure(functools.partial(step.load_state_dict, copy.deepcopy(step.state_dict())))
        step.load_state_dict(saved)


def _by_position(chains: Sequence[Transforms]) -> dict[str, Any]:
    return {
        f"{n}.{at}": bare(step) for n, chain in enumerate(chains) for at, step in enumerate(chain)
    }


class ToDevice:
    """A transform that moves a batch to `device`, without waiting for the device.

    All leaves travel in one copy of one page-locked block, and arrive as tensors with memory of
    their own. On a device without float64, such leaves arrive as float32. Transforms after this
    one run on the device, and the sample's metadata follows it there.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), transform=ToDevice("meta"))
    >>> _ = rb.extend(TensorDict(x=torch.zeros(8, 3), batch_size=[8]))
    >>> sample = rb.sample(4)
    >>> sample["x"].device, sample["index"].device
    (device(type='meta'), device(type='meta'))
    """

    def __init__(self, device: torch.device | str | int) -> None:
        self.device = indexed(device)

    def __call__(self, batch: Any) -> Any:
        return sent(batch, self.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.device)!r})"
