"""The comparison command, in a small repository, on rows whose verdicts need no clock."""

import shutil
import sys

import pytest

from benchmarks import ROOT, compare
from benchmarks.harness.trials import Outcome
from benchmarks.harness.verdicts import Trial, Verdict

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness forks")

ROWS = """
from benchmarks.harness.rows import Workload, on_tensorreplay

def row(name):
    return Workload(name, on_tensorreplay(lambda lib, size: getattr(lib, name)), [])

ROWS = [row("added"), row("removed")]
"""


@pytest.mark.slow
def test_each_side_runs_its_own_tree(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compare, "ROOT", tmp_path)
    source = tmp_path / "tensorreplay" / "__init__.py"
    source.parent.mkdir()
    source.write_text("removed = list")
    compare.git("init")
    compare.git("add", ".")
    compare.git("-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "Base")
    source.write_text("added = list")
    shutil.copytree(
        ROOT / "benchmarks", tmp_path / "benchmarks", ignore=shutil.ignore_patterns("workloads")
    )
    (tmp_path / "benchmarks" / "workloads").mkdir()
    (tmp_path / "benchmarks" / "workloads" / "toy.py").write_text(ROWS)

    assert compare.main([]) == 1

    lines = capsys.readouterr().out.splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
    assert table[0] == ["Name", "Max", "Mean", "Ops/s", "Ops/s at base", "Change"]
    assert [(row[0], row[-1]) for row in table[2:]] == [
        ("`toy.added`", "not at base"),
        ("`toy.removed`", "**FAILED**"),
    ]


def test_an_unknown_base_is_refused(capsys):
    with pytest.raises(SystemExit) as refusal:
        compare.main(["no such commit"])
    assert refusal.value.code == 2 and "names no commit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("verdict", "change", "failed"),
    [
        (Verdict.SLOWER, "**-20.0% SLOWER**", True),
        (Verdict.UNCLEAR, "-20.0% (noisy)", False),
        (Verdict.SAME, "-20.0%", False),
    ],
)
def test_only_a_confirmed_regression_fails(verdict, change, failed):
    outcome = Outcome([Trial([4e-5] * 3, [5e-5, 5e-5, 8e-5])], verdict)
    assert compare.cells("a", outcome) == ["`a`", "80 µs", "60 µs", "20,000", "25,000", change]
    assert outcome.failed is failed
