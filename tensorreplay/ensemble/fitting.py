"""The direct copy for unlike members: each one's windows, scaled and padded, into one batch.

One row of each member goes the general way first. Joined, those rows give the batch its keys,
shapes and dtypes, and each member a pattern of masks and padding that its own values go over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay import kernels
from tensorreplay.arena import CPU, RandomStream
from tensorreplay.buffers.reads import ReadPlan, Reads
from tensorreplay.checks import is_overridden
from tensorreplay.ensemble import dense
from tensorreplay.ensemble.contract import Contract
from tensorreplay.ensemble.direct import across, stands_for_sampler
from tensorreplay.ensemble.members import Member
from tensorreplay.indexes.episodes import EpisodeIndex, as_index
from tensorreplay.kernels import portable
from tensorreplay.schema import Path, Schema
from tensorreplay.schema.batches import jagged_in, take_rows
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.private_api import is_tensordict
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.labels import INDEX, RESERVED
from tensorreplay.storages.picking import Picker
from tensorreplay.views.base import SERVING
from tensorreplay.views.normalize import Normalize
from tensorreplay.views.windows import Windows, pad_path

Leaves = dict[Path, Any]


class _Late(NamedTuple):
    """Leaves with the same steps that the kernel cannot copy: decoded, resized, cast or text."""

    steps: slice | None
    source: Picker | Columns
    targets: dict[Path, Path]


class Fitted:
    """One member's way into the batch. It is good for as long as its columns are."""

    source = True
    """As of a `Direct` whose rows can be read along with those of others."""

    def __init__(self, member: Member, plan: ReadPlan, pattern: Leaves, uniform: bool) -> None:
        parts, self.uniform = plan.parts, uniform
        self._member, self._storage, self._pattern = member, parts.storage, pattern
        self._views = [view for view in parts.views if isinstance(view, Normalize)]
        self._terms: list[tuple[Normalize, Path, np.ndarray]] = []
        self._versions: list[int] = []
        self.late: list[_Late] = []
        self.table: EpisodeIndex | None = None
        self.offsets = np.zeros((1, 0), np.int64)
        steps, flags = self._plan_windows(plan)
        self._numbers = {path: at for at, path in enumerate(filter(self._is_tensor, pattern))}
        moves = {path: across().Move(at, pattern[path]) for path, at in self._numbers.items()}
        for path, own in flags.items():
            if (new := self._shared(path)) in moves:
                moves[new] = moves[new]._replace(steps=own, flags=True)
        columns = parts.source.current_columns()
        assert columns is not None
        late: dict[tuple[int, int] | None, dict[Path, Path]] = {}
        for path, leaf in zip(columns.schema.paths, columns.schema.leaves, strict=True):
            if (new := self._shared(path)) is None or new not in pattern or path[0] in RESERVED:
                continue
            at = steps.get(path)
            if leaf.dtype is None and at is None:
                self.late.append(_Late(None, columns, {path: new}))
            elif (move := self._move(path, new, at)) is not None:
                moves[new] = move
            else:
                late.setdefault(at and (at.start, at.stop), {})[path] = new
                moves.pop(new, None)
        read = {new for each in self.late for new in each.targets.values()}
        read.update(*(targets.values() for targets in late.values()))
        self.texts = [path for path in pattern.keys() - self._numbers.keys() if path not in read]
        """The keys of other members that hold no tensors."""
        self.late += [
            _Late(at and slice(*at), Picker(parts.storage, targets), targets)
            for at, targets in late.items()
        ]
        self.moves = across().Moves(list(moves.values()), self.offsets.shape[1])

    def _is_tensor(self, path: Path) -> bool:
        return isinstance(self._pattern[path], torch.Tensor)

    def _shared(self, path: Path) -> Path | None:
        return path if self._member.fit is None else self._member.fit.shared(path)

    def _plan_windows(self, plan: ReadPlan) -> tuple[dict[Path, slice], dict[Path, slice]]:
        """Join all offsets. Returns where each leaf's are among them, and those of each flag."""
        steps: dict[Path, slice] = {}
        flags: dict[Path, slice] = {}
        token = SERVING.set(plan.parts)
        try:
            for view in (view for view in plan.parts.views if isinstance(view, Windows)):
                self.table = view.table(self._storage)
                for group in view.groups(self._storage):
                    start = self.offsets.shape[1]
                    self.offsets = np.hstack([self.offsets, group.offsets])
                    own = slice(start, self.offsets.shape[1])
                    steps |= dict.fromkeys(group.picker.paths or (), own)
                    flags |= dict.fromkeys(map(pad_path, group.paths), own)
        finally:
            SERVING.reset(token)
        return steps, flags

    def _scalers(self, path: Path, dtype: torch.dtype | None) -> list[Normalize]:
        return [view for view in self._views if view.covers(view.name_of(path), dtype)]

    def _move(self, path: Path, new: Path, steps: slice | None) -> Any:
        """Return the kernel's instruction for a leaf, if each step is the start of the batch's."""
        columns = Picker(self._storage, [path]).current_columns()
        if not columns or columns.form is None or type(columns.mover) is not across().RowMover:
            return None
        column, pattern, fit = columns.column(path), self._pattern[new], self._member.fit
        views, room = self._scalers(path, column.dtype), pattern.shape[steps is not None :]
        if (
            column.dtype is not pattern.dtype
            or (steps and pattern.shape[0] != steps.stop - steps.start)
            or dense.ranked(column.shape[1:], len(room))[1:] != room[1:]
            or (fit and fit.adapter.resized(new, column[:1], 1).shape[1:] != column.shape[1:])
            or (views and (len(views) > 1 or column.dtype is not torch.float32))
        ):
            return None
        terms = None
        for view in views:
            terms = np.empty((3, *(column.shape[1:] or (1,))), np.float32)
            self._terms.append((view, view.name_of(path), terms))
        return across().Move(self._numbers[new], pattern, column, steps, terms)

    def refresh(self) -> None:
        """Follow statistics that have changed."""
        versions = [view.statistics.version for view in self._views]
        if versions != self._versions:
            for view, name, terms in self._terms:
                for own, line in zip(terms, view.terms(name, torch.float32, CPU), strict=True):
                    own[...] = line.numpy()
            self._versions = versions

    def write_late(self, out: Leaves, own: slice, anchors: np.ndarray, window: np.ndarray) -> None:
        """Write the other leaves into the member's `own` rows of `out`."""
        fit = self._member.fit
        for path in self.texts:
            out[path][own] = self._pattern[path]
        for steps, source, targets in self.late:
            slots = anchors if steps is None else np.ascontiguousarray(window[:, steps])
            if isinstance(source, Columns):
                values = {path: source.objects(path, slots) for path in targets}
            else:
                values = flatten(source.gather_shaped(slots), slots.ndim)[1]
            for path, new in targets.items():
                value, rows = values[path], out[new][own]
                if isinstance(value, torch.Tensor):
                    for view in self._scalers(path, value.dtype):
                        value = view.normalize(view.name_of(path), value)
                    value = fit.adapter.resized(new, value, slots.ndim) if fit else value
                    if value.dtype is not rows.dtype:
                        dense.promoted(new, [value, rows[:0]])
                if value.shape != rows.shape:
                    rows[...] = self._pattern[new]
                dense.put(rows, 0, value)


class Fitter:
    """Every member's `Fitted`, or None, made anew when any member's columns change.

    All its methods need the locks of all members.
    """

    def __init__(
        self,
        members: Sequence[Member],
        plans: Sequence[Reads],
        contract: Contract,
        stream: RandomStream,
        example_of: Callable[[int], Any] | None,
    ) -> None:
        """`example_of` gives some rows of the member at a place that is not read directly."""
        self._members, self._plans, self._contract = members, plans, contract
        self._stream, self._example_of = stream, example_of
        self._storages = [plan.parts.storage for plan in plans]
        self._states: list[object] = []
        self._fitted: list[Fitted | None] = []
        self._examples: dict[int, TensorDict] = {}
        self.row_bytes = 0

    def look_up(self, places: Sequence[int]) -> list[Any]:
        """Return the `Fitted` of the members at `places`, or None for those that have none."""
        states: list[object] = [storage.current_columns() for storage in self._storages]
        states += map(bool, map(len, self._storages))
        generator = self._stream.generator
        states += [stands_for_sampler(plan, generator) for plan in self._plans]
        if states != self._states:
            self._survey()
            self._states = states
        return [self._fitted[place] for place in places]

    def examples(self, drawn: Sequence[int]) -> dict[int, TensorDict]:
        """Return a batch of no rows of each member that is not among the ids `drawn`."""
        return {number: rows for number, rows in self._examples.items() if number not in drawn}

    def _survey(self) -> None:
        rows, direct = {}, []
        for place, (member, plan) in enumerate(zip(self._members, self._plans, strict=True)):
            with member.blamed():
                row: Any = self._row_of(place, plan) if len(plan.parts.storage) else None
                if is_tensordict(row) and row.ndim and len(row):
                    row = take_rows(row.exclude(*RESERVED), slice(1))
                    rows[place] = member.fit.finish(row) if member.fit else row
                    direct += [place] * (_is_direct(plan) and dense.PRESENT not in row.keys())  # noqa: SIM118
        ids = [self._members[place].id for place in rows]
        self._examples = dict(zip(ids, map(_emptied, rows.values()), strict=True))
        self._fitted = [None] * len(self._plans)
        if len(rows) == len(self._plans):
            self._contract.require_widths(list(rows.values()))
        compiled = kernels.backend_for(CPU) is not portable.BACKEND
        flat = all(row.ndim == 1 and not jagged_in(row) for row in rows.values())
        if not (compiled and direct and flat):
            return
        joined = self._contract.join(list(rows.values()), ids, {})
        root, leaves = flatten(joined, 1)
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, torch.Tensor)]
        if self._contract.adds_keys or not all(leaf.is_cpu for leaf in tensors):
            return
        self._schema, self._device = Schema(root), joined.device
        self._rows = tuple((leaf.shape, leaf.dtype) for leaf in self._schema.leaves if leaf.dtype)
        self.row_bytes = sum(leaf[0].nbytes for leaf in tensors)
        for at, place in enumerate(rows):
            plan = self._plans[place]
            if place in direct and isinstance(plan, ReadPlan):
                pattern = {path: leaves[path][at, ...] for path in self._schema.paths}
                uniform = stands_for_sampler(plan, self._stream.generator)
                self._fitted[place] = Fitted(self._members[place], plan, pattern, uniform)

    def _row_of(self, place: int, plan: Reads) -> Any:
        if not (isinstance(plan, ReadPlan) and _is_direct(plan)):
            return self._example_of and self._example_of(place)
        return plan.fetch({INDEX: as_index(plan.parts.storage, np.zeros(1, np.int64))})

    def read(
        self,
        choice: int | np.ndarray,
        ids: Sequence[int],
        parts: Sequence[Fitted],
        counts: Sequence[int],
        lengths: Sequence[int],
        lead: tuple[int, ...] | None,
    ) -> tuple[np.ndarray, np.ndarray, list[TensorDict]]:
        """Do what `read_at_once` does, for one batch of shape `lead`."""
        assert lead is not None
        owners, slots = across().choose(choice, ids, counts, lengths)
        windows, flags, at = [], [], 0
        for part, count in zip(parts, counts, strict=True):
            anchors = slots[at : (at := at + count)]
            window, held = part.table.window(anchors, part.offsets) if part.table else _NO_WINDOW
            windows.append(window)
            flags.append(held)
            part.refresh()
        leaves: list[Any] = across().allocator(lead, self._rows)()
        across().fit_across([part.moves for part in parts], counts, slots, windows, flags, leaves)
        for place, leaf in enumerate(self._schema.leaves):
            if leaf.dtype is None:
                leaves.insert(place, np.empty((*lead, *leaf.shape), object))
        out, at = dict(zip(self._schema.paths, leaves, strict=True)), 0
        if len(lead) > 1:
            out = {path: leaf.reshape(len(slots), *leaf.shape[2:]) for path, leaf in out.items()}
        for part, count, window in zip(parts, counts, windows, strict=True):
            rows = slice(at, at := at + count)
            if (part.late or part.texts) and count:
                part.write_late(out, rows, slots[rows], window)
        return owners, slots, [self._schema.build(leaves, lead, self._device)]


_NO_WINDOW = np.zeros(0, np.int64), np.zeros(0, np.bool_)


def has_fitting_views(plan: Reads) -> bool:
    """Tell whether a member has views, and only those that `Fitted` can stand for."""
    kinds = list(map(type, plan.parts.views))
    return bool(kinds) and {*kinds} <= {Windows, Normalize} and kinds.count(Windows) < 2


def _is_direct(plan: Reads) -> bool:
    parts = plan.parts
    if not isinstance(plan, ReadPlan) or (columns := parts.source.current_columns()) is None:
        return False
    own_code = any(is_overridden(parts.storage, name) for name in ("get", "__len__"))
    return (
        (not parts.views or has_fitting_views(plan))
        and not (own_code or parts.transforms.reads or parts.collate_fn or parts.rules)
        and plan.traits.trusted
        and plan.traits.dims == 1
        and columns.layout.device == CPU
    )


def _emptied(row: TensorDict) -> TensorDict:
    if jagged_in(row):
        return take_rows(row, slice(0))
    root, leaves = flatten(row, 1)
    schema = Schema(root)
    return schema.build([leaves[path][:0] for path in schema.paths], (0,), row.device)
