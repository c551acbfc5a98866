"""Importing tensorreplay adds little to importing tensordict, and so do its first calls."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

from benchmarks.harness.rows import Limit, Reading, Size

TIME_THE_IMPORT = """
import time, tensordict
start = time.perf_counter()
import tensorreplay
print(time.perf_counter() - start)
"""
COUNT_UNWANTED_PACKAGES = """
import sys, tensorreplay
print(len({"torchrl", "ray"} & set(sys.modules)))
"""
TIME_THE_FIRST_CALLS = """
import time
start = time.perf_counter()
import torch
torch_import = time.perf_counter() - start
import tensorreplay as tr
from benchmarks.usual import BATCH_SIZE, steps
rows, errors = steps({rows}), torch.rand(BATCH_SIZE)
start = time.perf_counter()
storage = tr.LazyTensorStorage(len(rows))
buffer = tr.TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE, {parts})
buffer.extend(rows)
buffer.sample()
buffer.add(rows[0])
batch = buffer.sample()
if "priority_weight" in batch:
    buffer.update_tensordict_priority(batch.set("td_error", errors))
print((time.perf_counter() - start) / torch_import)
"""
PARTS = {
    "prioritized": "sampler=tr.PrioritizedSampler(len(rows), 0.6, 0.4)",
    "slices": "sampler=tr.SliceSampler(slice_len=8)",
    "n_step": "views=[tr.NStep(n=3, gamma=0.99)]",
}


def printed_by(script: str, **environment: str) -> float:
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=os.environ | environment))


def import_time(size: Size) -> Reading:
    seconds = median(printed_by(TIME_THE_IMPORT) for _ in range(size.pick(7, small=1)))
    return Reading(seconds * 1e3, at_most=200, unit="ms")


def unwanted_imports(size: Size) -> Reading:
    return Reading(printed_by(COUNT_UNWANTED_PACKAGES), at_most=0, unit="packages")


def first_calls(parts: str, rows: int, size: Size) -> Reading:
    """With an empty kernel cache. A small buffer compiles nothing yet; a large one does."""

    def once() -> float:
        script = TIME_THE_FIRST_CALLS.format(parts=parts, rows=size.rows(rows))
        with tempfile.TemporaryDirectory() as cache:
            return printed_by(script, NUMBA_CACHE_DIR=cache, TENSORREPLAY_PATIENCE="")

    ratio = median(once() for _ in range(size.pick(3, small=1)))
    return Reading(ratio, at_most=1.5, unit="imports of torch")


ROWS = [
    Limit("import_time", import_time),
    Limit("imports_torchrl_or_ray", unwanted_imports),
    *(
        Limit(f"first_calls_{name}_{label}", partial(first_calls, parts, rows))
        for name, parts in PARTS.items()
        for label, rows in (("1k", 1_000), ("100k", 100_000))
    ),
]
