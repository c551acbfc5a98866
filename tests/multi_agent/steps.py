"""Joint steps in which every number tells where it came from."""

import torch
from tensordict import TensorDict

from tensorreplay import MultiAgentReplayBuffer, PolicyReplayBuffer


def agent(observation, done=False, **extra):
    """One agent's steps, of any batch shape. The state that leaves a step is 100 + observation."""
    observation = torch.as_tensor(observation)
    after = {"state": 100 + observation, "done": torch.as_tensor(done).expand(observation.shape)}
    return TensorDict(obs=observation, next=after, **extra, batch_size=observation.shape)


def episode(first, last):
    """The observations from `first` to `last`, which ends the episode."""
    observations = torch.arange(first, last + 1)
    return agent(observations, observations == last)


def joint(batch_size=None, **agents):
    """Joint steps of TensorDicts, or of the observations for `agent`."""
    agents = {k: v if isinstance(v, TensorDict) else agent(v) for k, v in agents.items()}
    shape = next(iter(agents.values())).batch_size if batch_size is None else batch_size
    return TensorDict(agents, batch_size=shape)


def independent(policies="ab", capacity=16, maps=None, **settings):
    rings = {name: PolicyReplayBuffer(capacity, **settings) for name in policies}
    return MultiAgentReplayBuffer(rings, **maps or {})


def lockstep(policies="ab", capacity=16, maps=None, **settings):
    maps = maps or {"policy_map": {name: name for name in policies}}
    return MultiAgentReplayBuffer(PolicyReplayBuffer(capacity, **settings), **maps)


def stored(rb, policy, key="obs"):
    return rb[policy][:][key].tolist() if len(rb[policy]) else []
