"""Sequences, episodes and fragments."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tensorreplay import PolicyReplayBuffer, SchemaError
from tests.multi_agent.steps import agent, episode, independent, joint, lockstep, stored

SEQUENCES = {"unit": "sequences", "length": 5, "burn_in": 2, "state_keys": ["state"]}
PAIRS = {"unit": "sequences", "length": 2}


@pytest.mark.parametrize("make", [independent, lockstep])
@pytest.mark.parametrize("piece", [1, 4, 10])
def test_the_worked_example(make, piece):
    rb = make("a", **SEQUENCES)
    for steps in joint(a=episode(1, 10)).split(piece):
        rb.extend(steps)
    rows = rb["a"][:]
    own = rows.get("a", rows)
    assert own["obs"].tolist() == [
        [0, 0, 1, 2, 3],
        [2, 3, 4, 5, 6],
        [5, 6, 7, 8, 9],
        [8, 9, 10, 0, 0],
    ]
    assert own["state"].tolist() == [0, 101, 104, 107]
    assert rows["sequence_length"].tolist() == [5, 5, 5, 3]
    assert torch.equal(rows["validity_mask"], own["obs"] > 0)
    assert own["obs"][rows["learning_mask"]].tolist() == list(range(1, 11))


@pytest.mark.parametrize(("zero", "states"), [(False, [-1, -2, -5]), (True, [0, 0, 0])])
def test_the_state_that_enters_a_sequence_is_stored_or_zeroed(zero, states):
    rb = independent("a", **SEQUENCES, zero_state=zero)
    rb.extend(joint(a=episode(1, 7).set("state", -torch.arange(1, 8))))
    assert stored(rb, "a", "state") == states
    assert "state" not in rb["a"][:]["next"]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 4), st.data())
def test_no_sequence_is_cut_across_episodes(lengths, length, data):
    burn_in, piece = data.draw(st.integers(0, length - 1)), data.draw(st.integers(1, 9))
    rb = independent("a", 32, **{**SEQUENCES, "length": length, "burn_in": burn_in})
    spans = list(itertools.pairwise(itertools.accumulate(lengths, initial=1)))
    for steps in joint(a=torch.cat([episode(first, end - 1) for first, end in spans])).split(piece):
        rb.extend(steps)
    expected, states = [], []
    for first, end in spans:
        for start in range(first - burn_in, end - burn_in, length - burn_in):
            expected.append([n * (first <= n < end) for n in range(start, start + length)])
            states.append(99 + start if start > first else 0)
    assert (stored(rb, "a"), stored(rb, "a", "state")) == (expected, states)


@pytest.mark.parametrize("make", [independent, lockstep])
@pytest.mark.parametrize(
    ("key", "values"),
    [
        (("next", "truncated"), [False, False, True, False, False]),
        ("is_init", [True, False, False, True, False]),
        (("collector", "traj_ids"), [7, 7, 7, 9, 9]),
    ],
)
def test_the_joint_step_may_mark_episodes(make, key, values):
    rb = make("a", **PAIRS)
    steps = TensorDict({("a", "obs"): [1, 2, 3, 4, 5], key: values}, [5])
    for step in steps:
        rb.add(step)
    assert stored(rb, "a", ("a", "obs") if make is lockstep else "obs") == [[1, 2], [3, 0], [4, 5]]


def test_agents_and_environments_each_have_their_own_sequences():
    rb = independent("a", **PAIRS)
    rb.add(joint(a_0=[1, 3], a_1=[11, 13]))
    rb.add(joint(a_0=5), env=2)
    rb.extend(joint(a_0=[[2], [4]], a_1=[[12], [14]]))
    rb.flush(env=1)
    assert sorted(stored(rb, "a")) == [[1, 2], [3, 4], [11, 12], [13, 14]]
    rb.flush()
    assert stored(rb, "a")[4:] == [[5, 0]]


def test_an_agent_that_left_ends_its_episode_with_the_environment():
    rb = independent(unit="episodes", length=3)
    for step, done in ((joint(a=1, b=11), False), (joint(a=2), True), (joint(a=3, b=13), True)):
        rb.add(step.set(("next", "done"), torch.tensor(done)))
    assert (stored(rb, "a"), stored(rb, "b")) == ([[1, 2, 0], [3, 0, 0]], [[11, 0, 0], [13, 0, 0]])


def test_a_lockstep_episode_lasts_until_every_agent_is_done():
    rb = lockstep(unit="episodes", length=4)
    for step in (joint(a=1), joint(a=2, b=agent(12, True)), joint(a=agent(3, True))):
        rb.add(step)
    rb.add(joint(b=agent(14, True)))
    assert stored(rb, "joint", ("a", "obs")) == [[1, 2, 3, 0], [0] * 4]
    assert rb["joint"][:]["b", "mask"].int().tolist() == [[0, 1, 0, 0], [1, 0, 0, 0]]


def test_policies_may_have_different_units():
    rb = independent("a", unit="episodes", length=3)
    rb = type(rb)({"a": rb["a"], "b": PolicyReplayBuffer(8)})
    rb.extend(joint(a=episode(1, 2), b=episode(1, 2)))
    assert (stored(rb, "a"), stored(rb, "b")) == ([[1, 2, 0]], [1, 2])


def test_fragments_are_kept_as_written():
    rb = independent("a", unit="fragments", length=3)
    rb.extend(joint(a=agent([1, 2, 3], [False, True, False])))
    rb.extend(joint(a=[4, 5]))
    assert stored(rb, "a") == [[1, 2, 3], [4, 5, 0]]
    with pytest.raises(KeyError, match="the state that enters it"):
        independent("a", unit="fragments", length=3, state_keys="state").extend(joint(a=[1]))


def test_an_episode_past_the_length_is_refused_until_it_is_dropped():
    rb = independent("a", unit="episodes", length=2)
    rb.extend(joint(a=[1, 2]))
    with pytest.raises(ValueError, match="3 steps do not fit"):
        rb.add(joint(a=3))
    rb.flush(drop=True)
    rb.extend(joint(a=episode(7, 8)))
    assert stored(rb, "a") == [[7, 8]]


def test_waiting_steps_are_copies_and_survive_a_refused_write():
    rb, step = independent(**PAIRS), joint(a=1, b=11)
    rb.add(step)
    step.zero_()
    with pytest.raises(SchemaError, match="expected shape"):
        rb.add(joint(a=9, b=agent(9).set("obs", torch.ones(2).long())))
    rb.add(joint(a=2, b=12))
    assert (stored(rb, "a"), stored(rb, "b")) == ([[1, 2]], [[11, 12]])


def test_empty_forgets_waiting_steps():
    rb = independent("a", **PAIRS)
    rb.extend(joint(a=[1, 2, 3]))
    rb.empty()
    rb.extend(joint(a=[7, 8]))
    assert stored(rb, "a") == [[7, 8]]


def test_steps_must_say_where_episodes_end_and_hold_their_states():
    with pytest.raises(KeyError, match="where episodes end"):
        independent("a", **PAIRS).add(TensorDict(a={"obs": 1}))
    with pytest.raises(KeyError, match=r"hidden.*missing"):
        independent("a", **PAIRS, state_keys=["hidden"]).add(joint(a=1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unit": "steps"}, "unit must be one of"),
        ({"unit": "episodes"}, "needs a length"),
        ({"length": 4}, "need a unit"),
        ({**PAIRS, "burn_in": 2}, "below length"),
        ({"unit": "episodes", "length": 4, "burn_in": 1}, "burn_in needs"),
        ({**PAIRS, "zero_state": True}, "needs state_keys"),
        ({"alpha": 0.5}, "need prioritized"),
        ({"anneal_steps": 5}, "need priorities"),
        ({"prioritized": True, "final_beta": 1}, "needs anneal_steps"),
        ({"prioritized": True, "reduction": 1.5}, "from 0 to 1"),
        ({"learning_starts": -1}, "learning_starts"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PolicyReplayBuffer(4, **settings)
