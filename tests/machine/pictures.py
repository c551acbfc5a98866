"""All that a user can see of a buffer, in a form that compares: a dict of labelled values."""

import copy
import itertools
import zlib

import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from tests.machine.environments import Dice
from tests.machine.rows import leaves_in
from tests.machine.twin.node import PREFETCH

SERVED = "batches served"
"""Counted as a batch leaves, which is after its draw and its transforms."""
_SERVED_STATS = ("sample_calls", "samples_returned", "sampled_rows", "sampled_bytes")


def digest(value):
    """Return a checksum for each tensor of any batch, in its place."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return digest([value.values(), value.offsets()])
        array = value.cpu().contiguous().numpy()
        return array.tolist() if array.size <= 12 else (array.shape, zlib.crc32(array))
    if is_non_tensor(value):
        return value.tolist()
    if isinstance(value, LazyStackedTensorDict):
        return digest(list(value.tensordicts))
    if is_tensor_collection(value):
        return {key: digest(leaf) for key, leaf in leaves_in(value).items()}
    return [digest(each) for each in value] if isinstance(value, list) else value


def counts(real):
    """Return a buffer's statistics, but for what a queue of prefetched batches happens to hold."""
    stats = {key: value for key, value in real.stats().items() if key != "prefetch_queue_size"}
    served = [stats.pop(key, None) for key in _SERVED_STATS]
    return {"counts": stats, SERVED: served}


def picture(twin, real, *, use_up=False):
    """Return rows, counts and priorities, and what the next samples and writes would give.

    With `use_up` those go to the buffer itself, whose stale caches a copy would make anew.
    """
    found, spare = {}, real if use_up else copy.deepcopy(real)
    for node, buffer in twin.beside(real):
        if not node.children:
            found[node.name, "rows"] = digest(buffer.storage[:]) if len(buffer.storage) else None
            found |= {(node.name, label): value for label, value in counts(buffer).items()}
            found[node.name, "drawable"] = digest(buffer.drawable_index())
            found[node.name, "draws"] = buffer.count_draws and digest(buffer.draw_counts())
    return found | _future(twin, spare)


def _future(twin, spare):
    """Use up a copy: sample, write, and sample again, which shows cursors and random streams."""
    found, nodes = {}, list(twin.beside(spare))
    for node, buffer in nodes:
        if "global_seed" in node.words and hasattr(buffer, "set_rng"):
            buffer.set_rng(torch.Generator().manual_seed(node.place))
        if not node.children and node.priorities:
            shown = digest(buffer.sampler.priorities), buffer.sampler.default_priority
            found[node.name, "priorities"] = shown, buffer.dropped_updates
    readers = [(node, buffer) for node, buffer in nodes if node.samples]
    for node, buffer in readers:
        found[node.name, "next batches"] = _batches(node, buffer)
    for node, buffer in nodes:
        if node.writes and not (node.parent and node.parent.writes) and "same" not in node.words:
            found[node.name, "next write"] = digest(buffer.extend(_probe(node)))
    for node, buffer in readers[:1]:
        found[node.name, "later batches"] = _batches(node, buffer)
    return found


def _batches(node, buffer):
    sizes = node.sizes[:1] * (1 + PREFETCH * ("prefetch" in node.words))
    return [digest(buffer.sample(size)) for size in sizes if buffer.can_sample(size)]


def _probe(node):
    """Return steps that are the same whatever has been written: those of new environments."""
    latest = [(store.environments, store.environments.latest) for store in node.stores()]
    for environments, steps in latest:
        environments.latest = [None] * len(steps)
    offer = node.draft(Dice(0, itertools.count(900_000)), 2)
    for environments, steps in latest:
        environments.latest = steps
    return node.as_data(offer, False)


def files(folder):
    """Return a checksum of each checkpoint's files, and the names of memory-mapped ones."""
    return {
        ("disk", str(path.relative_to(folder))): (
            "scratch" in path.parent.name or zlib.crc32(path.read_bytes())
        )
        for path in folder.rglob("*")
        if path.is_file()
    }


def differences(first, second):
    return sorted(key for key in first | second if first.get(key) != second.get(key))


def matches(found, wanted, other):
    """A batch that was drawn and never handed over may count as served, or not."""
    return all(key[1] == SERVED and found[key] == other[key] for key in differences(found, wanted))


def assert_alike(found, wanted, problem):
    labels = differences(found, wanted)
    assert not labels, (
        f"{problem}: {labels}. The first is {str(found.get(labels[0]))[:600]}, "
        f"not {str(wanted.get(labels[0]))[:600]}"
    )
