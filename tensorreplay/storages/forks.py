"""Keep processes apart that a fork has left with the same files, but with no common state."""

from __future__ import annotations

import mmap
import os

from tensorreplay.arena import Part
from tensorreplay.arena.locks import Mutex
from tensorreplay.arena.memory import Ram
from tensorreplay.storages.lending import bookkeeping, copy_out

_WAY_OUT = "Store only tensors and text, so that it is shared, or use a LazyTensorStorage."


class Writer:
    """Which process has written since a fork. All processes of that fork see it."""

    def __init__(self) -> None:
        self._pid = memoryview(mmap.mmap(-1, 8)).cast("q")

    def __bool__(self) -> bool:
        return bool(self._pid[0])

    def __call__(self) -> None:
        """Say that this process is about to write, unless another one that is alive has."""
        import psutil

        if self and self._pid[0] != os.getpid() and psutil.pid_exists(self._pid[0]):
            raise RuntimeError(
                f"process {self._pid[0]} has written its copy of this storage to the same folder. "
                "Pass shared=True for one buffer, or give each process its own scratch_dir."
            )
        self._pid[0] = os.getpid()


class Borrowed(Mutex):
    """The lock of a child that reads its parent's files. It refuses once they have changed."""

    __slots__ = ("_unsettled", "_writer")

    def __init__(self, writer: Writer, storage: Part) -> None:
        super().__init__()
        self._writer, self._unsettled = writer, [storage]

    def __enter__(self) -> None:
        self._check()
        super().__enter__()
        try:
            while self._unsettled:  # Not at the fork, as most children never come here.
                _leave_files(self._unsettled.pop())
        except BaseException:
            super().__exit__()
            raise

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        super().__exit__()
        self._check()

    def _check(self) -> None:
        if self._writer:
            raise RuntimeError(
                "this memory-mapped storage cannot be shared, and has been written since this "
                f"process was forked, so its rows here are no longer whole. {_WAY_OUT}"
            )


def _leave_files(storage: Part) -> None:
    """Keep all that reading may change out of the parent's files."""
    arena = storage._arena
    arena.memory = Ram()
    copy_out(arena, bookkeeping(arena))
    arena.changed()
    storage._bind()


def refuse_write() -> None:
    """Raise in a child that would write to its parent's files."""
    raise RuntimeError(
        "this memory-mapped storage cannot be shared, so only the process that this one was "
        f"forked from may write to it. {_WAY_OUT}"
    )
