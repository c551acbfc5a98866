"""What a call asks of a device, counted on the stand-in accelerator, and the torch kernels.

A launch costs a GPU some microseconds whatever its size, and a wait leaves it idle. The `lanes`
rows write 4 steps of 128 environments to a full ring, and then sample.
"""

import functools
import json
import math
import os
import subprocess
import sys
from functools import partial
from unittest import SkipTest

import pytest
import torch

import tensorreplay
from benchmarks import ROOT, on_device
from benchmarks.harness.rows import Limit, Reading, Size, beside_torchrl
from benchmarks.harness.timing import time_in_turns
from benchmarks.workloads import flat

WARM_CALLS, COUNTED_CALLS = 3, 5
CEILINGS = {
    "sample_and_update": {"launches": 100, "waits": 0},
    "write_sample_and_update": {"launches": 140, "waits": 0},
    "write_host_rows": {"copies": 1, "waits": 0},
    "feed": {"copies": 1, "waits": 0},
    "feed_and_update": {"waits": 1},
    "lanes_n_step": {"waits": 0},
    "lanes_sequences": {"waits": 0},
    "lanes_slices": {"waits": 0},
}
TORCH_KERNELS_MUST_REACH = 0.7


def _counts(size: Size, names: list[str]) -> dict[str, dict[str, int]] | str:
    """Return the most that one call takes of each kind, or why there is no stand-in."""
    from tests.devices.accelerators import accelerator_named

    try:
        accelerator = accelerator_named("standin")
    except SkipTest as reason:
        return str(reason)
    found = {}
    for name in names:
        call = getattr(on_device, name)(tensorreplay, size, str(accelerator.device))
        calls = []
        for _ in range(WARM_CALLS + COUNTED_CALLS):
            with accelerator.counting() as counts:
                call()
            calls.append(counts)
        found[name] = {
            kind: max(getattr(counts, kind) for counts in calls[WARM_CALLS:])
            for kind in CEILINGS[name]
        }
    return found


def _time_over_torchrls(size: Size) -> float:
    row = beside_torchrl("", flat.sample_and_update, must_reach=TORCH_KERNELS_MUST_REACH)
    if not size.full:
        row.setup(size)()
        return math.nan
    return 1 / time_in_turns(row).comparisons[0].ratio


@functools.cache
def _in_new_process(size: Size, *names: str, **environment: str) -> object:
    """The stand-in changes torch for its whole process, and a process keeps its kernels."""
    command = [sys.executable, "-m", __name__, str(int(size.full)), *names]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)
    return json.loads(output.splitlines()[-1])


def counted(name: str, kind: str, size: Size) -> Reading:
    found = _in_new_process(size, *([name] if size.full else CEILINGS))
    if not isinstance(found, dict):
        pytest.skip(str(found))
    return Reading(found[name][kind], at_most=CEILINGS[name][kind], unit=kind)


def torch_kernels(size: Size) -> Reading:
    """`flat.sample_and_update`, with Numba left out."""
    share = _in_new_process(size, TENSORREPLAY_KERNELS="torch")
    return Reading(share, at_most=round(1 / TORCH_KERNELS_MUST_REACH, 3), unit="x TorchRL's time")


ROWS = [
    *(
        Limit(f"{name}_{kind}", partial(counted, name, kind))
        for name, kinds in CEILINGS.items()
        for kind in kinds
    ),
    Limit("torch_kernels_on_the_cpu", torch_kernels),
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    given, chosen = Size(full=sys.argv[1] == "1"), sys.argv[2:]
    print(json.dumps(_counts(given, chosen) if chosen else _time_over_torchrls(given)))
