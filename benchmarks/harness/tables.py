"""Results as Markdown tables, aligned so that they also read well in a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.harness.results import Comparison, Result, Timing
from benchmarks.harness.rows import Reading

TIMING_COLUMNS = ("Work", "Peer", "Ours", "Peer's", "Ratio", "Must reach", "Goal", "Result")
READING_COLUMNS = ("Limit", "Unit", "Measured", "At most", "Result")


def tables(results: Mapping[str, Result]) -> list[str]:
    """Return a table of the timings and one of the limits, if there are any."""
    timings, readings = [], []
    for name, result in results.items():
        if isinstance(result, Timing):
            timings += timing_cells(name, result)
        elif isinstance(result, Reading):
            verdict = "MISSED" if result.missed else "ok"
            figures = [number(result.value), number(result.at_most)]
            readings.append([f"`{name}`", result.unit, *figures, verdict])
    return [
        table(header, rows, names=2)
        for header, rows in ((TIMING_COLUMNS, timings), (READING_COLUMNS, readings))
        if rows
    ]


def timing_cells(name: str, timing: Timing) -> Iterator[list[str]]:
    """Yield a line for each peer. Only the first gives the row's name and our time."""
    peers = [(each.peer, comparison_cells(each)) for each in timing.comparisons]
    peers += [(peer, ["", "", "", "", "not run"]) for peer in timing.absent]
    label, ours = f"`{name}`", duration(timing.seconds)
    for peer, cells in peers or [("", [""] * 5)]:
        yield [label, peer, ours, *cells]
        label = ours = ""


def comparison_cells(comparison: Comparison) -> list[str]:
    targets = (comparison.must_reach, comparison.goal)
    return [
        duration(comparison.seconds),
        f"{number(comparison.ratio)}x",
        *("" if target is None else f"{target:g}x" for target in targets),
        verdict(comparison),
    ]


def verdict(comparison: Comparison) -> str:
    if comparison.missed:
        return "MISSED"
    if comparison.goal is not None and comparison.ratio >= comparison.goal:
        return "goal"
    return "" if comparison.must_reach is None else "ok"


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], names: int) -> str:
    """The first `names` columns align to the left, and the rest to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < names else ":") for i, width in enumerate(widths)]

    def line(row: Sequence[str]) -> str:
        cells = ((c.ljust if i < names else c.rjust)(widths[i]) for i, c in enumerate(row))
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, (header, rule, *rows)))
