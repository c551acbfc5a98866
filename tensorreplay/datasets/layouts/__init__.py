"""Recognises who wrote some arrays, and reads them as that producer means them."""

from __future__ import annotations

import contextlib

from tensorreplay.datasets.layouts import autoreset, d3rlpy, dreamer, offsets, ogbench, parts
from tensorreplay.datasets.layouts.base import Layout
from tensorreplay.datasets.tables.arrays import Table
from tensorreplay.datasets.tables.episodes import Episodes, Listed, join_episodes, naming
from tensorreplay.datasets.tables.recording import Recording
from tensorreplay.datasets.tables.roles import Reading

_READERS = (offsets.imitation, offsets.offsets, d3rlpy.version_1, dreamer.dreamer, ogbench.ogbench)
_BY_OPTION = {
    **dict.fromkeys(dreamer.PADDED_FIRST, dreamer.shift),
    "ogbench": ogbench.end_before_flags,
    "autoreset": autoreset.mark_fillers,
}


def record(
    opened: Table | Episodes, reading: Reading, stack: contextlib.ExitStack, shards: bool
) -> Recording:
    """Return the rows as the layout has them. With `shards`, a part may hold many episodes."""
    if isinstance(opened, dict):
        layout = _recognise("", opened, reading)
        arrays = layout.unpack(opened) if layout.unpack else opened
        layout.reading.check_excluded(arrays)
        recording = Recording(layout.reading.kept(arrays), None, layout.reading, stack)
    else:
        layout = _recognise(*_first(opened), reading)
        if layout.unpack:
            opened = Listed({name: _unpacked(layout, opened, name) for name in opened.names})
        recording = Recording(*join_episodes(opened, layout.reading), layout.reading, stack)
    parts.settle(recording, shards)
    if layout.arrange:
        layout.arrange(recording)
    if reading.layout in _BY_OPTION:
        _BY_OPTION[reading.layout](recording)
    elif reading.layout is None:
        autoreset.guess_fillers(recording)
    return recording


def _first(episodes: Episodes) -> tuple[str, Table]:
    """Return the first episode that has rows, and its name."""
    tables = ((name, episodes.arrays(name)) for name in episodes.names)
    return next((each for each in tables if any(a.rows > 0 for a in each[1].values())), ("", {}))


def _recognise(name: str, arrays: Table, reading: Reading) -> Layout:
    with naming(name):
        for reader in _READERS:
            if layout := reader(arrays, reading):
                return layout
        return parts.robomimic(name, arrays, reading) or Layout(reading)


def _unpacked(layout: Layout, episodes: Episodes, name: str) -> Table:
    assert layout.unpack is not None
    with naming(name):
        return layout.unpack(episodes.arrays(name))
