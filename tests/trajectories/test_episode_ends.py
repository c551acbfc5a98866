"""The one rule for where episodes end, in every reader, against a twin that keeps all rows."""

import itertools
import multiprocessing
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict

import tensorreplay as tr
from tests.trajectories.data import episodes, filled, in_order, slices_of

pytestmark = pytest.mark.filterwarnings("ignore:No trajectory id")
ENV = ("collector", "env_ids")
NAMES = [-(2**63), 2**63 - 1, 0]
LAYOUTS = {
    "flags": [],
    "lanes": [],
    "lanes ids": ["episode"],
    "ids": ["episode"],
    "ids steps": ["episode", "step_count"],
    "ids narrow steps": ["episode", "step_count"],
    "streams": [ENV],
    "streams ids": [ENV, "episode"],
    "streams narrow ids": [ENV, "episode"],
}


class Ends(RuleBasedStateMachine):
    """Each row knows the row that it truly continues, its `parent`."""

    @initialize(
        layout=st.sampled_from(list(LAYOUTS)), size=st.sampled_from([1, 7, 30]), inits=st.booleans()
    )
    def build(self, layout, size, inits):
        self.layout, self.size, self.inits = layout, size, inits
        self.lanes = 2 if "lanes" in layout else 1
        self.by_ids = layout.startswith("ids")
        self.latest = [None] * {"flags": 1, "lanes": 2}.get(layout.split()[0], 3)
        self.rows, self.removed, self.serials = [], set(), itertools.count()
        self.begin(tr.LazyTensorStorage(size * self.lanes, ndim=self.lanes))

    def begin(self, storage):
        def on(**parts):
            return tr.TensorDictReplayBuffer(storage=storage, **parts)

        apart = {"fragmented": "ids" in self.layout and "streams" not in self.layout}
        self.rb = on(sampler=in_order(), views=[tr.NStep(3, 0.5)])
        self.slices = on(sampler=tr.SliceSampler(slice_len=2, **apart))
        self.weighted = on(sampler=tr.PrioritizedSliceSampler(9, 1, 1, slice_len=2, **apart))
        self.sequences = on(sampler=in_order(), sample_unit=tr.Sequence(2, **apart))
        self.sides = None

    def step(self, env, event):
        before = self.latest[env]
        before = None if event == "reset" and self.inits else before
        row = {"serial": next(self.serials), "env": env, "done": event == "done"}
        row["parent"] = before and before["serial"]
        row["step"] = before["step"] + 1 if before else 0
        self.latest[env] = None if row["done"] else row
        return row

    def as_data(self, rows):
        def column(name):
            return torch.tensor([row[name] for row in rows])

        dtype = torch.int32 if "narrow" in self.layout else torch.int64
        after = {"done": column("done"), "reward": torch.ones(len(rows)), "last": column("serial")}
        data = TensorDict(serial=column("serial"), next=after, batch_size=[len(rows)])
        optional = {  # Every episode of an environment has the same id.
            "episode": (column("env") * self.by_ids).to(dtype),
            "step_count": column("step").to(dtype),
            ENV: torch.tensor(NAMES)[column("env")],
        }
        data.update({key: optional[key] for key in LAYOUTS[self.layout]})
        return data.set("is_init", column("step") == 0) if self.inits else data

    @rule(
        script=st.lists(
            st.tuples(st.integers(0, 2), st.sampled_from([""] * 5 + ["done", "reset"])),
            min_size=1,
            max_size=8,
        ),
        then=st.sampled_from([None, None, "all", 0, 1]),
        more=st.booleans(),
    )
    def write(self, script, then, more):
        """No reader looks between these calls."""
        if self.lanes > 1:
            rows = [self.step(k, event * (env != k)) for env, event in script for k in range(2)]
            self.rb.extend(self.as_data(rows).reshape(-1, 2).permute(1, 0))
        else:
            rows = [self.step(env % len(self.latest), event) for env, event in script]
            self.rb.extend(self.as_data(rows))
        self.rows = (self.rows + rows)[-self.size * self.lanes :]
        if then is not None:
            self.end(then)
        if more:
            self.write(script[:2], None, False)

    @rule(which=st.sampled_from(["all", 0, 1]))
    def end(self, which):
        if which == "all" or self.by_ids or self.layout == "flags":
            self.rb.end_episodes()
            self.latest = [None] * len(self.latest)
        else:
            self.rb.end_episodes([which if self.lanes > 1 else NAMES[which]])
            self.latest[which] = None

    @precondition(lambda self: self.rows)
    @rule(pick=st.integers(0, 99))
    def remove(self, pick):
        serial = self.rows[pick % len(self.rows)]["serial"]
        self.rb.remove((self.rb.storage[:]["serial"] == serial).nonzero().squeeze(1))
        self.removed.add(serial)

    @precondition(lambda self: self.rows and not self.sides)
    @rule(size=st.sampled_from([5, 20]))
    def resize(self, size):
        self.rb.resize(size * self.lanes)
        self.size, self.rows = size, self.rows[-size * self.lanes :]

    @precondition(lambda self: self.rows)
    @rule()
    def load(self):
        state = self.rb.state_dict()
        self.begin(tr.LazyTensorStorage(self.size * self.lanes, ndim=self.lanes))
        self.rb.load_state_dict(state)

    @precondition(lambda self: self.rows)
    @rule()
    def split(self):
        self.sides = self.sides or self.rb.split_episodes([0.5, 0.5])
        sides = [set(side[:]["serial"].flatten().tolist()) for side in self.sides if len(side)]
        assert all(any(set(run) <= side for side in sides) for run in self.runs())

    def runs(self):
        found = {}
        for row in self.rows:
            if row["serial"] not in self.removed:
                found[row["serial"]] = (*found.pop(row["parent"], ()), row["serial"])
        return sorted(found.values())

    @invariant()
    def readers_agree(self):
        if not (runs := self.runs()):
            return
        rest = {run[at]: run[at:] for run in runs for at in range(len(run))}
        for rb in (self.rb, self.slices):
            assert tr.Episodes(rb).lengths.tolist() == list(map(len, runs))
        batch = self.rb.sample(len(rest))
        for serial, last in zip(
            batch["serial"].tolist(), batch["next", "last"].tolist(), strict=True
        ):
            assert last == rest[serial][:3][-1]
        for first, second in self.sequences.sample(len(rest))["serial"].view(-1, 2).tolist():
            assert second == rest[first][:2][-1]
        for rb in (self.slices, self.weighted):
            assert rb.can_sample(2) == (len(runs) < len(rest))
            for piece in slices_of(rb.sample(8)) if len(runs) < len(rest) else ():
                assert piece == rest[piece[0]][:2]

    @rule()
    def query(self):
        assert sorted(tuple(each.serial.tolist()) for each in self.rb.query()) == self.runs()


TestEnds = Ends.TestCase
TestEnds.settings = settings(max_examples=40, stateful_step_count=14)


def steps(count, **keys):
    return TensorDict(serial=torch.arange(count), batch_size=[count]).update(keys)


def streams(envs, first=0, **keys):
    after = {"done": torch.zeros(len(envs), dtype=torch.bool)}
    data = steps(len(envs), collector={"env_ids": torch.tensor(envs)}, next=after, **keys)
    return data.set("serial", data["serial"] + first)


def listed(rb):
    return [episode["serial"].tolist() for episode in tr.Episodes(rb)]


def test_episode_ids_cut_within_an_environment_and_never_join_two():
    data = streams([5, 9, 5, 9, 5, 5], episode=torch.tensor([0, 0, 1, 0, 0, 0]))
    assert listed(filled(data)) == [[0], [1, 3], [2], [4, 5]]
    assert [each.serial.tolist() for each in tr.iter_trajectories(data)] == [
        [0],
        [2],
        [4, 5],
        [1, 3],
    ]


def test_an_ended_episode_is_a_truncation_and_no_value_changes():
    data = episodes(5)[:2]
    rb = filled(data, 9, sampler=in_order(), views=[tr.NStep(3, 0.5)])
    rb.end_episodes()
    rb.extend(episodes(5)[2:])
    assert rb.sample(5)["discount"].flatten().tolist() == [0.25, 0.5, 0, 0, 0]
    assert (rb.storage[:].select(*data.keys()) == episodes(5)).all()


def test_rows_without_flags_or_ids_can_be_ended():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(9), sampler=in_order())
    rb.end_episodes()
    for count in (2, 3):
        rb.extend(steps(count))
        rb.end_episodes()
    assert listed(rb) == [[0, 1], [0, 1, 2]]
    for unit, valid in [(tr.Sequence(2, done_key=None), 3), (tr.Sequence(2, "include_reset"), 4)]:
        reader = tr.TensorDictReplayBuffer(storage=rb.storage, sampler=in_order(), sample_unit=unit)
        assert reader.sample(5)["validity_mask"][1::2].sum() == valid


@pytest.mark.parametrize(("envs", "error"), [([0, 1], IndexError), (0.5, TypeError)])
def test_unknown_lanes_are_refused_and_nothing_ends(envs, error):
    rb = filled(episodes(4)[:2], 9)
    with pytest.raises(error, match=r"no environment 1|integers"):
        rb.end_episodes(envs)
    rb.extend(episodes(4)[2:])
    assert listed(rb) == [[0, 1, 2, 3]]


def test_an_environment_that_fell_far_behind_is_found():
    rb = filled(streams([7] + [1] * 2000), 3000)
    rb.end_episodes([7, 8])
    rb.extend(streams([7, 1]))
    assert tr.Episodes(rb).lengths.tolist() == [1, 2001, 1]


def test_subsets_ensembles_and_pickles_end_episodes():
    a, b = filled(streams([0, 1]), 9), filled(streams([0, 1]), 9)
    tr.ReplayBufferEnsemble(a, b).end_episodes(0)
    b.subset(lambda rows: rows["serial"] >= 0).end_episodes()
    a = pickle.loads(pickle.dumps(a))
    for rb in (a, b):
        rb.extend(streams([0, 1], 2))
    assert (listed(a), listed(b)) == ([[0], [1, 3], [2]], [[0], [1], [2], [3]])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_another_process_ends_episodes():
    rb = filled(streams([0, 1]), 9, shared=True)
    reader = tr.Episodes(rb)
    assert len(reader) == 2
    child = multiprocessing.get_context("fork").Process(target=rb.end_episodes, args=(1,))
    child.start()
    child.join()
    rb.extend(streams([0, 1], 2))
    assert reader.lengths.tolist() == [2, 1, 1]


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "ListStorage"])
@pytest.mark.parametrize(
    ("inits", "lengths"),
    [
        (torch.tensor([[1, 1], [1, 0], [1, 1]]).bool(), [2, 1]),
        (torch.tensor([1.0, 0.0, 2.0]).view(3, 1, 1), [2, 1]),
        (torch.zeros(3, 0), [3]),
    ],
)
def test_is_init_may_have_any_shape(kind, inits, lengths):
    rb = filled(steps(3, episode=torch.zeros(3), is_init=inits), kind=kind)
    assert tr.Episodes(rb).lengths.tolist() == lengths


def test_slices_that_are_written_back_leave_episodes_with_ids_whole():
    rb = filled(episodes(9), sampler=tr.SliceSampler(slice_len=2))
    for _ in range(5):
        batch = rb.sample(2)
        rb[batch["index"][:, 0]] = batch
    assert tr.Episodes(rb).lengths.tolist() == [9]


def test_a_step_count_that_restarts_is_no_duplicate():
    data = torch.cat([episodes(4)[:3], episodes(4, first=10).set("episode", torch.zeros(4).long())])
    rb = filled(data.exclude("is_init"), sampler=tr.SliceSampler(slice_len=2, fragmented=True))
    assert listed(rb) == [[0, 1, 2], [10, 11, 12, 13]]


def test_a_query_and_the_list_agree_on_bare_ids():
    rb = filled(steps(4, traj_ids=torch.tensor([0, 1, 0, 1])))
    assert [each.serial.tolist() for each in rb.query()] == listed(rb) == [[0, 2], [1, 3]]


def test_new_slices_of_each_environment_are_served_once_through_wraparound_and_a_load():
    def make():
        sampler = tr.StreamingSliceSampler(slice_len=3)
        return tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(20), sampler=sampler)

    rb = make()
    for first in range(0, 90, 9):
        rb.extend(streams([4, 8, 8, 4, 8, 8, 8, 8, 4], first))
        found = slices_of(rb.sample(3))
        state, rb = rb.state_dict(), make()
        rb.load_state_dict(state)
        found += slices_of(rb.sample(6))
        assert (torch.tensor(found) - first).tolist() == [[1, 2, 4], [5, 6, 7], [0, 3, 8]]
