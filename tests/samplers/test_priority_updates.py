"""Where a row's priority comes from."""

import numpy as np
import pytest
import torch

import tensorreplay
from tests.helpers import (
    assert_priorities,
    buffer,
    every_storage,
    numbered,
    prioritized,
    row,
    rows,
    serials,
)

bad_values = pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), -1.0])

FORMS = {
    "tensor": torch.tensor,
    "column": lambda values: torch.tensor(values)[:, None],
    "float64": lambda values: torch.tensor(values, dtype=torch.float64),
    "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
    "integers": lambda values: torch.tensor(values).long(),
    "with_grad": lambda values: torch.tensor(values, requires_grad=True) * 1,
    "strided": lambda values: torch.tensor(values).repeat_interleave(2)[::2],
    "numpy": np.array,
    "numpy_column": lambda values: np.array(values)[:, None],
    "list": list,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("index", [torch.tensor, np.array, list])
def test_forms_of_a_batch_of_priorities(form, index):
    rb = prioritized(fill=3)
    rb.update_priority(index([2, 0]), FORMS[form]([5.0, 3.0]))
    assert_priorities(rb, [3, 1, 5])


@pytest.mark.parametrize("scalar", [4, 4.0, np.float32(4), torch.tensor(4.0)], ids=repr)
def test_a_scalar_goes_to_every_index(scalar):
    rb = prioritized(fill=4)
    rb.update_priority(torch.tensor([0, 1]), scalar)
    rb.update_priority(3, scalar)
    assert_priorities(rb, [4, 4, 1, 4])


def test_priorities_are_float64_and_a_copy():
    rb = prioritized(fill=2)
    rb.update_priority(0, torch.tensor(1 + 1e-12, dtype=torch.float64))
    rb.sampler.priorities[:] = 7
    assert rb.sampler.priorities.tolist() == [1 + 1e-12, 1]


def test_of_duplicates_the_last_wins_and_negative_indices_are_skipped():
    rb = prioritized(fill=3)
    rb.update_priority(torch.tensor([0, -1, 0, 1, 0]), torch.tensor([9.0, 8, 2, 3, 4]))
    assert_priorities(rb, [4, 3, 1])


@bad_values
def test_a_bad_priority_is_refused_and_changes_nothing(bad):
    rb = prioritized(fill=2)
    with pytest.raises(tensorreplay.PriorityError):
        rb.update_priority(torch.arange(2), torch.tensor([50.0, bad]))
    with pytest.raises(tensorreplay.PriorityError):
        rb.update_priority(rb.sample(2).set("td_error", torch.tensor([50.0, bad])))
    rb.add(row(2))
    assert_priorities(rb, [1, 1, 1])


@bad_values
def test_a_write_with_a_bad_priority_is_refused_whole(bad):
    rb = prioritized(2)
    rb.extend(rows(0, 2, td_error=torch.tensor([2.0, 3.0])))
    with pytest.raises(tensorreplay.PriorityError):
        rb.extend(rows(2, 4, td_error=torch.tensor([50.0, bad])))
    with pytest.raises(tensorreplay.PriorityError):
        rb.add(row(2, td_error=torch.tensor(bad)))
    with pytest.raises(tensorreplay.PriorityError):
        rb[1] = row(2, td_error=torch.tensor(bad))
    assert serials(rb) == [0, 1]
    assert rb.write_count == 2
    assert_priorities(rb, [2, 3])


@pytest.mark.parametrize("outside", [8, 2**40])
def test_an_index_past_the_capacity_is_refused(outside):
    rb = prioritized(8, fill=2)
    with pytest.raises(IndexError):
        rb.update_priority(torch.tensor([0, outside]), torch.tensor([5.0, 5.0]))
    assert_priorities(rb, [1, 1])


def test_a_priority_for_an_unwritten_slot_never_makes_it_drawn():
    rb = prioritized(8, fill=2)
    try:
        rb.update_priority(5, 1e6)
    except IndexError:
        assert_priorities(rb, [1, 1])
    assert set(rb.sample(64)["index"].tolist()) == {0, 1}


def test_counts_that_differ_are_refused():
    rb = prioritized(fill=3)
    with pytest.raises(RuntimeError):
        rb.update_priority(torch.arange(2), torch.full((3,), 5.0))
    assert_priorities(rb, [1, 1, 1])


def test_a_new_row_gets_the_highest_priority_ever_seen():
    rb = prioritized(fill=1, alpha=0.5)
    rb.update_priority(0, 0.5)
    rb.add(row(1))
    rb.update_priority(0, 16.0)
    rb.update_priority(0, 2.0)
    rb.add(row(2))
    assert_priorities(rb, [2, 1, 16])


def test_empty_forgets_the_highest_priority():
    rb = prioritized(fill=2)
    rb.update_priority(0, 9.0)
    rb.empty()
    rb.add(row(0))
    assert_priorities(rb, [1])


def test_max_priority_within_buffer():
    sampler = tensorreplay.PrioritizedSampler(8, 0.5, 1, max_priority_within_buffer=True)
    rb = buffer(8, fill=3, sampler=sampler)
    rb.update_priority(torch.arange(3), torch.tensor([9.0, 2, 3]))
    rb.update_priority(0, 1.0)
    rb.add(row(3))
    assert_priorities(rb, [1, 2, 3, 3])


@every_storage
@pytest.mark.parametrize("key", ["td_error", "surprise", ("next", "surprise")], ids=str)
def test_a_new_row_brings_its_own_priority(kind, key):
    rb = prioritized(4, kind=kind, priority_key=key)
    rb.extend(rows(0, 6).set(key, torch.arange(6.0)))
    rb.add(row(6).set(key, torch.tensor(0.5)))
    assert_priorities(rb, [4, 5, 0.5, 3])


@pytest.mark.filterwarnings("ignore:.*td_error")
def test_a_row_without_a_priority_does_not_inherit_the_evicted_one():
    rb = prioritized(2)
    rb.extend(rows(0, 2, td_error=torch.tensor([2.0, 7.0])))
    rb.extend(rows(2, 3))
    assert_priorities(rb, [7, 7])


def test_extend_can_ignore_the_priority_key():
    rb = prioritized()
    rb.extend(rows(0, 2, td_error=torch.tensor([3.0, 4.0])), update_priority=False)
    assert_priorities(rb, [1, 1])


@pytest.mark.parametrize(
    ("reduction", "expected"), [("max", 9), ("min", 1), ("mean", 4), ("median", 2), ("sum", 16)]
)
def test_reductions(reduction, expected):
    errors = torch.tensor([[4.0, 1, 9, 2]])
    rb = prioritized(reduction=reduction)
    rb.extend(rows(0, 1, td_error=errors))
    assert_priorities(rb, [expected])
    rb.update_tensordict_priority(rb.sample(1).set("td_error", 2 * errors))
    assert_priorities(rb, [2 * expected])


def test_a_row_that_is_a_sequence_has_one_priority():
    rb = prioritized()
    rb.extend(numbered([[0, 1, 2], [3, 4, 5]]))
    sample = rb.sample(32)
    rb.update_tensordict_priority(sample.set("td_error", sample["serial"].float()))
    assert_priorities(rb, [2, 5])
