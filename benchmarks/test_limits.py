"""Every limit holds."""

import pytest

from benchmarks.harness.discovery import discover
from benchmarks.harness.isolation import probe_in_new_process
from benchmarks.harness.rows import Limit, Size

LIMITS = discover(Limit)


@pytest.mark.skipif("sys.platform != 'linux'", reason="the probes read Linux's memory counters")
@pytest.mark.parametrize("name", LIMITS)
def test_limit(name, pytestconfig, report):
    option = pytestconfig.option
    if option.benchmark_disable and not option.benchmark_enable:
        LIMITS[name].probe(Size(full=False))
        return
    report.readings[name] = reading = probe_in_new_process(name)
    if reading.missed:
        message = f"{name}: {reading.value:.1f} {reading.unit}, at most {reading.at_most:.1f}"
        pytest.fail(message, pytrace=False)
