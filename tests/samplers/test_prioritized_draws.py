"""How priorities turn into draws and weights."""

import pytest
import torch

from tensorreplay import LazyTensorStorage, PrioritizedReplayBuffer, PrioritizedSampler
from tests.helpers import assert_frequencies, assert_priorities, buffer, prioritized, rows

PRIORITIES = torch.tensor([1.0, 4.0, 0.25, 9.0, 2.0])


def weighted(capacity=8, **options):
    rb = prioritized(capacity, fill=5, **options)
    rb.update_priority(torch.arange(5), PRIORITIES)
    return rb


def check(rb, alpha, beta, eps=1e-8):
    mass = (PRIORITIES + eps) ** alpha
    sample = rb.sample(10_000)
    assert_frequencies(sample["index"], mass)
    expected = (mass / mass.min()) ** -beta
    torch.testing.assert_close(sample["priority_weight"], expected[sample["index"]])


@pytest.mark.parametrize("capacity", [5, 8, 13, 1000])
@pytest.mark.parametrize(("alpha", "beta"), [(0.0, 1.0), (0.6, 0.4), (1.0, 0.0), (1.5, 1.0)])
def test_draws_and_weights(capacity, alpha, beta):
    check(weighted(capacity, alpha=alpha, beta=beta), alpha, beta)


def test_eps_is_added_before_the_power():
    check(weighted(alpha=0.5, eps=2.0), 0.5, 1.0, eps=2.0)


def test_batches_of_one_follow_the_priorities_too():
    rb = weighted()
    assert_frequencies([rb.sample(1)["index"].item() for _ in range(1000)], PRIORITIES)


def test_a_position_in_the_batch_says_nothing_about_the_row():
    assert_frequencies(weighted().sample(8000)["index"][:2000], PRIORITIES)


def test_draws_from_a_deep_tree():
    rb = prioritized(70_001, fill=70_001)
    rb.update_priority(torch.arange(70_001), torch.zeros(70_001))
    chosen = torch.tensor([0, 4095, 4096, 65_536, 70_000])
    rb.update_priority(chosen, PRIORITIES * 1e6)
    assert_frequencies(rb.sample(5000)["index"], torch.zeros(70_001).put(chosen, PRIORITIES))


def test_weights_are_relative_to_the_whole_buffer_not_the_batch():
    rb = prioritized(fill=2)
    rb.update_priority(torch.arange(2), torch.tensor([1e-3, 1e3]))
    assert rb.sample(1)["priority_weight"].item() == pytest.approx(1e-6, rel=1e-4)


def test_changing_alpha_and_beta_reweights_stored_rows():
    rb = weighted()
    rb.sample(1)
    rb.sampler.alpha, rb.sampler.beta = 0.0, 0.5
    check(rb, 0.0, 0.5)
    rb.sampler.alpha = 0.5
    check(rb, 0.5, 0.5)
    assert_priorities(rb, PRIORITIES.tolist())


def test_all_zero_priorities_draw_uniformly():
    rb = prioritized(fill=5)
    rb.update_priority(torch.arange(5), torch.zeros(5))
    sample = rb.sample(2000)
    assert_frequencies(sample["index"], [1] * 5)
    assert (sample["priority_weight"] == 1).all()


def test_a_row_without_mass_is_never_drawn():
    rb = prioritized(fill=5, eps=0.0)
    rb.update_priority(torch.arange(5), torch.tensor([0, 1.0, 0, 3.0, 0]))
    sample = rb.sample(2000)
    assert_frequencies(sample["index"], [0, 1, 0, 3, 0])
    assert sample["priority_weight"].isfinite().all()


def test_ten_million_updates_of_mixed_magnitude_leave_no_drift():
    rb = prioritized(1000, fill=777)
    index = torch.randint(777, (100_000,))
    extremes = torch.tensor([1e-8, 1e8])[torch.randint(2, (100_100,))]
    for shift in range(100):
        rb.update_priority(index, extremes[shift : shift + 100_000])
        assert rb.sample(64)["index"].max() < 777
    rb.update_priority(torch.arange(777), torch.full((777,), 1e-8))
    sample = rb.sample(20_000)
    assert_frequencies(sample["index"], [1] * 777)
    assert (sample["priority_weight"] == 1).all()


def test_a_plain_prioritized_buffer_reports_through_info():
    rb = PrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=LazyTensorStorage(8))
    rb.update_priority(rb.extend(torch.arange(5)), PRIORITIES)
    sample, info = rb.sample(5000, return_info=True)
    assert torch.equal(sample, info["index"])
    assert_frequencies(sample, PRIORITIES)
    torch.testing.assert_close(info["priority_weight"], 0.25 / PRIORITIES[sample])


def test_the_sampler_in_an_ordinary_tensordict_buffer():
    rb = buffer(8, sampler=PrioritizedSampler(8, alpha=0.5, beta=0.3))
    rb.extend(rows(0, 5, td_error=PRIORITIES))
    check(rb, 0.5, 0.3)


def test_a_storage_on_a_device(device):
    rb = prioritized(storage=LazyTensorStorage(8, device=device), fill=5)
    sample = rb.sample(200)
    assert sample["priority_weight"].device.type == sample["index"].device.type == device.type
    rb.update_priority(sample, PRIORITIES.to(device)[sample["index"]])
    assert_frequencies(rb.sample(5000)["index"], PRIORITIES)


@pytest.mark.parametrize("bad", [{"alpha": -1}, {"beta": -1}, {"eps": -1}, {"reduction": "mode"}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PrioritizedSampler(8, **{"alpha": 1, "beta": 1, **bad})
