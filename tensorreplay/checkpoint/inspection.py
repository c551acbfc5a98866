"""Look into a checkpoint without the code that it was saved with."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tensorreplay import interrupts
from tensorreplay.checkpoint.building import needs_of
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.errors import blaming
from tensorreplay.checkpoint.image import HEAP, Record
from tensorreplay.checkpoint.journal import COMPRESSED, MEMBERS, OWN
from tensorreplay.checkpoint.reading import PathLike, opened
from tensorreplay.checkpoint.restore import decode_rows, open_storage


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


def contents(path: PathLike, *, verify: bool = True) -> Contents:
    """Open a checkpoint for inspection. Nothing is unpickled, and none of your code is needed.

    Your tensorclasses come back as TensorDicts, other containers as plain ones, and pickled
    objects as None.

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
    with interrupts.deferred, opened(path, verify=verify) as image, blaming(image.origin):
        decode, storages = Decoder(image.arrays[HEAP].copy(), trust), {}
        priorities: dict[str, torch.Tensor] = {}
        for number, record in enumerate(image.parts):
            if _holds_rows(record):
                storages[record["path"]] = open_storage(image, number, trust)
            entry = record["arrays"].get("priorities")
            if entry is not None and "storage" in record:
                source, storage = image.source(entry, image.spec(entry, decode)), record["storage"]
                values = torch.from_numpy(source.copy()[: image.parts[storage]["length"]])
                priorities.setdefault(image.parts[storage]["path"], values)
        return Contents(
            image.version,
            sum(source.nbytes for source in image.arrays.values()),
            {each["path"]: each.get("user_class") or each["class"] for each in image.parts},
            storages,
            priorities,
            {need.name: need.shown for need in needs_of(image)},
        )


def verify(path: PathLike) -> None:
    """Check every byte of a checkpoint, and decode its rows. A `CheckpointError` names any damage.

    Rows that only your code can read, such as pickled ones, are checked as bytes.

    >>> import tempfile, tensorreplay
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ReplayBuffer().dumps(folder)
    ...     tensorreplay.checkpoint.verify(folder)
    """
    with interrupts.deferred, opened(path) as image, blaming(image.origin):
        for number, record in enumerate(image.parts):
            if _holds_rows(record) and not _has_own_codec(record):
                decode_rows(image, number)


def _holds_rows(record: Record) -> bool:
    """Tell whether a part is a storage whose rows are in the checkpoint's own arrays."""
    return record.get("keeps_rows_as", OWN) not in (OWN, MEMBERS) and "hooked" not in record


def _has_own_codec(record: Record) -> bool:
    given = record.get("kwargs", {}).get("decompression_fn")
    return record["keeps_rows_as"] == COMPRESSED and ("user_class" in record or given is not None)
