"""Writes, samples, late updates and changes of members, in any order, beside a naive twin."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorreplay import PriorityError, ReplayBufferEnsemble, dense_batch
from tests.helpers import assert_priorities, buffer, prioritized, rows

CAPACITY = 4
LAYOUTS = [
    {"num_buffer_sampled": 3},
    {"num_buffer_sampled": 3, "lazy": True},
    {"num_buffer_sampled": 2, "dense": True},
    {"mix": "exact"},
    {"mix": "priority"},
]
HANDLINGS = [
    lambda sample: sample,
    lambda sample: sample.reshape(-1),
    lambda sample: dense_batch(sample).reshape(-1)[torch.randperm(sample.numel())],
    lambda sample: sample[..., 1:],
    lambda sample: dense_batch(sample).reshape(2, -1),
]


class Twin:
    """A member as a list of serial numbers, and the priority of each number."""

    def __init__(self, rb, has_priorities):
        self.rb, self.has_priorities = rb, has_priorities
        self.slots, self.written, self.priorities, self.highest = [], 0, {}, 1.0

    def write(self, numbers):
        for number in numbers:
            slot = self.written % CAPACITY
            self.slots[slot : slot + 1] = [number]
            self.priorities[number], self.written = self.highest, self.written + 1

    def clear(self):
        self.slots, self.written, self.highest = [], 0, 1.0


class WriteBack(RuleBasedStateMachine):
    """Every row has its own serial number, so the twin needs no index to know where errors go."""

    @initialize(layout=st.sampled_from(LAYOUTS), kinds=st.lists(st.booleans(), max_size=2))
    def start(self, layout, kinds):
        torch.manual_seed(0)
        self.pooled = layout.get("mix") == "priority"
        self.owners, self.samples, self.dropped_by_former, self.dropped = [], [], 0, 0
        self.twins = {str(i): self.new_twin(kind) for i, kind in enumerate([True, *kinds])}
        self.named = len(self.twins)
        buffers = [twin.rb for twin in self.twins.values()]
        self.rb = ReplayBufferEnsemble(*buffers, names=list(self.twins), on_short="skip", **layout)

    def new_twin(self, has_priorities):
        has_priorities |= self.pooled
        twin = Twin((prioritized if has_priorities else buffer)(CAPACITY), has_priorities)
        twin.extra = len(self.owners) % 3
        self.write_to(twin, 2)
        return twin

    def write_to(self, twin, count):
        start = len(self.owners)
        twin.rb.extend(rows(start, start + count, extra=torch.zeros(count, twin.extra + 1)))
        twin.write(range(start, start + count))
        self.owners += [twin] * count

    def some_name(self, choice):
        return list(self.twins)[choice % len(self.twins)]

    @rule(choice=st.integers(0, 5), count=st.integers(1, CAPACITY + 1))
    def extend(self, choice, count):
        self.write_to(self.twins[self.some_name(choice)], count)

    @rule(choice=st.integers(0, 5))
    def empty_and_refill(self, choice):
        twin = self.twins[self.some_name(choice)]
        twin.rb.empty()
        twin.clear()
        self.write_to(twin, 1)

    @precondition(lambda self: len(self.twins) < 4)
    @rule(has_priorities=st.booleans())
    def add_member(self, has_priorities):
        name, self.named = str(self.named), self.named + 1
        self.twins[name] = self.new_twin(has_priorities)
        self.rb.add_member(self.twins[name].rb, name=name)

    @precondition(lambda self: len(self.twins) > 1)
    @rule(choice=st.integers(0, 5))
    def remove_member(self, choice):
        name = self.some_name(choice)
        self.dropped_by_former += self.rb.remove_member(name).dropped_updates
        del self.twins[name]

    @rule(handling=st.sampled_from(HANDLINGS))
    def sample(self, handling):
        sample = handling(self.rb.sample(6))
        for number in sample["serial"].flatten().tolist():
            assert number in self.owners[number].slots
        self.samples.append(sample)

    @precondition(lambda self: self.samples)
    @rule(choice=st.integers(0, 9), scale=st.sampled_from([0.125, 1.0, 16.0]), keyed=st.booleans())
    def update(self, choice, scale, keyed):
        sample = self.samples[choice % len(self.samples)]
        values = scale * (sample["serial"] % 7 + 1)
        if keyed:
            self.rb.update_tensordict_priority(sample.set("td_error", values))
        else:
            self.rb.update_priority(sample, values)
        numbers = sample["serial"].flatten().tolist()
        for number, value in zip(numbers, values.flatten().tolist(), strict=True):
            twin = self.owners[number]
            if twin not in self.twins.values():
                self.dropped += 1
            elif twin.has_priorities and number in twin.slots:
                twin.priorities[number], twin.highest = value, max(twin.highest, value)
            else:
                self.dropped += twin.has_priorities
        for twin in self.twins.values() if self.pooled else ():
            twin.highest = max(each.highest for each in self.twins.values())

    @precondition(lambda self: self.samples)
    @rule(where=st.integers(0, 9), bad=st.sampled_from([float("nan"), float("inf"), -1.0]))
    def refused_update(self, where, bad):
        sample = self.samples[-1]
        values = torch.full(sample.shape, 99.0)
        values.view(-1)[where % values.numel()] = bad
        with pytest.raises(PriorityError):
            self.rb.update_priority(sample, values)

    @invariant()
    def members_match_their_twins(self):
        assert list(self.rb.members) == list(self.twins)
        assert self.rb.dropped_updates + self.dropped_by_former == self.dropped
        for twin in self.twins.values():
            if twin.has_priorities:
                assert_priorities(twin.rb, [twin.priorities[number] for number in twin.slots])


TestWriteBack = WriteBack.TestCase
TestWriteBack.settings = settings(max_examples=60, stateful_step_count=30)
