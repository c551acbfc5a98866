"""`tensorreplay inspect` and `tensorreplay verify`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from tensorreplay import checkpoint
from tensorreplay.cli import plotting
from tensorreplay.cli.source import Source, source_of
from tensorreplay.cli.summary import stores_in, summarize
from tensorreplay.cli.text import size
from tensorreplay.datasets.importing import read_through
from tensorreplay.datasets.sources import FORMATS
from tensorreplay.datasets.tables.arrays import progress_bar
from tensorreplay.errors import plain

_MEASURES = ("min", "median", "mean", "max", "std")
_MOST_TASKS = 5
_ALL_MATCH = "every checksum matches, and the rows decode"
_READABLE = "every row can be read (the format has no checksum of all its bytes)"


def inspect(options: argparse.Namespace) -> str:
    """Return the report, having drawn the plot if one is asked for."""
    source = source_of(options)
    if options.no_verify and source.format != "checkpoint":
        raise ValueError(f"--no-verify is for checkpoints, and {source.path} is none")
    if options.plot is not None:
        plotting.check(options.plot)
    report: dict[str, Any] = {
        "path": str(source.path),
        "format": source.format,
        "bytes": source.nbytes,
    }
    summaries = [
        summarize(store, options.reward_key, options.progress, options.plot is not None)
        for store in stores_in(source, report, not options.no_verify)
    ]
    report["storages"] = [summary.facts for summary in summaries]
    if options.reward_key is not None and not any(each["returns"] for each in report["storages"]):
        raise ValueError(f"{source.path} has no episodes with numbers under {options.reward_key!r}")
    if options.plot is not None:
        plotting.draw(summaries, source.path.resolve().name, options.plot)
    if options.json:
        return json.dumps(report, indent=2, allow_nan=False)
    return "\n".join(plain(line).rstrip() for line in _lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    version = f", format {report['version']}" if "version" in report else ""
    yield f"{report['path']}: {FORMATS[report['format']]}{version}, {size(report['bytes'])}"
    parts = report.get("parts", {})
    shown = [kind for path, kind in parts.items() if path in ("", "storage", "sampler", "writer")]
    if shown:
        yield f"parts: {', '.join(sorted(shown, key=lambda kind: kind != parts.get('')))}"
    for keyword, code in report.get("needs", {}).items():
        yield f"load needs: {keyword}= ({code})"
    if "fps" in report:
        robot = f", robot {report['robot_type']}" if report["robot_type"] else ""
        yield f"{report['fps']:g} frames a second{robot}"
    tasks = report.get("tasks", [])
    for task in tasks[:_MOST_TASKS]:
        yield f"task: {task}"
    if len(tasks) > _MOST_TASKS:
        yield f"and {len(tasks) - _MOST_TASKS:,} more tasks"
    for facts in report["storages"]:
        yield ""
        yield from _storage_lines(facts)


def _storage_lines(facts: dict[str, Any]) -> Iterator[str]:
    rows, schema = facts["rows"], {plain(key) or "(rows)": f for key, f in facts["schema"].items()}
    of_capacity = f" of {facts['capacity']:,}" if facts["capacity"] else ""
    weight = f", {size(facts['row_bytes'])} each, {size(rows * facts['row_bytes'])} in all"
    yield f"{facts['name']}: {rows:,}{of_capacity} rows{weight if facts['row_bytes'] else ''}"
    if facts["dataset"]:
        yield f"  read from the dataset {facts['dataset']}"
    if facts["removed"]:
        yield f"  {facts['removed']:,} of them removed, and still counted below"
    width = max([len("priorities"), *map(len, schema)])
    for key, form in schema.items():
        used = f"  {form['elements']:,} of {form['room']:,} elements" if "room" in form else ""
        yield f"  {key:<{width}}  {form['dtype']:<8}  {form['shape']}{used}"
    if facts["episodes"] or facts["priorities"]:
        yield ""
    if episodes := facts["episodes"]:
        kinds = (f"{episodes[k]:,} {k}" for k in ("terminated", "truncated", "unfinished"))
        yield f"  episodes    {episodes['count']:,}: {', '.join(kinds)}"
    for name in ("lengths", "returns", "priorities"):
        if found := facts[name]:
            values = [f"{key} {found[key]:.6g}" for key in _MEASURES if found.get(key) is not None]
            values += [
                f"{found[key]:,} {label}"
                for key, label in (("not_finite", "not finite"), ("zeros", "at zero"))
                if found.get(key)
            ]
            yield f"  {name:<10}  {', '.join(values)}" + (
                f" ({found['key']})" if "key" in found else ""
            )


def verify(options: argparse.Namespace) -> str:
    """Raise at the first damage. Otherwise say what was checked."""
    source = source_of(options)
    if source.format == "checkpoint":
        for folder in source.checkpoints().values():
            checkpoint.verify(folder, datasets=source.datasets)
    elif source.format == "torchrl":
        _read_dump(source)
    else:
        with source.steps() as steps:
            read_through(steps, options.progress)
    checked = {"checkpoint": _ALL_MATCH, "npz": "the checksum of every array that was read matches"}
    what = f"{FORMATS[source.format]}, {size(source.nbytes)}"
    return plain(f"{source.path}: OK: {what}; {checked.get(source.format, _READABLE)}")


def _read_dump(source: Source) -> None:
    dumps = [dump for dump in source.dumps().values() if dump.rows]
    with progress_bar(sum(d.steps for d in dumps), "checking", source.reading.progress) as bar:
        for dump in dumps:
            for start, stop, _ in dump.chunks(0, dump.steps):
                bar.update(stop - start)
