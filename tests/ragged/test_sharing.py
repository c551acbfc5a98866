"""Ragged keys between processes, and after a writer that is killed or interrupted."""

import itertools
import multiprocessing
import signal
import sys

import numpy as np
import pytest
import torch

import tensorreplay as tr
from tests.ragged.test_storage import batch, buffer, listed, live

FORK = multiprocessing.get_context("fork")


def rows(tags, lengths):
    """Each row's elements follow from its tag and its length, which are plain keys."""
    ids = [list(range(1000 * tag, 1000 * tag + n)) for tag, n in zip(tags, lengths, strict=True)]
    return batch(ids, tag=torch.tensor(tags), n=torch.tensor(lengths))


def assert_whole(rb):
    with rb.storage.mutex:
        stored, alive = rb.storage[torch.arange(len(rb.storage))], live(rb)
        rb.storage.check_rows()
    pairs = zip(stored["tag"].tolist(), stored["n"].tolist(), listed(stored["ids"]), strict=True)
    for slot, (tag, n, row) in enumerate(pairs):
        assert row == list(range(1000 * tag, 1000 * tag + n)) or (slot not in alive and not row)
    return {stored["tag"][slot].item() for slot in alive}


def crowded():
    """Return a shared buffer with holes between long and short rows, near the ring's end."""
    rb = buffer(6, 400)
    rb.extend(rows([1, 2, 3, 4, 5, 6], [2, 30, 1, 14, 200, 150]))
    return rb.share()


CHANGES = {
    "moves": (lambda rb: rb.__setitem__(torch.tensor([1, 4]), rows([7, 8], [20, 190])), {2, 5}),
    "slides": (lambda rb: rb.__setitem__(torch.tensor([5]), rows([7], [150])), {6}),
    "evicts": (lambda rb: rb.extend(rows([7], [60])), {1, 2, 3, 4, 5}),
    "overflows": (lambda rb: rb.extend(rows([7, 8], [300, 200])), {1, 2, 3, 4, 5, 6}),
}


def at_line(count, act, change):
    """Run `change`, and `act` at one of its lines among the ragged parts. Tell if it got there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "storages/ragged" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == count:
            act()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        change()
    except (SystemExit, KeyboardInterrupt):
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("name", CHANGES)
def test_a_death_at_any_line_leaves_whole_rows(name):
    change, at_risk = CHANGES[name]
    for count in itertools.count(0, 13):
        rb = crowded()
        # To the lock, an exit is a death.
        died = at_line(count, sys.exit, lambda rb=rb: change(rb))
        tags = assert_whole(rb)
        assert tags >= {1, 2, 3, 4, 5, 6} - at_risk
        if not died:
            break
        assert not tags & {7, 8}
        rb.extend(rows([9, 10], [150, 250]))
        assert assert_whole(rb) >= {9, 10}
    assert count > 30


def test_ctrl_c_cuts_no_write(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # Jobs may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    change, _ = CHANGES["moves"]
    for count in range(0, 120, 15):
        rb = crowded()
        assert at_line(count, lambda: signal.raise_signal(signal.SIGINT), lambda rb=rb: change(rb))
        assert assert_whole(rb) == {1, 3, 4, 6, 7, 8}


def keep_writing(rb, seed, started):
    random = np.random.default_rng(seed)
    for tag in itertools.count(seed * 10**6):
        new = rows([tag], [int(random.integers(300))])
        if tag % 2:
            rb.extend(new)
        else:
            rb.storage[torch.tensor([random.integers(len(rb.storage))])] = new
        if tag % 20 == 19:
            started.send(None)


@pytest.mark.parametrize("kind", [tr.LazyTensorStorage, tr.LazyMemmapStorage])
def test_writers_in_other_processes_are_killed(kind):
    rb = tr.TensorDictReplayBuffer(storage=kind(12, ragged={"ids": 1500}), shared=True)
    rb.extend(rows([0], [3]))
    for seeds in ((1, 2), (3, 4)):
        ours, theirs = FORK.Pipe()
        writers = [FORK.Process(target=keep_writing, args=(rb, n, theirs)) for n in seeds]
        for writer in writers:
            writer.start()
        try:
            for _ in range(3):
                assert ours.poll(60) and ours.recv() is None
                assert_whole(rb)
                sample = rb.sample(8)
                assert list(map(len, listed(sample["ids"]))) == sample["n"].tolist()
        finally:
            for writer in writers:
                writer.kill()
                writer.join()
        assert_whole(rb)


def test_another_process_adds_a_key():
    rb = buffer(room={"ids": 50, "ref": 50}).share()
    rb.extend(batch([[1, 2], [3]]))
    child = FORK.Process(target=rb.set_at_, args=("ref", [[0.5]], torch.tensor([1])))
    child.start()
    child.join()
    rb.extend(batch([[4]]))
    assert listed(rb[:]["ref"]) == [[], [0.5], []]
