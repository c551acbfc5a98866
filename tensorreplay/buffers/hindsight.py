"""The buffer for goal-conditioned agents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorreplay.buffers.tensordict import TensorDictReplayBuffer
from tensorreplay.views import View
from tensorreplay.views.hindsight import Hindsight, HindsightStrategy


def _of_view(name: str, settable: bool = True) -> Any:
    def write(self: HERReplayBuffer, value: Any) -> None:
        setattr(self._hindsight, name, value)

    def read(self: HERReplayBuffer) -> Any:
        return getattr(self._hindsight, name)

    return property(read, write if settable else None, doc=f"The `Hindsight` view's `{name}`.")


class HERReplayBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` whose first view is a `Hindsight`, which explains the arguments.

    >>> def reached(rows):
    ...     return rows["next", "achieved_goal"] == rows["desired_goal"]
    >>> rb = HERReplayBuffer(reached, her_ratio=0.5, storage=LazyTensorStorage(8))
    >>> after = {"achieved_goal": 1, "reward": 0.0, "done": True}
    >>> _ = rb.add(TensorDict({"desired_goal": 9, "next": after}))
    >>> batch = rb.sample(2)
    >>> batch["desired_goal"], batch["next", "reward"]
    (tensor([1, 9]), tensor([1., 0.]))
    """

    reward_fn, her_ratio, strategy = map(_of_view, ("reward_fn", "her_ratio", "strategy"))
    goal_key, achieved_goal_key = _of_view("goal_key", False), _of_view("achieved_goal_key", False)
    reward_key, end_key = _of_view("reward_key", False), _of_view("end_key", False)

    def __init__(
        self,
        reward_fn: Callable[[Any], torch.Tensor],
        *,
        her_ratio: float = 0.8,
        strategy: HindsightStrategy | str = "future",
        goal_key: Any = "desired_goal",
        achieved_goal_key: Any = "achieved_goal",
        reward_key: Any = ("next", "reward"),
        end_key: Any = ("next", "done"),
        traj_key: Any = None,
        fragmented: bool | None = None,
        views: Sequence[View] = (),
        **kwargs: Any,
    ) -> None:
        self._hindsight = Hindsight(
            reward_fn,
            her_ratio=her_ratio,
            strategy=strategy,
            goal_key=goal_key,
            achieved_goal_key=achieved_goal_key,
            reward_key=reward_key,
            end_key=end_key,
            traj_key=traj_key,
            fragmented=fragmented,
        )
        super().__init__(views=(self._hindsight, *views), **kwargs)
