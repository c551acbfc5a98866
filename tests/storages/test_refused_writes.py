"""A write is checked whole, and one that is refused changes nothing."""

import warnings

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import tensorreplay
from tests.helpers import assert_priorities, buffer, prioritized, row, rows, serials

FAULTS = {
    "wider_last_leaf": ("last", lambda td: td.set("last", torch.zeros(*td.shape, 5))),
    "leaf_that_would_broadcast": ("last", lambda td: td.set("last", torch.zeros(*td.shape, 1))),
    "same_bytes_other_shape": ("last", lambda td: td.set("last", torch.zeros(*td.shape, 2, 2))),
    "missing_key": ("last", lambda td: td.exclude("last")),
    "missing_nested_key": ("next", lambda td: td.exclude(("next", "obs"))),
    "renamed_key": ("last", lambda td: td.rename_key_("last", "other")),
    "leaf_for_branch": ("next", lambda td: td.set("next", torch.zeros(td.shape))),
    "branch_for_leaf": ("last", lambda td: td.set("last", td.select("obs"))),
    "string_for_tensor": ("last", lambda td: td.exclude("last").set_non_tensor("last", "x")),
    "floats_into_integers": ("serial", lambda td: td.set("serial", td["serial"] + 0.5)),
}


def good(start, stop):
    return rows(start, stop, last=torch.zeros(stop - start, 4))


@pytest.fixture(params=["LazyTensorStorage", "LazyMemmapStorage"])
def kind(request):
    return request.param


@pytest.mark.parametrize("fault", FAULTS)
def test_a_refused_write_names_the_key_and_changes_nothing(kind, fault):
    key, spoil = FAULTS[fault]
    rb = prioritized(8, kind=kind)
    rb.extend(good(0, 3))
    rb.update_priority(torch.arange(3), torch.tensor([2.0, 3.0, 4.0]))
    sample = rb.sample(8)

    with pytest.raises(tensorreplay.SchemaError, match=key):
        rb.extend(spoil(good(10, 12)))
    with pytest.raises(tensorreplay.SchemaError, match=key):
        rb.extend(spoil(good(10, 30)))
    with pytest.raises(tensorreplay.SchemaError, match=key):
        rb.add(spoil(good(10, 11)[0]))
    with pytest.raises(tensorreplay.SchemaError, match=key):
        rb[0:2] = spoil(good(10, 12))

    assert serials(rb) == [0, 1, 2]
    assert set(rb[0].keys()) == {*good(0, 1).keys(), "index"}
    assert rb.write_count == 3
    assert_priorities(rb, [2, 3, 4])
    rb.update_priority(sample, torch.ones(8))
    assert rb.dropped_updates == 0
    assert rb.extend(good(3, 5)).tolist() == [3, 4]


def test_a_shape_error_says_what_was_expected_and_what_came(kind):
    rb = buffer(kind=kind)
    rb.extend(rows(0, 2, action=torch.zeros(2, 17)))
    with pytest.raises(RuntimeError) as error:
        rb.extend(rows(2, 4, action=torch.zeros(2, 23)))
    assert all(part in str(error.value) for part in ("action", "17", "23"))


def test_a_tensor_storage_checks_writes_too():
    rb = tensorreplay.TensorDictReplayBuffer(storage=tensorreplay.TensorStorage(good(0, 4)))
    with pytest.raises(tensorreplay.SchemaError, match="last"):
        rb.extend(rows(10, 12))
    assert serials(rb) == [0, 1, 2, 3]


def test_a_pytree_of_another_structure_is_refused(kind):
    rb = tensorreplay.ReplayBuffer(storage=getattr(tensorreplay, kind)(4))
    rb.extend({"left": torch.zeros(2), "right": torch.zeros(2)})
    with pytest.raises(tensorreplay.SchemaError, match="right"):
        rb.extend({"left": torch.ones(2)})
    with pytest.raises(tensorreplay.SchemaError):
        rb.extend(torch.ones(2))
    assert rb[:]["left"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("column", "value"),
    [(torch.int64, 0.5), (torch.bool, 0.5), (torch.bool, 2), (torch.uint8, 300), (torch.float, 1j)],
)
def test_a_lossy_dtype_is_refused(column, value):
    rb = buffer()
    rb.add(row(0, action=torch.zeros((), dtype=column)))
    with pytest.raises(tensorreplay.SchemaError, match="action"):
        rb.add(row(1, action=torch.tensor(value)))
    assert len(rb) == 1


@pytest.mark.parametrize(
    ("column", "given"),
    [
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.int64, torch.int32),
        (torch.int64, torch.bool),
        (torch.float32, torch.uint8),
    ],
)
def test_a_harmless_dtype_is_converted(kind, column, given):
    rb = buffer(kind=kind)
    rb.extend(rows(0, 1, action=torch.zeros(1, 2, dtype=column)))
    rb.extend(rows(1, 2, action=torch.ones(1, 2, dtype=given)))
    rb.add(row(2, action=torch.ones(2, dtype=given)))
    assert rb[:]["action"].dtype == column
    assert rb[:]["action"].tolist() == [[0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("key", ["bonus", ("next", "bonus"), ("extra", "bonus")], ids=str)
def test_a_new_key_is_zero_in_older_rows_and_warns_once(kind, key):
    rb = buffer(8, fill=3, kind=kind)
    rb.sample(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rb.extend(rows(3, 5).set(key, torch.ones(2)))
        rb.extend(rows(5, 6).set(key, torch.ones(1)))
    assert sum("bonus" in str(warning.message) for warning in caught) == 1
    assert rb[:][key].tolist() == [0, 0, 0, 1, 1, 1]
    sample = rb.sample(16)
    assert sample[key].tolist() == [number >= 3 for number in serials(sample)]


def test_a_new_string_key(kind):
    rb = buffer(8, fill=1, kind=kind)
    with pytest.warns(UserWarning, match="label"):
        rb.extend(rows(1, 3, label=NonTensorStack("a", "b")))
    assert [rb[1]["label"], rb[2]["label"]] == ["a", "b"]
    assert serials(rb) == [0, 1, 2]


def test_the_wrong_number_of_rows_for_an_index_is_refused(kind):
    rb = buffer(8, fill=4, kind=kind)
    with pytest.raises(RuntimeError):
        rb[torch.arange(3)] = rows(10, 12)
    assert serials(rb) == [0, 1, 2, 3]


def test_extend_needs_a_batch_dimension(kind):
    rb = buffer(8, fill=2, kind=kind)
    with pytest.raises((RuntimeError, ValueError)):
        rb.extend(row(5))
    assert serials(rb) == [0, 1]


def test_a_tensordict_buffer_refuses_other_containers():
    rb = buffer()
    with pytest.raises(ValueError, match="TensorDict"):
        rb.extend([TensorDict(x=torch.zeros(2))])
    assert len(rb) == 0
