"""Describe a part, and all below it, as records and arrays."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorreplay.arena import ArraySpec, Part, RandomStream, Role, locks, text
from tensorreplay.checkpoint import arenas, checkpointers, compaction, journal, names, settings
from tensorreplay.checkpoint.checkpointers import Compacting, hooks_of
from tensorreplay.checkpoint.encoding import Encoder, UnsavableError, dtype_name, to_json
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.checkpoint.references import REFERENCE, Reference
from tensorreplay.checkpoint.sources import Held, Source, packed
from tensorreplay.checks import is_ours
from tensorreplay.journal import LENGTH

LOCAL_ARGUMENTS = frozenset(
    {"scratch_dir", "existsok", "auto_cleanup", "generator", "delayed_init"}
    | {"service_backend", "service_backend_options", "transport", "transport_options"}
)
"""Arguments that say where or when a part is made. A checkpoint neither holds nor obeys them."""
_MOST_VALUES = 64
"""How many numbers an array may have to stand in the manifest itself."""
Parts = list[tuple[str, Any]]


@contextlib.contextmanager
def standing_still(root: Part) -> Iterator[Parts]:
    """Hold every lock below `root`, and yield its parts."""
    with contextlib.ExitStack() as stack:
        parts: Parts = list(root._walk())
        for _, part in reversed(parts):
            stack.enter_context(part._paused())
        storages = (journal.storage_of(part) for _, part in parts)
        stack.enter_context(locks.Held({id(s): s for s in storages if s is not None}.values()))
        parts = list(root._walk())
        for storage in (part for _, part in parts if journal.is_storage(part)):
            storage.current_columns()  # The user may have swapped or moved a leaf.
        yield parts


class Live(NamedTuple):
    """An array that is saved, cut to the `rows` that count."""

    key: str
    part: Any
    name: str
    spec: ArraySpec
    rows: Any


def live_arrays(parts: Parts, referred: Collection[int]) -> Iterator[Live]:
    """Yield the arrays that cannot be worked out again. Of `referred` storages, only the marks."""
    extents: dict[int, tuple[int, int]] = {}
    for path, part in parts:
        storage = journal.storage_of(part)
        specs = part._arena.specs
        for name, spec in (journal.marks_in(specs) if id(part) in referred else specs).items():
            if spec.role is Role.DERIVED or (storage is part and name == journal.LOG):
                continue
            rows = part._arena.arrays[name]
            if spec.role is Role.ROWS and storage is not None:
                if id(storage) not in extents:
                    extents[id(storage)] = journal.extents(storage)
                rows = rows[: extents[id(storage)][storage is part and name in journal.ARRAYS]]
            yield Live(f"{path}:{name}", part, name, spec, rows)


class Capture:
    """The parts as they are. Those `arrays` that have `owners` are live.

    `add_folder` is given when saving to the disk, in `folder`.
    """

    def __init__(
        self,
        parts: Parts,
        allow_pickle: bool,
        referred: Mapping[int, Reference],
        folder: Path | None = None,
        add_folder: Callable[[Callable[[Path], Any]], Any] | None = None,
    ) -> None:
        self._numbers = {id(part): number for number, (_, part) in enumerate(parts)}
        self._encode = Encoder(allow_pickle, self._numbers)
        self._folder, self._add_folder, self._root = folder, add_folder, parts[-1][1]
        self._referred = referred
        self._user_code: dict[Any, tuple[int, Any]] = {}
        self._objects: dict[str, np.ndarray] = {}
        self.arrays: dict[str, Source] = {}
        self.owners: dict[str, tuple[Any, str]] = {}
        """The part that holds each live array, and the array's name there."""
        self.successions: list[compaction.Succession] = []
        RandomStream.pin([part for _, part in parts if isinstance(part, RandomStream)])
        for _, part in parts:
            if journal.is_index(part):
                arenas.prepare(part)
        # A part comes after its own parts, so going backwards meets a mention before the part.
        self.records = [self._record(path, part) for path, part in reversed(parts)][::-1]
        for live in live_arrays(parts, referred):
            record = self.records[self._numbers[id(live.part)]]
            replaced = "hooked" in record and live.name.startswith(journal.COLUMN_PREFIX)
            if not ("hooked" in record and live.name.startswith(text.PREFIX)):
                record["arrays"][live.name] = self._array(live, replaced)
        for (_, part), record in zip(parts, self.records, strict=True):
            if folder is not None and journal.is_storage(part):
                self._plan_compaction(part, record)
        self.arrays[HEAP] = Held(np.frombuffer(self._encode.heap, np.uint8))

    def packed_objects(self) -> dict[str, Source]:
        """Return the rows that are Python objects, as bytes. This needs no lock."""
        allow_pickle = self._encode.allow_pickle
        return {
            key: packed(rows, allow_pickle, self._folder) for key, rows in self._objects.items()
        }

    def image(self) -> Image:
        """Return the whole checkpoint, which is live."""
        return Image(self.records, self.arrays | self.packed_objects())

    def _record(self, path: str, part: Any) -> Record:
        record: Record = {"path": path, "class": names.nearest_ours(part)}
        if kind := names.kind_of(part):
            record["kind"] = kind
        if not is_ours(type(part)):
            record["user_class"] = type(part).__name__
        elif kind or part is self._root or self._numbers[id(part)] in self._encode.mentioned:
            record["args"], record["kwargs"] = self._arguments(part)
            if (details := part._recipe_details()) is not None:
                record["recipe"] = details
        record["parts"] = {name: self._numbers[id(child)] for name, child in part._parts().items()}
        if first := settings.first_of(part):
            record["settings"] = settings.spelled(first)
        if id(part) in self._referred:
            record[REFERENCE] = self._referred[id(part)].entry(self._folder)
        storage, values = journal.storage_of(part), {}
        if storage is part:
            record |= {"length": part.journal.header[LENGTH], "max_size": part.max_size}
            record |= {"ndim": part.ndim, "keeps_rows_as": part.keeps_rows_as}
            if record["keeps_rows_as"] == journal.PACKED:
                record["whole_chains"] = True
            if self._folder is not None:
                values["hooked"] = checkpointers.on_save(part, self._folder)
                if any(hooks_of(part, saving=False)):
                    record["load_hooks"] = True
        elif storage is not None and id(storage) in self._numbers:
            record["storage"] = self._numbers[id(storage)]
        notes = {} if journal.is_index(part) else part._arena.notes
        record["notes"] = {name: self._encode(note) for name, note in notes.items()}
        record["arrays"] = {}
        values["own_state"], folders = checkpointers.save(
            part, part is self._root, self._add_folder
        )
        if folders:
            record["folders"] = folders
        values["state"] = part._saved_state()
        for key, value in values.items():
            if value is not None:
                record[key] = self._encode.span(to_json(self._encode(value)))
        return record

    def _arguments(self, part: Any) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = arguments_of(part)
        return (
            [self._argument(value) for value in args],
            {name: self._argument(value) for name, value in kwargs.items()},
        )

    def _argument(self, value: Any) -> Any:
        """Encode an argument, or leave a gap that the user has to fill on loading."""
        try:
            with self._encode.without_user_code():
                return self._encode(value)
        except UnsavableError:
            shown = value if type(value) in (list, tuple) else [value]
            same = tuple(map(id, shown))  # The value is kept, so that no other gets its id.
            number = self._user_code.setdefault(same, (len(self._user_code), value))[0]
            kinds = (getattr(each, "__name__", type(each).__name__) for each in shown)
            return {"user_code": [number, ", ".join(map(str, kinds))[:200]]}

    def _array(self, live: Live, replaced: bool) -> Any:
        key, part, name, spec, rows = live
        dtype = None if spec.dtype is None else dtype_name(spec.dtype)
        entry: dict[str, Any] = {"shape": list(spec.shape), "dtype": dtype, "role": spec.role.value}
        entry |= {"device": str(spec.device), "rows": len(rows)}
        if replaced:
            return entry
        few = spec.role is Role.STATE and math.prod(spec.shape) <= _MOST_VALUES
        if few and spec.dtype in (torch.int64, torch.float64):
            values = rows.reshape(-1).tolist()
            if all(map(math.isfinite, values)):
                return {**entry, "values": values}
        if spec.dtype is not None:
            self.arrays[key], self.owners[key] = Held(rows), (part, name)
        elif spec.role is Role.ROWS:  # A write replaces a row's object, and never edits it.
            self._objects[key] = rows.copy()
        else:
            self.arrays[key] = packed(rows, self._encode.allow_pickle, self._folder)
        return {**entry, "data": key}

    def _plan_compaction(self, storage: Any, record: Record) -> None:
        asked = [hook for hook in storage.checkpointer._save_hooks if isinstance(hook, Compacting)]
        if asked:
            record["compact_but"] = asked[-1].spared
        if asked and record["length"] and REFERENCE not in record:
            layout, spared = storage._arena.notes["layout"], asked[-1].spared
            self.successions += compaction.successions(record["arrays"], layout, spared)


def arguments_of(part: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments that make a part as it is now, by name where they have one."""
    args, kwargs = part._recipe()
    args, kwargs = tuple(map(_plain, args)), {name: _plain(each) for name, each in kwargs.items()}
    kind: Any = type(part)
    positional = _positional(kind)
    if len(args) <= len(positional):
        args, kwargs = (), {**dict(zip(positional, args, strict=False)), **kwargs}
    return args, {name: value for name, value in kwargs.items() if name not in LOCAL_ARGUMENTS}


def _plain(value: Any) -> Any:
    """Return a Hydra config's container as a dict or a list."""
    if not type(value).__module__.startswith("omegaconf."):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(entry) for name, entry in value.items()}
    return list(map(_plain, value))


@functools.cache
def _positional(kind: Any) -> list[str]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
