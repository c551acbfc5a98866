"""Where rows live: a caller's tensors, or files."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay
from tensorreplay import LazyMemmapStorage, ReplayBuffer, TensorDictReplayBuffer, TensorStorage
from tests.helpers import (
    assert_frequencies,
    assert_same,
    buffer,
    every_storage,
    lazy_storages,
    prioritized,
    row,
    rows,
    serials,
)


def test_a_tensor_storage_of_a_tensordict_starts_full():
    rb = TensorDictReplayBuffer(storage=TensorStorage(rows(0, 4)))
    assert len(rb) == rb.storage.max_size == 4
    sample = rb.sample(16)
    assert serials(sample) == sample["index"].tolist()


def test_a_tensor_storage_writes_into_the_callers_tensors():
    backing = rows(0, 4)
    rb = TensorDictReplayBuffer(storage=TensorStorage(backing))
    rb.extend(rows(10, 13))
    rb.extend(rows(13, 15))
    assert serials(backing) == serials(rb) == [14, 11, 12, 13]


def test_a_tensor_storage_of_a_bare_tensor():
    backing = torch.zeros(4, 2)
    rb = ReplayBuffer(storage=TensorStorage(backing))
    rb.extend(torch.ones(3, 2))
    assert backing[:, 0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[::2], lambda x: x[:, ::2], lambda x: x[2:, 1:]]
)
def test_a_tensor_storage_of_strided_tensors(view):
    leaf = view(torch.arange(36.0).view(6, 6))
    rb = TensorDictReplayBuffer(storage=TensorStorage(TensorDict(x=leaf, batch_size=len(leaf))))
    expected = leaf.clone()
    expected[:2] *= -1
    rb.extend(TensorDict(x=expected[:2], batch_size=2))
    assert torch.equal(leaf, expected)
    sample = rb.sample(16)
    assert torch.equal(sample["x"], expected[torch.as_tensor(sample["index"])])


def test_a_tensor_storage_refuses_another_max_size():
    with pytest.raises(ValueError):
        TensorStorage(rows(0, 4), max_size=3)


def test_rows_already_in_a_tensor_storage_are_drawn_by_priority():
    rb = prioritized(storage=TensorStorage(rows(0, 5)))
    assert_frequencies(rb.sample(4000)["serial"], [1] * 5)


def test_memmap_files_go_in_the_scratch_dir(tmp_path):
    rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(1000, scratch_dir=tmp_path / "new"))
    rb.extend(rows(0, 4))
    on_disk = sum(path.stat().st_size for path in (tmp_path / "new").rglob("*") if path.is_file())
    assert on_disk >= 1000 * row(0).bytes()
    assert serials(rb) == [0, 1, 2, 3]


def test_a_scratch_dir_in_use_needs_existsok(tmp_path):
    def fill(start, **kwargs):
        rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path, **kwargs))
        rb.extend(rows(start, start + 2))
        return rb

    first = fill(0)
    with pytest.raises(RuntimeError, match="exist"):
        fill(10)
    assert serials(first) == [0, 1]
    assert serials(fill(20, existsok=True)) == [20, 21]


def test_awkward_keys_stay_apart_and_inside_the_scratch_dir(tmp_path):
    keys = ["a/b", "..", "../up", "A", "a", "é"]
    data = TensorDict({key: torch.full((2,), i) for i, key in enumerate(keys)}, batch_size=2)
    rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path / "rows"))
    rb.extend(data)
    assert_same(rb[:], data)
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]


@every_storage
def test_a_storage_can_be_used_alone(kind):
    storage = getattr(tensorreplay, kind)(8)
    storage.set(range(3), rows(0, 3))
    storage.set(3, row(3))
    storage[1] = row(11)
    assert len(storage) == 4
    assert [serials(item) for item in storage] == [0, 11, 2, 3]
    assert serials(storage.get(1)) == serials(storage[1]) == 11
    assert 3 in storage
    assert 4 not in storage


@lazy_storages
def test_the_backing_tensordict_is_live_and_contiguous(kind):
    rb = buffer(8, fill=3, kind=kind)
    assert rb._storage is rb.storage
    backing = rb._storage._storage
    assert backing.batch_size == (8,)
    assert all(leaf.is_contiguous() for leaf in backing.values(True, True))
    rb.add(row(3))
    assert serials(backing[:4]) == [0, 1, 2, 3]
    backing["obs"][1] = -1
    assert rb[torch.tensor([1])]["obs"].tolist() == [[-1, -1, -1]]


@lazy_storages
def test_empty_keeps_the_allocation(kind):
    rb = buffer(8, kind=kind)
    assert not rb._storage.initialized
    rb.extend(rows(0, 3))
    address = rb[:]["obs"].data_ptr()
    rb.empty()
    assert rb._storage.initialized
    rb.extend(rows(5, 7))
    assert rb[:]["obs"].data_ptr() == address


@lazy_storages
def test_a_view_outlives_its_buffer(kind):
    view = buffer(8, fill=4, kind=kind)[1:3]
    buffer(8, kind=kind).extend(rows(50, 58))
    assert serials(view) == [1, 2]
