"""Read a process's memory use. Run as a script, this file is the watcher of its parent."""

import contextlib
import gc
import os
import select
import subprocess
import sys
from collections.abc import Callable

import psutil

MEGABYTE = 1_000_000
POLL_SECONDS = 0.001


def resident_bytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def shared_bytes() -> int:
    """The memory behind the files in /dev/shm that this process has open (Linux only)."""
    sizes = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("/dev/shm"):
                status = os.fstat(int(number))
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def anonymous_bytes(process: psutil.Process) -> int:
    """Resident memory less the pages of files, which the OS can reclaim (Linux only)."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def peak_extra_anonymous_bytes(work: Callable[[], object]) -> int:
    """How far anonymous memory rises while `work` runs.

    Another process watches, because a thread would miss any peak reached under the GIL.
    """
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe) as watcher:
        assert watcher.stdout is not None
        before = int(watcher.stdout.readline())
        work()
        peak, _ = watcher.communicate(b"stop\n")
    return int(peak) - before


def watch_parent() -> None:
    """Print the parent's anonymous memory now, and its peak once told to stop."""
    parent = psutil.Process().parent()
    peak = anonymous_bytes(parent)
    print(peak, flush=True)
    while not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
        peak = max(peak, anonymous_bytes(parent))
    print(max(peak, anonymous_bytes(parent)))


if __name__ == "__main__":
    watch_parent()
