import random
import time

import pytest
import torch

import tensorreplay as tr
from tests.processes import workers
from tests.processes.workers import FORK, is_whole, run, serial_rows


def prioritized(capacity):
    storage = tr.LazyTensorStorage(capacity)
    return tr.TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=1, storage=storage, shared=True)


@pytest.mark.parametrize("stored", [0, 8])
def test_a_writer_killed_at_any_line_leaves_all_of_its_write_or_none(stored):
    prioritized(4).extend(serial_rows(0, 4).set("td_error", torch.ones(4)))  # Loads the kernels.
    outcomes = set()
    for line in range(0, 10_000, 23 if stored else 97):
        rb = prioritized(10)
        rb.extend(serial_rows(0, stored))
        rows = serial_rows(stored, 4).set("td_error", torch.full((4,), 3.0))
        (code,) = run(FORK, (workers.die_inside_write, rb, rows, line))
        rb.extend(serial_rows(100, 1))
        kept = stored in rb["serial"]
        written = [*range(stored + 4 * kept), 100]
        assert is_whole(rb[:])
        assert sorted(rb["serial"].tolist()) == written[-10:]
        rb.sampler._index.check()
        assert (rb.sampler.priorities >= 1).all()
        outcomes.add(kept)
        if code == 0:
            break
    assert outcomes == {False, True} and code == 0


def stress(capacity, rows_each, size, width):
    """4 writers and 2 readers, killed at random and replaced. Returns the acknowledged ranges."""
    rb, chance = prioritized(capacity), random.Random(0)
    warm = prioritized(4)
    warm.extend(serial_rows(0, 4))
    warm.update_priority(warm.sample(2), 1.0)
    starts = [writer * 10**9 for writer in range(4)]
    acknowledged = FORK.RawArray("q", starts)
    ends = [start + rows_each for start in starts]
    stop, torn = FORK.RawValue("b"), FORK.RawValue("q")
    unsure = set()

    def start(number):
        if number < 4:
            job = (
                workers.write_and_acknowledge,
                (rb, acknowledged, number, ends[number], size, width),
            )
        else:
            job = workers.read_until, (rb, stop, torn)
        process = FORK.Process(target=job[0], args=job[1])
        process.start()
        return process

    processes = [start(number) for number in range(6)]
    try:
        for _ in range(20):
            time.sleep(chance.uniform(0.01, 0.08))
            number = chance.randrange(6)
            processes[number].kill()
            processes[number].join()
            assert processes[number].exitcode in (0, -9)
            if number < 4:  # Its last write may or may not be stored, so it is not sent again.
                unsure.update(range(acknowledged[number], acknowledged[number] + size))
                acknowledged[number] += size
                ends[number] += size
            processes[number] = start(number)
        for process in processes[:4]:
            process.join(300)
        stop.value = 1
        for process in processes[4:]:
            process.join(60)
        assert [process.exitcode for process in processes] == [0] * 6
    finally:
        for process in processes:
            process.kill()
    assert torn.value == 0 and is_whole(rb[:])
    rb.sampler._index.check()
    sent = {serial for start, end in zip(starts, ends, strict=True) for serial in range(start, end)}
    return rb["serial"].tolist(), sent - unsure, sent


def test_a_million_rows_with_kills_are_whole_and_stored_once():
    stored, acknowledged, sent = stress(1_010_000, 250_000, 50, 4)
    assert len(acknowledged) == 1_000_000
    assert len(stored) == len(set(stored))
    assert acknowledged <= set(stored) <= sent


def test_kills_in_a_full_ring_of_large_rows_tear_nothing():
    stored, _, sent = stress(64, 2_000, 10, 8_192)
    assert len(set(stored)) == 64 and set(stored) <= sent
