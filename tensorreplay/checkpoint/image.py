"""A checkpoint apart from where it is kept: its parts' records and its arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.arena.dtypes import carrier
from tensorreplay.checkpoint.arrays import shape_from
from tensorreplay.checkpoint.decoding import Decoder, dtype_named
from tensorreplay.checkpoint.encoding import to_json
from tensorreplay.checkpoint.errors import CheckpointError, blaming, require
from tensorreplay.checkpoint.sources import Held, Source
from tensorreplay.errors import MAX_ROWS

FORMAT, VERSION = "tensorreplay", 1
HEAP = "heap"
Record = dict[str, Any]
"""One part, as the manifest describes it."""


class Image:
    """`parts` lists a part after its own parts, so the last is the one that was saved."""

    def __init__(
        self,
        parts: list[Record],
        arrays: dict[str, Source],
        origin: Any = "the state dict",
        folder: Path | None = None,
    ) -> None:
        self.parts, self.arrays, self.origin, self.folder = parts, arrays, origin, folder
        require(type(parts) is list and parts, "it has no parts")
        for number, record in enumerate(parts):
            require(type(record["path"]) is type(record["class"]) is str, "a part has no name")
            for child in record["parts"].values():
                require(type(child) is int and 0 <= child < number, "a part contains itself")

    def spec(self, entry: Any, decoder: Decoder) -> ArraySpec:
        """Return the description of one of a record's arrays."""
        dtype = None if entry["dtype"] is None else dtype_named(entry["dtype"])
        shape = shape_from(entry["shape"])
        require(shape and shape[0] <= 2 * MAX_ROWS, "an array is past the limit of 2^40 rows")
        return ArraySpec(shape, dtype, Role(entry["role"]), decoder.device(entry["device"]))

    def source(self, entry: Any, spec: ArraySpec) -> Source | None:
        """Return the saved rows of an array, having checked them against its description."""
        if spec.role is Role.DERIVED:
            return None
        rows = entry["rows"]
        require(type(rows) is int and 0 <= rows <= spec.shape[0], "an array has too many rows")
        require(spec.role is Role.ROWS or rows == spec.shape[0], "an array lacks rows")
        if "values" in entry:
            values = torch.tensor(entry["values"], dtype=spec.dtype, device="cpu")
            source: Source = Held(values)
        else:
            source = self.arrays[entry["data"]]
        if spec.dtype is not None:
            expected = (rows, *spec.shape[1:]), carrier(spec.dtype)[0]
            require((source.shape, source.dtype) == expected, "an array is not as described")
        return source

    def to_state_dict(self) -> dict[str, Any]:
        """Return a copy made of strings, numbers and tensors."""
        arrays = {name: torch.from_numpy(source.copy()) for name, source in self.arrays.items()}
        parts = to_json(self.parts).decode()
        return {"format": FORMAT, "version": VERSION, "parts": parts, "arrays": arrays}

    @classmethod
    def from_state_dict(cls, state: Any) -> Image:
        """Undo `to_state_dict`."""
        check_version(state, "the state dict")
        with blaming("the state dict"):
            arrays: dict[str, Source] = {k: Held(v.cpu()) for k, v in state["arrays"].items()}
            return cls(json.loads(state["parts"]), arrays)


def check_version(content: Any, origin: Any) -> None:
    """Refuse what is not a checkpoint, or is one of a later format."""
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
