"""Signatures for what hands its arguments on to a buffer in an actor, which may take more."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypedDict, TypeVar

import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.buffers.options import BufferOptions

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class SampleOptions(TypedDict, total=False):
    """The arguments of `sample` that are for the buffer itself."""

    out: None
    keys: Iterable[Any] | None


class EvaluationOptions(TypedDict, total=False):
    """Those of `evaluation_sample`, where `p` is for an ensemble."""

    generator: torch.Generator | None
    p: Any


class RayOptions(BufferOptions, total=False):
    """The arguments of a buffer on Ray, unless it is given a `replay_buffer_cls`."""

    ray_init_config: dict[str, Any] | None
    remote_config: Any


def shown_as(method: Callable[..., Any]) -> Callable[[F], F]:
    """Give a function the signature of `method` for `help`."""

    def decorate(function: F) -> F:
        vars(function)["__signature__"] = inspect.signature(method)
        return function

    return decorate


def like(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[[Callable[..., Any]], Callable[Concatenate[Any, P], R]]:
    """Do that for type checkers too."""
    return shown_as(method)


def with_buffer_options(constructor: F) -> F:
    """Have `help` list a buffer's arguments before the constructor's last `**kwargs`."""
    whole = inspect.signature(constructor)
    *own, rest = whole.parameters.values()
    hidden = {*whole.parameters, "pin_memory", "service_backend", "service_backend_options"}
    more = [p for p in inspect.signature(ReplayBuffer).parameters.values() if p.name not in hidden]
    vars(constructor)["__signature__"] = whole.replace(parameters=[*own, *more, rest])
    return constructor
