"""Turn a run's results into tables and JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from benchmarks.harness.rows import Reading
from benchmarks.harness.timing import Comparison


@dataclass
class Report:
    comparisons: dict[str, list[Comparison]] = field(default_factory=dict)
    readings: dict[str, Reading] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        """Markdown tables, aligned so that they also read well in a terminal."""
        if self.comparisons:
            yield from table(
                ["Work", "Peer", "Ours (us)", "Peer (us)", "Ratio", "Must reach", "Goal", "Result"],
                [
                    comparison_cells(name, comparison)
                    for name, comparisons in self.comparisons.items()
                    for comparison in comparisons
                ],
            )
        if self.readings:
            yield from table(
                ["Limit", "Unit", "Measured", "At most", "Result"],
                [reading_cells(name, reading) for name, reading in self.readings.items()],
            )

    def as_json(self) -> dict[str, object]:
        return {
            "comparisons": [
                {"name": name, **asdict(each), "ratio": each.ratio, "missed": each.missed}
                for name, comparisons in self.comparisons.items()
                for each in comparisons
            ],
            "limits": [
                {"name": name, **asdict(reading), "missed": reading.missed}
                for name, reading in self.readings.items()
            ],
        }


def comparison_cells(name: str, comparison: Comparison) -> list[str]:
    targets = (comparison.must_reach, comparison.goal)
    return [
        name,
        comparison.peer,
        f"{comparison.seconds * 1e6:,.1f}",
        f"{comparison.peer_seconds * 1e6:,.1f}",
        f"{comparison.ratio:.2f}x",
        *("" if target is None else f"{target:g}x" for target in targets),
        verdict(comparison),
    ]


def verdict(comparison: Comparison) -> str:
    if comparison.missed:
        return "MISSED"
    if comparison.goal is not None and comparison.ratio >= comparison.goal:
        return "goal"
    return "" if comparison.must_reach is None else "ok"


def reading_cells(name: str, reading: Reading) -> list[str]:
    result = "MISSED" if reading.missed else "ok"
    return [name, reading.unit, f"{reading.value:,.1f}", f"{reading.at_most:,.1f}", result]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The first two columns are names; the rest align to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if i < 2 else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    yield ""
    for row in (header, rule, *rows):
        cells = (
            cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row)
        )
        yield f"| {' | '.join(cells)} |"
