"""The usual work on a device, for the rows that time it and those that count its launches."""

import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

import tensorreplay
from benchmarks.harness.rows import Call, Size
from benchmarks.usual import BATCH_SIZE, prioritized_buffer, steps, uniform_buffer

ENVIRONMENTS = 128
STEPS_A_WRITE = 4
N_STEPS, GAMMA, SLICE_LEN = 3, 0.99, 8


def _writes(device: str, *shape: int) -> Iterator[TensorDict]:
    rows = steps(16 * torch.Size(shape).numel()).reshape(16, *shape)
    return itertools.cycle([each.clone().to(device) for each in rows.unbind(0)])


def _updating(buffer: Any, device: str) -> Call:
    errors = torch.rand(BATCH_SIZE, device=device)
    return lambda: buffer.update_tensordict_priority(buffer.sample().set("td_error", errors))


def sample(lib: ModuleType, size: Size, device: str) -> Call:
    return uniform_buffer(lib, size.rows(), device=device).sample


def sample_and_update(lib: ModuleType, size: Size, device: str) -> Call:
    return _updating(prioritized_buffer(lib, size.rows(), device=device), device)


def write_sample_and_update(lib: ModuleType, size: Size, device: str) -> Call:
    buffer = prioritized_buffer(lib, size.rows(), device=device)
    writes, learn = _writes(device, 64), _updating(buffer, device)
    return lambda: (buffer.extend(next(writes)), learn())


def write_host_rows(lib: ModuleType, size: Size, device: str) -> Call:
    buffer, writes = uniform_buffer(lib, size.rows(), device=device), _writes("cpu", 64)
    return lambda: buffer.extend(next(writes))


def _fed(buffer: Any, lib: ModuleType, device: str) -> Any:
    move = lib.ToDevice(device) if lib is tensorreplay else lambda batch: batch.to(device)
    return buffer.append_transform(move)


def feed(lib: ModuleType, size: Size, device: str) -> Call:
    return _fed(uniform_buffer(lib, size.rows()), lib, device).sample


def feed_and_update(lib: ModuleType, size: Size, device: str) -> Call:
    """Rows and priorities are on the host, and the errors on the device."""
    return _updating(_fed(prioritized_buffer(lib, size.rows()), lib, device), device)


def _on_lanes(lib: ModuleType, size: Size, device: str, **parts: Any) -> Call:
    """Write a few steps of every environment to a full ring, then sample."""
    length = size.pick(8_000, small=32)
    storage = lib.LazyTensorStorage(ENVIRONMENTS * length, ndim=2, device=device)
    buffer = lib.TensorDictReplayBuffer(storage=storage, **{"batch_size": BATCH_SIZE, **parts})
    history = steps(ENVIRONMENTS * length).reshape(ENVIRONMENTS, length).to(device)
    buffer.extend(history)
    writes = itertools.cycle([each.clone() for each in history.split(STEPS_A_WRITE, dim=1)])
    return lambda: (buffer.extend(next(writes)), buffer.sample())


def lanes_n_step(lib: ModuleType, size: Size, device: str) -> Call:
    """TorchRL sums the rewards as it writes, with its `MultiStepTransform`."""
    if lib is tensorreplay:
        return _on_lanes(lib, size, device, views=[lib.NStep(n=N_STEPS, gamma=GAMMA)])
    from torchrl.envs.transforms import MultiStepTransform

    return _on_lanes(lib, size, device, transform=MultiStepTransform(N_STEPS, GAMMA))


def lanes_sequences(lib: ModuleType, size: Size, device: str) -> Call:
    unit = lib.Sequence(SLICE_LEN)
    return _on_lanes(lib, size, device, sample_unit=unit, batch_size=BATCH_SIZE // SLICE_LEN)


def lanes_slices(lib: ModuleType, size: Size, device: str) -> Call:
    return _on_lanes(lib, size, device, sampler=lib.SliceSampler(slice_len=SLICE_LEN))


WORK = (
    sample,
    sample_and_update,
    write_sample_and_update,
    write_host_rows,
    feed,
    feed_and_update,
    lanes_n_step,
    lanes_sequences,
    lanes_slices,
)
