"""Batches drawn ahead of time."""

import gc
import threading
import weakref

import pytest

from tensorreplay import SamplerWithoutReplacement
from tests.helpers import assert_frequencies, buffer, prioritized, rows, serials

PATIENCE = 30


class Counter:
    """A transform that lets a test wait until so many batches have been drawn."""

    def __init__(self):
        self.calls = threading.Semaphore(0)

    def __call__(self, batch):
        self.calls.release()
        return batch

    def wait_for(self, calls):
        assert all(self.calls.acquire(timeout=PATIENCE) for _ in range(calls))


def test_prefetch_needs_a_batch_size():
    with pytest.raises(ValueError, match=r"batch.size"):
        buffer(prefetch=2)


def test_batches_are_drawn_before_they_are_asked_for():
    counter = Counter()
    rb = buffer(fill=4, batch_size=3, prefetch=3, transform=counter)
    sample, info = rb.sample(return_info=True)
    assert serials(sample) == info["index"].tolist()
    counter.wait_for(3)


def test_prefetched_draws_are_uniform():
    rb = buffer(fill=5, batch_size=100, prefetch=2)
    assert_frequencies([serials(rb.sample()) for _ in range(30)], [1] * 5)


@pytest.mark.parametrize("make", [buffer, prioritized])
@pytest.mark.parametrize("settled", [False, True])
def test_old_rows_are_never_served_after_empty(make, settled):
    for start in range(10, 100, 10):
        counter = Counter()
        rb = make(fill=4, batch_size=4, prefetch=3, transform=counter)
        rb.sample()
        if settled:
            counter.wait_for(3)
        rb.empty()
        rb.extend(rows(start, start + 2))
        assert {n for _ in range(4) for n in serials(rb.sample())} <= {start, start + 1}


def test_sampling_after_empty_raises_and_then_recovers():
    rb = buffer(fill=4, batch_size=2, prefetch=3)
    rb.sample()
    rb.empty()
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample()
    rb.extend(rows(9, 10))
    assert [serials(rb.sample()) for _ in range(5)] == [[9, 9]] * 5


def test_an_error_in_the_prefetch_thread_reaches_the_caller():
    broken = threading.Event()

    def transform(batch):
        if broken.is_set():
            raise ZeroDivisionError("from the transform")
        return batch

    rb = buffer(fill=4, batch_size=2, prefetch=2, transform=transform)
    rb.sample()
    broken.set()
    with pytest.raises(ZeroDivisionError, match="from the transform"):
        for _ in range(5):
            rb.sample()


@pytest.mark.parametrize("prefetch", [1, 2, 5])
def test_epochs_stay_whole(prefetch):
    rb = buffer(10, fill=10, sampler=SamplerWithoutReplacement(), batch_size=4, prefetch=prefetch)
    for _ in range(4):
        epoch = [serials(batch) for batch in rb]
        assert [len(batch) for batch in epoch] == [4, 4, 2]
        assert sorted(n for batch in epoch for n in batch) == list(range(10))


def test_an_update_from_a_batch_that_waited_in_the_queue_is_checked():
    counter = Counter()
    rb = prioritized(4, fill=4, batch_size=4, prefetch=3, transform=counter)
    rb.sample()
    counter.wait_for(3)
    rb.extend(rows(4, 8))
    sample = rb.sample()
    rb.update_priority(sample, 9.0)
    assert rb.dropped_updates == sum(number < 4 for number in serials(sample))


def test_prefetching_does_not_keep_a_dropped_buffer_alive():
    rb = buffer(fill=4, batch_size=2, prefetch=2)
    rb.sample()
    collected = threading.Event()
    weakref.finalize(rb, collected.set)
    del rb
    for _ in range(PATIENCE):
        gc.collect()
        if collected.wait(0.1):
            break
    assert collected.is_set()
