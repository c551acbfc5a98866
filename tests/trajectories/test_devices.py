"""Rows on another device give the batches that rows on the CPU give."""

import pytest
import torch

import tensorreplay as tr
from tests.helpers import assert_same
from tests.trajectories.data import episodes, in_order, reached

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
def test_the_same_batches_on_the_device(parts, lanes, accelerator):
    for ours, expected in zip(
        train(parts, accelerator.device, lanes), train(parts, "cpu", lanes), strict=True
    ):
        assert {leaf.device for leaf in ours.values(True, True)} == {accelerator.device}
        assert_same(ours, expected, ignore=())
