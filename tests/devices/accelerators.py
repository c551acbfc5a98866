"""One way to run and count work on the stand-in, on CUDA and on Apple's GPUs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import SkipTest

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.devices import standin
from tests.devices.counts import Counts, place


class StandIn:
    """The stand-in accelerator. Making one installs it in this process."""

    real = False

    def __init__(self) -> None:
        if standin.building.COMPILER is None:
            raise SkipTest("the stand-in accelerator needs a C++ compiler, on Linux or macOS")
        self._refusing = standin.install()
        self.device = torch.device(standin.NAME, 0)

    @property
    def has_float64(self) -> bool:
        return not self._refusing.value

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Count what all threads ask of the device within the block."""
        timeline = standin.TIMELINE
        timeline.listeners = [*timeline.listeners, counts := Counts()]
        try:
            yield counts
        finally:
            timeline.observe(b"query", -1, -1)
            timeline.listeners = [other for other in timeline.listeners if other is not counts]

    @contextmanager
    def without_float64(self) -> Iterator[None]:
        """Raise TypeError for any float64 on the device, as Apple's GPUs do."""
        before, self._refusing.value = self._refusing.value, True
        try:
            yield
        finally:
            self._refusing.value = before


class Hardware:
    """A real GPU. Only this thread's launches are counted, and only CUDA reports all waits."""

    real = True

    def __init__(self, name: str) -> None:
        if not torch.get_device_module(name).is_available():
            raise RuntimeError(f"This machine, or this build of torch, has no {name} device")
        self.device = torch.device(name, 0)
        self.has_float64 = name != "mps"

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        counts = Counts()
        cuda = self.device.type == "cuda"
        with _reported_waits(counts, cuda), Dispatches(counts, self.device, infer_waits=not cuda):
            yield counts

    @contextmanager
    def without_float64(self) -> Iterator[None]:
        if self.has_float64:
            raise SkipTest(f"{self.device.type} cannot refuse float64")
        yield


class Dispatches(TorchDispatchMode):
    """Counts each operation on a device as one launch or copy, except views and allocations."""

    def __init__(self, counts: Counts, device: torch.device, infer_waits: bool) -> None:
        super().__init__()
        self.counts, self.device, self.infer_waits = counts, device, infer_waits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name = func.overloadpacket.__name__
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        sides = {tensor.device.type for tensor in tensors}
        free = func.is_view or "empty" in name or name in ("_unsafe_view", "record_stream", "set_")
        if free or self.device.type not in sides:
            return result
        crossing = name in ("copy_", "_to_copy") and len(sides) > 1
        (self.counts.copied if crossing else self.counts.launched).append(place(name))
        blocking = crossing and not (kwargs.get("non_blocking") or any(args[2:]))
        if self.infer_waits and (blocking or name in standin.operations.WAITING):
            self.counts.waited.append(place(name))
        return result


@contextmanager
def _reported_waits(counts: Counts, cuda: bool) -> Iterator[None]:
    """Count the waits that CUDA's debug mode warns of."""
    if not cuda:
        yield
        return

    def show(message: Warning | str, *details: Any) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            counts.waited.append(place("synchronize"))

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


NAMES = ("standin", "cuda", "mps")


def accelerator_named(name: str) -> StandIn | Hardware:
    """Return one of `NAMES`. Raises `unittest.SkipTest` if the stand-in cannot be built."""
    return StandIn() if name == "standin" else Hardware(name)
