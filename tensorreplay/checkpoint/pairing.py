"""Find the record of each part that a checkpoint is loaded into."""

from __future__ import annotations

from typing import Any

from tensorreplay.checkpoint import journal, members, names
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.image import Image, Record
from tensorreplay.registry import SAVED_CLASSES


def pair(image: Image, root: Any, top: int, strict: bool) -> list[tuple[Any, int]]:
    """Return each part with its record's number, a part after its own parts.

    A part that the checkpoint lacks is left out, and starts afresh. Saved state that has no
    place is an error.
    """
    pairs: dict[int, tuple[Any, int]] = {}

    def visit(part: Any, number: int) -> None:
        record = image.parts[number]
        if id(part) in pairs:
            if pairs[id(part)][1] != number:
                raise CheckpointError(
                    f"{_shown(record)} and {_shown(image.parts[pairs[id(part)][1]])} are apart in "
                    "the checkpoint, but are one here"
                )
            return
        # Buffers and their three parts can stand in for each other. A view cannot.
        unlike = "kwargs" in record and "kind" not in record
        unlike = unlike and record["class"] not in names.own_bases(part)
        if unlike or journal.is_storage(part) != ("length" in record):
            raise CheckpointError(f"cannot load {_shown(record)} into a {type(part).__name__}")
        if "member0" in record["parts"] or part._member_names() is not None:
            members.arrange(image, number, part, strict)
        if strict and (reason := part._unlike(record.get("kwargs", {}))):
            raise CheckpointError(f"{reason} To go on all the same, pass strict=False.")
        children = part._parts()
        for name, child in record["parts"].items():
            if name in children:
                visit(children[name], child)
            elif _has_state(image, child) and not _is_expendable(image.parts[child]):
                raise CheckpointError(
                    f"the checkpoint has {_shown(image.parts[child])}, for which this "
                    f"{type(part).__name__} has no place. Build the buffer as it was saved, use "
                    "tensorreplay.load(path), or take the rows alone with rb.storage.loads(path)."
                )
        for name in () if number in image.orders else children.keys() - record["parts"].keys():
            below = [each for _, each in children[name]._walk()]
            if any(map(journal.is_storage, below)):
                raise CheckpointError(f"the checkpoint has nothing for this buffer's {name!r}")
            for reason in filter(None, (each._needs_saved_state() for each in below)):
                raise CheckpointError(reason)
        pairs[id(part)] = part, number

    visit(root, _root_for(image, root, top))
    return list(pairs.values())


def _root_for(image: Image, root: Any, number: int) -> int:
    """A storage, a sampler or a writer can also be loaded from its buffer's checkpoint."""
    top, wanted = image.parts[number], names.kind_of(root)
    if top.get("kind") == wanted:
        return number
    if wanted not in top["parts"]:
        raise CheckpointError(f"the checkpoint is of a {top['class']}, not a {type(root).__name__}")
    saved = members.names_of(image, number)
    if saved is not None and "0" not in root._parts():
        raise CheckpointError(
            f"the checkpoint is of an ensemble. To load one of its members, "
            f"{members.labels(saved)}, pass member=."
        )
    return top["parts"][wanted]


def _is_expendable(record: Record) -> bool:
    return getattr(SAVED_CLASSES.get(record["class"]), "_expendable", False)


def _has_state(image: Image, number: int) -> bool:
    """Tell whether a part, or one below it, holds more than can be worked out again."""
    waiting, seen = [number], {number}
    while waiting:
        record = image.parts[waiting.pop()]
        if record["arrays"].keys() - {"seen"} or "own_state" in record or "folders" in record:
            return True
        fresh = set(record["parts"].values()) - seen
        seen |= fresh
        waiting += fresh
    return False


def _shown(record: Record) -> str:
    return f"{record['path'] or 'the root'!r} ({record.get('user_class', record['class'])})"
