"""Pad unlike parts into one dense batch, and cut them back out of it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, Schema, jagged, show_key, tree
from tensorreplay.schema.batches import flatten_batch
from tensorreplay.schema.padding import PRESENT, Fill, fill_of, fitted, padded_leaf
from tensorreplay.schema.private_api import make_tensordict
from tensorreplay.schema.tree import Leaf, Node
from tensorreplay.storages.labels import GENERATION, INDEX, RESERVED, WEIGHT

KEYS = ("union", "intersection", "strict")

_OWN_FILL: Fill = {(INDEX,): -1, (GENERATION,): -1, (WEIGHT,): 1}

_PROMOTED_AS = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_schema = functools.lru_cache(maxsize=64)(Schema)


class Gap(NamedTuple):
    """A part that lacks a key, or some of it."""

    part: int
    path: Path
    shape: tuple[int, ...] | None
    """Of one of its rows there, or None if it lacks the key."""
    wanted: tuple[int, ...]


def join(
    parts: Sequence[TensorDictBase],
    keys: str,
    examples: Sequence[TensorDictBase] = (),
    stacked: bool = False,
    fill: Fill = _OWN_FILL,
    gaps: list[Gap] | None = None,
) -> TensorDict:
    """Put parts end to end, or with `stacked` parts of one length along a new dimension.

    `examples` have no rows, but count for the keys and shapes. `gaps` gets what was padded,
    where the examples are numbered after the parts.
    """
    if len({part.ndim for part in parts}) > 1:
        shapes = sorted({tuple(part.batch_size[1:]) for part in parts})
        raise SchemaError(f"rows of batch shapes {shapes} cannot share a dense batch")
    everything = [*parts, *examples]
    counts = [part.batch_size[0] for part in everything]
    lead = (len(parts), counts[0]) if stacked else (sum(counts),)
    roots, found = zip(*(flatten_batch(part, 1) for part in everything), strict=True)
    devices = {part.device for part in parts}
    device = devices.pop() if len(devices) == 1 else None

    def shaped(leaf: Any) -> Any:
        return leaf.reshape((*lead, *leaf.shape[1:])) if stacked else leaf

    ragged = {path for own in found for path, leaf in own.items() if jagged.is_jagged(leaf)}
    if roots.count(roots[0]) == len(roots) and not ragged:
        schema = _schema(roots[0])
        leaves = [_padded(path, [own[path] for own in found], counts) for path in schema.paths]
        return schema.build(list(map(shaped, leaves)), lead, device)
    shapes_within: dict[Path, list[tuple[int, ...]]] = {}
    for root in roots:
        _note_shapes(root, (), shapes_within)
    row_dims, gaps = len(_widest(shapes_within[()])), [] if gaps is None else gaps
    if stacked:  # A jagged tensor has only one batch dimension.
        _pad_ragged(found, ragged, fill)
    joined = _join_leaves(found, counts, keys, row_dims, {**_OWN_FILL, **fill}, gaps)
    if stacked and ragged:
        gaps[:] = [gap for gap in gaps if gap.shape is None or gap.path not in ragged]
    leaves_by_path = {path: shaped(leaf) for path, leaf in joined.items()}
    return _nested(leaves_by_path, (), lead, shapes_within, device)


def _join_leaves(
    found: Sequence[dict[Path, Any]],
    counts: Sequence[int],
    keys: str,
    row_dims: int,
    fill: Fill,
    gaps: list[Gap],
) -> dict[Path, Any]:
    masks = [_take_masks(leaves) for leaves in found]
    joined: dict[Path, Any] = {}
    shared: jagged.Shared = {}
    for path in {path: None for leaves in found for path in leaves}:
        values = [leaves.get(path) for leaves in found]
        if path[0] in RESERVED:
            joined[path] = _padded(path, values, counts, fill_of(fill, path))
        elif keys == "intersection" and any(value is None for value in values):
            continue
        elif any(map(jagged.is_jagged, values)):
            earlier = [own.get(path) for own in masks]
            joined[path] = _ragged(path, values, earlier, counts, shared)
            flags = [None if value is None else np.empty(len(value)) for value in values]
            earlier = [None if m is None or m.ndim > 1 else m for m in earlier]
            if (mask := _mask(np.empty(sum(counts)), flags, earlier, counts, 0)) is not None:
                joined[(PRESENT, *path)] = mask.to(joined[path].device)
                gaps += _gaps(path, flags, ())
        else:
            joined[path] = _padded(path, values, counts, fill_of(fill, path))
            mask = _mask(joined[path], values, [own.get(path) for own in masks], counts, row_dims)
            if mask is not None:
                joined[(PRESENT, *path)] = mask
                gaps += _gaps(path, values, tuple(joined[path].shape[1:]))
    if (PRESENT,) in joined and any(path[0] == PRESENT for path in joined if len(path) > 1):
        raise SchemaError(f"masks go under {PRESENT!r}, so rename the rows' own key of that name")
    return joined


def _ragged(
    path: Path,
    values: Sequence[Any],
    masks: Sequence[Any],
    counts: Sequence[int],
    shared: jagged.Shared,
) -> torch.Tensor:
    """Join rows of unlike length. A part of one width keeps that, less any padding."""
    like, columns = next(filter(jagged.is_jagged, values)), []
    for value, mask, count in zip(values, masks, counts, strict=True):
        if isinstance(value, np.ndarray):
            raise SchemaError(f"{show_key(path)} is a tensor in some members and not in others")
        if mask is not None and mask.ndim > 1:
            real = mask.reshape(*mask.shape[:2], -1).any(2).expand(value.shape[:2])
            value = jagged.jagged(value[real], jagged.offsets_of(real.sum(1)))
        columns.append(jagged.empty_rows(like, count) if value is None else value)
    dtype = promoted(path, [jagged.parts_of(c)[0] if c.is_nested else c for c in columns])
    try:
        return jagged.joined([c if c.dtype is dtype else c.to(dtype) for c in columns], shared)
    except SchemaError as error:
        raise SchemaError(f"{show_key(path)} differs among the members: {error}") from None


def _pad_ragged(found: Sequence[dict[Path, Any]], ragged: set[Path], fill: Fill) -> None:
    """Pad each part's jagged leaves to their longest row, and give them masks."""
    shared: jagged.Shared = {}
    for leaves, path in itertools.product(found, ragged):
        if jagged.is_jagged(leaf := leaves.get(path)):
            width = max(jagged.parts_of(leaf)[1].diff().tolist(), default=0)
            padded = padded_leaf(path, leaf, width, fill_of(fill, path), False, shared)
            leaves[path], leaves[(PRESENT, *path)] = padded


def _gaps(path: Path, values: Sequence[Any], wanted: tuple[int, ...]) -> Iterator[Gap]:
    for part, value in enumerate(values):
        shape = None if value is None else tuple(value.shape[1:])
        if shape is None or ranked(shape, len(wanted)) != wanted:
            yield Gap(part, path, shape, wanted)


def _note_shapes(node: Node, path: Path, shapes: dict[Path, list[tuple[int, ...]]]) -> None:
    """Collect the batch dimensions that each nested TensorDict has within a row."""
    if not isinstance(node, Leaf):
        shapes.setdefault(path, []).append(node.shape)
        for key, child in zip(node.keys, node.children, strict=True):
            _note_shapes(child, (*path, key), shapes)


def _take_masks(leaves: dict[Path, Any]) -> dict[Path, Any]:
    """Take out the masks of a part that was padded before."""
    paths = [path for path in leaves if path[0] == PRESENT and path[1:] in leaves]
    return {path[1:]: leaves.pop(path) for path in paths}


def _widest(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*(ranked(shape, rank) for shape in shapes), strict=True)))


def ranked(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return a shape with ones appended, up to `rank` dimensions."""
    return (*shape, *(1,) * (rank - len(shape)))


def _padded(path: Path, values: Sequence[Any], counts: Sequence[int], fill: Any = None) -> Any:
    given = [value for value in values if value is not None]
    if len({isinstance(value, np.ndarray) for value in given}) > 1:
        raise SchemaError(f"{show_key(path)} is a tensor in some members and not in others")
    first = given[0]
    if isinstance(first, np.ndarray):
        out: Any = np.full((sum(counts), *_widest([v.shape[1:] for v in given])), fill, object)
    else:
        kinds = {(value.shape[1:], value.dtype, value.device) for value in given}
        if len(kinds) == 1 and len(given) == len(values):
            return torch.cat(given)
        dtype, row = promoted(path, given), _widest([value.shape[1:] for value in given])
        out = first.new_zeros((sum(counts), *row), dtype=dtype)
        if fill is not None:
            out[...] = fitted(path, fill, dtype, row)
    at = 0
    for value, count in zip(values, counts, strict=True):
        if value is not None and count:
            put(out, at, value)
        at += count
    return out


def put(out: Any, at: int, value: Any) -> None:
    """Write rows into `out` from row `at` on, at the start of each dimension."""
    shape = ranked(value.shape, out.ndim)
    out[(slice(at, at + shape[0]), *map(slice, shape[1:]))] = value.reshape(shape)


def widened(
    path: Path, value: torch.Tensor, dims: int, width: int, fill: Fill
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a leaf whose last dimension, past the first `dims`, is `width`, and what is real."""
    if not isinstance(value, torch.Tensor):
        raise SchemaError(f"pad_to names {show_key(path)}, which is no tensor")
    if value.is_nested:
        raise SchemaError(f"pad_to names {show_key(path)}, which is ragged: pad it with padded()")
    value = value if value.ndim > dims else value[..., None]
    if value.shape[-1] > width:
        raise SchemaError(f"{show_key(path)} is {value.shape[-1]} wide, but pad_to is only {width}")
    out = value.new_zeros((*value.shape[:-1], width))
    if (padding := fill_of(fill, path)) is not None:
        out[...] = fitted(path, padding, out.dtype, tuple(out.shape[dims:]))
    out[..., : value.shape[-1]] = value
    return out, torch.arange(width, device=value.device) < value.shape[-1]


def promoted(path: Path, values: Sequence[torch.Tensor]) -> torch.dtype:
    """Return the dtype that holds all these values. Torch's own rule leaves some dtypes out."""
    dtypes = {value.dtype for value in values}
    if len(dtypes) == 1:
        return dtypes.pop()
    if all(_is_integer(dtype) and not dtype.is_signed for dtype in dtypes):
        return max(dtypes, key=lambda dtype: dtype.itemsize)
    plain = {_PROMOTED_AS.get(dtype, dtype) for dtype in dtypes}
    plain = {torch.float32 if d.is_floating_point and d.itemsize == 1 else d for d in plain}
    try:
        dtype = functools.reduce(torch.promote_types, plain)
        whole = [value for value in values if _is_integer(value.dtype) and value.dtype is not dtype]
        if all(_survives(value, dtype) for value in whole):
            return dtype
        reason = f"some of its integers do not fit {dtype}"
    except RuntimeError:
        reason = "no dtype holds both"
    shown = " and ".join(sorted(map(str, dtypes)))
    raise SchemaError(
        f"{show_key(path)} is {shown} in different members, and {reason}. Cast it in a transform."
    )


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def _survives(integers: torch.Tensor, dtype: torch.dtype) -> bool:
    """Tell whether a cast keeps every value. Only what the dtypes leave open is looked at."""
    if _is_integer(dtype):
        return integers.dtype is not torch.uint64 or bool((integers.view(torch.int64) >= 0).all())
    if torch.iinfo(integers.dtype).max <= 2 / torch.finfo(dtype).eps or integers.is_meta:
        return True
    cast = integers.to(dtype)
    return torch.equal((cast.real if dtype.is_complex else cast).to(integers.dtype), integers)


def _mask(
    out: Any, values: Sequence[Any], masks: Sequence[Any], counts: Sequence[int], row_dims: int
) -> torch.Tensor | None:
    """Return where `out` holds data, with size 1 in the dimensions that were never padded."""
    rank, row = out.ndim - 1, tuple(out.shape[1:])
    shapes = [None if value is None else ranked(value.shape[1:], rank) for value in values]
    if all(shape == row for shape in shapes) and all(mask is None for mask in masks):
        return None
    earlier = [ranked(mask.shape[1:], rank) for mask in masks if mask is not None]
    sizes = [
        size
        if dim < row_dims
        or any(shape is not None and shape[dim] != size for shape in shapes)
        or any(shape[dim] != 1 for shape in earlier)
        else 1
        for dim, size in enumerate(row)
    ]
    present, at = np.zeros((len(out), *sizes), bool), 0
    for shape, mask, count in zip(shapes, masks, counts, strict=True):
        if shape is not None and count:
            known = (
                True
                if mask is None
                else mask.numpy(force=True).reshape(ranked(mask.shape, rank + 1))
            )
            present[(slice(at, at + count), *map(slice, shape))] = known
        at += count
    return torch.from_numpy(present).to(getattr(out, "device", "cpu"))


def _nested(
    leaves: dict[Path, Any],
    at: Path,
    lead: tuple[int, ...],
    shapes: dict[Path, list[tuple[int, ...]]],
    device: Any,
) -> TensorDict:
    """Return the TensorDict at the path `at`, with the batch dimensions that its leaves share."""
    source: dict[str, Any] = {}
    branches: dict[Any, dict[Path, Any]] = {}
    for path, leaf in leaves.items():
        if len(path) > len(at) + 1:
            branches.setdefault(path[len(at)], {})[path] = leaf
        else:
            is_objects = isinstance(leaf, np.ndarray)
            source[str(path[-1])] = tree.to_tensordict(leaf, device) if is_objects else leaf
    for key, branch in branches.items():
        if key in source:
            raise SchemaError(f"key {key!r} is a leaf in some members and nested in others")
        source[str(key)] = _nested(branch, (*at, key), lead, shapes, device)
    row = _widest(shapes[()])
    own = _widest(shapes[at]) if at in shapes and at[:1] != (PRESENT,) else row
    if any(tuple(leaf.shape[len(lead) :][: len(own)]) != own for leaf in leaves.values()):
        own = row
    return make_tensordict(source, torch.Size((*lead, *own)), device)


def unpadded(rows: TensorDictBase) -> TensorDictBase:
    """Return one member's rows of a dense batch, without the keys and padding that it lacks."""
    masks = rows.get(PRESENT, None)
    if not isinstance(masks, TensorDictBase):
        return rows
    rows = rows.exclude(PRESENT)
    for key, mask in masks.items(True, True):
        if not mask.any():
            del rows[key]
            key = key[:-1] if isinstance(key, tuple) else ()
            while key and rows.get(key).is_empty():
                del rows[key]
                key = key[:-1]
            continue
        cut = [slice(None)] * mask.ndim
        for dim in range(rows.ndim, mask.ndim):
            if mask.shape[dim] > 1:
                cut[dim] = slice(int(mask.movedim(dim, 0).flatten(1).any(1).sum()))
        if isinstance(rows.get(key), torch.Tensor) and not rows.get(key).is_nested:
            rows.set(key, rows.get(key)[tuple(cut)])
        if not mask[tuple(cut)].all():  # The member is an ensemble, or its rows are shorter.
            rows.set((PRESENT, key), mask[tuple(cut)])
    return rows
