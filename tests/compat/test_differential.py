"""Any sequence of calls gives the same results in tensorreplay and in TorchRL.

The rules keep clear of the differences that `docs/migrating.md` lists, and of nothing else.
Random draws differ, so a sample is compared with what TorchRL stores in the same places.
"""

import copy
import math

import numpy as np
import pytest
import torch
import torchrl.data
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDictBase

import tensorreplay
from tests.helpers import LAZY_KINDS, LIST_KINDS, numbered

ERRORS = (IndexError, KeyError, TypeError, ValueError, RuntimeError)
priorities = st.sampled_from([0.125, 0.5, 1.0, 2.0, 7.0])
stored = precondition(lambda self: len(self.ours))


def plain(value):
    """Everything about a result that should agree, in a form that `==` compares."""
    if isinstance(value, TensorDictBase):
        leaves = value.exclude("index_generation").items(True, True)
        return tuple(value.batch_size), {key: plain(leaf) for key, leaf in leaves}
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.tolist()
    return [plain(each) for each in value] if isinstance(value, (list, tuple)) else value


def layout(sample):
    leaves = sample.exclude("index_generation").items(True, True)
    shapes = {key: (leaf.dtype, leaf.shape) for key, leaf in leaves}
    return type(sample), sample.batch_size, sample.device, shapes


class Twins(RuleBasedStateMachine):
    lanes = ()
    kinds = LAZY_KINDS + LIST_KINDS

    @initialize(data=st.data())
    def build(self, data):
        def choose(*options):
            return data.draw(st.sampled_from(options))

        self.kind, self.steps = choose(*self.kinds), choose(1, 2, 5, 8)
        self.sampler = choose("random", "ordered", "prioritized")
        self.labelled, self.tracked = choose(True, False), choose(False, True)
        self.alpha, self.beta = choose(1.0, 0.6, 0.0), choose(1.0, 0.4)
        self.with_errors = self.labelled and self.sampler == "prioritized" and choose(False, True)
        self.serial = 0
        self.ours, self.theirs = self.make(tensorreplay), self.make(torchrl.data)

    def make(self, lib):
        capacity = self.steps * math.prod(self.lanes)
        options = {"ndim": 2} if self.lanes else {}
        samplers = {
            "random": lib.RandomSampler,
            "ordered": lambda: lib.SamplerWithoutReplacement(shuffle=False),
            "prioritized": lambda: lib.PrioritizedSampler(capacity, self.alpha, self.beta),
        }
        writer = lib.TensorDictRoundRobinWriter if self.labelled else lib.RoundRobinWriter
        return (lib.TensorDictReplayBuffer if self.labelled else lib.ReplayBuffer)(
            storage=getattr(lib, self.kind)(capacity, **options),
            sampler=samplers[self.sampler],
            writer=writer(track_generations=self.tracked),
        )

    def rows(self, *shape):
        count = math.prod(shape)
        self.serial += count
        data = numbered(torch.arange(self.serial - count, self.serial).reshape(shape))
        if self.with_errors:
            data["td_error"] = (data["serial"] % 5 + 1) / 2
        return data

    def both(self, call, compare=plain):
        """Return both results, having checked that they agree, or None if both calls fail."""
        try:
            expected = call(self.theirs)
        except ERRORS as error:
            with pytest.raises(next(kind for kind in ERRORS if isinstance(error, kind))):
                call(self.ours)
            return None
        actual = call(self.ours)
        assert compare(actual) == compare(expected)
        return actual, expected

    def contents(self, data):
        """With lanes, TorchRL stores only the time step as `index`, and samples both.

        Its lazy stacks also leave a sample's weights behind in the stored rows.
        """
        data = data.exclude("priority_weight")
        return plain(data.exclude("index") if self.lanes else data)

    @property
    def length(self):
        return len(self.ours) // math.prod(self.lanes)

    @rule()
    def add(self):
        row = self.rows(*self.lanes)
        if not (self.lanes and self.labelled):  # There, TorchRL's `add` fails after writing.
            self.both(lambda rb: rb.add(row.clone()))

    @rule(count=st.integers(1, 9))
    def extend(self, count):
        data = self.rows(*self.lanes, count)
        if not (self.lanes and self.labelled and count == 1):  # And so does this.
            self.both(lambda rb: rb.extend(data.clone()))

    @rule(forget=st.booleans(), really=st.integers(0, 2))
    def empty(self, forget, really):
        if not really:
            self.both(lambda rb: rb.empty(empty_write_count=forget))

    @stored
    @rule(data=st.data())
    def read(self, data):
        length = self.lanes[0] if self.lanes else self.length
        position, bound = st.integers(-length, length - 1), st.none() | st.integers(-9, 9)
        positions = st.lists(position, min_size=1, max_size=4)
        index = data.draw(
            position
            | position.map(np.int64)
            | st.integers(length, 12)
            | st.builds(slice, bound, bound, st.sampled_from([None, 2]))
            | positions
            | positions.map(torch.tensor)
            | positions.map(np.array)
        )
        if self.lanes and isinstance(index, (int, np.integer)):
            index = [index]  # TorchRL cannot read a single lane.
        if not isinstance(index, slice) or range(length)[index]:
            self.both(lambda rb: rb[index], self.contents)

    @stored
    @rule(key=st.sampled_from(["serial", ("next", "obs"), "absent"]))
    def read_key(self, key):
        self.both(lambda rb: rb[key])

    @precondition(lambda self: len(self.ours) and not self.lanes and self.kind in LAZY_KINDS)
    @rule(data=st.data())
    def edit(self, data):
        position = data.draw(st.integers(0, self.length - 1))
        value = torch.full((3,), float(self.serial))
        self.both(lambda rb: rb.set_at_("obs", value, position) and None)

    @precondition(lambda self: len(self.ours) and not self.lanes)
    @rule(data=st.data(), whole=st.booleans())
    def write_back(self, data, whole):
        index = slice(self.length) if whole else data.draw(st.integers(0, self.length - 1))

        def call(rb):
            rows = rb[index].clone()
            rows["obs"] = rows["obs"] + 1
            rb[index] = rows

        # Without its `index`, this is a new row to us, with a new priority and generation.
        renews = not self.labelled and (self.tracked or self.sampler == "prioritized")
        if not renews and not (whole and self.kind in LIST_KINDS):
            self.both(call)

    @precondition(lambda self: len(self.ours) and self.sampler == "prioritized")
    @rule(data=st.data(), form=st.sampled_from(["tensor", "numpy", "scalar"]))
    def update_priority(self, data, form):
        places = [st.integers(0, size - 1) for size in (self.length, *self.lanes)]
        index = torch.tensor(data.draw(st.lists(st.tuples(*places), min_size=1, max_size=4)))
        index = index if self.lanes else index[:, 0]
        values = torch.tensor([data.draw(priorities) for _ in index])
        priority = {"tensor": values, "numpy": values.numpy(), "scalar": float(values[0])}[form]
        self.both(lambda rb: rb.update_priority(index, priority))

    @precondition(lambda self: len(self.ours) and self.tracked and not self.lanes)
    @rule(data=st.data(), versioned=st.booleans(), newer=st.booleans())
    def update_if_present(self, data, versioned, newer):
        def some(values):
            return torch.tensor(data.draw(st.lists(values, min_size=3, max_size=3)))

        index = some(st.integers(0, self.length - 1))
        generation = self.theirs.writer.generations_of(index) - some(st.integers(0, 1))
        options = {"patch": {"obs": index[:, None].expand(3, 3) + 0.5}}
        if versioned:
            version = self.theirs["serial"][index] + some(st.integers(-1, 1))
            options.update(version_key="serial", version=version, require_newer=newer)
        self.both(
            lambda rb: rb.update_if_present(index=index, generation=generation, **options),
            lambda result: plain([result.updated, result.version_rejected, result.stale_count]),
        )

    @rule(size=st.sampled_from([None, 1, 3, 40]))
    def sample(self, size):
        self.both(lambda rb: rb.can_sample(size))
        drawn = self.both(lambda rb: rb.sample(size, return_info=True), lambda out: layout(out[0]))
        if drawn is None:
            return
        (batch, info), (_, their_info) = drawn
        assert set(info) - {"index_generation"} == set(their_info) - {"index_generation"}
        if self.sampler == "ordered":
            assert plain(info["index"]) == plain(their_info["index"])
            assert self.ours.sampler.ran_out == self.theirs.sampler.ran_out
        index = info["index"]
        expected = self.theirs._collate_fn(self.theirs.storage.get(index))
        keys = ("serial", "obs", "next")
        assert plain(batch.select(*keys)) == plain(expected.select(*keys))
        if self.tracked:
            generations = self.theirs.writer.generations_of(index)
            assert plain(info["index_generation"]) == plain(generations)
        if self.sampler == "prioritized":
            slots = index[0] * self.lanes[0] + index[1] if self.lanes else index
            masses = torch.tensor([self.theirs.sampler._sum_tree[i] for i in range(len(self.ours))])
            weights = (masses[slots] / masses.min()) ** -self.beta
            torch.testing.assert_close(info["priority_weight"], weights)

    @precondition(lambda self: self.kind != "LazyMemmapStorage")
    @rule()
    def go_on_with_a_copy(self):
        self.ours = copy.deepcopy(self.ours)

    @invariant()
    def the_contents_agree(self):
        self.both(lambda rb: (len(rb), rb.write_count, rb.stats()))
        if len(self.ours):
            self.both(lambda rb: rb[:], self.contents)


class TwinsWithLanes(Twins):
    lanes, kinds = (3,), LAZY_KINDS


Twins.TestCase.settings = settings(max_examples=60, stateful_step_count=15)
TwinsWithLanes.TestCase.settings = settings(max_examples=25, stateful_step_count=15)
TestFlat, TestLanes = Twins.TestCase, TwinsWithLanes.TestCase
