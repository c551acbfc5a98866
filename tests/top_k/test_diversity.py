"""Keeping the best rows that are far apart."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tensorreplay import DiversityWriter, ListStorage, ReplayBuffer, SchemaError
from tests.helpers import every_storage
from tests.top_k import scored
from tests.top_k.scored import diverse, held, rows


@every_storage
@pytest.mark.parametrize(
    ("cutoff", "expected"),
    [
        (1, [(20, 3), (30, 4), (42, 5), (40, 7)]),
        (0, [(30, 4), (42, 5), (41, 6), (40, 7)]),
        (-1, [(42, 5), (41, 6), (40, 7), (10, 9)]),
    ],
)
def test_the_worked_example(kind, cutoff, expected):
    rb = diverse(4, (0, 1), (10, 2), (20, 3), (30, 4), kind=kind, cutoff=cutoff)
    rb.extend(rows((40, 7), (41, 6), (42, 5), (10, 9), (50, 0)))
    assert held(rb) == expected


def test_duplicates_stay_out_while_the_buffer_fills():
    rb = diverse(9, (0, 1), (0, 2), (1, 1))
    assert rb.add(rows((1, 5))[0]) is None
    assert held(rb) == [(1, 1), (0, 2)]


@pytest.mark.parametrize("replace", [False, True])
def test_the_stored_row_wins_a_tie(replace):
    rb = diverse(2, (0, 1), (10, 2), cutoff=1, replace_neighbours=replace)
    assert rb.extend(rows((20, 1), (11, 2))).tolist() == [-1, -1]


@every_storage
def test_a_better_row_replaces_all_of_its_worse_neighbours(kind):
    rb = diverse(4, (0, 4), (2, 3), (10, 2), (20, 1), kind=kind, cutoff=1, replace_neighbours=True)
    assert rb.add(rows((1, 3.5))[0]) is None, "it beats only one of the two"
    slot = rb.add(rows((1, 5))[0])
    assert held(rb) == [(20, 1), (10, 2), (1, 5)]
    assert rb[slot]["state"] == 1
    rb.extend(rows((30, 0), (40, 1.5)))
    assert held(rb) == [(20, 1), (40, 1.5), (10, 2), (1, 5)]


@pytest.mark.parametrize(("p", "gap"), [(0, 2), (1, 7), (2, 5), (math.inf, 4)])
def test_any_p_norm_includes_the_cutoff(p, gap):
    pairs = ([0, 0], 2), ([3, -4], 1)
    assert len(diverse(2, *pairs, distance=p, cutoff=gap)) == 1
    assert len(diverse(2, *pairs, distance=p, cutoff=gap - 1e-6)) == 2


def test_any_distance_function():
    def round_the_clock(left, right):
        gaps = (left[:, None] - right) % 12
        return torch.minimum(gaps, 12 - gaps)

    rb = diverse(4, (0, 3), (11, 2), (6, 1), distance=round_the_clock, cutoff=1)
    rb.extend(rows((18, 9), (3, 0)))
    assert held(rb) == [(3, 0), (6, 1), (0, 3)]


def test_trajectories_of_any_length_are_compared_by_their_final_states():
    walks = [([0, 1, 2], 1.0), ([2], 2.0), ([2, 3], 3.0), ([0, 0, 0, 3], 4.0)]
    plain = diverse(4, kind="ListStorage", final_step=True)
    padded = diverse(4, final_step=True, mask_key="real", reduction="max")
    for states, score in walks:
        plain.add(TensorDict(state=states, score=score))
        real = torch.arange(4) < len(states)
        padded.add(TensorDict(state=(states + [9] * 4)[:4], score=real * score, real=real))
    assert held(plain) == [([0, 1, 2], 1), ([2, 3], 3)]
    assert padded[:]["state"].tolist() == [[0, 1, 2, 9], [2, 3, 9, 9]]


def test_a_distance_function_may_compare_unlike_lengths():
    def lengths(left, right):
        return torch.full((len(left), len(right)), abs(left.shape[1] - right.shape[1]))

    writer = DiversityWriter("score", "state", distance=lengths, cutoff=1)
    rb = ReplayBuffer(storage=ListStorage(4), writer=writer)
    walks = [TensorDict(state=torch.zeros(n), score=float(n)) for n in (1, 2, 4, 4, 6)]
    assert rb.extend(walks).tolist() == [-1, 2, 1, -1, 0]
    assert rb.extend(walks).tolist() == [-1] * 5


def test_a_duplicate_is_seen_as_it_would_be_stored():
    rb = diverse(2, (0.1, 1))
    assert rb.add(TensorDict(state=torch.tensor(0.1, dtype=torch.float64), score=2.0)) is None


@pytest.mark.parametrize(
    ("settings", "pair", "error", "message"),
    [
        ({}, (math.nan, 9), ValueError, "state.*NaN"),
        ({}, ([1.0, 2.0], 9), SchemaError, "final_step=True or a distance"),
        ({"distance": lambda a, b: torch.ones(7)}, (1.0, 9), ValueError, "must have shape"),
        ({"distance": lambda a, b: a[:, None] * math.nan}, (1.0, 9), ValueError, "returned NaN"),
        ({"final_step": True}, (1.0, 9), ValueError, "at least one step"),
    ],
)
def test_what_cannot_be_compared_is_refused(settings, pair, error, message):
    rb = scored.buffer(4, (0.0, 1))
    rb.set_writer(DiversityWriter("score", "state", **settings))
    with pytest.raises(error, match=message):
        rb.extend(rows(pair))
    assert held(rb) == [(0, 1)]


@pytest.mark.parametrize("settings", [{"cutoff": math.nan}, {"distance": -1}, {"distance": "l2"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        DiversityWriter("score", "state", **settings)


def naive(stored, batch, capacity, cutoff, replace):
    """What a buffer holds after a batch. No two scores are equal."""
    floor = min(score for _, score in stored) if len(stored) == capacity else -math.inf
    for state, score in sorted(batch, key=lambda pair: -pair[1]):
        near = [pair for pair in stored if abs(pair[0] - state) <= cutoff]
        if score < floor or (near and not (replace and all(score > s for _, s in near))):
            continue
        kept = [pair for pair in stored if pair not in near]
        stored = sorted([*kept, (state, score)], key=lambda pair: pair[1])[-capacity:]
    return stored


@given(
    st.lists(st.lists(st.integers(0, 15), min_size=1, max_size=6), max_size=6),
    st.permutations(range(36)),
    st.integers(1, 6),
    st.integers(-1, 3),
    st.booleans(),
)
def test_against_a_naive_twin(batches, scores, capacity, cutoff, replace):
    rb, stored, scores = diverse(capacity, cutoff=cutoff, replace_neighbours=replace), [], [*scores]
    for states in batches:
        batch = [(state, scores.pop()) for state in states]
        slots = rb.extend(rows(*batch)).tolist()
        stored = naive(stored, batch, capacity, cutoff, replace)
        assert held(rb) == stored
        for slot, pair in zip(slots, batch, strict=True):
            assert rb[slot]["score"] == pair[1] if pair in stored else slot == -1
        rb.writer._scores.check()


def test_a_batch_larger_than_a_block():
    pairs = [(number * 7 % 601, number) for number in range(700)]
    assert held(diverse(280, *pairs, cutoff=1)) == naive([], pairs, 280, 1, False)
