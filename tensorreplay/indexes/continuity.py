"""Notices stored steps that an episode table joins, but whose observations do not follow."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import weakref
from typing import Protocol

import numpy as np
import torch

from tensorreplay.arena import CPU
from tensorreplay.errors import warn
from tensorreplay.indexes.boundaries import Boundaries, first_of
from tensorreplay.indexes.lanes import Lanes
from tensorreplay.journal import CLOCK, CURSOR, LENGTH
from tensorreplay.schema import Path, show_key
from tensorreplay.schema.transfers import fetch_all, send
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import END_NAMES, ENV_IDS, IS_INIT, NEXT, STEPS
from tensorreplay.storages.lookup import copied_column
from tensorreplay.storages.picking import listed_paths

_LOOKS, _GROWTH = 64, 1.25
"""How often a table is looked at in all, and how the writes between two looks grow."""
_FEWEST_ROWS, _MOST_ROWS, _MOST_NUMBERS, _MOST_KEYS = 32, 1 << 14, 1 << 21, 4
"""The limits of one look."""
_ENOUGH_ROWS = 2048
"""If so many rows can show nothing, as with noisy observations, no later look is taken."""
_OBSERVED = re.compile("obs|pixel|image")
_NOT_OBSERVED = re.compile(
    "reward|return|done|termin|trunc|discount|init|mask|action|prob|value|count|time|info|goal"
    "|hidden|recurrent|rnn|lstm|gru|latent|belief|embed|encod|memory"
)
"""What may honestly differ between the end of one step and the start of the next."""


class _Table(Protocol):
    storage: Storage
    boundaries: Boundaries

    @property
    def is_fixed(self) -> bool: ...
    def allowed(self) -> np.ndarray | None: ...
    def window(self, slots: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@dataclasses.dataclass
class _Progress:
    looks: int = 0
    tick: int = 0


_PROGRESS: weakref.WeakKeyDictionary[_Table, _Progress] = weakref.WeakKeyDictionary()
_WARNED: weakref.WeakSet[Storage] = weakref.WeakSet()


def watch_continuity(table: _Table, lanes: Lanes | None = None) -> None:
    """Hear that a table has taken in writes. Ever more rarely, look at the newest rows.

    A look waits for a device, so rows there get only the first, through `lanes` if they have any.
    """
    storage, progress = table.storage, _PROGRESS.get(table)
    if progress is None:
        progress = _PROGRESS[table] = _Progress()
    tick = storage.journal.header[CLOCK]
    written = abs(tick - progress.tick)  # A load may turn the clock back.
    if progress.looks >= _LOOKS or written < int(_GROWTH**progress.looks):
        return
    progress.looks, progress.tick = progress.looks + 1, tick
    if storage.grid.device != CPU:
        progress.looks = _LOOKS
    problem = None
    with contextlib.suppress(Exception):  # Rows may hold anything, and this is only advice.
        has_ends = table.boundaries.id_keys or table.boundaries.end_keys
        paths = listed_paths(storage) if has_ends and not table.is_fixed else []
        pairs = _observations(paths)
        if not pairs or storage in _WARNED:
            progress.looks = _LOOKS
        elif problem := _find_jump(table, lanes, paths, pairs, 2 * written + _FEWEST_ROWS):
            _WARNED.add(storage)
    if problem:
        warn(
            f"{problem}, yet nothing ends the episode between them, so unrelated steps are joined. "
            "For several environments, give the storage ndim=2, or store each row's environment "
            f"under {show_key(ENV_IDS)}, as tensorreplay.integrations.add_steps(rb, steps) does. "
            "For a reset that no flag announces, call rb.end_episodes() or store 'is_init'."
        )


def _name(path: Path) -> str:
    return "/".join(map(str, path)).lower()


def _observations(paths: list[Path]) -> list[tuple[Path, Path]]:
    """Return the keys of what is stored both before and after a step, as pairs."""
    if (STEPS,) in paths:  # Its next state is several steps away.
        return []
    pairs = [
        (path, after)
        for path in paths
        for after in ((NEXT, *path), (f"next_{path[0]}", *path[1:]))
        if after in paths and not _NOT_OBSERVED.search(_name(path).replace("achieved_goal", ""))
    ]
    return ([pair for pair in pairs if _OBSERVED.search(_name(pair[0]))] or pairs)[:_MOST_KEYS]


def _find_jump(
    table: _Table,
    lanes: Lanes | None,
    paths: list[Path],
    pairs: list[tuple[Path, Path]],
    count: int,
) -> str | None:
    """Describe a jump among the newest `count` rows, if there is one."""
    storage, header = table.storage, table.storage.journal.header
    sizes = {}
    for pair in pairs:
        with contextlib.suppress(KeyError, TypeError, AttributeError):  # Text, or an object.
            size, other = (first_of(storage, path).numel() for path in pair)
            sizes[pair] = size * (size == other)
    most = _MOST_ROWS if storage.current_columns() is not None else 4 * _FEWEST_ROWS
    count = min(count, most, header[LENGTH], max(4, _MOST_NUMBERS // (sum(sizes.values()) or 1)))
    slots = np.arange(header[CURSOR] - count, header[CURSOR]) % header[LENGTH]
    if (allowed := table.allowed()) is not None:
        slots = slots[allowed[slots]]
    step = np.ones((1, 1), np.int64)
    if lanes is None or (near := lanes.within(0, 1)) is None:
        following, held = (each[:, 0] for each in table.window(slots, step))
    else:
        there = near.window(send(slots, storage.grid.device), lanes.xp.asarray(step))
        following, held = (each.numpy()[:, 0] for each in fetch_all(there))
    following = np.ascontiguousarray(following)
    joined = ~held & ~_announced(storage, paths, slots, following)
    if not joined.any():
        return None
    found = {p: _jumps(storage, *p, slots, following, joined) for p in sizes if sizes[p]}
    told = {pair: jumps for pair, jumps in found.items() if jumps is not None}
    if not told and count >= _ENOUGH_ROWS:
        _PROGRESS[table].looks = _LOOKS
    for (path, after), jumps in told.items():
        # Keys of unknown meaning may be a model's own states, so they all have to agree.
        sure = jumps if _OBSERVED.search(_name(path)) else np.all([*told.values()], 0)
        if sure.any():
            at = sure.argmax()
            return (
                f"Stored steps do not follow each other: {show_key(after)} in slot {slots[at]} "
                f"differs from {show_key(path)} in slot {following[at]}"
            )
    return None


def _announced(
    storage: Storage, paths: list[Path], slots: np.ndarray, following: np.ndarray
) -> np.ndarray:
    """Tell where a flag explains a jump. A reader may have been told to pass over it."""
    flagged = np.zeros(len(slots), np.bool_)
    for path, rows in (*(((NEXT, name), slots) for name in END_NAMES), (IS_INIT, following)):
        if path in paths:
            flagged |= copied_column(storage, path, rows).reshape(len(rows), -1).any(1)
    return flagged


def _jumps(
    storage: Storage,
    path: Path,
    after: Path,
    slots: np.ndarray,
    following: np.ndarray,
    joined: np.ndarray,
) -> np.ndarray | None:
    """Tell which joined rows jump, or return None if this key cannot show it.

    It can only if steps do take up each other's outcomes: either most of the joined ones, or
    others. Noise and running normalisation make all of them differ, and prove nothing.
    """
    starts, outcomes, resumed = (
        storage.read_column(key, torch.from_numpy(rows)).detach().cpu().reshape(len(rows), -1)
        for key, rows in ((path, slots), (after, slots), (path, following))
    )
    for narrow in (torch.bfloat16, torch.float16):  # One of the two may be stored rounded.
        if outcomes.is_floating_point() and _fits(starts, narrow) != _fits(outcomes, narrow):
            starts, outcomes, resumed = (x.to(narrow) for x in (starts, outcomes, resumed))
            break
    moves, gaps = _distances(starts, outcomes), _distances(resumed, outcomes)
    if not moves.any():
        return None
    usual = np.median(moves[moves > 0])
    jumps = joined & (gaps > usual / 2)
    if not jumps.any() or 2 * np.sum(joined & (gaps <= usual / 100)) > joined.sum():
        return jumps
    known = set(_fingerprints(starts))
    elsewhere = known.intersection(_fingerprints(outcomes[jumps & (moves > 0)]))
    return jumps if len(elsewhere) > 1 else None


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool(((values.to(dtype).to(values.dtype) == values) | values.isnan()).all())


def _distances(ones: torch.Tensor, others: torch.Tensor) -> np.ndarray:
    """Return how far apart rows are, leaving out numbers that are not finite."""
    dtype = torch.float64 if ones.element_size() > 4 else torch.float32
    return (ones.to(dtype) - others.to(dtype)).abs_().nan_to_num_(0, 0).sum(1).numpy()


def _fingerprints(values: torch.Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in values.float().numpy()]
