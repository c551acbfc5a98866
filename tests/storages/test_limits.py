"""Sizes that cannot work are refused at once, with the reason."""

import re

import pytest
import torch
from tensordict import TensorDict

import tensorreplay
from tests.helpers import buffer, lazy_storages, rows, serials


def nested(depth):
    return TensorDict({("level",) * depth: torch.ones(2)}, batch_size=2)


def wide(leaves):
    return TensorDict({f"leaf{i}": torch.ones(1) for i in range(leaves)}, batch_size=1)


def test_errors_have_the_base_classes_that_callers_catch():
    assert issubclass(tensorreplay.SchemaError, RuntimeError)
    assert issubclass(tensorreplay.PriorityError, ValueError)
    assert issubclass(tensorreplay.PriorityError, RuntimeError)
    assert issubclass(tensorreplay.CapacityError, RuntimeError)
    assert issubclass(tensorreplay.CapacityError, MemoryError)
    assert issubclass(tensorreplay.LimitError, ValueError)


@lazy_storages
def test_a_capacity_that_cannot_be_held_is_refused_at_the_first_write(kind):
    rb = buffer(10**9, kind=kind)
    with pytest.raises(tensorreplay.CapacityError) as error:
        rb.add(TensorDict(frame=torch.zeros(10**6, dtype=torch.uint8)))
    message = str(error.value)
    counts = [int(re.sub("[,_]", "", text)) for text in re.findall(r"\d[\d,_]*", message)]
    assert any(10**15 <= count < 1.01 * 10**15 for count in counts), message
    assert "free" in message
    assert len(rb) == 0


@lazy_storages
def test_more_than_two_to_the_forty_rows_are_refused(kind):
    with pytest.raises(tensorreplay.LimitError):
        getattr(tensorreplay, kind)(2**40 + 1)


@lazy_storages
@pytest.mark.parametrize("capacity", [0, -1])
def test_a_capacity_must_be_positive(kind, capacity):
    with pytest.raises(ValueError):
        getattr(tensorreplay, kind)(capacity)


def test_nesting_of_32_works():
    rb = buffer()
    rb.extend(nested(32))
    assert rb.sample(3)[("level",) * 32].tolist() == [1, 1, 1]


def test_4096_leaves_work():
    rb = buffer(2)
    rb.extend(wide(4096))
    assert rb.sample(2)["leaf4095"].tolist() == [1, 1]


@pytest.mark.parametrize(("make", "size", "limit"), [(nested, 34, "32"), (wide, 4097, "4,?096")])
def test_a_row_past_a_limit_is_refused_and_the_buffer_stays_usable(make, size, limit):
    rb = buffer()
    with pytest.raises(tensorreplay.LimitError, match=limit):
        rb.extend(make(size))
    rb.extend(rows(0, 2))
    assert serials(rb) == [0, 1]


def test_a_pytree_that_contains_itself_is_refused():
    tree = {"x": torch.zeros(2)}
    tree["again"] = tree
    rb = tensorreplay.ReplayBuffer(storage=tensorreplay.LazyTensorStorage(4))
    with pytest.raises(tensorreplay.LimitError):
        rb.add(tree)
