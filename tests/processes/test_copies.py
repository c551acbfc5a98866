"""Copies that do not hold the lock throughout: large ones, and uniform samples."""

import pytest
import torch

import tensorreplay as tr
from tensorreplay.buffers import shared
from tests.processes import parts
from tests.processes.test_sharing import prioritized
from tests.processes.workers import FORK, is_whole, run, serial_rows


def test_large_copies_go_in_pieces_with_the_same_result(monkeypatch):
    monkeypatch.setattr(shared, "PIECE_BYTES", 1000)
    rb = prioritized(tr.LazyTensorStorage(100), shared=True)
    errors = torch.arange(1.0, 131.0)
    assert rb.extend(serial_rows(0, 130).set("td_error", errors)).tolist() == [
        i % 100 for i in range(130)
    ]
    sample = rb.sample(50)
    assert is_whole(sample) and torch.equal(sample["serial"] % 100, sample["index"])
    assert torch.allclose(sample["priority_weight"], 31 / sample["td_error"])
    errors[-1] = float("nan")
    with pytest.raises(tr.PriorityError):
        rb.extend(serial_rows(500, 130).set("td_error", errors))
    assert rb["serial"].max() == 129
    plain = tr.ReplayBuffer(storage=tr.LazyTensorStorage(2000), shared=True)
    plain.extend({"x": torch.zeros(1, dtype=torch.uint8)})
    with pytest.raises(tr.SchemaError):
        plain.extend({"x": torch.arange(257)})
    plain.extend({"x": torch.arange(256)})
    assert plain["x"].tolist() == [0, *range(256)]


@pytest.mark.parametrize("episodes", [False, True])
def test_other_writers_get_into_a_large_write_but_cut_no_episode(episodes, monkeypatch):
    monkeypatch.setattr(shared, "PIECE_BYTES", 300)
    rb = parts.plain(tr.LazyTensorStorage(100_000), shared=True)
    make = parts.steps if episodes else serial_rows
    rb.extend(make(-5, 5))

    def interrupt():
        while rb.is_alive:
            rb.extend(make(-5, 5))

    other = FORK.Process(target=interrupt, daemon=True)
    other.start()
    try:
        while (index := rb.extend(make(0, 200))).diff().eq(1).all():
            assert other.is_alive()
    finally:
        rb.shutdown()
        other.join()
    cuts = index.diff().ne(1).nonzero() + 1
    assert not episodes or (cuts % 5 == 0).all()


CHANGES = {
    "one row": lambda rb: rb.add(serial_rows(100, 1)[0]),
    "many rows": lambda rb: rb.extend(serial_rows(100, 40)),
    "an edit": lambda rb: rb.update_(serial_rows(100, 64)),
    "fewer rows": lambda rb: (rb.empty(), rb.extend(serial_rows(100, 3))),
    "a new key": lambda rb: rb.add(serial_rows(100, 1).set("bonus", torch.ones(1))[0]),
}


@pytest.mark.filterwarnings("ignore:This write brings")
@pytest.mark.parametrize("change", CHANGES)
def test_rows_that_change_during_a_uniform_sample_are_read_again(change):
    rb = parts.plain(tr.LazyTensorStorage(64), shared=True)
    rb.extend(serial_rows(0, 64))
    mover = rb.storage._columns.mover

    def gather_then_change(*arguments):
        del mover.gather_into
        mover.gather_into(*arguments)
        assert run(FORK, (CHANGES[change], rb)) == [0]

    mover.gather_into = gather_then_change
    sample = rb.sample(500)
    assert is_whole(sample) and (sample["serial"] >= 100).any()
    assert torch.equal(sample["serial"], rb["serial"][sample["index"]])
    assert rb.stats()["samples_returned"] == 500
