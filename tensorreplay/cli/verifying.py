"""`tensorreplay verify`."""

from __future__ import annotations

import argparse

from tensorreplay import checkpoint
from tensorreplay.cli.source import FORMAT_NAMES, Source, buffers_in, source_of
from tensorreplay.cli.text import plain, size
from tensorreplay.datasets import sources
from tensorreplay.datasets.importing import read_through
from tensorreplay.datasets.streaming import progress_bar
from tensorreplay.datasets.torchrl_dump import open_dump

_ALL_MATCH = "every checksum matches, and the rows decode"
_READABLE = "every row can be read (the format has no checksum of all its bytes)"


def run(options: argparse.Namespace) -> str:
    """Raise at the first damage. Otherwise say what was checked."""
    source = source_of(options)
    if source.format == "checkpoint":
        for folder in source.checkpoints().values():
            checkpoint.verify(folder)
    elif source.format == "torchrl":
        _read_dump(source)
    else:
        with sources.open_steps(source.path, source.reading) as steps:
            read_through(steps, options.progress)
    checked = {"checkpoint": _ALL_MATCH, "npz": "the checksum of every array that was read matches"}
    what = f"{FORMAT_NAMES[source.format]}, {size(source.nbytes)}"
    return plain(f"{source.path}: OK: {what}; {checked.get(source.format, _READABLE)}")


def _read_dump(source: Source) -> None:
    dumps = [dump for _, dump in buffers_in(open_dump(source.path, source.reading)) if dump.rows]
    with progress_bar(
        sum(dump.steps for dump in dumps), "checking", source.reading.progress
    ) as bar:
        for dump in dumps:
            for start, stop, _ in dump.chunks(0, dump.steps):
                bar.update(stop - start)
