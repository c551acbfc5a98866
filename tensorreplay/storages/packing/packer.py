"""Between a row's leaves as they are written and read, and as their columns hold them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import CPU, Arena, ArraySpec, Role
from tensorreplay.arena.dtypes import to_array, to_tensor
from tensorreplay.checkpoint.journal import column_name
from tensorreplay.errors import SchemaError
from tensorreplay.journal import LENGTH, Journal
from tensorreplay.schema import Leaf, Path, Schema, show_key
from tensorreplay.schema.ragged import Ragged
from tensorreplay.schema.tree import Node
from tensorreplay.storages.columns import Columns, Layout, missing_arrays
from tensorreplay.storages.packing.codecs import DEFAULT_CODEC, check_narrower, narrowed
from tensorreplay.storages.packing.group import Group, Links, Staged, missing_key, packed_name
from tensorreplay.storages.packing.options import NOTE, Options, Overlap
from tensorreplay.storages.ragged.ring import SPAN, Ring, ring_specs
from tensorreplay.storages.ragged.room import Fitted, Room

LARGE_LEAF = 256
"""The bytes a row from which `compress=True` takes a leaf."""


class Packed(NamedTuple):
    """A write that has passed every check, has room in the pools, and has changed no row yet."""

    leaves: dict[Path, Any]
    """In their stored dtypes."""
    stages: list[tuple[Group, Links | None, Staged]]
    slots: np.ndarray
    kept: slice | np.ndarray
    fitted: Fitted | None
    """The ragged leaves, if it has any."""


class Packer:
    """The packing of one layout. Making it checks the options against that, and changes nothing."""

    def __init__(self, arena: Arena, layout: Layout, journal: Journal) -> None:
        self._arena, self._layout, self._journal = arena, layout, journal
        schema = Schema(layout.root)
        options = Options.from_note(arena.notes[NOTE])
        written = dict(zip(schema.paths, schema.leaves, strict=True))
        _check_options(options, written, layout.device)
        self._dtypes = {
            path: (written[path].dtype, dtype)
            for path, dtype in options.dtypes.items()
            if path in written and dtype is not written[path].dtype
        }
        stored = written | {p: written[p]._replace(dtype=d) for p, (_, d) in self._dtypes.items()}
        self._rooms = {path: room for path, room in options.ragged.items() if path in written}
        self._stored, self._read_as = stored, {path: written[path].dtype for path in self._rooms}
        compressed = options.compress
        if isinstance(compressed, bool):
            large = (path for path, leaf in stored.items() if _bytes(leaf) >= LARGE_LEAF)
            compressed = dict.fromkeys(large, DEFAULT_CODEC)
        shared = {path for overlap in options.overlaps for path in overlap.paths}
        alone = [Overlap(path, None) for path in compressed if path not in shared]
        rows = math.prod(layout.grid)
        self.groups = [
            Group(arena, overlap, stored, rows, compressed.get(overlap.key))
            for overlap in (*options.overlaps, *alone)
            if _bytes(stored[overlap.key])
        ]
        self._group_of = {path: group for group in self.groups for path in group.paths}
        self._forms = {path: stored[path] for path in self._dtypes}
        """The columns that are not their leaves."""
        for path, group in self._group_of.items():
            self._forms[path] = Leaf(group.pool.id_dtype, (group.depth,))
        self._forms.update(dict.fromkeys(self._rooms, SPAN))
        self.row_bytes = sum(map(_bytes, schema.leaves)) + sum(
            _bytes(Leaf(written[path].dtype, (-(-room // rows), *written[path].shape[1:])))
            for path, room in self._rooms.items()
        )

    @functools.cached_property
    def room(self) -> Room:
        """The ragged keys' elements, once their arrays exist."""
        arena, rooms = self._arena, self._rooms.items()
        rings = {path: Ring(arena, path, arena.array(self.name(path)), n) for path, n in rooms}
        return Room(self._journal, rings)

    def _column_specs(self) -> dict[str, ArraySpec]:
        """Return every array whose form the layout and the options fix."""
        specs, rows = missing_arrays(Arena(), self._layout), math.prod(self._layout.grid)
        for path, (dtype, shape) in self._forms.items():
            del specs[column_name(path)]
            device = CPU if path in self._rooms else self._layout.device
            specs[packed_name(path)] = ArraySpec((rows, *shape), dtype, Role.ROWS, device)
        for path, room in self._rooms.items():
            specs |= ring_specs(path, self._stored[path], room, self._layout.device)
        return specs

    def check_arrays(self) -> None:
        """Refuse loaded arrays that are not as the layout says, as kernels go by that."""
        for name, spec in self._column_specs().items():
            found = self._arena.specs[name]
            if found[:3] != spec[:3] and (found.dtype, found.shape) != (None, spec.shape):
                raise SchemaError(f"{name} is not as described")

    def is_packed(self, path: Path) -> bool:
        """Tell whether a leaf's column holds anything but the leaf itself."""
        return path in self._forms

    def name(self, path: Path) -> str:
        """Return the name of a leaf's column in the arena."""
        return packed_name(path) if path in self._forms else column_name(path)

    def partners(self, path: Path) -> tuple[Path, ...]:
        """Return the leaves that can only be written together with this one, itself included."""
        return self._group_of[path].paths if path in self._group_of else (path,)

    def missing_arrays(self) -> dict[str, ArraySpec]:
        """Return the columns that the arena lacks, having checked that their frames will fit."""
        arena = self._arena
        specs = {name: spec for name, spec in self._column_specs().items() if name not in arena}
        pools = [group.pool for group in self.groups if packed_name(group.paths[0]) in specs]
        if pools:
            frames = sum(pool.expected * pool.frame_bytes for pool in pools)
            arena.memory.check_room(frames + sum(spec.nbytes for spec in specs.values()))
        return specs

    def inherit(self, other: Packer) -> None:
        """Go on with the unfinished episodes that the packer of an earlier layout knows."""
        for old in other.groups:
            new = self._group_of.get(old.paths[0])
            if new is not None and new.succession is not None and old.succession is not None:
                new.succession.inherit(old.succession)

    def stage(
        self,
        leaves: dict[Path, Any],
        slots: np.ndarray,
        kept: slice | np.ndarray,
        ring: bool,
        new: bool,
    ) -> Packed:
        """Check rows for `slots`, and make room for those that are `kept`.

        Unless the rows are `new`, `leaves` may be some of a row's, with all their partners.
        """
        stored = dict(leaves)
        for path, (_, dtype) in self._dtypes.items():
            if type(rows := leaves.get(path)) is Ragged:
                stored[path] = rows.holding(narrowed(rows.values, dtype, path))
            elif rows is not None:
                stored[path] = narrowed(rows, dtype, path)
        ragged = {path: stored[path] for path in self._rooms if path in leaves}
        fitted = self.room.fit(ragged, slots, kept, new) if ragged else None
        width, groups = math.prod(self._layout.grid[1:]), self.groups
        plans = [(g, g.plan(stored, slots, width, ring)) for g in groups if g.paths[0] in leaves]
        stages = [
            (group, plan.links, group.stage(plan, slots[kept], kept)) for group, plan in plans
        ]
        return Packed(stored, stages, slots, kept, fitted)

    def commit(self, packed: Packed) -> dict[Path, Any]:
        """Store a write's frames, and return what its columns must now be given."""
        leaves, stages, slots, kept, fitted = packed
        for path, spans in self.room.store(fitted).items() if fitted else ():
            every = np.zeros((len(slots), *SPAN.shape), np.int64)
            every[kept], leaves[path] = spans, torch.from_numpy(every)
        for group, links, staged in stages:
            leaves.update(zip(group.paths, group.commit(staged, len(slots), kept), strict=True))
            if group.succession is not None:
                group.succession.advance(links, slots, len(slots) - len(staged.table))
        return leaves

    def reset(self, length: int) -> None:
        """Free the frames that the first `length` rows do not hold, and forget all episodes."""
        for group in self.groups:
            group.recount(length)
        self.forget_episodes()

    def forget_episodes(self) -> None:
        """Let each environment's next step begin anywhere."""
        for group in self.groups:
            if group.succession is not None:
                group.succession.clear()

    def unpacked(self, path: Path, stored: torch.Tensor) -> torch.Tensor:
        """Return one leaf, given rows of its column."""
        if path in self._rooms:
            return self.room.read({path: stored}, self._read_as)[path]
        if path in self._group_of:
            (stored,) = self._group_of[path].decode([stored])
        return stored.to(self._dtypes[path][0]) if path in self._dtypes else stored

    def builder(self, schema: Schema) -> Callable[..., Any]:
        """Return `schema.build` for rows of the columns. `schema` may lack some leaves."""
        places = {path: place for place, path in enumerate(schema.paths)}
        groups = [
            (g, at) for g in self.groups if (at := [places[p] for p in g.paths if p in places])
        ]
        ragged = {path: places[path] for path in self._rooms if path in places}
        narrow = [(places[p], d[0]) for p, d in self._dtypes.items() if p in places.keys() - ragged]

        def build(leaves: list[Any], lead: tuple[int, ...], device: torch.device | None) -> Any:
            for group, at in groups:
                for place, leaf in zip(at, group.decode([leaves[n] for n in at]), strict=True):
                    leaves[place] = leaf
            for place, dtype in narrow:
                leaves[place] = leaves[place].to(dtype)
            if ragged:
                spans = {path: leaves[place] for path, place in ragged.items()}
                for path, leaf in self.room.read(spans, self._read_as).items():
                    leaves[ragged[path]] = leaf
            return schema.build(leaves, lead, device)

        return build


def _bytes(leaf: Leaf) -> int:
    return (
        0 if leaf.dtype is None or leaf.is_ragged else math.prod(leaf.shape) * leaf.dtype.itemsize
    )


def _check_options(options: Options, leaves: dict[Path, Leaf], device: torch.device) -> None:
    check_device(options, device)
    dtypes = {path: leaf.dtype for path, leaf in leaves.items() if leaf.dtype is not None}
    named = {
        "deduplicate": [path for overlap in options.overlaps for path in overlap.paths],
        "compress": [] if isinstance(options.compress, bool) else list(options.compress),
        "dtypes": [path for path in options.dtypes if path in leaves or path not in options.ragged],
    }
    for argument, paths in named.items():
        for path in paths:
            if path not in dtypes:
                raise missing_key(path, argument, list(dtypes))
    for path in named["dtypes"]:
        check_narrower(dtypes[path], options.dtypes[path], path)
    for path, leaf in leaves.items():
        if leaf.is_ragged != (path in options.ragged) or (leaf.is_ragged and leaf.dtype is None):
            raise SchemaError(f"{show_key(path)} is not as ragged= says")
    for overlap in options.overlaps:
        first, last = leaves[overlap.key], leaves[overlap.paths[-1]]
        if first != last:
            raise SchemaError(
                f"{show_key(overlap.key)} is {first.dtype}{list(first.shape)} and its next key "
                f"is {last.dtype}{list(last.shape)}, so they cannot be deduplicated"
            )


def check_device(options: Options, device: torch.device) -> None:
    """Refuse pools anywhere but on the host."""
    if options.pooled and device != CPU:
        raise ValueError(
            f"deduplicated and compressed rows are kept on the CPU, not on {device}. "
            "Move samples with rb.append_transform(ToDevice(device))."
        )


class PackedColumns(Columns):
    """Writes take a `Packed`, from the packer. Packed leaves are read as copies."""

    def __init__(self, arena: Arena, journal: Journal, earlier: Packer | None) -> None:
        self._header = arena.array("header")
        self.packer = Packer(arena, arena.notes["layout"], journal)
        if earlier is not None:
            self.packer.inherit(earlier)
        super().__init__(arena, self.packer.name)
        self._build = self.packer.builder(self.schema)
        self.form, self.is_flat, self.row_bytes = None, False, self.packer.row_bytes

    def pruned(self, root: Node) -> Columns:
        some = super().pruned(root)
        vars(some)["_build"] = self.packer.builder(some.schema)
        some.form, some.is_flat = None, False
        return some

    def stage(self, leaves: Any, slots: np.ndarray, kept: np.ndarray | None, ring: bool) -> Packed:
        leaves = super().stage(leaves, slots, kept, ring)
        new = not isinstance(leaves, dict)
        if not new:  # Keys that share frames are written together.
            index, partners = torch.from_numpy(np.ascontiguousarray(slots)), self.packer.partners
            others = {other for path in leaves for other in partners(path)} - leaves.keys()
            leaves = {**leaves, **{path: self.take(path, index) for path in others}}
        else:
            leaves = dict(zip(self.schema.paths, leaves, strict=True))
        return self.packer.stage(leaves, slots, slice(None) if kept is None else kept, ring, new)

    def settle(self, leaves: Any) -> None:
        if leaves.fitted is not None:
            self.packer.room.settle(leaves.fitted)

    def write_ring(self, start: int, count: int, leaves: Any) -> None:
        super().write_ring(start, count, list(self.packer.commit(leaves).values()))

    def scatter(self, slots: np.ndarray, leaves: Any, kept: np.ndarray | None) -> None:
        super().scatter(slots, list(self.packer.commit(leaves).values()), kept)

    def arrays_of(self, paths: Iterable[Path]) -> tuple[str, ...]:
        return super().arrays_of(other for path in paths for other in self.packer.partners(path))

    def write_keys(self, rows: Any, slots: np.ndarray) -> None:
        super().write_keys(self.packer.commit(rows), slots)

    def live_numbers(self, path: Path) -> np.ndarray | None:
        return None if self.packer.is_packed(path) else super().live_numbers(path)

    def key_view(self, path: Path, shape: tuple[int, ...]) -> torch.Tensor:
        """Return one leaf of the stored rows, which fill `shape`, without reading the others."""
        rows = self.column(path)
        if rows.is_nested:
            return rows
        rows = rows[: self._header[LENGTH]]
        if rows.is_cpu:  # A tensor of its own, so that the caller cannot move the column's memory.
            rows = to_tensor(to_array(rows), rows.dtype)
        return rows.view((*shape, *rows.shape[1:]))

    def column(self, path: Path) -> torch.Tensor:
        """Like `Columns.column`, but a packed leaf is a copy, and only of the stored rows."""
        if self.packer.is_packed(path):
            return self.take(path, torch.arange(self._header[LENGTH], device="cpu"))
        return super().column(path)

    def take(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        return self.packer.unpacked(path, super().take(path, slots))
