"""The same rows in the forms that programs give them: other containers, dtypes and strides."""

import random

import numpy as np
import torch
from tensordict import TensorDict, lazy_stack

from tests.machine.rows import DEFAULTS, LONGEST, leaves_in, path


def _strided(array):
    return np.repeat(array[..., None], 2, -1)[..., 1]


def _permuted(array):
    return np.array(array, order="F")


def _reversed(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


def _read_only(array):
    return np.broadcast_to(array.copy(), array.shape)


def _swapped(array):
    return array.astype(array.dtype.newbyteorder())


def _listed(array):
    """Python's numbers, which a first write reads as the float32 and int64 that they came from."""
    return array if array.dtype == np.uint8 else array.tolist()


def _scalars(array):
    return list(array) if array.ndim else array[()]


OF_TENSORS = [np.copy, np.copy, _strided, _permuted]
OF_ARRAYS = [*OF_TENSORS, _reversed, _read_only, _swapped, _listed, _listed, _scalars, _scalars]
OTHER_DTYPES = {"float32": "float64", "int64": "int32"}
CONTAINERS = ["tidy", "tensordict", "lazy_stack", "dict", "dict", "flat_dict", "mixed_dict"]


def in_form(data, seed, *, recast, defaults, listed):
    """Return a write's TensorDict in the form that `seed` stands for, whatever its length.

    With `recast` the dtypes are fixed, so others may be given. With `defaults`, keys that hold
    theirs may be left out. With `listed`, a list of rows is taken.
    """
    dice = random.Random(seed)
    container = dice.choice(CONTAINERS)
    if container == "tidy":
        return data
    leaves, plainly, is_dict = {}, dice.random() < 0.3, container.split("_")[-1] == "dict"
    for key, leaf in leaves_in(data).items():
        as_array = is_dict and (container != "mixed_dict" or dice.random() < 0.5)
        lay_out = np.copy if plainly else dice.choice(OF_ARRAYS if as_array else OF_TENSORS)
        other, optional = dice.random(), dice.random() < 0.5
        if not isinstance(leaf, torch.Tensor):
            text = np.array(leaf.tolist())
            leaves[key] = (text if other < 0.5 else text.tolist()) if is_dict else leaf
            continue
        if leaf.is_nested:
            rows = [lay_out(row.numpy()) if as_array else row.clone() for row in leaf.unbind()]
            leaves[key] = rows if is_dict and optional and recast else leaf.clone()
            continue
        array = leaf.numpy()
        if key in LONGEST and not (recast or len(array)):
            lay_out = np.copy  # An empty list tells no dtype.
        if defaults and optional and key in DEFAULTS and (array == DEFAULTS[key]).all():
            continue
        if recast and other < 0.3:
            array = array.astype(OTHER_DTYPES.get(array.dtype.name, array.dtype))
        leaves[key] = lay_out(array) if as_array else torch.from_numpy(lay_out(array))
    if dice.random() < 0.5:
        _alias(leaves)
    if dice.random() < 0.3:
        leaves = dict(reversed(leaves.items()))
    return _contained(leaves, container, data.batch_size, listed)


def _alias(leaves):
    """Put one tensor or array under all keys whose values are equal."""
    seen = {}
    for key, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor | np.ndarray) and not getattr(leaf, "is_nested", False):
            array = np.asarray(leaf)
            leaves[key] = seen.setdefault((array.dtype, array.shape, array.tobytes()), leaf)


def _contained(leaves, container, shape, listed):
    if container == "flat_dict":
        return {path(key) if "." in key else key: leaf for key, leaf in leaves.items()}
    if container in ("dict", "mixed_dict"):
        nested = {}
        for key, leaf in leaves.items():
            *parents, name = path(key)
            holder = nested
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[name] = leaf
        return nested
    data = TensorDict({path(key): leaf for key, leaf in leaves.items()}, batch_size=shape)
    if container == "tensordict" or not shape:
        return data
    rows = list(data.unbind(-1))
    return rows if listed else lazy_stack(rows, len(shape) - 1)


def spoil(data):
    """Zero what was written, which the buffer must not have kept hold of."""
    if isinstance(data, torch.Tensor):
        (data.values() if data.is_nested else data).zero_()
    elif isinstance(data, np.ndarray):
        if data.flags.writeable:
            data.fill(0)
    elif isinstance(data, dict | list) or hasattr(data, "tensordicts"):
        parts = getattr(data, "tensordicts", data)
        for part in parts.values() if isinstance(parts, dict) else parts:
            spoil(part)
    elif isinstance(data, TensorDict):
        spoil(dict(data.items()))
