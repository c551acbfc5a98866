"""Whatever stops a save, the last checkpoint loads."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import resource
import sys
import time

import pytest

from tests.checkpoint import kills
from tests.checkpoint.folders import named_files, saved_files, sizes

FORK = multiprocessing.get_context("fork")


@contextlib.contextmanager
def files_limited_to(nbytes):
    """Have the kernel refuse to let any file grow past a size, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def in_a_child(function):
    child = FORK.Process(target=function)
    child.start()
    child.join(120)
    return child.exitcode


def test_kills_at_random_moments(tmp_path):
    assert sum(kills.run(tmp_path, kills=10, capacity=400, seed=0).values()) == 10
    kills.load_whole(tmp_path).dumps(tmp_path)
    assert sizes(tmp_path).keys() == named_files(tmp_path), "an interrupted save left files behind"


def test_a_death_before_each_change_to_the_disk(tmp_path):
    rb = kills.new_buffer(8)
    rb.dumps(tmp_path)
    found = []
    for step in itertools.count():
        before = kills.load_whole(tmp_path).write_count
        kills.write(rb, 1)

        def save_and_die(step=step):
            calls = itertools.count()

            def watch(frame, event, function):
                changes = event == "c_call" and function.__name__ in ("fsync", "replace", "unlink")
                if changes and function.__module__ == "posix" and next(calls) == step:
                    os._exit(9)

            sys.setprofile(watch)
            rb.dumps(tmp_path)

        died = in_a_child(save_and_die)
        after = kills.load_whole(tmp_path).write_count
        assert after in (before, rb.write_count)
        found.append(after == rb.write_count)
        if not died:
            break
        assert died == 9
    assert found == sorted(found) and found.count(False) > 3 and found.count(True) > 3


def test_files_are_synced_before_the_manifest_names_them(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file))
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    folder = tmp_path / "new"
    kills.new_buffer(8).dumps(folder)
    commit = events.index("commit")
    assert {path.stat().st_ino for path in (tmp_path, folder, *saved_files(folder))} <= {
        *events[:commit]
    }
    assert events[commit + 1 :] == [folder.stat().st_ino]


@pytest.mark.parametrize("room", [0, 300, 100_000])
@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk(room, background, tmp_path):
    rb = kills.new_buffer(100)
    rb.dumps(tmp_path)
    files = sizes(tmp_path)

    def fail_to_save():
        kills.write(rb, 100)
        with files_limited_to(room), pytest.raises(OSError) as caught:
            saving = rb.dumps(tmp_path, background=background)
            kills.write(rb, 100)  # There is no room to keep the old rows either.
            saving.result()
        assert caught.value.errno == errno.EFBIG
        assert sizes(tmp_path) == files
        assert kills.load_whole(tmp_path).write_count == 50
        rb.dumps(tmp_path)
        assert kills.load_whole(tmp_path).write_count == rb.write_count

    assert in_a_child(fail_to_save) == 0


def test_a_child_does_not_keep_a_dead_parents_lock(tmp_path):
    rb, (ours, theirs) = kills.new_buffer(8), FORK.Pipe()
    rb.dumps(tmp_path)

    def fork_and_die(rows, path):
        if os.fork() == 0:
            theirs.poll(60)
        os._exit(9)

    def save():
        rb.register_save_hook(fork_and_die)
        rb.dumps(tmp_path)

    saver = FORK.Process(target=save)
    saver.start()
    while saver.exitcode is None:
        time.sleep(0.01)
    loader = FORK.Process(target=kills.load_whole, args=(tmp_path,))
    loader.start()
    loader.join(40)
    ours.send("done")
    assert loader.exitcode == 0
