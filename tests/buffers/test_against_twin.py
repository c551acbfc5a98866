"""Random histories of a prioritized buffer, checked against plain Python lists."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tensorreplay
from tests.helpers import LAZY_KINDS, assert_priorities, numbered, prioritized, serials

ALPHA, BETA, EPS = 0.5, 0.75, 1e-8
priorities = st.sampled_from([0.0, 2**-20, 0.5, 1.0, 3.0, 2.0**20])
bad_priorities = st.sampled_from([float("nan"), float("inf"), -1.0])
has_rows = precondition(lambda self: self.slots)


@dataclass(eq=False)
class Row:
    """One stay of one row in one slot. An update is stale unless it finds the same object."""

    serial: int
    priority: float


class Ring(RuleBasedStateMachine):
    @initialize(capacity=st.integers(1, 9), kind=st.sampled_from([*LAZY_KINDS, "ListStorage"]))
    def build(self, capacity, kind):
        self.rb = prioritized(capacity, kind=kind, alpha=ALPHA, beta=BETA)
        self.capacity, self.checks_schema = capacity, kind in LAZY_KINDS
        self.slots, self.samples = {}, []
        self.written = self.dropped = self.next_serial = 0
        self.highest = 1.0

    def fresh(self, count):
        self.next_serial += count
        return list(range(self.next_serial - count, self.next_serial))

    def append(self, numbers):
        slots = [(self.written + i) % self.capacity for i in range(len(numbers))]
        for slot, number in zip(slots, numbers, strict=True):
            self.slots[slot] = Row(number, self.highest)
        self.written += len(numbers)
        return slots

    def reprioritize(self, slot, priority):
        self.slots[slot].priority = priority
        self.highest = max(self.highest, priority)

    @rule(count=st.integers(0, 12))
    def extend(self, count):
        numbers = self.fresh(count)
        assert self.rb.extend(numbered(numbers)).tolist() == self.append(numbers)

    @rule()
    def add(self):
        numbers = self.fresh(1)
        assert [self.rb.add(numbered(numbers[0]))] == self.append(numbers)

    @has_rows
    @rule(start=st.integers(0, 8))
    def extend_with_own_rows(self, start):
        start %= len(self.slots)
        numbers = [self.slots[slot].serial for slot in range(start, len(self.slots))]
        assert self.rb.extend(self.rb[start:]).tolist() == self.append(numbers)

    @has_rows
    @rule(position=st.integers(0, 8), from_the_end=st.booleans())
    def assign(self, position, from_the_end):
        slot, (number,) = position % len(self.slots), self.fresh(1)
        self.rb[slot - from_the_end * len(self.slots)] = numbered(number)
        self.slots[slot] = Row(number, self.highest)

    @precondition(lambda self: self.slots and self.checks_schema)
    @rule(count=st.integers(1, 12), missing=st.booleans())
    def refused_write(self, count, missing):
        data = numbered(self.fresh(count)).exclude(("next", "obs"))
        if not missing:
            data["next", "obs"] = torch.zeros(count, 2, 1, dtype=torch.float64)
        with pytest.raises(tensorreplay.SchemaError):
            self.rb.extend(data)

    @has_rows
    @rule(size=st.integers(1, 6))
    def sample(self, size):
        sample = self.rb.sample(size)
        drawn = [self.slots[slot] for slot in sample["index"].tolist()]
        assert serials(sample) == [row.serial for row in drawn]
        least = min(row.priority for row in self.slots.values())
        weights = [((row.priority + EPS) / (least + EPS)) ** (-ALPHA * BETA) for row in drawn]
        assert sample["priority_weight"].tolist() == pytest.approx(weights, rel=1e-4)
        self.samples.append((sample, drawn))

    @precondition(lambda self: self.samples)
    @rule(which=st.integers(0, 9), priority=priorities)
    def update_by_sample(self, which, priority):
        sample, drawn = self.samples.pop(which % len(self.samples))
        self.rb.update_priority(sample, torch.full((len(drawn),), priority))
        for slot, row in zip(sample["index"].tolist(), drawn, strict=True):
            if self.slots.get(slot) is row:
                self.reprioritize(slot, priority)
            else:
                self.dropped += 1

    @has_rows
    @rule(updates=st.dictionaries(st.integers(-1, 8), priorities, min_size=1))
    def update_by_index(self, updates):
        updates = {slot: p for slot, p in updates.items() if slot < len(self.slots)}
        index = torch.tensor(list(updates), dtype=torch.int64)
        self.rb.update_priority(index, torch.tensor(list(updates.values())))
        for slot, priority in updates.items():
            if slot >= 0:
                self.reprioritize(slot, priority)

    @has_rows
    @rule(bad=bad_priorities)
    def refused_update(self, bad):
        with pytest.raises(tensorreplay.PriorityError):
            self.rb.update_priority(torch.tensor([0, 0]), torch.tensor([2.0**30, bad]))

    @precondition(lambda self: self.written > 12)
    @rule()
    def empty(self):
        self.rb.empty()
        self.slots, self.written, self.highest = {}, 0, 1.0

    @has_rows
    @rule()
    def priorities_agree(self):
        """A rule and not an invariant, so that several writes can pile up unread."""
        assert_priorities(self.rb, [self.slots[slot].priority for slot in sorted(self.slots)])

    @invariant()
    def rows_agree(self):
        assert serials(self.rb) == [self.slots[slot].serial for slot in sorted(self.slots)]
        assert self.rb.write_count == self.written
        assert self.rb.dropped_updates == self.dropped

    def teardown(self):
        if getattr(self, "slots", None):
            self.priorities_agree()


TestRing = Ring.TestCase
