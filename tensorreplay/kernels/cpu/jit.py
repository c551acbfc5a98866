"""Compile kernels on first use, cache them, and give them raw access to memory.

Numba's cache does not notice a change to this file: touch the kernels that use it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import tempfile
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LONG_COPY = 1 << 18
"""Bytes from which a copy lets other threads run. Getting the GIL back can take milliseconds."""
_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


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


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy. A constant `count` becomes a few moves."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


def _loader(kind: Any) -> Any:
    @intrinsic
    def load(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = context.get_value_type(kind).as_pointer()
            return builder.load(builder.inttoptr(args[0], pointer), align=1)

        return kind(types.int64), build

    return load


# Each reads one number at an address.
load_int64, load_float32, load_float64 = map(_loader, (types.int64, types.float32, types.float64))


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Any address is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        call = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(call, [builder.inttoptr(args[0], _BYTES), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(types.int64), build
