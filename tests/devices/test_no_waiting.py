"""Rows on a device are sampled and reprioritized without a round trip to the host.

Any read of a meta tensor raises, so the meta device proves this where there is no accelerator.
"""

import contextlib
import math

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr

SAMPLERS = {
    "uniform": tr.RandomSampler,
    "epochs": tr.SamplerWithoutReplacement,
    "prioritized": lambda: tr.PrioritizedSampler(100, 0.7, 0.5),
    "within": lambda: tr.PrioritizedSampler(100, 0.7, 0.5, eps=0, max_priority_within_buffer=True),
}


@pytest.fixture(params=["meta", pytest.param("accelerator", marks=pytest.mark.accelerator)])
def place(request):
    """A device, and a context in which any wait for it fails."""
    if request.param == "meta":
        return torch.device("meta"), contextlib.nullcontext
    accelerator = request.getfixturevalue("accelerator")

    @contextlib.contextmanager
    def no_waiting():
        with accelerator.counting() as counts:
            yield
        assert not counts.pageable and not counts.races, counts
        assert not counts.waits or not accelerator.has_float64, (
            counts
        )  # Else the host has the tree.

    return accelerator.device, no_waiting


def rows(*shape, device):
    data = {"x": torch.zeros(*shape, 3), "next": {"done": torch.zeros(shape, dtype=torch.bool)}}
    return TensorDict(data, shape).to(device)


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_training_loop_never_waits(place, sampler, ndim, transformed):
    device, no_waiting = place
    storage = tr.LazyTensorStorage(100, device=device, ndim=ndim)
    rb = tr.TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler], batch_size=5)
    data = rows(*(2,) * (ndim - 1), 30, device=device)
    if transformed:
        rb.append_transform(lambda batch: batch.set("y", batch["x"] + 1))
    rb.extend(data)
    out = rb.sample()
    for turn in range(5):
        with no_waiting():
            rb.extend(data)
            for batch in (rb.sample(), rb.sample(out=out), *rb.sample_many(2)):
                errors = torch.rand((5, 2) if turn % 2 else (5,), device=device)
                rb.update_tensordict_priority(batch.copy().set("td_error", errors))
                assert {leaf.device for leaf in batch.values(True, True)} == {device}


def test_priorities_from_the_host_are_refused_at_once(place):
    device, _ = place
    rb = tr.PrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(4, device=device))
    index = rb.extend(torch.zeros(2))
    with pytest.raises(tr.PriorityError, match="nan"):
        rb.update_priority(index, [1.0, math.nan])
    with pytest.raises(IndexError, match="4"):
        rb.update_priority([4], [1.0])
