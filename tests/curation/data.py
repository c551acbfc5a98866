"""Numbered steps in episodes, and the samplers and storages that choosing rows must suit."""

import pytest
import torch

import tensorreplay as tr
from tests.helpers import numbered

SAMPLERS = {
    "uniform": tr.RandomSampler,
    "epochs": tr.SamplerWithoutReplacement,
    "prioritized": lambda: tr.PrioritizedSampler(10_000, 1.0, 1.0),
    "slices": lambda: tr.SliceSampler(slice_len=2, traj_key="episode"),
    "slice_epochs": lambda: tr.SliceSamplerWithoutReplacement(slice_len=2, traj_key="episode"),
    "prioritized_slices": lambda: tr.PrioritizedSliceSampler(
        10_000, 1.0, 1.0, slice_len=2, traj_key="episode"
    ),
    "fifo": tr.FIFOSampler,
}
STORAGES = {
    "tensor": tr.LazyTensorStorage,
    "memmap": tr.LazyMemmapStorage,
    "stack": tr.LazyStackStorage,
    "packed": lambda size: tr.LazyTensorStorage(size, compress=["obs"]),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS)
every_storage = pytest.mark.parametrize("storage", STORAGES)


def episodes(serial, length=5):
    """Steps whose reward is their serial number, in episodes of one length."""
    serial = torch.as_tensor(serial)
    steps = numbered(serial, episode=serial // length)
    steps["next", "reward"] = serial[..., None].float()
    steps["next", "done"] = steps["next", "terminated"] = (serial % length == length - 1)[..., None]
    return steps


def made(size=40, fill=40, sampler="uniform", storage="tensor", **options):
    parts = {"storage": STORAGES[storage](size), "sampler": SAMPLERS[sampler]()}
    rb = tr.TensorDictReplayBuffer(**parts, **options)
    if fill:
        rb.extend(episodes(range(fill)))
    return rb


def drawn(rb, times=120, size=4):
    """The serial numbers that many batches hold."""
    found = set()
    for _ in range(times):
        if rb.can_sample(size) or rb.can_sample(size := 2):
            found.update(rb.sample(size)["serial"].reshape(-1).tolist())
    return found
