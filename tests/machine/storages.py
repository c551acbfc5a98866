"""The storages that a configuration can name, and the sizes of their rows."""

import itertools
from typing import NamedTuple

import torch

import tensorreplay as tr
from tests.machine import placing
from tests.machine.environments import Dice
from tests.machine.rows import DEFAULTS, as_tensordict, path


class Size(NamedTuple):
    side: int
    """A row holds four frames of this width."""
    capacity: int


SIZES = {
    "small": Size(24, 12),
    "tiny": Size(24, 3),
    "atari": Size(84, 30),  # Arrays of many checkpoint blocks, so that later saves are patches.
    "many": Size(4, 1200),  # More rows than the journal's log has entries.
    "huge": Size(400, 9),  # Leaves above 256 kB, and several rows to a piece of 4 MB.
    "giant": Size(1040, 3),  # Rows above 4 MB.
}
OPTIONS = {
    "consolidated": {"consolidated": True},
    "interleave": {"interleave": True},
    "deduplicate": {"deduplicate": {"pixels": 2, "state": 1}},
    "zstd": {"compress": {"pixels": "zstd"}},
    "lz4": {"compress": {"pixels": "lz4"}},
    "dtypes": {"dtypes": {"state": torch.float16, "action": torch.uint8}},
}
"""Words that add arguments to a lazy storage."""
LISTS = {
    "list": tr.ListStorage,
    "lazy_stack": tr.LazyStackStorage,
    "compressed_list": tr.CompressedListStorage,
}


def build_storage(store, workshop):
    """Return a new storage for a twin's `store`."""
    words = store.words
    options = {"device": placing.device()} if "on_device" in words else {}
    for word in words & LISTS.keys():
        return LISTS[word](store.capacity, **options)
    if "tensor" in words:
        data = as_tensordict(store.first_rows, store.side)
        return tr.TensorStorage(
            data.to(**options, non_blocking=False) if options else data, **options
        )
    options |= {"ndim": 2} if store.lanes > 1 else {}
    for word in sorted(words & OPTIONS.keys()):
        options |= OPTIONS[word]
    if {"deduplicate", "dtypes"} <= words:
        options["dtypes"] = options["dtypes"] | {("next", "state"): torch.float16}
    if store.room:
        options["ragged"] = {path(key): room for key, room in store.room.items()}
    if "declared" in words:
        example = store.environments.stray(Dice(0, itertools.count(1)))
        options["schema"] = as_tensordict([example], store.side)[0]
        options["defaults"] = {path(key): value for key, value in DEFAULTS.items()}
    if "memmap" in words:
        return tr.LazyMemmapStorage(store.capacity, scratch_dir=workshop.scratch_dir(), **options)
    return tr.LazyTensorStorage(store.capacity, **options)
