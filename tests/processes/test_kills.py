import signal

import pytest
import torch

import tensorreplay as tr
from benchmarks.kills import stress
from tests.processes import workers
from tests.processes.workers import FORK, is_whole, run, serial_rows


def prioritized(capacity):
    storage = tr.LazyTensorStorage(capacity)
    return tr.TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=1, storage=storage, shared=True)


@pytest.mark.parametrize("stored", [0, 8])
def test_a_writer_killed_at_any_line_leaves_all_of_its_write_or_none(stored):
    prioritized(4).extend(serial_rows(0, 4).set("td_error", torch.ones(4)))  # Loads the kernels.
    outcomes = set()
    for line in range(0, 10_000, 29 if stored else 211):
        rb = prioritized(10)
        rb.extend(serial_rows(0, stored))
        rows = serial_rows(stored, 4).set("td_error", torch.full((4,), 3.0))
        (code,) = run(FORK, (workers.die_inside_write, rb, rows, line))
        rb.extend(serial_rows(100, 1))
        kept = stored in rb["serial"]
        written = [*range(stored + 4 * kept), 100]
        assert is_whole(rb[:])
        assert sorted(rb["serial"].tolist()) == written[-10:]
        rb.sampler.priority_index.check()
        assert (rb.sampler.priorities >= 1).all()
        outcomes.add(kept)
        if code == 0:
            break
    assert outcomes == {False, True} and code == 0


def test_an_interrupted_write_is_taken_back_too():
    for line in range(100, 400, 15):
        rb = prioritized(8)
        rb.extend(serial_rows(0, 8))
        rb.extend(serial_rows(8, 6))
        run(FORK, (workers.die_inside_write, rb, serial_rows(14, 4), line, signal.SIGINT))
        assert is_whole(rb[:])
        assert sorted(rb["serial"].tolist()) in (list(range(6, 14)), list(range(10, 18)))


def test_rows_written_among_kills_are_whole_and_stored_once():
    outcome = stress(rows=60_000, kills=20)
    assert outcome.acknowledged == 60_000 <= outcome.stored
    assert not outcome.wrong


def test_kills_in_a_full_ring_of_large_rows_tear_nothing():
    outcome = stress(rows=4_000, kills=20, capacity=64, size=10, width=8_192)
    assert outcome.stored == 64
    assert not outcome.wrong
