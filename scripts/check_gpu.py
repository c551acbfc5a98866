"""Run every GPU test, and then every GPU benchmark beside TorchRL. Nothing is downloaded.

It needs the `benchmark` extra, or at least pytest, pytest-benchmark, hypothesis, scipy and
torchrl. The exit status is 1 if a test fails, or if TorchRL wins a row.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
USES_A_DEVICE = re.compile(r"accelerator|def \w+\([^)]*\bdevice\b")


def passes(*arguments: str) -> bool:
    return not subprocess.call([sys.executable, "-m", "pytest", "-q", *arguments], cwd=ROOT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", choices=("cuda", "mps"))
    device = parser.parse_args().device
    if not torch.get_device_module(device).is_available():
        parser.error(f"this machine, or this build of torch, has no {device} device")

    start = time.monotonic()
    # The other files import packages that no GPU test needs.
    files = [
        str(path)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if USES_A_DEVICE.search(path.read_text(encoding="utf-8"))
    ]
    results = {"tests": passes("--accelerator", device, "-m", "accelerator", *files)}
    if device == "cuda":
        results["benchmarks"] = passes("benchmarks/test_speed.py", "-k", "cuda")

    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"\n{name}, torch {torch.__version__}, {time.monotonic() - start:.0f} s")
    for step, passed in results.items():
        print(f"{step}: {'passed' if passed else 'FAILED'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
