"""Draw each row's time per call beside its peers', on a logarithmic axis."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.results import Result, Timing
from benchmarks.harness.tables import duration, number

OURS = "tensorreplay"
MARKERS = {  # Shapes differ too, and the colours are safe for colour-blind readers.
    OURS: ("o", "#0072b2"),
    "TorchRL": ("s", "#d55e00"),
    "cpprb": ("^", "#009e73"),
    "Stable-Baselines3": ("D", "#cc79a7"),
    "RLlib": ("v", "#e69f00"),
    "torchgfn": ("P", "#56b4e9"),
    "bare copy": ("|", "#000000"),
}
LINE_INCHES = 0.19


def times(results: Mapping[str, Result]) -> dict[str, dict[str, float]]:
    """Return the seconds of each side, for the rows that have a peer with a marker."""
    lines = {}
    for name, result in results.items():
        if isinstance(result, Timing):
            peers = {each.peer: each.seconds for each in result.comparisons if each.peer in MARKERS}
            if peers:
                lines[name] = {OURS: result.seconds, **peers}
    return lines


def draw(results: Mapping[str, Result], path: Path) -> bool:
    """Write the chart, and return whether there was anything to draw."""
    lines = times(results)
    if not lines:
        return False
    figure = Figure(figsize=(9.5, 1.5 + LINE_INCHES * len(lines)), layout="constrained")
    axes = figure.subplots()
    for y, line in enumerate(lines.values()):
        axes.hlines(y, min(line.values()), max(line.values()), color="0.8", zorder=1)
    for side, (marker, color) in MARKERS.items():
        points = [(line[side], y) for y, line in enumerate(lines.values()) if side in line]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, color=color, label=side)

    axes.set(xscale="log", xlabel="Time per call (left is faster)", ylim=(len(lines), -1))
    axes.xaxis.set_major_formatter(lambda seconds, _: duration(seconds))
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.tick_params(axis="x", top=True, labeltop=True)
    axes.set_yticks(range(len(lines)), list(lines), fontsize=8, parse_math=False)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    ratios = [
        f"{number(line['TorchRL'] / line[OURS])}x" if "TorchRL" in line else ""
        for line in lines.values()
    ]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(lines)), ratios, fontsize=8)
    right.set_ylabel("TorchRL's time over ours")
    figure.legend(loc="outside upper center", ncols=len(MARKERS), frameon=False, fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True
