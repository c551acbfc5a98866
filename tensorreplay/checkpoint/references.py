"""Save mapped rows as the name and the checksum of the checkpoint that they are read from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tensorreplay.arena import Role
from tensorreplay.checkpoint import journal, members, reading
from tensorreplay.checkpoint.arrays import CHECKSUM, Stored
from tensorreplay.checkpoint.checkpointers import hooks_of
from tensorreplay.checkpoint.decoding import Decoder
from tensorreplay.checkpoint.encoding import to_json
from tensorreplay.checkpoint.errors import CheckpointError, MissingFileError, blaming
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.checkpoint.sources import PIECE, Held, Source, packed

REFERENCE = "reference"
"""The field of a storage's record that stands for its rows."""


class Reference(NamedTuple):
    """A saved storage's rows."""

    folder: Path
    part: str
    checksum: str

    @classmethod
    def to(cls, image: Image, record: Record) -> Reference | None:
        """Return that of a storage in an opened folder, unless hooks or its own code load it."""
        if REFERENCE in record:
            entry = record[REFERENCE]
            return cls(Path(entry["folder"]), entry["part"], entry["checksum"])
        if image.folder is None or record.keys() & {"hooked", "load_hooks", "own_state", "folders"}:
            return None
        digest = xxhash.xxh3_64(to_json([record["length"], record["max_size"]]))
        for name, entry in sorted(_rows_in(record["arrays"]).items()):
            keys = filter(None, (entry.get("data"), entry.get("follows", {}).get("places")))
            for source in map(image.arrays.__getitem__, keys):
                if not isinstance(source, Stored):
                    return None
                digest.update(to_json([name, entry["dtype"], source.shape]))
                digest.update(source.blocks[:, CHECKSUM].astype("<u8").tobytes())
        return cls(image.folder, record["path"], digest.hexdigest())

    def record_in(self, image: Image) -> Record | None:
        """Return the record that holds these very rows, if a checkpoint has one."""
        for record in image.parts:
            if "length" in record and record["path"] == self.part and REFERENCE not in record:
                found = Reference.to(image, record)
                return record if found and found.checksum == self.checksum else None
        return None

    def entry(self, beside: Path | None) -> dict[str, str]:
        """Describe it for a checkpoint in the folder `beside`, which may move along with it."""
        entry = {"folder": str(self.folder), "part": self.part, "checksum": self.checksum}
        if beside is not None and beside.anchor == self.folder.anchor:
            entry["relative"] = os.path.relpath(self.folder, beside)
        return entry


def _rows_in(arrays: dict[str, Any]) -> dict[str, Any]:
    others = {*journal.marks_in(arrays), *journal.ARRAYS, journal.LOG}
    return {name: arrays[name] for name in arrays.keys() - others}


def referable(
    parts: Sequence[tuple[str, Any]], self_contained: bool | None, folder: Path | None
) -> dict[int, Reference]:
    """Return, by id, the storages whose rows a save to `folder` can leave where they are."""
    storages = [part for _, part in parts if journal.is_storage(part)]
    if self_contained is None:
        storages = [member for storage in storages for member in storage.member_storages]
    found = {}
    for storage in () if self_contained else storages:
        reference = storage.mapped_rows
        if reference is not None and not any(hooks_of(storage, saving=True)):
            with contextlib.suppress(CheckpointError, OSError):  # Else the map is all that is left.
                apart = folder is None or not folder.samefile(reference.folder)
                if apart and reference.record_in(reading.read(reference.folder)):
                    found[id(storage)] = reference
    return found


@contextlib.contextmanager
def resolved(
    image: Image, numbers: Sequence[int], datasets: Sequence[reading.PathLike]
) -> Iterator[None]:
    """Put the rows that these storages' records refer to in `image`, for as long as this lasts."""
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if REFERENCE in (record := image.parts[number]):
                _take_in(image, record, *_find(image, number, datasets, stack))
        yield


def _find(
    image: Image, number: int, datasets: Sequence[reading.PathLike], stack: contextlib.ExitStack
) -> tuple[Image, Record]:
    record = image.parts[number]
    with blaming(image.origin):
        reference, relative = Reference.to(image, record), record[REFERENCE].get("relative")
        assert reference is not None
        beside = image.folder / relative if image.folder and relative else None
        # The two differ if the checkpoint's folder is reached through a link.
        moved = [Path(os.path.normpath(beside)), beside.resolve()] if beside else []
        member = members.shown(image, number)
    given, faults = [Path(each).absolute() for each in datasets], {}
    for folder in dict.fromkeys((*given, *moved, reference.folder)):
        if not (folder / reading.MANIFEST).is_file():
            continue
        try:
            dataset = stack.enter_context(reading.opened(folder, verify=False))
            with blaming(dataset.origin):
                if (found := reference.record_in(dataset)) is not None:
                    return dataset, found
            faults[folder] = "has other rows" if folder in given else "has changed"
        except CheckpointError as error:
            faults[folder] = f"cannot be read ({error})"
    missing = {each: "has no checkpoint" for each in (reference.folder, *given)}
    tried = "; ".join(f"{folder} {fault}" for folder, fault in (missing | faults).items())
    raise (CheckpointError if faults.keys() - given else MissingFileError)(
        f"{image.origin} refers to a dataset for the rows of {member}, but {tried}. "
        "If the dataset has moved, pass datasets=[its folder]."
    )


def _take_in(image: Image, record: Record, dataset: Image, theirs: Record) -> None:
    def taken(key: str) -> str:
        source = image.arrays[f"{dataset.folder}:{key}"] = dataset.arrays[key]
        if image.verified and isinstance(source, Stored):
            source.verify()
        return f"{dataset.folder}:{key}"

    for name in theirs["arrays"].keys() - journal.marks_in(theirs["arrays"]).keys():
        entry = record["arrays"][name] = dict(theirs["arrays"][name])
        if "data" in entry:
            entry["data"] = taken(entry["data"])
        if "follows" in entry:
            entry["follows"] = {**entry["follows"], "places": taken(entry["follows"]["places"])}
    record[REFERENCE] = {**record[REFERENCE], "folder": str(dataset.folder)}


def require_same_rows(storage: Any, image: Image, number: int, decode: Decoder) -> None:
    """Refuse to load into a mapped storage any other rows than it has."""
    record, own = image.parts[number], storage.mapped_rows
    if REFERENCE in record:
        same = own is not None and own.checksum == record[REFERENCE]["checksum"]
        saved = f"which were those of {record[REFERENCE]['folder']}"
    else:
        same, saved = _holds_the_same(storage, image, record, decode), "which it holds itself"
    if not same:
        raise CheckpointError(
            f"this buffer is read-only, as it maps {storage.mapped_from}. That has changed, or "
            f"is another dataset: {image.origin} has other rows for "
            f"{members.shown(image, number)}, {saved}. To take them, load into a buffer that is "
            "not mapped."
        )


def _holds_the_same(storage: Any, image: Image, record: Record, decode: Decoder) -> bool:
    arena, rows = storage._arena, _rows_in(record["arrays"])
    names = {name for name, spec in _rows_in(arena.specs).items() if spec.role is not Role.DERIVED}
    if record["length"] != len(storage) or "hooked" in record or rows.keys() != names:
        return False
    for name, entry in rows.items():
        if "data" not in entry:
            continue
        saved = image.source(entry, spec := image.spec(entry, decode), record)
        live = arena.arrays[name][: entry["rows"]]
        own = Held(live) if spec.dtype else packed(live, decode.trust.allow_pickle, None)
        if spec[:3] != arena.specs[name][:3] or not _equal(saved, own):
            return False
    return True


def _equal(first: Source, second: Source) -> bool:
    pieces = ((at, min(at + PIECE, first.nbytes)) for at in range(0, first.nbytes, PIECE))
    return first.nbytes == second.nbytes and all(
        first.checksums(*piece, PIECE) == second.checksums(*piece, PIECE) for piece in pieces
    )
