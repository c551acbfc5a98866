"""Text is shared between processes, and a killed writer leaves every row with its own string."""

import sys

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import tensorreplay as tr
from tests.processes import workers
from tests.processes.workers import FORK, SPAWN, run

either_storage = pytest.mark.parametrize("kind", [tr.LazyTensorStorage, tr.LazyMemmapStorage])


def name(serial, width):
    return None if serial % 7 == 6 else f"task {serial}".ljust(width, ".")


def named(start, count, width=10):
    serials = torch.arange(start, start + count)
    tasks = NonTensorStack.from_list([name(serial, width) for serial in serials.tolist()])
    widths = torch.full((count,), width)
    return TensorDict(serial=serials, width=widths, task=tasks, batch_size=[count])


def assert_whole(rows):
    wanted = list(map(name, rows["serial"].tolist(), rows["width"].tolist()))
    assert rows.get("task").tolist() == wanted


def write_and_read(rb, start):
    for step in range(60):
        rb.extend(named(start + 5 * step, 5, 200))
        rb.add(named(3, 1)[0])
        assert_whole(rb.sample(16))


@either_storage
@pytest.mark.parametrize("context", [FORK, SPAWN], ids=["fork", "spawn"])
def test_writers_share_one_table(kind, context):
    rb = tr.TensorDictReplayBuffer(storage=kind(32), shared=True)
    rb.extend(named(0, 4))
    starts = (100, 1000) if context is FORK else (100,)
    assert not any(run(context, *((write_and_read, rb, start) for start in starts)))
    assert_whole(rb[:])
    write_and_read(rb, 5000)


@either_storage
def test_a_writer_killed_at_any_line_of_a_sweep(kind):
    outcomes = set()
    for line in range(0, 10_000, 23):
        rb = tr.TensorDictReplayBuffer(storage=kind(6), shared=True)
        rb.extend(named(0, 6, 900))
        (code,) = run(FORK, (workers.die_inside_write, rb, named(6, 4, 3000), line))
        assert_whole(rb[:])
        outcomes.add(6 in rb["serial"])
        for start in (20, 30, 40):
            rb.extend(named(start, 3, start * 400))
            assert_whole(rb[:])
        if code == 0:
            break
    assert outcomes == {False, True} and code == 0


def die_after_a_sweep(rb):
    with rb.storage.mutex:
        rb.extend(named(10, 4))
        rb.storage.prepare_append(named(20, 4, 5000), True).abandon()
        sys.exit(3)


def test_a_sweep_keeps_the_strings_of_rows_that_a_crash_brings_back():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4), shared=True)
    rb.extend(named(0, 4))
    assert run(FORK, (die_after_a_sweep, rb)) == [3]
    assert rb["serial"].tolist() == [0, 1, 2, 3]
    assert_whole(rb[:])
