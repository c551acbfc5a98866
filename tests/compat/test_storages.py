"""Storages, their files and their hooks, as programs written for TorchRL use them."""

import inspect
import os
import shutil
import signal
import tempfile
import threading

import numpy as np
import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import tensorreplay

both_libraries = pytest.mark.parametrize(
    "lib", [tensorreplay, torchrl.data], ids=["ours", "torchrl"]
)


def steps(*shape):
    return TensorDict(x=torch.arange(np.prod(shape)).reshape(shape), batch_size=shape)


def holding(storage, count=3):
    storage.set(range(count), steps(count))
    return storage


@both_libraries
@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda lib: lib.ListStorage(3).set(7, torch.zeros(1))),
        (RuntimeError, lambda lib: lib.ListStorage(3).set(2, torch.zeros(1))),
        (RuntimeError, lambda lib: lib.CompressedListStorage(3).set(7, torch.zeros(1))),
        (RuntimeError, lambda lib: holding(lib.LazyStackStorage(3)).get((0, 1))),
        (ValueError, lambda lib: lib.ListStorage(3).set([0, 1], [1])),
        (IndexError, lambda lib: holding(lib.ListStorage(3)).get(3)),
        (TypeError, lambda lib: holding(lib.ListStorage(3)).get(1.0)),
        (IndexError, lambda lib: holding(lib.LazyTensorStorage(3)).get(torch.ones(1))),
        (RuntimeError, lambda lib: lib.LazyTensorStorage(3)[:]),
    ],
)
def test_an_except_clause_for_torchrl_catches(lib, error, call):
    with pytest.raises(error):
        call(lib)


@both_libraries
def test_indices_without_a_position(lib):
    storage = holding(lib.LazyTensorStorage(5))
    assert (storage[()].shape, storage[None].shape) == ((3,), (1, 3))


@both_libraries
@pytest.mark.parametrize("stored", [0, 3])
def test_a_slice_past_the_length_is_written_but_not_counted(lib, stored):
    storage = lib.LazyTensorStorage(8)
    if stored:
        holding(storage, stored)
    storage[2:6] = steps(4)
    assert (len(storage), storage._storage["x"][2:6].tolist()) == (stored, [0, 1, 2, 3])


@both_libraries
def test_steps_without_an_environment_go_to_each(lib):
    rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(8, ndim=2))
    rb.extend(steps(2, 4))
    rb[:, 2:] = steps(2)
    assert rb[:]["x"].tolist() == [[0, 1, 0, 1], [4, 5, 0, 1]]


@both_libraries
@pytest.mark.parametrize(("ndim", "shape"), [(1, (6, 3)), (2, (2, 3))])
def test_allocating_ahead(lib, ndim, shape):
    storage = lib.LazyMemmapStorage(6, ndim=ndim)
    storage._init(steps(3))
    assert (storage.initialized, len(storage), storage._storage.shape) == (True, 0, shape)
    storage.set(0, steps(3))
    assert storage[0]["x"].tolist() == [0, 1, 2]


@both_libraries
def test_each_storage_has_its_own_checkpointer(lib):
    for name in ("ListStorage", "CompressedListStorage"):
        assert type(getattr(lib, name)(2).checkpointer).__name__ == f"{name}Checkpointer"

    class Compact(lib.LazyTensorStorage):
        _default_checkpointer = lib.FlatStorageCheckpointer

    assert type(Compact(2).checkpointer) is lib.FlatStorageCheckpointer


@both_libraries
@pytest.mark.parametrize("lanes", [(), (2,)])
@pytest.mark.parametrize(("count", "ring"), [(3, (3, False)), (4, (4, True)), (6, (2, True))])
def test_a_save_hook_hears_where_the_ring_is(lib, lanes, count, ring, tmp_path):
    class Hook:
        shift = is_full = None

        def __call__(self, rows, path=None):
            self.seen = self.shift, self.is_full
            return rows

    storage = lib.LazyTensorStorage(8 if lanes else 4, ndim=1 + len(lanes))
    rb, hook = lib.ReplayBuffer(storage=storage), Hook()
    rb.register_save_hook(hook)
    for _ in range(count):
        rb.extend(steps(*lanes, 1))
    rb.dumps(tmp_path)
    assert hook.seen == ring


@both_libraries
@pytest.mark.parametrize("shared", [False, True])
def test_a_key_tells_its_file(lib, shared, tmp_path):
    rb = lib.ReplayBuffer(storage=lib.LazyMemmapStorage(999, scratch_dir=tmp_path), shared=shared)
    rb.extend(TensorDict(next=steps(3), batch_size=[3]))
    file = rb.storage._storage["next", "x"].filename
    assert np.fromfile(file, np.int64, 3).tolist() == [0, 1, 2]


@both_libraries
def test_cleanup_of_a_folder_that_is_gone(lib, tmp_path):
    storage = holding(lib.LazyMemmapStorage(4, scratch_dir=tmp_path / "rows"))
    shutil.rmtree(tmp_path / "rows")
    assert storage.cleanup() is False


def in_a_child(folder, job):
    """Return the exit code of a process that runs `job`, and whether it left files."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # TorchRL's storages have taken it.
            tempfile.tempdir = str(folder)
            job()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), any(folder.rglob("*.memmap"))


def in_a_thread(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(job()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize(
    ("named", "auto_cleanup", "left"),
    [(False, None, False), (True, True, False), (True, None, True), (False, False, True)],
)
@pytest.mark.parametrize("threaded", [None, "making", "writing"])
def test_sigterm_takes_the_files_that_an_exit_would(tmp_path, named, auto_cleanup, left, threaded):
    def job():
        def make():
            folder = tmp_path if named else None
            return tensorreplay.LazyMemmapStorage(4, scratch_dir=folder, auto_cleanup=auto_cleanup)

        storage = in_a_thread(make) if threaded == "making" else make()
        in_a_thread(lambda: holding(storage)) if threaded == "writing" else holding(storage)
        signal.raise_signal(signal.SIGTERM)

    assert in_a_child(tmp_path, job) == (-signal.SIGTERM, left)


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_handler_of_the_users_finds_its_rows_and_goes_on(tmp_path, comes_first):
    def job():
        def save(number, frame):
            if callable(found):
                found(number, frame)
            storage.dumps(tmp_path / "saved")

        found = signal.signal(signal.SIGTERM, save) if comes_first else None
        storage = holding(tensorreplay.LazyMemmapStorage(4))
        found = found if comes_first else signal.signal(signal.SIGTERM, save)
        signal.raise_signal(signal.SIGTERM)
        assert os.path.exists(storage._storage["x"].filename)

    assert in_a_child(tmp_path, job)[0] == 0
    assert tensorreplay.load(tmp_path / "saved")[:]["x"].tolist() == [0, 1, 2]


def test_a_terminated_worker_leaves_its_parents_files(tmp_path):
    def job():
        storage = holding(tensorreplay.LazyMemmapStorage(999))
        if not (worker := os.fork()):
            holding(
                tensorreplay.LazyMemmapStorage(4, scratch_dir=tmp_path / "w", auto_cleanup=True)
            )
            signal.raise_signal(signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM
        assert os.path.exists(storage._storage["x"].filename) and not (tmp_path / "w").exists()

    assert in_a_child(tmp_path, job)[0] == 0


def test_save_and_load_follow_an_override_and_show_its_arguments():
    class Noting(tensorreplay.ListStorage):
        def dumps(self, path, note):
            return path, note

    assert Noting().save("here", note=1) == Noting().dump("here", 1) == ("here", 1)
    assert "strict" in inspect.signature(Noting().load).parameters
