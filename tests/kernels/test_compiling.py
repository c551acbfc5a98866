"""When kernels compile, that it changes no result, and how they are cached."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import tensorreplay
from tests.kernels.test_loading import ROUND_TRIP, run

TRAINING = """
import hashlib, torch, tensorreplay as tr
from tensordict import TensorDict
torch.manual_seed(0)
digest = hashlib.sha256()
def steps(first, count):
    time = torch.arange(first, first + count)
    after = {"x": torch.randn(count, 5), "reward": torch.randn(count, 1)}
    after["done"] = time[:, None] % 11 == 10
    return TensorDict(x=torch.randn(count, 5), episode=time // 11, next=after, batch_size=[count])
for parts in (
    {},
    {"sampler": tr.PrioritizedSampler(300, 0.7, 0.5)},
    {"sampler": tr.PrioritizedSampler(300, 2.5, 1.0, max_priority_within_buffer=True)},
    {"sampler": tr.SliceSampler(slice_len=4)},
    {"sampler": tr.PrioritizedSliceSampler(300, 0.7, 0.5, slice_len=4)},
    {"views": [tr.NStep(n=3, gamma=0.9)]},
):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(300), batch_size=16, **parts)
    for turn in range(12):
        rb.extend(steps(40 * turn, 39))
        rb.add(steps(40 * turn + 39, 1)[0])
        if turn == 9:
            rb.remove(torch.arange(5))
        batch = rb.sample()
        for _, leaf in sorted(batch.items(True, True), key=lambda item: str(item[0])):
            digest.update(leaf.numpy().tobytes())
        if "priority_weight" in batch:
            rb.update_tensordict_priority(batch.set("td_error", torch.rand(16) * 9))
print(digest.hexdigest())
"""
COUNTED = """
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    exec({!r})
print(len(compilations.buffer))
"""
WARM_UP = """
from tensorreplay.cli import main
assert main(["warmup", "--traceback"]) == 0
from tensorreplay.kernels.cpu import across, episodes, frames, jit, scores
missed = [kernel.__name__ for kernel in jit.KERNELS if not kernel.signatures]
assert not missed, missed
"""
AT_ONCE = {"TENSORREPLAY_KERNELS": "numba", "TENSORREPLAY_PATIENCE": "0"}


def counted(program, cache, cwd=None, **environment):
    """Return what a program prints, and whether it compiled anything."""
    environment = {**AT_ONCE, "NUMBA_CACHE_DIR": str(cache), **environment}
    *printed, count = run(COUNTED.format(program), cwd, **environment).stdout.split()
    return printed, int(count) > 0


def test_after_warmup_nothing_compiles_and_python_gives_the_same_bits(tmp_path):
    in_python, compiled = counted(TRAINING, tmp_path, TENSORREPLAY_PATIENCE="inf")
    assert not compiled
    assert counted(WARM_UP, tmp_path)[1]
    assert counted(TRAINING, tmp_path) == (in_python, False)


def test_a_kernel_is_compiled_once_it_has_run_long_enough(tmp_path):
    patient = {"TENSORREPLAY_PATIENCE": "0.05"}
    assert not counted(ROUND_TRIP, tmp_path, **patient)[1]
    assert counted(ROUND_TRIP + "for _ in range(5000): rb.sample(64)", tmp_path, **patient)[1]


@pytest.mark.slow
def test_the_cache_heals_and_follows_the_content_of_every_kernel_source(tmp_path):
    package, cache = tmp_path / "tensorreplay", tmp_path / "cache"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tensorreplay.__file__).parent, package, ignore=ignored)

    def compiles():
        return counted(ROUND_TRIP, cache, tmp_path)[1]

    assert compiles()
    for number, index in enumerate(sorted(cache.rglob("*.nbi"))):
        damaged = index if number % 2 else next(index.parent.glob(f"{index.stem}.*.nbc"))
        damaged.write_bytes(damaged.read_bytes()[: 40 * number])
    assert compiles()
    # Older releases of Numba also go by each file's time, and so compile again in vain.
    for source in package.rglob("*.py") if numba.version_info.short >= (0, 68) else ():
        os.utime(source, (1e9, 1e9))
    assert not compiles()
    with (package / "kernels" / "cpu" / "memory.py").open("a") as callee:
        callee.write("CHANGED = True\n")
    assert compiles()


@pytest.mark.parametrize("at_terminal", [True, False])
@pytest.mark.slow
def test_compiling_is_announced_once_and_only_on_a_terminal(tmp_path, at_terminal):
    reader, writer = pty.openpty() if at_terminal else os.pipe()
    environment = {**os.environ, **AT_ONCE, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", ROUND_TRIP], env=environment, stderr=writer, check=True)
    os.write(writer, b"end")
    assert os.read(reader, 1 << 16).count(b"tensorreplay warmup") == at_terminal
    os.close(reader)
    os.close(writer)


def test_torch_stands_in_when_numba_is_switched_off():
    assert not run(ROUND_TRIP, NUMBA_DISABLE_JIT="1", **AT_ONCE).stderr
