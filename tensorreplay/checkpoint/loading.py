"""Rebuild what was saved from its folder alone."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tensorreplay import interrupts
from tensorreplay.arena.dtypes import for_keeps
from tensorreplay.checkpoint import names
from tensorreplay.checkpoint.building import Builder, match, needs_of
from tensorreplay.checkpoint.decoding import Trust
from tensorreplay.checkpoint.errors import blaming, require
from tensorreplay.checkpoint.reading import MANIFEST, PathLike, opened
from tensorreplay.checkpoint.restore import restore
from tensorreplay.checks import row_count
from tensorreplay.registry import FOREIGN_LOADERS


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
    max_size: int | None = None,
    device: torch.device | str | None = None,
    scratch_dir: PathLike | None = None,
    types: Iterable[type] = (),
    allow_pickle: bool = False,
    verify: bool = True,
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
    foreign = load_foreign(path, None, **({"mmap": True} if mmap else {}), **placement, **code)
    if foreign is not None:
        return foreign
    with interrupts.deferred, for_keeps(), opened(path, verify=verify) as image:
        with blaming(image.origin):
            needs = needs_of(image)
        given = match(needs, code)
        with blaming(image.origin):
            builder = Builder(image, trust, given, {"device": "cpu"} if mmap else placement, mmap)
            root = builder.part(len(image.parts) - 1)
            require(
                callable(getattr(root, "loads", None)), "it is not of a buffer or one of its parts"
            )
        for name in placement.keys() - builder.used:
            raise ValueError(f"no storage that the checkpoint rebuilds takes a {name}")
        restore(root, image, trust, mmap=mmap)
    return root
