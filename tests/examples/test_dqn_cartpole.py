import re

import pytest

from tests.examples.running import run_example

SUMMARY = re.compile(r"(Solved|Not solved) after (\d+) steps: mean return ([\d.]+) over 100 ")


def test_agent_learns_to_balance_the_pole():
    process = run_example("dqn_cartpole.py", "--seed", 0)
    outcome, steps, score = SUMMARY.search(process.stdout).groups()
    assert outcome == "Solved"
    assert int(steps) > 1_000
    assert float(score) >= 195


@pytest.mark.slow
def test_short_budget_anneals_beta_and_reports_failure():
    process = run_example("dqn_cartpole.py", "--steps", 1_020, exit_code=1)
    outcome, steps, score = SUMMARY.search(process.stdout).groups()
    assert (outcome, steps) == ("Not solved", "1020")
    assert 8 <= float(score) < 195
    assert "1020/1020" in process.stderr
    assert "beta=1]" in process.stderr
