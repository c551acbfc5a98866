"""Jagged leaves through the walkers, and into the forms that models take."""

import functools

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.nn.utils.rnn import pad_sequence

import tensorreplay as tr
from tensorreplay.schema.batches import join_rows, take_rows
from tests.ragged.serials import check, filled, ids_of, jagged, listed, points_of, rows


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("as_dict", [False, True])
def test_padding_agrees_with_torch(side, as_dict, device):
    serials = [3, 0, 13, 7, 5]
    batch = rows(serials).to(device)
    batch = dict(batch, more=dict(batch["more"])) if as_dict else batch
    found = tr.padded(batch, {"ids": -1, "more": 0.5}, side=side)
    for leaf, mask, make, fill in (
        (found["ids"], found["present"]["ids"], ids_of, -1),
        (found["more"]["points"], found["present"]["more"]["points"], points_of, 0.5),
    ):
        wanted = pad_sequence(list(map(make, serials)), True, fill, side)
        assert torch.equal(leaf.cpu(), wanted)
        assert torch.equal(mask.cpu(), wanted.reshape(*mask.shape, -1)[..., 0] != fill)
    assert check(batch) == serials and "present" not in batch


def test_lengths_are_fixed_or_rounded_up_and_never_cut():
    found = tr.padded(rows([5, 1]), length={"more": 3}, multiple_of=4)
    assert (found["ids"].shape, found["more", "points"].shape) == ((2, 8), (2, 3, 2))
    assert tr.padded(rows([0, 21]))["ids"].shape == (2, 0)
    with pytest.raises(tr.SchemaError, match=r"'ids'.* row of 5, but length is 4"):
        tr.padded(rows([5, 1]), length=4)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.bool, torch.bfloat16, torch.complex64])
def test_a_tensor_of_any_dtype_is_padded(dtype):
    values, mask = tr.padded(jagged([torch.ones(2).to(dtype), torch.ones(1).to(dtype)]))
    assert values.dtype is dtype and values.tolist() == mask.tolist() == [[1, 1], [1, 0]]


def test_padding_passes_gradients_and_skips_gaps():
    dense = torch.arange(8.0).view(2, 4).requires_grad_()
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    values, _ = tr.padded(torch.nested.narrow(dense, 1, starts, lengths, layout=torch.jagged))
    values.sum().backward()
    assert values.tolist() == [[1, 2], [4, 0]] and dense.grad.sum() == 3


def test_what_would_be_lost_is_refused():
    for options in ({"fill": 0.5}, {"fill": {"idz": 1}}, {"length": {"serial": 9}}):
        with pytest.raises(tr.SchemaError):
            tr.padded(rows([1, 2]), **options)
    with pytest.raises(tr.SchemaError, match="rename"):
        tr.padded(rows([1, 2], present=torch.ones(2)))
    with pytest.raises(tr.SchemaError, match="rename"):
        tr.packed(rows([1, 2], offsets={"ids": torch.ones(2)}))


def test_packing_copies_no_value():
    batch = rows([3, 0, 2])
    found = tr.packed(batch, offsets_dtype=torch.int32)
    assert found["ids"].data_ptr() == batch["ids"].values().data_ptr()
    assert found["offsets", "ids"].dtype is torch.int32
    assert found["offsets", "more", "points"].tolist() == [0, 0, 0, 2]
    assert found["serial"].tolist() == check(batch)


def test_a_lazy_stack_of_parts_is_padded_to_one_length_or_packed_end_to_end():
    stack = lazy_stack([rows([1, 2]), rows([6, 0])])
    assert tr.padded(stack)["present", "ids"].sum(-1).tolist() == [[1, 2], [6, 0]]
    assert tr.packed(stack)["offsets", "ids"].tolist() == [0, 1, 3, 9, 9]


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("transform", [tr.packed, functools.partial(tr.padded, fill=-1)])
def test_both_are_transforms_that_keep_the_way_back(transform, size, tmp_path):
    rb = filled(sampler=tr.PrioritizedSampler(64, 1, 1), transform=transform)
    batch = rb.sample(size)
    assert batch["index"].tolist() == batch["serial"].tolist()
    assert batch["ids"][batch["ids"] >= 0].tolist() == [
        token for serial in batch["serial"].tolist() for token in ids_of(serial).tolist()
    ]
    rb.update_priority(batch, torch.full((size,), 9.0))
    assert (rb.sampler.priorities[batch["index"]] == 9).all()
    assert torch.equal(rb[3]["ids"], ids_of(3))
    rb.dumps(tmp_path)
    assert torch.equal(tr.load(tmp_path, transform=transform).sample(4)["ids"], rb.sample(4)["ids"])


def test_rows_are_taken_and_joined_and_can_still_be_combined():
    batch = rows(range(9))
    batch["twice"] = batch["ids"] * 2
    joined = join_rows([take_rows(batch, torch.tensor([8, 0, 8])), take_rows(batch, slice(1, 4))])
    assert check(joined) == [8, 0, 8, 1, 2, 3]
    moved = tr.ToDevice("cpu")(joined)
    assert not (moved["twice"] - 2 * moved["ids"]).values().any()
    assert tr.ToDevice("meta")(joined)["ids"].values().is_meta
    lacking = join_rows([TensorDict(serial=[0], batch_size=[1]), rows([2])], fill=True)
    assert listed(lacking["ids"]) == [[], [200, 201]]
