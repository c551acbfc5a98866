"""Where compiled kernels are kept.

Numba watches only a function's own file, though its code includes that of all it calls. So each
version of the kernels' sources has a folder of its own.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba

_HERE = Path(__file__).parent
_PREFIX = "tensorreplay-kernels-"


@functools.cache
def folder() -> Path | None:
    """Return the first place that can be written to, with what read-only ones before it hold."""
    digest, passed = hashlib.sha256(), list[Path]()
    for source in sorted(_HERE.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    for place in _places():
        path = place / (_PREFIX + digest.hexdigest()[:16])
        try:
            is_new = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError:
            passed.append(path)
            continue
        if is_new:
            _furnish(path, passed)
        return path
    return None


def _places() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR).absolute()
    yield _HERE / "__pycache__"
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if home.is_absolute():
        yield home / "numba"
    with contextlib.suppress(OSError):
        yield _private_folder()


def _private_folder() -> Path:
    """Return a folder that only this user can write to: Numba runs what it finds there."""
    if not hasattr(os, "getuid"):
        raise OSError("no private temporary folder on this platform")
    path = Path(tempfile.gettempdir(), f"tensorreplay-numba-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    info = path.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise OSError(f"{path} is not private")
    return path


def _furnish(path: Path, read_only: list[Path]) -> None:
    """Copy kernels into a new folder, and delete those of an installation's earlier sources."""
    for other in read_only:
        with contextlib.suppress(OSError):
            for file in other.glob("*/*.nb[ic]"):
                (path / file.parent.name).mkdir(exist_ok=True)
                shutil.copyfile(file, path / file.parent.name / file.name)
    if path.parent.parent == _HERE:
        for other in set(path.parent.glob(_PREFIX + "*")) - {path}:
            shutil.rmtree(other, ignore_errors=True)


def enable(dispatcher: Any) -> None:
    """Cache a kernel in `folder`, if there is one."""
    configured, path = numba.config.CACHE_DIR, folder()
    if path is not None:
        numba.config.CACHE_DIR = str(path)
        try:
            with contextlib.suppress(RuntimeError, OSError):
                dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = configured


def files(dispatcher: Any) -> list[Path]:
    """Return a kernel's index and compiled forms."""
    path, function = dispatcher.stats.cache_path, dispatcher.py_func
    name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
    return list(Path(path).glob(f"{name}-*.nb[ic]")) if path else []
