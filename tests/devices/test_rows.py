"""Rows cross between the host and a device in one copy, and only the host ever waits for them."""

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

import tensorreplay as tr
from tensorreplay.kernels import mover


def rows(*lead, extra=False):
    data = {
        "obs": torch.randn(*lead, 3),
        "action": torch.randint(9, lead),
        "next": {"obs": torch.randn(*lead, 3), "done": torch.rand(*lead, 1) > 0.5},
    }
    if extra:
        data["rare"] = torch.randint(999, (*lead, 3)).to(torch.uint16)
        data |= {"half": torch.randn(lead).bfloat16(), "none": torch.zeros(*lead, 0)}
        data["turned"] = torch.randn(*lead, 2, 3).mT
    return TensorDict(data, lead)


def buffers(device, size=10, ndim=1, **options):
    """A buffer on the device, and its twin on the host."""
    return [
        tr.TensorDictReplayBuffer(
            storage=tr.LazyTensorStorage(size, device=d, ndim=ndim), **options
        )
        for d in (device, "cpu")
    ]


def same(one, other):
    return all(
        (leaf.cpu().tolist(), leaf.dtype) == (other[key].tolist(), other[key].dtype)
        for key, leaf in one.items(True, True)
    )


def wider(data):
    """Arrays as Gymnasium has them."""
    arrays = data.to_dict()
    arrays["next"] = {key: leaf.numpy() for key, leaf in arrays["next"].items()}
    return arrays | {"obs": data["obs"].double().numpy(), "action": data["action"].int().numpy()}


FORMS = {
    "tensordict": lambda data: data,
    "dict": TensorDict.to_dict,
    "arrays": wider,
    "casts": lambda data: data.clone().update({"obs": data["obs"].double()}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lead", [(), (4,), (23,), (3, 2)], ids=str)
def test_host_rows_reach_a_device_in_one_copy_and_no_wait(accelerator, form, lead):
    rb, twin = buffers(accelerator.device, ndim=max(1, len(lead)))
    for turn in range(6 if lead else 12):  # Round the ring.
        data = FORMS[form if turn else "tensordict"](rows(*lead))
        with accelerator.counting() as counts:
            index = rb.extend(data) if lead else rb.add(data)
        assert (
            torch.as_tensor(index).tolist()
            == torch.as_tensor(twin.extend(data) if lead else twin.add(data)).tolist()
        )
        assert (counts.copies, counts.waits, counts.pageable) == (1, 0, []), counts
        assert not turn or counts.launches <= 3, counts
    assert same(rb[:], twin[:])


@pytest.mark.parametrize("lead", [(), (4,), (3, 2)], ids=str)
def test_device_rows_take_one_launch_for_each_dtype(accelerator, lead):
    rb, twin = buffers(accelerator.device, ndim=max(1, len(lead)))
    for turn in range(6 if lead else 12):
        data = rows(*lead)
        there = data.to(accelerator.device)
        there["obs"].requires_grad_()
        with accelerator.counting() as counts:
            rb.extend(there) if lead else rb.add(there)
        twin.extend(data) if lead else twin.add(data)
        assert (counts.copies, counts.waits) == (0, 0), counts
        assert not turn or counts.launches <= (7 if len(lead) > 1 else 3), counts.launched
    assert same(rb[:], twin[:]) and not rb.sample(2)["obs"].requires_grad


@pytest.mark.parametrize("lead", [(), (4,)], ids=str)
def test_device_rows_reach_the_host_in_one_wait(accelerator, lead):
    rb, twin = buffers("cpu")
    for turn in range(6 if lead else 12):
        data = rows(*lead, extra=True)
        there = data.to(accelerator.device)
        with accelerator.counting() as counts:
            rb.extend(there) if lead else rb.add(there)
        twin.extend(data) if lead else twin.add(data)
        assert turn == 1 or (counts.copies, counts.waits) == (1, 1), counts  # That one plans.
    assert same(rb[:], twin[:])
    with pytest.raises(tr.SchemaError, match="obs"):
        rb.extend(rows(4, extra=True).set("obs", torch.ones(4, 2)).to(accelerator.device))


@pytest.mark.parametrize("source", ["host", "device", "both"])
@pytest.mark.parametrize("limit", [mover.MAX_BLOCK, 64])
def test_every_kind_of_write_agrees_with_the_host(accelerator, source, limit, monkeypatch):
    monkeypatch.setattr(mover, "MAX_BLOCK", limit)

    def placed(data):
        keys = {"host": [], "device": list(data.keys()), "both": ["obs", "rare"]}[source]
        return data.clone().update({key: data[key].to(accelerator.device) for key in keys})

    rb, twin = buffers(accelerator.device)
    for count in (4, 0, 5, 3, 27):
        twin.extend(data := rows(count, extra=True))
        rb.extend(placed(data))
    listed = [rows(extra=True) for _ in range(3)]
    twin.extend(torch.stack(listed))
    rb.extend(LazyStackedTensorDict(placed(listed[0]), *listed[1:]))
    assert same(rb[:], twin[:])
    index, data = torch.tensor([7, 2, 7, 0]), rows(4, extra=True)
    twin[index], given = data, placed(data)
    twin.set_at_("obs", -data["obs"], index)
    with accelerator.counting() as counts:
        rb[index] = given
        rb.set_at_("obs", -given["obs"], index)
        read = rb[index]
    assert not counts.waits and not counts.pageable, counts
    assert same(read, twin[index])
    for each in (rb, twin):  # Rows that lie in the columns themselves.
        each.extend(each[1:8])
        each[torch.arange(1, 6)] = each[:5].exclude("index")
    assert same(rb[:], twin[:])


def test_a_sample_takes_one_launch_for_each_leaf(accelerator):
    rb, twin = buffers(accelerator.device)
    twin.extend(data := rows(10))
    rb.extend(data)
    with accelerator.counting() as counts:
        sample = rb.sample(6)
    assert (counts.copies, counts.waits) == (0, 0) and counts.launches <= 5, counts
    assert same(sample, twin[sample["index"].cpu()])


def test_text_and_ragged_rows_are_written_without_a_wait(accelerator):
    storage = tr.LazyTensorStorage(4, device=accelerator.device, ragged={"ids": 64})
    rb = tr.TensorDictReplayBuffer(storage=storage)
    with accelerator.counting() as counts:
        for n in range(6):
            rb.add({"ids": list(range(n + 1)), "task": f"task {n}", "reward": float(n)})
    assert not counts.waits, counts
    batch = rb[torch.tensor([0, 3])]
    assert [row.tolist() for row in batch["ids"].unbind()] == [[0, 1, 2, 3, 4], [0, 1, 2, 3]]
    assert list(batch["task"]) == ["task 4", "task 3"] and batch["reward"].tolist() == [4, 3]


@pytest.mark.parametrize("declared", [False, True])
def test_a_device_without_float64_stores_float32(accelerator, declared, tmp_path):
    step = {"obs": np.array([0.1, 0.2]), "reward": np.float64(0.3), "discount": 0.9}
    host = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(4, schema=step if declared else None)
    )
    host.add(step)
    host.dumps(tmp_path / "host")
    with accelerator.without_float64():
        storage = tr.LazyTensorStorage(
            4, device=accelerator.device, schema=step if declared else None
        )
        rb = tr.TensorDictReplayBuffer(storage=storage)
        for _ in range(3):
            rb.add(step)
        with pytest.raises(tr.SchemaError, match="lose information"):
            rb.add(step | {"reward": 1e300})
        if not declared:
            with pytest.warns(UserWarning, match="new"):
                rb.add(step | {"late": np.ones(2)})
        rb.dumps(tmp_path / "device")
        moved = tr.load(tmp_path / "host", device=accelerator.device)
        for each in (rb, moved, tr.load(tmp_path / "device")):
            assert each[0]["obs"].tolist() == torch.tensor([0.1, 0.2]).tolist()
        for _ in range(3):
            host.add(rb[0].select("obs", "reward", "discount"))
        assert host[3]["obs"].dtype is torch.float64
        assert tr.ToDevice(accelerator.device)(host[:])["obs"].dtype is torch.float32


@pytest.mark.parametrize(
    "writer",
    [
        lambda: tr.TensorDictMaxValueWriter(rank_key="obs"),
        lambda: tr.TensorDictMaxValueWriter(rank_key="obs", mask_key="mask", reduction="mean"),
        lambda: tr.DiversityWriter("obs", "obs", cutoff=0.8),
    ],
)
def test_writers_rank_rows_on_a_device_without_float64(accelerator, writer):
    with accelerator.without_float64():
        rb, twin = (
            tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(6, device=d), writer=writer())
            for d in (accelerator.device, "cpu")
        )
        for turn in range(4):
            twin.extend(data := rows(5).set("mask", torch.rand(5, 3) > 0.2))
            rb.extend(data.to(accelerator.device) if turn % 2 else data)
        assert same(rb[:], twin[:])


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_rollouts_seeded_in_float64_go_on_without_it(accelerator, on_device, non_blocking):
    with accelerator.without_float64():
        storage = tr.LazyTensorStorage(4, device=accelerator.device if on_device else "cpu")
        pool = tr.RolloutStateBuffer(
            storage=storage, seed_fn=lambda n, _: {"state": np.zeros((n, 2))}, max_lead=9
        )
        for place in (accelerator.device, "cpu", accelerator.device):
            plan = pool.plan(4)
            with accelerator.counting() as counts:
                pool.commit(plan, (plan["state"].float().to(place) + 1), non_blocking=non_blocking)
            assert not counts.pageable
        assert pool[:]["state"].tolist() == [[3, 3]] * 4


def test_gymnasium_records_onto_a_device_without_float64(accelerator):
    gymnasium = pytest.importorskip("gymnasium")
    from tensorreplay.integrations.gymnasium import record

    with accelerator.without_float64():
        rb, twin = buffers(accelerator.device, size=64)
        for each in (rb, twin):
            envs = record(gymnasium.make_vec("CartPole-v1", num_envs=2), each)
            envs.reset(seed=0)
            for _ in range(20):
                envs.step(np.ones(2, np.int64))
        expected = twin[:].apply(lambda leaf: leaf.float() if leaf.is_floating_point() else leaf)
        assert same(rb[:], expected)


def test_a_write_with_its_own_priorities_from_the_host_does_not_wait(accelerator):
    storage = tr.LazyTensorStorage(8, device=accelerator.device)
    rb = tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage)
    rb.extend(rows(4).set("td_error", torch.ones(4)))
    with accelerator.counting() as counts:
        rb.extend(rows(4).set("td_error", torch.arange(4.0) + 2))
    assert not counts.waits and not counts.pageable, counts
    assert rb.sampler.priorities.round().tolist() == [1, 1, 1, 1, 2, 3, 4, 5]


def test_a_list_of_device_rows_reaches_the_host_in_one_wait(accelerator):
    rb, data = tr.ReplayBuffer(storage=tr.LazyTensorStorage(5)), rows(5)
    listed = list(data.to(accelerator.device).unbind(0))
    for _ in range(3):
        with accelerator.counting() as counts:
            rb.extend(listed)
    assert counts.waits == 1 and same(rb[:], data), counts
