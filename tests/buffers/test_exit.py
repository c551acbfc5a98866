"""A program that never closes its buffers still ends, and leaves nothing behind."""

import os
import subprocess
import sys

PROGRAM = """
import torch
from tensordict import TensorDict
from tensorreplay import LazyMemmapStorage, TensorDictReplayBuffer

rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(100), batch_size=4, prefetch=3)
rb.extend(TensorDict(x=torch.arange(10), batch_size=10))
batches = iter(rb)
print(len(next(batches)))
"""


def test_exit_with_prefetch_running_and_files_mapped(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout.split()[-1] == "4"
    assert [path for path in tmp_path.iterdir() if "torchinductor" not in path.name] == []
