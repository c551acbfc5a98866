"""Have Numba pass the episode table by address.

As a tuple it would be some ninety arguments of every call, which compile slowly.
"""

from __future__ import annotations

from typing import Any

from numba import typeof, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from tensorreplay.kernels.episodes.table import Table


class TableType(types.Type):
    """A pointer to a tuple of `arrays`, which lives for one call from Python."""

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays
        super().__init__(f"Table({arrays})")


@typeof_impl.register(Table)
def _type_of(table: Table, context: Any) -> TableType:
    return TableType(typeof(tuple(table)))


@register_model(TableType)
class _Pointer(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: TableType) -> None:
        super().__init__(manager, kind, manager.lookup(kind.arrays).get_value_type().as_pointer())


@unbox(TableType)
def _unbox(kind: TableType, table: Any, call: Any) -> Any:
    arrays = call.unbox(kind.arrays, table)
    address = cgutils.alloca_once_value(call.builder, arrays.value)
    return NativeValue(address, arrays.is_error, arrays.cleanup)


@infer_getattr
class _Fields(AttributeTemplate):
    key = TableType

    def generic_resolve(self, kind: TableType, name: str) -> Any:
        return kind.arrays[Table._fields.index(name)]


@lower_getattr_generic(TableType)
def _field(context: Any, builder: Any, kind: TableType, address: Any, name: str) -> Any:
    array = builder.load(cgutils.gep_inbounds(builder, address, 0, Table._fields.index(name)))
    array.set_metadata("invariant.load", builder.module.add_metadata([]))
    return array
