"""Rows on another device give the batches that rows on the CPU give.

Torch's lazy device holds real values and does not mix with the CPU, so it stands in for a GPU.
"""

import functools

import pytest
import torch
from torch._lazy import ts_backend

import tensorreplay as tr
from tensorreplay.kernels import portable
from tests.helpers import assert_same
from tests.trajectories.data import episodes, in_order, reached

start_lazy_device = functools.cache(ts_backend.init)
PARTS = {
    "slices": lambda: {"sampler": tr.SliceSampler(slice_len=3, fragmented=True)},
    "padded epochs": lambda: {
        "sampler": tr.SliceSamplerWithoutReplacement(
            slice_len=3, strict_length=False, output_layout="batch_time"
        )
    },
    "prioritized slices, hindsight, n-step": lambda: {
        "sampler": tr.PrioritizedSliceSampler(99, 1, 1, slice_len=3),
        "views": [tr.Hindsight(reached, her_ratio=0.5), tr.NStep(2, 0.5)],
    },
    "sequences, hindsight, n-step": lambda: {
        "sampler": in_order(),
        "views": [tr.Sequence(2, burn_in=1), tr.Hindsight(reached), tr.NStep(2, 0.5)],
    },
}


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=pytest.mark.cuda)])
def other_device(request, monkeypatch):
    if request.param == "lazy":
        start_lazy_device()
        # Its tensors have no address, and cannot be viewed as another dtype.
        monkeypatch.setattr(portable, "_span", lambda tensor: (0, 0))
        monkeypatch.setattr(portable, "_bits", lambda tensor: tensor)
    return request.param


def train(parts, device, lanes):
    torch.manual_seed(0)
    storage = tr.LazyTensorStorage(10 * lanes, ndim=lanes, device=device)
    rb, batches = tr.TensorDictReplayBuffer(storage=storage, **PARTS[parts]()), []
    for first in (0, 20):
        data = episodes(5, 2, first=first)
        rb.extend(data if lanes == 1 else torch.stack([data, episodes(3, 4, first=first + 10)]))
        batches.append(rb.sample(6))
        rb.update_tensordict_priority(batches[-1].set("td_error", batches[-1]["serial"] + 1.0))
    return [*batches, tr.Episodes(rb)[-1]]


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("parts", PARTS)
def test_the_same_batches_on_the_device(parts, lanes, other_device):
    for ours, expected in zip(
        train(parts, other_device, lanes), train(parts, "cpu", lanes), strict=True
    ):
        assert {leaf.device.type for leaf in ours.values(True, True)} == {other_device}
        assert_same(ours, expected, ignore=())
