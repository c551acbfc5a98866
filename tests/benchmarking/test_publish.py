"""Measuring rows in isolation, keeping their results, and writing the page."""

import contextlib
import gc
import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import publish, workloads
from benchmarks.harness import page, summary
from benchmarks.harness.discovery import discover, select
from benchmarks.harness.forking import Forked
from benchmarks.harness.kept import Kept
from benchmarks.harness.results import Comparison, Timing, Unmeasured
from benchmarks.harness.rows import Limit, Peer, Reading, Size, Workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness forks")


def limit(value):
    return Limit("limit", lambda size: Reading(value, at_most=2, unit="MB"))


@pytest.fixture
def pages(tmp_path):
    """Return the README, the page for users and the one for developers, all empty."""
    (tmp_path / "docs").mkdir()
    paths = [tmp_path / name for name in (page.README, page.FOR_USERS, page.FOR_DEVELOPERS)]
    for path in paths:
        path.touch()
    return paths


@pytest.fixture
def run(tmp_path, monkeypatch, pages):
    """Run the command on the given rows, with its files in a temporary folder."""
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "results.json")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.setattr(publish, "prepare_to_fork", lambda modules: gc.freeze())

    def run(rows, *arguments):
        monkeypatch.setattr(publish, "discover", lambda *kinds: rows)
        return publish.main(arguments), Kept.read(publish.RESULTS).results

    yield run
    gc.unfreeze()


def test_rows_that_fail_stop_no_other(run, pages):
    absent = Peer("cpprb", lambda size: pytest.skip("needs cpprb"))
    rows = {
        "flat.raises": Workload("", lambda size: 1 / 0, []),
        "flat.crashes": Limit("", lambda size: os._exit(3)),
        "flat.skips": Limit("", lambda size: pytest.skip("needs a GPU")),
        "flat.timed": Workload("", lambda size: list, [absent]),
        "memory.fine": limit(1),
    }
    status, results = run(rows)
    assert status == 1
    assert results.pop("flat.timed").absent == {"cpprb": "needs cpprb"}
    assert results == {
        "flat.raises": Unmeasured("ZeroDivisionError: division by zero"),
        "flat.crashes": Unmeasured("its process ended with status 3"),
        "flat.skips": Unmeasured("needs a GPU", failed=False),
        "memory.fine": Reading(1, 2, "MB"),
    }
    text = pages[-1].read_text()
    assert all(name.partition(".")[2] in text for name in rows)


def test_a_row_that_hangs_is_ended_with_its_children():
    def hang():
        yield subprocess.Popen(["sleep", "600"]).pid
        time.sleep(600)

    with contextlib.closing(Forked(hang, timeout=60)) as row:
        child = psutil.Process(row.step())
        row.timeout = 0.05
        assert row.step() == Unmeasured("took more than 0.05 s")
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 60
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_some_rows_merge_into_the_kept_results(run, pages):
    def values(outcome):
        return outcome[0], {name: reading.value for name, reading in outcome[1].items()}

    run({"a.x": limit(1), "a.y": limit(3)})
    now = {"a.x": limit(0), "a.y": limit(2), "a.z": limit(1.5)}
    assert values(run(now, "-k", "y$")) == (0, {"a.x": 1, "a.y": 2})
    assert "`a.z`: not run yet" in pages[-1].read_text()
    assert values(run(now, "--missing")) == (0, {"a.x": 1, "a.y": 2, "a.z": 1.5})
    run({"a.x": limit(0)}, "--page-only")
    assert "`y`" not in pages[-1].read_text()
    assert values(run({"a.x": limit(0)})) == (0, {"a.x": 0})


def test_figures_from_two_machines_are_not_mixed_in_a_module(run, monkeypatch, capsys):
    monkeypatch.setattr(publish, "machine", lambda: {"Cores": "2"})
    rows = {"a.x": limit(1), "a.y": limit(1), "b.z": limit(1)}
    run(rows)
    monkeypatch.setattr(publish, "machine", lambda: {"Cores": "8"})
    with pytest.raises(SystemExit):
        run({"a.x": limit(0)}, "-k", "x")
    assert "have Cores 2" in capsys.readouterr().err
    assert Kept.read(publish.RESULTS).results["a.x"].value == 1
    run(rows, "-k", "z")
    assert Kept.read(publish.RESULTS).machines == {"a": {"Cores": "2"}, "b": {"Cores": "8"}}


def test_users_see_losses_and_developers_targets_and_the_prose_stays(tmp_path, pages):
    kept, path = Kept({"flat": {"Processor": "Z80"}}), pages[1]
    peers = [
        Comparison("TorchRL", 3e-5, 3, must_reach=8),
        Comparison("cpprb", 5e-6, 0.5),
        Comparison("bare copy", 1e-6, 0.1),
    ]
    kept.record("flat.add", Timing(1e-5, peers))
    kept.write(tmp_path / "kept.json")
    assert Kept.read(tmp_path / "kept.json") == kept
    path.write_text("Before.\n\n<!-- generated: losses -->\nStale.\n<!-- end -->\n\nAfter.\n")

    publish.write_pages(kept, ["flat.add"], tmp_path)
    readme, users, developers = texts = [each.read_text() for each in pages]
    assert users.startswith("Before.\n") and "\nAfter.\n" in users and "Stale" not in users
    assert "3.0x" in readme and "cpprb is 2.0x as fast" in users
    assert not any(word in (readme + users).lower() for word in ("must reach", "goal", "bare"))
    assert "3.00x the speed of TorchRL, must reach 8x" in developers
    assert "| bare copy" in developers and "Z80" in developers
    assert (tmp_path / "docs" / publish.CHART).read_bytes().startswith(b"\x89PNG")
    again = page.sections(kept, ["flat.add"], publish.CHART).values()
    assert list(map(page.fill, texts, again)) == texts


def test_a_range_covers_every_row_of_its_kind_and_no_row_lacks_a_kind():
    ratios = {"ensemble.a": 11, "ensemble.b": 7.86, "ensemble.c": 26.1, "unheard_of.x": 0.475}
    results = {name: Timing(1, [Comparison("TorchRL", r, r)]) for name, r in ratios.items()}
    results["ensemble.d"] = Timing(1, [Comparison("one buffer", 0.5, 0.5)])
    lines = summary.ranges(results, torchrl=True).splitlines()[2:]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert cells == [["Ensembles", "7.9x to 26x"], ["`unheard_of`", "0.47x"]]


def test_a_lost_end_mark_does_not_swallow_prose():
    text = "<!-- generated: a -->\nProse.\n<!-- generated: b -->\n<!-- end -->"
    with pytest.raises(ValueError, match="'a' lacks"):
        page.fill(text, {"a": ""})


def test_a_module_that_does_not_import_is_one_failing_row(tmp_path, monkeypatch):
    (tmp_path / "unimportable.py").write_text("from tensorreplay.arena import Nothing")
    monkeypatch.setattr(workloads, "__path__", [str(tmp_path)])
    with pytest.raises(ImportError, match="Nothing"):
        discover(Workload)["unimportable.ROWS"].setup(Size(full=False))


def test_rows_are_chosen_by_name_or_by_peer():
    rows = {"flat.add": ["cpprb"], "flat.add_six": [], "table.sample": ["TorchRL"]}
    assert select(rows, []) == list(rows)
    assert select(rows, ["TorchRL", "add$"]) == ["flat.add", "table.sample"]
    for pattern in ("add or sample", "("):
        with pytest.raises(ValueError, match="regular expression"):
            select(rows, ["flat", pattern])
