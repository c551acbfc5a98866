"""How kernels load: lazily, without Numba, and without a writable cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tensorreplay

ROUND_TRIP = """
import torch, tensorreplay as tr
rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(4))
rb.add(torch.tensor([7]))
assert rb.sample(2).tolist() == [[7], [7]]
"""


def run(program, cwd=None, **environment):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA")}
    options = {
        "env": {**inherited, **environment},
        "cwd": cwd,
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run([sys.executable, "-c", program], **options)
    assert done.returncode == 0, done.stderr
    return done


def test_import_is_light_and_torch_stands_in_for_a_missing_numba():
    program = (
        "import sys, tensorreplay\n"
        "heavy = {'numba', 'torchrl', 'ray', 'h5py', 'minari', 'matplotlib'} & set(sys.modules)\n"
        "assert not heavy, heavy\n"
        "sys.modules['numba'] = None\n"
    )
    assert "Numba did not load" in run(program + ROUND_TRIP, TENSORREPLAY_KERNELS="numba").stderr


@pytest.mark.slow
def test_an_unwritable_install_and_home_fall_back_to_a_private_cache(tmp_path):
    package = tmp_path / "tensorreplay"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tensorreplay.__file__).parent, package, ignore=ignored)
    # Files where folders are wanted stop root too, which permissions would not.
    blocked = [package / "kernels" / "cpu" / "__pycache__", tmp_path / "home"]
    for path in blocked:
        path.touch()
    (tmp_path / "temp").mkdir()
    home = str(blocked[1])
    places = {"HOME": home, "XDG_CACHE_HOME": home, "TMPDIR": str(tmp_path / "temp")}
    run(ROUND_TRIP, cwd=tmp_path, TENSORREPLAY_KERNELS="numba", TENSORREPLAY_PATIENCE="0", **places)
    assert list((tmp_path / "temp").rglob("*.nbi"))
