"""A schema that the user gives before any row is written."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.errors import SchemaError
from tensorreplay.schema.batches import copy_row
from tensorreplay.schema.conform import conform
from tensorreplay.schema.flatten import Reading, flatten, require_typed
from tensorreplay.schema.leaves import as_leaf
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.tree import (
    ANY_RAGGED,
    Leaf,
    Node,
    Path,
    as_key,
    as_path,
    leaves_of,
    show_key,
    storable,
)


class Declared:
    """The keys, shapes and dtypes of an example row, and the defaults of some keys."""

    _ragged: tuple[Path, ...] = ()

    def __init__(
        self,
        example: Any,
        defaults: Mapping[Any, Any] | None,
        keyed: bool,
        ragged: tuple[Path, ...] = (),
    ) -> None:
        if not isinstance(defaults, Mapping | None):
            raise TypeError(f"defaults must be a dict from keys to values, got {defaults!r}")
        self._given, self._keyed, self._ragged = (example, defaults), keyed, ragged
        known = dict.fromkeys(ragged, ANY_RAGGED)
        self.root, found = flatten(example, 0, (), Reading(known, keyed, arrays=True))
        require_typed(found, known)
        self.leaves = dict(leaves_of(self.root))
        for path in known.keys() - self.leaves.keys():
            raise SchemaError(f"{show_key(path)} is ragged, but is not in the schema")
        if not self.leaves or (isinstance(self.root, Leaf) and self.root.dtype is None):
            raise TypeError(
                f"schema must be an example of one row, got {example!r}. "
                "schema_from_spaces makes one from Gymnasium's spaces."
            )
        self.defaults = {at: self._default(at, value) for at, value in _by_path(defaults or {}, ())}

    def read_as(self, keyed: bool) -> Declared:
        """Return the schema of the same example, for rows that are TensorDicts or are not."""
        return self if keyed == self._keyed else Declared(*self._given, keyed, self._ragged)

    def _default(self, path: Path, value: Any) -> Any:
        if (leaf := self.leaves.get(path)) is None:
            known = [as_key(key) for key in self.leaves]
            raise SchemaError(f"{show_key(path)} has a default, but the schema has only {known}")
        with for_keeps():
            row = as_leaf(value, path, 0, leaf)
            if isinstance(row, torch.Tensor) and not row.ndim:
                row = row.expand(leaf.shape)
            row = conform(row, leaf, (), CPU, path)
            return row.holding(row.values.clone()) if type(row) is Ragged else copy_row(row)

    def require_same(self, saved: Node, optional: Collection[Path], device: torch.device) -> None:
        """Refuse the rows of a checkpoint unless they are as declared, as far as `device` goes."""
        found, declared = dict(leaves_of(saved)), dict(leaves_of(storable(self.root, device)))
        for path in (*self.leaves, *(found.keys() - set(optional))):
            if (own := declared.get(path)) != (theirs := found.get(path)):
                raise SchemaError(
                    f"{show_key(path)} is declared as {_shown(own)}, and was saved as "
                    f"{_shown(theirs)}"
                )

    def completed(self, value: Any, path: Path, leaf: Leaf, lead: tuple[int, ...]) -> Any:
        """Return a written leaf, or the default in place of none, or of a number's None."""
        default, shape = self.defaults[path], (*lead, *leaf.shape)
        if leaf.is_ragged:
            one = default.values
            rows = one.expand((*lead, *one.shape))
            return Ragged.of_tensor(rows, len(lead), path) if value is None else value
        if leaf.dtype is None:
            return np.broadcast_to(default, shape) if value is None else value
        unset = type(value) is np.ndarray and all(each is None for each in value.flat)
        return default.expand(shape) if value is None or unset else value


def _shown(leaf: Leaf | None) -> str:
    return "nothing" if leaf is None else f"{leaf.dtype or 'objects'}{list(leaf.shape)}"


def _by_path(values: Mapping[Any, Any], path: Path) -> list[tuple[Path, Any]]:
    found = []
    for key, value in values.items():
        at = (*path, *as_path(key))
        found += _by_path(value, at) if isinstance(value, Mapping) and value else [(at, value)]
    return found
