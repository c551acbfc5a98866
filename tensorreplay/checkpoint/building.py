"""Make the parts that a checkpoint describes, from tensorreplay's classes and the user's code."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorreplay.arena import Part
from tensorreplay.checkpoint import names
from tensorreplay.checkpoint.capture import LOCAL_ARGUMENTS, arguments_of
from tensorreplay.checkpoint.checkpointers import Compacting
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.encoding import Encoder, UnsavableError
from tensorreplay.checkpoint.errors import CheckpointError, require
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.checkpoint.references import REFERENCE
from tensorreplay.interrupts import interruptible

_DEVICES = ("device", "sampler_device")
"""The arguments that put a sampler's state on a device."""


class Need(NamedTuple):
    """Code of the user's that a checkpoint was saved with."""

    number: int
    argument: str | None
    """The part's argument, or None for the part itself."""
    name: str
    """The keyword that always means this need."""
    short: str
    """The keyword that means it if there is no doubt."""
    identity: Any
    shown: str


def needs_of(image: Image, top: int) -> list[Need]:
    """List the user's code that rebuilding the part numbered `top` takes."""
    needs: list[Need] = []
    waiting, seen = [top], set()
    for number in waiting:
        record = image.parts[number]
        path = record["path"].removeprefix(image.parts[top]["path"]).removeprefix("/")
        prefix = re.sub(r"\W", "_", path)
        if "user_class" in record:
            short = path.rpartition("/")[2]
            needs.append(Need(number, None, prefix, short, ("part", number), record["user_class"]))
            continue
        for key, node in (*enumerate(record["args"]), *record["kwargs"].items()):
            if type(node) is dict and "user_code" in node:
                short = key if type(key) is str else f"argument{key}"
                name = f"{prefix}_{short}" if prefix else short
                needs.append(Need(number, short, name, short, *node["user_code"]))
        made = [
            *_references([record["args"], record["kwargs"]]),
            *_swappable(image, record).values(),
        ]
        fresh = [child for child in dict.fromkeys(made) if child not in seen]
        seen.update(fresh)
        waiting += fresh
    return needs


def _references(node: Any) -> Iterator[int]:
    """Yield the parts that encoded arguments name."""
    if type(node) is dict and node.keys() == {"part"}:
        yield node["part"]
    elif type(node) in (dict, list):
        for child in node.values() if type(node) is dict else node:
            yield from _references(child)


def _swappable(image: Image, record: Record) -> dict[str, int]:
    """Return a buffer's storage, sampler and writer, unless they are made of its members'."""
    if record.get("kind") != "buffer":
        return {}
    own = {name: n for name, n in record["parts"].items() if image.parts[n].get("kind") == name}
    is_ensemble = any(image.parts[n].get("kind") == "buffer" for n in record["parts"].values())
    return {} if is_ensemble else own


def match(needs: list[Need], given: Mapping[str, Any]) -> dict[tuple[int, str | None], Any]:
    """Return the user's code for each need. Refuse any that is missing, or not needed."""
    whole = next((need for need in needs if not need.name), None)
    if whole is not None:
        raise CheckpointError(
            f"the checkpoint is of your class {whole.shown}. Make one, and call its loads(path)."
        )
    found = {(n.number, n.argument): given[n.name] for n in needs if n.name in given}
    unused = given.keys() - {need.name for need in needs}
    for key in given:
        rest = [n for n in needs if n.short == key and (n.number, n.argument) not in found]
        exact = [n for n in needs if n.name == key]
        if rest and len({need.identity for need in (*exact, *rest)}) == 1:
            found |= {(need.number, need.argument): given[key] for need in rest}
            unused.discard(key)
    missing = [n for n in needs if found.get((n.number, n.argument)) is None]
    if missing:
        listed = ", ".join(f"{need.name}= ({need.shown})" for need in missing)
        raise CheckpointError(f"a checkpoint holds no code. Pass yours to load again: {listed}")
    if unused:
        listed = ", ".join(sorted(unused))
        raise TypeError(f"load() has no such argument: the checkpoint was not saved with {listed}")
    return found


class Builder:
    """Makes each part once. `for_storages` replaces arguments of the storages that have them."""

    def __init__(
        self,
        image: Image,
        trust: Trust,
        code: Mapping[tuple[int, str | None], Any],
        for_storages: Mapping[str, Any],
        mmap: bool = False,
    ) -> None:
        self._image, self._code, self._for_storages, self._mmap = image, code, for_storages, mmap
        self._decode = Decoder(image.arrays[HEAP].copy(), trust, self.part)
        self._made: dict[int, Any] = {}
        self.used: set[str] = set()
        """The keys of `for_storages` that some storage took."""

    def part(self, number: int) -> Any:
        """Return the part of this number, with its own parts as they were saved."""
        require(type(number) is int and number >= 0, "bad part number")
        if number not in self._made:
            self._made[number] = None
            self._made[number] = self._make(number, self._image.parts[number])
        require(self._made[number] is not None, "a part contains itself")
        return self._made[number]

    def _make(self, number: int, record: Record) -> Any:
        if "user_class" in record:
            part = self._given(number, None, record["user_class"])
            part = part if isinstance(part, Part) else part()
            if type(part).__name__ != record["user_class"]:
                raise CheckpointError(
                    f"{record['path']!r} was a {record['user_class']}, not a {type(part).__name__}"
                )
            return part
        kind = names.own_class(record["class"], part=True)
        require(not LOCAL_ARGUMENTS & record["kwargs"].keys(), "it says where to make a part")
        replaced = self._replaced(kind, record)
        args = [self._argument(number, f"argument{i}", n) for i, n in enumerate(record["args"])]
        require(
            not args or "length" not in record or record["parts"], "a storage has bad arguments"
        )
        kwargs = {
            name: self._argument(number, name, node)
            for name, node in record["kwargs"].items()
            if name not in replaced
        }
        with interruptible():
            part = kind._remake(args, kwargs | replaced, record.get("recipe"))
        if "length" in record and "max_size" not in replaced and not record["parts"]:
            require(part.max_size <= record["max_size"], "the capacities disagree")
        if "compact_but" in record:
            part.register_save_hook(Compacting(record["compact_but"]))
        self._swap_in(part, record)
        return part

    def _replaced(self, kind: Any, record: Record) -> dict[str, Any]:
        if "length" not in record:
            replaced: dict[str, Any] = {"shared": False} if self._mmap else {}
            if self._decode.trust.on_cpu:
                replaced |= {name: "cpu" for name in _DEVICES if record["kwargs"].get(name)}
            return {name: value for name, value in replaced.items() if name in record["kwargs"]}
        accepted = inspect.signature(kind.__init__).parameters.keys() | record["kwargs"].keys()
        wanted = {"device": "cpu"} if REFERENCE in record else self._for_storages
        replaced = {name: value for name, value in wanted.items() if name in accepted}
        self.used |= replaced.keys() if REFERENCE not in record else set()
        followed = "device" in accepted and record["kwargs"].get("device", "auto") == "auto"
        away = any(each["device"] != "cpu" for each in record["arrays"].values())
        if followed and away and "device" not in replaced:  # Its rows chose, and go back there.
            device = self._decode(record["notes"]["layout"]).device
            replaced["device"] = "auto" if device.type == "cpu" else str(device)
        if "scratch_dir" in replaced:
            replaced["existsok"] = True
        if (self._mmap or REFERENCE in record) and "shared_init" in record["kwargs"]:
            replaced["shared_init"] = False
        return replaced

    def _argument(self, number: int, name: str, node: Any) -> Any:
        if type(node) is dict and "user_code" in node:
            return self._given(number, name, node["user_code"][1])
        return self._decode(node)

    def _given(self, number: int, name: str | None, shown: str) -> Any:
        if (number, name) not in self._code:
            where = self._image.parts[number]["path"]
            raise CheckpointError(f"{where!r} cannot be read without your {shown}")
        return self._code[number, name]

    def _swap_in(self, part: Any, record: Record) -> None:
        """Replace the parts that a constructor made, where others had taken their place."""
        for name, number in _swappable(self._image, record).items():
            child, saved = part._parts()[name], self._image.parts[number]
            if child is self._made.get(number):
                continue
            alike = type(child).__name__ == saved["class"] and "user_class" not in saved
            alike = alike and not (name == "storage" and self._for_storages)
            if alike and number not in self._made and _same_arguments(child, saved, self._decode):
                self._made[number] = child
            elif name == "storage":
                part.set_storage(self.part(number), part._collate_fn)
            else:
                getattr(part, f"set_{name}")(self.part(number))


def _same_arguments(part: Any, record: Record, decode: Decoder) -> bool:
    """Tell whether a part was made with the saved arguments, as far as they are plain data."""
    ours, saved = arguments_of(part)[1], record["kwargs"]
    if ours.keys() != saved.keys():
        return False
    plain = Decoder(decode.heap, decode.trust._replace(on_cpu=True), lambda number: None)
    for name in ours:
        if type(saved[name]) is dict and saved[name].keys() & {"user_code", "part"}:
            continue
        if _spelling(ours[name]) != _spelling(plain(saved[name])):
            return False
    return True


def _spelling(value: Any) -> Any:
    encode = Encoder()
    try:
        return encode(value), encode.heap
    except UnsavableError:
        return id(value)
