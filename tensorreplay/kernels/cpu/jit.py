"""Compile kernels on first use, and cache them wherever this user may write."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import tempfile
from collections.abc import Callable
from typing import Any

import numba

LONG_COPY = 1 << 18
"""Bytes from which a copy lets other threads run. Getting the GIL back can take milliseconds."""


def kernel(function: Callable[..., Any] | None = None, *, nogil: bool = False) -> Any:
    """Decorate a kernel. With `nogil` other threads run meanwhile, which only pays for long ones.

    Kernels cannot allocate: counting references to arrays would double their time.
    Numba caches beside the source or under the home folder. If both are read-only we use a
    private temporary folder, and if that fails too, no cache.
    """
    if function is None:
        return functools.partial(kernel, nogil=nogil)
    compiled = numba.njit(function, nogil=nogil, error_model="numpy", _nrt=False)
    try:
        compiled.enable_caching()
    except RuntimeError:
        configured = numba.config.CACHE_DIR
        try:
            numba.config.CACHE_DIR = _private_folder()
            compiled.enable_caching()
        except (RuntimeError, OSError):
            return compiled
        finally:
            numba.config.CACHE_DIR = configured
    for name in ("load_overload", "save_overload"):
        setattr(compiled._cache, name, _best_effort(getattr(compiled._cache, name)))
    return compiled


def _best_effort(method: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a full disk or a damaged cache file into a cache miss."""

    def attempt(*args: Any) -> Any:
        with contextlib.suppress(Exception):
            return method(*args)

    return attempt


def _private_folder() -> str:
    """Return a folder that only this user can write to: Numba runs what it finds there."""
    if not hasattr(os, "getuid"):
        raise OSError("no private temporary folder on this platform")
    path = os.path.join(tempfile.gettempdir(), f"tensorreplay-numba-{os.getuid()}")
    os.makedirs(path, mode=0o700, exist_ok=True)
    info = os.lstat(path)
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise OSError(f"{path} is not private")
    return path
