"""A buffer's transforms: plain callables, and objects like TorchRL's that have an `inv`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tensordict import is_tensor_collection

from tensorreplay.schema.private_api import pytree, without_dispatch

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
        self.writes = [step for step in reversed(self.transforms) if hasattr(step, "inv")]
        self.reads = [
            step
            for step in self.transforms
            if not isinstance(step, Inverted) or hasattr(step.transform, "inv")
        ]

    def __call__(self, data: Any) -> Any:
        for step in self.reads:
            data = _call(step, data)
        return data

    def inv(self, data: Any) -> Any:
        """Return what to write for `data`, or None. The caller's containers are left alone."""
        data = data.copy() if is_tensor_collection(data) else pytree.tree_map(_shallow, data)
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


def _shallow(value: Any) -> Any:
    return value


def _call(function: Transform, data: Any) -> Any:
    if is_tensor_collection(data):
        return function(data)
    with without_dispatch():
        return function(data)
