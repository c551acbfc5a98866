import re
import runpy

from tests.examples.running import EXAMPLES


def test_the_learner_takes_each_fresh_completion_once_and_its_reward_rises(capsys):
    train = runpy.run_path(str(EXAMPLES / "grpo.py"))["train"]
    before, after = train(generators=2, updates=25, seed=0, start="fork")
    output = capsys.readouterr().out
    assert after > before and "3200 were served, 3200 distinct" in output
    assert int(re.search(r"most (\d+)", output)[1]) <= 3
