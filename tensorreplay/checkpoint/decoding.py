"""Undo `encoding`. What is decoded is untrusted: it allocates no more than its heap holds."""

from __future__ import annotations

import collections
import dataclasses
import json
import pathlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

from tensorreplay.arena import CPU
from tensorreplay.arena.dtypes import carrier, to_tensor
from tensorreplay.checkpoint import names
from tensorreplay.checkpoint.encoding import COLLECTIONS, MAPPINGS
from tensorreplay.checkpoint.errors import CheckpointError, require
from tensorreplay.checks import is_ours
from tensorreplay.errors import MAX_LEAVES
from tensorreplay.interrupts import poll
from tensorreplay.schema.jagged import jagged
from tensorreplay.schema.private_api import SPARSE, pytree
from tensorreplay.schema.tree import Branch, Kind


class Trust(NamedTuple):
    """What the user has allowed a checkpoint to use."""

    types: Mapping[str, type]
    allow_pickle: bool = False
    on_cpu: bool = False
    """Whether to put on the CPU what was saved from a device."""
    lenient: bool = False
    """Whether to return plain containers, or None, for what needs the user's code."""


def dtype_named(name: str) -> torch.dtype:
    """Return `torch.float32` for `float32`."""
    dtype = vars(torch).get(name)
    require(isinstance(dtype, torch.dtype) and not name.startswith("q"), f"bad dtype {name!r}")
    return dtype  # type: ignore[return-value]


class Decoder:
    """Decodes values that share one heap. `part` returns a part by its number."""

    def __init__(
        self, heap: np.ndarray, trust: Trust, part: Callable[[int], Any] | None = None
    ) -> None:
        self.heap, self.trust, self._part_of = heap, trust, part
        self._generators: dict[int, torch.Generator] = {}
        self._offsets: dict[str, torch.Tensor] = {}
        self._taken = 0

    def span(self, span: list[int]) -> np.ndarray:
        """Return a copy of some of the heap."""
        start, count = span
        self._taken += count
        require(0 <= start <= start + count <= len(self.heap), "a value lies outside its heap")
        require(self._taken <= 4 * len(self.heap), "values overlap in their heap")
        return self.heap[start : start + count].copy()

    def device(self, name: str) -> torch.device:
        """Return the device to use for a saved one."""
        device = torch.device(name)
        if self.trust.on_cpu or device.type == "cpu":
            return CPU
        here = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if here is None or here.type != device.type:
            raise CheckpointError(
                f"the checkpoint was saved on {device}, which this machine lacks. "
                "Use tensorreplay.load(path, device='cpu')."
            )
        return device

    def __call__(self, node: Any) -> Any:
        if type(node) is list:
            return [self(item) for item in node]
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        if tag in COLLECTIONS:
            return COLLECTIONS[tag](self(content))
        if tag in MAPPINGS:
            return MAPPINGS[tag](dict(self(content)))
        require(tag in _TAGS, f"unknown tag {tag!r}")
        return _TAGS[tag](self, content)

    def tensor(self, content: Any) -> torch.Tensor:
        name, shape, device, span = content
        dtype = dtype_named(name)
        tensor = to_tensor(self.span(span).view(carrier(dtype)[0]).reshape(shape), dtype)
        return tensor if device == "cpu" else tensor.to(self.device(device))

    def jagged(self, content: Any) -> torch.Tensor:
        if (name := repr(content[1])) not in self._offsets:
            self._offsets[name] = self(content[1])
        values, offsets = self(content[0]), self._offsets[name]
        sound = offsets.dtype in (torch.int32, torch.int64) and offsets.ndim == 1
        sound = sound and offsets[[0, -1]].tolist() == [0, len(values)]
        require(bool(sound and (offsets.diff() >= 0).all()), "a jagged tensor has bad offsets")
        return jagged(values, offsets)

    def sparse(self, content: Any) -> torch.Tensor:
        """Torch is told to check the indices, as its kernels would follow bad ones."""
        name, shape, coalesced, parts = self(content)
        layout: Any = vars(torch).get(name)
        require(len(parts) == len(SPARSE[layout]), "a sparse tensor lacks parts")
        options = {"size": shape, "device": parts[-1].device, "check_invariants": True}
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
        return torch.sparse_compressed_tensor(*parts, layout=layout, **options)

    def array(self, content: Any) -> np.ndarray:
        dtype, shape, span = content
        require(np.dtype(dtype).kind in "biufcSUMm", f"bad dtype {dtype!r}")
        return self.span(span).view(dtype).reshape(shape)

    def objects(self, content: Any) -> np.ndarray:
        items = self(content[1])
        return np.fromiter(items, object, len(items)).reshape(content[0])

    def tensordict(self, content: Any) -> TensorDict:
        batch_size, device, shown, entries = self(content)
        return TensorDict(dict(entries), batch_size, device=device, names=shown)

    def non_tensor(self, content: Any) -> Any:
        batch_size, device, data = self(content)
        return NonTensorData(data, batch_size=batch_size, device=device)

    def tensorclass(self, content: Any) -> Any:
        kind, fields = self(content)
        return fields if kind is None else kind.from_tensordict(fields)

    def treespec(self, content: Any) -> Any:
        kind, context, count = self(content)
        require(0 <= count <= MAX_LEAVES, "a container has too many children")
        if kind is None or (kind is collections.namedtuple and context is None):
            return None
        return pytree.TreeSpec(kind, context, [pytree.tree_structure(0)] * count)

    def enum(self, content: Any) -> Any:
        kind = self(content[0])
        return content[1] if kind is None else kind.__members__[content[1]]

    def record(self, content: Any) -> Any:
        kind, fields = self(content[0]), dict(self(content[1]))
        if kind is None:
            return fields
        require(names.is_record(kind), f"{kind.__name__} is not a record")
        endless = is_ours(kind) and range in map(type, fields.values())
        require(not endless, f"{kind.__name__} has a range for a field")
        if kind is Branch and fields["detail"] is None:
            plain = {Kind.TENSORCLASS: Kind.TENSORDICT, Kind.PYTREE: Kind.TUPLE}
            fields["kind"] = plain.get(fields["kind"], fields["kind"])
        if issubclass(kind, tuple):
            return kind(**fields)
        record = object.__new__(kind)
        for field in dataclasses.fields(kind):
            object.__setattr__(record, field.name, fields[field.name])
        return record

    def user_type(self, name: str) -> type | None:
        if name not in self.trust.types and not self.trust.lenient:
            raise CheckpointError(
                f"the checkpoint holds values of your class {name}. Pass it as types=[{name}]."
            )
        return self.trust.types.get(name)

    def generator(self, content: Any) -> torch.Generator:
        name, span = content
        if span[0] not in self._generators:
            generator = self._generators[span[0]] = torch.Generator(self.device(name))
            state = torch.from_numpy(self.span(span))
            if generator.device.type == torch.device(name).type:
                generator.set_state(state)
        return self._generators[span[0]]

    def pickle(self, span: Any) -> Any:
        if self.trust.allow_pickle:
            return pickle.loads(self.span(span).data)
        if self.trust.lenient:
            return None
        raise CheckpointError(
            "the checkpoint holds pickled objects, and unpickling can run any code. "
            "If you trust it, pass allow_pickle=True."
        )

    def part(self, number: int) -> Any:
        require(self._part_of is not None, "a value refers to a part")
        return self._part_of(number)  # type: ignore[misc]


_TAGS: dict[str, Callable[[Decoder, Any], Any]] = {
    "array": Decoder.array,
    "bytearray": lambda decode, span: bytearray(decode.span(span).data),
    "bytes": lambda decode, span: decode.span(span).tobytes(),
    "complex": lambda _, text: complex(text),
    "defaultdict": lambda decode, content: collections.defaultdict(*decode(content)),
    "deque": lambda decode, content: collections.deque(decode(content[1]), content[0]),
    "device": Decoder.device,
    "dtype": lambda _, name: dtype_named(name),
    "enum": Decoder.enum,
    "float": lambda _, text: float(text),
    "generator": Decoder.generator,
    "lazy_stack": lambda decode, c: LazyStackedTensorDict(*decode(c[1]), stack_dim=c[0]),
    "non_tensor": Decoder.non_tensor,
    "non_tensor_stack": lambda decode, c: NonTensorStack(*decode(c[1]), stack_dim=c[0]),
    "objects": Decoder.objects,
    "own_type": lambda _, name: names.own_class(name, part=False),
    "part": Decoder.part,
    "path": lambda _, text: pathlib.Path(text),
    "pickle": Decoder.pickle,
    "range": lambda decode, content: range(*decode(content)),
    "record": Decoder.record,
    "scalar": lambda decode, content: decode.array(content)[()],
    "slice": lambda decode, content: slice(*decode(content)),
    "jagged": Decoder.jagged,
    "sparse": Decoder.sparse,
    "standard_type": lambda _, name: names.STANDARD[name],
    "tensor": Decoder.tensor,
    "tensorclass": Decoder.tensorclass,
    "tensordict": Decoder.tensordict,
    "text": lambda decode, span: str(decode.span(span).data, "utf-8", "surrogatepass"),
    "treespec": Decoder.treespec,
    "user_type": Decoder.user_type,
}


def unpack(source: Any, out: np.ndarray, trust: Trust) -> None:
    """Fill the flat object array `out` from a `Source` of packed objects."""
    window, first, position = np.empty(0, np.uint8), 0, 0

    def take(count: int) -> np.ndarray:
        nonlocal window, first, position
        end = position + count
        require(end <= source.nbytes, "an object lies outside its file")
        if end > first + len(window):
            first = position
            window = source.read(first, min(source.nbytes, max(end, first + (1 << 20))))
        position = end
        return window[end - count - first : end - first]

    for place in range(len(out)):
        poll()
        text_size, heap_size = take(16).view("<u8").tolist()
        node = json.loads(take(text_size).tobytes())
        out[place] = Decoder(take(heap_size), trust)(node)
