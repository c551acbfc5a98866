"""Turn values into JSON and a heap of raw bytes, without pickle.

JSON's own values and lists stand for themselves. Anything else is `{tag: content}`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import json
import math
import pathlib
import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDictBase,
    is_tensorclass,
)
from tensordict.utils import is_non_tensor

from tensorreplay.arena import Part
from tensorreplay.arena.dtypes import to_array
from tensorreplay.checkpoint import names
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checks import is_ours
from tensorreplay.errors import MAX_DEPTH, LimitError
from tensorreplay.registry import SAVED_CLASSES
from tensorreplay.schema import jagged
from tensorreplay.schema.private_api import pytree, sparse_parts, tensorclass_fields

MAX_NESTING = 2 * MAX_DEPTH + 8
"""A row's description takes two levels for each of the row's own."""
COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


class UnsavableError(CheckpointError, TypeError):
    """A value that only pickle could save."""


def to_json(value: Any) -> bytes:
    """Return the one spelling of a JSON value that checkpoints use."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def dtype_name(dtype: torch.dtype) -> str:
    """Return `float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


class Encoder:
    """Encodes values that share one `heap`. `parts` numbers, by id, the parts they may name."""

    def __init__(self, allow_pickle: bool = False, parts: dict[int, int] | None = None) -> None:
        self.allow_pickle, self.parts = allow_pickle, parts or {}
        self.heap = bytearray()
        self._generators: dict[int, tuple[Any, torch.Generator]] = {}
        self._offsets: jagged.Shared = {}
        self._user_types = True
        self.mentioned: set[int] = set()
        """The numbers of the parts that have been named."""

    @contextlib.contextmanager
    def without_user_code(self) -> Iterator[None]:
        """Refuse, for a while, all that would take code of the user's to decode."""
        allowed, self.allow_pickle, self._user_types = self.allow_pickle, False, False
        try:
            yield
        finally:
            self.allow_pickle, self._user_types = allowed, True

    def span(self, data: Any) -> list[int]:
        """Add bytes to the heap, and return their start and count."""
        start = len(self.heap)
        self.heap.extend(data)
        return [start, len(self.heap) - start]

    def __call__(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str and not value.isascii() and _SURROGATE_PAIR.search(value):
            # JSON would read the two as one character.
            return {"text": self.span(value.encode("utf-8", "surrogatepass"))}
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if depth > MAX_NESTING:
            raise LimitError(f"a value is nested deeper than the limit of {MAX_DEPTH}")
        if kind is list:
            return [self(item, depth + 1) for item in value]
        found = self._array(value, depth) or self._container(value, depth) or self._atom(value)
        if found is None:
            found = "pickle", self._pickled(value)
        return {found[0]: found[1]}

    def _pickled(self, value: Any) -> list[int]:
        if not self.allow_pickle:
            raise UnsavableError(
                f"a {type(value).__module__}.{type(value).__qualname__} can only be saved with "
                "pickle. Pass allow_pickle=True, both to save and to load."
            )
        return self.span(pickle.dumps(value))

    def _array(self, value: Any, depth: int) -> tuple[str, Any] | None:
        if jagged.is_jagged(value):
            values, offsets = jagged.parts_of(value)
            if id(offsets) not in self._offsets:  # Leaves that share theirs are loaded so.
                self._offsets[id(offsets)] = self(offsets), offsets
            return "jagged", [self(values), self._offsets[id(offsets)][0]]
        if type(value) in (torch.Tensor, torch.nn.Parameter) or (
            isinstance(value, torch.Tensor) and type(value).__name__ == "MemoryMappedTensor"
        ):
            if parts := sparse_parts(value):
                layout = str(value.layout).removeprefix("torch.")
                coalesced = value.is_coalesced() if value.is_sparse else None
                return "sparse", [layout, list(value.shape), coalesced, self(parts, depth)]
            if value.layout is not torch.strided or value.is_nested or value.is_quantized:
                return None
            flat = to_array(value.detach().resolve_conj().resolve_neg()).ravel()
            head = [dtype_name(value.dtype), list(value.shape), str(value.device)]
            return "tensor", [*head, self.span(flat.view(np.uint8).data)]
        if type(value) not in (np.ndarray, np.memmap) and not isinstance(value, np.generic):
            return None
        array = np.asarray(value)
        if array.dtype == object:
            return "objects", [list(array.shape), self(array.ravel().tolist(), depth)]
        if array.dtype.kind not in "biufcSUMm":
            return None
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return tag, [array.dtype.str, list(array.shape), self.span(array.tobytes())]

    def _container(self, value: Any, depth: int) -> tuple[str, Any] | None:
        kind = type(value)
        name = kind.__name__

        def each(*items: Any) -> list[Any]:
            return [self(item, depth + 1) for item in items]

        def pairs(items: Any) -> list[Any]:
            return [each(*pair) for pair in items]

        if COLLECTIONS.get(name) is kind:
            return name, each(*value)
        if MAPPINGS.get(name) is kind:
            return name, pairs(value.items())
        if kind is collections.deque:
            return "deque", [value.maxlen, each(*value)]
        if kind is collections.defaultdict:
            return "defaultdict", [*each(value.default_factory), pairs(value.items())]
        if isinstance(value, LazyStackedTensorDict):
            tag = "non_tensor_stack" if isinstance(value, NonTensorStack) else "lazy_stack"
            return tag, [value.stack_dim, each(*value.tensordicts)]
        if isinstance(value, type):
            return None
        if is_non_tensor(value):
            return "non_tensor", each(list(value.batch_size), value.device, value.data)
        if is_tensorclass(value):
            return "tensorclass", [self(kind), self(tensorclass_fields(value), depth)]
        if isinstance(value, TensorDictBase):
            shown = list(value.names) if any(value.names) else None
            entries = pairs((key, value.get(key)) for key in value.keys())  # noqa: SIM118
            return "tensordict", [*each(list(value.batch_size), value.device, shown), entries]
        if isinstance(value, pytree.TreeSpec):
            return "treespec", each(value.type, value.context, value.num_children)
        if isinstance(value, enum.Enum):
            return "enum", [self(kind), value.name]
        if isinstance(value, Part) or not names.is_record(kind):
            return None
        if isinstance(value, tuple):
            return "record", [self(kind), pairs(zip(kind._fields, value, strict=True))]
        if self.allow_pickle and not is_ours(kind):
            return None
        fields = [field.name for field in dataclasses.fields(value)]
        return "record", [self(kind), pairs((name, getattr(value, name)) for name in fields)]

    def _atom(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        if kind in (float, complex):
            return kind.__name__, repr(value)
        if kind in (bytes, bytearray):
            return kind.__name__, self.span(value)
        if kind in (range, slice):
            return kind.__name__, self([value.start, value.stop, value.step])
        if kind is torch.dtype:
            return "dtype", dtype_name(value)
        if kind is torch.device:
            return "device", str(value)
        if isinstance(value, pathlib.PurePath):
            return "path", str(value)
        if isinstance(value, torch.Generator):
            if id(value) not in self._generators:
                state = self.span(value.get_state().numpy().data)
                self._generators[id(value)] = [str(value.device), state], value
            return "generator", self._generators[id(value)][0]
        if id(value) in self.parts:
            self.mentioned.add(self.parts[id(value)])
            return "part", self.parts[id(value)]
        return self._type(value)

    def _type(self, value: Any) -> tuple[str, Any] | None:
        if self._user_types and any(value is known for known in names.STANDARD.values()):
            return "standard_type", value.__name__
        if not isinstance(value, type):
            return None
        if is_ours(value):
            known = SAVED_CLASSES.get(value.__name__) is value and names.is_record(value)
            return ("own_type", value.__name__) if known else None
        of_data = names.is_record(value) or is_tensorclass(value) or value in pytree.SUPPORTED_NODES
        if not (of_data and self._user_types):
            return None
        names.SAVED_TYPES[value.__name__] = value
        return "user_type", value.__name__


def pack(value: Any, allow_pickle: bool) -> bytes:
    """Return one object of an object array: two 8-byte lengths, its JSON, and its heap."""
    encoder = Encoder(allow_pickle)
    text = to_json(encoder(value))
    sizes = len(text).to_bytes(8, "little") + len(encoder.heap).to_bytes(8, "little")
    return b"".join([sizes, text, encoder.heap])
