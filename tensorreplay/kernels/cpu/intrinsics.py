"""Raw memory access for kernels, by integer address.

Numba's cache does not notice a change to this file: touch the kernels that use it.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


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
