"""Several threads on one buffer: no row is torn, lost or doubled."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorreplay import SamplerWithoutReplacement
from tests.helpers import buffer, prioritized, row, rows, serials

WRITERS, ROWS_EACH = 4, 120
TOTAL = WRITERS * ROWS_EACH


@pytest.fixture(autouse=True)
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def heavy(data):
    """Add a leaf big enough for its copy to overlap with another thread's work."""
    return data.set("frame", data["serial"][..., None].expand(*data.shape, 4096).clone())


def write(rb, start):
    for number in range(start, start + ROWS_EACH, 6):
        rb.extend(heavy(rows(number, number + 5)))
        rb.add(heavy(row(number + 5)))


def read(rb, done):
    while not done.is_set():
        if len(rb):
            sample = rb.sample()
            assert (sample["frame"] == torch.tensor(serials(sample))[:, None]).all()
            rb.update_priority(sample["index"], torch.full((len(sample),), 2.0))


def race(buffers):
    """Run 4 writers and 2 readers, spread over the buffers."""
    done = threading.Event()
    with ThreadPoolExecutor(WRITERS + 2) as pool:
        readers = [pool.submit(read, buffers[i % len(buffers)], done) for i in range(2)]
        writers = [
            pool.submit(write, buffers[i % len(buffers)], i * ROWS_EACH) for i in range(WRITERS)
        ]
        try:
            for writer in writers:
                writer.result()
        finally:
            done.set()
        for reader in readers:
            reader.result()


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage", "ListStorage"])
def test_no_row_is_lost_or_doubled(kind):
    rb = prioritized(TOTAL, kind=kind, batch_size=16)
    race([rb])
    assert sorted(serials(rb)) == list(range(TOTAL))
    assert rb.write_count == TOTAL


@pytest.mark.parametrize("make", [buffer, prioritized])
@pytest.mark.parametrize("prefetch", [None, 2])
def test_no_row_is_torn_while_the_ring_turns(make, prefetch):
    rb = make(7, batch_size=16, prefetch=prefetch)
    race([rb])
    assert len(set(serials(rb))) == 7
    assert rb.write_count == TOTAL


@pytest.mark.parametrize("capacity", [7, TOTAL])
def test_two_buffers_on_one_storage(capacity):
    first = prioritized(capacity, batch_size=16)
    race([first, prioritized(storage=first.storage, batch_size=16)])
    assert len(set(serials(first))) == capacity


def test_readers_share_one_epoch():
    rb = buffer(400, fill=400, sampler=SamplerWithoutReplacement(), batch_size=4)
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda _: serials(rb.sample()), range(100)))
    assert sorted(n for batch in batches for n in batch) == list(range(400))
