"""Raw access to memory for kernels, each operation as machine code and as Python."""

from __future__ import annotations

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tensorreplay.kernels.cpu.jit import primitive

_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


@primitive(lambda target, source, count: ctypes.memmove(int(target), int(source), int(count)))
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy. A constant `count` becomes a few moves."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


def _loader(kind: Any, c_type: Any) -> Any:
    @primitive(lambda address: c_type.from_address(int(address)).value)
    def load(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = context.get_value_type(kind).as_pointer()
            return builder.load(builder.inttoptr(args[0], pointer), align=1)

        return kind(types.int64), build

    return load


# Each reads one number at an address.
load_int64 = _loader(types.int64, ctypes.c_int64)
load_float32 = _loader(types.float32, ctypes.c_float)
load_float64 = _loader(types.float64, ctypes.c_double)


@primitive(
    lambda address, value: setattr(ctypes.c_float.from_address(int(address)), "value", value)
)
def store_float32(typing: Any, address: Any, value: Any) -> Any:
    """Write one number at an address."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, types.float32), build


@primitive(lambda address: None)
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Any address is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        call = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(call, [builder.inttoptr(args[0], _BYTES), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(types.int64), build
