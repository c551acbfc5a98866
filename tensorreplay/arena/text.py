"""A column of strings: one code for each row, and a table of the distinct strings.

Code 0 is None. A code keeps its string for as long as any row has it, so no row is ever
renumbered. Strings are appended to the table. When that is full, those still in use are copied
to a new one, which takes over in a single store. A killed writer therefore spoils neither.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from tensorreplay.arena.arena import Arena
from tensorreplay.arena.memory import ArraySpec, Role
from tensorreplay.errors import LimitError

CODE = torch.int32
PREFIX = "text"
"""What the names of a table's arrays begin with."""
START, STOP, DIGEST = range(3)
"""An entry of `spans`: where a string's UTF-8 lies in `bytes`, and its hash. All 0 if free."""
GENERATION, USED, CURSOR = range(3)
"""Entry 0: the table's number, 0 until it is whole; the bytes in use; the next code to try."""
_KINDS = frozenset({str, np.str_, type(None)})
_MOST_CODES = 2**31 - 1
_ROWS_AT_ONCE = 1 << 18
_CACHED_BYTES = 1 << 24
_BYTES_PER_ENTRY = 200
_NO_TABLE = np.zeros((1, 3), np.int64), np.zeros(0, np.uint8)


def table_names(column: str) -> list[tuple[str, str]]:
    """Return the names of a column's spans and bytes, on each of the sides that take turns."""
    return [(f"{PREFIX}{side} spans {column}", f"{PREFIX}{side} bytes {column}") for side in (0, 1)]


def is_sound(column: str, specs: Mapping[str, ArraySpec]) -> bool:
    """Tell whether whatever tables a saved column has are of the right form."""
    for names in table_names(column):
        spans, data = map(specs.get, names)
        if spans is not None and data is not None:
            forms = [(spec.shape[1:], spec.dtype, spec.role) for spec in (spans, data)]
            wanted = [((3,), torch.int64, Role.STATE), ((), torch.uint8, Role.STATE)]
            if forms != wanted or not spans.shape[0]:
                return False
    return True


def drop_tables(arena: Arena, column: str, sides: tuple[int, ...] = (0, 1)) -> None:
    """Drop whatever tables a column has on these sides."""
    for side in sides:
        for name in table_names(column)[side]:
            if name in arena:
                arena.put(name, None)


def is_text(values: np.ndarray) -> bool:
    """Tell whether an array of objects has only strings and None."""
    return _KINDS.issuperset(map(type, values.ravel().tolist()))


class Staged:
    """Values that are ready to be written. Their codes stay theirs for as long as this lives."""

    __slots__ = ("__weakref__", "codes", "values")

    def __init__(self, values: np.ndarray, codes: np.ndarray) -> None:
        self.values, self.codes = values, codes


class TextColumn:
    """The array `name` of a non-tensor leaf: codes, until it gets an object that is not text."""

    def __init__(self, arena: Arena, name: str) -> None:
        self._arena, self._name, self._version = arena, name, -1
        self.array = arena.array(name)
        self.is_text = arena.specs[name].dtype is not None
        self.known: dict[str, int] = {}
        """The codes of some strings that were written lately. It is always this same dict."""
        self._staged: weakref.WeakSet[Staged] = weakref.WeakSet()
        self._texts: dict[int, str | None] = {0: None}
        self._cached = 0
        """Roughly the bytes that `known` and `_texts` take."""
        self._by_digest: dict[int, int] = {}
        self._indexed = 0
        """The cursor when `_by_digest` last caught up, or 0 if it never has."""
        self._side, (self._spans, self._bytes) = 1, _NO_TABLE

    @classmethod
    def store(cls, arena: Arena, name: str, values: np.ndarray) -> None:
        """Make a column that holds `values`."""
        arena.allocate({name: ArraySpec(values.shape, CODE, Role.ROWS)})
        column = cls(arena, name)
        column.write(slice(None), column.stage(values), len(values), slice(None))

    @property
    def kind(self) -> str:
        """What the column holds, in a word."""
        return "text" if self.is_text else "object"

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return a new array of the strings for some of `array`."""
        if self._version != self._arena.version:
            self._open()
        texts, codes = self._texts, rows.ravel().tolist()
        try:
            found = list(map(texts.__getitem__, codes))
        except KeyError:
            wanted = {code: texts.get(code) or self._decode(code) for code in set(codes)}
            found = list(map(wanted.__getitem__, codes))
        return np.fromiter(found, object, len(found)).reshape(rows.shape)

    def stage(self, values: np.ndarray) -> Staged | np.ndarray:
        """Get all that it takes to `write` an array of objects. No row's value changes."""
        if not self.is_text:
            return values
        if not is_text(values):
            self._hold_objects()
            return values
        items = values.ravel().tolist()
        if self._version != self._arena.version:
            self._open()
        codes = {item: 0 if item is None else self.known.get(item) for item in dict.fromkeys(items)}
        if None in codes.values():
            self._enter(codes)
        staged = Staged(values, np.fromiter(map(codes.__getitem__, items), np.int32, len(items)))
        self._staged.add(staged)
        return staged

    def write(self, slots: Any, staged: Staged | np.ndarray, count: int, kept: Any) -> None:
        """Write to `slots` those of `count` staged rows that are `kept`."""
        if isinstance(staged, Staged):
            staged = staged.codes if self.is_text else staged.values
        else:
            assert not self.is_text, "text must be staged before it is written"
        self.array[slots] = staged.reshape((count, *self.array.shape[1:]))[kept]

    def _open(self) -> None:
        """Find the table. That waits for its first use, as a load fills large arrays last."""
        arena, last = self._arena, self._spans
        self._side, (self._spans, self._bytes) = 1, _NO_TABLE
        for side, (spans, data) in enumerate(table_names(self._name)):
            whole = spans in arena and data in arena
            if whole and arena.array(spans)[0, GENERATION] > self._spans[0, GENERATION]:
                self._side, self._spans, self._bytes = side, arena.array(spans), arena.array(data)
        if self._spans is not last:
            self._by_digest, self._indexed = {}, 0
            self._forget()
        self._version = arena.version

    def _forget(self) -> None:
        self.known.clear()
        self._texts.clear()
        self._texts[0], self._cached = None, 0

    def _make_cache_room(self, size: int) -> None:
        if self._cached > _CACHED_BYTES:
            self._forget()
        self._cached += size + _BYTES_PER_ENTRY

    def _data(self, code: int) -> memoryview | None:
        """A slot past the stored rows may have any code, so one without a string is no error."""
        if not 0 < code < len(self._spans):
            return None
        start, stop, _ = self._spans[code].tolist()
        return self._bytes.data[start:stop] if start else None

    def _decode(self, code: int) -> str | None:
        if (data := self._data(code)) is None:
            return None
        self._make_cache_room(len(data))
        text = self._texts[code] = str(data, "utf-8", "surrogatepass")
        return text

    def _enter(self, codes: dict[Any, int | None]) -> None:
        """Fill in the missing `codes`, from the table or by adding to it."""
        self._index()
        missing, new = [text for text, code in codes.items() if code is None], []
        for text in missing:
            data = text.encode("utf-8", "surrogatepass")
            digest = xxh3_64_intdigest(data) >> 1
            code = self._by_digest.get(digest, 0)
            if (held := self._data(code)) is not None and held.tobytes() == data:
                codes[text] = code
            else:
                new.append((text, data, digest))
        size = sum(len(data) for _, data, _ in new)
        free = self._free_codes(len(new))
        if len(free) < len(new) or self._spans[0, USED] + size > len(self._bytes):
            self._sweep([code for code in codes.values() if code], len(new), size)
            self._index()
            free = self._free_codes(len(new))
        if new:
            spans, out, at = self._spans, self._bytes.data, int(self._spans[0, USED])
            spans[0, USED], spans[0, CURSOR] = at + size, free[-1] + 1
            for (text, data, digest), code in zip(new, free, strict=True):
                out[at : at + len(data)] = data
                spans[code] = at, (at := at + len(data)), digest
                codes[text] = self._by_digest[digest] = code
            self._indexed = free[-1] + 1
        for text in missing:
            self._make_cache_room(len(text))
            self.known[text] = codes[text] or 0

    def _index(self) -> None:
        """Take in the strings that other processes have added, or at first all of them."""
        cursor = int(self._spans[0, CURSOR])
        if cursor != self._indexed:
            first, last = (self._indexed, cursor) if self._indexed else (1, len(self._spans))
            codes = first + np.flatnonzero(self._spans[first:last, START])
            digests = self._spans[codes, DIGEST].tolist()
            self._by_digest.update(zip(digests, codes.tolist(), strict=True))
            self._indexed = cursor

    def _free_codes(self, count: int) -> list[int]:
        """Return the next `count` codes without a string, or as many as there are."""
        starts, free = self._spans[:, START], list[int]()
        code = max(1, int(self._spans[0, CURSOR]))
        while len(free) < count and code < len(starts):
            if not starts[code]:
                free.append(code)
            code += 1
        return free

    def _sweep(self, wanted: list[int], count: int, size: int) -> None:
        """Move the strings in use to a table with room for `count` more, of `size` bytes in all."""
        arena, old, data = self._arena, self._spans, self._bytes.data
        users = [self.array, np.array(wanted, np.int32), *(each.codes for each in self._staged)]
        used = np.zeros(len(old) + 1, bool)
        for codes in (*users, *arena.overwritten(self._name)) if len(old) > 1 else ():
            for start in range(0, len(codes), _ROWS_AT_ONCE):
                used[codes[start : start + _ROWS_AT_ONCE].clip(0, len(old))] = True
        live = 1 + np.flatnonzero(used[1:-1] & (old[1:, START] != 0))
        starts, stops = old[live, START], old[live, STOP]
        ends = np.append(1, stops - starts).cumsum()
        # The spare room pays for the next sweep, which reads every row's code.
        entries = max(2 * (len(live) + count), live.max(initial=0)) + 32 + self.array.size // 256
        if len(live) + count >= _MOST_CODES:
            raise LimitError(f"{self._name} would hold more than 2^31 distinct strings")
        side = 1 - self._side
        spans_name, bytes_name = table_names(self._name)[side]
        room = 2 * (int(ends[-1]) + size) + 1024 + self.array.size // 8
        drop_tables(arena, self._name, (side,))
        arena.allocate(
            {
                spans_name: ArraySpec((min(int(entries), _MOST_CODES), 3), torch.int64),
                bytes_name: ArraySpec((room,), torch.uint8),
            }
        )
        spans, out = arena.array(spans_name), arena.array(bytes_name).data
        for start, stop, end in np.stack([starts, stops, ends[1:]], 1).tolist():
            out[end - (stop - start) : end] = data[start:stop]
        spans[live] = np.stack([ends[:-1], ends[1:], old[live, DIGEST]], 1)
        spans[0, USED], spans[0, CURSOR] = ends[-1], 1
        self.known.clear()
        spans[0, GENERATION] = old[0, GENERATION] + 1
        drop_tables(arena, self._name, (1 - side,))
        self._open()

    def _hold_objects(self) -> None:
        """Replace the codes with the objects themselves. A shared arena refuses."""
        arena, name = self._arena, self._name
        specs = {name: arena.specs[name]._replace(dtype=None)}
        arena.memory.check_specs(specs)
        filled = np.nonzero(self.array)
        values = self.read(self.array[filled])
        arena.allocate(specs)
        self.array, self.is_text = arena.array(name), False
        self.array[filled] = values
        drop_tables(arena, name)
        self._open()
