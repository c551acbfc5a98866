"""Connect the harness to pytest and pytest-benchmark."""

from collections.abc import Iterator
from typing import Any

import pytest

from benchmarks.harness.ground import level_ground
from benchmarks.harness.machine import machine
from benchmarks.harness.results import Result, to_json
from benchmarks.harness.tables import tables

RESULTS = pytest.StashKey[dict[str, Result]]()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RESULTS] = {}


@pytest.fixture
def results(pytestconfig: pytest.Config) -> dict[str, Result]:
    return pytestconfig.stash[RESULTS]


@pytest.fixture
def timed(pytestconfig: pytest.Config) -> bool:
    return pytestconfig.option.benchmark_enable or not pytestconfig.option.benchmark_disable


@pytest.fixture(autouse=True)
def _level_ground() -> Iterator[None]:
    with level_ground():
        yield


def pytest_itemcollected(item: pytest.Item) -> None:
    """Let `-k cpprb` select the rows in which that peer takes part."""
    if hasattr(item, "callspec") and (workload := item.callspec.params.get("workload")):
        item.extra_keyword_matches.update(peer.name for peer in workload.peers)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if text := "\n\n".join(tables(config.stash[RESULTS])):
        terminalreporter.section("targets (ratio: the peer's median time over ours)")
        for line in text.splitlines():
            terminalreporter.line(line, red="MISSED" in line)


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    results = {name: to_json(result) for name, result in config.stash[RESULTS].items()}
    output_json.update(machine=machine(), results=results)
