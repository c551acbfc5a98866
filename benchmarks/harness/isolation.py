"""Run a limit's probe in a new process, where earlier rows have left no memory behind."""

import json
import subprocess
import sys
from dataclasses import asdict

import torch

from benchmarks import ROOT
from benchmarks.harness.discovery import discover
from benchmarks.harness.rows import Limit, Reading, Size


def probe_in_new_process(name: str) -> Reading:
    command = [sys.executable, "-m", __name__, name]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return Reading(**json.loads(output.stdout.splitlines()[-1]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    reading = discover(Limit)[sys.argv[1]].probe(Size(full=True))
    print(json.dumps(asdict(reading)))
