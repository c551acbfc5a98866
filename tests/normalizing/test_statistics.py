"""Statistics beside NumPy's, on all the rows at once."""

import json
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr


def buffer_of(storage=None, views=(), **leaves):
    count = len(next(iter(leaves.values())))
    storage = tr.LazyTensorStorage(count) if storage is None else storage
    rb = tr.TensorDictReplayBuffer(storage=storage, views=views)
    rb.extend(TensorDict(leaves, batch_size=[count]))
    return rb


def assert_agree(stats, key, values, within=0.0):
    values, found = values.double().numpy(), stats[key]
    assert found.rows == len(values)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, name), getattr(values, name)(0), 1e-7, 1e-12)
    for q in (0.01, 0.1, 0.5, 0.99):
        low, high = np.quantile(values, [q - within, q + within], 0)
        estimate, slack = stats.quantile(key, q).numpy(), 1e-12 * (1 + abs(high))
        assert (low - slack <= estimate).all()
        assert (estimate <= high + slack).all()


def awkward(count):
    """A large offset, a heavy tail, a drift, a constant and a gripper."""
    noise = torch.randn(count, dtype=torch.float64)
    columns = 1e9 + noise, (4 * noise).exp(), torch.arange(count), noise * 0 + 0.1, noise > 1
    return torch.stack([column.double() for column in columns], 1)


@pytest.mark.parametrize(("count", "within"), [(1, 0), (8192, 0), (300_000, 0.002)])
def test_streamed_running_and_merged_agree_with_numpy(count, within):
    values = awkward(count)
    running, merged = tr.Statistics(), tr.Statistics()
    for rows in values.split(777):
        running.update({"x": rows})
    for rows in values.split(70_001):
        merged.merge(tr.Statistics().update({"x": rows}))
    for stats in (tr.Statistics.of(buffer_of(x=values)), running, merged):
        assert_agree(stats, "x", values, within)
        assert stats["x"].std[3] == 0


@pytest.mark.parametrize("kind", ["memmap", "list", "narrowed"])
def test_only_drawable_rows_count(kind):
    values = torch.randint(100, (60, 3)).float()
    storage = {
        "memmap": lambda: tr.LazyMemmapStorage(100),
        "list": lambda: tr.ListStorage(100),
        "narrowed": lambda: tr.LazyTensorStorage(100, compress=["x"]),
    }[kind]()
    rb = buffer_of(storage, x=values, n=torch.arange(60), done=torch.zeros(60, dtype=torch.bool))
    rb.remove(slice(10))
    stats = tr.Statistics.of(rb.subset(slice(30)))
    assert sorted(stats.keys()) == ["n", "x"]
    assert_agree(stats, "x", values[10:40])


@pytest.mark.parametrize("last", [False, True])
def test_images_go_by_channel_from_zero_to_one(last):
    frames = (
        torch.randint(256, (40, 3, 32, 24), dtype=torch.uint8)
        // torch.tensor([[[1]], [[2]], [[4]]]).byte()
    )
    stats = tr.Statistics.of(buffer_of(top=frames.movedim(1, -1) if last else frames))
    pixels = frames.movedim(1, 0).flatten(1).double() / 255
    assert stats["top"].mean.shape == ((1, 1, 3) if last else (3, 1, 1))
    torch.testing.assert_close(stats["top"].std.flatten(), pixels.std(1, correction=0))
    assert (stats.quantile("top", 0.9).flatten() - pixels.quantile(0.9, 1)).abs().max() < 0.005


def test_padded_steps_of_a_window_do_not_count():
    rb = buffer_of(views=[tr.Windows({"x": [0, 1, 2]})], x=torch.randn(6, 2), episode=[0] * 6)
    batch = rb.sample(20)
    assert_agree(tr.Statistics(["x"]).update(batch), "x", batch["x"][~batch["x_is_pad"]])


def test_bad_values_are_named_and_change_nothing():
    values = torch.ones(50, 2)
    stats = tr.Statistics().update({"a": values, "b": values})
    before, broken = stats.to_dict(), values.clone()
    broken[37, 1] = torch.nan
    with pytest.raises(ValueError, match=r"'b' has NaN or infinity in row 37"):
        stats.update({"a": values * 2, "b": broken})
    with pytest.raises(ValueError, match=r"'b' has statistics of shape \[2\]"):
        stats.update({"a": values * 2, "b": torch.ones(50, 3)})
    assert stats.to_dict() == before
    with pytest.raises(ValueError, match="slot 37"):
        tr.Statistics.of(buffer_of(b=broken))
    with pytest.raises(KeyError, match="no key 'c'"):
        tr.Statistics.of(buffer_of(b=values), ["c"])


def test_given_quantiles_last_until_more_rows_come():
    values = awkward(100)
    plain = json.loads(json.dumps(tr.Statistics().update({"a": {"b": values}}).to_dict()))
    stats = tr.Statistics.from_dict(plain)
    assert_agree(stats, ("a", "b"), values)
    stats.update({"a": {"b": values}})
    assert stats["a.b"].rows == 200
    with pytest.raises(ValueError, match="lack the quantile"):
        stats.quantile("a.b", 0.01)


def test_a_saved_or_pickled_copy_goes_on_alike(tmp_path):
    stats, more = tr.Statistics(["x"]).update({"x": awkward(20_000)}), {"x": awkward(9000)}
    stats.dumps(tmp_path)
    twins = [tr.load(tmp_path), pickle.loads(pickle.dumps(stats))]
    expected = stats.update(more).to_dict()
    assert all(twin.update(more).to_dict() == expected for twin in twins)
