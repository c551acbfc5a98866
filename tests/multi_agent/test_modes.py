"""Independent and lockstep replay of timesteps."""

import math

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from tensorreplay import MultiAgentReplayBuffer, PolicyReplayBuffer, PriorityError, SchemaError
from tests.helpers import assert_frequencies
from tests.multi_agent.steps import agent, independent, joint, lockstep, stored

STEPS = [joint(a=1, b=11), joint(a=2), joint(a=3, b=13)]
MASKED = joint(a=[1, 2, 3], b=agent([11, 0, 13], mask=[True, False, True]))
every_route = pytest.mark.parametrize(
    "write",
    [
        lambda rb: [rb.add(step) for step in STEPS],
        lambda rb: rb.extend(STEPS),
        lambda rb: rb.extend(lazy_stack(STEPS)),
        lambda rb: rb.extend(MASKED),
        lambda rb: rb.add(MASKED),
    ],
    ids=["add", "list", "lazy stack", "mask", "environments"],
)


def test_each_policy_has_its_own_schema_capacity_and_settings():
    rb = MultiAgentReplayBuffer(
        {"cat": PolicyReplayBuffer(2, prioritized=True), "mouse": PolicyReplayBuffer(8)}
    )
    rb.extend(TensorDict(cat={"x": torch.ones(5, 3)}, mouse={"y": torch.arange(5)}, batch_size=[5]))
    batch = rb.sample(200)
    assert (len(rb["cat"]), len(rb["mouse"]), len(rb)) == (2, 5, 7)
    assert batch["cat", "x"].shape == (200, 3)
    assert_frequencies(batch["mouse", "y"], [1] * 5)
    assert "priority_weight" in batch["cat"] and "priority_weight" not in batch["mouse"]
    assert rb.sample(4, "mouse")["y"].shape == (4,)


@every_route
def test_independent_rings_leave_out_absent_agents(write):
    write(rb := independent())
    assert (stored(rb, "a"), stored(rb, "b")) == ([1, 2, 3], [11, 13])


@every_route
def test_lockstep_keeps_joint_steps_together_and_masks_absent_agents(write):
    write(rb := lockstep())
    seen = {
        tuple(row[name, "obs"].item() for name in "ab" if row[name, "mask"])
        for row in rb.sample(40)
    }
    assert seen == {(1, 11), (2,), (3, 13)}
    assert set(rb.sample(2, "b").keys()) == {"b", "index"}


@pytest.mark.filterwarnings("error")
def test_an_agent_may_join_lockstep_late():
    rb = lockstep()
    rb.add(joint(a=1))
    rb.add(joint(a=2, b=12))
    assert stored(rb, "joint", ("b", "mask")) == [False, True]


@pytest.mark.parametrize("make", [independent, lockstep])
def test_a_mistyped_name_creates_nothing(make):
    rb = make()
    rb.add(joint(a=1, b=2))
    for call in (
        lambda: rb["c"],
        lambda: rb.sample(1, "c"),
        lambda: rb.can_sample(1, "c"),
        lambda: rb.update_priority(rb.sample(1), [1.0], "c"),
        lambda: rb.add(joint(a=1, c=2)),
    ):
        with pytest.raises(KeyError, match="'c'"):
            call()
    assert rb.policies == ["a", "b"] and "c" not in rb
    assert len(rb["a"]) == 1


def test_agents_find_their_policy_by_map_group_or_name():
    maps = {"policy_map": {"boss": "b", "a_2": "b"}, "group_map": {"a": ["scout"]}}
    rb = independent(maps=maps)
    rb.add(joint(a_0=1, a_1=2, a_2=3, boss=4, scout=5))
    assert (stored(rb, "a"), stored(rb, "b")) == ([1, 2, 5], [3, 4])


def test_a_group_is_split_among_its_agents_policies_and_shared_entries_reach_all():
    maps = {"policy_map": {"x": "a", "y": "b", "z": "a"}, "group_map": {"team": list("xyz")}}
    rb = independent(maps={**maps, "shared_keys": ["world"]})
    observations = torch.tensor([[1, 2, 3], [4, 5, 6]])
    steps = joint([2], team=TensorDict(obs=observations, mask=observations != 4, batch_size=[2, 3]))
    steps["next", "team"] = TensorDict(reward=-observations, batch_size=[2, 3])
    steps["next", "done"], steps["world", "time"] = torch.tensor([False, True]), torch.arange(2)
    rb.extend(steps)
    assert (stored(rb, "a"), stored(rb, "b")) == ([1, 3, 6], [2, 5])
    assert stored(rb, "a", ("next", "reward")) == [-1, -3, -6]
    assert stored(rb, "a", ("next", "done")) == [False, False, True]
    assert stored(rb, "a", ("world", "time")) == [0, 0, 1]


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"b_0": agent(1), "b_1": agent(2).set("obs", torch.ones(2).long())}, SchemaError),
        ({"b": agent(1, td_error=math.nan)}, PriorityError),
        ({"b": agent(1, mask=0.5)}, SchemaError),
    ],
)
def test_a_refused_write_changes_no_policy(bad, error, filled):
    rb = independent(prioritized=True)
    if filled:
        rb.add(joint(a=0, b=0))
    before = rb.stats()
    with pytest.raises(error):
        rb.add(joint(a=1, **bad))
    assert rb.stats() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rb: rb.add([1]), "is a TensorDict"),
        (lambda rb: rb.add(TensorDict(obs=1)), "a TensorDict per agent"),
        (lambda rb: rb.extend(joint(a=1)), "needs a batch dimension"),
        (lambda rb: rb.add(joint(a=[[1]])), "batch size"),
        (lambda rb: rb.extend([joint(a=1), joint(a=agent(1, more=2))]), "differ"),
        (lambda rb: rb.sample(1), "cannot sample for 'a'"),
        (lambda rb: MultiAgentReplayBuffer({"a": rb["a"], "b": rb["a"]}), "one buffer"),
        (lambda rb: MultiAgentReplayBuffer({"a": 100}), "expected a PolicyReplayBuffer"),
        (lambda rb: MultiAgentReplayBuffer(rb["a"]), "name the policies"),
        (lambda rb: independent(maps={"policy_map": {"x": "c"}}), "maps to 'c'"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError, KeyError, RuntimeError), match=message):
        call(independent())
