"""Describe a part, and all below it, as records and arrays."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import CPU, Part, RandomStream, Role
from tensorreplay.arena.random_stream import pin
from tensorreplay.checkpoint import custom, journal, names
from tensorreplay.checkpoint.encoding import Encoder, UnsavableError, dtype_name, to_json
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.checkpoint.sources import Held, Source, packed

LOCAL_ARGUMENTS = frozenset(
    {"scratch_dir", "existsok", "auto_cleanup", "generator", "delayed_init"}
    | {"service_backend", "service_backend_options", "transport", "transport_options"}
)
"""Arguments that say where or when a part is made. A checkpoint neither holds nor obeys them."""
_MOST_COUNTERS = 16


@contextlib.contextmanager
def standing_still(root: Part) -> Iterator[list[tuple[str, Any]]]:
    """Hold every lock below `root`, and yield its parts."""
    with contextlib.ExitStack() as stack:
        parts: list[tuple[str, Any]] = list(root._walk())
        for _, part in reversed(parts):
            if hasattr(type(part), "_paused"):
                stack.enter_context(part._paused())
        storages = {id(each): each for _, p in parts if (each := journal.storage_of(p)) is not None}
        for _, storage in sorted(storages.items()):
            stack.enter_context(storage._lock)
        yield list(root._walk())


class Capture:
    """The parts as they are. Arrays are live, so the caller keeps them `standing_still`.

    `add_folder` is given when saving to the disk, in `folder`.
    """

    def __init__(
        self,
        parts: list[tuple[str, Any]],
        allow_pickle: bool,
        folder: Path | None = None,
        add_folder: Callable[[Callable[[Path], Any]], Any] | None = None,
    ) -> None:
        self._numbers = {id(part): number for number, (_, part) in enumerate(parts)}
        self._encode = Encoder(allow_pickle, self._numbers)
        self._folder, self._add_folder, self._root = folder, add_folder, parts[-1][1]
        self._user_code: dict[int, int] = {}
        self._arrays: dict[str, Source] = {}
        self._extents = functools.cache(lambda number: journal.extents(parts[number][1]))
        self.owners: dict[str, tuple[Any, str]] = {}
        """The part that holds each array, and the array's name there."""
        pin([part for _, part in parts if isinstance(part, RandomStream)])
        for _, part in parts:
            if journal.storage_of(part) is not None and journal.is_index(part):
                if journal.carried(part) or id(part.storage) not in self._numbers:
                    part.catch_up()
            elif journal.is_storage(part) and getattr(part, "_adopted", None) is not None:
                part._current()  # Its owner may have swapped a leaf.
        records = [self._record(path, part) for path, part in parts]
        self._arrays[HEAP] = Held(np.frombuffer(self._encode.heap, np.uint8))
        self.image = Image(records, self._arrays)

    def _record(self, path: str, part: Any) -> Record:
        record: Record = {"path": path, "class": names.nearest_ours(part)}
        if kind := names.kind_of(part):
            record["kind"] = kind
        if names.is_ours(type(part)):
            record["args"], record["kwargs"] = self._arguments(part)
            if hasattr(type(part), "_recipe_details"):
                record["recipe"] = part._recipe_details()
        else:
            record["user_class"] = type(part).__name__
        record["parts"] = {name: self._numbers[id(child)] for name, child in part._parts().items()}
        storage = journal.storage_of(part)
        if storage is part:
            record |= {"length": part._header[journal.LENGTH], "max_size": part.max_size}
            record |= {"ndim": part.ndim, "keeps_rows_as": custom.family(part)}
        elif storage is not None and id(storage) in self._numbers:
            record["storage"] = self._numbers[id(storage)]
        record["notes"] = {name: self._encode(note) for name, note in part._arena.notes.items()}
        own_state, folders = custom.save(part, part is self._root, self._add_folder)
        if folders:
            record["folders"] = folders
        extent = None if storage is None else self._extent(storage)
        record["arrays"] = {
            name: self._array(path, part, name, extent) for name in part._arena.specs
        }
        state = part._saved_state() if hasattr(type(part), "_saved_state") else None
        for key, value in (("state", state), ("own_state", own_state)):
            if value is not None:
                record[key] = self._encode.span(to_json(self._encode(value)))
        return record

    def _extent(self, storage: Any) -> tuple[int, int]:
        number = self._numbers.get(id(storage))
        return journal.extents(storage) if number is None else self._extents(number)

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
            same = tuple(map(id, value)) if type(value) in (list, tuple) else id(value)
            number = self._user_code.setdefault(hash(same), len(self._user_code))
            shown = value if type(value) in (list, tuple) else [value]
            kinds = (getattr(each, "__name__", type(each).__name__) for each in shown)
            return {"user_code": [number, ", ".join(map(str, kinds))[:200]]}

    def _array(self, path: str, part: Any, name: str, extent: tuple[int, int] | None) -> Any:
        spec, held = part._arena.specs[name], part._arena.arrays[name]
        dtype = None if spec.dtype is None else dtype_name(spec.dtype)
        entry = {"shape": list(spec.shape), "dtype": dtype, "role": spec.role.value}
        entry["device"] = str(spec.device)
        if spec.role is Role.DERIVED:
            return entry
        if spec.role is Role.ROWS and extent is not None:
            held = held[: extent[journal.is_storage(part) and name in journal.ARRAYS]]
        entry["rows"] = len(held)
        counters = spec.role is Role.STATE and spec.dtype is torch.int64 and spec.device == CPU
        if counters and len(spec.shape) == 1 and len(held) <= _MOST_COUNTERS:
            return {**entry, "values": held.tolist()}
        key = f"{path}:{name}"
        if spec.dtype is None:
            self._arrays[key] = packed(held, self._encode.allow_pickle, self._folder)
        else:
            self._arrays[key], self.owners[key] = Held(held), (part, name)
        return {**entry, "data": key}


def arguments_of(part: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments that make a part as it is now, by name where they have one."""
    args, kwargs = part._recipe() if hasattr(type(part), "_recipe") else part._arguments
    positional = _positional(type(part))
    if len(args) <= len(positional):
        args, kwargs = (), {**dict(zip(positional, args, strict=False)), **kwargs}
    return args, {name: value for name, value in kwargs.items() if name not in LOCAL_ARGUMENTS}


@functools.cache
def _positional(kind: Any) -> list[str]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
