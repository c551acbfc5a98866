"""`SubgoalTriplet` and `find_start_stop_traj`."""

import pytest
import torch
import torchrl.data
from hypothesis import given
from hypothesis import strategies as st

import tensorreplay
from tensorreplay import SubgoalTriplet
from tests.helpers import assert_frequencies, buffer, numbered, prioritized, rows, serials


def ending_at(ends, count):
    data = rows(0, count)
    return data.set(("next", "done"), torch.isin(data["serial"], torch.tensor(ends))[:, None])


@pytest.mark.parametrize("discount", [None, 0.5])
def test_the_same_records_can_come_as_in_torchrl(discount):
    def outcomes(lib):
        unit = lib.SubgoalTriplet(goal_discount=discount, policy_goal_discount=discount)
        rb = buffer(8, lib=lib, sample_unit=unit)
        for piece in ending_at([4, 5], 10).split(2):  # The last episode crosses the ring's end.
            rb.extend(piece)
        batch = rb.sample(4000).reshape(-1, 4)
        keys = ("serial", "index", "anchor_index", "step_offset", "validity_mask")
        records = torch.cat([batch[key].long() for key in keys], 1).unique(dim=0)
        return {key: batch[key].dtype for key in batch.keys(True, True)}, records.tolist()

    assert outcomes(tensorreplay) == outcomes(torchrl.data)


def test_the_distances_have_the_stated_distributions():
    rb = buffer(5, sample_unit=SubgoalTriplet(goal_discount=0.5))
    rb.extend(ending_at([4], 5))
    batch = rb.sample(10_000).reshape(-1, 4)
    _, subgoal, goal, policy_goal = batch["step_offset"][batch["anchor_index"][:, 0] == 0].unbind(1)
    assert_frequencies(goal, [0, 4, 2, 1, 1])
    assert_frequencies(policy_goal, [0, 1, 1, 1, 1])
    assert_frequencies(subgoal[goal == 3], [1, 1, 1])


def test_priorities_go_to_the_drawn_row():
    rb = prioritized(2, sample_unit=SubgoalTriplet(), eps=0.0)
    rb.update_priority(rb.extend(ending_at([1], 2)), [0.0, 1.0])
    batch = rb.sample(1)
    rb.update_tensordict_priority(batch.set("td_error", torch.tensor([1.0, 5.0, 2.0, 3.0])))
    assert serials(batch) == [0, 0, 1, 1] and rb.sampler.priorities.tolist() == [0, 5]


def test_lanes_a_generator_and_a_checkpoint(tmp_path):
    rb = tensorreplay.TensorDictReplayBuffer(
        storage=tensorreplay.LazyTensorStorage(20, ndim=2),
        sample_unit=SubgoalTriplet(goal_discount=None),
        generator=torch.Generator().manual_seed(3),
    )
    rb.extend(numbered(torch.arange(20).reshape(2, 10), episode=torch.zeros(2, 10)))
    rb.dumps(tmp_path)
    batch = rb.sample(50).reshape(50, 4)
    assert torch.equal(batch["serial"] - batch["serial"][:, :1], batch["step_offset"])
    assert torch.equal(batch["serial"][:, 2] // 10, batch["serial"][:, 0] // 10)
    assert serials(tensorreplay.load(tmp_path).sample(50).reshape(50, 4)) == serials(batch)


@pytest.mark.parametrize("bad", [0.0, 1.0, float("nan")])
def test_bad_discounts(bad):
    with pytest.raises(ValueError, match="policy_goal_discount"):
        SubgoalTriplet(policy_goal_discount=bad)


@given(
    st.sampled_from([(1,), (6,), (5, 2), (4, 2, 3)]),
    st.sampled_from(["trajectory", "end"]),
    st.booleans(),
    st.sampled_from([None, 0, range(1), torch.tensor([3, 0])]),
    st.integers(0, 1000),
)
def test_episodes_are_found_as_in_torchrl(shape, name, at_capacity, cursor, seed):
    flags = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < 0.3
    given = {name: flags if name == "end" else flags.cumsum(0) % 2}
    actual, expected = (
        lib.find_start_stop_traj(**given, at_capacity=at_capacity, cursor=cursor)
        for lib in (tensorreplay, torchrl.data)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("lib", [tensorreplay, torchrl.data])
def test_what_the_search_refuses(lib):
    flags = torch.zeros(3, dtype=torch.bool)
    for error, options in [
        (TypeError, {}),
        (TypeError, {"end": flags, "trajectory": flags}),
        (RuntimeError, {"end": flags[:0]}),
        (RuntimeError, {"end": flags, "cursor": range(0)}),
    ]:
        with pytest.raises(error):
            lib.find_start_stop_traj(at_capacity=True, **options)
