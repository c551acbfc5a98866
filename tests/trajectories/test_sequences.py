import pytest
import torch

import tensorreplay as tr
from tests.helpers import assert_priorities
from tests.trajectories.data import episodes, filled, in_order, interleaved, reached


def test_sequences_follow_interleaved_episodes():
    unit = tr.Sequence(3, fragmented=True)
    rb = filled(interleaved(3, 2), sampler=in_order(), sample_unit=unit)
    assert rb.sample(2)["serial"].tolist() == [0, 1, 2, 3, 4, 4]


def one_anchor(anchor, unit):
    """A full buffer of one episode, and a window that was drawn at `anchor`."""
    rb = filled(episodes(6), 6, sampler=tr.PrioritizedSampler(6, 1, 1, eps=0), sample_unit=unit)
    rb.update_priority(torch.arange(6), torch.arange(6) == anchor)
    return rb, rb.sample(1)


def test_an_anchor_gets_the_highest_error_of_its_valid_rows():
    rb, batch = one_anchor(4, tr.Sequence(3, burn_in=1))
    assert batch["priority_weight"].shape == (4,)
    rb.update_tensordict_priority(batch.set("td_error", torch.tensor([2, 3, 7, torch.nan])))
    assert_priorities(rb, [0, 0, 0, 0, 7, 0])
    rb.update_tensordict_priority(batch.set("td_error", torch.arange(4.0)).reshape(1, 4))
    assert_priorities(rb, [0, 0, 0, 0, 2, 0])
    with pytest.raises(tr.PriorityError):
        rb.update_tensordict_priority(batch.set("td_error", torch.tensor([-1.0, 3, 7, 0])))


@pytest.mark.parametrize(("written", "priority", "dropped"), [(1, 5, 0), (2, 1, 1)])
def test_an_update_is_late_once_its_anchor_is_replaced(written, priority, dropped):
    rb, batch = one_anchor(1, tr.Sequence(2, burn_in=1))
    rb.extend(episodes(written, first=10))
    rb.update_tensordict_priority(batch.set("td_error", torch.full((3,), 5.0)))
    assert (rb.sampler.priorities[1], rb.dropped_updates) == (priority, dropped)


def test_an_anchor_outside_its_window_is_updated():
    rb, batch = one_anchor(4, tr.Sequence(2, "stop", dilation=2))
    assert batch["serial"].tolist() == [3, 5]
    rb.update_tensordict_priority(batch.set("td_error", torch.tensor([2.0, 3.0])))
    assert_priorities(rb, [0, 0, 0, 0, 3, 0])


def test_anchors_in_two_dimensions_are_updated():
    data = torch.stack([episodes(3), episodes(3, first=10)])
    sampler = tr.PrioritizedSampler(6, 1, 1)
    rb = filled(data, 6, sampler=sampler, sample_unit=tr.Sequence(2))
    batch = rb.sample(100)
    rb.update_tensordict_priority(batch.set("td_error", batch["serial"].float()))
    assert_priorities(rb, [1, 11, 2, 12, 2, 12])


def test_one_unit_serves_two_buffers():
    unit = tr.Sequence(2)
    short, long = (
        filled(episodes(*k), sampler=in_order(), sample_unit=unit) for k in ([1, 1], [2])
    )
    assert short.sample(2)["serial"].tolist() == [0, 0, 1, 1]
    assert long.sample(2)["serial"].tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "options",
    [{"length": 0}, {"burn_in": -1}, {"bootstrap": -1}, {"dilation": 0}, {"episode_boundary": "x"}],
    ids=str,
)
def test_refused_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tr.Sequence(**{"length": 2, **options})


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"sampler": tr.SliceSampler(slice_len=2), "sample_unit": tr.Sequence(2)}, "already draws"),
        ({"views": [tr.NStep(2, 0.9), tr.Sequence(2)]}, "cannot come after"),
        ({"views": [tr.NStep(2, 0.9), tr.Hindsight(reached)]}, "Hindsight before NStep"),
        ({"views": [tr.NStep(2, 0.9), tr.NStep(3, 0.9)]}, "one NStep"),
        ({"views": [tr.Hindsight(reached), tr.Hindsight(reached)]}, "one Hindsight"),
        ({"views": [tr.Sequence(2, "include_reset"), tr.Hindsight(reached)]}, "one episode"),
        ({"views": [tr.NStep(2, 0.9)], "writer": tr.TensorDictMaxValueWriter("x")}, "consecutive"),
    ],
)
def test_senseless_combinations_are_refused_at_construction(parts, reason):
    with pytest.raises(ValueError, match=reason):
        tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8), **parts)
