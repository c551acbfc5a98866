"""Deduplicated and compressed storages, written by several processes that may be killed."""

import itertools
import os
import random
import sys
import time

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import tensorreplay as tr
from tests.helpers import assert_same
from tests.memory.worlds import frames_held, packed
from tests.processes import workers
from tests.processes.workers import FORK, SPAWN, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")

EPISODE, APART = 25, 1_000_000
"""Steps in an episode, and between the serial numbers of two writers."""
KINDS = {
    "deduplicated": {},
    "zstd memmap": {"kind": "LazyMemmapStorage", "compress": "pixels"},
    "lz4": {"compress": {"pixels": "lz4"}},
    "zstd alone": {"deduplicate": None, "compress": ["pixels", ("next", "pixels")]},
}


def frame(number):
    """Noise of any length, then zeros: frames compress to unlike sizes."""
    dice = np.random.default_rng(number)
    pixels = dice.integers(1, 256, 1024, dtype=np.uint8)
    pixels[dice.integers(8, 1025) :] = 0
    return torch.from_numpy(pixels)


def steps(serials):
    """The steps with these serial numbers. Each episode takes four frames more than its steps."""
    serial = torch.as_tensor(serials)
    firsts = (serial + 4 * (serial // EPISODE)).tolist()
    frames = torch.stack([torch.stack([frame(n + at) for at in range(5)]) for n in firsts])
    done = (serial % EPISODE == EPISODE - 1)[:, None]
    after = {"pixels": frames[:, 1:], "done": done, "reward": torch.ones(len(serial), 1)}
    return TensorDict(serial=serial, pixels=frames[:, :4], next=after, batch_size=[len(serial)])


def assert_whole(rows):
    wanted = steps(rows["serial"])
    assert_same(rows.select(*wanted.keys(True, True)), wanted)


def act(rb, start, count, ids=False):
    for first in range(start, start + count, 5):
        rows = steps(range(first, first + 5))
        rb.extend(rows.set("episode", rows["serial"] // EPISODE) if ids else rows)


def shared(capacity, buffer=None, **options):
    return packed(capacity, buffer={"shared": True, **(buffer or {})}, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_writers_follow_their_own_episodes_without_ids(kind):
    rb = shared(400, **KINDS[kind])
    act(rb, 0, 10)  # Its children do not go on with this episode.
    assert run(FORK, (act, rb, APART, 150), (act, rb, 2 * APART, 150)) == [0, 0]
    act(rb, 10, 90)
    assert_whole(rb[:])
    assert len(rb["serial"].unique()) == 400
    assert frames_held(rb) == 400 + ("alone" not in kind) * 4 * 400 // EPISODE


def test_spawned_writers_grow_the_pools_of_a_storage_that_was_shared_late():
    rb = packed(300, **KINDS["zstd memmap"])
    act(rb, 0, EPISODE)
    assert run(SPAWN, (act, rb, APART, 250)) == [0]
    assert len(rb) == 275 and frames_held(rb) == 275 + 4 * 11
    assert_whole(rb[:])
    assert rb.storage.cleanup()


def test_a_forked_process_leaves_files_alone_that_cannot_be_shared():
    def write():
        with pytest.raises(RuntimeError, match="forked"):
            rb.extend(rows[5:])

    rb, rows = packed(5, kind="LazyMemmapStorage"), steps(range(10))
    rows["info"] = NonTensorStack(*({number} for number in range(10)))
    rb.extend(rows[:5])
    assert run(FORK, (write,)) == [0]
    assert_whole(rb[:])
    assert frames_held(rb) == 9


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda rb: act(rb, APART, 25),
        lambda rb: rb.empty(),
        lambda rb: rb.resize(4),
        lambda rb: rb.__setitem__(torch.tensor([9]), steps([APART])),
    ],
    ids=["overwritten", "emptied", "resized", "edited"],
)
def test_an_episode_goes_on_when_another_process_has_replaced_its_last_step(meanwhile):
    rb = shared(12)
    act(rb, 0, 10)
    assert run(FORK, (meanwhile, rb)) == [0]
    act(rb, 10, 5)
    assert_whole(rb[:])
    with pytest.raises(tr.OverlapError):
        act(rb, 16, 5)
    frames_held(rb)


def test_priorities_slices_returns_and_checkpoints_see_every_writer(tmp_path):
    def build():
        sampler = tr.PrioritizedSliceSampler(200, 0.7, 0.5, slice_len=3, traj_key="episode")
        return shared(200, {"sampler": sampler}, compress="pixels")

    rb = build()
    returns = tr.TensorDictReplayBuffer(storage=rb.storage, views=[tr.NStep(3, gamma=1.0)])
    assert run(FORK, (act, rb, 0, 150, True), (act, rb, APART, 150, True)) == [0, 0]
    sample = rb.sample(30)
    assert sample["pixels"].equal(steps(sample["serial"])["pixels"])
    assert (sample["serial"].view(10, 3).diff() == 1).all()
    rb.update_priority(sample, torch.rand(30))
    sample = returns.sample(30)
    last = sample["serial"] + sample["next", "reward"].flatten().long() - 1
    assert sample["next", "pixels"].equal(steps(last)["next", "pixels"])

    rb.dumps(tmp_path)
    other = build()
    assert run(FORK, (other.loads, tmp_path)) == [0]
    assert_same(other[:], rb[:])
    assert run(FORK, (act, other, 2 * APART, 100, True)) == [0]
    assert_whole(other[:])
    assert frames_held(other) < 240


@pytest.mark.parametrize(
    ("kind", "stored", "stride"),
    [("deduplicated", 20, 43), ("zstd memmap", 10, 37), ("lz4", 20, 53), ("lz4", 0, 399)],
)
def test_a_writer_killed_at_any_line_leaves_whole_rows_and_every_frame_accounted(
    kind, stored, stride
):
    act(shared(10, **KINDS[kind]), 0, 20)  # Loads the kernels.
    rows, outcomes = steps(range(APART, APART + 9)), set()
    for line in itertools.count(0, stride):
        rb = shared(10, **KINDS[kind])
        act(rb, 0, stored)
        (code,) = run(FORK, (workers.die_inside_write, rb, rows, line))
        act(rb, stored, 5)
        kept = APART + 8 in rb["serial"]
        written = [*range(stored), *range(APART, APART + 9 * kept), *range(stored, stored + 5)]
        assert sorted(rb["serial"].tolist()) == sorted(written[-10:])
        assert_whole(rb[:])
        frames_held(rb)
        outcomes.add(kept)
        if code == 0:
            break
    assert outcomes == {False, True}


def test_a_killed_edit_of_frames_is_taken_back_with_its_next_key():
    def edit(rb, line):
        workers.die_after(line)
        rb["pixels"] = new

    new, outcomes = steps(range(APART, APART + 10))["pixels"], set()
    for line in itertools.count(0, 67):
        rb = shared(10, deduplicate={"pixels": {"frames": 4, "strict": False}}, compress="pixels")
        act(rb, 0, 10)
        (code,) = run(FORK, (edit, rb, line))
        wanted = steps(range(10))
        outcomes.add(edited := rb["pixels"].equal(new))
        assert_same(rb[:].exclude("index"), wanted.set("pixels", new) if edited else wanted)
        frames_held(rb)
        if code == 0:
            break
    assert outcomes == {False, True}


def test_a_death_spares_the_frames_of_a_row_that_was_written_ahead():
    def die(rb):
        with rb.storage.mutex:
            os._exit(1)

    rb = shared(10)
    act(rb, 0, 5)
    rb.storage.set(6, steps([6])[0])
    run(FORK, (die, rb))
    rb.storage.set(5, steps([5])[0])
    assert len(rb) == 7 and rb.storage.mutex.crashes == 1
    assert_whole(rb[:])


@pytest.mark.parametrize("kind", ["deduplicated", "zstd memmap"])
def test_busy_writers_that_are_killed_at_random_tear_nothing(kind):
    def write(start):
        episode = steps(range(start, start + EPISODE)).split(5)
        for rows in itertools.cycle(episode):
            rb.extend(rows)

    def start():
        process = FORK.Process(target=write, args=(next(starts),), daemon=True)
        process.start()
        return process

    rb, starts, dice = shared(60, **KINDS[kind]), itertools.count(APART, APART), random.Random(0)
    act(rb, 0, 75)
    writers, deadline = [start(), start()], time.monotonic() + 60
    try:
        while rb.storage.mutex.crashes < 10 and time.monotonic() < deadline:
            assert_whole(rb.sample(8))
            time.sleep(dice.random() / 20)
            assert all(writer.is_alive() for writer in writers)
            writers.append(start())
            writers[0].kill()
            writers.pop(0).join()
            with rb.storage.mutex:
                frames_held(rb)
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    assert rb.storage.mutex.crashes >= 10
    assert_whole(rb[:])
