"""Every workload reaches its ratio to each peer."""

import pytest

from benchmarks.harness.discovery import discover
from benchmarks.harness.results import shortfalls
from benchmarks.harness.rows import Size, Workload
from benchmarks.harness.timing import set_up_peers, time_in_turns

WORKLOADS = discover(Workload)


def run_once(workload, benchmark):
    """Run every side once on small data, and return the peers that are absent."""
    small = Size(full=False)
    benchmark(workload.setup(small))
    calls, absent = set_up_peers(workload, small)
    for _, call in calls:
        call()
    return absent


@pytest.mark.parametrize(("name", "workload"), WORKLOADS.items(), ids=list(WORKLOADS))
def test_speed(name, workload, benchmark, timed, results):
    def play(ours, rivals_take_turns, rounds):
        options = {"teardown": rivals_take_turns, "rounds": rounds, "iterations": ours.repeats}
        benchmark.pedantic(ours.call, **options)
        return benchmark.stats["median"]

    if timed:
        results[name] = timing = time_in_turns(workload, play)
        if misses := shortfalls(timing):
            pytest.fail(f"{name}: {'; '.join(misses)}", pytrace=False)
        absent = timing.absent
    else:
        absent = run_once(workload, benchmark)
    if absent:
        pytest.skip("; ".join(absent.values()))
