"""Writes and edits that an ensemble passes on to its members."""

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from tensorreplay import (
    ImmutableDatasetWriter,
    ReplayBufferEnsemble,
    SchemaError,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    TensorStorage,
)
from tests.helpers import assert_priorities, buffer, numbered, prioritized, rows, serials


def to(*ids, **leaves):
    return rows(0, len(ids), to=torch.tensor(ids), **leaves)


def routed(*rbs, **options):
    return ReplayBufferEnsemble(*(rbs or (buffer(), buffer())), routing_key="to", **options)


def stored(rb):
    return [serials(member) for member in rb.members.values()]


def test_rows_go_to_the_member_that_they_name():
    rb = routed(names=["a", "b"])
    written = rb.extend(rows(0, 3).set("to", NonTensorStack("b", "a", "b")))
    assert written["buffer_ids"].tolist() == [1, 0, 1]
    assert written["index"].tolist() == [0, 0, 1]
    assert stored(rb) == [[1], [0, 2]]


def test_routing_follows_the_ids_after_a_member_has_left():
    rb = routed(buffer(), buffer(), buffer())
    rb.remove_member(0)
    rb.extend(to(2, 1))
    assert stored(rb) == [[1], [0]]
    by_dim = ReplayBufferEnsemble(buffer(), buffer(), buffer(), routing_dim=0)
    by_dim.remove_member(1)
    assert by_dim.extend(numbered([[5], [6]]))["buffer_ids"].tolist() == [0, 2]
    assert stored(by_dim) == [[5], [6]]


def test_a_write_is_routed_on_through_a_nested_ensemble():
    inner = ReplayBufferEnsemble(prioritized(), prioritized(), routing_key="within")
    rb = routed(prioritized(), inner)
    written = rb.extend(to(1, 0, 1, within=torch.tensor([1, 0, 0])))
    assert [serials(rb[0]), *stored(inner)] == [[1], [2], [0]]
    rb.update_priority(written, [2, 3, 4])
    assert [each.sampler.priorities.item() for each in (rb[0], inner[0], inner[1])] == [3, 4, 2]


def test_rows_bring_their_priorities():
    rb = routed(prioritized(), buffer())
    rb.extend(to(0, 1, 0, td_error=torch.tensor([2.0, 3.0, 4.0])))
    assert_priorities(rb[0], [2, 4])


def test_inverse_transforms_run_whole_then_per_member_then_own():
    class Digit:
        def __init__(self, digit):
            self.digit = digit

        def __call__(self, td):
            return td

        def inv(self, td):
            return td.set("trace", td["trace"] * 10 + self.digit)

    rb = routed(buffer(transform=Digit(3)), transforms=[Digit(2)], transform=Digit(1))
    data = to(0, trace=torch.zeros(1))
    rb.extend(data)
    assert (rb[0]["trace"].item(), data["trace"].item()) == (123, 0)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (to(0, 2), ValueError, "got 2"),
        (to(0, -1), ValueError, "got -1"),
        (to(0, 1).set("to", torch.zeros(2)), TypeError, "integers"),
        (to(0, 1).set("to", NonTensorStack("a", "z")), ValueError, "no member 'z'"),
        (to(0, 1).exclude("to"), KeyError, "to"),
        (to(0, 1), SchemaError, "member 'b'"),
        (to(0, 1, a=torch.ones(2), td_error=torch.tensor([1.0, -1.0])), ValueError, "member 'b'"),
        (torch.tensor([0]), TypeError, "TensorDict"),
    ],
)
def test_a_refused_write_changes_no_member(data, error, message):
    rb = routed(buffer(), prioritized(), names=["a", "b"])
    rb["b"].extend(to(1, a=torch.ones(1), td_error=torch.ones(1)))
    with pytest.raises(error, match=message):
        rb.extend(data)
    assert stored(rb) == [[], [0]]


def test_an_immutable_member_stops_a_write_and_an_empty():
    fixed = TensorDictReplayBuffer(storage=TensorStorage(to(1)), writer=ImmutableDatasetWriter())
    rb = routed(buffer(), fixed)
    rb.extend(to(0))
    for refused in (lambda: rb.extend(to(0, 1)), rb.empty):
        with pytest.raises(RuntimeError):
            refused()
        assert stored(rb) == [[0], [0]]


def tracking(capacity=2, **options):
    return buffer(capacity, writer=TensorDictRoundRobinWriter(track_generations=True), **options)


def test_a_patch_reaches_the_rows_that_are_still_stored_or_none():
    rb = routed(tracking(), tracking())
    written = rb.extend(to(0, 1, 0, 0, value=torch.zeros(4)))
    where = {"index": written, "generation": written["index_generation"]}
    result = rb.update_if_present(**where, patch={"value": torch.arange(1.0, 5.0)})
    assert result.updated.tolist() == [False, True, True, True]
    with pytest.raises((KeyError, ValueError, RuntimeError), match="member"):
        rb.update_if_present(**where, patch={"value": torch.ones(4, 3)})
    assert [rb[i]["value"].tolist() for i in range(2)] == [[4, 3], [2]]


def test_end_streams_keeps_slices_from_joining_a_restarted_producer():
    def running(count):
        flags = {key: torch.zeros(2, count, 1, dtype=torch.bool) for key in ("done", "truncated")}
        return TensorDict(step=torch.arange(count).expand(2, -1), next=flags, batch_size=[2, count])

    parts = [tracking(8, sampler=SliceSampler(slice_len=2, end_key=("next", "done"))) for _ in "ab"]
    rb = ReplayBufferEnsemble(*parts, routing_dim=0)
    rb.extend(running(3))
    rb.end_streams()
    rb.extend(running(2))
    assert rb[1]["next", "truncated"].flatten().tolist() == [False, False, True, False, False]
    assert (rb.sample(64)["step"].view(-1, 2).diff() == 1).all()
