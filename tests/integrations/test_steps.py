"""Environments that advance on their own."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.integrations import add_steps

FRAMES = np.random.default_rng(0).integers(256, size=(5000, 12, 12), dtype=np.uint8)


def fill(rb, how, count=4):
    """Environment e is at state 1000 e + t. An episode ends at every seventh."""
    random, states = np.random.default_rng(1), np.arange(count) * 1000
    for _ in range(90):
        mask = random.random(count) < np.linspace(0.2, 0.9, count)
        at = random.permutation(np.flatnonzero(mask)) if how == "ids" else np.arange(count)
        now = states[at]
        after = {"state": now + 1, "pixels": FRAMES[now + 1], "reward": np.ones(len(at), "f")}
        steps = {"state": now, "pixels": FRAMES[now], "next": {**after, "done": now % 7 == 6}}
        if how == "tensordict":
            steps = TensorDict(steps, [count]).lock_()
        index = add_steps(rb, steps, **{"ids": at} if how == "ids" else {"mask": mask})
        assert len(index) == mask.sum() and "collector" not in steps
        states = states + mask
    return states


@pytest.mark.parametrize("how", ["mask", "ids", "tensordict"])
def test_slices_returns_and_deduplication_follow_each_environment(how):
    storage = tr.LazyTensorStorage(100, deduplicate="pixels")
    returns = tr.TensorDictReplayBuffer(storage=storage, views=[tr.NStep(3, 1.0)])
    slices = tr.TensorDictReplayBuffer(storage=storage, sampler=tr.SliceSampler(slice_len=4))
    newest = torch.from_numpy(fill(returns, how))
    batch = returns.sample(400)
    state = batch["state"]
    steps = torch.minimum(7 - state % 7, newest[state // 1000] - state).clamp(max=3)
    assert torch.equal(batch["next", "state"], state + steps)
    assert np.array_equal(batch["next", "pixels"], FRAMES[state + steps])
    runs = slices.sample(400)["state"].view(-1, 4)
    assert runs.diff().eq(1).all() and (runs[:, :-1] % 7 != 6).all()
    assert storage.nbytes < 2 * 100 * FRAMES[0].nbytes + 10_000


def test_lists_tuples_text_and_other_collector_keys():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8))
    rows = [np.zeros(2), np.ones(2)]
    steps = {"x": rows, "pair": (np.arange(2), ["a", "b"]), "task": "t", "collector": {"n": [3, 4]}}
    add_steps(rb, steps, mask=torch.tensor([[False], [True]]), ids=[2**62, -5])
    row = rb[0]
    assert (row["x"].tolist(), row["pair", "1"], row["task"]) == ([1, 1], "b", "t")
    assert (len(rb), row["collector", "n"], row["collector", "env_ids"]) == (1, 4, -5)


@pytest.mark.parametrize(
    "ndim, extra, options, cause",
    [
        (1, 2, {"mask": [0, 1]}, "mask needs one bool"),
        (1, 2, {"mask": [True]}, "each of the 2 steps"),
        (1, 2, {"ids": [0.0, 1.0]}, "ids needs one integer"),
        (1, 2, {"ids": [3, 3]}, "distinct"),
        (1, 3, {"mask": [True, False]}, "expected 2 rows"),
        (2, 2, {"mask": [True, False]}, "ndim=1"),
        (2, 2, {"ids": [1, 0]}, "ndim=1"),
    ],
)
def test_refusals(ndim, extra, options, cause):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8, ndim=ndim))
    with pytest.raises((ValueError, tr.SchemaError), match=cause):
        add_steps(rb, {"x": np.zeros(2), "y": np.zeros(extra)}, **options)
    assert len(rb) == 0
