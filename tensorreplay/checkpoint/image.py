"""A checkpoint apart from where it is kept: its format, its parts' records and its arrays.

A manifest holds no module path and no attribute name. It does hold these names: the public
classes and their arguments, the records in notes and their fields, the keys of `_parts`, and the
names and contents of arrays that are not derived. To change any of them, raise `VERSION` and add
the step that turns the last version's records into the new ones.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.arena.dtypes import carrier
from tensorreplay.checkpoint.arrays import shape_from
from tensorreplay.checkpoint.compaction import Following
from tensorreplay.checkpoint.decoding import Decoder, dtype_named
from tensorreplay.checkpoint.encoding import to_json
from tensorreplay.checkpoint.errors import CheckpointError, blaming, require
from tensorreplay.checkpoint.sources import Held, Source
from tensorreplay.errors import MAX_ROWS

FORMAT, VERSION = "tensorreplay", 2
STEPS: dict[int, Callable[[list[dict[str, Any]], dict[str, Any]], None]] = {
    1: lambda parts, arrays: None,  # Version 2 only adds what an older reader would pass over.
}
"""Under a version, what edits its records and its arrays' sources into the next version's."""
HEAP = "heap"
Record = dict[str, Any]
"""One part, as the manifest describes it."""


def version_of(content: Any, origin: Any) -> int:
    """Return the format version of a manifest or a state dict, if this release reads it."""
    if not isinstance(content, Mapping) or content.get("format") != FORMAT:
        raise CheckpointError(f"{origin} is not from tensorreplay, or is damaged")
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{origin} is damaged: it has no format version")
    if version > VERSION:
        raise CheckpointError(
            f"{origin} has format version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade tensorreplay."
        )
    return version


def upgrade(version: int, parts: list[dict[str, Any]], arrays: dict[str, Any]) -> None:
    """Bring what was read from a checkpoint of `version` up to this release's."""
    for step in range(version, VERSION):
        STEPS[step](parts, arrays)


class Image:
    """`parts` lists a part after its own parts, so the last is the one that was saved."""

    verified = True
    """False if the user chose to open it without reading its rows."""

    def __init__(
        self,
        parts: list[Record],
        arrays: dict[str, Source],
        origin: Any = "the state dict",
        folder: Path | None = None,
        version: int | None = None,
    ) -> None:
        self.version = version or VERSION
        """The format that it was written in. `parts` and `arrays` are in this release's."""
        upgrade(self.version, parts, arrays)
        self.parts, self.arrays, self.origin, self.folder = parts, arrays, origin, folder
        self.orders: dict[int, list[int | None]] = {}
        """For the records that a load has rearranged, the saved place of each member, or None."""
        self.member_names: dict[int, list[str | None]] = {}
        """Those of the ensembles that have been looked into, in the saved order."""
        require(type(parts) is list and parts, "it has no parts")
        for number, record in enumerate(parts):
            require(type(record["path"]) is type(record["class"]) is str, "a part has no name")
            if "length" in record:
                sizes = record["max_size"], record["ndim"], record["length"] + 1
                require(all(type(n) is int and n > 0 for n in sizes), "a storage has bad sizes")
            for field in ("settings", "kwargs"):
                require(type(record.get(field, {})) is dict, f"a part has bad {field}")
            for child in record["parts"].values():
                require(type(child) is int and 0 <= child < number, "a part contains itself")

    def spec(self, entry: Any, decoder: Decoder) -> ArraySpec:
        """Return the description of one of a record's arrays."""
        dtype = None if entry["dtype"] is None else dtype_named(entry["dtype"])
        shape = shape_from(entry["shape"])
        require(shape and shape[0] <= 2 * MAX_ROWS, "an array is past the limit of 2^40 rows")
        require(entry["role"] != Role.DERIVED.value, "a derived array was saved")
        return ArraySpec(shape, dtype, Role(entry["role"]), decoder.device(entry["device"]))

    @property
    def slots(self) -> int:
        """The largest capacity that any storage's journal has room for."""
        journals = (each["arrays"].get("writes") for each in self.parts if "length" in each)
        return max((entry["shape"][0] for entry in journals if entry), default=0)

    def arrays_of(self, record: Record, decoder: Decoder) -> dict[str, tuple[ArraySpec, Source]]:
        """Return the description and the saved rows of each of a record's arrays."""
        if "hooked" in record:
            raise CheckpointError(
                f"{record['path'] or 'the storage'!r} was saved through hooks, so only "
                "tensorreplay.load or a buffer's loads can read it"
            )
        specs = {name: self.spec(entry, decoder) for name, entry in record["arrays"].items()}
        return {
            name: (spec, self.source(record["arrays"][name], spec, record))
            for name, spec in specs.items()
        }

    def source(self, entry: Any, spec: ArraySpec, record: Record | None = None) -> Source:
        """Return the saved rows of an array, having checked them against its description."""
        rows = entry["rows"]
        require(type(rows) is int and 0 <= rows <= spec.shape[0], "an array has too many rows")
        require(spec.role is Role.ROWS or rows == spec.shape[0], "an array lacks rows")
        shape = (rows, *spec.shape[1:])
        if "values" in entry:
            values = torch.tensor(entry["values"], dtype=spec.dtype, device="cpu")
            source: Source = Held(values.reshape(shape))
        else:
            source = self.arrays[entry["data"]]
        if "follows" in entry and record is not None:
            follows = entry["follows"]
            base = self.arrays[record["arrays"][follows["array"]]["data"]]
            source = Following(base, follows["step"], self.arrays[follows["places"]].copy(), source)
        if spec.dtype is None:
            require(math.prod(shape) <= source.nbytes, "an array lacks objects")
        else:
            described = shape, carrier(spec.dtype)[0]
            require((source.shape, source.dtype) == described, "an array is not as described")
        return source

    def to_state_dict(self) -> dict[str, Any]:
        """Return a copy made of strings, numbers and tensors."""
        arrays = {name: torch.from_numpy(source.copy()) for name, source in self.arrays.items()}
        parts = to_json(self.parts).decode()
        return {"format": FORMAT, "version": VERSION, "parts": parts, "arrays": arrays}

    @classmethod
    def from_state_dict(cls, state: Any) -> Image:
        """Undo `to_state_dict`."""
        version = version_of(state, "the state dict")
        with blaming("the state dict"):
            arrays: dict[str, Source] = {k: Held(v.cpu()) for k, v in state["arrays"].items()}
            return cls(json.loads(state["parts"]), arrays, version=version)
