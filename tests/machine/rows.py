"""Rows as plain Python values, and as the TensorDicts that they stand for."""

import functools
import itertools
from contextvars import ContextVar

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, is_leaf_nontensor

from tests.machine.placing import array_of

PRIORITY = "td_error"
DEFAULTS = {"env": 0, "next.truncated": False}
"""What a declared schema has for keys that a write lacks."""
LONGEST = {"tokens": 6, "next.marks": 3}
"""The ragged keys. Their elements are never 0, so arrays have them padded with that."""
LEFT_OUT = ContextVar("left_out", default=frozenset())
"""The keys that the batch being checked was not asked for."""


class Row(dict):
    """Numbers, or tuples of them, under dotted keys. Never edited, so copies of a twin share it."""

    def __or__(self, changes):
        return Row({**self, **changes})

    def __deepcopy__(self, memo):
        return self


@functools.cache
def _noise(size):
    """Return views of random bytes, and masks that let from none to all of them through."""
    noise = np.random.default_rng(0).integers(256, size=size + 1000, dtype=np.uint8)
    masks = np.arange(size) < np.array([0, 0.1, 0.35, 0.7, 1])[:, None] * size
    return np.lib.stride_tricks.sliding_window_view(noise, size), masks


def frames(numbers, side):
    """Return frames that compress to unlike sizes. No two are alike, and number 0 is black."""
    views, masks = _noise(side * side)
    found = views[numbers % 997] * masks[numbers % 5]
    found[..., -4:] = numbers.astype(np.int32)[..., None].view(np.uint8)
    return found.reshape(*numbers.shape, side, side)


def _floats(values, side):
    return values.astype(np.float32)


def _column(values, side):
    return values[..., None]


def _elements(values, side):
    """Each value is a length and a serial number."""
    places = np.arange(max(LONGEST.values()))
    return (values[..., 1:] * 8 + places) * (places < values[..., :1])


LEAVES = {
    "tokens": _elements,
    "marks": lambda values, side: (_elements(values, side)[..., None] * [1, -1]).astype(np.float32),
    "pixels": frames,
    "state": lambda values, side: (values[..., None] * [1, 0.5, -1]).astype(np.float32),
    **dict.fromkeys(["score", PRIORITY], _floats),
    **dict.fromkeys(["reward", "discount"], lambda values, side: _floats(values, side)[..., None]),
    **dict.fromkeys(["done", "terminated", "truncated", "desired_goal", "achieved_goal"], _column),
}
"""How values become an array, by the last part of their key. Others are taken as they are."""


def as_arrays(rows, side):
    """Return an array for each key of some rows, whose frames are `side` pixels wide."""
    arrays = {}
    for key in rows[0]:
        values, convert = np.array([row[key] for row in rows]), LEAVES.get(key.rpartition(".")[2])
        arrays[key] = values if convert is None else convert(values, side)
    return arrays


def as_tensordict(rows, side):
    leaves = {path(key): _leaf(key, array) for key, array in as_arrays(rows, side).items()}
    return TensorDict(leaves, batch_size=[len(rows)])


def _leaf(key, array):
    if key in LONGEST:
        rows = [torch.from_numpy(row[: np.count_nonzero(row) // row[0].size]) for row in array]
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    return NonTensorStack(*array.tolist()) if array.dtype.kind == "U" else torch.from_numpy(array)


def _array(key, leaf, dims):
    if key not in LONGEST:
        return array_of(leaf) if isinstance(leaf, torch.Tensor) else np.array(leaf.tolist())
    if not leaf.is_nested:  # It is one row, or an ensemble has padded it.
        room = [(0, 0)] * leaf.ndim
        room[dims] = 0, max(LONGEST.values()) - leaf.shape[dims]
        return np.pad(array_of(leaf), room)
    values, offsets = array_of(leaf.values()), leaf.offsets().tolist()
    assert values.all() and (offsets[0], offsets[-1]) == (0, len(values)), f"{key} is {leaf}"
    array = np.zeros((len(offsets) - 1, max(LONGEST.values()), *values.shape[1:]), values.dtype)
    for row, (start, end) in zip(array, itertools.pairwise(offsets), strict=True):
        row[: end - start] = values[start:end]
    return array


def path(key):
    return tuple(key.split("."))


def leaves_in(data):
    """Return a TensorDict's tensors and text, under dotted keys."""
    leaves = data.items(True, True, is_leaf=is_leaf_nontensor)
    return {key if isinstance(key, str) else ".".join(key): leaf for key, leaf in leaves}


def arrays_of(data):
    """Return the leaves of a batch, or of a list of rows, with one flat batch dimension."""
    if isinstance(data, list):
        rows = [arrays_of(row) for row in data]
        return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
    count, dims = data.batch_size.numel(), data.batch_dims
    arrays = {key: _array(key, leaf, dims) for key, leaf in leaves_in(data).items()}
    return {key: array.reshape(count, *array.shape[dims:]) for key, array in arrays.items()}


def assert_rows(arrays, rows, side, *, padded=False):
    """Assert that arrays hold these rows. If `padded`, zeros may follow in any dimension."""
    for key, wanted in as_arrays(rows, side).items():
        if key.removesuffix("_is_pad") in LEFT_OUT.get():
            assert key not in arrays, f"{key} was not asked for"
            continue
        found = arrays[key]
        if padded and found.shape != wanted.shape:
            room = [(0, max(0, a - b)) for a, b in zip(found.shape, wanted.shape, strict=True)]
            wanted = np.pad(wanted, room)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), (
            f"{key} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
        )
        if not np.array_equal(found, wanted):
            at = int((found != wanted).reshape(len(rows), -1).any(1).argmax())
            raise AssertionError(
                f"{key} of row {at} is {found[at].ravel()[-8:]}, not {wanted[at].ravel()[-8:]}. "
                f"The row should be {rows[at]}"
            )
