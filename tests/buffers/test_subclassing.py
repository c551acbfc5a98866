"""Users' own samplers, writers and storages, written to TorchRL's method signatures."""

import pytest
import torch

from tensorreplay import (
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    Sampler,
    Storage,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    Writer,
)
from tests.helpers import assert_frequencies, buffer, every_storage, row, rows, serials


class Stateless:
    """The methods that TorchRL requires of every part."""

    def _empty(self, *args, **kwargs): ...
    def dumps(self, path): ...
    def loads(self, path): ...
    def load_state_dict(self, state_dict): ...
    def state_dict(self):
        return {}


class Newest(Stateless, Sampler):
    """Draws the last rows. Like many such classes, it never calls `super().__init__`."""

    def __init__(self):
        self.written, self.updates, self.emptied = [], [], False

    def sample(self, storage, batch_size):
        index = torch.arange(len(storage) - batch_size, len(storage))
        return index, {"age": len(storage) - index}

    def add(self, index):
        self.written.append(int(index))

    def extend(self, index):
        self.written.extend(index.tolist())

    def update_priority(self, index, priority, *, storage=None):
        self.updates.append((index.tolist(), priority.tolist()))

    def _empty(self):
        self.emptied = True


class KeepFirst(Stateless, Writer):
    """Fills the storage, then overwrites only its last slot."""

    def add(self, data):
        slot = min(len(self._storage), self._storage.max_size - 1)
        self._storage.set(slot, data)
        return slot

    def extend(self, data):
        return torch.tensor([self.add(item) for item in data])


class DictStorage(Stateless, Storage):
    def __init__(self, max_size):
        super().__init__(max_size)
        self.items = {}

    def set(self, cursor, data, *, set_cursor=True):
        if isinstance(cursor, int):
            self.items[cursor] = data
        else:
            self.items.update(zip(map(int, cursor), data, strict=True))

    def get(self, index):
        return self.items[index] if isinstance(index, int) else [self.items[int(i)] for i in index]

    def contains(self, item):
        return item in self.items

    def __len__(self):
        return len(self.items)

    def _empty(self):
        self.items.clear()


@every_storage
def test_a_sampler_chooses_the_rows_and_adds_its_info(kind):
    sample, info = buffer(fill=5, kind=kind, sampler=Newest()).sample(2, return_info=True)
    assert serials(sample) == sample["index"].tolist() == [3, 4]
    assert sample["age"].tolist() == info["age"].tolist() == [2, 1]


def test_a_sampler_hears_of_writes_updates_and_empty():
    sampler = Newest()
    rb = buffer(fill=2, sampler=sampler)
    rb.add(row(2))
    rb.sample(1)
    assert sampler.written == [0, 1, 2]
    rb.update_priority(torch.tensor([1]), torch.tensor([4.0]))
    assert sampler.updates[-1] == ([1], [4.0])
    rb.empty()
    assert sampler.emptied


@pytest.mark.parametrize("outside", [8, 2**40, -(2**40)])
def test_a_sampler_cannot_cause_a_read_out_of_bounds(outside):
    class Wild(Newest):
        def sample(self, storage, batch_size):
            return torch.full((batch_size,), outside), {}

    with pytest.raises(IndexError):
        buffer(8, fill=4, sampler=Wild()).sample(2)


@pytest.mark.parametrize(("base", "args"), [(RandomSampler, ()), (PrioritizedSampler, (8, 1, 1))])
def test_an_override_of_a_built_in_sampler_is_called(base, args):
    class Even(base):
        def sample(self, storage, batch_size):
            index, info = super().sample(storage, batch_size)
            return index - index % 2, info

    assert set(serials(buffer(fill=6, sampler=Even(*args)).sample(64))) == {0, 2, 4}


def test_an_override_of_update_priority_is_called():
    class Inverse(PrioritizedSampler):
        def update_priority(self, index, priority, *, storage=None):
            super().update_priority(index, 1 / priority, storage=storage)

    rb = buffer(fill=2, sampler=Inverse(8, 1, 1))
    rb.update_priority(torch.arange(2), torch.tensor([1.0, 4.0]))
    assert_frequencies(serials(rb.sample(1000)), [4, 1])


@every_storage
def test_a_writer_places_the_rows(kind):
    rb = buffer(3, kind=kind, writer=KeepFirst())
    assert rb.extend(rows(0, 5)).tolist() == [0, 1, 2, 2, 2]
    assert rb.add(row(5)) == 2
    assert serials(rb) == [0, 1, 5]


def test_a_writers_rows_reach_a_prioritized_sampler():
    rb = buffer(3, fill=5, writer=KeepFirst(), sampler=PrioritizedSampler(3, 1, 1))
    assert_frequencies(serials(rb.sample(600)), [1, 1, 0, 0, 1])


def test_an_override_of_a_built_in_writer_is_called():
    class Reversed(TensorDictRoundRobinWriter):
        def extend(self, data):
            return super().extend(data[list(reversed(range(len(data))))])

    assert serials(buffer(fill=3, writer=Reversed())) == [2, 1, 0]


def test_a_storage_holds_the_rows():
    rb = ReplayBuffer(storage=DictStorage(3), collate_fn=list)
    assert rb.extend(["a", "b"]).tolist() == [0, 1]
    assert [rb.add("c"), rb.add("d")] == [2, 0]
    assert rb.storage.items == {0: "d", 1: "b", 2: "c"}
    assert rb[1] == "b"
    assert set(rb.sample(64)) == {"b", "c", "d"}
    rb.empty()
    assert len(rb) == 0


def test_a_storage_under_a_prioritized_sampler():
    rb = PrioritizedReplayBuffer(alpha=1, beta=1, storage=DictStorage(4), collate_fn=list)
    rb.extend([0, 1])
    rb.update_priority(torch.arange(2), torch.tensor([1.0, 3.0]))
    rb.add(2)
    assert_frequencies(rb.sample(1000), [1, 3, 3])


def test_overrides_of_a_built_in_storage_are_called():
    class Negating(LazyTensorStorage):
        def set(self, cursor, data, *, set_cursor=True):
            super().set(cursor, data.clone().set("obs", -data["obs"]), set_cursor=set_cursor)

        def get(self, index):
            data = super().get(index).copy()
            return data.set("obs", -data["obs"])

    rb = TensorDictReplayBuffer(storage=Negating(4))
    rb.extend(rows(1, 3))
    rb.add(row(3))
    assert rb.storage._storage["obs"][:3, 0].tolist() == [-1, -2, -3]
    assert set(serials(rb.sample(64))) == {1, 2, 3}
