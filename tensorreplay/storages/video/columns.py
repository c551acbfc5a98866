"""Columns that hold references to frames, and are read as the frames."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, Arena, ArraySpec, Role
from tensorreplay.arena.limits import free_ram
from tensorreplay.arena.memory import refuse_past
from tensorreplay.checkpoint.journal import VIDEO
from tensorreplay.errors import SchemaError
from tensorreplay.journal import LENGTH
from tensorreplay.schema import Branch, Leaf, Path, Schema, show_key
from tensorreplay.schema.tree import Node
from tensorreplay.storages.columns import Columns, Layout
from tensorreplay.storages.video.decoding import Videos

_FILES = "video_files"
"""An array of JSON, as there may be more files than a note has room for."""
_LARGE_READ = 1 << 28


def refer(arena: Arena, videos: Videos, sizes: Mapping[Path, Sequence[int]]) -> None:
    """Have some columns of references be read as frames of these sizes from now on."""
    layout: Layout = arena.notes["layout"]
    columns = Columns(arena)
    for path in sizes:
        if not (columns.holds(path) and _is_references(columns.column(path))):
            raise SchemaError(
                f"{show_key(path)} has to reach the storage unchanged, to be decoded on demand"
            )
    note = {"keys": list(sizes), "folder": videos.folder, "tolerance": videos.tolerance}
    frames = {path: Leaf(torch.uint8, (3, *size)) for path, size in sizes.items()}
    listed = np.frombuffer(json.dumps(videos.files).encode(), np.uint8)
    arena.allocate({_FILES: ArraySpec(listed.shape, torch.uint8, Role.STATE)})
    arena.array(_FILES)[:] = listed
    arena.note("layout", layout._replace(root=_with_leaves(layout.root, frames, ())))
    arena.note(VIDEO, json.dumps(note))


def _is_references(column: torch.Tensor) -> bool:
    return column.dtype == torch.int64 and column.shape[1:] == (2,)


def _with_leaves(node: Node, leaves: Mapping[Path, Leaf], path: Path) -> Node:
    if not isinstance(node, Branch):
        return leaves.get(path, node)
    pairs = zip(node.keys, node.children, strict=True)
    return node._replace(children=tuple(_with_leaves(c, leaves, (*path, k)) for k, c in pairs))


def _along(node: Node, path: Path) -> Node:
    if not (path and isinstance(node, Branch)):
        return node
    pairs = zip(node.keys, node.children, strict=True)
    kept = {key: _along(child, path[1:]) for key, child in pairs if key == path[0]}
    return node._replace(keys=tuple(kept), children=tuple(kept.values()))


class VideoColumns(Columns):
    """The layout describes the frames. Other keys can be edited, but no row can be written."""

    def __init__(self, arena: Arena, layout: Layout | None = None) -> None:
        super().__init__(arena, layout=layout)
        self._note = json.loads(arena.notes[VIDEO])
        leaves = dict(zip(self.schema.paths, self.schema.leaves, strict=True))
        paths = (path for path in map(tuple, self._note["keys"]) if path in leaves)
        self._shapes = {path: leaves[path].shape for path in paths}
        self._build = self._with_frames
        self.form, self.is_flat = None, False
        self.row_bytes += sum(map(math.prod, self._shapes.values()))

    @functools.cached_property
    def videos(self) -> Videos:
        """The files that the references lead to."""
        files = json.loads(self._arena.array(_FILES).tobytes())
        return Videos(self._note["folder"], files, self._note["tolerance"])

    def move(self, folder: str) -> None:
        """Look for the files below another folder, once the storage has made its columns anew."""
        self._arena.note(VIDEO, json.dumps({**self._note, "folder": folder}))

    def pruned(self, root: Node) -> Columns:
        if self._shapes.keys().isdisjoint(Schema(root).paths):
            return super().pruned(root)
        some = VideoColumns(self._arena, self.layout._replace(root=root))
        some.videos = self.videos
        some._objects = {path: self._objects[path] for path in some._objects}
        return some

    def only(self, path: Path) -> Columns:
        """Return columns for reading one key, or the keys below it."""
        return self.pruned(_along(self.layout.root, path))

    def _with_frames(
        self, leaves: list[Any], lead: tuple[int, ...], device: torch.device | None
    ) -> Any:
        for path in self._shapes:
            leaves[self._places[path]] = self._frames(path, leaves[self._places[path]])
        return self.schema.build(leaves, lead, device)

    def _frames(self, path: Path, references: torch.Tensor) -> torch.Tensor:
        shape, flat = self._shapes[path], references.reshape(-1, 2).numpy(force=True)
        if (needed := len(flat) * math.prod(shape)) > _LARGE_READ:
            refuse_past(free_ram(), needed, "RAM", "Read fewer rows, or fewer keys.")
        frames = self.videos.frames(flat, shape[1:]).view(*references.shape[:-1], *shape)
        return frames if references.device == CPU else frames.to(references.device)

    def stage(self, leaves: Any, slots: np.ndarray, kept: np.ndarray | None, ring: bool) -> Any:
        if not isinstance(leaves, dict) or leaves.keys() & self._shapes.keys():
            raise SchemaError(
                f"{', '.join(map(show_key, self._shapes))} stays in video files, so it cannot be "
                "written, and nor can whole rows. Write to another member of an ensemble, or "
                "import with video='decode'."
            )
        return super().stage(leaves, slots, kept, ring)

    def column(self, path: Path) -> torch.Tensor:
        """Like `Columns.column`, but frames are a copy, and only of the stored rows."""
        if path in self._shapes:
            return self.take(path, torch.arange(self._arena.array("header")[LENGTH], device="cpu"))
        return super().column(path)

    def take(self, path: Path, slots: torch.Tensor) -> torch.Tensor:
        stored = super().take(path, slots)
        return self._frames(path, stored) if path in self._shapes else stored
