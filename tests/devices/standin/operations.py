"""Runs the stand-in's operations with the CPU's kernels, under CUDA's rules."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from tests.devices.standin import liberties
from tests.devices.standin.timeline import TIMELINE

NAME = "standin"

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# CUDA waits in these: the host needs a value, or the size of the result.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc", "isin"),
    *("_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive"),
}
# It waits in these if the named argument is a tensor on the device, whose value it reads...
_READ_BY_HOST = {"masked_fill_": "value", "index_fill_": "value", "normal": "std"}
# ...and in these if it is a scalar tensor on the host, which it copies.
_SENT_BY_HOST = {"where": ("condition", "self", "other"), **dict.fromkeys(_INDEXING, ("values",))}


def on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value)


@functools.cache
def _signature(operator: Any) -> tuple[str, list[str], list[str], list[str]]:
    """Return an operator's name, and those of all, of the written and of the tensor arguments."""
    arguments = operator._schema.arguments
    return (
        operator.overloadpacket.__name__,
        [each.name for each in arguments],
        [each.name for each in arguments if each.alias_info and each.alias_info.is_write],
        [each.name for each in arguments if str(each.type) == "Tensor"],
    )


def _seen_by_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu else torch.ops.standin.across.default(tensor)


def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Copy to, from or within the device."""
    for tensor in (target, *filter(on_device, [source])):
        if tensor.dtype is torch.float64:  # Apple's GPUs cannot widen even on the way to the host.
            torch.empty(0, dtype=tensor.dtype, device=NAME)
    _seen_by_host(target).copy_(_seen_by_host(source))
    if not target.numel():
        return target
    if on_device(source) and on_device(target):
        TIMELINE.enqueue("launched", "copy_", [source], [target])
        return target
    host = source if source.is_cpu else target
    TIMELINE.enqueue("copied", "copy_", filter(on_device, [source]), filter(on_device, [target]))
    if not non_blocking or (host is target and not host.is_pinned()):
        TIMELINE.wait("copy_")
    elif host is target:
        TIMELINE.download(target)
    else:
        # Torch gathers scattered elements into a temporary, which is not pinned.
        dense = source.is_contiguous() or source.stride() == target.stride()
        if source.is_pinned() and dense and source.shape == target.shape:
            TIMELINE.upload(source)
        else:
            TIMELINE.note("pageable", "copy_")
    return target


def copy_each(
    targets: list[torch.Tensor], sources: list[torch.Tensor], non_blocking: bool = False
) -> None:
    """Copy in one launch where CUDA can: within the device, from and to dense tensors alike."""
    pairs = list(zip(targets, sources, strict=True))
    fused = len({(t.dtype, s.dtype) for t, s in pairs}) == 1 and all(
        on_device(t)
        and on_device(s)
        and t.shape == s.shape
        and t.is_contiguous()
        and s.is_contiguous()
        for t, s in pairs
    )
    if fused:
        return run(torch.ops.aten._foreach_copy_.default, targets, sources)
    for target, source in pairs:
        target.copy_(source, non_blocking)
    return None


def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Check, count and compute any operation that the C++ side does not have."""
    name, names, outputs, tensors = _signature(operator)
    if name == "record_stream":
        return None
    given = dict(zip(names, args, strict=False)) | kwargs
    _check_devices(name, given)
    # A number that torch had wrapped in a tensor arrives bare, which only some overloads accept.
    if any(isinstance(given[key], int | float) for key in tensors):
        operator = getattr(torch, name, operator.overloadpacket)
    written = [t for key in outputs for t in _leaves(given[key]) if on_device(t)]
    result = _compute(operator, name, given, len(args), written)
    if TIMELINE.listeners:
        _count(name, given, written + [t for t in _leaves(result) if on_device(t)])
    return result


def _check_devices(name: str, given: dict[str, Any]) -> None:
    if name in _INDEXING:
        if not on_device(given["self"]):
            raise RuntimeError("indices should be on the cpu or on the indexed tensor's device")
        given = {key: value for key, value in given.items() if key != "indices"}
    for key, value in given.items():
        for leaf in _leaves(value):
            if _on_host(leaf) and (leaf.dim() or key in ("out", "index", "tensors")):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {key} of {name} is on "
                    f"the cpu and others are on {NAME}:0"
                )
            if isinstance(leaf, torch.Generator) and leaf.device.type != NAME:
                raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")


def _count(name: str, given: dict[str, Any], written: list[torch.Tensor]) -> None:
    indices = (
        [index for index in given["indices"] if index is not None] if name in _INDEXING else []
    )
    for value in (*indices, *map(given.get, _SENT_BY_HOST.get(name, ()))):
        if _on_host(value):
            TIMELINE.enqueue("copied", name, [], [])
            TIMELINE.wait(name)
    TIMELINE.enqueue("launched", name, filter(on_device, _leaves(list(given.values()))), written)
    if (
        name in WAITING
        or any(on_device(index) and index.dtype in (torch.bool, torch.uint8) for index in indices)
        or on_device(given.get(_READ_BY_HOST.get(name, "")))
        or (name == "repeat_interleave" and given.get("output_size") is None)
    ):
        TIMELINE.wait(name)


def _compute(
    operator: Any, name: str, given: dict[str, Any], positional: int, written: list[torch.Tensor]
) -> Any:
    originals: dict[int, torch.Tensor] = {}
    generators: list[tuple[torch.Generator, torch.Generator]] = []

    def lower(value: Any) -> Any:
        if on_device(value):
            # An empty output is one that the kernel will size, which a borrowed view cannot be.
            unsized = not value.numel() and any(value is tensor for tensor in written)
            lowered = (
                value.new_empty(value.shape, device="cpu") if unsized else _seen_by_host(value)
            )
            originals[id(lowered)] = value
            return lowered
        if isinstance(value, torch.Generator):
            generators.append((value, torch.Generator().set_state(value.get_state())))
            return generators[-1][1]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            if value.dtype is torch.float64:
                torch.empty(0, dtype=value.dtype, device=NAME)
            return torch.ops.standin.across.default(value)
        original = originals[id(value)]
        if original.shape != value.shape:
            _seen_by_host(original.resize_(value.shape)).copy_(value.clone())
        return original

    lowered = {key: _map(lower, value) for key, value in given.items()}
    scan = (
        name in ("cumsum", "cumsum_") and given["self"].is_floating_point() and given["self"].dim()
    )
    terms = lowered["self"].clone() if scan else None
    arguments = list((lowered | liberties.rearranged(name, lowered)).items())
    try:
        result = operator(*dict(arguments[:positional]).values(), **dict(arguments[positional:]))
    except (IndexError, RuntimeError) as error:
        if re.search("index.* out of (bounds|range)", str(error)):
            raise SystemError(f"A device-side assert, which ends a CUDA process: {error}") from None
        raise
    if scan:
        result.copy_(liberties.scanned(terms.to(result.dtype), given["dim"]))
    for generator, used in generators:
        generator.set_state(used.get_state())
    return _map(lift, result)
