"""`ReplayBuffer` takes tensors, tensorclasses, pytrees and, in a list, anything."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass

import tensorreplay
from tensorreplay import LazyStackStorage, ListStorage, ReplayBuffer
from tests.helpers import buffer, every_storage, lazy_storages, list_storages, rows, serials

Pair = namedtuple("Pair", ["left", "right"])


@tensorclass
class Labelled:
    image: torch.Tensor
    label: torch.Tensor


def plain(kind, capacity=8, **kwargs):
    return ReplayBuffer(storage=getattr(tensorreplay, kind)(capacity), **kwargs)


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage", "ListStorage"])
def test_tensors(kind):
    data = torch.arange(12.0).view(6, 2)
    rb = plain(kind)
    rb.extend(data[:5])
    assert rb.add(data[5]) == 5
    sample, info = rb.sample(9, return_info=True)
    assert torch.equal(sample, data[info["index"]])
    assert torch.equal(rb[1:3], data[1:3])
    assert torch.equal(rb[-1], data[5])


@every_storage
def test_tensordicts_get_no_metadata_in_a_plain_buffer(kind):
    rb = plain(kind)
    rb.extend(rows(0, 5))
    sample, info = rb.sample(9, return_info=True)
    assert set(sample.keys()) == set(rb[0].keys()) == {"serial", "obs", "next"}
    assert serials(sample) == info["index"].tolist()


@lazy_storages
def test_a_plain_buffer_stores_a_key_called_index(kind):
    rb = plain(kind)
    rb.extend(rows(0, 2, index=torch.tensor([70, 71])))
    assert rb[:]["index"].tolist() == [70, 71]


@lazy_storages
def test_tensorclasses(kind):
    data = Labelled(image=torch.randn(5, 2, 2), label=torch.arange(5), batch_size=[5])
    rb = plain(kind)
    rb.extend(data[:4])
    rb.add(data[4])
    sample = rb.sample(9)
    assert all(isinstance(read, Labelled) for read in (sample, rb[0], rb[1:3]))
    assert sample.batch_size == (9,)
    assert torch.equal(sample.image, data.image[sample.label])


def test_a_tensorclass_inside_a_tensordict():
    inner = Labelled(image=torch.randn(3, 2), label=torch.arange(3), batch_size=[3])
    rb = buffer()
    rb.extend(rows(0, 3, inner=inner))
    sample = rb.sample(5)
    assert isinstance(sample["inner"], Labelled)
    assert sample["inner"].label.tolist() == serials(sample)


@lazy_storages
def test_pytrees(kind):
    def tree(x):
        return {"a": x, "b": {"c": (x + 10, [x + 20, x + 30])}, "d": Pair(x + 40, x + 50)}

    def check(actual, x):
        torch.testing.assert_close(actual, tree(x))
        assert type(actual["b"]["c"]) is tuple
        assert type(actual["b"]["c"][1]) is list
        assert type(actual["d"]) is Pair

    rb = plain(kind)
    rb.extend(tree(torch.arange(4)))
    rb.add(tree(torch.tensor(4)))
    assert len(rb) == 5
    sample, info = rb.sample(9, return_info=True)
    check(sample, info["index"])
    check(rb[2], torch.tensor(2))
    check(rb[1:4], torch.arange(1, 4))


@lazy_storages
def test_extend_reads_a_list_as_rows_and_a_tuple_as_columns(kind):
    parts = [torch.zeros(3), torch.ones(3)]
    as_rows, as_columns = plain(kind), plain(kind)
    as_rows.extend(parts)
    as_columns.extend(tuple(parts))
    assert as_rows[:].tolist() == [[0, 0, 0], [1, 1, 1]]
    assert len(as_columns) == 3
    assert [leaf.item() for leaf in as_columns[0]] == [0, 1]


@lazy_storages
def test_pytree_leaves_must_agree_on_the_row_count(kind):
    rb = plain(kind)
    with pytest.raises(RuntimeError):
        rb.extend({"a": torch.zeros(3), "b": torch.zeros(2)})
    assert len(rb) == 0


def test_a_list_storage_keeps_any_object_by_reference():
    items = ["text", 3, None, object(), len]
    rb = ReplayBuffer(storage=ListStorage(8), collate_fn=list)
    rb.extend(items[:-1])
    rb.add(items[-1])
    assert all(rb[i] is item for i, item in enumerate(items))
    sample, info = rb.sample(9, return_info=True)
    assert sample == [items[i] for i in info["index"]]


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_list_storage_copies_tensors_and_arrays(zeros):
    item = zeros(2)
    rb = ReplayBuffer(storage=ListStorage(8))
    rb.add(item)
    item += 1
    assert rb[0].tolist() == [0, 0]


def test_a_list_storage_stacks_pytrees():
    rb = ReplayBuffer(storage=ListStorage(8))
    rb.extend([{"a": torch.tensor([i])} for i in range(3)])
    sample, info = rb.sample(5, return_info=True)
    assert torch.equal(sample["a"], info["index"][:, None])


def test_the_default_storage_is_a_list_of_a_thousand():
    storage = ReplayBuffer().storage
    assert isinstance(storage, ListStorage)
    assert storage.max_size == 1000


@list_storages
def test_a_list_without_a_capacity_grows(kind):
    rb = buffer(None, fill=1100, kind=kind)
    assert len(rb) == 1100
    assert serials(rb[-1]) == 1099


def test_a_lazy_stack_storage_holds_rows_of_unlike_shapes():
    rb = buffer(kind="LazyStackStorage")
    for width in (1, 2, 3):
        rb.add(TensorDict(tokens=torch.ones(width)))
    sample = rb.sample(9)
    assert isinstance(sample, LazyStackedTensorDict)
    assert [len(item["tokens"]) for item in sample.unbind(0)] == (sample["index"] + 1).tolist()


def test_a_lazy_stack_storage_stacks_along_stack_dim():
    rb = ReplayBuffer(storage=LazyStackStorage(8, stack_dim=-1))
    rb.add(rows(0, 3))
    assert serials(rb.sample(2)) == [[0, 0], [1, 1], [2, 2]]
