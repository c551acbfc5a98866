"""Rows on a device are sampled and reprioritized without a round trip to the host.

Any read of a meta tensor raises, so the meta device proves this without a GPU.
"""

import contextlib
import math

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.cuda)]
SAMPLERS = {
    "uniform": tr.RandomSampler,
    "epochs": tr.SamplerWithoutReplacement,
    "prioritized": lambda: tr.PrioritizedSampler(100, 0.7, 0.5),
    "within": lambda: tr.PrioritizedSampler(100, 0.7, 0.5, eps=0, max_priority_within_buffer=True),
}


@contextlib.contextmanager
def no_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def rows(*shape, device):
    data = {"x": torch.zeros(*shape, 3), "next": {"done": torch.zeros(shape, dtype=torch.bool)}}
    return TensorDict(data, shape).to(device)


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("device", DEVICES)
def test_a_training_loop_never_waits(device, sampler, ndim, transformed):
    storage = tr.LazyTensorStorage(100, device=device, ndim=ndim)
    rb = tr.TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler], batch_size=5)
    data = rows(*(2,) * (ndim - 1), 30, device=device)
    if transformed:
        rb.append_transform(lambda batch: batch.set("y", batch["x"] + 1))
    rb.extend(data)
    out = rb.sample()
    for turn in range(5):
        with no_waiting(device):
            rb.extend(data)
            for batch in (rb.sample(), rb.sample(out=out), *rb.sample_many(2)):
                errors = torch.rand((5, 2) if turn % 2 else (5,), device=device)
                rb.update_tensordict_priority(batch.copy().set("td_error", errors))
                assert {leaf.device.type for leaf in batch.values(True, True)} == {device}


@pytest.mark.parametrize("device", DEVICES)
def test_priorities_from_the_host_are_refused_at_once(device):
    rb = tr.PrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(4, device=device))
    index = rb.extend(torch.zeros(2))
    with pytest.raises(tr.PriorityError, match="nan"):
        rb.update_priority(index, [1.0, math.nan])
    with pytest.raises(IndexError, match="4"):
        rb.update_priority([4], [1.0])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def late_buffer(request, monkeypatch):
    """A buffer that learns of a refusal later, as those on a device do."""
    monkeypatch.setenv("TENSORREPLAY_KERNELS", "torch")
    tr.kernels.backend_for.cache_clear()
    storage = tr.LazyTensorStorage(4, device=request.param)
    rb = tr.PrioritizedReplayBuffer(alpha=1, beta=1, eps=0, storage=storage)
    rb.update_priority(rb.extend(torch.zeros(3)), [1.0, 2.0, 3.0])
    rb.sampler.priority_index.tree._verdicts.immediate = False
    yield rb
    tr.kernels.backend_for.cache_clear()


@pytest.mark.parametrize(
    ("slot", "value", "error"),
    [(1, bad, tr.PriorityError) for bad in (math.nan, math.inf, -1.0, 1e300)]
    + [(4, 1.0, IndexError)],
)
def test_a_refused_update_changes_nothing_and_is_raised_once(late_buffer, slot, value, error):
    device = late_buffer.sampler.device
    values = torch.tensor([9.0, value], dtype=torch.float64, device=device)
    late_buffer.update_priority(torch.tensor([0, slot], device=device), values)
    with pytest.raises(error, match="an earlier call failed"):
        late_buffer.sampler.priorities.tolist()
    assert late_buffer.sampler.priorities.tolist() == [1, 2, 3]
    assert late_buffer.sampler.default_priority == 3


def test_a_draw_without_mass_is_reported(late_buffer):
    late_buffer.update_priority([0, 1, 2], 0.0)
    late_buffer.sample(2)
    with pytest.raises(RuntimeError, match="priority 0"):
        late_buffer.sampler.priorities.tolist()
