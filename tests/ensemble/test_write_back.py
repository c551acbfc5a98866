"""Priorities find their way from an ensemble's sample back to the members' rows."""

import pytest
import torch
from tensordict import TensorDict

from tensorreplay import (
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSliceSampler,
    PriorityError,
    ReplayBufferEnsemble,
    Sequence,
    TensorDictPrioritizedReplayBuffer,
    dense_batch,
)
from tests.ensemble.members import episodic, member, members, weighted
from tests.helpers import assert_priorities, numbered, prioritized, rows

LAYOUTS = {
    "stacked": {"num_buffer_sampled": 4},
    "lazy": {"num_buffer_sampled": 4, "lazy": True},
    "exact": {"mix": "exact"},
    "priority": {"mix": "priority"},
}


def shuffled(sample):
    flat = sample.reshape(-1)
    return flat[torch.randperm(len(flat))]


HANDLINGS = {
    "as drawn": lambda sample: sample,
    "flattened": lambda sample: sample.reshape(-1),
    "reshaped": lambda sample: dense_batch(sample).reshape(2, 4, 2),
    "transposed": lambda sample: sample.transpose(0, -1),
    "shuffled": shuffled,
    "first shuffled": lambda sample: sample[torch.randperm(len(sample))],
    "sliced": lambda sample: sample[..., 1:3],
    "masked": lambda sample: dense_batch(sample)[sample["serial"] % 2 == 0],
    "one row": lambda sample: sample.reshape(-1)[5],
    "no row": lambda sample: dense_batch(sample)[:0],
    "dense": dense_batch,
    "intersected": lambda sample: dense_batch(sample, "intersection"),
    "cloned": lambda sample: sample.clone(),
    "selected": lambda sample: sample.select("serial", "index", "index_generation"),
}


def ones(position, **options):
    return weighted(position, [1.0] * 5, **options)


def error_of(serial):
    """A priority that tells which row it was meant for."""
    return serial + 2.0


def assert_updated(rbs, serial):
    """Assert that the rows numbered `serial` have their own error, and that no other changed."""
    updated = set(serial.flatten().tolist())
    for rb in rbs:
        stored = rb[:]["serial"].flatten().tolist()
        assert_priorities(rb, [error_of(each) if each in updated else 1 for each in stored])


@pytest.mark.parametrize("handling", HANDLINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_finds_its_rows_however_it_was_handled(layout, handling):
    parts = [ones(0), ones(1, extra={"a": (2,)}), ones(2, extra={"a": (3,)})]
    rb = ReplayBufferEnsemble(*parts, **LAYOUTS[layout])
    sample = HANDLINGS[handling](rb.sample(16))
    sample["td_error"] = error_of(sample["serial"])
    rb.update_tensordict_priority(sample)
    assert_updated(parts, sample["serial"])


def test_a_sample_that_was_moved(device):
    parts = [ones(0), ones(1)]
    rb = ReplayBufferEnsemble(*parts)
    sample = rb.sample(8).to(device)
    rb.update_priority(sample, error_of(sample["serial"]).half().requires_grad_())
    assert_updated(parts, sample["serial"])


ADDRESSES = {
    "sample": lambda sample, info: sample,
    "info": lambda sample, info: info,
    "index": lambda sample, info: sample["index"],
    "pair": lambda sample, info: (sample["index", "buffer_ids"], sample["index", "index"]),
}
VALUES = {
    "shaped": lambda values: values,
    "flat": torch.flatten,
    "column": lambda values: values[..., None],
    "flat column": lambda values: values.reshape(-1, 1),
    "several": lambda values: torch.stack([values, values / 2], -1),
    "numpy": torch.Tensor.numpy,
    "list": torch.Tensor.tolist,
}


@pytest.mark.parametrize("layout", ["stacked", "lazy", "exact"])
@pytest.mark.parametrize("address", ADDRESSES)
def test_every_form_of_address_and_of_priorities(layout, address):
    for shape in VALUES.values():
        parts = [ones(0), ones(1)]
        rb = ReplayBufferEnsemble(*parts, **LAYOUTS[layout])
        sample, info = rb.sample(8, return_info=True)
        rb.update_priority(ADDRESSES[address](sample, info), shape(error_of(sample["serial"])))
        assert_updated(parts, sample["serial"])


def test_one_priority_for_all_rows():
    rb = ReplayBufferEnsemble(weighted(0, [1.0]), weighted(1, [1.0]), sample_from_all=True)
    rb.update_priority(rb.sample(4), 3)
    assert_priorities(rb[0], [3])
    assert_priorities(rb[1], [3])


def test_of_a_row_drawn_twice_the_last_wins():
    for lazy in (False, True):
        rb = ReplayBufferEnsemble(weighted(0, [1.0]), num_buffer_sampled=2, lazy=lazy)
        rb.update_priority(rb.sample(4), torch.tensor([[9.0, 8.0], [7.0, 6.0]]))
        assert_priorities(rb[0], [6])


def test_parts_go_back_together_or_one_by_one():
    parts = [ones(0), ones(1, extra={"a": ()})]
    rb = ReplayBufferEnsemble(*parts, mix="exact", names=["x", "y"])
    first, second = rb.sample_parts(4), rb.split(rb.sample(4))
    rb.update_priority(first, {name: error_of(part["serial"]) for name, part in first.items()})
    rb.update_tensordict_priority(second["y"].set("td_error", error_of(second["y"]["serial"])))
    assert_updated(parts, torch.cat([part["serial"] for part in (*first.values(), second["y"])]))


@pytest.mark.parametrize("layout", ["stacked", "lazy", "exact"])
def test_only_some_members_are_prioritized(layout):
    rb = ReplayBufferEnsemble(member(0), ones(1), **LAYOUTS[layout])
    sample = rb.sample(16)
    rb.update_priority(sample, error_of(sample["serial"]))
    assert_updated([rb[1]], sample["serial"])


def test_an_ensemble_without_priorities_ignores_updates():
    rb = ReplayBufferEnsemble(*members(2))
    rb.update_priority(rb.sample(4), torch.ones(4))
    assert rb.dropped_updates == 0


def test_each_member_reads_its_own_priority_key_unless_the_ensemble_has_one():
    parts = [weighted(0, [1.0]), weighted(1, [1.0], priority_key=("loss", "q"))]
    for key, expected in [(None, [2, 3]), ("surprise", [4, 4])]:
        rb = ReplayBufferEnsemble(*parts, sample_from_all=True, priority_key=key)
        sample = rb.sample(2)
        for name, value in {"td_error": 2.0, ("loss", "q"): 3.0, "surprise": 4.0}.items():
            sample[name] = torch.full((2, 1), value)
        rb.update_tensordict_priority(sample)
        assert [part.sampler.priorities.item() for part in parts] == expected


def test_members_of_plain_tensors_are_updated_through_the_info():
    parts = [
        PrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(2)) for _ in range(2)
    ]
    for number, part in enumerate(parts):
        part.extend(torch.tensor([2.0, 3.0]) + 2 * number)
    rb = ReplayBufferEnsemble(*parts, sample_from_all=True)
    sample, info = rb.sample(64, return_info=True)
    rb.update_priority(info, sample)
    assert [part.sampler.priorities.tolist() for part in parts] == [[2, 3], [4, 5]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_members_that_hold_slices(layout):
    parts = [episodic(i, PrioritizedSliceSampler(8, alpha=1, beta=1, slice_len=2)) for i in (0, 1)]
    rb = ReplayBufferEnsemble(*parts, **LAYOUTS[layout])
    sample = dense_batch(rb.sample(8)).reshape(4, 2)
    rb.update_priority(sample, error_of(sample["serial"]))
    assert_updated(parts, sample["serial"])


def test_a_sequence_reports_to_its_anchor():
    sequences = prioritized(4, fill=4, sample_unit=Sequence(3, done_key=None), eps=0.0)
    sequences.update_priority(torch.arange(4), [0, 1, 0, 0])
    rb = ReplayBufferEnsemble(sequences, ones(1), mix="exact")
    sample = rb.sample(2)
    assert sample["serial"][:3].tolist() == [1, 2, 3]
    rb.update_priority(sample, error_of(sample["serial"]))
    assert_priorities(sequences, [0, 5, 0, 0])
    assert_updated([rb[1]], sample["serial"])


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "ListStorage"])
@pytest.mark.parametrize("options", [{"mix": "exact"}, {"sample_from_all": True}], ids=str)
def test_rows_that_are_whole_trajectories_are_reduced(options, kind):
    parts = [prioritized(2, kind=kind, reduction="sum") for _ in range(2)]
    lengths = [2, 3] if "mix" in options else [3, 3]
    for part, length in zip(parts, lengths, strict=True):
        part.extend(numbered(torch.tensor([[1], [10]]) * torch.arange(1, length + 1)))
    rb = ReplayBufferEnsemble(*parts, **options)
    sample = rb.sample(40)
    rb.update_priority(sample, sample["serial"])
    for part, length in zip(parts, lengths, strict=True):
        assert_priorities(part, [sum(range(length + 1)), 10 * sum(range(length + 1))])
    rb.update_priority(sample, sample["serial"][..., 0])
    assert_priorities(parts[1], [1, 10])


def test_members_of_one_and_of_two_dimensions():
    grid = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(6, ndim=2))
    grid.extend(numbered(100 + torch.arange(6).view(3, 2).T))
    rb = ReplayBufferEnsemble(ones(0), grid, mix="exact")
    sample = shuffled(rb.sample(8))
    assert sample["index", "index"].shape == (8, 2)
    rb.update_priority(sample, error_of(sample["serial"]))
    assert_updated([rb[0]], sample["serial"])
    drawn = sample["serial"].tolist()
    assert_priorities(grid, [error_of(each) if each in drawn else 1 for each in range(100, 106)])


def test_nested_ensembles():
    parts = [ones(position) for position in range(4)]
    innermost = ReplayBufferEnsemble(*parts[2:], sample_from_all=True)
    rb = ReplayBufferEnsemble(parts[0], ReplayBufferEnsemble(parts[1], innermost, mix="exact"))
    sample = shuffled(torch.cat([rb.sample(8).reshape(-1) for _ in range(3)]))
    rb.update_priority(sample, error_of(sample["serial"]))
    assert_updated(parts, sample["serial"])


@pytest.mark.parametrize("where", ["own", "per member", "whole"])
@pytest.mark.parametrize(
    "transform",
    [lambda td: td[..., torch.randperm(td.shape[-1])], lambda td: td[..., :2], shuffled],
    ids=["permutes", "drops", "flattens"],
)
def test_transforms_that_move_rows(where, transform):
    parts = [ones(i, transform=transform if where == "own" else None) for i in range(2)]
    options = {"per member": {"transforms": [transform] * 2}, "whole": {"transform": transform}}
    rb = ReplayBufferEnsemble(*parts, sample_from_all=True, **options.get(where, {}))
    sample = rb.sample(8)
    rb.update_priority(sample, error_of(sample["serial"]))
    for position, part in enumerate(parts):
        numbers, drawn = range(100 * position, 100 * position + 5), sample["serial"].flatten()
        assert_priorities(part, [error_of(each) if each in drawn else 1 for each in numbers])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overwritten_rows_are_dropped_and_counted(layout):
    parts = [ones(0), ones(1)]
    rb = ReplayBufferEnsemble(*parts, names=["kept", "busy"], **LAYOUTS[layout])
    sample = rb.sample(64)
    rb["busy"].extend(rows(150, 155))  # Slots 5 to 7, then 0 and 1 again.
    rb.update_priority(sample, error_of(sample["serial"]))
    assert_updated(parts, sample["serial"])
    late = int(torch.isin(sample["serial"], torch.tensor([100, 101])).sum())
    assert rb.dropped_updates == rb.member_stats()["busy"]["dropped_updates"] == late > 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e300])
def test_a_bad_value_anywhere_changes_no_member(layout, bad):
    parts = [ones(0), ones(1)]
    rb = ReplayBufferEnsemble(*parts, **LAYOUTS[layout])
    sample = rb.sample(32)
    values = torch.full(sample.shape, 5.0, dtype=torch.float64)
    values.view(-1)[-1] = bad
    with pytest.raises(PriorityError):
        rb.update_priority(sample, values)
    assert_updated(parts, torch.zeros(0))


@pytest.mark.parametrize(
    ("index", "priority", "error", "message"),
    [
        (([0, 1], [0, 8]), [2, 2], IndexError, "member 1"),
        (([0, 2], [0, 0]), [2, 2], IndexError, "id 2"),
        (([0, 1], [0, 0]), [2, 2, 2], PriorityError, "one priority for each row"),
        (([[0, 0], [1, 1]], [[0, 1], [0, 1]]), [2, 2], PriorityError, "one priority for each row"),
        (([0, 1], [0, 0]), None, TypeError, "needs priorities"),
        (([0, 1], [0]), [2, 2], ValueError, "do not pair"),
        (torch.tensor([0, 1]), [2, 2], TypeError, "whose rows"),
        (TensorDict(index=torch.tensor([0])), [2], KeyError, "buffer_ids"),
    ],
)
def test_a_bad_address_changes_no_member(index, priority, error, message):
    parts = [ones(0), ones(1)]
    with pytest.raises(error, match=message):
        ReplayBufferEnsemble(*parts).update_priority(index, priority)
    assert_updated(parts, torch.zeros(0))


def test_a_lazy_sample_refuses_one_priority_for_each_part():
    rb = ReplayBufferEnsemble(ones(0), ones(1), lazy=True)
    with pytest.raises(PriorityError, match="one priority for each row"):
        rb.update_priority(rb.sample(8), [2.0, 3.0])
