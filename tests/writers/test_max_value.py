"""`TensorDictMaxValueWriter` keeps the rows that rank highest."""

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorreplay import PrioritizedSampler, SchemaError, TensorDictMaxValueWriter
from tests.helpers import assert_priorities, buffer, every_storage, row, rows, serials


def top(capacity, reduction="sum", **options):
    writer = TensorDictMaxValueWriter(rank_key="score", reduction=reduction)
    return buffer(capacity, writer=writer, **options)


def scored(start, scores):
    return rows(start, start + len(scores), score=torch.tensor(scores, dtype=torch.float32))


@every_storage
def test_add_evicts_the_lowest_and_rejects_ties(kind):
    rb = top(2, kind=kind)
    assert [rb.add(item) for item in scored(0, [5, 3, 3, 1, 4, 9])] == [0, 1, None, None, 1, 1]
    assert serials(rb) == [0, 5]
    assert rb.write_count == 4


@every_storage
def test_extend_reports_rejected_rows_as_minus_one(kind):
    rb = top(3, kind=kind)
    assert rb.extend(scored(0, [5, 1, 3])).tolist() == [0, 1, 2]
    slots = rb.extend(scored(3, [1, 4, 0]))
    assert slots.dtype == torch.int64
    assert slots.tolist() == [-1, 1, -1]
    assert rb.extend(scored(6, [3, 2])).tolist() == [-1, -1]
    assert serials(rb) == rb[:]["serial"].tolist() == [0, 4, 2]
    assert rb[:]["index"].tolist() == [0, 1, 2]


def test_a_row_evicted_within_its_own_batch_is_rejected():
    assert top(3).extend(scored(0, [5, 1, 3, 4, 0, 9])).tolist() == [0, -1, -1, 1, -1, 2]


@pytest.mark.parametrize(
    ("reduction", "winner"), [("max", 0), ("min", 1), ("median", 2), ("sum", 3), ("mean", 3)]
)
def test_reductions(reduction, winner):
    rb = top(1, reduction)
    rb.extend(scored(0, [[0, 0, 10], [4, 4, 4], [0, 7, 7], [3, 6, 9]]))
    assert serials(rb) == [winner]


def test_the_default_rank_is_the_next_reward():
    rb = buffer(1, writer=TensorDictMaxValueWriter())
    rb.extend(rows(0, 3).set(("next", "reward"), torch.tensor([[1.0], [3.0], [2.0]])))
    assert serials(rb) == [1]


def test_a_missing_rank_key_is_named():
    rb = top(2)
    with pytest.raises((KeyError, SchemaError), match="score"):
        rb.extend(rows(0, 2))
    assert len(rb) == 0


def test_an_assigned_row_is_ranked_by_its_new_score():
    rb = top(2)
    rb.extend(scored(0, [5, 3]))
    rb[0] = row(2, score=torch.tensor(1.0))
    assert rb.add(row(3, score=torch.tensor(2.0))) == 0
    assert serials(rb) == [3, 1]


def test_only_kept_rows_set_priorities():
    rb = top(2, sampler=PrioritizedSampler(2, 1, 1))
    rb.extend(scored(0, [5, 3]).set("td_error", torch.tensor([2.0, 3.0])))
    rb.extend(scored(2, [9, 1]).set("td_error", torch.tensor([4.0, 8.0])))
    assert_priorities(rb, [2, 4])


scores = st.integers(-4, 8)


class TopK(RuleBasedStateMachine):
    """The twin is a sorted list of scores. Which of two equal rows is evicted is left open."""

    @initialize(capacity=st.integers(1, 6))
    def build(self, capacity):
        self.rb, self.capacity = top(capacity), capacity
        self.best, self.offered = [], []

    def offer(self, score):
        self.offered.append(score)
        accepted = len(self.best) < self.capacity or score > self.best[0]
        self.best = sorted([*self.best, score])[-self.capacity :]
        return accepted

    @rule(score=scores)
    def add(self, score):
        number = len(self.offered)
        slot = self.rb.add(scored(number, [score])[0])
        assert (slot is not None) == self.offer(score)
        assert slot is None or serials(self.rb[slot]) == number

    @rule(batch=st.lists(scores, min_size=1, max_size=9))
    def extend(self, batch):
        start = len(self.offered)
        slots = self.rb.extend(scored(start, batch)).tolist()
        stored = {number: slot for slot, number in enumerate(serials(self.rb))}
        assert slots == [stored.get(start + i, -1) for i in range(len(batch))]
        for score, slot in zip(batch, slots, strict=True):
            assert self.offer(score) or slot == -1

    @precondition(lambda self: self.best)
    @rule()
    def refused_write(self):
        with pytest.raises(SchemaError):
            self.rb.extend(scored(0, [99, 99]).exclude("obs"))

    @precondition(lambda self: len(self.best) == self.capacity)
    @rule()
    def empty(self):
        self.rb.empty()
        self.best = []

    @invariant()
    def the_best_are_stored(self):
        assert sorted(self.offered[number] for number in serials(self.rb)) == self.best


TestTopK = TopK.TestCase
