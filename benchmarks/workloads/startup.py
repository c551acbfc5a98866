"""Importing tensorreplay adds little to importing tensordict."""

import subprocess
import sys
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


def printed_by(script: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", script]))


def import_time(size: Size) -> Reading:
    seconds = median(printed_by(TIME_THE_IMPORT) for _ in range(size.pick(7, small=1)))
    return Reading(seconds * 1e3, at_most=200, unit="ms")


def unwanted_imports(size: Size) -> Reading:
    return Reading(printed_by(COUNT_UNWANTED_PACKAGES), at_most=0, unit="packages")


ROWS = [Limit("import_time", import_time), Limit("imports_torchrl_or_ray", unwanted_imports)]
