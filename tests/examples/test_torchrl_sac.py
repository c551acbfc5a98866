import pytest

from tests.examples.running import run_example


@pytest.mark.slow
def test_both_libraries_train_and_report():
    options = ["--frames", 100, "--random-frames", 100, "--episodes", 1, "--prioritized"]
    output = run_example("torchrl_sac.py", "--library", "torchrl", "tensorreplay", *options).stdout
    lines = [line.replace("|", "").split() for line in output.splitlines() if line.endswith("% |")]
    assert [line[0] for line in lines] == ["torchrl", "tensorreplay"]
    for line in lines:
        assert -3300 < float(line[2]) < 0
        assert 0 < float(line[-1].rstrip("%")) < 100
