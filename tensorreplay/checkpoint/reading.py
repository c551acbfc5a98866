"""Open a checkpoint's folder."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tensorreplay.checkpoint.arrays import Stored, file_in, npy_header, shape_from, size_of
from tensorreplay.checkpoint.disk import locked
from tensorreplay.checkpoint.encoding import to_json
from tensorreplay.checkpoint.errors import CheckpointError, MissingFileError, blaming, require
from tensorreplay.checkpoint.image import HEAP, Image, version_of
from tensorreplay.checkpoint.sources import PIECE, Source
from tensorreplay.interrupts import poll

MANIFEST = "manifest.json"
MAX_MANIFEST = 16 << 20
TABLE_DTYPE = np.dtype("<u8")
PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def opened(path: PathLike, *, verify: bool = True) -> Iterator[Image]:
    """Yield the checkpoint in a folder, which no save changes meanwhile."""
    folder = Path(path).absolute()
    if not folder.is_dir():
        raise MissingFileError(f"{folder} is not a checkpoint: there is no such folder")
    with locked(folder, writing=False):
        image = read(folder)
        image.verified = verify
        for name, source in image.arrays.items():
            if isinstance(source, Stored) and (verify or name == HEAP or source.nbytes < PIECE):
                source.verify()
        with blaming(image.origin):
            for record in image.parts:
                for entry in record.get("folders", {}).values():
                    _verify_folder(file_in(folder, entry["name"]), entry["files"])
        yield image


def read(folder: Path) -> Image:
    """Return the checkpoint in a folder, having checked all but the content of its arrays."""
    path = folder / MANIFEST
    if size_of(path) > MAX_MANIFEST:
        raise CheckpointError(f"{path} is larger than the limit of 16 MB")
    with blaming(path):
        try:
            manifest = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            raise CheckpointError(f"{path} is damaged: it is not valid JSON") from None
        version = version_of(manifest, path)
        if manifest.get("checksum") != manifest_checksum(manifest):
            raise CheckpointError(f"{path} is damaged: its checksum does not match")
        table = _table(folder, manifest["blocks"])
        entries = manifest["arrays"]
        files = [file["name"] for entry in entries.values() for file in entry["files"]]
        require(len(set(files)) == len(files), "two arrays share a file")
        arrays: dict[str, Source] = {
            name: Stored.parse(entry, folder, table) for name, entry in entries.items()
        }
        return Image(manifest["parts"], arrays, path, folder, version)


def manifest_checksum(manifest: dict[str, Any]) -> str:
    """Return the checksum of everything else in a manifest."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(to_json(rest))


def file_checksum(path: Path) -> str:
    """Return the checksum of a whole file."""
    size_of(path)
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            poll()
            digest.update(piece)
    return digest.hexdigest()


def _table(folder: Path, entry: Any) -> np.ndarray:
    path, (count,) = file_in(folder, entry["name"]), shape_from([entry["count"]])
    header = npy_header((count, 3), TABLE_DTYPE)
    if size_of(path) != len(header) + 24 * count or file_checksum(path) != entry["checksum"]:
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    return np.fromfile(path, TABLE_DTYPE, offset=len(header)).reshape(count, 3)


def _verify_folder(folder: Path, files: dict[str, str]) -> None:
    inside = folder.parent.resolve() / folder.name
    for name, expected in files.items():
        path = folder / name
        require(path.resolve().is_relative_to(inside), f"{name!r} is outside the checkpoint")
        if file_checksum(path) != expected:
            raise CheckpointError(f"{path} is damaged: its checksum does not match")
