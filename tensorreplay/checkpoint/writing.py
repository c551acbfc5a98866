"""Write a checkpoint into a folder, so that a crash at any moment leaves a whole one.

No file is ever changed. New ones get new names and are synced, then the manifest is replaced
in one rename, and only then are the files that it no longer names deleted.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.checkpoint import arrays, image, reading
from tensorreplay.checkpoint.arrays import CHECKSUM, FILE_NAME, LENGTH, Layer, Stored
from tensorreplay.checkpoint.disk import locked, sync
from tensorreplay.checkpoint.encoding import to_json
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.image import FORMAT, Record
from tensorreplay.checkpoint.reading import MANIFEST, TABLE_DTYPE
from tensorreplay.checkpoint.sources import BYTE, Source, checksums
from tensorreplay.errors import LimitError, explaining_descriptors
from tensorreplay.interrupts import interruptible, poll
from tensorreplay.schema.streams import current_streams, run_on

_PIECE = 1 << 20
_MOST_BLOCKS = 1 << 17
_LARGE = 1 << 25
"""From this size on, blocks are large enough for xxhash to release the GIL, and threads help."""
_MOST_THREADS = 4
_AT_ONCE = 1 << 29
"""How many bytes are summed between two looks for Ctrl-C."""


class Draft:
    """A checkpoint being written. Until `commit`, the folder's last one is what loads."""

    def __init__(self, folder: Path, full: bool) -> None:
        self.folder = folder
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count()
        self._made: list[Path] = []
        self._arrays: dict[str, Stored] = {}
        self._previous: dict[str, Any] = {}
        self._committed = False
        try:
            last = reading.read(folder)
        except CheckpointError:
            pass
        else:
            # A check ends at the first damage that it finds, so one suspect file condemns all.
            stored = [each for each in last.arrays.values() if isinstance(each, Stored)]
            if not (full or any(layer.is_suspect for each in stored for layer in each.layers)):
                self._previous = last.arrays
            self._sweep(last.parts, last.arrays, keep_tables=True)

    def add(self, name: str, source: Source) -> None:
        """Write what the last checkpoint lacks of an array, or what this draft does."""
        old = self._arrays.get(name) or self._previous.get(name)
        block = _block_for(source.nbytes)
        changed = _changed_blocks(old, source) if old is None or old.block == block else None
        if old is None or changed is None:
            numbers = np.arange(-(-source.nbytes // block))
            layers = [self._write(name, source, block, numbers, whole=True)]
        else:
            kept = np.ones(len(old.owners), bool)
            kept[changed[changed < len(kept)]] = False
            needed = {0, *np.unique(old.owners[kept]).tolist()}
            layers = [layer for number, layer in enumerate(old.layers) if number in needed]
            if len(changed):
                layers.append(self._write(name, source, block, changed, whole=False))
        self._arrays[name] = Stored(source.shape, source.dtype, block, layers)

    def add_folder(self, fill: Callable[[Path], Any]) -> dict[str, Any]:
        """Have a user's own `dumps` fill a subfolder, and return its entry for the manifest."""
        folder = self._new("own", "")
        folder.mkdir()
        with interruptible():
            fill(folder)
        found = sorted(folder.rglob("*"))
        self._made += found
        files = {
            path.relative_to(folder).as_posix(): reading.file_checksum(path)
            for path in found
            if not path.is_dir()
        }
        return {"name": folder.name, "files": files}

    def commit(self, parts: list[Record]) -> None:
        """Make this the folder's checkpoint."""
        entries, table = _describe(self._arrays)
        table_path = self._new("blocks")
        table_path.write_bytes(arrays.npy_header(table.shape, TABLE_DTYPE) + table.tobytes())
        blocks = {
            "name": table_path.name,
            "count": len(table),
            "checksum": reading.file_checksum(table_path),
        }
        manifest: dict[str, Any] = {"format": FORMAT, "version": image.VERSION, "checksum": ""}
        manifest |= {"parts": parts, "arrays": entries, "blocks": blocks}
        manifest["checksum"] = reading.manifest_checksum(manifest)
        text = to_json(manifest)
        if len(text) > reading.MAX_MANIFEST:
            raise LimitError(f"the manifest would take {len(text)} bytes, past the limit of 16 MB")
        pending = self._new("manifest", "")
        pending.write_bytes(text)
        for path in (*self._made, self.folder):
            poll()
            sync(path)
        os.replace(pending, self.folder / MANIFEST)
        self._committed = True
        sync(self.folder)
        self._sweep(parts, self._arrays, table_path.name)

    def abandon(self) -> None:
        """Delete what was written, unless it was committed."""
        for path in () if self._committed else self._made:
            _remove(path)

    def _new(self, hint: str, suffix: str = ".npy") -> Path:
        hint = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[-60:]
        self._made.append(self.folder / f"{self._prefix}-{next(self._numbers)}-{hint}{suffix}")
        return self._made[-1]

    def _write(
        self, name: str, source: Source, block: int, numbers: np.ndarray, *, whole: bool
    ) -> Layer:
        sizes = arrays.lengths(source.nbytes, block)[numbers]
        shape, dtype = (source.shape, source.dtype) if whole else ((int(sizes.sum()),), BYTE)
        path, sums = self._new(name if whole else f"{name} patch"), []
        # What is summed and written is a copy, as a live view can change the original meanwhile.
        scratch = np.empty(min(max(block, _PIECE), source.nbytes), BYTE)
        with open(path, "xb") as file:
            file.write(arrays.npy_header(shape, dtype))
            for start, stop in _stretches(numbers, block, source.nbytes):
                piece = scratch[: stop - start]
                source.read_into(piece, start)
                sums += checksums(piece, block)
                file.write(piece.data)
        lines = np.stack([numbers.astype(np.uint64), sizes, np.array(sums, np.uint64)], -1)
        return Layer(path, shape, dtype, lines, path.stat().st_mtime_ns)

    def _sweep(
        self, parts: list[Record], stored: Any, table: str = "", keep_tables: bool = False
    ) -> None:
        """Delete the files of earlier and of interrupted saves. Other files are left alone."""
        keep = {table, *(layer.path.name for array in stored.values() for layer in array.layers)}
        keep |= {entry["name"] for part in parts for entry in part.get("folders", {}).values()}
        for name in set(os.listdir(self.folder)) - keep:
            if FILE_NAME.fullmatch(name) and not (keep_tables and name.endswith("-blocks.npy")):
                _remove(self.folder / name)


@contextlib.contextmanager
def drafting(path: reading.PathLike, full: bool = False) -> Iterator[Draft]:
    """Yield a draft in a folder, which is made if need be and is locked meanwhile."""
    folder = Path(path).absolute()
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with explaining_descriptors():
        for each in missing:
            sync(each.parent)
        _refuse_to_replace_a_stranger(folder / MANIFEST)  # Before a lock file is left there.
    with locked(folder, writing=True):
        draft = Draft(folder, full)
        try:
            yield draft
        finally:
            draft.abandon()


def _block_for(nbytes: int) -> int:
    """Return an array's block size. A reference's checksum needs equal rows to get equal blocks."""
    block = arrays.MIN_BLOCK * (2 if nbytes >= _LARGE else 1)
    while nbytes > block * _MOST_BLOCKS and block < arrays.MAX_BLOCK:
        block *= 2
    return block


def _changed_blocks(old: Stored | None, source: Source) -> np.ndarray | None:
    """Return the blocks that differ from `old`, or None if the array is best written anew.

    Content is compared, and not the journal, because live views edit rows behind its back.
    """
    if old is None or (old.dtype, old.shape[1:]) != (source.dtype, source.shape[1:]):
        return None
    sizes = arrays.lengths(source.nbytes, old.block)
    common = min(len(sizes), len(old.blocks))
    sums = _first_checksums(source, old.block, common)
    same = np.zeros(len(sizes), bool)
    same[:common] = old.blocks[:common, CHECKSUM] == np.array(sums, np.uint64)
    same[:common] &= old.blocks[:common, LENGTH] == sizes[:common]
    changed = np.flatnonzero(~same)
    if not len(changed) and source.shape == old.shape:
        return changed
    total = sum(layer.nbytes for layer in old.layers) + int(sizes[changed].sum())
    crowded = total >= 2 * source.nbytes or len(old.layers) >= arrays.MAX_LAYERS
    return None if crowded or not same.any() else changed


def _first_checksums(source: Source, block: int, count: int) -> list[int]:
    """Return the checksums of an array's first blocks. One core cannot fill the memory bus."""

    def of(numbers: np.ndarray) -> list[int]:
        stretches = _stretches(numbers, block, source.nbytes)
        return [each for start, stop in stretches for each in source.checksums(start, stop, block)]

    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    if block > arrays.MIN_BLOCK and threads > 1:
        # A pool refuses work once the interpreter is exiting, when a save may still be under way.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:
            sums: list[int] = []
            streams = current_streams()
            for numbers in np.array_split(np.arange(count), 1 + count * block // _AT_ONCE):
                poll()
                sums += itertools.chain.from_iterable(
                    pool.map(
                        lambda part: run_on(streams, partial(of, part)),
                        np.array_split(numbers, threads),
                    )
                )
            return sums
    return of(np.arange(count))


def _stretches(numbers: np.ndarray, block: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """Yield the bytes of ascending blocks, a few neighbours at a time."""
    step = max(block, _PIECE)
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        if len(run):
            end = min(nbytes, (int(run[-1]) + 1) * block)
            for start in range(int(run[0]) * block, end, step):
                poll()
                yield start, min(end, start + step)


def _describe(stored: dict[str, Stored]) -> tuple[dict[str, Any], np.ndarray]:
    entries, lines, count = {}, [np.zeros((0, 3), TABLE_DTYPE)], 0
    for name, array in stored.items():
        files = []
        for layer in array.layers:
            file = {"name": layer.path.name, "shape": layer.shape, "modified": layer.modified}
            files.append({**file, "blocks": [count, len(layer.blocks)]})
            lines.append(layer.blocks)
            count += len(layer.blocks)
        form = {"dtype": array.dtype.str, "shape": array.shape, "block": array.block}
        entries[name] = {**form, "files": files}
    return entries, np.concatenate(lines)


def _refuse_to_replace_a_stranger(path: Path) -> None:
    if path.exists() and not any(map(FILE_NAME.fullmatch, os.listdir(path.parent))):
        with open(path, "rb") as file:
            if FORMAT.encode() not in file.read(64):
                raise CheckpointError(f"{path} is not tensorreplay's. Save to another folder.")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
