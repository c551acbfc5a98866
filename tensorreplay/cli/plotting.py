"""The figure of `inspect --plot`: a row of panels for each storage."""

from __future__ import annotations

import functools
import io
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tensorreplay.cli.summary import Summary
from tensorreplay.datasets.errors import optional_module, warn
from tensorreplay.errors import plain

Panel = Callable[[Any], None]
"""Draws on a pair of axes."""
_library = functools.partial(optional_module, purpose="--plot", extra="plot")
_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_ROWS, _MAX_POINTS, _BINS = 16, 2000, 40
_AS_TEXT = {"text.usetex": False, "text.parse_math": False}
"""A name with `$` or a backslash in it must not be taken for a formula."""


def check(path: Path) -> None:
    """Refuse a plot that could not be written, before any rows are read."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot takes a file that ends in {', '.join(_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} for the plot")
    _library("matplotlib")


def draw(summaries: list[Summary], title: str, path: Path) -> None:
    """Write the figure. No display is needed."""
    rows = [(summary, panels) for summary in summaries if (panels := _panels(summary))]
    if not rows:
        raise ValueError("there is nothing to plot: the rows have neither episodes nor priorities")
    if len(rows) > _MAX_ROWS:
        warn(f"The plot shows the first {_MAX_ROWS} of {len(rows)} storages.")
    rows = rows[:_MAX_ROWS]
    strips = [strip for summary in summaries for strip in (summary.frames or {}).items()]
    strips = strips[:_MAX_ROWS]
    width = max(3 * bool(strips), *(len(panels) for _, panels in rows))
    heights = [2.8] * len(rows) + [_strip_height(frames, 3.4 * width) for _, frames in strips]
    image = io.BytesIO()
    with _library("matplotlib").rc_context(_AS_TEXT):
        figure = _library("matplotlib.figure").Figure(
            figsize=(3.4 * width, 0.3 + sum(heights)), layout="constrained"
        )
        figure.suptitle(_label(title))
        grid = figure.add_gridspec(len(heights), width, height_ratios=heights)
        for number, (name, frames) in enumerate(strips, len(rows)):
            _strip(figure.add_subplot(grid[number, :]), name, frames)
        for number, (summary, panels) in enumerate(rows):
            for column, panel in enumerate(panels):
                axes = figure.add_subplot(grid[number, column])
                axes.spines[["top", "right"]].set_visible(False)
                panel(axes)
                if len(summaries) > 1 and not column:
                    axes.set_title(_label(summary.facts["name"]), loc="left")
        figure.savefig(image, format=path.suffix[1:].lower(), dpi=110)
    path.write_bytes(image.getvalue())


def _label(text: str) -> str:
    return textwrap.wrap(plain(text) or " ", 60, drop_whitespace=False)[0]


def _strip_height(frames: np.ndarray, width: float) -> float:
    count, _, rows, columns = frames.shape
    return 0.3 + min(2.5, width * int(rows) / int(count * columns))


def _strip(axes: Any, name: str, frames: np.ndarray) -> None:
    """Show [N, C, H, W] side by side: in colour, or else the first channel."""
    shown = frames[:, :3].transpose(0, 2, 3, 1) if frames.shape[1] >= 3 else frames[:, 0]
    axes.imshow(np.concatenate(list(shown), axis=1), cmap="gray")
    for edge in range(1, len(frames)):
        axes.axvline(edge * frames.shape[3] - 0.5, color="white")
    axes.set_title(_label(f"{name}: the first episode"), loc="left", fontsize="medium")
    axes.set_axis_off()


def _panels(summary: Summary) -> list[Panel]:
    panels: list[Panel] = []
    if summary.returns is not None and np.isfinite(summary.returns).any():
        key, finite = summary.facts["returns"]["key"], summary.returns[np.isfinite(summary.returns)]
        panels.append(functools.partial(_returns_in_order, summary.returns, key))
        panels.append(functools.partial(_histogram, finite, "return"))
    if summary.lengths is not None:
        panels.append(functools.partial(_histogram, summary.lengths, "episode length"))
    if summary.priorities is not None:
        panels.append(functools.partial(_priorities, *summary.priorities))
    return panels


def _returns_in_order(returns: np.ndarray, key: str, axes: Any) -> None:
    episodes = np.flatnonzero(np.isfinite(returns))
    episodes = episodes[:: math.ceil(len(episodes) / _MAX_POINTS)]
    axes.plot(episodes, returns[episodes], ".", markersize=3)
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    axes.set(xlabel="episode", ylabel=f"return ({_label(key)})")


def _histogram(values: np.ndarray, label: str, axes: Any) -> None:
    low, high = float(values.min()), float(values.max())
    if (values == values.round()).all() and high < 2**40 and low > -(2**40):
        step = math.ceil((high - low + 1) / _BINS)  # Each bin spans as many whole numbers.
        edges = np.arange(low - step - 0.5, high + 2 * step, step)
    else:
        margin = max(high - low, abs(high) * 1e-3) / _BINS
        edges = np.linspace(low - margin, high + margin, _BINS + 1)
    axes.stairs(np.histogram(values, edges)[0], edges, fill=True)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel=label, ylabel="episodes")


def _priorities(counts: np.ndarray, edges: np.ndarray, axes: Any) -> None:
    axes.stairs(counts, np.log10(edges), fill=True)
    axes.set(xlabel="log10 of priority", ylabel="rows")
