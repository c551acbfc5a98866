"""Every use of a private tensordict or torch name, each with a public fallback.

The private routes are several times faster. Each is tried once at import, and the public one
takes its place if a release has changed it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
)
from torch.utils import _pytree as pytree

__all__ = [
    "SPARSE",
    "copy_all",
    "entries",
    "frame_of",
    "get_entry",
    "is_tensordict",
    "is_zero_tensor",
    "jagged_maker",
    "jagged_values",
    "lazy_stack",
    "make_guard",
    "make_tensordict",
    "non_tensor_stack",
    "non_tensor_values",
    "one_level",
    "public_jagged",
    "pytree",
    "set_entry",
    "set_flat_entries",
    "set_nested_entries",
    "sparse_parts",
    "tensorclass_fields",
    "undispatched_empty",
    "untraced",
    "without_dispatch",
]

Names = Sequence[str | None] | None
Guard = Callable[[Sequence[Any]], bool]
SPARSE = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
"""The dense tensors that each sparse layout is made of."""
_new, _set = object.__new__, object.__setattr__
_form = operator.attrgetter("layout", "is_nested")


def public_tensordict(
    source: dict[str, Any], batch_size: torch.Size, device: torch.device | None, names: Names = None
) -> TensorDict:
    """Return a TensorDict of `source`, whose values already fit `batch_size` and `device`."""
    return TensorDict(source, batch_size, device=device, names=names)


def private_tensordict(
    source: dict[str, Any], batch_size: torch.Size, device: torch.device | None, names: Names = None
) -> TensorDict:
    made = _new(TensorDict)
    made._tensordict = source
    made._device = device
    made._batch_size = batch_size
    made._td_dim_names = names
    return made


def public_entries(data: TensorDict) -> dict[str, Any]:
    """Return a plain TensorDict's top-level entries, for reading only."""
    return {key: data.get(key) for key in data.keys()}  # noqa: SIM118


def public_lazy_stack(parts: Sequence[TensorDictBase]) -> LazyStackedTensorDict:
    """Stack TensorDicts of one batch size and device lazily, along a new first dimension."""
    return LazyStackedTensorDict(*parts)


def private_lazy_stack(parts: Sequence[TensorDictBase]) -> LazyStackedTensorDict:
    return LazyStackedTensorDict._new_lazy_unsafe(*parts)


def public_non_tensor_stack(values: Sequence[Any], device: torch.device | None) -> NonTensorStack:
    """Return a stack with a member of its own for each of one or more values."""
    return NonTensorStack(*(NonTensorData(value, batch_size=(), device=device) for value in values))


def private_non_tensor_stack(values: Sequence[Any], device: torch.device | None) -> NonTensorStack:
    members, size = [], torch.Size(())
    for value in values:
        inner: Any = _new(TensorDict)
        inner._tensordict = {}
        inner._device = device
        inner._batch_size = size
        inner._td_dim_names = None
        member = _new(NonTensorData)
        fields = {"data": value, "_metadata": None, "_is_non_tensor": True}
        _set(member, "_tensordict", inner)
        _set(member, "_non_tensordict", fields)
        _set(member, "_is_initialized", True)
        members.append(member)
    stack: Any = _new(NonTensorStack)
    stack._is_locked = stack._hook_out = stack._hook_in = None
    stack.stack_dim, stack._batch_size, stack.tensordicts = 0, torch.Size((len(members),)), members
    return stack


def public_non_tensor_values(members: Sequence[Any]) -> list[Any]:
    """Return the value of each of some `NonTensorData`."""
    return [member.data for member in members]


def private_non_tensor_values(members: Sequence[Any]) -> list[Any]:
    values = [member._non_tensordict.get("data") for member in members]
    # Anything else may be a wrapper in shared memory, which `data` takes off.
    return values if set(map(type, values)) <= {str} else public_non_tensor_values(members)


def public_frame(data: TensorDict) -> tuple[torch.Size, torch.device | None, Names]:
    """Return a plain TensorDict's batch size and device, and its names if it may have any."""
    return data.batch_size, data.device, data.names if any(data.names) else None


def _form_of(leaf: torch.Tensor, lead: int, time: int) -> tuple[list[int | None], list[int | None]]:
    """Return the sizes and strides to check: not the length in `time`, nor the lanes' stride."""
    sizes, strides = list[int | None](leaf.shape), list[int | None](leaf.stride())
    for dim in range(lead, leaf.ndim):
        strides[dim] = None if sizes[dim] == 1 else strides[dim]
    if lead:
        sizes[time] = None
    if lead == 2:
        strides[1 - time] = None
    return sizes, strides


def public_guard(leaves: Sequence[torch.Tensor], lead: int = 0, time: int = 0) -> Guard:
    """Return a test that other leaves lie in memory just as these do, but for their length."""

    def describe(values: Sequence[Any]) -> list[Any]:
        return [
            type(leaf) is torch.Tensor
            and _form(leaf) == (torch.strided, False)
            and leaf.ndim >= lead
            and (leaf.dtype, _form_of(leaf, lead, time), leaf.device, leaf.is_conj(), leaf.is_neg())
            for leaf in values
        ]

    expected = describe(leaves)
    return lambda values: describe(values) == expected


def private_guard(leaves: Sequence[torch.Tensor], lead: int = 0, time: int = 0) -> Guard:
    """It fails if one tensor is there twice."""
    from torch._C._dynamo.guards import TensorGuards

    sizes: list[Any] = [_form_of(leaf, lead, time)[0] for leaf in leaves]
    strides: list[Any] = [_form_of(leaf, lead, time)[1] for leaf in leaves]
    check = TensorGuards(*leaves, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

    def guard(values: Sequence[Any]) -> bool:
        try:
            for value in values:
                if value.is_nested:  # On which TensorGuards aborts the process.
                    return False
            return check(*values)
        except AttributeError:
            return False

    return guard


def _holds(probe: Callable[[], bool]) -> bool:
    try:
        return probe()
    except Exception:
        return False


def _tensordict_holds() -> bool:
    size = torch.Size([2])
    ours, theirs = private_tensordict({}, size, None), public_tensordict({}, size, None)
    return vars(ours) == vars(theirs) and type(theirs._tensordict) is dict


def _lazy_stack_holds() -> bool:
    parts = [TensorDict()]
    return vars(private_lazy_stack(parts)).keys() == vars(public_lazy_stack(parts)).keys()


def _non_tensor_holds() -> bool:
    def state(stack: Any) -> Any:
        (member,) = stack.tensordicts
        inner = vars(member._tensordict)
        return vars(stack) | {"tensordicts": vars(member) | {"_tensordict": inner}}

    ours, theirs = private_non_tensor_stack(["a"], None), public_non_tensor_stack(["a"], None)
    return state(ours) == state(theirs) and private_non_tensor_values(theirs.tensordicts) == ["a"]


def _guard_holds() -> bool:
    leaf = torch.zeros(2, 2, device="cpu")
    guard = private_guard([leaf])
    others = (leaf.T, leaf[:1], leaf.int(), leaf.to("meta"), leaf._neg_view())
    free = private_guard([leaf], 1)([leaf[:1]])
    return free and guard([leaf.clone()]) and not any(guard([other]) for other in others)


_PLAIN = _holds(_tensordict_holds)
make_tensordict = private_tensordict if _PLAIN else public_tensordict
entries: Callable[[Any], dict[str, Any]] = (
    operator.attrgetter("_tensordict") if _PLAIN else public_entries
)
lazy_stack = private_lazy_stack if _holds(_lazy_stack_holds) else public_lazy_stack
_NON_TENSOR = _holds(_non_tensor_holds)
non_tensor_stack = private_non_tensor_stack if _NON_TENSOR else public_non_tensor_stack
non_tensor_values = private_non_tensor_values if _NON_TENSOR else public_non_tensor_values
private_frame = operator.attrgetter("_batch_size", "_device", "_td_dim_names")
frame_of = private_frame if _PLAIN else public_frame
make_guard = private_guard if _holds(_guard_holds) else public_guard


def is_tensordict(value: Any) -> bool:
    """Like `isinstance`, which is slow for an abstract class."""
    return type(value) is TensorDict or isinstance(value, TensorDictBase)


def get_entry(data: Any, key: Any) -> Any:
    """Return an entry of a TensorDict of any kind, or of a dict, or None."""
    if _PLAIN and type(data) is TensorDict and type(key) is str:
        return data._tensordict.get(key)
    if type(data) is dict and type(key) is tuple and key not in data:
        inner = data.get(key[0])
        nested = len(key) > 1 and (type(inner) is dict or is_tensordict(inner))
        return get_entry(inner, key[1:]) if nested else inner if len(key) == 1 else None
    return data.get(key, None)


def set_entry(data: Any, key: str, value: Any) -> None:
    """Set a value that already fits, in an unlocked TensorDict of any kind."""
    if _PLAIN and type(data) is TensorDict:
        data._tensordict[key] = value
    else:
        data.set(key, value)


def set_flat_entries(data: Any, values: dict[str, torch.Tensor]) -> bool:
    """Set one value per row in a new TensorDict of one dimension. False for any other data."""
    flat = _PLAIN and type(data) is TensorDict and len(data._batch_size) == 1
    if flat:
        data._tensordict.update(values)
    return flat


def set_nested_entries(data: Any, values: dict[Any, Any]) -> bool:
    """Like `set_flat_entries`, for any keys. A tuple is stacked along a new last dimension."""
    if not (_PLAIN and type(data) is TensorDict and len(data._batch_size) == 1):
        return False
    source, size = data._tensordict, data._batch_size
    for key, value in values.items():
        if type(value) is tuple:
            value = value[0].unsqueeze(-1) if len(value) == 1 else torch.stack(value, -1)
        holder: Any = source.get(key[0]) if type(key) is tuple and len(key) == 2 else None
        if type(key) is str:
            source[key] = value
        elif type(holder) is TensorDict and holder._batch_size == size and type(key[1]) is str:
            holder._tensordict[key[1]] = value
        else:
            data.set(key, value)
    return True


def tensorclass_fields(data: Any) -> Any:
    """Return the TensorDict inside a tensorclass."""
    fields = getattr(data, "_tensordict", None)
    return data.to_tensordict(retain_none=False) if fields is None else fields


def public_copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each of one or more sources to its target."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_all = getattr(torch, "_foreach_copy_", public_copy_all)
"""On a GPU, dense tensors of one dtype take one launch in all."""


def edit_count(tensor: torch.Tensor) -> int | None:
    """Return a number that each edit in place raises, or None if torch keeps none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is one of autograd's zeros, which have a shape and no memory."""
    test = getattr(tensor, "_is_zerotensor", None)
    return not tensor.data_ptr() if test is None else bool(test())


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that a sparse one is made of, and none for any other.

    The fallback adds up the repeated entries of an uncoalesced one.
    """
    if tensor.layout not in SPARSE or tensor.is_nested:
        return []
    tensor = tensor.detach()
    if tensor.is_sparse and hasattr(tensor, "_indices") and hasattr(tensor, "_values"):
        return [tensor._indices(), tensor._values()]
    tensor = tensor.coalesce() if tensor.is_sparse else tensor
    return [getattr(tensor, name)() for name in SPARSE[tensor.layout]]


def one_level(value: Any) -> tuple[list[Any], Any]:
    """Return a container's children, none for a leaf, and the spec that rebuilds it."""
    visits = iter([False])
    children, spec = pytree.tree_flatten(value, is_leaf=lambda _: next(visits, True))
    return ([] if spec.is_leaf() else children), spec


def without_dispatch() -> Any:
    """Return a context in which TensorDict modules take a tensor as it is, not as an input key."""
    from tensordict.nn import utils

    switch = getattr(utils, "_set_dispatch_td_nn_modules", None)
    return contextlib.nullcontext() if switch is None else switch(False)


def public_untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` such that `torch.compile` runs it, and all that it calls, as it is."""
    return torch.compiler.disable(function)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `public_untraced`, by marks on the function itself, so that a call costs no more."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return public_untraced(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


@functools.cache
def undispatched_empty() -> Any:
    """Return the allocator of torch's compiled code, of (shape, strides, dtype), if it works."""
    try:
        guards: Any = torch._C._dynamo.guards
        empty = guards._empty_strided_cpu
        made = empty((2, 3), (3, 1), torch.int16)
    except (AttributeError, TypeError, RuntimeError):
        return None
    sound = type(made) is torch.Tensor and made.is_cpu and made.is_contiguous()
    return empty if sound and (made.shape, made.dtype) == ((2, 3), torch.int16) else None


def public_jagged(
    values: torch.Tensor, offsets: torch.Tensor, extremes: tuple[int, int] | None
) -> torch.Tensor:
    """Return a jagged tensor. `extremes` are its shortest and longest rows' lengths, if known."""
    low, high = extremes or (None, None)
    return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=low, max_seqlen=high)


def private_jagged(
    values: torch.Tensor, offsets: torch.Tensor, extremes: tuple[int, int] | None
) -> torch.Tensor:
    """It is no view of `values` to autograd."""
    from torch.nested._internal.nested_tensor import NestedTensor

    sizes = zip(("min_seqlen", "max_seqlen"), extremes or (), strict=False)
    cache = {name: torch.empty(size, 0, device="cpu") for name, size in sizes}
    return NestedTensor(values, offsets, _metadata_cache=cache)


@functools.cache
def jagged_maker() -> Callable[[torch.Tensor, torch.Tensor, tuple[int, int] | None], torch.Tensor]:
    """Return the faster of those two that works. It is tried on first use, as that takes time."""

    def holds() -> bool:
        values = torch.arange(3, device="cpu")
        made = private_jagged(values, torch.tensor([0, 1, 3], device="cpu"), (1, 2))
        return torch.nested.to_padded_tensor(made, 9).tolist() == [[0, 9], [1, 2]]

    return private_jagged if _holds(holds) else public_jagged


def jagged_values(leaf: torch.Tensor) -> torch.Tensor:
    """Return `leaf.values()`, without the dispatch unless autograd needs that."""
    values = getattr(leaf, "_values", None)
    return values if type(values) is torch.Tensor and not leaf.requires_grad else leaf.values()
