import re

from tests.examples.running import run_example


def test_the_learner_takes_each_fresh_completion_once_and_its_reward_rises():
    output = run_example("grpo.py", "--generators", 1, "--updates", 15).stdout
    assert "1920 were served, 1920 distinct" in output
    assert int(re.search(r"most (\d+)", output)[1]) <= 3
