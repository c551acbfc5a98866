"""Memory and a lock that several processes share, with no server and no name on any disk."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import pickle
import shutil
import socket
import struct
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import context, reduction
from typing import Any

from tensorreplay.arena.locks import Mutex
from tensorreplay.arena.memory import refuse_past
from tensorreplay.errors import CapacityError, explaining_descriptors
from tensorreplay.interrupts import interruptible

with contextlib.suppress(ImportError):
    import fcntl

_END, _CATALOG, _BUSY, _CRASHES, _TURN_TAKEN = range(5)
_MAIN, _MAIN_QUEUE, _TURN, _TURN_QUEUE = range(4)
"""The bytes of the lock file that are locked. Who waits for a lock holds its queue."""
_WAY_OUT = (
    "Use a LazyMemmapStorage with a scratch_dir on disk, enlarge it (in Docker: --shm-size), "
    "or set TENSORREPLAY_SHARED_DIR to a larger folder."
)
_SPARE = 1 << 17
"""Bytes kept free past the last block, so that a full space can still publish its catalog."""
_OPEN: weakref.WeakValueDictionary[str, Space] = weakref.WeakValueDictionary()


class Space:
    """One unlinked file of blocks, a catalog of them, and a lock: use it in a `with`.

    The kernel frees the file with the last process that holds it, and the lock with its holder,
    however they end. Whoever takes the lock first catches up with what other processes did:
    `on_catalog` runs if the catalog changed, and `on_crash` if a holder died.
    """

    def __init__(self, local: Mutex, handles: tuple[str, str, int, int] | None = None) -> None:
        self.local, self._local_turn, self.depth = local, Mutex(delays_forks=False), 0
        """What keeps this process's threads apart, as the kernel's lock does not."""
        self.name, self._folder, self._data, self._locks = handles or _new_handles()
        self.rank, local.delays_forks = int(self.name, 16), False
        weakref.finalize(self, _close, self._data, self._locks).atexit = False
        _OPEN[self.name] = self
        if handles is None:
            self.reserve(0, mmap.PAGESIZE)
        self._map = _map_whole(self._data)
        self._control = memoryview(self._map)[:64].cast("q")
        self._control[_END] = self._control[_END] or mmap.PAGESIZE
        self.catalog: dict[str, Any] = {}
        self._seen_catalog, self._seen_crashes = 0, self._control[_CRASHES]
        self._freed: list[tuple[int | str, int]] = []
        self._sent: tuple[Any, Any] = (None, None)
        self.on_catalog: Callable[[Space], None] = lambda space: None
        self.on_crash: Callable[[Space, bool], None] = lambda space, first: None
        self.on_release: Callable[[], None] | None = None
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> None:
        self.local.__enter__()
        self.depth += 1
        if self.depth > 1:
            return
        try:
            try:
                fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _MAIN)
            except (BlockingIOError, PermissionError):
                self._queue_for(_MAIN, _MAIN_QUEUE)
            control = self._control
            if control[_CATALOG] != self._seen_catalog:
                offset = self._load_catalog()
                self.on_catalog(self)
                self._seen_catalog = offset
            if control[_BUSY] or control[_CRASHES] != self._seen_crashes:
                self._recover()
            control[_BUSY] = 1
        except BaseException:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _MAIN)
            self.depth -= 1
            self.local.__exit__(None)
            raise

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            if self.depth == 1:
                # A signal handler's exit can come at any line, so it counts as a death.
                if kind is None or issubclass(kind, (Exception, KeyboardInterrupt)):
                    if self.on_release is not None:
                        self.on_release()
                    while self._freed:
                        self._give_back(*self._freed.pop())
                    self._control[_BUSY] = 0
                fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _MAIN)
        finally:
            self.depth -= 1
            self.local.__exit__(None)

    def peek(self, read: Callable[[], object]) -> None:
        """Call `read` on a current catalog. Unlike `with`, this leaves a crash to be seen later."""
        with self.local:
            if self.depth:
                read()
                return
            try:
                self._wait_for(_MAIN)
                self._load_catalog()
                read()
            finally:
                fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _MAIN)

    def forget_catalog(self) -> None:
        """Make the next holder of the lock in this process run `on_catalog`."""
        self._seen_catalog = 0

    def _wait_for(self, byte: int) -> None:
        while True:
            try:
                with interruptible():
                    return fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, byte)
            except OSError as error:
                # The kernel takes a process for one thread, and so sees deadlocks that are none.
                if error.errno != errno.EDEADLK:
                    raise
                os.sched_yield()

    def _queue_for(self, byte: int, queue: int) -> None:
        try:
            self._wait_for(queue)
            self._wait_for(byte)
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, queue)

    def let_others_in(self) -> None:
        """Between two holds of the lock, wait until a process that is queuing has had it."""
        with self.local:
            if not self.depth:
                self._queue_for(_MAIN_QUEUE, _MAIN_QUEUE)
        os.sched_yield()

    @property
    def crashes(self) -> int:
        """How many holders of the lock have been found dead."""
        return self._control[_CRASHES]

    @property
    def turn_taken(self) -> bool:
        """Whether some writer may be in the middle of a `turn`."""
        return bool(self._control[_TURN_TAKEN])

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep other writers out over several holds of the lock. Readers still get in."""
        with self._local_turn:
            taken = False
            try:
                self._queue_for(_TURN, _TURN_QUEUE)
                self._control[_TURN_TAKEN] = taken = True
                yield
            finally:
                if taken:
                    self._control[_TURN_TAKEN] = False
                fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _TURN)

    def _recover(self) -> None:
        control = self._control
        first = bool(control[_BUSY])
        control[_CRASHES] += first
        control[_BUSY] = 1
        if first and control[_CATALOG]:  # Later blocks than the catalog were never published.
            end = control[_CATALOG] + 8 + self._size_at(control[_CATALOG])
            self.free(end, control[_END] - end)
        self.on_crash(self, first)
        self._seen_crashes = control[_CRASHES]

    def forked(self) -> None:
        """In a new child, which holds none of its parent's locks."""
        self.depth = 0

    def close_copies(self, *files: int) -> None:
        """Close other descriptors of our files. That drops our locks, so none may be held."""
        if files[0] != self._data:
            with self._local_turn, self.local:
                _close(*files)

    # Blocks. The caller holds the lock.

    def check_room(self, nbytes: int) -> None:
        """Raise a `CapacityError` unless `nbytes` more bytes fit."""
        refuse_past(shutil.disk_usage(self._folder).free, nbytes, self._folder, _WAY_OUT)

    def take(self, nbytes: int, spare: int = _SPARE) -> int:
        """Return the offset of a new zeroed block."""
        start = self._control[_END]
        self.reserve(start, nbytes + spare)
        self._control[_END] = start + -(-nbytes // 64) * 64
        return start

    def free(self, where: int | str, nbytes: int) -> None:
        """Give back the pages at an offset, or delete a file, once the lock is released."""
        self._freed.append((where, nbytes))

    def mapping(self, end: int) -> mmap.mmap:
        """Return a mapping of the file that reaches `end`. Older ones stay valid."""
        if end > len(self._map):
            self._map = _map_whole(self._data)
        return self._map

    def reserve(self, start: int, nbytes: int) -> None:
        """Get the pages of a range, so that too little memory is an error and not a SIGBUS."""
        try:
            if os.fstat(self._data).st_size < start + nbytes:
                # Sparse, and ahead of need, as each new mapping costs a file descriptor.
                os.ftruncate(self._data, 2 * (start + nbytes) + (1 << 20))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._data, start, nbytes)
        except OSError as error:
            free = shutil.disk_usage(self._folder).free
            raise CapacityError(
                f"{nbytes} bytes are needed in {self._folder}, where {free} are free: "
                f"{error}. {_WAY_OUT}"
            ) from error

    def _give_back(self, where: int | str, nbytes: int) -> None:
        if isinstance(where, str):
            with contextlib.suppress(OSError):
                os.unlink(where)
            return
        start, end = where + -where % mmap.PAGESIZE, where + nbytes
        end -= end % mmap.PAGESIZE
        if end > start:
            with contextlib.suppress(OSError, AttributeError):
                self.mapping(end).madvise(mmap.MADV_REMOVE, start, end - start)

    def publish(self) -> None:
        """Show `catalog` to the other processes, in one step."""
        # Only the processes that were handed this file can write to it.
        payload = pickle.dumps(self.catalog)
        old, offset = self._control[_CATALOG], self.take(8 + len(payload), 0)
        end = offset + 8 + len(payload)
        self.mapping(end)[offset:end] = struct.pack("q", len(payload)) + payload
        self._control[_CATALOG] = offset
        if old:
            self.free(old, 8 + self._size_at(old))

    def _size_at(self, offset: int) -> int:
        return int(struct.unpack("q", os.pread(self._data, 8, offset))[0])

    def _load_catalog(self) -> int:
        offset = self._control[_CATALOG]
        self.catalog = pickle.loads(os.pread(self._data, self._size_at(offset), offset + 8))
        return offset

    def __reduce__(self) -> tuple[Any, ...]:
        popen = context.get_spawning_popen()
        if popen is None:
            return _reopen, (self.name, self._folder, _Parcel(self._data), _Parcel(self._locks))
        if self._sent[0] is None or self._sent[0]() is not popen:
            files = reduction.DupFd(self._data), reduction.DupFd(self._locks)
            self._sent = (weakref.ref(popen), files)
        return _reopen, (self.name, self._folder, *self._sent[1])


class _Parcel:
    """A descriptor on its way through a pipe or a queue, wrapped in a socket.

    `multiprocessing` closes its copy of a descriptor on a thread of its own, at any moment. Were
    that a copy of the lock file's, the kernel would drop whatever lock this process then holds.
    """

    def __init__(self, file: int) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(ours, [b"\0"], [file])
            self._socket = reduction.DupFd(theirs.fileno())

    def detach(self) -> int:
        with socket.socket(fileno=self._socket.detach()) as carrier:
            return socket.recv_fds(carrier, 1, 1)[1][0]


@explaining_descriptors()
def _map_whole(file: int) -> mmap.mmap:
    return mmap.mmap(file, 0)


@explaining_descriptors()
def _new_handles() -> tuple[str, str, int, int]:
    if os.name != "posix":
        raise NotImplementedError("sharing a buffer between processes needs Linux or macOS")
    default = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
    folder = os.environ.get("TENSORREPLAY_SHARED_DIR", default)
    if not os.path.isdir(folder):
        raise NotADirectoryError(f"TENSORREPLAY_SHARED_DIR is {folder!r}, which is not a folder")
    # Two files, as closing any descriptor of a file, a mapping's too, drops its locks.
    with tempfile.TemporaryFile(dir=folder) as data, tempfile.TemporaryFile(dir=folder) as locks:
        return uuid.uuid4().hex, folder, os.dup(data.fileno()), os.dup(locks.fileno())


def _close(*files: int) -> None:
    for file in files:
        os.close(file)


def _reopen(name: str, folder: str, data: Any, locks: Any) -> Space:
    space, files = _OPEN.get(name), (data.detach(), locks.detach())
    if space is None:
        for file in files:
            os.set_inheritable(file, False)
        return Space(Mutex(), (name, folder, *files))
    space.close_copies(*files)
    return space
