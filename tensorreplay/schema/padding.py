"""The two forms in which models take rows of unlike length: padded with masks, or packed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensorclass

from tensorreplay.arena.dtypes import from_numbers, indexable
from tensorreplay.checks import Count, positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.schema import jagged
from tensorreplay.schema.batches import jagged_in, join_rows, stack_alike
from tensorreplay.schema.tree import Path, as_path, show_key

PRESENT = "present"
"""The key of the masks."""
OFFSETS = "offsets"
Fill = Mapping[Path, Any]
"""The padding of a key, or of all keys under it."""
Pair = tuple[torch.Tensor, torch.Tensor]


def padded(
    batch: Any,
    fill: Any = 0,
    *,
    side: Literal["left", "right"] = "right",
    length: Count | Mapping[Any, Count] | None = None,
    multiple_of: Count = 1,
) -> Any:
    """Return a batch whose jagged leaves are padded, each with a mask under `("present", key)`.

    Args:
        batch: A TensorDict or a dict. A jagged tensor by itself gives the padded one and its mask.
        fill: The padding, or a dict of it by key or branch. Other keys get zeros.
        side: Where the padding goes.
        length: The length of every row, or a dict of it by key or branch. A longer row is refused.
            Other keys get the length of their longest row.
        multiple_of: Rounds up the length of those.

    >>> ids = torch.nested.as_nested_tensor([torch.tensor([5, 6]), torch.tensor([7])],
    ...                                     layout=torch.jagged)
    >>> batch = padded(TensorDict(ids=ids, batch_size=[2]), {"ids": -1}, side="left")
    >>> batch["ids"].tolist(), batch["present", "ids"].tolist()
    ([[5, 6], [-1, 7]], [[True, True], [False, True]])
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")
    multiple_of = positive_int("multiple_of", multiple_of)
    found = [leaf for part in _parts(batch) for leaf in jagged_in(part).items()]
    if not found:
        return batch
    fills, lengths = _by_path("fill", fill, found), _by_path("length", length, found)
    widths: dict[Path, int] = {}
    for path, leaf in found:
        sizes = jagged.parts_of(leaf)[1].diff()
        longest, fixed = int(sizes.max()) if len(sizes) else 0, fill_of(lengths, path)
        width = longest + -longest % multiple_of if fixed is None else positive_int("length", fixed)
        if longest > width:
            raise SchemaError(f"{show_key(path)} has a row of {longest}, but length is {width}")
        widths[path] = max(width, widths.get(path, 0))
    shared: jagged.Shared = {}

    def pad(path: Path, leaf: torch.Tensor) -> Pair:
        return padded_leaf(path, leaf, widths[path], fill_of(fills, path), side == "left", shared)

    parts = [_replaced(part, pad, PRESENT, True) for part in _parts(batch)]
    if not isinstance(batch, LazyStackedTensorDict):
        return parts[0]
    dense = stack_alike(parts)
    return LazyStackedTensorDict(*parts) if dense is None else dense


def packed(batch: Any, *, offsets_dtype: torch.dtype = torch.int64) -> Any:
    """Return a batch with the values of its jagged leaves, and their `("offsets", key)`.

    Row `i` is `values[offsets[i] : offsets[i + 1]]`. No value is copied. A TensorDict loses its
    batch size, and its other leaves keep one line for each row. A jagged tensor by itself gives
    the two tensors.

    >>> ids = torch.nested.as_nested_tensor([torch.tensor([5, 6]), torch.tensor([7])],
    ...                                     layout=torch.jagged)
    >>> batch = packed(TensorDict(ids=ids, batch_size=[2]))
    >>> batch["ids"], batch["offsets", "ids"]
    (tensor([5, 6, 7]), tensor([0, 2, 3]))
    """
    if offsets_dtype not in (torch.int32, torch.int64):
        raise ValueError(f"offsets_dtype must be torch.int32 or torch.int64, got {offsets_dtype}")

    def pack(path: Path, leaf: torch.Tensor) -> Pair:
        values, offsets = jagged.parts_of(leaf)
        if len(values) > torch.iinfo(offsets_dtype).max:
            raise SchemaError(f"{show_key(path)} has too many elements for {offsets_dtype}")
        return values, offsets.to(offsets_dtype)

    if not any(map(jagged_in, parts := _parts(batch))):
        return batch
    return _replaced(join_rows(parts) if len(parts) > 1 else parts[0], pack, OFFSETS, False)


def beside(paths: Iterable[Path]) -> set[Path]:
    """Return the keys of the masks and offsets that these keys may come with."""
    return {(branch, *path) for path in paths for branch in (PRESENT, OFFSETS)}


def padded_leaf(
    path: Path, leaf: torch.Tensor, width: int, fill: Any, left: bool, shared: jagged.Shared
) -> Pair:
    """Return a jagged leaf, none of whose rows is longer than `width`, padded, and its mask."""
    values, offsets = jagged.parts_of(leaf)
    rows, element = len(offsets) - 1, tuple(values.shape[1:])
    if (id(offsets), width) not in shared:
        starts = torch.arange(rows, device=offsets.device) * width
        starts = starts + width - offsets.diff() if left else starts
        shared[id(offsets), width] = jagged.spans(starts, offsets, len(values)), offsets
    places = shared[id(offsets), width][0]
    padding = fitted(path, 0 if fill is None else fill, values.dtype, element).to(values.device)
    out = padding.expand(rows * width, *element).clone(memory_format=torch.contiguous_format)
    indexable(out).index_copy_(0, places, indexable(values))
    mask = offsets.new_zeros(rows * width, dtype=torch.bool).index_fill_(0, places, True)
    return out.view(rows, width, *element), mask.view(rows, width)


def fill_of(fill: Fill, path: Path) -> Any:
    """Return the padding that was asked for under `path`, or None."""
    return next((fill[path[:end]] for end in range(len(path), -1, -1) if path[:end] in fill), None)


def fitted(path: Path, fill: Any, dtype: torch.dtype, row: tuple[int, ...]) -> torch.Tensor:
    """Return one row of padding, or refuse a `fill` that it cannot hold."""
    try:
        given = fill if isinstance(fill, torch.Tensor) else from_numbers(np.array(fill))
        cast = given.to(dtype)
        inexact = dtype.is_floating_point or dtype.is_complex
        if inexact or cast.tolist() == given.tolist():
            return cast.expand(row)
    except (RuntimeError, TypeError):
        pass
    raise SchemaError(
        f"{show_key(path)} is {dtype} of shape {list(row)}, which cannot hold the fill {fill!r}"
    )


def _parts(batch: Any) -> list[Any]:
    return batch.tensordicts if isinstance(batch, LazyStackedTensorDict) else [batch]


def _by_path(name: str, given: Any, found: list[tuple[Path, torch.Tensor]]) -> Fill:
    if not isinstance(given, Mapping):
        return {(): given}
    by_path = {as_path(key): value for key, value in given.items()}
    for path in by_path.keys() - {own[:end] for own, _ in found for end in range(len(own) + 1)}:
        names = ", ".join({show_key(path): None for path, _ in found})
        raise SchemaError(f"{name} names {show_key(path)}, but the jagged leaves are {names}")
    return by_path


def _replaced(
    batch: Any, convert: Callable[[Path, torch.Tensor], Pair], beside: str, keeps_rows: bool
) -> Any:
    """Put the first of what `convert` gives in each leaf's place, and the second under `beside`."""
    if jagged.is_jagged(batch):
        return convert((), batch)
    if not isinstance(batch, dict | TensorDictBase):
        kind = "tensorclass" if is_tensorclass(batch) else type(batch).__name__
        raise TypeError(f"a {kind} has no room for {beside!r}: pass its jagged tensors one by one")
    pairs = {path: convert(path, leaf) for path, leaf in jagged_in(batch).items()}
    batch = _unbatched(batch) if not keeps_rows else _containers(batch)
    for path, (values, extra) in pairs.items():
        _holder(batch, path)[path[-1]] = values
        holder = _holder(batch, (beside, *path))
        if (earlier := holder.get(path[-1], None)) is not None and not (
            keeps_rows and earlier.shape == (len(extra), *(1,) * (earlier.ndim - 1))
        ):  # An ensemble's mask of the rows that have the key says no more than ours.
            raise SchemaError(f"the batch already has a {show_key((beside, *path))}: rename it")
        holder[path[-1]] = extra
    return batch


def _containers(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _containers(value) for key, value in batch.items()}
    return batch.copy().unlock_() if isinstance(batch, TensorDictBase) else batch


def _unbatched(batch: Any) -> Any:
    """Return new containers, which lose their batch size if they hold a jagged leaf."""
    if not isinstance(batch, dict | TensorDictBase) or not jagged_in(batch):
        return _containers(batch)
    source = {key: _unbatched(value) for key, value in batch.items()}
    return source if isinstance(batch, dict) else TensorDict(source, device=batch.device)


def _holder(batch: Any, path: Path) -> Any:
    for at, key in enumerate(path[:-1]):
        if key not in batch.keys():  # noqa: SIM118
            batch[key] = {}
        if not isinstance(batch := batch[key], dict | TensorDictBase):
            raise SchemaError(f"{show_key(path)} is needed, so rename {show_key(path[: at + 1])}")
    return batch
