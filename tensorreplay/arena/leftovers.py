"""Delete the files of storages that are gone, and those of a process that SIGTERM ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType

SUFFIX = ".memmap"
_LEFT: list[Path] = []
"""Files, and then their folders, that could not be deleted yet."""
_DUE: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()


def files_in(folder: Path) -> list[Path]:
    """Return the arrays' files in a folder, which need not exist."""
    try:
        return [folder / name for name in os.listdir(folder) if name.endswith(SUFFIX)]
    except FileNotFoundError:
        return []


def remove_with(owner: object, folder: Path, paths: set[Path], whole: bool) -> None:
    """Remove the files that `paths` then has once `owner` or this process ends."""
    _DUE[owner] = weakref.finalize(owner, remove, folder, paths, os.getpid(), whole)
    catch_termination()


def remove(folder: Path, paths: set[Path], process: int, whole: bool = False) -> None:
    """In that process only, delete some files or all, and their folder if that empties it."""
    if os.getpid() != process:
        return
    if whole:  # Other processes may have added files.
        paths.update(files_in(folder))
    while paths:
        delete(paths.pop())
    with contextlib.suppress(OSError):
        folder.rmdir()
    if whole and folder.exists():
        _LEFT.append(folder)


def delete(path: Path | None = None) -> None:
    """Delete a file, and those that were left: Windows refuses while one is still mapped."""
    waiting, _LEFT[:] = [*_LEFT, *([path] if path else [])], []
    for each in waiting:
        try:
            each.rmdir() if each.is_dir() else each.unlink(missing_ok=True)
        except OSError:
            _LEFT.append(each)


def catch_termination() -> None:
    """Take over SIGTERM where it would end the process at once, without running `atexit`.

    Any other handler stays: the program may go on after it, and need its files.
    """
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, _terminate)


def _terminate(number: int, frame: FrameType | None) -> None:
    if not _release():  # A later handler calls the one that it found, as Lightning's does.
        return
    try:
        for removal in list(_DUE.values()):
            removal()
    finally:
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process is immune to its own signals.


def _release() -> bool:
    """Give SIGTERM its default back, and tell whether it was ours."""
    if ours := signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return ours


atexit.register(delete)
if hasattr(os, "register_at_fork"):  # A child owns no files, and must stop even within C code.
    os.register_at_fork(after_in_child=_release)
