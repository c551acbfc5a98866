import re

import pytest

from tests.examples.running import run_example

LINE = (
    r"(\w+): (\d+) rows sampled, priorities from (\S+) to (\S+); "
    r"(\d+) rows to train on, (\d+) held out, (\d+) removed"
)


@pytest.mark.slow
def test_a_brief_run_cleans_splits_mixes_resumes_and_plots(tmp_path):
    figure = tmp_path / "returns.png"
    output = run_example("offline_to_online.py", "--seeds", 1, "--steps", 500, "--figure", figure)
    assert "Warning" not in output.stderr
    members = {name: list(map(float, rest)) for name, *rest in re.findall(LINE, output.stdout)}
    assert list(members) == ["demonstrations", "online"]
    sampled, lowest, highest, training, held_out, removed = zip(*members.values(), strict=True)
    assert sum(sampled) == 250 * 128  # The counts, like the online rows, outlast the resume.
    assert sampled[0] >= sampled[1] > 0
    assert (training[1] + held_out[1], removed[1]) == (500, 0)
    assert all(low < high for low, high in zip(lowest, highest, strict=True))
    assert 0 < held_out[0] < training[0] / 4
    assert removed[0] % 200 == 0  # Whole episodes, among them the 8 of the lost driver.
    assert removed[0] >= 8 * 200
    returns = re.findall(r"final return (-[\d.]+)", output.stdout)
    assert len(returns) == 2
    assert all(-200 <= float(each) < 0 for each in returns)
    assert figure.read_bytes().startswith(b"\x89PNG")
