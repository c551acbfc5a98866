import copy
import gc
import os
import pickle
import subprocess
import sys
import tempfile

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.buffers import pieces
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
    ]
    assert run(context, *((write_and_prioritize, buffers, start) for start in (0, 21))) == [0, 0]
    for rb in buffers:
        assert len(rb) == rb.write_count == 42
        assert sorted(rb["serial"].tolist()) == list(range(42))
        assert is_whole(rb.sample(64))
        assert rb.sampler.priorities[rb["serial"] % 21 == 20].tolist() == [7.0, 7.0]
        rb.sampler._index.check()


def test_spawning_shares_a_buffer_as_torchrl_does():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(100))
    rb.extend(serial_rows(0, 2))
    assert run(SPAWN, (write, rb, 2, 1)) == [0]
    assert rb["serial"].tolist() == list(range(6))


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


def test_large_copies_go_in_pieces_with_the_same_result(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    rb = prioritized(tr.LazyTensorStorage(100), shared=True)
    errors = torch.arange(1.0, 131.0)
    assert rb.extend(serial_rows(0, 130).set("td_error", errors)).tolist() == [
        i % 100 for i in range(130)
    ]
    sample = rb.sample(50)
    assert is_whole(sample) and torch.equal(sample["serial"] % 100, sample["index"])
    assert torch.allclose(sample["priority_weight"], 31 / sample["td_error"])
    errors[-1] = float("nan")
    with pytest.raises(tr.PriorityError):
        rb.extend(serial_rows(500, 130).set("td_error", errors))
    assert rb["serial"].max() == 129
    plain = tr.ReplayBuffer(storage=tr.LazyTensorStorage(2000), shared=True)
    plain.extend({"x": torch.zeros(1, dtype=torch.uint8)})
    with pytest.raises(tr.SchemaError):
        plain.extend({"x": torch.arange(257)})
    plain.extend({"x": torch.arange(256)})
    assert plain["x"].tolist() == [0, *range(256)]


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(TypeError, match="LazyTensorStorage"):
        tr.ReplayBuffer(storage=tr.ListStorage(4), shared=True)
    rb = prioritized(tr.LazyTensorStorage(4), shared=True)
    with pytest.raises(TypeError, match="note"):
        rb.add(TensorDict(x=torch.zeros(1), note="text"))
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


def test_a_killed_owner_leaves_nothing_behind():
    program = (
        "import os, torch, tensorreplay as tr\n"
        "rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(1000), shared=True)\n"
        "rb.extend(torch.zeros(10, 100))\n"
        "os.kill(os.getpid(), 9)\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TENSORREPLAY_SHARED_DIR": folder}
        assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -9
        assert os.listdir(folder) == []
