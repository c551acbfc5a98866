"""Copy rows straight from the columns of members whose batches are nothing but such copies."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay import kernels
from tensorreplay.arena import CPU, RandomStream
from tensorreplay.buffers import ReplayBuffer
from tensorreplay.checks import is_overridden
from tensorreplay.ensemble.members import Member
from tensorreplay.kernels import portable
from tensorreplay.samplers import PrioritizedSampler, RandomSampler, SamplerWithoutReplacement
from tensorreplay.schema.tree import Kind, Leaf, Node
from tensorreplay.storages import TensorStorage
from tensorreplay.storages.columns import Columns


class Form:
    """One kind of row. Columns have the same `Form` object only if they are equal leaf by leaf."""


_FORMS: weakref.WeakValueDictionary[Any, Form] = weakref.WeakValueDictionary()


class Direct:
    """A member's columns. It is good for as long as the member's lock is held."""

    __slots__ = ("columns", "form", "order", "source", "uniform")

    def __init__(self, columns: Columns, uniform: bool) -> None:
        paths, layout = columns.schema.paths, columns.layout
        devices = frozenset((path, columns.column(path).device) for path in paths)
        self.columns = columns
        self.form = _FORMS.setdefault((_unordered(layout.root), devices), Form())
        self.order = sorted(range(len(paths)), key=paths.__getitem__)
        """Puts the leaves in an order that all columns of this form share."""
        self.source: Any = None
        """Set if `read_at_once` can address the columns."""
        backend = kernels.backend_for(CPU)
        if backend is not portable.BACKEND and type(columns.mover) is backend.RowMover:
            self.source = _across().Source([columns.column(paths[leaf]) for leaf in self.order])
        self.uniform = uniform and self.source is not None
        """Whether a draw of `read_at_once` can stand for the member's sampler."""

    def build(self, leaves: list[torch.Tensor], lead: tuple[int, ...]) -> TensorDict:
        columns = self.columns
        return columns.schema.build(leaves, lead, columns.layout.shown_device)


@functools.cache
def _across() -> Any:
    from tensorreplay.kernels.cpu import across

    return across


def _unordered(node: Node) -> Any:
    if isinstance(node, Leaf):
        return node
    children = frozenset(zip(node.keys, map(_unordered, node.children), strict=True))
    return (node.kind, children, node.shape, node.names, node.detail)


def read_at_once(
    choice: int | np.ndarray,
    ids: Sequence[int],
    directs: Sequence[Direct],
    counts: Sequence[int],
    lengths: Sequence[int],
    lead: tuple[int, ...] | None,
) -> tuple[np.ndarray, np.ndarray, list[TensorDict]]:
    """Copy all parts in one call. Returns each row's member id and slot, and the rows.

    `choice` holds the slots, or is a seed to draw them with. The rows are one batch of shape
    `lead`, or without it one batch for each part.
    """
    shapes = [lead] if lead else [(count,) for count in counts]
    out: list[torch.Tensor] = []
    batches = []
    for direct, shape in zip(directs, shapes, strict=False):
        leaves = direct.columns.mover.allocate(shape)
        out += map(leaves.__getitem__, direct.order)
        batches.append(direct.build(leaves, shape))
    sources = [direct.source for direct in directs]
    owners, slots = _across().read_across(choice, ids, sources, counts, lengths, out, not lead)
    return owners, slots, batches


def read_in_turn(
    slots: Sequence[torch.Tensor],
    directs: Sequence[Direct],
    lengths: Sequence[int],
    lead: tuple[int, ...] | None,
) -> list[TensorDict]:
    """Return the rows as `read_at_once` does, but from any columns, one part after another."""
    parts = zip(directs, slots, lengths, strict=True)
    if not lead:
        return [direct.columns.gather(rows, (len(rows),), length) for direct, rows, length in parts]
    first, at = directs[0], 0
    leaves = first.columns.mover.allocate(lead)
    for direct, rows, length in parts:
        by_place = dict(zip(direct.order, first.order, strict=True))
        out = [leaves[by_place[leaf]] for leaf in range(len(leaves))]
        direct.columns.mover.gather_into(out, at, rows, length)
        at += rows.numel()
    return [first.build(leaves, lead)]


class Directory:
    """Each member's `Direct`, made anew when the member changes in any way that it depends on."""

    def __init__(self, members: Sequence[Member], stream: RandomStream) -> None:
        self._members, self._stream = members, stream
        self._states: list[Any] = [None] * len(members)
        self._directs: list[Direct | None] = [None] * len(members)
        self._examples: dict[Form, TensorDict] | None = None
        self._unwritten: list[TensorStorage] = []
        self.surveyed = False

    def look_up(self, places: Sequence[int]) -> list[Any]:
        """Return the `Direct` of the members at `places`, or None for those that have none."""
        members, states, directs = self._members, self._states, self._directs
        generator = self._stream.generator
        for place in places:
            buffer = members[place].buffer
            storage: Any = buffer._storage
            sampler, columns = buffer._sampler, getattr(storage, "_columns", None)
            columns = columns and storage._current()
            own_draws = sampler._stream.generator is not generator
            state = (columns, sampler, own_draws, buffer._transform.reads, buffer._collate_fn)
            if state != states[place]:
                states[place], directs[place], self._examples = state, None, None
                if columns is not None and _only_copies(members[place], columns):
                    directs[place] = Direct(columns, not own_draws and _is_uniform(buffer))
        return [directs[place] for place in places]

    def examples(self, drawn: Sequence[Direct | None]) -> list[TensorDict]:
        """Return a batch of no rows for each form that was not drawn.

        They give a dense batch the same keys and shapes whoever is drawn.
        """
        if self._unwritten and any(storage._columns is not None for storage in self._unwritten):
            self._examples = None
        examples = self.survey() if self._examples is None else self._examples
        if len(examples) == 1 and drawn[0] and drawn[0].form in examples:
            return []
        forms = {direct and direct.form for direct in drawn}
        return [example for form, example in examples.items() if form not in forms]

    def survey(self) -> dict[Form, TensorDict]:
        """Look up every member, so that no later draw has to. Returns an example of each form."""
        storages = [member.buffer._storage for member in self._members]
        self._unwritten = [
            each for each in storages if isinstance(each, TensorStorage) and each._columns is None
        ]
        found: dict[Form, TensorDict] = {}
        for member, direct in zip(self._members, self.look_up(range(len(storages))), strict=True):
            if direct and direct.form not in found and type(member.buffer._sampler) in _ADD_NO_KEYS:
                columns = direct.columns
                leaves = [columns.column(path)[:0].clone() for path in columns.schema.paths]
                found[direct.form] = direct.build(leaves, (0,))
        self._examples, self.surveyed = found, True
        return found


_ADD_NO_KEYS = (RandomSampler, PrioritizedSampler, SamplerWithoutReplacement)


def _only_copies(member: Member, columns: Columns) -> bool:
    buffer = member.buffer
    if columns.form is None or not buffer._own_reads:
        return False
    root = columns.layout.root
    return (
        not isinstance(root, Leaf)
        and root.kind is Kind.TENSORDICT
        and type(buffer._storage)._gather is TensorStorage._gather
        and buffer._sampler._batch_dims == 1
        and not is_overridden(buffer._storage, "__len__")
        and not (buffer._views or buffer._transform.reads or member.transform.reads)
        and buffer._collate_fn is None
        and member.collate_fn is None
    )


def _is_uniform(buffer: ReplayBuffer) -> bool:
    return type(buffer._sampler) is RandomSampler and type(buffer)._draw is ReplayBuffer._draw
