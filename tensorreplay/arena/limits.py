"""How much more RAM this process may take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_ram() -> int:
    """Return the bytes that are free, within the limits of a container or a Slurm job."""
    import psutil

    return int(min([psutil.virtual_memory().available, *_room_in_groups()]))


def _room_in_groups() -> Iterator[int]:
    """Yield what each control group around this process has left. File caches can be reclaimed."""
    lines = []
    with contextlib.suppress(OSError):
        lines = MEMBERSHIP.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") > 1):
        if not controllers:
            top, limit, used = GROUPS, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):  # Version 1.
            top, limit = GROUPS / "memory", "memory.limit_in_bytes"
            used = ("total_rss", "total_shmem")
        else:
            continue
        # A container may see its own group as the root, whatever the path says.
        own = PurePosixPath(path.lstrip("/"))
        for group in (top / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # It has no limit, or "max".
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                taken = sum(int(stat.get(name, 0)) for name in used)
                yield max(0, int((group / limit).read_text()) - taken)
