"""Steps from a real PettingZoo task: directly, and through TorchRL's agent groups."""

import pytest
import torch
from mpe2 import simple_adversary_v3

from tests.multi_agent.steps import independent, lockstep

POLICIES = ["adversary", "agent"]


def test_pettingzoo_steps():
    env, sent = simple_adversary_v3.parallel_env(max_cycles=3), []
    groups = {"adversary": ["adversary_0"], "agent": ["agent_0", "agent_1"]}
    rb = independent(POLICIES, unit="episodes", length=4)
    together = lockstep(maps={"group_map": groups}, unit="episodes", length=4)
    observations, _ = env.reset(seed=0)
    while env.agents:
        actions = {name: env.action_space(name).sample() for name in env.agents}
        outcome = env.step(actions)
        for each in (rb, together):
            each.add_pettingzoo(observations, actions, outcome)
        sent.append(torch.from_numpy(observations["agent_1"]))
        observations = outcome[0]
    assert rb["adversary"][:]["observation"].shape == (1, 4, 8)
    for steps in (rb["agent"][1], together.sample(1)[0]["agent_1"]):
        assert torch.equal(steps["observation"][:3], torch.stack(sent))
        assert steps["next", "truncated"].tolist() == [False, False, True, False]


@pytest.fixture(scope="module")
def rollout():
    from torchrl.envs import PettingZooWrapper

    env = PettingZooWrapper(simple_adversary_v3.parallel_env(max_cycles=3), use_mask=True, seed=0)
    return env.rollout(6, break_when_any_done=False), {"group_map": env.group_map}


def test_torchrl_groups_as_timesteps(rollout):
    steps, maps = rollout
    rb, together = independent(POLICIES, maps=maps), lockstep(maps=maps)
    rb.extend(steps), together.extend(steps)
    for key, source in [
        ("observation", ("agent", "observation")),
        (("next", "reward"), ("next", "agent", "reward")),
    ]:
        assert torch.equal(rb["agent"][:][key], steps[source].flatten(0, 1))
        assert torch.equal(together["joint"][:][source], steps[source])
    assert len(rb["adversary"]) == 6
    assert "adversary" not in together.sample(2, "agent")["next"]


def test_torchrl_groups_as_sequences(rollout):
    steps, maps = rollout
    rb = independent(POLICIES, maps=maps, unit="sequences", length=2)
    together = lockstep(maps=maps, unit="sequences", length=2)
    for step in steps:
        rb.add(step), together.add(step)
    for rows in (rb["adversary"][:], together["joint"][:]):
        assert rows["sequence_length"].tolist() == [2, 1, 2, 1]
    rows = together["joint"][:]
    actions = rows["agent", "action"][rows["validity_mask"]]
    assert torch.equal(actions, steps["agent", "action"])
