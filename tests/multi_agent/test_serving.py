"""Mix-in, FIFO and reservoir buffers."""

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

import tensorreplay
from tensorreplay import (
    FIFOSampler,
    MixInSampler,
    PrioritizedMixInSampler,
    ReplayBuffer,
    ReservoirWriter,
)
from tests.helpers import assert_frequencies, buffer, every_storage, row, rows, serials
from tests.multi_agent.steps import independent, joint, lockstep


def new_and_old(batch):
    return batch["serial"][batch["is_new"]].tolist(), int((~batch["is_new"]).sum())


@every_storage
def test_the_worked_example_of_mix_in(kind):
    rb = buffer(8, 3, kind=kind, sampler=MixInSampler(0.75))
    assert new_and_old(rb.sample(8)) == ([2, 1], 6)
    assert new_and_old(rb.sample(8)) == ([0], 3)
    assert not rb.can_sample(8)
    with pytest.raises(RuntimeError, match="has been served"):
        rb.sample(8)


@pytest.mark.parametrize(("ratio", "expected"), [(0, ([2, 1, 0], 0)), (1, ([], 4))])
def test_the_ends_of_the_replay_ratio(ratio, expected):
    assert new_and_old(buffer(8, 3, sampler=MixInSampler(ratio)).sample(4)) == expected


def test_short_batches_keep_the_ratio_on_average():
    rb, old = buffer(8, sampler=MixInSampler(0.6)), 0
    for number in range(20):
        rb.add(row(number))
        old += new_and_old(rb.sample(10))[1]
    assert old == 30


def test_mix_in_replays_by_priority():
    rb = buffer(4, 4, sampler=PrioritizedMixInSampler(0.999, 4, alpha=1, beta=1, eps=0))
    rb.update_priority(torch.arange(4), [1.0, 3.0, 0.0, 0.0])
    batch = rb.sample(1_000)
    assert (batch["serial"][0], batch["priority_weight"][0]) == (3, 1)
    assert_frequencies(batch["serial"][1:], [1, 3, 0, 0])


@pytest.mark.parametrize("make", [independent, lockstep])
def test_policies_mix_in(make):
    rb = make(sampler=lambda: MixInSampler(0.75))
    rb.extend(joint(a=[1, 2, 3], b=[1, 2, 3]))
    assert [rb.sample(8, "a")["is_new"].sum() for _ in range(2)] == [2, 1]
    assert not rb.can_sample(8)


def test_a_policy_that_cannot_serve_costs_the_others_no_rows():
    rb = independent(sampler=FIFOSampler)
    rb.add(joint(a=1))
    with pytest.raises(RuntimeError, match="cannot sample for 'b'"):
        rb.sample(1)
    assert rb.sample(1, "a")["obs"].tolist() == [1]


@every_storage
def test_fifo_serves_each_row_once(kind):
    rb = buffer(4, 3, kind=kind, sampler=FIFOSampler(), batch_size=2)
    assert list(map(serials, rb)) == [[0, 1], [2]]
    rb.extend(rows(3, 9))
    assert list(map(serials, rb)) == [[5, 6], [7, 8]]


@pytest.mark.parametrize(("capacity", "expected"), [(2, [7, 8]), (6, [6, 7, 8]), (20, [6, 7, 8])])
def test_fifo_keeps_its_place_in_a_buffer_of_any_size(capacity, expected, tmp_path):
    rb, resumed = buffer(6, 4, sampler=FIFOSampler()), buffer(capacity, 30, sampler=FIFOSampler())
    rb.sample(4), resumed.sample(1)
    rb.extend(rows(4, 8))
    rb.sample(2)
    rb.add(row(8))
    rb.dumps(tmp_path)
    resumed.loads(tmp_path)
    assert serials(resumed.sample(9)) == expected
    resumed.add(row(9))
    assert serials(resumed.sample(9)) == [9]


class Queue(RuleBasedStateMachine):
    """A FIFO buffer beside a list."""

    def __init__(self):
        super().__init__()
        self.rb, self.waiting, self.written = buffer(5, sampler=FIFOSampler()), [], 0

    def wrote(self, count):
        self.waiting += range(self.written, self.written + count)
        self.written += count
        stored = serials(self.rb)
        self.waiting = [serial for serial in self.waiting if serial in stored]

    @rule(count=st.sampled_from([1, 2, 3, 7]), repeats=st.sampled_from([1, 1, 20]))
    def extend(self, count, repeats):
        for start in range(self.written, self.written + count * repeats, count):
            self.rb.extend(rows(start, start + count))
        self.wrote(count * repeats)

    @rule(slot=st.integers(0, 4))
    def overwrite(self, slot):
        if slot < len(self.rb):
            self.rb[slot] = row(self.written)
            self.wrote(1)

    @rule(count=st.integers(1, 4))
    def sample(self, count):
        assert self.rb.can_sample(count) == bool(self.waiting)
        if self.waiting:
            assert serials(self.rb.sample(count)) == self.waiting[:count]
            del self.waiting[:count]

    @rule()
    def empty(self):
        self.rb.empty()
        self.waiting = []

    @rule()
    def reload(self):
        self.rb.load_state_dict(self.rb.state_dict())

    @rule()
    def check(self):
        self.rb.sampler._unseen.check()


TestQueue = Queue.TestCase


@every_storage
def test_a_reservoir_holds_its_whole_capacity(kind):
    rb = buffer(4, kind=kind, writer=ReservoirWriter())
    assert [rb.add(row(number)) for number in range(4)] == [0, 1, 2, 3]
    slots = rb.extend(rows(4, 40))
    assert len(rb) == 4
    assert serials(rb[slots[slots >= 0]]) == (4 + (slots >= 0).nonzero()[:, 0]).tolist()


@pytest.mark.parametrize("piece", [1, 4, 9])
def test_every_row_has_the_same_chance_to_stay_in_a_reservoir(piece):
    rb, kept = ReplayBuffer(storage=tensorreplay.LazyTensorStorage(3), writer=ReservoirWriter()), []
    for _ in range(300):
        rb.empty()
        for batch in torch.arange(9).split(piece):
            rb.extend(batch)
        kept += rb[:].tolist()
    assert_frequencies(kept, [1] * 9)


def test_a_reservoirs_rejected_rows_count_as_evicted():
    rb = independent("a", 4, writer=ReservoirWriter, prioritized=True)
    rb.extend(joint(a=list(range(50))))
    assert [rb.stats()["a"][f"{name}_rows"] for name in ("stored", "evicted")] == [4, 46]


def test_a_smaller_reservoir_loads_old_rows_as_well_as_new(tmp_path):
    buffer(200, 200, writer=ReservoirWriter()).dumps(tmp_path)
    kept = torch.tensor(serials(tensorreplay.load(tmp_path, max_size=100)))
    assert_frequencies(kept // 50, [1] * 4)
