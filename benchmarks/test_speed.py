"""Every workload reaches its ratio to each peer."""

import pytest

from benchmarks.harness.discovery import discover
from benchmarks.harness.rows import Workload
from benchmarks.harness.timing import run_once, time_in_turns

WORKLOADS = discover(Workload)


@pytest.mark.parametrize(("name", "workload"), WORKLOADS.items(), ids=list(WORKLOADS))
def test_speed(name, workload, benchmark, report):
    if benchmark.disabled:
        run_once(workload, benchmark)
        return
    report.comparisons[name] = comparisons = time_in_turns(workload, benchmark)
    misses = [
        f"{each.ratio:.2f}x the speed of {each.peer}, must reach {each.must_reach:g}x"
        for each in comparisons
        if each.missed
    ]
    if misses:
        pytest.fail(f"{name}: {'; '.join(misses)}", pytrace=False)
