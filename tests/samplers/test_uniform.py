"""`RandomSampler` and `SamplerWithoutReplacement`."""

import pytest
import torch

from tensorreplay import RandomSampler, SamplerWithoutReplacement
from tests.helpers import assert_frequencies, buffer, every_storage, rows, serials


def epochs(fill=10, batch_size=4, kind="LazyTensorStorage", **options):
    sampler = SamplerWithoutReplacement(**options)
    return buffer(20, fill=fill, kind=kind, sampler=sampler, batch_size=batch_size)


def flat(batches):
    return [number for batch in batches for number in serials(batch)]


@pytest.mark.parametrize(("capacity", "fill"), [(1, 1), (16, 7), (13, 13), (13, 20), (300, 257)])
def test_random_draws_are_uniform(capacity, fill):
    rb = buffer(capacity, fill=fill)
    assert_frequencies(rb.sample(20_000)["index"], [1] * len(rb))


def test_draws_are_independent_within_and_between_batches():
    rb = buffer(fill=4)
    draws = torch.stack([rb.sample(2)["index"] for _ in range(1000)])
    assert_frequencies(4 * draws[:, 0] + draws[:, 1], [1] * 16)
    assert_frequencies(4 * draws[0::2, 1] + draws[1::2, 0], [1] * 16)


def test_a_sampler_can_be_called_on_a_storage():
    index, info = RandomSampler().sample(buffer(fill=3).storage, 64)
    assert index.dtype == torch.int64
    assert set(index.tolist()) == {0, 1, 2}
    assert info == {}


def test_a_uniform_buffer_ignores_priorities():
    rb = buffer(fill=4)
    rb.update_priority(torch.arange(4), torch.tensor([100.0, 0, 0, 0]))
    sample = rb.sample(4).set("td_error", torch.tensor([100.0, 0, 0, 0]))
    rb.update_tensordict_priority(sample)
    rb.update_priority(sample)
    assert_frequencies(rb.sample(2000)["index"], [1] * 4)


@every_storage
def test_an_epoch_holds_each_row_once(kind):
    rb = epochs(kind=kind)
    first, second = list(rb), list(rb)
    assert [len(batch) for batch in first] == [len(batch) for batch in second] == [4, 4, 2]
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(10))
    assert flat(first) != flat(second)


def test_every_order_is_equally_likely():
    rb = epochs(fill=3, batch_size=3)
    orders = torch.stack([rb.sample()["index"] for _ in range(900)])
    assert_frequencies(3 * orders[:, 0] + orders[:, 1], [0, 1, 1, 1, 0, 1, 1, 1, 0])


def test_sample_rolls_into_the_next_epoch():
    rb = epochs(shuffle=False)
    trace = [(serials(rb.sample()), rb.sampler.ran_out) for _ in range(4)]
    assert trace == [
        ([0, 1, 2, 3], False),
        ([4, 5, 6, 7], False),
        ([8, 9], True),
        ([0, 1, 2, 3], False),
    ]


@pytest.mark.parametrize(
    ("fill", "drop_last", "sizes"),
    [(10, True, [4, 4]), (8, True, [4, 4]), (8, False, [4, 4]), (3, False, [3])],
)
def test_batch_sizes(fill, drop_last, sizes):
    rb = epochs(fill=fill, drop_last=drop_last)
    for _ in range(2):
        assert [len(batch) for batch in rb] == sizes


def test_drop_last_needs_a_whole_batch():
    with pytest.raises(ValueError):
        epochs(fill=3, drop_last=True).sample()


def test_drop_last_needs_the_batch_size_up_front():
    with pytest.raises(ValueError, match="drop_last"):
        epochs(batch_size=None, drop_last=True)


def test_iteration_resumes_after_a_break():
    rb = epochs()
    first = next(iter(rb))
    assert sorted(flat([first, *rb])) == list(range(10))


def test_growth_restarts_the_epoch():
    rb = epochs()
    rb.sample()
    rb.extend(rows(10, 12))
    assert sorted(flat(rb)) == list(range(12))


def test_overwriting_a_full_buffer_continues_the_epoch():
    rb = epochs(fill=20, shuffle=False)
    rb.sample()
    rb.extend(rows(20, 22))
    assert flat(rb) == list(range(4, 20))


def test_empty_restarts_the_epoch():
    rb = epochs()
    rb.sample()
    rb.empty()
    rb.extend(rows(10, 20))
    assert sorted(flat(rb)) == list(range(10, 20))
