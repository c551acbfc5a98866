import importlib

from tests.examples.running import EXAMPLES


def test_one_policy_learns_three_tasks(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    options = ["--updates", "400", "--episodes", "12", "--trials", "2", "--data", str(tmp_path)]
    returns = importlib.import_module("action_chunking").main(options)
    assert all(trained > untrained for untrained, trained, _ in returns.values())
    assert returns["climb"][1] > 80
    assert len(list(tmp_path.glob("*/meta/info.json"))) == 3
