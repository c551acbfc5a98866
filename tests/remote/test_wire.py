import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass

from tensorreplay.remote.wire import pack, unpack
from tests.helpers import assert_same, steps

pytest.importorskip("ray")


@tensorclass
class Step:
    x: torch.Tensor
    label: str


@pytest.mark.parametrize("rows", [0, 3, 2_000])
def test_a_batch_travels_as_one_block_and_arrives_writable(rows):
    batch = steps(rows).refine_names("time")
    block = pack(batch)
    assert isinstance(block, np.ndarray if rows > 1_000 else bytes)
    arrived = unpack(block)
    assert_same(arrived, batch)
    assert arrived.names == ["time"]
    arrived.zero_()
    assert_same(unpack(block), batch)


@pytest.mark.parametrize(
    "leaf",
    [
        torch.tensor(1.5),
        torch.arange(6.0).reshape(2, 3).T,
        torch.ones(1).expand(4),
        torch.ones(2, requires_grad=True),
        torch.tensor([1.5, -2], dtype=torch.bfloat16),
        torch.tensor([1 + 2j]).conj(),
        torch.zeros(3, 0),
        torch.tensor([True, False]),
    ],
)
def test_awkward_tensors_come_back_equal(leaf):
    arrived = unpack(pack(leaf))
    assert (arrived.dtype, arrived.shape) == (leaf.dtype, leaf.shape)
    assert torch.equal(arrived, leaf)


def test_other_containers_and_objects_travel_too():
    lazy = LazyStackedTensorDict(TensorDict(a=torch.ones(2)), TensorDict(b=torch.ones(3)))
    step = Step(x=torch.arange(2), label="left", batch_size=[2])
    text = TensorDict(note="hello", x=torch.ones(1), device="cpu")
    message = unpack(pack([lazy, step, text, np.arange(4)[::2], np.arange(3), lambda: 7]))
    assert message[0][1]["b"].tolist() == [1, 1, 1]
    assert (type(message[1]), message[1].label, message[1].x.tolist()) == (Step, "left", [0, 1])
    assert (message[2]["note"], message[2].device) == ("hello", torch.device("cpu"))
    assert message[3].tolist() == [0, 2]
    assert message[4].flags.writeable
    assert message[5]() == 7


def test_requests_arrive_on_the_host_and_replies_on_their_device(accelerator):
    batch = steps(3).to(accelerator.device)
    assert unpack(pack(batch, to_host=True))["action"].is_cpu
    assert unpack(pack(batch))["action"].device == accelerator.device
