"""Folders of raw arrays as tensordict's `memmap` writes them, read without importing or unpickling.

Every size is checked when a folder is opened, so that reading it later does not fail halfway.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from tensorreplay.arena.dtypes import carrier, to_tensor
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.tables.arrays import OBJECT_BYTES, Key, show
from tensorreplay.errors import MAX_DEPTH
from tensorreplay.schema import tree

_ESCAPED = re.compile(r'[/<>:"|?*\\ %\x00-\x1f\x7f]')
_SINGLE = "_-single-tensor-_"

Keep = Callable[[Key], bool]
"""Tells whether to read an entry, or anything below it."""


class Stored(NamedTuple):
    """Saved rows. `read(start, stop)` copies some, and `mapped()` maps all, copy on write."""

    shape: tuple[int, ...]
    row_bytes: int
    read: Callable[[int, int], Any]
    mapped: Callable[[], Any] | None


def mapped(rows: Stored) -> Any:
    """Return all rows without reading them."""
    if rows.mapped is None:
        raise DatasetError("a flattened storage cannot be mapped, as its rows must be rebuilt")
    return rows.mapped()


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is missing or damaged: {error}") from error
    if not isinstance(found, dict):
        raise DatasetError(f"{path} is damaged: it holds no JSON object")
    return found


def raw_array(path: Path, shape: Any, dtype_name: str) -> Stored:
    """Open one `.memmap` file."""
    dtype = vars(torch).get(str(dtype_name).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or not all(type(n) is int and n >= 0 for n in shape):
        raise DatasetError(f"{path} is described as {dtype_name} {shape}, which is no array")
    shape, twin = tuple(shape), carrier(dtype)[0]
    width = math.prod(shape[1:])
    needed = math.prod(shape) * twin.itemsize
    size = path.stat().st_size if path.is_file() else 0
    if size < needed:
        raise DatasetError(f"{path} is missing or cut short: it has {size} of {needed} bytes")

    def read(start: int, stop: int) -> torch.Tensor:
        count, offset = (stop - start) * width, start * width * twin.itemsize
        flat = np.fromfile(path, twin, count, offset=offset) if count else np.empty(0, twin)
        return to_tensor(flat.reshape(stop - start, *shape[1:]), dtype)

    def whole() -> torch.Tensor:
        array = np.memmap(path, twin, "c", shape=shape) if needed else np.empty(shape, twin)
        return to_tensor(array, dtype)

    return Stored(shape, width * twin.itemsize, read, whole)


def _combined(shape: Any, parts: dict[Any, Stored], build: Callable[..., Any]) -> Stored:
    """`build` makes a container of the parts' rows and their number."""
    return Stored(
        tuple(shape),
        sum(part.row_bytes for part in parts.values()),
        lambda a, b: build({key: part.read(a, b) for key, part in parts.items()}, b - a),
        lambda: build({key: mapped(part) for key, part in parts.items()}, shape[0]),
    )


def file_of(folder: Path, key: str, suffix: str = "") -> Path:
    """Return a key's file. Newer versions of tensordict escape its name, and older ones do not."""
    escaped = _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", key)
    escaped = "%2E" * len(key) if key in (".", "..") else escaped or "%"
    old = folder / (key + suffix)
    plain = key not in ("", ".", "..") and not {"/", "\\", "\0"} & set(key)
    path = folder / (escaped + suffix)
    return old if plain and not path.exists() and old.exists() else path


def open_tensordict(
    folder: Path, keep: Keep, outer: tuple[int, ...] = (), above: Key = (), depth: int = 0
) -> Stored:
    """Open a saved TensorDict, lazy stack, tensorclass or non-tensor entry, within `outer`."""
    if depth > MAX_DEPTH:
        raise DatasetError(f"{folder} is nested deeper than {MAX_DEPTH}")
    meta = read_json(folder / "meta.json")
    kind = str(meta.get("_type"))
    if "NonTensor" in kind or "MetaData" in kind:
        return _non_tensor(folder, meta, outer, above)
    if "LazyStacked" in kind:
        dim = meta["stack_dim"]
        return _lazy_stack(
            folder, meta, lambda part: open_tensordict(part, keep, outer[:dim], above, depth + 1)
        )
    if (folder / "_tensordict").is_dir() and "shape" not in meta:
        warn(f"{folder} holds a tensorclass, {kind}. Its rows are read as TensorDicts.")
        return open_tensordict(folder / "_tensordict", keep, outer, above, depth + 1)
    shape, parts = tuple(meta["shape"]), {}
    for key, entry in meta.items():
        if not (isinstance(entry, dict) and keep((*above, key))):
            continue
        if entry.get("is_nested"):
            raise DatasetError(
                f"{key!r} in {folder} is a nested tensor, which has no rows. "
                f"Leave it out with exclude=[{show((*above, key))!r}]."
            )
        if "dtype" in entry:
            part = raw_array(file_of(folder, key, ".memmap"), entry["shape"], entry["dtype"])
        else:
            part = open_tensordict(file_of(folder, key), keep, shape, (*above, key), depth + 1)
        if part.shape[: len(shape)] != shape:
            raise DatasetError(f"{key!r} in {folder} is {list(part.shape)}, not {list(shape)} rows")
        parts[key] = part
    names = meta["_names"] if isinstance(meta.get("_names"), list) else None
    return _combined(
        shape, parts, lambda rows, count: TensorDict(rows, [count, *shape[1:]], names=names)
    )


def _lazy_stack(folder: Path, meta: dict[str, Any], open_part: Callable[[Path], Stored]) -> Stored:
    dim, name = meta["stack_dim"], meta.get("stack_dim_name")
    parts: dict[int, Stored] = {}
    while (folder / str(len(parts))).is_dir():
        parts[len(parts)] = open_part(folder / str(len(parts)))
    if dim < 1 or not parts:
        raise DatasetError(f"{folder} holds a lazy stack of separate rows, which is not supported")
    shape = (*parts[0].shape[:dim], len(parts), *parts[0].shape[dim:])
    return _combined(
        shape,
        parts,
        lambda rows, _: LazyStackedTensorDict(*rows.values(), stack_dim=dim, stack_dim_name=name),
    )


def _non_tensor(folder: Path, meta: dict[str, Any], outer: tuple[int, ...], key: Key) -> Stored:
    if "data" not in meta or meta["data"] == "pickle.pkl":
        raise DatasetError(
            f"{folder} holds pickled objects, which are never read. "
            f"Leave them out with import_dataset and exclude=[{show(key)!r}]."
        )
    stacked = "Stack" in str(meta["_type"])

    def read(start: int, stop: int) -> Any:
        values = tree.filled((stop - start, *outer[1:]), meta["data"])
        for place in np.ndindex(values.shape) if stacked else ():
            value = meta["data"]
            for position, size in zip((start + place[0], *place[1:]), outer, strict=True):
                if isinstance(value, list) and len(value) == size:
                    value = value[position]
            values[place] = value
        return tree.to_tensordict(values, None)

    return Stored(outer, OBJECT_BYTES * math.prod(outer[1:]), read, lambda: read(0, outer[0]))


def open_pytree(folder: Path, leaves: dict[str, Any], keep: Keep) -> Stored:
    """Open a tensor, or nested dicts and sequences of them. Keys 0, 1, ... make a tuple."""
    files = {
        ".".join(path.relative_to(folder).parts).removesuffix(".memmap"): path
        for path in folder.rglob("*.memmap")
    }
    parts = {}
    for name, entry in leaves.items():
        place = files[name].relative_to(folder).parts if name in files else name.split(".")
        key = (*place[:-1], place[-1].removesuffix(".memmap"))
        if not keep(key):
            continue
        if name not in files:
            raise DatasetError(f"{folder} lacks the array {name!r}")
        parts[key] = raw_array(files[name], entry["shape"], entry["dtype"])
    shapes = [tuple(entry["shape"]) for entry in leaves.values()]
    common = max(n for n in range(len(shapes[0]) + 1) if len({s[:n] for s in shapes}) == 1)
    if not common:
        raise DatasetError(f"the arrays in {folder} differ in their number of rows")
    return _combined(shapes[0][:common], parts, lambda rows, _: _nested(rows))


def _nested(leaves: dict[tuple[str, ...], Any]) -> Any:
    if () in leaves or (_SINGLE,) in leaves:
        return next(iter(leaves.values()))
    tree = {
        name: _nested({key[1:]: leaf for key, leaf in leaves.items() if key[0] == name})
        for name in dict.fromkeys(key[0] for key in leaves)
    }
    numbered = tree and list(tree) == list(map(str, range(len(tree))))
    return tuple(tree.values()) if numbered else tree
