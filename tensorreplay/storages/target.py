"""What written leaves have to become for one layout's columns."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from tensorreplay.arena import CPU
from tensorreplay.schema import Branch, Kind, Leaf, Path, Schema
from tensorreplay.schema.conform import conform, conform_optional
from tensorreplay.schema.declared import Declared
from tensorreplay.schema.flatten import Reading
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.transfers import fetch_all, is_fetchable
from tensorreplay.schema.tree import ANY_RAGGED
from tensorreplay.storages.columns import Columns, Layout


class Target:
    """Without `columns`, the layout has yet to be allocated. Keys in `skip` are not stored."""

    def __init__(
        self,
        layout: Layout,
        columns: Columns | None,
        skip: Collection[str],
        declared: Declared | None,
        ragged: Collection[Path] = (),
        added: Collection[Path] = (),
    ) -> None:
        self.layout, self.columns, self.skip = layout, columns, skip
        self._added = added
        self.has_fetched = False
        """Whether rows have come from a device to columns on the host."""
        self.schema = schema = Schema(layout.root) if columns is None else columns.schema
        root, self._devices = layout.root, {} if columns is None else columns.devices
        keyed = isinstance(root, Branch) and root.kind in (Kind.TENSORDICT, Kind.TENSORCLASS)
        self.leaves = dict(zip(schema.paths, schema.leaves, strict=True))
        self.reading = Reading(dict.fromkeys(ragged, ANY_RAGGED) | self.leaves, keyed)
        self.declared = None if declared is None else declared.read_as(keyed)

    def has_default(self, path: Path) -> bool:
        """Tell whether a write may lack a leaf that is declared, or that a patch added."""
        return path in self._added or (self.declared is not None and path in self.declared.defaults)

    def device_of(self, path: Path) -> torch.device:
        """Return where a leaf's column is, or will be."""
        return self._devices.get(path, self.layout.device)

    def has_to_fetch(self, path: Path, value: Any) -> bool:
        """Tell whether a written leaf is a dense tensor on a device, for a column on the host."""
        return is_fetchable(value) and self.device_of(path) == CPU

    def fetched(self, found: dict[Path, Any]) -> dict[Path, Any]:
        """Return what `flatten` found, with such leaves brought to the host in one wait."""
        away = {path: value for path, value in found.items() if self.has_to_fetch(path, value)}
        self.has_fetched |= bool(away)
        return found | dict(zip(away, fetch_all(list(away.values())), strict=True))

    def conformed(
        self, value: Any, path: Path, leaf: Leaf, lead: tuple[int, ...], optional: bool
    ) -> Any:
        """Return what `flatten` found, or None for nothing, as rows for the column.

        An `optional` leaf never fails, unless it is declared.
        """
        declared = self.declared
        device = self.layout.device if leaf.is_ragged else self.device_of(path)
        optional = optional or (value is None and path in self._added)
        if declared is not None and path in declared.defaults:
            value = declared.completed(value, path, leaf, lead)
        elif leaf.is_ragged:
            value = Ragged.empty(lead) if value is None else value
        elif optional and (value is None or declared is None or path not in declared.leaves):
            return conform_optional(value, leaf, lead, device)
        return conform(value, leaf, lead, device, path)
