"""Look into a checkpoint without the code that it was saved with."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tensorreplay.checkpoint.building import needs_of
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.errors import blaming
from tensorreplay.checkpoint.image import HEAP
from tensorreplay.checkpoint.journal import OWN
from tensorreplay.checkpoint.reading import PathLike, opened
from tensorreplay.checkpoint.restore import open_storage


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
    with opened(path, verify=verify) as image, blaming(image.origin):
        decode, storages = Decoder(image.arrays[HEAP].copy(), trust), {}
        priorities: dict[str, torch.Tensor] = {}
        for number, record in enumerate(image.parts):
            children = (image.parts[child] for child in record["parts"].values())
            is_leaf = "length" in record and not any("length" in child for child in children)
            if is_leaf and record["keeps_rows_as"] != OWN and "hooked" not in record:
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
