"""Connect the harness to pytest and pytest-benchmark."""

import gc
import logging
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import psutil
import pytest
import torch

from benchmarks.harness.report import Report

REPORT = pytest.StashKey[Report]()
RECORDED_VERSIONS = (
    "tensorreplay",
    "torch",
    "tensordict",
    "numpy",
    "numba",
    "torchrl",
    "cpprb",
    "stable-baselines3",
)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[REPORT] = Report()


@pytest.fixture
def report(pytestconfig: pytest.Config) -> Report:
    return pytestconfig.stash[REPORT]


@pytest.fixture(autouse=True)
def level_ground(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Give each row one thread and no logging, and take back its memory and files afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.INFO)  # TorchRL would be charged for a log line per new storage.
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        yield
        gc.collect()
    logging.disable(logging.NOTSET)
    torch.set_num_threads(threads)


def pytest_itemcollected(item: pytest.Item) -> None:
    """Let `-k cpprb` select the rows in which that peer takes part."""
    if hasattr(item, "callspec") and (workload := item.callspec.params.get("workload")):
        item.extra_keyword_matches.update(peer.name for peer in workload.peers)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if lines := list(config.stash[REPORT].lines()):
        terminalreporter.section("targets (ratio: the peer's median time over ours)")
        for line in lines:
            terminalreporter.line(line, red="MISSED" in line)


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info["memory_bytes"] = psutil.virtual_memory().total
    machine_info["versions"] = {
        name: found.version
        for name in RECORDED_VERSIONS
        for found in metadata.distributions(name=name)
    }


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    output_json.update(config.stash[REPORT].as_json())
