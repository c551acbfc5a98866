"""`ToDevice` moves any batch whole."""

import io

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorClass, TensorDict

import tensorreplay as tr


class Pair(TensorClass):
    left: torch.Tensor
    right: torch.Tensor


def batch():
    nested = {"a": torch.randn(3, 4).T, "b": torch.rand(4) > 0.5, "none": torch.zeros(4, 0)}
    data = {"x": torch.randn(4, 2), "half": torch.randn(4).bfloat16(), "nested": nested}
    return TensorDict(data, [4], names=["time"])


def test_leaves_keep_their_values_and_can_be_saved(device):
    data = batch()
    moved = tr.ToDevice(device)(data)
    assert (moved.to("cpu") == data).all() and moved.names == ["time"]
    torch.save(moved, io.BytesIO())


def test_nothing_waits_for_a_batch_to_arrive(accelerator):
    data = batch()
    with accelerator.counting() as counts:
        tr.ToDevice(accelerator.device)(data)
    assert not counts.waits and not counts.pageable and not counts.races, counts


def test_every_container_arrives():
    move = tr.ToDevice("meta")
    lazy = move(LazyStackedTensorDict(batch(), batch().exclude("x"), stack_dim=1))
    assert lazy.shape == (4, 2) and lazy.device.type == "meta" and lazy[:, 0]["x"].is_meta
    pair = move(Pair(torch.ones(2), torch.ones(2, 3), batch_size=[2]))
    assert isinstance(pair, Pair) and pair.right.is_meta and pair.device.type == "meta"
    assert move(batch().set("name", "text"))["name"] == "text"
    tree = move({"a": (torch.ones(2), 7), "b": torch.ones(2, requires_grad=True)})
    assert tree["a"][0].is_meta and tree["a"][1] == 7 and tree["b"].requires_grad


def test_priorities_flow_back_from_the_device(device):
    rb = tr.TensorDictPrioritizedReplayBuffer(
        alpha=1,
        beta=1,
        storage=tr.LazyTensorStorage(4),
        transform=tr.ToDevice(device),
        prefetch=2,
        batch_size=64,
    )
    rb.extend(batch())
    sample = rb.sample()
    rb.update_tensordict_priority(sample.set("td_error", sample["index"] + 1.0))
    assert rb.sampler.priorities.round().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dropped", [(), ("x",)])
def test_an_ensemble_sends_its_metadata_along(dropped):
    members = [tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4)) for _ in range(2)]
    members[0].extend(batch())
    members[1].extend(batch().exclude(*dropped))
    move = tr.ToDevice("meta")
    sample = tr.ReplayBufferEnsemble(*members, sample_from_all=True, transform=move).sample(8)
    assert sample.shape == (2, 4) and sample["index", "buffer_ids"].is_meta
