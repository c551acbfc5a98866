"""Keeping the best rows, of any length."""

import math

import pytest
import torch
from tensordict import TensorDict

from tensorreplay import (
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SchemaError,
    TensorDictMaxValueWriter,
)
from tensorreplay.indexes.scores import ScoreIndex
from tests.helpers import every_storage
from tests.top_k import scored
from tests.top_k.scored import held, rows

REWARDS = [[-1.0], [-3.0, 0.5, 2.0], [-0.75, -0.25, -2.0]]
BEST = {"sum": 1, "max": 1, "mean": 1, "min": 0, "median": 1}


@every_storage
def test_the_worked_example(kind):
    rb = scored.top_k(3, (0, 1), (1, 3), (2, 2), kind=kind)
    assert rb.add(rows((3, 1))[0]) is None, "the stored row wins a tie"
    assert rb.extend(rows((4, 5), (5, 0))).tolist() == [0, -1]
    assert held(rb) == [(2, 2), (1, 3), (4, 5)]


@pytest.mark.parametrize("make", [scored.top_k, scored.diverse])
@pytest.mark.parametrize("capacity", [2, 8])
def test_a_refused_write_changes_nothing(make, capacity):
    rb = make(capacity, (0, 1), (1, 2))
    with pytest.raises(ValueError, match="NaN"):
        rb.extend(rows((2, 9), (3, math.nan)))
    with pytest.raises(KeyError, match="score"):
        rb.extend(rows((2, 9)).exclude("score"))
    with pytest.raises(SchemaError):
        rb.extend(rows(([2, 2], 9), ([3, 3], 0)))
    assert (held(rb), rb.write_count) == ([(0, 1), (1, 2)], 2)


def test_infinite_scores_rank_as_any_other():
    rb = scored.top_k(2, (0, -math.inf), (1, math.inf), (2, -math.inf))
    assert rb.extend(rows((3, -math.inf), (4, -1e30))).tolist() == [-1, 0]


@pytest.mark.parametrize("reduction", BEST)
def test_trajectories_of_any_length_rank_alike_padded_or_as_they_are(reduction):
    key = ("next", "gain")
    plain = ReplayBuffer(storage=ListStorage(1), writer=TensorDictMaxValueWriter(key, reduction))
    writer = TensorDictMaxValueWriter(key, reduction, mask_key="real")
    padded = ReplayBuffer(storage=LazyTensorStorage(1), writer=writer)
    for rewards in REWARDS:
        plain.add(TensorDict({key: rewards}, [len(rewards)]))
        steps = {key: (rewards + [99.0] * 4)[:4], "real": torch.arange(4) < len(rewards)}
        padded.add(TensorDict(steps, [4]))
    best = REWARDS[BEST[reduction]]
    assert plain[0][key].tolist() == padded[0][key][padded[0]["real"]].tolist() == best


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int64, torch.float64])
def test_scores_of_any_dtype(dtype):
    rb = scored.top_k(2)
    for score in (3, 1, 2, 0, 5):
        rb.add(TensorDict(state=score, score=torch.tensor(score, dtype=dtype)))
    assert held(rb) == [(3, 3), (5, 5)]


def test_a_write_reads_only_the_scores_that_changed(monkeypatch):
    rb = scored.top_k(2_000, *((state, state) for state in range(2_000)))
    rb.extend(rows((0, -1)))
    read, write = [], ScoreIndex._write

    def spy(index, slots, scores):
        read.extend(slots)
        write(index, slots, scores)

    monkeypatch.setattr(ScoreIndex, "_write", spy)
    for score in (3e3, 4e3, 5e3):
        rb.extend(rows((0, score), (0, -1)))
    assert read == [0, 1]


def test_get_insert_index_reserves_a_slot():
    writer = scored.top_k(2).writer
    assert [writer.get_insert_index(row) for row in rows((0, 2), (1, 1), (2, 0), (3, 5))] == [
        0,
        1,
        None,
        1,
    ]


def test_a_subclass_may_choose_slots():
    class EvenOnly(TensorDictMaxValueWriter):
        def get_insert_index(self, data):
            return None if data["state"] % 2 else super().get_insert_index(data)

    rb = scored.buffer(2, writer=EvenOnly("score"))
    assert rb.extend(rows((0, 1), (1, 9), (2, 2), (4, 3))).tolist() == [-1, -1, 1, 0]
    assert held(rb) == [(2, 2), (4, 3)]
