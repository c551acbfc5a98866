"""What `sample` returns, and the options around it."""

import itertools

import pytest
import torch

from tensorreplay import (
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictRoundRobinWriter,
)
from tests.helpers import buffer, every_storage, prioritized, rows, serials

SAMPLERS = {
    "uniform": RandomSampler,
    "without_replacement": SamplerWithoutReplacement,
    "prioritized": lambda: PrioritizedSampler(100, alpha=0.7, beta=0.5),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=list(SAMPLERS))


def draws(rb):
    return [serials(rb.sample()) for _ in range(6)]


@every_storage
def test_a_uniform_sample_carries_its_index(kind):
    sample, info = buffer(8, fill=5, kind=kind).sample(7, return_info=True)
    assert sample.batch_size == (7,)
    assert set(sample.keys()) == {"serial", "obs", "next", "index"}
    assert sample["index"].dtype == info["index"].dtype == torch.int64
    assert serials(sample) == sample["index"].tolist() == info["index"].tolist()


@every_storage
def test_a_prioritized_sample_carries_weights_and_generations(kind):
    sample, info = prioritized(8, fill=5, kind=kind).sample(7, return_info=True)
    assert serials(sample) == sample["index"].tolist() == info["index"].tolist()
    assert sample["priority_weight"].dtype == torch.float32
    assert sample["priority_weight"].tolist() == info["priority_weight"].tolist() == [1.0] * 7
    assert sample["index_generation"].dtype == torch.int64
    assert sample["index_generation"].tolist() == [0] * 7


def test_generations_on_request_count_the_overwrites():
    rb = buffer(4, fill=6, writer=TensorDictRoundRobinWriter(track_generations=True))
    sample = rb.sample(32)
    assert torch.equal(sample["index_generation"], sample["serial"] // 4)


@every_sampler
def test_an_empty_buffer_cannot_be_sampled(sampler):
    rb = buffer(100, sampler=sampler())
    assert not rb.can_sample(1)
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample(1)
    rb.extend(rows(0, 1))
    assert rb.can_sample(1)
    assert serials(rb.sample(1)) == [0]


def test_a_batch_size_is_needed():
    rb = buffer(fill=4)
    with pytest.raises(RuntimeError, match="batch_size"):
        rb.sample()
    with pytest.raises(RuntimeError, match=r"(?i)batch_size"):
        next(iter(rb))


def test_a_batch_size_in_the_call_wins_with_a_warning():
    rb = buffer(fill=4, batch_size=2)
    assert len(rb.sample()) == rb.batch_size == 2
    with pytest.warns(UserWarning, match="batch.size"):
        assert len(rb.sample(3)) == 3


@pytest.mark.parametrize("make", [buffer, prioritized])
def test_a_negative_batch_size_is_refused(make):
    with pytest.raises((RuntimeError, ValueError)):
        make(fill=4).sample(-1)


def test_iteration_with_replacement_does_not_end():
    batches = itertools.islice(buffer(fill=2, batch_size=3), 20)
    assert [len(batch) for batch in batches] == [3] * 20


@every_storage
def test_a_sample_can_be_saved(kind, tmp_path):
    sample = prioritized(fill=5, kind=kind).sample(4).to_dict()
    torch.save(sample, tmp_path / "sample.pt")
    torch.testing.assert_close(torch.load(tmp_path / "sample.pt", weights_only=True), sample)


@every_sampler
def test_manual_seed_repeats_a_run(sampler):
    def run(seed):
        torch.manual_seed(seed)
        return draws(buffer(100, fill=100, sampler=sampler(), batch_size=8))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("make", [buffer, prioritized])
def test_manual_seed_rewinds_a_buffer_in_use(make):
    rb = make(100, fill=100, batch_size=8)
    torch.manual_seed(1)
    first = draws(rb)
    assert draws(rb) != first
    torch.manual_seed(1)
    assert draws(rb) == first


@every_sampler
def test_a_generator_repeats_a_run_and_leaves_the_global_stream_alone(sampler):
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        torch.rand(1)
        before = torch.get_rng_state()
        result = draws(buffer(100, fill=100, sampler=sampler(), batch_size=8, generator=generator))
        assert torch.equal(torch.get_rng_state(), before)
        return result

    assert run(1) == run(1) != run(2)


def test_restoring_a_generator_repeats_its_draws():
    generator = torch.Generator().manual_seed(1)
    rb = buffer(100, fill=100, batch_size=8, generator=generator)
    rb.sample()
    state = generator.get_state()
    first = draws(rb)
    generator.set_state(state)
    assert draws(rb) == first


def test_collate_fn_runs_on_batches_but_not_on_single_rows():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), collate_fn=lambda batch: batch + 100)
    rb.extend(torch.arange(3))
    sample, info = rb.sample(5, return_info=True)
    assert torch.equal(sample, info["index"] + 100)
    assert rb[:].tolist() == [100, 101, 102]
    assert rb[1] == 1


def test_collate_fn_runs_before_the_transforms():
    rb = buffer(
        fill=4,
        collate_fn=lambda td: td.set("a", td["serial"] + 1),
        transform=lambda td: td.set("b", td["a"] * 2),
    )
    sample = rb.sample(5)
    assert torch.equal(sample["b"], 2 * sample["serial"] + 2)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pin_memory_is_refused_without_an_accelerator():
    with pytest.raises(RuntimeError, match="pin_memory"):
        buffer(pin_memory=True)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_pin_memory_pins_the_sample(accelerator, prefetch):
    sample = buffer(fill=4, pin_memory=True, batch_size=3, prefetch=prefetch).sample()
    assert sample["next", "obs"].is_pinned()
    assert serials(sample) == sample["index"].tolist()
