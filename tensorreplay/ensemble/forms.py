"""Find members whose rows can be copied straight into one batch, and copy them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.ensemble.members import Member
from tensorreplay.schema.tree import Kind, Leaf, Node
from tensorreplay.storages import TensorStorage
from tensorreplay.storages.columns import Columns


class Form:
    """One kind of row. Columns have the same `Form` object only if they are equal leaf by leaf."""


_BY_DESCRIPTION: weakref.WeakValueDictionary[Any, Form] = weakref.WeakValueDictionary()
_BY_COLUMNS: weakref.WeakKeyDictionary[Columns, Form | None] = weakref.WeakKeyDictionary()
_GATHER, _FETCH, _FINISH = TensorStorage._gather, ReplayBuffer._fetch, ReplayBuffer._finish


def form_of(member: Member) -> Form | None:
    """Return the form of a member's rows, if its batches are nothing but copies of them.

    The answer holds as long as the member's lock is held.
    """
    buffer = member.buffer
    storage: Any = buffer._storage
    kind = type(buffer)
    if (
        getattr(type(storage), "_gather", None) is not _GATHER
        or kind._fetch is not _FETCH
        or kind._finish is not _FINISH
        or storage._columns is None
        or not buffer._own_reads
        or buffer._views
        or buffer._transform.reads
        or member.transform.reads
        or buffer._collate_fn is not None
        or member.collate_fn is not None
    ):
        return None
    columns = storage._current()
    try:
        return _BY_COLUMNS[columns]
    except KeyError:
        form = _BY_COLUMNS[columns] = _interned(columns)
        return form


def _interned(columns: Columns) -> Form | None:
    root = columns.layout.root
    if columns.form is None or isinstance(root, Leaf) or root.kind is not Kind.TENSORDICT:
        return None
    paths = columns.schema.paths
    devices = frozenset((path, columns.column(path).device) for path in paths)
    description = (_unordered(root), devices, columns.layout.shown_device, type(columns.mover))
    return _BY_DESCRIPTION.setdefault(description, Form())


def _unordered(node: Node) -> Any:
    if isinstance(node, Leaf):
        return node
    children = frozenset(zip(node.keys, map(_unordered, node.children), strict=True))
    return (node.kind, children, node.shape, node.names, node.detail)


def gather_together(
    storages: Sequence[Any], slots: Sequence[torch.Tensor], lead: tuple[int, ...]
) -> Any:
    """Return one batch of shape `lead` from storages of one form, whose locks are held."""
    first = storages[0]._columns
    paths, leaves, at = first.schema.paths, first.mover.allocate(lead), 0
    for storage, rows in zip(storages, slots, strict=True):
        columns, out = storage._columns, leaves
        if columns is not first and columns.schema.paths != paths:
            by_path = dict(zip(paths, leaves, strict=True))
            out = [by_path[path] for path in columns.schema.paths]
        columns.mover.gather_into(out, at, rows, len(storage))
        at += rows.numel()
    return first.schema.build(leaves, lead, first.layout.shown_device)


class Census:
    """The forms of all members, so that a dense batch has the same keys whoever is drawn."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._forms: list[Form | None] = []
        self._unwritten: list[Any] = []
        self.examples: dict[Form, Any] = {}
        """For each form, a batch of no rows."""
        for member in members:
            buffer = member.buffer
            storage: Any = buffer._storage
            form = form_of(member)
            self._forms.append(form)
            if isinstance(storage, TensorStorage) and storage._columns is None:
                self._unwritten.append(storage)
            elif (
                form is not None
                and form not in self.examples
                and not buffer._sampler._metadata_keys
            ):
                columns = storage._columns
                leaves = [columns.column(path)[:0] for path in columns.schema.paths]
                self.examples[form] = columns.schema.build(
                    leaves, (0,), columns.layout.shown_device
                )

    def holds(self, places: Sequence[int], forms: Sequence[Form | None]) -> bool:
        """Tell whether the census is still true, as far as the drawn members show."""
        if self._unwritten and any(storage._columns is not None for storage in self._unwritten):
            return False
        return [self._forms[place] for place in places] == forms
