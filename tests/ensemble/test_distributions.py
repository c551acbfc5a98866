"""Chi-square tests of how often every mix draws each row of each member."""

import numpy as np
import pytest
import torch

from tensorreplay import PrioritizedSliceSampler, ReplayBufferEnsemble, SliceSampler
from tests.ensemble.members import episodic, ids_of, member, weighted
from tests.helpers import assert_frequencies, buffer

SIZES = [2, 3, 7]
PRIORITIES = [[1.0, 3.0], [0.5, 0.0, 2.0], [4.0, 1.0, 1.0, 2.0]]


def uniform_members():
    return [member(position, size) for position, size in enumerate(SIZES)]


def weighted_members(**options):
    return [weighted(position, each, **options) for position, each in enumerate(PRIORITIES)]


def assert_drawn_as(rb, chances, batch_size=60, batches=100):
    """`chances[m][i]` is that of member m's row i, known by its serial number."""
    drawn = torch.cat([rb.sample(batch_size)["serial"].flatten() for _ in range(batches)])
    expected = np.zeros(100 * len(chances))
    for position, own in enumerate(chances):
        expected[100 * position : 100 * position + len(own)] = own
    assert_frequencies(drawn, expected)


def evenly(shares):
    return [[share / size] * size for share, size in zip(shares, SIZES, strict=True)]


def by_priority(shares, priorities=PRIORITIES):
    return [share * np.divide(own, sum(own)) for share, own in zip(shares, priorities, strict=True)]


WEIGHTINGS = [
    ({}, [1, 1, 1]),
    ({"p": [0.2, 0.5, 0.3]}, [2, 5, 3]),
    ({"p": [1, 0, 6]}, [1, 0, 6]),
    ({"p": [1, 4, 9], "temperature": 2}, [1, 2, 3]),
    ({"p": "size"}, SIZES),
    ({"p": "size", "temperature": 3}, np.cbrt(SIZES)),
    ({"p": "size", "temperature": float("inf")}, [1, 1, 1]),
    ({"p": "sampleable"}, SIZES),
    ({"p": {"c": 3, "a": 1}, "names": ["a", "b", "c"]}, [1, 0, 3]),
    ({"schedule": [(0, [1, 2, 3]), (5, [2, 4, 6])]}, [1, 2, 3]),
    ({"p": [5, 1, 2], "on_short": "skip", "min_rows": 3}, [0, 1, 2]),
]


@pytest.mark.parametrize("layout", [{"num_buffer_sampled": 60}, {"mix": "exact"}], ids=str)
@pytest.mark.parametrize(("options", "shares"), WEIGHTINGS, ids=str)
def test_weighted_mixes(layout, options, shares):
    rb = ReplayBufferEnsemble(*uniform_members(), **layout, **options)
    assert_drawn_as(rb, evenly(shares), batches=40)


def test_sample_from_all():
    rb = ReplayBufferEnsemble(*uniform_members(), sample_from_all=True)
    assert_drawn_as(rb, evenly([1, 1, 1]))


def test_parts_are_drawn_independently():
    rb = ReplayBufferEnsemble(member(0), member(1), p=[1, 3])
    pairs = torch.stack([ids_of(rb.sample(2))[:, 0] for _ in range(600)])
    assert_frequencies(2 * pairs[:, 0] + pairs[:, 1], [1, 3, 3, 9])


def test_exact_batches_smaller_than_the_ensemble():
    rb = ReplayBufferEnsemble(*uniform_members(), mix="exact", p=[1, 2, 4])
    assert_drawn_as(rb, evenly([1, 2, 4]), batch_size=2, batches=500)


@pytest.mark.parametrize("layout", [{"num_buffer_sampled": 20}, {"mix": "exact"}], ids=str)
def test_prioritized_members_under_fixed_shares(layout):
    rb = ReplayBufferEnsemble(*weighted_members(), p=[3, 2, 1], **layout)
    assert_drawn_as(rb, by_priority([3, 2, 1]), batch_size=20 if "mix" not in layout else 60)


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_global_priorities(alpha):
    rb = ReplayBufferEnsemble(*weighted_members(alpha=alpha), buffer_without_rows(), mix="priority")
    assert_drawn_as(rb, [np.power(own, alpha) for own in PRIORITIES])


def buffer_without_rows():
    rb = weighted(3, [1.0])
    rb.empty()
    return rb


def test_global_priorities_split_a_batch_as_independent_rows_would():
    rb = ReplayBufferEnsemble(weighted(0, [1.0]), weighted(1, [1.0, 2.0]), mix="priority")
    from_second = [int(ids_of(rb.sample(3)).sum()) for _ in range(500)]
    assert_frequencies(from_second, [1, 9, 27, 27])


def test_global_priorities_through_a_nested_ensemble():
    first, *rest = weighted_members()
    rb = ReplayBufferEnsemble(first, ReplayBufferEnsemble(*rest, mix="priority"), mix="priority")
    assert_drawn_as(rb, PRIORITIES)


def test_global_priorities_count_only_the_rows_that_start_a_slice():
    members = []
    for position, priorities in enumerate([[1, 2, 3, 90], [4, 0, 1, 0]]):
        sampler = PrioritizedSliceSampler(4, alpha=1, beta=1, eps=0, slice_len=2)
        members.append(episodic(position, sampler, episodes=1))
        members[-1].update_priority(torch.arange(4), priorities)
    starts = ReplayBufferEnsemble(*members, mix="priority").sample(4000)["serial"][::2]
    assert_frequencies(starts % 100 + 4 * (starts // 100), [1, 2, 3, 0, 4, 0, 1, 0])


def test_an_epoch_begins_with_any_row():
    rb = ReplayBufferEnsemble(*uniform_members(), mix="epoch")
    firsts = []
    for _ in range(300):
        firsts.append(rb.sample(2)["serial"])
        rb.sample(sum(SIZES))  # The rest of the epoch.
    ends = torch.tensor([0, *np.cumsum(SIZES)])
    drawn = torch.cat(firsts)
    assert_frequencies(ends[drawn // 100] + drawn % 100, [1] * sum(SIZES))


@pytest.mark.parametrize("inner", [{"mix": "exact"}, {"num_buffer_sampled": 45}], ids=str)
def test_nested_shares_multiply(inner):
    first, *rest = uniform_members()
    below = ReplayBufferEnsemble(*rest, p=[2, 1], **inner)
    rb = ReplayBufferEnsemble(first, below, mix="exact", p=[1, 3])
    assert_drawn_as(rb, evenly([1, 2, 1]), batches=30)


def test_sampleable_counts_the_slices_of_each_member():
    members = [
        episodic(0, SliceSampler(slice_len=3), length=4),
        episodic(1, SliceSampler(slice_len=3), length=5),
        episodic(2, SliceSampler(slice_len=3), length=2),
        buffer(sampler=SliceSampler(slice_len=3)),
    ]
    rb = ReplayBufferEnsemble(*members, p="sampleable", num_buffer_sampled=400)
    assert_frequencies(ids_of(rb.sample(1200))[:, 0], [4, 6, 0, 0])
