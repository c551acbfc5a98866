"""The sample unit of transitive value learning."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorreplay.indexes.boundaries import Boundaries
from tensorreplay.indexes.episodes import as_index, flat_slots
from tensorreplay.schema import as_key
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE
from tensorreplay.views.base import EpisodeView
from tensorreplay.views.units import ANCHOR, VALID, Info, SampleUnit

OFFSET = "step_offset"


class SubgoalTriplet(SampleUnit, EpisodeView):
    """Each anchor stands for four rows of its episode: a state, a subgoal, a goal, a policy goal.

    The state is the anchor, or the row before it if the anchor ends its episode. Both goals come
    later, and the subgoal is uniform from the state up to just before the goal. The batch is
    flat. Its metadata is `step_offset` from the state, `anchor_index`, and `validity_mask`, which
    is False for an episode of one row.

    Args:
        goal_discount: The goal's distance is geometric with this ratio, cut off at the episode's
            end. With None it is uniform over the rest of the episode.
        policy_goal_discount: The same for the policy goal, which is drawn independently.
        done_key: Flags each episode's last row. Stored episode ids count too, as for `Sequence`.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sample_unit=SubgoalTriplet())
    >>> _ = rb.extend(TensorDict({"next": {"done": torch.tensor([False, True])}}, batch_size=[2]))
    >>> rb.sample(1)["index"]
    tensor([0, 0, 1, 1])
    """

    num_records = 4
    added_keys = (OFFSET, ANCHOR, VALID)

    def __init__(
        self,
        *,
        goal_discount: float | None = 0.99,
        policy_goal_discount: float | None = None,
        done_key: Any = DONE,
    ) -> None:
        self.goal_discount = _discount("goal_discount", goal_discount)
        self.policy_goal_discount = _discount("policy_goal_discount", policy_goal_discount)
        self.done_key = as_key(done_key)
        self._boundaries = Boundaries.of_views(None, self.done_key, False, False)

    def expand(self, index: Any, info: Info, storage: Storage) -> tuple[Any, Info]:
        anchors, rows = flat_slots(storage, index), self.num_records
        noise = self._stream(storage).numpy_generator().random((3, len(anchors)))
        with storage.mutex:
            table = self._table(storage)
            before, after = table.locate(anchors)
            back = (after == 0) & (before > 0)
            reach = after + back
            offsets = np.zeros((len(anchors), rows), np.int64)
            offsets[:, 2] = _distances(noise[0], reach, self.goal_discount)
            offsets[:, 3] = _distances(noise[1], reach, self.policy_goal_discount)
            offsets[:, 1] = noise[2] * offsets[:, 2]
            slots = table.shift(anchors, offsets - back[:, None]).reshape(-1)
        info, anchor = self._repeat_info(info, rows), as_index(storage, anchors.repeat(rows))
        info[OFFSET] = torch.from_numpy(offsets.reshape(-1)).to(storage.grid.device)
        info[VALID] = torch.from_numpy((reach > 0).repeat(rows)).to(storage.grid.device)
        info[ANCHOR] = torch.stack(anchor, -1) if isinstance(anchor, tuple) else anchor
        return as_index(storage, slots), info

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(goal_discount={self.goal_discount}, "
            f"policy_goal_discount={self.policy_goal_discount})"
        )


def _discount(name: str, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise ValueError(f"{name} must be in (0, 1) or None, got {value}")
    return value


def _distances(noise: np.ndarray, reach: np.ndarray, discount: float | None) -> np.ndarray:
    """Turn uniform noise into distances from 1 to `reach`, or 0 where that is 0."""
    beyond_first = noise * reach if discount is None else np.log1p(-noise) / math.log(discount)
    return np.minimum(1 + np.floor(beyond_first), reach)
