"""Replay for several agents: one buffer per policy, or one for their joint steps."""

from tensorreplay.multi_agent.buffer import MultiAgentReplayBuffer
from tensorreplay.multi_agent.policy import PolicyReplayBuffer

__all__ = ["MultiAgentReplayBuffer", "PolicyReplayBuffer"]
