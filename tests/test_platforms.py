"""What other platforms and file systems do, played on this one."""

import errno
import gc
import mmap
import os
import pathlib
import subprocess
import sys

import pytest
import torch

import tensorreplay as tr
from tensorreplay.arena import limits
from tensorreplay.checkpoint import disk
from tests.helpers import buffer, rows, serials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look into /proc")
fcntl, resource = map(pytest.importorskip, ("fcntl", "resource"))


def mappings(folder):
    """The size and the offset of each mapping of a file in a folder."""
    lines = map(str.split, pathlib.Path("/proc/self/maps").read_text().splitlines())
    found = [(*line[0].split("-"), line[2]) for line in lines if str(folder) in line[-1]]
    return [(int(end, 16) - int(start, 16), int(at, 16)) for start, end, at in found]


@pytest.mark.parametrize("page", [4096, 16384, 65536])
def test_a_patched_checkpoint_is_mapped_whatever_the_page(page, tmp_path, monkeypatch):
    rb, data = tr.ReplayBuffer(storage=tr.LazyTensorStorage(5000)), torch.rand(4001, 1000)
    rb.extend(data), rb.dumps(tmp_path)
    rb[1000:1300] = data[1000:1300] = torch.rand(300, 1000)
    rb.dumps(tmp_path)
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    loaded = tr.load(tmp_path, mmap=True)
    assert torch.equal(loaded[:], data)
    assert sum(size for size, _ in mappings(tmp_path)) > 0.98 * data.nbytes
    assert not any(size % page or at % page for size, at in mappings(tmp_path))


def test_saves_and_loads_lock_a_regular_file(tmp_path):
    def is_free(kind):
        with open(tmp_path / disk.LOCK) as file:
            try:
                return fcntl.flock(file, kind | fcntl.LOCK_NB) is None
            except BlockingIOError:
                return False

    with disk.locked(tmp_path, writing=True):
        assert not is_free(fcntl.LOCK_SH)
    with disk.locked(tmp_path, writing=False):
        assert is_free(fcntl.LOCK_SH) and not is_free(fcntl.LOCK_EX)
    assert is_free(fcntl.LOCK_EX)


def test_a_failed_first_save_leaves_no_lock_file(tmp_path):
    rb = tr.ReplayBuffer()
    rb.add(object())
    with pytest.raises(tr.CheckpointError, match="pickle"):
        rb.dumps(tmp_path)
    assert not list(tmp_path.iterdir())


def failing(code):
    def fail(*given, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_save_without_locks_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with pytest.warns(UserWarning, match="no locks"):
        buffer(8, 8).dumps(tmp_path)
    assert len(tr.load(tmp_path)) == 8


def test_only_a_folders_unsupported_sync_is_passed_over(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    disk.sync(tmp_path)
    with pytest.raises(OSError, match="Invalid"):
        disk.sync(file)
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        disk.sync(tmp_path)


def test_a_full_sync_is_asked_for_where_there_is_one(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: asked.append(command))
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    buffer(8, 8).dumps(tmp_path)
    assert set(asked) == {51}


V2 = {"memory.max": "3000", "memory.stat": "anon 900\nfile 5000\nshmem 100"}
V1 = {"memory.limit_in_bytes": "3000", "memory.stat": "total_rss 900\ntotal_shmem 100"}


@pytest.mark.parametrize(
    "membership, groups",
    [
        ("0::/", {".": V2}),
        ("0::/slurm/job/step", {"slurm/job": V2, "slurm/job/step": V2 | {"memory.max": "max"}}),
        ("5:cpu:/\n4:memory:/slurm/job/step", {"memory/slurm/job": V1}),
        ("4:blkio,memory:/docker/unseen", {"memory": V1}),
    ],
)
def test_limits_of_control_groups(membership, groups, tmp_path, monkeypatch):
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(text)
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(limits, "GROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "own")
    with pytest.raises(tr.CapacityError, match="only 2000 are free"):
        buffer(1 << 20, 1)


@pytest.mark.parametrize("shared", [False, True])
def test_mapped_columns_hold_no_descriptors(shared):
    before = len(os.listdir("/proc/self/fd"))
    rb = tr.ReplayBuffer(storage=tr.LazyMemmapStorage(100_000), shared=shared)
    rb.add({f"key{number}": number for number in range(40)})
    assert len(os.listdir("/proc/self/fd")) - before < 10 and rb[0]["key39"] == 39


@pytest.mark.parametrize("call", ["add", "dumps", "share"])
def test_running_out_of_descriptors_is_explained(call, tmp_path):
    rb, limit = buffer(8, 4, kind="LazyMemmapStorage"), resource.getrlimit(resource.RLIMIT_NOFILE)
    fresh = tr.ReplayBuffer(storage=tr.LazyMemmapStorage(8, scratch_dir=tmp_path / "new"))
    calls = {"add": lambda: fresh.add(1.0), "dumps": lambda: rb.dumps(tmp_path), "share": rb.share}
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limit[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n"):
            calls[call]()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    calls[call]()
    assert serials(rb) == [0, 1, 2, 3]


def test_mapped_files_that_cannot_be_renamed_or_deleted(tmp_path, monkeypatch):
    def as_on_windows(call):
        def refusing(path, *rest, **options):
            if mappings(path):
                raise PermissionError(errno.EACCES, "in use", str(path))
            return call(path, *rest, **options)

        return refusing

    for name in ("unlink", "rename"):
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    storage = tr.LazyMemmapStorage(8, scratch_dir=tmp_path, auto_cleanup=True)
    rb = tr.TensorDictReplayBuffer(storage=storage)
    rb.extend(rows(0, 8)), rb.load_state_dict(rb.state_dict()), rb.resize(5)
    with pytest.raises(tr.CapacityError):
        rb.resize(2**39)
    assert storage.cleanup() and serials(rb) == [3, 4, 5, 6, 7]
    del rb, storage
    gc.collect()
    buffer(8, 1, kind="LazyMemmapStorage").storage.cleanup()  # Any later deletion tries again.
    assert not list(tmp_path.glob("*"))


def test_without_numbas_compiler():
    script = "import tensorreplay as tr; rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(2));"
    script += "rb.add(7); assert rb.sample(1) == 7"
    env = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
