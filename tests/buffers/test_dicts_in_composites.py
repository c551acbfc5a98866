"""Buffers that are made of others take dicts of arrays, numbers and strings too."""

import numpy as np
import pytest
import torch

import tensorreplay as tr
from tensorreplay.buffers import shared


def buffer(**options):
    return tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8, **options))


def test_rows_are_routed_by_id_or_by_name():
    rb = tr.ReplayBufferEnsemble(buffer(), buffer(), routing_key="to", names=["a", "b"])
    where = rb.extend({"to": ["b", "a", "b"], "next": {"x": np.arange(6.0)[::2]}, "task": "lift"})
    assert where["buffer_ids"].tolist() == [1, 0, 1]
    assert rb.add({"to": "a", "next": {"x": 0.1}, "task": "push"})["index"] == 1
    assert rb["a"]["next", "x"].tolist() == [2, 0.1]
    assert list(rb["a"][:]["task"]) == ["lift", "push"]
    rb = tr.ReplayBufferEnsemble(buffer(), buffer(), routing_key="to")
    assert rb.add({"to": np.uint8(1), "x": True})["buffer_ids"] == 1
    with pytest.raises(tr.SchemaError, match="'x'"):
        rb.extend({"to": [0, 1], "x": [True] * 3})
    assert (len(rb[0]), len(rb[1])) == (0, 1)


def test_a_members_first_floats_get_the_default_dtype():
    rb = tr.ReplayBufferEnsemble(buffer(), buffer(), routing_key="to")
    for member in (0, 1, 0):
        rb.add({"to": member, "x": 0.1})
    assert rb[0]["x"].dtype is rb[1]["x"].dtype is torch.float32


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_dict_for_a_routing_dim_has_members_and_steps(dim):
    rb, x = (
        tr.ReplayBufferEnsemble(buffer(), buffer(), routing_dim=dim),
        np.arange(24).reshape(2, 3, 4),
    )
    rb.extend({"x": x.swapaxes(0, abs(dim))})
    assert rb[1]["x"].tolist() == x[1].tolist()


def test_offline_to_online():
    offline = buffer()
    offline.extend({"x": np.zeros(4, np.float32)})
    rb = tr.OfflineToOnlineReplayBuffer(offline, online_capacity=8, offline_fraction=0.5)
    rb.add({"x": 1.0})
    rb.extend({"x": [1, 1]})
    assert sorted(rb.sample(4, keys=["x"])["x"].tolist()) == [0, 0, 1, 1]


@pytest.mark.parametrize("lockstep", [False, True])
def test_joint_steps(lockstep):
    policies = {name: tr.PolicyReplayBuffer(16) for name in ("cat", "mice")}
    rb = tr.MultiAgentReplayBuffer(
        policies["cat"] if lockstep else policies,
        policy_map={"cat": "cat"},
        group_map={"mice": ["tom", "tim"]},
    )

    def step(x):
        after = {"cat": {"reward": x}, "mice": {"reward": [x, x]}}
        return {"cat": {"x": x}, "mice": {"x": [x, -x]}, "state": x, "next": after}

    rb.add(step(np.float64(1)))
    rb.add(step(0.1))
    rb.extend([step(2), step(3.0)])
    x, pair = np.array([4.0]), np.array([[4.0, -4.0]])
    after = {"cat": {"reward": x}, "mice": {"reward": pair}}
    rb.extend({"cat": {"x": x}, "mice": {"x": pair}, "state": x, "next": after})
    cat, mice = (rb[name][:][name] if lockstep else rb[name][:] for name in policies)
    assert cat["x"].tolist() == [1, 0.1, 2, 3, 4]
    assert mice["x"].flatten().tolist()[-4:] == [3, -3, 4, -4]
    with pytest.raises(tr.SchemaError, match="2 agents"):
        rb.add(step(1.0) | {"mice": {"x": [1, 2, 3]}})


@pytest.mark.parametrize("dress", [lambda x: x, lambda x: {"a": {"b": x}}])
def test_rollout_states(dress):
    def seeds(count, generator):
        return {"state": dress(np.zeros((count, 2)))}

    pool = tr.RolloutStateBuffer(tr.LazyTensorStorage(2), seeds, 5)
    plan = pool.plan(2)
    with pytest.raises(tr.SchemaError, match="numbers"):
        pool.commit(plan, dress(np.array([["a", "b"]] * 2)))
    pool.commit(plan, dress(np.full((2, 4), 0.1)[:, ::-2]))
    assert (pool[:]["state"] == 0.1).all()


@pytest.mark.parametrize("kind", [tr.ReplayBuffer, tr.TensorDictReplayBuffer])
def test_a_shared_buffer_writes_a_large_dict_in_pieces(kind, monkeypatch):
    monkeypatch.setattr(shared, "PIECE_BYTES", 16)
    rb, tenths = kind(storage=tr.LazyTensorStorage(16), shared=True), [0.1, 0.2, 0.3, 0.4, 0.5]
    rb.extend({"x": np.array(tenths), "n": {"m": torch.arange(5)}})
    assert rb.extend({"x": tenths, "n": {"m": list(range(5))}}).tolist() == [5, 6, 7, 8, 9]
    assert rb[:]["x"].tolist() == tenths * 2
