import re

import pytest

from tests.examples.running import run_example


@pytest.mark.slow
def test_only_the_agent_with_hindsight_reaches_its_goals():
    process = run_example("her.py", "--bits", 11, "--updates", 1_100, "--seeds", 0)
    shares = re.fullmatch(r"seed 0: (.*)% of goals with hindsight, (.*)% without\n", process.stdout)
    assert float(shares[1]) >= 90
    assert float(shares[2]) <= 10
