"""The copy that takes a killed write back holds what that write touches, and no more."""

import itertools
import os

import pytest
import torch

import tensorreplay as tr
from benchmarks.harness.memory import MEGABYTE, shared_bytes
from tests.helpers import assert_same
from tests.processes.workers import FORK, die_after, run, serial_rows

ROWS, WIDTH = 2_000, 2_048


def on_disk():
    rb = tr.ReplayBuffer(storage=tr.LazyMemmapStorage(ROWS), shared=True)
    rb.extend(serial_rows(0, ROWS, WIDTH))
    return rb


def test_writing_one_key_copies_no_other():
    rb = on_disk()
    before = shared_bytes()
    with rb.storage.mutex:
        rb["serial"] = torch.zeros(ROWS, dtype=torch.int64)
        assert shared_bytes() - before < MEGABYTE


@pytest.mark.parametrize("key", ["a", slice(None)])
def test_the_copy_of_a_large_write_is_given_back(key):
    rb, rows = on_disk(), serial_rows(ROWS, ROWS, WIDTH)
    before = shared_bytes()
    for _ in range(2):
        rb[key] = rows[key]
        assert shared_bytes() - before < 10 * MEGABYTE
    assert rb["a"].equal(rows["a"])


def test_a_large_write_is_taken_back_from_memory_that_was_given_back_before():
    def die_before_release(rb):
        with rb.storage.mutex:
            rb[:] = serial_rows(0, ROWS, WIDTH)
            die_after(0)

    rb, rows = on_disk(), serial_rows(ROWS, ROWS, WIDTH)
    before, rb[:] = shared_bytes(), rows
    run(FORK, (die_before_release, rb))
    assert_same(rb[:], rows)
    assert shared_bytes() - before < 10 * MEGABYTE


def test_memory_that_a_dead_process_took_and_never_used_is_given_back():
    def take_and_die(rb):
        with rb.storage.mutex:
            rb.storage.prepare_set(slice(None), serial_rows(0, ROWS, WIDTH))
            rb.storage.mutex.take(50 * MEGABYTE)
            os._exit(1)

    rb = on_disk()
    before = shared_bytes()
    run(FORK, (take_and_die, rb))
    assert shared_bytes() - before > 100 * MEGABYTE
    assert_same(rb[:], serial_rows(0, ROWS, WIDTH))
    assert shared_bytes() - before < 10 * MEGABYTE


def test_writes_of_other_keys_and_sizes_in_one_hold_are_each_whole_after_a_kill():
    def edit(rb, line):
        with rb.storage.mutex:
            rb[:2] = new[:2]
            die_after(line)
            rb["a"] = new["a"]

    old, new, outcomes = serial_rows(0, 8), serial_rows(8, 8), set()
    first = torch.cat([new[:2], old[2:]])
    for line in itertools.count(0, 31):
        rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(8), shared=True)
        rb.extend(old)
        (code,) = run(FORK, (edit, rb, line))
        states = [old, first, first.clone().set("a", new["a"])]
        outcomes.add([bool((rb[:] == state).all()) for state in states].index(True))
        if code == 0:
            break
    assert outcomes == {0, 1, 2}
