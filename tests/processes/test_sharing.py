import copy
import gc
import os
import pickle
import signal

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.processes.workers import FORK, SPAWN, is_whole, run, send_samples, serial_rows, write


def prioritized(storage, **options):
    return tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, **options)


def write_and_prioritize(buffers, start):
    for rb in buffers:
        write(rb, start, 5)
        rb.update_priority(rb.add(serial_rows(start + 20, 1)[0]), 7.0)


@pytest.mark.parametrize("context", [FORK, SPAWN], ids=["fork", "spawn"])
def test_buffers_handed_over_before_their_first_write_are_one_buffer(context):
    buffers = [
        prioritized(tr.LazyTensorStorage(1000), shared=True),
        prioritized(tr.LazyMemmapStorage(1000), shared=True),
        prioritized(tr.LazyTensorStorage(1000, shared_init=True)),
        prioritized(tr.LazyTensorStorage(1000)).share(),
        prioritized(tr.LazyTensorStorage(1000), shared=True, delayed_init=True),
        prioritized(tr.LazyTensorStorage(1000, shared_init=True), delayed_init=True),
    ]
    if context is SPAWN:  # As with TorchRL, spawning shares a buffer.
        buffers.append(prioritized(tr.LazyTensorStorage(1000)))
    child = context.Process(target=write_and_prioritize, args=(buffers, 0))
    child.start()
    assert run(FORK, (write_and_prioritize, buffers, 21)) == [0]
    child.join()
    for rb in buffers:
        assert len(rb) == rb.write_count == 42
        assert sorted(rb["serial"].tolist()) == list(range(42))
        assert is_whole(rb.sample(64))
        assert rb.sampler.priorities[rb["serial"] % 21 == 20].tolist() == [7.0, 7.0]
        rb.sampler.priority_index.check()


def test_forking_shares_a_memory_mapped_buffer():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyMemmapStorage(100))
    rb.extend(serial_rows(0, 2))
    assert run(FORK, (write, rb, 2, 1)) == [0]
    assert rb["serial"].tolist() == list(range(6))


def test_a_buffer_sent_through_a_pipe_is_the_same_buffer():
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=lambda: write(theirs.recv(), 0, 2))
    child.start()
    rb = prioritized(tr.LazyTensorStorage(16), shared=True)
    ours.send(rb)
    child.join(60)
    assert rb["serial"].tolist() == list(range(8))


def test_sending_a_buffer_does_not_drop_the_senders_lock():
    ours, theirs = FORK.Pipe()

    def child():
        rb = theirs.recv()
        theirs.send("received")
        write(rb, 0, 1)

    rb = prioritized(tr.LazyTensorStorage(16), shared=True)
    process = FORK.Process(target=child)
    process.start()
    ours.send(rb)
    with rb.storage.mutex:
        process.join(0.5)
        assert len(rb) == 0
    process.join(60)
    assert (len(rb), rb.storage.mutex.crashes) == (4, 0)


def test_a_checkpoint_loaded_in_one_process_is_seen_in_all(tmp_path):
    saved, rb = (prioritized(tr.LazyTensorStorage(16), shared=True) for _ in range(2))
    saved.update_priority(saved.extend(serial_rows(0, 3)), [1.0, 2.0, 3.0])
    assert run(FORK, (saved.dumps, tmp_path)) == run(FORK, (rb.loads, tmp_path)) == [0]
    assert run(FORK, (write, rb, 3, 1)) == [0]
    assert rb["serial"].tolist() == list(range(7))
    assert rb.sampler.priorities.tolist() == [1, 2, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_a_copy_is_private(duplicate):
    rb = prioritized(tr.LazyTensorStorage(16), shared=True)
    write(rb, 0, 1)
    other = duplicate(rb)
    write(other, 4, 1)
    assert (len(rb), len(other), other.shared) == (4, 8, False)


def test_top_k_epochs_and_settings_are_shared():
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(8),
        writer=tr.TensorDictMaxValueWriter("serial"),
        sampler=tr.SamplerWithoutReplacement(),
        shared=True,
    )
    other = prioritized(rb.storage)
    assert run(FORK, (write, rb, 0, 5), (write, rb, 20, 5)) == [0, 0]
    assert sorted(rb["serial"].tolist()) == list(range(32, 40))
    ours, theirs = FORK.Pipe()

    def child():
        other.sampler.beta = 0.25
        theirs.send(rb.sample(5)["serial"].tolist())

    run(FORK, (child,))
    assert sorted(ours.recv() + rb.sample(5)["serial"].tolist()) == list(range(32, 40))
    assert other.sampler.beta == 0.25


def test_an_ensemble_is_shared_with_its_members():
    members = [prioritized(tr.LazyTensorStorage(8)) for _ in range(2)]
    rb = tr.ReplayBufferEnsemble(*members, sample_from_all=True, shared=True)
    assert run(FORK, (write, rb[0], 0, 1), (write, rb[1], 100, 1)) == [0, 0]
    sample = rb.sample(8)
    assert torch.equal(
        sample["serial"], 100 * sample["index", "buffer_ids"] + sample["index", "index"]
    )


@pytest.mark.filterwarnings("ignore:This write brings")
def test_a_key_added_by_another_process_is_seen():
    rb = prioritized(tr.LazyTensorStorage(8), shared=True)
    write(rb, 0, 1)
    run(FORK, (rb.extend, serial_rows(4, 2).set("bonus", torch.ones(2))))
    assert rb["bonus"].tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("seeded", [False, True])
def test_forked_readers_draw_different_and_repeatable_batches(seeded):
    def batches():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(0) if seeded else None
        rb = prioritized(tr.LazyTensorStorage(1000), shared=True, generator=generator)
        rb.extend(serial_rows(0, 1000))
        pipes = [FORK.Pipe() for _ in range(2)]
        run(FORK, *((send_samples, rb, theirs, 1) for _, theirs in pipes))
        return [ours.recv()[0] for ours, _ in pipes] + [rb.sample(16)["serial"].tolist()]

    first = batches()
    assert len({tuple(batch) for batch in first}) == 3
    assert batches() == first


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(TypeError, match="LazyTensorStorage"):
        tr.ReplayBuffer(storage=tr.ListStorage(4), shared=True)
    rb = prioritized(tr.LazyTensorStorage(4), shared=True)
    with pytest.raises(TypeError, match="note"):
        rb.add(TensorDict(x=torch.zeros(1), note=b"bytes"))
    assert rb.add(TensorDict(x=torch.zeros(1))) == 0


def test_too_little_shared_memory_names_the_way_out():
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(2**36), shared=True)
    with pytest.raises(tr.CapacityError, match="LazyMemmapStorage"):
        rb.add(torch.zeros(1024))
    assert len(rb) == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_a_dropped_buffer_closes_its_files():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    rb = prioritized(tr.LazyTensorStorage(10_000), shared=True)
    write(rb, 0, 2)
    rb.sample(2)
    del rb
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_killed_owner_leaves_nothing_behind(tmp_path, monkeypatch):
    def own():
        write(prioritized(tr.LazyTensorStorage(1000), shared=True), 0, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setenv("TENSORREPLAY_SHARED_DIR", str(tmp_path))
    assert run(FORK, (own,)) == [-signal.SIGKILL]
    assert not os.listdir(tmp_path)
    monkeypatch.setenv("TENSORREPLAY_SHARED_DIR", str(tmp_path / "missing"))
    with pytest.raises(NotADirectoryError, match="TENSORREPLAY_SHARED_DIR"):
        prioritized(tr.LazyTensorStorage(8), shared=True)
