"""Hold written rows to a tensor storage's schema: in full at first, and then by their plan."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict

from tensorreplay.arena import CPU
from tensorreplay.arena.devices import require_device
from tensorreplay.errors import SchemaError, warn
from tensorreplay.schema import Leaf, Path, Schema, as_key, show_key
from tensorreplay.schema.batches import copy_row, fetched
from tensorreplay.schema.declared import Declared
from tensorreplay.schema.flatten import Reading, flatten, require_typed
from tensorreplay.schema.leaves import as_leaf, as_ragged
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.transfers import send_all
from tensorreplay.schema.tree import Node, merge, storable
from tensorreplay.storages.columns import Layout
from tensorreplay.storages.labels import RECORDED
from tensorreplay.storages.plans import InputPlan, plan_for
from tensorreplay.storages.target import Target

_TURNED = -2
"""The key of the plans for data of [environments, time]."""
_MOST_PLANS = 16
"""For each number of leading dimensions. The oldest goes first."""


class Write(NamedTuple):
    """A write that has passed every check and changed nothing yet."""

    leaves: Any
    """A list in the schema's order, or for a write of some keys, a dict by path."""
    layout: Layout | None = None
    """Set if arrays must be allocated first."""


class Intake:
    """The checks for one target, and the plans of the forms that have passed them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.plans: dict[int, list[InputPlan]] = collections.defaultdict(list)
        """By the number of leading dimensions, the newest first."""

    def match(self, data: Any, lead: tuple[int, ...]) -> tuple[InputPlan, list[Any]] | None:
        """Return the plan that rows of shape `lead` pass, if any, with their values."""
        for plan in self.plans[len(lead)]:
            if (values := plan.check(data, lead)) is not None:
                return plan, values
        return None

    def match_turned(
        self, data: Any, lead: tuple[int, ...], optional: Collection[Path]
    ) -> tuple[InputPlan, list[Any]] | None:
        """Do that for data of [environments, time], making the plan if there can be one."""
        for plan in self.plans[_TURNED]:
            if (values := plan.check(data, lead)) is not None:
                return plan, values
        if not self._learn(_TURNED, plan_for(self.target, data, lead, optional, True)):
            return None
        return self.match_turned(data, lead, optional)

    def _learn(self, kind: int, plan: InputPlan | None) -> bool:
        if plan is not None:
            self.plans[kind] = [plan, *self.plans[kind][: _MOST_PLANS - 1]]
        return plan is not None

    def check(self, data: Any, lead: tuple[int, ...], optional: Collection[Path]) -> Write:
        """Check a write of rows of shape `lead`. Those of the keys in `optional` never fail."""
        if (found := self.match(data, lead)) is not None:
            return Write(found[0].leaves(found[1], lead))
        write = self._check_in_full(data, lead, optional, widen=True)
        assert write is not None
        return write

    def _check_in_full(
        self, data: Any, lead: tuple[int, ...], optional: Collection[Path], widen: bool
    ) -> Write | None:
        """Without `widen`, return None for data that brings a new key."""
        target, rows = self.target, _rows_of(data)
        apart = lead and rows and len(rows) == lead[0]
        if apart and (leaves := self._stacked(rows, lead[1:], optional)) is not None:
            return Write(leaves, None if target.columns else target.layout)
        root, given = flatten(data, len(lead), target.skip, target.reading)
        layout, schema = self._widened(root, optional)
        if not (widen or schema is target.schema):
            return None
        require_typed(given, target.reading.leaves)
        for path, leaf in zip(schema.paths, schema.leaves, strict=True):
            if not (path in given or path in optional or target.has_default(path)):
                kind = "a non-tensor value" if leaf.dtype is None else leaf.dtype
                raise SchemaError(
                    f"{show_key(path)} is missing: expected {kind} of shape "
                    f"{[*lead, *leaf.shape]}, got only {[as_key(key) for key in given]}"
                )
        given = target.fetched(given)
        leaves = [
            target.conformed(given.get(path), path, leaf, lead, path in optional)
            for path, leaf in zip(schema.paths, schema.leaves, strict=True)
        ]
        if target.columns is None:
            return Write(leaves, layout)
        if schema is target.schema:
            self._learn(len(lead), plan_for(target, data, lead, optional))
            return Write(leaves)
        if new := [p for p in given if p not in target.leaves and p not in optional]:
            names = ", ".join(map(show_key, new))
            held = "nothing" if all(type(given[p]) is Ragged for p in new) else "zeros"
            warn(f"This write brings the new {names}; older rows hold {held} there.")
        return Write(leaves, layout)

    def check_keys(self, values: dict[Path, Any], lead: tuple[int, ...]) -> Write:
        """Check a write of some keys only."""
        target = self.target
        known, patch = target.reading.leaves, TensorDict(batch_size=lead)
        for path, value in values.items():
            leaf = known.get(path)
            if leaf is not None and leaf.is_ragged:
                if not isinstance(value, torch.Tensor):
                    rows = as_ragged(value, path, len(lead), leaf)
                    require_typed({path: rows}, known)
                    value = rows.as_tensor(path)
            elif isinstance(value, (bool, int, float)):
                value = as_leaf(
                    value, path, 0, Leaf(leaf.dtype, ()) if leaf and leaf.dtype else None
                )
                value = torch.as_tensor(value).expand((*lead, *(leaf.shape if leaf else ())))
            try:
                patch.set(path, value)
            except RuntimeError as error:
                raise SchemaError(
                    f"{show_key(path)}: expected {list(lead)} rows. {error}"
                ) from None
        root, found = flatten(patch, len(lead), target.skip, target.reading)
        layout, schema = self._widened(root, ())
        found = target.fetched(found)
        leaves = {  # Copies, as one key's rows may be a live view of another's.
            path: copy_row(target.conformed(found[path], path, leaf, lead, False))
            for path, leaf in zip(schema.paths, schema.leaves, strict=True)
            if path in found
        }
        return Write(leaves, None if schema is target.schema else layout)

    def _widened(self, root: Node, optional: Collection[Path]) -> tuple[Layout, Schema]:
        """Return the layout and the schema that also have the keys of `root`."""
        target = self.target
        merged = merge(target.layout.root, root, optional)
        if merged == target.layout.root:
            return target.layout, target.schema
        merged = storable(merged, target.layout.device)
        schema = Schema(merged)
        new = [path for path in schema.paths if path not in target.leaves]
        if not new and target.declared is not None:  # An empty dict, such as a step's info.
            return target.layout, target.schema
        for path in new if target.declared is not None else ():
            if path not in optional and path not in RECORDED:
                raise SchemaError(
                    f"{show_key(path)} is not in the declared schema, which has "
                    f"{[as_key(key) for key in target.schema.paths]}"
                )
        return target.layout._replace(root=merged), schema

    def _stacked(
        self, rows: list[Any], lead: tuple[int, ...], optional: Collection[Path]
    ) -> list[Any] | None:
        """Check rows one by one, and stack their leaves. None if they have to be seen together."""
        target, each = self.target, []
        for row in fetched(rows) if target.has_fetched else rows:
            if (found := self.match(row, lead)) is not None:
                each.append(found[0].leaves(found[1], lead))
            elif (write := self._check_in_full(row, lead, optional, widen=False)) is not None:
                each.append(write.leaves)
            else:
                return None
        with torch.no_grad():
            return list(map(_stack, zip(*each, strict=True), target.schema.paths))


def first_row(
    data: Any,
    lead: int,
    skip: Collection[str],
    reading: Reading,
    declared: Declared | None,
    device: torch.device | str,
) -> tuple[Node, torch.device]:
    """Return the description of a row that a first write fixes, and the device, if it is "auto"."""
    if declared is None or isinstance(device, str):
        root, found = flatten(data, lead, skip, reading)
    if isinstance(device, str):
        tensors = (v.values if type(v) is Ragged else v for v in found.values())
        device = next((v.device for v in tensors if isinstance(v, torch.Tensor)), CPU)
    if declared is not None:
        root = declared.read_as(reading.keyed).root
    elif reading.leaves:
        require_typed(found, reading.leaves)
    require_device(device)
    return storable(root, device), device


def _stack(rows: tuple[Any, ...], path: Path) -> Any:
    if type(rows[0]) is Ragged:
        return Ragged.stacked(rows, path)
    if type(rows[0]) is np.ndarray:
        return np.stack(rows)
    away = next((row.device for row in rows if not row.is_cpu), None)
    return torch.stack(rows if away is None else send_all(rows, away, views=True))


def _rows_of(data: Any) -> list[Any]:
    if type(data) is LazyStackedTensorDict and data.stack_dim == 0:
        return data.tensordicts
    return data if type(data) is list else []
