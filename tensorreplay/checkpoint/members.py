"""What the format knows of an ensemble: its members' names, and the state that goes by place."""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.errors import CheckpointError
from tensorreplay.checkpoint.image import HEAP, Image, Record

Name = str | int
Which = Name | Sequence[Name]
"""A member's name or place, or a list of them that leads into nested ensembles."""

_LISTS = ("storage", "sampler", "writer")
"""The parts of an ensemble that have a part for each member."""


def names_of(image: Image, number: int) -> list[str | None] | None:
    """Return the names of a saved part's members, if it is an ensemble."""
    record = image.parts[number]
    if number not in image.member_names and "member0" in record["parts"]:
        decode = Decoder(image.arrays[HEAP].copy(), Trust({}, lenient=True))
        state = decode.span(image.parts[record["parts"]["sampler"]]["state"])
        image.member_names[number] = list(decode(json.loads(state.tobytes()))["names"])
    return image.member_names.get(number)


def labels(names: Sequence[str | None]) -> list[Name]:
    """Return each member's name, or its place if it has none."""
    return [place if name is None else name for place, name in enumerate(names)]


def steps_of(which: Which) -> list[Name]:
    """Return the names and places that lead to a member."""
    steps: Sequence[Any] = which if isinstance(which, list | tuple) else [which]
    with contextlib.suppress(TypeError):
        if steps and not any(isinstance(step, bool) for step in steps):
            return [step if isinstance(step, str) else operator.index(step) for step in steps]
    raise TypeError(f"member must be a name, a place, or a list of them, got {which!r}")


def find(image: Image, steps: list[Name]) -> int:
    """Return the number of a member's record."""
    number = len(image.parts) - 1
    for step in steps:
        names = names_of(image, number)
        if names is None:
            raise CheckpointError(f"{image.origin} has no member {step!r}: it is of no ensemble")
        number = image.parts[number]["parts"][_part_name(names, step, image.origin)]
    return number


def _part_name(names: list[str | None], member: Name, whose: object) -> str:
    if member not in names and member not in range(len(names)):
        raise CheckpointError(f"{whose} has no member {member!r}; they are {labels(names)}")
    return f"member{names.index(member) if isinstance(member, str) else member}"


def counterpart(root: Any, steps: list[Name], image: Image, number: int) -> Any:
    """Return what a saved member goes into: an ensemble's own of that name, or else `root`."""
    own = root._member_names()
    if own is None or (names_of(image, number) is not None and steps[0] not in own):
        return root
    for step in steps:
        root = root._parts()[_part_name(root._member_names() or [], step, "this ensemble")]
    return root


def shown(image: Image, storage: int) -> str:
    """Name a saved storage, by its member if it has one."""
    path, found = image.parts[storage]["path"], []
    for number, record in reversed(list(enumerate(image.parts))):
        for place, label in enumerate(labels(names_of(image, number) or ())):
            if path.startswith(f"{record['path']}/member{place}/".removeprefix("/")):
                found.append(label)
    return f"member {found if found[1:] else found[0]!r}" if found else "the buffer"


def arrange(image: Image, number: int, ensemble: Any, strict: bool) -> None:
    """Edit an ensemble's records to have the members of `ensemble`, in its order."""
    saved, own = names_of(image, number), ensemble._member_names()
    if saved is None or own is None:
        advice = f"one of {labels(saved)} with member=" if saved else "into one member, rb[i]"
        raise CheckpointError(f"only one of the two is an ensemble: load {advice}")
    order = _matched(saved, own)
    if order == list(range(len(saved))):
        return
    added = [label for label, place in zip(labels(own), order, strict=True) if place is None]
    dropped = [label for place, label in enumerate(labels(saved)) if place not in order]
    both = f"the checkpoint has the members {labels(saved)}, and this ensemble {labels(own)}."
    if len(added) == len(own):
        raise CheckpointError(
            f"{both} None is in both. To load one under another name, use "
            "rb[name].loads(path, member=its saved name)."
        )
    if strict and (added or dropped):
        raise CheckpointError(
            f"{both} With strict=False, added members stay as they are, and dropped ones are "
            "left out."
        )
    record = image.parts[number]
    for each, prefix in ((number, "member"), *((record["parts"][name], "") for name in _LISTS)):
        _reorder(image.parts[each]["parts"], prefix, len(saved), order)
        image.orders[each] = order
    _reorder_state(image, record, ensemble, order, bool(added or dropped))


def _matched(saved: list[str | None], own: list[str | None]) -> list[int | None]:
    """Return each own member's saved place. Those without a name go in order."""
    agree = all(None in pair or pair[0] == pair[1] for pair in zip(saved, own, strict=False))
    moved = any(name in own and own.index(name) != at for at, name in enumerate(saved) if name)
    if len(saved) == len(own) and agree and not moved:
        return list(range(len(own)))
    nameless = itertools.chain(
        (at for at, n in enumerate(saved) if n is None), itertools.repeat(None)
    )
    return [next(nameless) if n is None else saved.index(n) if n in saved else None for n in own]


def _reorder(parts: dict[str, int], prefix: str, count: int, order: list[int | None]) -> None:
    members = [parts.pop(f"{prefix}{place}") for place in range(count)]
    rest = dict(parts)
    parts.clear()
    parts |= {
        f"{prefix}{at}": members[place] for at, place in enumerate(order) if place is not None
    }
    parts |= rest


def _reorder_state(
    image: Image, record: Record, ensemble: Any, order: list[int | None], unlike: bool
) -> None:
    """The program's ids stay. So do its weights, if they are for other members."""
    sampler, live = image.parts[record["parts"]["sampler"]], ensemble.sampler.member_weights._arena
    roster, saved = ensemble._arena.array("roster").copy(), _values(image, record, "roster")
    for at, place in enumerate(order):
        if place is not None:
            roster[at, 1:] = saved[place, 1:]
    _put(record, "roster", roster)
    _put(record, "next_id", ensemble._arena.array("next_id"))
    del sampler["parts"]["mix"]
    weights = image.parts[sampler["parts"]["weights"]]
    if unlike:
        sampler.get("settings", {}).pop("p", None)
        for name in ("table", "steps", "shares"):
            _put(weights, name, live.array(name))
        _put(
            weights,
            "state",
            np.array([live.array("state")[0], _values(image, weights, "state")[1]]),
        )
    else:
        _put(weights, "table", _values(image, weights, "table")[:, np.array(order)])


def restart_mix(ensemble: Any) -> None:
    """Begin a new epoch, or owe no rows, once an ensemble has been loaded in another order."""
    ensemble.sampler.mixer.resize(len(ensemble.sampler))


def _values(image: Image, record: Record, name: str) -> np.ndarray:
    entry = record["arrays"][name]
    return image.source(entry, image.spec(entry, Decoder(np.zeros(0, np.uint8), Trust({})))).copy()


def _put(record: Record, name: str, array: np.ndarray) -> None:
    form = {"shape": list(array.shape), "rows": len(array), "values": array.reshape(-1).tolist()}
    record["arrays"][name] |= form
