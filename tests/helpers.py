"""Builders and assertions shared by the tests.

Storage kinds are given by name, so that one test can build the same buffer from `tensorreplay`
and from `torchrl.data`.
"""

import numpy as np
import pytest
import torch
from scipy import stats
from tensordict import TensorDict

import tensorreplay

LAZY_KINDS = ["LazyTensorStorage", "LazyMemmapStorage"]
LIST_KINDS = ["ListStorage", "LazyStackStorage"]
METADATA = ("index", "index_generation", "priority_weight")

every_storage = pytest.mark.parametrize("kind", LAZY_KINDS + LIST_KINDS)
lazy_storages = pytest.mark.parametrize("kind", LAZY_KINDS)
list_storages = pytest.mark.parametrize("kind", LIST_KINDS)


def numbered(numbers, **extra):
    """Rows, of any batch shape, in which every leaf holds the row's serial number."""
    serial = torch.as_tensor(numbers, dtype=torch.int64).clone()
    leaves = {
        "serial": serial,
        "obs": serial[..., None].expand(*serial.shape, 3).float(),
        "next": {"obs": serial[..., None, None].expand(*serial.shape, 2, 2).double()},
    }
    return TensorDict({**leaves, **extra}, batch_size=serial.shape)


def rows(start, stop, **extra):
    """The rows numbered `start` to `stop - 1`."""
    return numbered(torch.arange(start, stop), **extra)


def row(number, **extra):
    """One numbered row, without a batch dimension."""
    return numbered(number, **extra)


def serials(data):
    """The serial numbers of a batch or a whole buffer, having checked that no row is torn."""
    if isinstance(data, tensorreplay.ReplayBuffer):
        if len(data) == 0:
            return []
        data = data[:]
    serial = data["serial"].cpu()
    whole = numbered(serial)
    for key in ("obs", ("next", "obs")):
        assert torch.equal(data[key].cpu(), whole[key]), f"{key} belongs to another row"
    return serial.tolist()


def steps(*batch_size):
    """Random transitions with the keys and dtypes that a collector yields."""

    def flags():
        return {
            name: torch.rand(*batch_size, 1) < 0.2 for name in ("done", "terminated", "truncated")
        }

    return TensorDict(
        {
            "observation": torch.randn(*batch_size, 4),
            "pixels": torch.randint(256, (*batch_size, 3, 5, 5), dtype=torch.uint8),
            "action": torch.randint(2, batch_size),
            "collector": {"traj_ids": torch.randint(9, batch_size)},
            "next": {
                "observation": torch.randn(*batch_size, 4),
                "reward": torch.randn(*batch_size, 1),
                **flags(),
            },
            **flags(),
        },
        batch_size=batch_size,
    )


def buffer(capacity=8, fill=0, *, kind="LazyTensorStorage", lib=tensorreplay, **kwargs):
    """A `TensorDictReplayBuffer` that has been given the rows 0 to `fill - 1`."""
    rb = lib.TensorDictReplayBuffer(storage=getattr(lib, kind)(capacity), **kwargs)
    if fill:
        rb.extend(rows(0, fill))
    return rb


def prioritized(capacity=8, fill=0, *, kind="LazyTensorStorage", lib=tensorreplay, **kwargs):
    """Like `buffer`, but prioritized, with alpha and beta 1 unless given."""
    kwargs = {"alpha": 1.0, "beta": 1.0, **kwargs}
    if "storage" not in kwargs:
        kwargs["storage"] = getattr(lib, kind)(capacity)
    rb = lib.TensorDictPrioritizedReplayBuffer(**kwargs)
    if fill:
        rb.extend(rows(0, fill))
    return rb


def assert_same(actual, expected, *, ignore=METADATA):
    """Assert equal batch sizes, keys, dtypes and values, apart from the keys in `ignore`."""
    actual, expected = actual.exclude(*ignore), expected.exclude(*ignore)
    assert actual.batch_size == expected.batch_size
    keys = set(expected.keys(include_nested=True, leaves_only=True))
    assert set(actual.keys(include_nested=True, leaves_only=True)) == keys
    for key in keys:
        got, want = actual[key].detach().cpu(), expected[key].detach().cpu()
        assert got.dtype == want.dtype, f"{key}: {got.dtype} is not {want.dtype}"
        assert torch.equal(got, want), f"{key}: {got} is not {want}"


def assert_priorities(rb, expected):
    """Assert the priority of every stored row."""
    assert rb.sampler.priorities.tolist() == pytest.approx(list(expected), rel=1e-6, abs=1e-12)


def assert_frequencies(draws, weights):
    """Chi-square test that `i` was drawn in proportion to `weights[i]`, and nothing else was."""
    weights = np.asarray(weights, dtype=np.float64)
    counts = np.bincount(torch.as_tensor(draws).cpu().flatten().numpy(), minlength=len(weights))
    assert len(counts) == len(weights), f"drew {len(counts) - 1}, past the end"
    possible = weights > 0
    assert not counts[~possible].any(), f"drew something of weight zero: {counts}"
    if possible.sum() > 1:
        expected = weights[possible] / weights.sum() * counts.sum()
        assert stats.chisquare(counts[possible], expected).pvalue > 1e-4, (counts, expected)
