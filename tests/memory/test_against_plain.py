"""Whatever is done to a packed storage, it reads as a plain one does."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorreplay import OverlapError
from tests.helpers import LAZY_KINDS, assert_same
from tests.memory.worlds import PADDINGS, World, assert_twins, frames_held, packed, plain

ENDS = st.sampled_from([None, None, None, "terminated", "truncated"])
PLACES = st.lists(st.integers(0, 99), min_size=1, max_size=5)
filled = precondition(lambda self: len(self.twin))


class PackedAgainstPlain(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from([LAZY_KINDS[0], *LAZY_KINDS]),
        capacity=st.sampled_from([1, 2, 5, 12, 30]),
        mode=st.sampled_from(["alone", "interleaved", "grid"]),
        frames=st.sampled_from([4, 1, 2]),
        dim=st.sampled_from([0, -1]),
        shape=st.sampled_from([(2, 5), (3, 50)]),
        padding=st.sampled_from(PADDINGS),
        codec=st.sampled_from([None, None, "zstd", "lz4"]),
        narrow=st.booleans(),
        paired=st.booleans(),
    )
    def build(self, kind, capacity, mode, frames, dim, shape, padding, codec, narrow, paired):
        self.mode, self.narrow, self.frames = mode, narrow, frames
        self.paired, ndim = paired or frames == 1, 1 + (mode == "grid")
        how = {"frames": frames, "dim": dim, **({} if self.paired else {"next_key": None})}
        self.rb = packed(
            capacity,
            kind=kind,
            ndim=ndim,
            deduplicate={"pixels": how},
            compress=codec and dict.fromkeys(["pixels", "action"], codec),
            dtypes={"pixels": torch.uint8, ("collector", "traj_ids"): "int16"} if narrow else None,
        )
        self.twin = plain(capacity, ndim=ndim)
        settings = {"frames": frames, "dim": dim, "shape": shape, "padding": padding, "length": 7}
        self.worlds = [World(number, **settings) for number in range(1 if mode == "alone" else 3)]
        self.spare = World(9, **settings)

    def dressed(self, data):
        if self.mode == "alone":
            data["collector", "traj_ids"] *= 0
        for key in ("pixels", ("next", "pixels")) if self.narrow else ():
            data[key] = data[key].float()
        return data

    def advance(self, world, end):
        if self.mode != "grid":
            return self.dressed(self.worlds[world % len(self.worlds)].step(end))
        ends = [end if number == world else None for number in range(3)]
        return self.dressed(
            torch.stack([w.step(e) for w, e in zip(self.worlds, ends, strict=True)])
        )

    def both(self, change):
        for rb in (self.rb, self.twin):
            change(rb)

    def slots(self, places):
        slots = torch.tensor(places) % len(self.twin)
        return slots, self.twin.storage.grid.index_of(slots)

    @rule(world=st.integers(0, 2), end=ENDS)
    def add(self, world, end):
        step = self.advance(world, end)
        self.both(lambda rb: rb.add(step))

    @rule(turns=st.lists(st.tuples(st.integers(0, 2), ENDS), min_size=1, max_size=14))
    def extend(self, turns):
        steps = torch.stack([self.advance(*turn) for turn in turns], -1)
        self.both(lambda rb: rb.extend(steps))

    @precondition(lambda self: self.frames > 1)
    @rule(world=st.integers(0, 2))
    def refuse_then_accept(self, world):
        steps = torch.stack([self.advance(world, None) for _ in range(3)], -1)
        broken = steps.clone()
        broken[..., 2]["pixels"].neg_().add_(255)
        if self.paired or not steps[..., 1]["next", "done"].all():
            with pytest.raises(OverlapError):
                self.rb.extend(broken)
        self.same_rows()
        self.both(lambda rb: rb.extend(steps))

    @filled
    @rule(places=PLACES)
    def overwrite(self, places):
        rows, index = self.dressed(self.spare.steps(len(places))), self.slots(places)[1]
        self.both(lambda rb: rb.storage.set(index, rows, set_cursor=False))

    @filled
    @rule(places=PLACES)
    def write_back(self, places):
        held, index = frames_held(self.rb), self.slots(places)[1]
        rows = self.rb.storage[index]
        rows["action"] += 1
        self.both(lambda rb: rb.storage.set(index, rows, set_cursor=False))
        assert frames_held(self.rb) == held

    @filled
    @rule(places=PLACES, value=st.integers(0, 9))
    def edit_a_key(self, places, value):
        index = self.slots(places)[1]
        self.both(lambda rb: rb.set_at_("action", value, index))

    @filled
    @rule(places=PLACES)
    def read(self, places):
        slots, index = self.slots(places)
        ours, theirs = self.rb.storage, self.twin.storage
        assert_same(ours.gather_rows(index), theirs.gather_rows(index), ignore=())
        assert_same(ours[-1], theirs[-1], ignore=())
        assert_same(ours[::2], theirs[::2], ignore=())
        for path in (("next", "pixels"), ("action",), ("collector", "traj_ids")):
            torch.testing.assert_close(
                ours.read_column(path, slots), theirs.read_column(path, slots)
            )
            torch.testing.assert_close(self.rb[path], self.twin[path])

    @filled
    @rule(how=st.sampled_from(["empty", "copy", "reload"]))
    def start_over(self, how):
        if how == "empty":
            self.both(lambda rb: rb.empty())
            assert frames_held(self.rb) == 0
        elif how == "copy":
            self.rb = copy.deepcopy(self.rb)
        else:
            self.rb.storage._bind()
            self.rb.storage._restored()

    @invariant()
    def same_rows(self):
        assert_twins(self.rb, self.twin)
        if len(self.twin):
            frames_held(self.rb)


TestPackedAgainstPlain = PackedAgainstPlain.TestCase
TestPackedAgainstPlain.settings = settings(max_examples=40, stateful_step_count=16)
