"""Brief runs of the multi-agent, HyperGrid and emulator examples, in this process."""

import math
import re
import runpy
import sys

import pytest
import torch

from tests.examples.running import EXAMPLES


@pytest.fixture
def example(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        try:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        finally:
            torch.set_flush_denormal(False)
        return capsys.readouterr().out

    return run


def test_both_modes_of_multi_agent_replay_beat_a_random_policy(example, tmp_path):
    plot = tmp_path / "returns.png"
    out = example("multi_agent.py", "--steps", 2_500, "--episodes", 20, "--plot", plot)
    returns = {name: float(mean) for name, mean in re.findall(r"(\w+): return (\S+)", out)}
    assert min(returns["independent"], returns["lockstep"]) > returns["random"] + 5
    assert out.count("2,500 rows added") == 3
    assert plot.stat().st_size


def test_a_gflownet_learns_the_published_grid(example):
    out = example("gflownet_hypergrid.py", "--trajectories", 4_000)
    error, log_z = re.search(r"error (\S+)\nlog Z (\S+) \(true 3.1091", out).groups()
    assert float(error) < 6e-3  # A uniform sampler has 1.7e-2.
    assert float(log_z) == pytest.approx(3.1091, abs=0.2)


def test_the_sparse_comparison_runs_three_seeds_of_each_replay(example, tmp_path):
    plot = tmp_path / "modes.png"
    out = example("gflownet_hypergrid.py", "--sparse", "--trajectories", 48, "--plot", plot)
    kinds = re.findall(r"(\S+): \[\d+, \d+, \d+\] of 16 modes", out)
    assert kinds == ["plain", "top-k", "diversity"]
    assert plot.stat().st_size


def test_replay_trains_an_emulator_in_the_memory_of_one_step(example, tmp_path):
    plot = tmp_path / "errors.png"
    flags = "--updates", 96, "--seeds", 1, "--horizon", 10, "--sites", 32, "--plot", plot
    out = example("rollout_emulator.py", *flags)
    lines = re.findall(r"(\S+), seed 0: errors (\S+) .*; climate (\S+); peak (\d+) kB", out)
    peaks = {method: int(peak) for method, _, _, peak in lines}
    assert peaks["one-step"] == peaks["noise"] < peaks["replay"] < peaks["backpropagation"] / 4
    for _, first, climate, _ in lines:
        assert float(first) < 0.2 and math.isfinite(float(climate))  # Standing still has 0.34.
    assert plot.stat().st_size
