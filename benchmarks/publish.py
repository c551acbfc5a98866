"""Measure the benchmark rows, and regenerate the figures in the README and the docs.

Results are kept in benchmarks/results.json after every row. With -k or --missing, the new ones
merge into those. The exit status is 1 if a row that ran failed or missed a target.
"""

import contextlib
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import ROOT
from benchmarks.harness import page
from benchmarks.harness.discovery import Row, discover, peer_names, select
from benchmarks.harness.forking import Forked
from benchmarks.harness.ground import level_ground, prepare_to_fork
from benchmarks.harness.kept import Kept
from benchmarks.harness.machine import machine
from benchmarks.harness.options import command_parser
from benchmarks.harness.results import Result, Unmeasured, shortfalls
from benchmarks.harness.rows import Limit, Size, Workload
from benchmarks.harness.tables import tables
from benchmarks.harness.timing import time_in_turns

RESULTS = ROOT / "benchmarks" / "results.json"
CHART = "images/performance.png"
PEER_MODULES = ("torchrl.data",)


def measurement(row: Row) -> Generator[Result, None, None]:
    yield time_in_turns(row) if isinstance(row, Workload) else row.probe(Size(full=True))


def measure(rows: Mapping[str, Row], kept: Kept, path: Path, timeout: float) -> None:
    """Measure each row in a process of its own, and save as we go."""
    for count, (name, row) in enumerate(rows.items(), 1):
        start = time.monotonic()
        with level_ground(), contextlib.closing(Forked(partial(measurement, row), timeout)) as run:
            result = run.step()
        kept.record(name, result)
        kept.write(path)
        note = result.reason if isinstance(result, Unmeasured) else "; ".join(shortfalls(result))
        seconds = time.monotonic() - start
        print(f"[{count}/{len(rows)}] {name} ({seconds:.0f} s): {note or 'ok'}", flush=True)


def write_pages(kept: Kept, names: list[str], root: Path) -> None:
    from benchmarks.harness import chart  # Matplotlib stays out of the measured processes.

    results = {name: kept.results[name] for name in names if name in kept.results}
    drawn = chart.draw(results, (root / page.FOR_DEVELOPERS).parent / CHART)
    for name, sections in page.sections(kept, names, CHART if drawn else None).items():
        path = root / name
        path.write_text(page.fill(path.read_text(encoding="utf-8"), sections), encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_parser("benchmarks.publish", __doc__)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--missing", action="store_true", help="only rows that have no figure yet")
    only.add_argument("--page-only", action="store_true", help="use the kept results as they are")
    options = parser.parse_args(arguments)
    if options.page_only and options.patterns:
        parser.error("--page-only measures no row, so -k has none to choose")

    rows = discover(Workload, Limit)
    merging = options.patterns or options.missing or options.page_only
    kept = Kept.read(RESULTS) if merging else Kept()
    try:
        names = [] if options.page_only else select(peer_names(rows), options.patterns)
        if options.missing:
            measured = {n for n, each in kept.results.items() if not isinstance(each, Unmeasured)}
            names = [name for name in names if name not in measured]
        if names:
            kept.continue_on(machine(), names)
            prepare_to_fork(PEER_MODULES)
        measure({name: rows[name] for name in names}, kept, RESULTS, options.timeout)
        write_pages(kept, list(rows), ROOT)
    except ValueError as error:
        parser.error(str(error))

    results = {name: kept.results[name] for name in names}
    problems = [f"{name}: {each}" for name in names for each in shortfalls(results[name])]
    print(*tables(results), "\n".join([*problems, f"Wrote the pages in {ROOT}"]), sep="\n\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
