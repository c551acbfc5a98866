"""What a tensor storage's rows look like, and how a write is held to that."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from tensorreplay.arena import CPU, Arena, ArraySpec, Role
from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, Schema, as_key, show_key
from tensorreplay.schema.conform import conform, conform_optional
from tensorreplay.schema.tree import Node

COLUMN_PREFIX = "rows["


class Layout(NamedTuple):
    """All that is needed to read a tensor storage's arena. It is the note `layout` there."""

    root: Node
    grid: tuple[int, ...]
    """The capacity along each storage dimension. Arrays hold these dimensions flattened."""
    device: torch.device
    shown_device: torch.device | None
    """The `device` of the TensorDicts that are read."""


def column_name(path: Path) -> str:
    """Return the name of a leaf's array in the arena."""
    return f"{COLUMN_PREFIX}{', '.join(map(repr, path))}]"


class Write(NamedTuple):
    """A write that has passed every check and changed nothing yet."""

    leaves: Any
    """A list in the schema's order, or for a write of some keys, a dict by path."""
    layout: Layout | None = None
    """Set if arrays must be allocated first."""


def plan_write(
    layout: Layout,
    stored: Schema | None,
    found: dict[Path, Any],
    lead: tuple[int, ...],
    optional: Collection[Path],
    devices: dict[Path, torch.device],
) -> Write:
    """Check the leaves `found` in a write against `layout`, which may add keys to `stored`."""
    unchanged = stored is not None and layout.root == stored.root
    schema = stored if stored is not None and unchanged else Schema(layout.root)
    leaves = []
    for path, leaf in zip(schema.paths, schema.leaves, strict=True):
        device = devices.get(path, layout.device)
        if path in optional:
            leaves.append(conform_optional(found.get(path), leaf, lead, device))
        elif path in found:
            leaves.append(conform(found[path], leaf, lead, device, path))
        else:
            kind = "a non-tensor value" if leaf.dtype is None else leaf.dtype
            raise SchemaError(
                f"{show_key(path)} is missing: expected {kind} of shape {[*lead, *leaf.shape]}, "
                f"got only {[as_key(key) for key in found]}"
            )
    return Write(leaves, None if unchanged else layout)


def missing_arrays(arena: Arena, layout: Layout) -> dict[str, ArraySpec]:
    """Return the columns of `layout` that `arena` does not hold yet."""
    schema, capacity = Schema(layout.root), math.prod(layout.grid)
    return {
        column_name(path): ArraySpec(
            (capacity, *leaf.shape),
            leaf.dtype,
            Role.ROWS,
            CPU if leaf.dtype is None else layout.device,
        )
        for path, leaf in zip(schema.paths, schema.leaves, strict=True)
        if column_name(path) not in arena
    }
