import re

from tests.examples.running import run_example


def test_a_brief_run_mixes_evenly_sends_priorities_back_and_plots(tmp_path):
    figure = tmp_path / "returns.png"
    output = run_example("offline_to_online.py", "--seeds", 1, "--steps", 100, "--figure", figure)
    members = re.findall(
        r"(\w+): (\d+) rows sampled, priorities from (\S+) to (\S+)", output.stdout
    )
    assert [name for name, *_ in members] == ["demonstrations", "online"]
    for _, rows, lowest, highest in members:
        assert int(rows) == 50 * 64
        assert float(lowest) < float(highest)
    returns = re.findall(r"final return (-[\d.]+)", output.stdout)
    assert len(returns) == 2
    assert all(-200 <= float(each) < 0 for each in returns)
    assert figure.read_bytes().startswith(b"\x89PNG")
