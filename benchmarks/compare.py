"""Benchmark the working tree against a base commit, in turns, and print a Markdown table.

Both sides run the working tree's rows. The exit status is 1 if a row is confirmed slower or
fails in the working tree, and 2 if the comparison could not be made.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

from benchmarks import ROOT
from benchmarks.harness.options import command_parser, positive
from benchmarks.harness.tables import duration, number, table
from benchmarks.harness.trials import Outcome, compare_trees
from benchmarks.harness.verdicts import Verdict, slowdown

COLUMNS = ("Name", "Max", "Mean", "Ops/s", "Ops/s at base", "Change")
MARKS = {
    Verdict.SAME: "{}",
    Verdict.FASTER: "**{} faster**",
    Verdict.SLOWER: "**{} SLOWER**",
    Verdict.UNCLEAR: "{} (noisy)",
}
LEGEND = """\
Max and mean are times per call over the turns; ops/s is that of the median turn. Change is in
ops/s, from turns taken side by side. It is bold if the time moved by over {tolerance:g}% and new
processes confirmed that, and "noisy" if they could not agree."""


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise ChildProcessError(done.stderr.decode().strip())
    return done.stdout


def resolve(revision: str) -> str:
    try:
        found = git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except ChildProcessError as error:
        raise ValueError(f"{revision!r} names no commit here ({error})") from None
    return found.decode().strip()


def export(commit: str, folder: Path) -> None:
    """Write a commit's files with the working tree's benchmarks, leaving the repository alone."""
    subprocess.run(["tar", "-x"], input=git("archive", commit), cwd=folder, check=True)
    shutil.rmtree(folder / "benchmarks", ignore_errors=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")


def cells(name: str, outcome: Outcome) -> list[str]:
    if outcome.verdict is None:
        state = "not at base" if outcome.at_head is None else "skipped"
        return [f"`{name}`", "", "", "", "", "**FAILED**" if outcome.failed else state]
    base = [seconds for trial in outcome.trials for seconds in trial.base]
    head = [seconds for trial in outcome.trials for seconds in trial.head]
    return [
        f"`{name}`",
        duration(max(head)),
        duration(fmean(head)),
        number(1 / median(head)),
        number(1 / median(base)),
        MARKS[outcome.verdict].format(f"{1 / slowdown(outcome.trials) - 1:+.1%}"),
    ]


def report(outcomes: Mapping[str, Outcome], commit: str, tolerance: float) -> str:
    failed = ", ".join(f"`{name}`" for name, outcome in outcomes.items() if outcome.failed)
    summary = f"Regressed or failed: {failed}." if failed else "No confirmed regression."
    rows = [cells(name, outcome) for name, outcome in outcomes.items()]
    reasons = "\n".join(
        f"- `{name}`, {side}: {unmeasured.reason}"
        for name, outcome in outcomes.items()
        for side, unmeasured in (("base", outcome.at_base), ("working tree", outcome.at_head))
        if unmeasured
    )
    heading = f"### Benchmarks against {commit[:10]}"
    legend = LEGEND.format(tolerance=tolerance)
    return "\n\n".join(filter(None, [heading, summary, table(COLUMNS, rows, 1), legend, reasons]))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_parser("benchmarks.compare", __doc__)
    parser.add_argument("base", nargs="?", default="HEAD", help="a commit (default: %(default)s)")
    parser.add_argument(
        "--tolerance",
        type=positive,
        default=10,
        metavar="PERCENT",
        help="ignore smaller changes in a row's time (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    try:
        commit = resolve(options.base)
        with tempfile.TemporaryDirectory(prefix="base-") as base:
            export(commit, Path(base))
            outcomes = compare_trees(
                Path(base), ROOT, options.patterns, options.tolerance / 100, options.timeout
            )
    except (ValueError, ChildProcessError) as error:
        parser.error(str(error))
    print(report(outcomes, commit, options.tolerance))
    return int(any(outcome.failed for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
