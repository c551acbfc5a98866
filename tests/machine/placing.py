"""The accelerator of a run, and the arguments that arrive on it."""

import contextlib
from contextvars import ContextVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack

ACCELERATOR = ContextVar("accelerator", default=None)
PLACES = {"on_device", "to_device"}
"""The words that need one: rows lie on it, or lie on the host and are sent to it when sampled."""


@contextlib.contextmanager
def using(accelerator, *, float64=True):
    """Run programs with this accelerator, on a stream that the buffer's threads do not start on."""
    token = ACCELERATOR.set(accelerator)
    try:
        with contextlib.ExitStack() as stack:
            if not float64:
                stack.enter_context(accelerator.without_float64())
            if accelerator.device.type != "mps":  # It has one stream.
                stack.enter_context(torch.Stream(accelerator.device))
            yield
    finally:
        ACCELERATOR.reset(token)


def device():
    assert ACCELERATOR.get(), "this configuration needs --accelerator"
    return ACCELERATOR.get().device


def flags():
    """Return what the long run needs to replay a program in the same place."""
    if (accelerator := ACCELERATOR.get()) is None:
        return ""
    return f" --accelerator {accelerator.device.type}" + " --no-float64" * (
        not accelerator.has_float64
    )


@contextlib.contextmanager
def safely():
    """Fail a block whose copies or streams would be unsafe on some real device."""
    if (accelerator := ACCELERATOR.get()) is None or accelerator.real:
        yield
        return
    with accelerator.counting() as counts:
        yield
    assert not counts.pageable, f"non-blocking copies from pageable memory: {counts.pageable[:3]}"
    assert not counts.races, f"races: {counts.races[:3]}"


def sent(value, dice):
    """Return an argument on the host, on the accelerator or, if it has several tensors, on both."""
    if ACCELERATOR.get() is None:
        return value
    moved = {}  # One tensor under two keys stays one.

    def send(value, share):
        if isinstance(value, torch.Tensor):
            possible = value.dtype != torch.float64 or ACCELERATOR.get().has_float64
            if not possible or dice.random() >= share:
                return value
            return moved.setdefault(id(value), value.to(device()))
        if isinstance(value, LazyStackedTensorDict):
            return lazy_stack(send(list(value.tensordicts), share), value.stack_dim)
        if isinstance(value, TensorDict):
            return TensorDict(send(dict(value.items()), share), value.batch_size)
        if isinstance(value, dict):
            return {key: send(each, share) for key, each in value.items()}
        if type(value) in (list, tuple):  # Torch cannot stack rows from both sides.
            share = dice.random() < share
            return type(value)(send(each, share) for each in value)
        return value

    return send(value, dice.choice([0, 0, 0.5, 1, 1]))


def array_of(value):
    """Return a tensor from any device, or anything else that NumPy takes, as an array."""
    return np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
