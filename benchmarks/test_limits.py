"""Every limit holds."""

import pytest

from benchmarks.harness.discovery import discover
from benchmarks.harness.isolation import probe_in_new_process
from benchmarks.harness.results import shortfalls
from benchmarks.harness.rows import Limit, Size

LIMITS = discover(Limit)


@pytest.mark.skipif("sys.platform != 'linux'", reason="the probes read Linux's memory counters")
@pytest.mark.parametrize("name", LIMITS)
def test_limit(name, timed, results):
    if not timed:
        LIMITS[name].probe(Size(full=False))
        return
    results[name] = probe_in_new_process(name)
    for miss in shortfalls(results[name]):
        pytest.fail(f"{name}: {miss}", pytrace=False)
