"""Whatever a row holds comes back equal."""

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

from tensorreplay import LazyTensorStorage, TensorDictReplayBuffer
from tests.helpers import (
    assert_same,
    buffer,
    every_storage,
    lazy_storages,
    numbered,
    row,
    rows,
    serials,
    steps,
)

LEAVES = {
    "transposed": lambda: torch.randn(3, 5).t(),
    "transposed_inside": lambda: torch.randn(5, 2, 3).transpose(1, 2),
    "strided": lambda: torch.randn(10, 6)[::2, ::2],
    "offset": lambda: torch.randn(9, 3)[4:],
    "expanded_rows": lambda: torch.randn(1, 3).expand(5, 3),
    "expanded_inside": lambda: torch.randn(5, 1).expand(5, 3),
    "channels_last": lambda: torch.randn(5, 3, 2, 2).to(memory_format=torch.channels_last),
    "conjugated": lambda: torch.randn(5, 2, dtype=torch.complex64).conj(),
    "negated": lambda: torch.randn(5, 2, dtype=torch.complex64).conj().imag,
    "requires_grad": lambda: torch.randn(5, 3, requires_grad=True) * 2,
    "zero_dimensional": lambda: torch.randn(5),
    "zero_width": lambda: torch.zeros(5, 0),
    "odd_byte_count": lambda: torch.randint(256, (5, 7), dtype=torch.uint8),
}
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def check_round_trip(rb, make):
    """Write by every route, the first write included, and read by every route."""
    first, second = make(), make()
    rb.extend(first)
    assert_same(rb[:], first)
    rb.extend(second[:4])
    rb.add(second[4])
    written = torch.cat([first, second])
    assert_same(rb[:], written)
    assert_same(rb[9], second[4])
    assert_same(rb[torch.tensor([9, 0, 6])], written[[9, 0, 6]])
    sample = rb.sample(16)
    assert_same(sample, written[sample["index"].cpu()])
    rb[torch.arange(5)] = second
    assert_same(rb[:5], second)


@lazy_storages
@pytest.mark.parametrize("leaf", LEAVES)
def test_awkward_layouts(kind, leaf):
    check_round_trip(
        buffer(12, kind=kind), lambda: TensorDict(x=LEAVES[leaf](), y=torch.randn(5), batch_size=5)
    )


@every_storage
def test_every_dtype(kind):
    def make():
        leaves = {
            f"{dtype}{shape}".replace(".", "_"): torch.randint(100, shape).to(dtype)
            for dtype in DTYPES
            for shape in [(5,), (5, 3)]
        }
        return TensorDict(leaves, batch_size=5)

    check_round_trip(buffer(12, kind=kind), make)


@every_storage
def test_collector_steps(kind):
    check_round_trip(buffer(12, kind=kind), lambda: steps(5))


def test_storage_device(device):
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(12, device=device))
    check_round_trip(rb, lambda: steps(5))
    sample = rb.sample(2)
    assert sample.device.type == sample["next", "reward"].device.type == device.type


@lazy_storages
def test_input_from_a_device_is_moved_to_the_storage(kind, device):
    rb = buffer(12, kind=kind)
    check_round_trip(rb, lambda: steps(5).to(device))
    assert rb.sample(2)["action"].device.type == "cpu"


def test_auto_device_follows_the_first_write(device):
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4, device="auto"))
    rb.extend(rows(0, 2).to(device))
    assert rb.sample(2)["obs"].device.type == device.type


@every_storage
def test_rows_are_detached(kind):
    weight = torch.ones(3, requires_grad=True)
    rb = buffer(kind=kind)
    rb.extend(rows(0, 3, value=weight * 2))
    rb.add(row(3, value=weight.sum()))
    rb[0] = row(4, value=weight.mean())
    assert not rb.sample(8)["value"].requires_grad
    assert not rb[:]["value"].requires_grad
    assert rb[:]["value"].tolist() == [1, 2, 2, 3]


@lazy_storages
def test_key_order_does_not_matter(kind):
    rb = buffer(kind=kind)
    rb.extend(TensorDict(a=torch.zeros(1), b=torch.ones(1), batch_size=1))
    rb.extend(TensorDict(b=torch.ones(1), a=torch.zeros(1), batch_size=1))
    assert rb[:]["a"].tolist() == [0, 0]
    assert rb[:]["b"].tolist() == [1, 1]


@every_storage
def test_lazy_stack_input(kind):
    rb = buffer(kind=kind)
    rb.extend(lazy_stack([row(0), row(1)]))
    rb.extend(rows(2, 4))
    rb.extend(lazy_stack([row(4), row(5)]))
    assert serials(rb) == [0, 1, 2, 3, 4, 5]


@lazy_storages
def test_nested_batch_sizes_are_kept(kind):
    data = rows(0, 4, agents=TensorDict(action=torch.randn(4, 3, 2), batch_size=[4, 3]))
    rb = buffer(kind=kind)
    rb.extend(data)
    assert rb.sample(5)["agents"].batch_size == (5, 3)
    assert rb[1]["agents"].batch_size == (3,)
    assert_same(rb[:], data)


@lazy_storages
def test_rows_with_a_named_batch_dimension(kind):
    data = numbered(torch.arange(12).view(4, 3)).refine_names(None, "time")
    rb = buffer(kind=kind)
    assert rb.extend(data).tolist() == [0, 1, 2, 3]
    sample = rb.sample(5)
    assert sample.batch_size == sample["index"].shape == (5, 3)
    assert sample.names == sample["next"].names == [None, "time"]
    assert torch.equal(sample["index"], sample["serial"] // 3)
    assert rb[0].names == ["time"]


def labelled(start, stop):
    return rows(start, stop, label=NonTensorStack(*[f"row {i}" for i in range(start, stop)]))


@every_storage
def test_strings_follow_their_rows_around_the_ring(kind):
    rb = buffer(4, kind=kind)
    rb.extend(labelled(0, 3))
    rb.extend(labelled(3, 5))
    rb.add(row(5, label="row 5"))
    assert [rb[i]["label"] for i in range(4)] == ["row 4", "row 5", "row 2", "row 3"]
    sample = rb.sample(12)
    assert list(sample["label"]) == [f"row {i}" for i in serials(sample)]


@lazy_storages
def test_one_string_for_a_batch_goes_to_each_row(kind):
    rb = buffer(kind=kind)
    rb.extend(rows(0, 2, task="push"))
    rb.extend(rows(2, 3, task="pull"))
    assert [rb[i]["task"] for i in range(3)] == ["push", "push", "pull"]


@pytest.mark.parametrize("value", [{"a": [1, 2]}, [1, 2, 3], None, "", "naïve"], ids=repr)
def test_objects_come_back_equal(value):
    rb = buffer()
    for number in range(2):
        rb.add(row(number, info=NonTensorData(value)))
    assert rb[1]["info"] == value
    assert rb.sample(3)[2]["info"] == value


def test_numpy_leaves_become_tensors():
    rb = buffer()
    rb.add(TensorDict(obs=np.arange(3.0), reward=1.5, done=True))
    assert rb[0]["obs"].tolist() == [0, 1, 2]
    assert rb[0]["reward"].item() == 1.5
    assert rb[0]["done"].dtype == torch.bool
