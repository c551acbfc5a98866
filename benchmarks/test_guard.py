"""With real clocks, the comparison catches a planted 30% slowdown and passes unchanged rows."""

import shutil

import pytest

from benchmarks import ROOT
from benchmarks.compare import report
from benchmarks.harness.trials import compare_trees
from benchmarks.harness.verdicts import Verdict

SLOWED = ["flat.sample", "table.sample_tensor_random"]
UNCHANGED = ["flat.add", "flat.extend_64", "table.populate_tensor_random"]
SLOW_DOWN_SAMPLING = """
import itertools

_three_calls_in_ten = itertools.cycle([0, 0, 1, 0, 0, 1, 0, 0, 0, 1])


def _slowed(self, _sample=TensorDictReplayBuffer.sample):
    if next(_three_calls_in_ten):
        _sample(self)
    return _sample(self)


TensorDictReplayBuffer.sample = _slowed
"""


def test_guard_catches_a_planted_slowdown(timed, tmp_path):
    if not timed:
        pytest.skip("needs timing")
    for folder in ("tensorreplay", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "tensorreplay" / "__init__.py").open("a") as source:
        source.write(SLOW_DOWN_SAMPLING)

    patterns = [f"^{name}$" for name in SLOWED + UNCHANGED]
    outcomes = compare_trees(ROOT, tmp_path, patterns, tolerance=0.1, timeout=300)

    print(report(outcomes, "unslowed", tolerance=10))
    assert [outcomes[name].verdict for name in SLOWED] == [Verdict.SLOWER] * len(SLOWED)
    assert not any(outcomes[name].failed for name in UNCHANGED)
