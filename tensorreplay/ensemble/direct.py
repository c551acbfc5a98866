"""Copy rows straight from the columns of members whose batches are nothing but such copies."""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay import kernels
from tensorreplay.arena import CPU, RandomStream
from tensorreplay.buffers.reads import ReadPlan, Reads
from tensorreplay.checks import is_overridden
from tensorreplay.kernels import portable
from tensorreplay.schema.tree import Branch, Kind, Leaf, Node
from tensorreplay.storages import Storage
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
            self.source = across().Source([columns.column(paths[leaf]) for leaf in self.order])
        self.uniform = uniform and self.source is not None
        """Whether a draw of `read_at_once` can stand for the member's sampler."""

    def build(self, leaves: list[torch.Tensor], lead: tuple[int, ...]) -> TensorDict:
        columns = self.columns
        return columns.schema.build(leaves, lead, columns.layout.shown_device)


@functools.cache
def across() -> Any:
    """Return the module of the kernels, which is imported only where Numba is in use."""
    return importlib.import_module("tensorreplay.kernels.cpu.across")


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
    owners, slots = across().read_across(choice, ids, sources, counts, lengths, out, not lead)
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
    """Each member's `Direct`, made anew when its columns or its generator change."""

    def __init__(
        self, plans: Sequence[Reads | None], ids: Sequence[int], stream: RandomStream
    ) -> None:
        self._ids = ids
        self._plans = [plan if isinstance(plan, ReadPlan) else None for plan in plans]
        self._stream = stream
        self._states: list[Any] = [None] * len(plans)
        self._directs: list[Direct | None] = [None] * len(plans)
        self._examples: dict[Form, tuple[int, TensorDict]] | None = None
        self._unwritten: list[Storage] = []
        self.surveyed = False

    def look_up(self, places: Sequence[int]) -> list[Any]:
        """Return the `Direct` of the members at `places`, or None for those that have none."""
        plans, states, directs = self._plans, self._states, self._directs
        generator = self._stream.generator
        for place in places:
            if (plan := plans[place]) is not None:
                state = plan.columns(), stands_for_sampler(plan, generator)
                if state != states[place]:
                    states[place], directs[place], self._examples = (
                        state,
                        _direct(plan, *state),
                        None,
                    )
        return [directs[place] for place in places]

    def examples(self, drawn: Sequence[Direct | None]) -> dict[int, TensorDict]:
        """Return a batch of no rows for each form that was not drawn, under a member's id.

        They give a dense batch the same keys and shapes whoever is drawn.
        """
        if self._unwritten and any(storage.current_columns() for storage in self._unwritten):
            self._examples = None
        examples = self.survey() if self._examples is None else self._examples
        if len(examples) == 1 and drawn[0] and drawn[0].form in examples:
            return {}
        forms = {direct and direct.form for direct in drawn}
        return dict(example for form, example in examples.items() if form not in forms)

    def survey(self) -> dict[Form, tuple[int, TensorDict]]:
        """Look up every member, so that no later draw has to. Returns an example of each form."""
        storages = (plan.parts.storage for plan in self._plans if plan and plan.steps.copies)
        self._unwritten = [storage for storage in storages if storage.current_columns() is None]
        found: dict[Form, tuple[int, TensorDict]] = {}
        directs = self.look_up(range(len(self._plans)))
        for number, plan, direct in zip(self._ids, self._plans, directs, strict=True):
            if plan and direct and direct.form not in found and plan.traits.flat_info:
                columns = direct.columns
                leaves = [columns.column(path)[:0].clone() for path in columns.schema.paths]
                found[direct.form] = number, direct.build(leaves, (0,))
        self._examples, self.surveyed = found, True
        return found


def stands_for_sampler(plan: Reads, generator: torch.Generator | None) -> bool:
    """Tell whether a uniform draw with the ensemble's `generator` is what the member would do."""
    parts = plan.parts
    return (
        isinstance(plan, ReadPlan)
        and plan.traits.uniform
        and parts.sampler.random_stream.generator is generator
        and parts.storage.journal.removed is None
        and parts.sampler.subset_index is None
        and parts.rules is None
    )


def _direct(plan: ReadPlan, columns: Columns | None, uniform: bool) -> Direct | None:
    root = None if columns is None else columns.layout.root
    keyed = isinstance(root, Branch) and root.kind is Kind.TENSORDICT
    if columns is None or not keyed or is_overridden(plan.parts.storage, "__len__"):
        return None
    return Direct(columns, uniform)
