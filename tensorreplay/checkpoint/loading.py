"""Rebuild what was saved from its folder alone, or look into it without its code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tensorreplay import interrupts
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.checkpoint import members, names
from tensorreplay.checkpoint.building import Builder, match, needs_of
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.errors import blaming, require
from tensorreplay.checkpoint.image import HEAP, Image, Record
from tensorreplay.checkpoint.journal import COMPRESSED, MEMBERS, OWN
from tensorreplay.checkpoint.members import Which
from tensorreplay.checkpoint.reading import MANIFEST, PathLike, opened
from tensorreplay.checkpoint.references import REFERENCE, resolved
from tensorreplay.checkpoint.restore import Wishes, decode_rows, open_storage, restore
from tensorreplay.checks import Count, row_count
from tensorreplay.registry import FOREIGN_LOADERS

Folders = PathLike | Iterable[PathLike] | Mapping[Any, PathLike]


def listed(folders: Folders) -> list[PathLike]:
    """Return one folder, or several in any container, as a list."""
    if isinstance(folders, str | os.PathLike):
        return [folders]
    return list(folders.values() if isinstance(folders, Mapping) else folders)


@contextlib.contextmanager
def _whole(path: PathLike, verify: bool, datasets: Folders) -> Iterator[Image]:
    """Open a checkpoint, with all the rows that it refers to."""
    with (
        interrupts.deferred,
        opened(path, verify=verify) as image,
        resolved(image, range(len(image.parts)), listed(datasets)),
        blaming(image.origin),
    ):
        yield image


def load_foreign(path: PathLike, part: Any, **options: Any) -> Any:
    """Return what a foreign loader makes of a folder, or None if it is for none of them."""
    folder = Path(path)
    if folder.is_dir() and not (folder / MANIFEST).exists():
        for loader in FOREIGN_LOADERS:
            loaded = loader(folder, part, **options)
            if loaded is not None:
                return loaded
    return None


def trusting(types: Iterable[type] | type, allow_pickle: bool, remembered: bool) -> Trust:
    """Return the trust that a user's arguments give."""
    given = [types] if isinstance(types, type) else list(types)
    if not all(isinstance(kind, type) for kind in given):
        raise TypeError(f"types must be classes, got {given!r}")
    known = dict(names.SAVED_TYPES) if remembered else {}
    return Trust(known | {kind.__name__: kind for kind in given}, allow_pickle)


def load(
    path: PathLike,
    /,
    *,
    mmap: bool = False,
    max_size: Count | None = None,
    device: torch.device | str | None = None,
    scratch_dir: PathLike | None = None,
    types: Iterable[type] = (),
    allow_pickle: bool = False,
    verify: bool = True,
    member: Which | None = None,
    datasets: Folders = (),
    **code: Any,
) -> Any:
    """Rebuild the buffer, or the single part, that `dumps` saved in a folder.

    Args:
        mmap: Reads rows from the checkpoint's files as they are needed. The buffer is read-only.
        max_size: Another capacity for each storage. The newest rows are kept.
        device: Another device for the rows.
        scratch_dir: Where a `LazyMemmapStorage` keeps its files; a temporary folder by default.
        types: Your tensorclasses, named tuples, enums and dataclasses that rows are made of.
        allow_pickle: Allows pickled objects, which can run any code.
        verify: Checks every byte first. Without it, `mmap=True` opens at once.
        member: The one member of a saved ensemble to rebuild, by name or place.
        datasets: Where the folders that mapped members were read from are now.
        **code: Your code that the buffer was made with, such as `transform` or `collate_fn`.
            An error lists what is missing.

    >>> import tempfile, tensorreplay
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), transform=torch.neg)
    >>> _ = rb.extend(torch.arange(5))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rb.dumps(folder)
    ...     tensorreplay.load(folder, transform=torch.neg, max_size=3)[:]
    tensor([-2, -3, -4])
    """
    placement = {"max_size": max_size, "device": device, "scratch_dir": scratch_dir}
    placement = {name: value for name, value in placement.items() if value is not None}
    if max_size is not None:
        row_count("max_size", max_size)
    on_cpu = mmap or (device is not None and torch.device(device).type == "cpu")
    if mmap and placement:
        raise ValueError(f"mmap=True reads rows where they lie, so it takes no {min(placement)}")
    if not (verify or mmap):
        raise ValueError("verify=False needs mmap=True: any other load reads every byte anyway")
    trust = trusting(types, allow_pickle, False)._replace(on_cpu=on_cpu)
    steps = [] if member is None else members.steps_of(member)
    asked = {"mmap": True} if mmap else {}
    foreign = None if steps else load_foreign(path, None, **asked, **placement, **code)
    if foreign is not None:
        return foreign
    with interrupts.deferred, for_keeps(), opened(path, verify=verify) as image:
        with blaming(image.origin):
            top = members.find(image, steps)
            needs = needs_of(image, top)
        given = match(needs, code)
        with blaming(image.origin):
            builder = Builder(image, trust, given, {"device": "cpu"} if mmap else placement, mmap)
            root = builder.part(top)
            require(
                callable(getattr(root, "loads", None)), "it is not of a buffer or one of its parts"
            )
        for name in placement.keys() - builder.used:
            raise ValueError(f"no storage that the checkpoint rebuilds takes a {name}")
        restore(root, image, trust, Wishes(mmap, top, True, listed(datasets), False, True))
    return root


class Contents(NamedTuple):
    """What a checkpoint holds. Keys are paths of parts, such as `member0/storage`."""

    version: int
    nbytes: int
    """The size of its arrays."""
    classes: dict[str, str]
    """Each part's class. The saved part itself has the empty path."""
    storages: dict[str, Any]
    """Each storage that holds rows in the checkpoint's own arrays, mapped read-only."""
    priorities: dict[str, torch.Tensor]
    """The priority of each row, under the path of its storage."""
    needs: dict[str, str]
    """The keywords for the user's code that `load` asks for, and what each was."""
    datasets: dict[str, Path]
    """For each storage that was saved as a reference, the folder where its rows were found."""


def contents(path: PathLike, *, verify: bool = True, datasets: Folders = ()) -> Contents:
    """Open a checkpoint for inspection. Nothing is unpickled, and none of your code is needed.

    Your tensorclasses come back as TensorDicts, other containers as plain ones, and pickled
    objects as None. `datasets` is as for `load`.

    >>> import tempfile, tensorreplay
    >>> rb = ReplayBuffer(storage=LazyTensorStorage(8), transform=torch.neg)
    >>> _ = rb.extend(torch.arange(3))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rb.dumps(folder)
    ...     found = tensorreplay.checkpoint.contents(folder)
    >>> found.storages["storage"][:], found.needs
    (tensor([0, 1, 2]), {'transform': 'neg'})
    """
    trust = Trust({}, on_cpu=True, lenient=True)
    with _whole(path, verify, datasets) as image:
        decode, storages = Decoder(image.arrays[HEAP].copy(), trust), {}
        priorities: dict[str, torch.Tensor] = {}
        for number, record in enumerate(image.parts):
            if _holds_rows(record):
                storages[record["path"]] = open_storage(image, number, trust)
            entry = record["arrays"].get("priorities")
            if entry is not None and "storage" in record:
                source, storage = image.source(entry, image.spec(entry, decode)), record["storage"]
                values = torch.from_numpy(source.copy()[: image.parts[storage]["length"]])
                priorities.setdefault(image.parts[storage]["path"], values.clamp_(min=0))
        return Contents(
            image.version,
            sum(source.nbytes for source in image.arrays.values()),
            {each["path"]: each.get("user_class") or each["class"] for each in image.parts},
            storages,
            priorities,
            {need.name: need.shown for need in needs_of(image, len(image.parts) - 1)},
            {r["path"]: Path(r[REFERENCE]["folder"]) for r in image.parts if REFERENCE in r},
        )


def verify(path: PathLike, *, datasets: Folders = ()) -> None:
    """Check every byte of a checkpoint, and decode its rows. A `CheckpointError` names any damage.

    Rows that only your code can read, such as pickled ones, are checked as bytes. The datasets that
    it refers to are checked too, and `datasets` says where they are if they have moved.

    >>> import tempfile, tensorreplay
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ReplayBuffer().dumps(folder)
    ...     tensorreplay.checkpoint.verify(folder)
    """
    with _whole(path, True, datasets) as image:
        for number, record in enumerate(image.parts):
            if _holds_rows(record) and not _has_own_codec(record):
                decode_rows(image, number)


def _holds_rows(record: Record) -> bool:
    """Tell whether a part is a storage whose rows are in the checkpoint's own arrays."""
    return record.get("keeps_rows_as", OWN) not in (OWN, MEMBERS) and "hooked" not in record


def _has_own_codec(record: Record) -> bool:
    given = record.get("kwargs", {}).get("decompression_fn")
    return record["keeps_rows_as"] == COMPRESSED and ("user_class" in record or given is not None)
