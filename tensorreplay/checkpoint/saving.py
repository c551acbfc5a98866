"""Take a snapshot under the locks, briefly, and write it without them."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from tensorreplay.arena import Arena, Role
from tensorreplay.checkpoint import journal
from tensorreplay.checkpoint.capture import Capture, live_arrays, standing_still
from tensorreplay.checkpoint.frozen import Keeper, tells_of_writes, wait_for_saves
from tensorreplay.checkpoint.reading import PathLike
from tensorreplay.checkpoint.references import referable
from tensorreplay.checkpoint.sources import PIECE, Held, Source
from tensorreplay.checkpoint.writing import Draft, drafting
from tensorreplay.schema.streams import current_streams, run_on

_COPIED_BYTES = 1 << 26
"""How much a snapshot copies of the arrays that it cannot freeze."""


def save(
    root: Any,
    path: PathLike,
    background: bool,
    allow_pickle: bool,
    full: bool,
    self_contained: bool | None,
) -> Future[None] | None:
    """Save `root` as it is now. With `background`, a thread does most of the writing."""
    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(drafting(path, full))
        keepers = stack.enter_context(contextlib.ExitStack())
        wait_for_saves(list(root._walk()))
        referred = referable(list(root._walk()), self_contained, draft.folder)
        if background or any(p._arena.is_shared for _, p in root._walk()):
            _write_ahead(root, draft, referred)
        with standing_still(root) as parts:
            wait_for_saves(parts)
            capture = Capture(parts, allow_pickle, referred, draft.folder, draft.add_folder)
            sources = _detach(capture, draft, keepers)
        unfinished = stack.pop_all()

    def finish() -> None:
        with unfinished:
            with keepers:
                for pair in capture.successions:
                    pair.compact(sources, draft.folder)
                sources.update(capture.packed_objects())
                for name, source in sources.items():
                    draft.add(name, source)
            draft.commit(capture.records)

    if background:
        return _in_a_thread(finish, draft.folder)
    finish()
    return None


def _write_ahead(root: Any, draft: Draft, referred: Collection[int]) -> None:
    """Write the large arrays that cannot be frozen while their writers go on.

    Under the lock they then only need comparing, and patching where they have changed.
    """
    with standing_still(root) as parts:
        found = [
            each for each in live_arrays(parts, referred) if not _can_freeze(each.part, each.name)
        ]
    for each in found:
        has_hooks = journal.is_storage(each.part) and each.part.checkpointer._save_hooks
        if each.spec.dtype is not None and each.rows.nbytes > PIECE and not has_hooks:
            draft.add(each.key, Held(each.rows))


def _can_freeze(part: Any, name: str) -> bool:
    return part._arena.specs[name].role is Role.ROWS and tells_of_writes(part)


def _detach(capture: Capture, draft: Draft, keepers: contextlib.ExitStack) -> dict[str, Source]:
    """Return the arrays in forms that no write changes, having written those that have none."""
    sources, budget, live = dict(capture.arrays), _COPIED_BYTES, set()
    frozen: dict[Arena, dict[str, str]] = {}
    for key in sorted(capture.owners, key=lambda key: sources[key].nbytes):
        part, name = capture.owners[key]
        if _can_freeze(part, name):
            frozen.setdefault(part._arena, {})[name] = key
        elif sources[key].nbytes <= min(budget, PIECE):
            budget -= sources[key].nbytes
            sources[key] = Held(sources[key].copy())
        else:
            live.add(key)
    for pair in capture.successions:
        if live & pair.keys:
            pair.compact(sources, draft.folder)
    for key in sorted(live):
        draft.add(key, sources.pop(key))
    for arena, keys in frozen.items():
        keeper = Keeper(arena, {name: sources[key] for name, key in keys.items()}, draft.folder)
        keepers.callback(keeper.close)
        sources.update({key: keeper.frozen[name] for name, key in keys.items()})
    return sources


def _in_a_thread(finish: Callable[[], None], folder: Any) -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    streams = current_streams()

    def run() -> None:
        try:
            run_on(streams, finish)
        except BaseException as error:
            # Logged as well, as nobody may ever look at the future.
            logging.getLogger("tensorreplay").error("the save to %s failed: %r", folder, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="tensorreplay-save", daemon=False).start()
    return future
