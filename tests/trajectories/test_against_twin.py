"""Every sampler and view on one storage, against a list of episodes that is worked out anew."""

import itertools

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict

import tensorreplay as tr
from tests.trajectories.data import in_order, reached, slices_of

pytestmark = pytest.mark.filterwarnings("ignore:.*short flat batch")
LENGTH, GAMMA = 3, 0.5


def as_tensordict(rows):
    def column(name):
        return torch.tensor([row[name] for row in rows])

    serial, done, terminated = column("serial"), column("done")[:, None], column("end")[:, None]
    after = {"achieved_goal": serial[:, None], "reward": serial[:, None].float(), "done": done}
    after.update(serial=serial, terminated=done & terminated, truncated=done & ~terminated)
    fields = {"serial": serial, "episode": column("id"), "step_count": column("step")}
    return TensorDict({**fields, "desired_goal": -1 - serial[:, None], "next": after}, [len(rows)])


class Twin:
    """Rows by lane, oldest first."""

    def __init__(self, lanes, steps):
        self.lanes, self.steps = [[] for _ in range(lanes)], steps

    def episodes(self, apart, flags, numbered=False):
        found = []
        for lane in self.lanes:
            latest = {}
            ordered = sorted(lane, key=lambda row: row["step"]) if numbered else lane
            for row in ordered:
                run = latest.get(row["id"] if apart else None)
                joins = run and run[-1]["id"] == row["id"] and not (flags and run[-1]["done"])
                if not joins or (numbered and run[-1]["step"] + 1 != row["step"]):
                    run = latest[row["id"] if apart else None] = []
                    found.append(run)
                run.append(row)
        return found

    @staticmethod
    def places(episodes):
        return {row["serial"]: (run, at) for run in episodes for at, row in enumerate(run)}


def numbers(rows):
    return tuple(row["serial"] for row in rows)


class Trajectories(RuleBasedStateMachine):
    @initialize(
        steps=st.sampled_from([1, 5, 12, 70]),
        layout=st.sampled_from(["one writer", "lanes", "interleaved"]),
    )
    def build(self, steps, layout):
        lanes, self.apart = 1 + (layout == "lanes"), layout == "interleaved"
        self.twin, self.counter = Twin(lanes, steps), itertools.count()
        self.envs = [[-1 - env, 0] for env in range(3 if self.apart else lanes)]
        self.storage = tr.LazyTensorStorage(steps * lanes, ndim=lanes)
        options = {"slice_len": LENGTH, "fragmented": self.apart}
        self.slices = self.on(sampler=tr.SliceSampler(**options))
        self.epochs = self.on(
            sampler=tr.SliceSampler(**options, strict_length=False, replacement=False)
        )
        self.weighted = self.on(sampler=tr.PrioritizedSliceSampler(9, 1, 1, eps=0, **options))
        unit = tr.Sequence(2, burn_in=1, bootstrap=1, dilation=2, fragmented=self.apart)
        self.sequences = self.on(sampler=in_order(), sample_unit=unit)
        self.n_step, self.goals = tr.NStep(3, GAMMA), tr.Hindsight(reached, her_ratio=0.5)
        self.returns = self.on(sampler=in_order(), views=[self.goals, self.n_step])

    def on(self, **parts):
        return tr.TensorDictReplayBuffer(storage=self.storage, **parts)

    @rule(
        script=st.lists(
            st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 0, 0, 1, 2])),
            min_size=1,
            max_size=9,
        ),
        repeats=st.sampled_from([1, 1, 1, 5]),
    )
    def write(self, script, repeats):
        written = [[] for _ in self.twin.lanes]
        for (chosen, ending), (lane, rows) in itertools.product(
            script * repeats, enumerate(written)
        ):
            env, serial = self.envs[chosen if self.apart else lane], next(self.counter)
            done = ending > 0 and (len(written) == 1 or chosen != lane)
            rows.append(
                {"serial": serial, "id": env[0], "step": env[1], "done": done, "end": ending == 1}
            )
            env[:] = [serial, 0] if done else [env[0], env[1] + 1]
        data = [as_tensordict(rows) for rows in written]
        self.slices.extend(torch.stack(data) if len(data) > 1 else data[0])
        for lane, rows in zip(self.twin.lanes, written, strict=True):
            lane[:] = (lane + rows)[-self.twin.steps :]

    @precondition(lambda self: len(self.storage))
    @rule(pick=st.integers(0, 999), rename=st.booleans(), live=st.booleans())
    def edit(self, pick, rename, live):
        rows = [row for lane in self.twin.lanes for row in lane]
        row = rows[pick % len(rows)]
        row.update({"id": -10 - next(self.counter)} if rename else {"done": not row["done"]})
        where = (self.storage[:]["serial"] == row["serial"]).nonzero()
        if live:
            self.storage[tuple(where[0].tolist())].update_(as_tensordict([row])[0])
            self.slices.mark_update(where.squeeze(1))
        else:
            self.storage[tuple(where[0].tolist())] = as_tensordict([row])[0]

    @precondition(lambda self: len(self.storage) > 20)
    @rule()
    def empty(self):
        self.slices.empty()
        self.twin = Twin(len(self.twin.lanes), self.twin.steps)

    @rule(n=st.integers(1, 4), strategy=st.sampled_from(list(tr.HindsightStrategy)))
    def configure(self, n, strategy):
        self.n_step.n, self.goals.strategy = n, strategy

    def windows(self):
        runs = self.twin.episodes(self.apart, self.apart, numbered=self.apart)
        return {
            numbers(run[at : at + LENGTH]) for run in runs for at in range(len(run) - LENGTH + 1)
        }

    @invariant()
    def slices_are_windows(self):
        windows = self.windows()
        assert self.slices.sampler._sampleable_count(self.storage, LENGTH) == len(windows)
        if windows:
            assert set(slices_of(self.slices.sample(8 * LENGTH))) <= windows
        self.slices.sampler.episode_index.check()

    @precondition(lambda self: len(self.storage))
    @rule()
    def an_epoch_visits_every_episode(self):
        runs = self.twin.episodes(self.apart, self.apart, numbered=self.apart)
        self.epochs.sampler._empty()
        places, drawn = Twin.places(runs), slices_of(self.epochs.sample(len(runs) * LENGTH))
        assert len({id(places[piece[0]][0]) for piece in drawn}) == len(runs)
        for piece in drawn:
            run, at = places[piece[0]]
            assert piece == numbers(run[at : at + LENGTH])
            assert len(piece) == min(LENGTH, len(run))

    @invariant()
    def prioritized_slices_start_at_every_row_with_mass(self):
        if not len(self.storage):
            return
        serials = self.storage[:]["serial"].flatten().tolist()
        priorities = dict(zip(serials, self.weighted.sampler.priorities.tolist(), strict=True))
        windows = {window for window in self.windows() if priorities[window[0]]}
        assert self.weighted.can_sample(LENGTH) == bool(windows)
        if windows:
            masses = self.weighted.sampler.priority_index._start_masses
            assert {serials[slot] for slot in masses.nonzero()[0]} == {w[0] for w in windows}
            batch = self.weighted.sample(2 * LENGTH)
            assert set(slices_of(batch)) <= windows
            self.weighted.update_priority(batch, batch["serial"] % 3)

    @precondition(lambda self: len(self.storage))
    @invariant()
    def sequences_stay_in_their_episode(self):
        places = Twin.places(self.twin.episodes(self.apart, True))
        batch = self.sequences.sample(len(self.storage))
        pairs = (batch[key].view(-1, 4).tolist() for key in ("serial", "validity_mask"))
        for serials, valid in zip(*pairs, strict=True):
            run, at = places.pop(serials[1])
            wanted = range(at - 2, at + 5, 2)
            assert serials == [run[min(max(k, 0), len(run) - 1)]["serial"] for k in wanted]
            assert valid == [0 <= k < len(run) for k in wanted]
        assert not places

    @precondition(lambda self: len(self.storage))
    @invariant()
    def returns_follow_the_new_goals(self):
        runs = self.twin.episodes(self.storage.ndim == 1, True)
        places, batch = Twin.places(runs), self.returns.sample(len(self.storage))
        keys = ["serial", "desired_goal", "discount", ("next", "serial"), ("next", "reward")]
        columns = zip(*(batch[key].flatten().tolist() for key in keys), strict=True)
        for position, (serial, goal, discount, following, reward) in enumerate(columns):
            run, at = places[serial]
            taken, relabelled = run[at : at + self.n_step.n], position < len(batch) // 2
            pools = {"future": run[at:], "final": run[-1:], "episode": run}
            pool = numbers(pools[self.goals.strategy]) if self.goals.strategy in pools else places
            assert goal in pool if relabelled else goal == -1 - serial
            rewards = [number == goal if relabelled else number for number in numbers(taken)]
            assert reward == sum(GAMMA**k * value for k, value in enumerate(rewards))
            assert following == taken[-1]["serial"]
            assert discount == GAMMA ** len(taken) * (not (taken[-1]["done"] and taken[-1]["end"]))

    @rule()
    def whole_episodes(self):
        runs = self.twin.episodes(self.storage.ndim == 1, True)
        read = [tuple(episode["serial"].tolist()) for episode in tr.Episodes(self.returns)]
        assert read == sorted(map(numbers, runs))


TestTrajectories = Trajectories.TestCase
TestTrajectories.settings = settings(max_examples=60, stateful_step_count=25)
