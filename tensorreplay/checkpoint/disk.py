"""Locks and syncs, as far as each platform and file system has them."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tensorreplay.errors import explaining_descriptors, warn
from tensorreplay.interrupts import interruptible

if sys.platform != "win32":
    import fcntl

LOCK = ".lock"
"""An empty file that the first save makes. A lock on a folder does not reach other NFS nodes."""
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)
_LOCKS: set[int] = set()


@contextlib.contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """Keep saves to a folder apart from each other and from loads, in any process.

    The folder itself is locked too, which is all there is for a load where no save has made `LOCK`.
    """
    with explaining_descriptors(), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            stack.enter_context(_holding(os.open(folder, os.O_RDONLY), writing))
            if writing or os.access(folder / LOCK, os.R_OK):
                stack.enter_context(_holding_file(folder / LOCK, writing))
        yield


@contextlib.contextmanager
def _holding_file(path: Path, writing: bool) -> Iterator[None]:
    """A save that made the file and then fails takes it away, so whoever waited starts again."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK | (os.O_RDWR | os.O_CREAT) * writing
    while True:
        is_new = not os.path.lexists(path)
        if is_new and not writing:
            yield
            return
        descriptor = os.open(path, flags, 0o666)
        with _holding(descriptor, writing) as held:
            if held and not (path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())):
                continue
            try:
                if writing and not held:
                    warn(f"The file system of {path.parent} has no locks: keep saves to it apart.")
                yield
                return
            except BaseException:
                if is_new:
                    path.unlink(missing_ok=True)
                raise


@contextlib.contextmanager
def _holding(descriptor: int, writing: bool) -> Iterator[bool]:
    """Wait for a descriptor's lock, tell whether it has one, and close it afterwards."""
    _LOCKS.add(descriptor)
    try:
        held = False
        with contextlib.suppress(OSError), interruptible():
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            held = True
        yield held
    finally:
        _LOCKS.discard(descriptor)
        with contextlib.suppress(OSError):  # A child may have been forked just now.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _drop_locks() -> None:
    """In a forked child, which would keep a folder locked after its parent's death."""
    while _LOCKS:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), _LOCKS.pop(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_locks)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        _flush(descriptor)
    except OSError as error:  # Some file systems cannot sync a folder, and need not.
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    if os.name == "posix" and hasattr(fcntl, "F_FULLFSYNC"):
        try:  # On macOS, fsync leaves the data in the drive's own cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ENOTTY):
                raise
    os.fsync(descriptor)
