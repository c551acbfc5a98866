"""Gathers the arguments of SB3's `add`, so that several steps reach a buffer in one write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorreplay.errors import SchemaError, warn
from tensorreplay.storages.labels import ENV_IDS, NEXT

Infos = Sequence[Mapping[str, Any]] | Mapping[str, Any]
OBSERVATION, TIMEOUT = "observation", "TimeLimit.truncated"
_MOST_STEPS, _MOST_BYTES = 64, 1 << 20


class Part(NamedTuple):
    """An observation, or with a `key` one entry of a dict of them."""

    key: str | None
    example: np.ndarray
    frames: int | None
    dim: int

    @property
    def path(self) -> tuple[str, ...]:
        return (OBSERVATION,) if self.key is None else (OBSERVATION, self.key)


class Steps:
    """A few steps of `n_envs` environments, as `[step, env, ...]`. Values are cast as SB3 does.

    With `chained`, rows also say where an episode begins, and how far apart its steps lie.
    """

    def __init__(self, parts: list[Part], action: np.ndarray, n_envs: int, chained: bool) -> None:
        self._arguments = parts, action, n_envs, chained
        self.n_envs, self.count, self._parts, self._chained = n_envs, 0, parts, chained
        step_bytes = n_envs * sum(part.example.nbytes for part in parts)
        self.room = min(_MOST_STEPS, _MOST_BYTES // max(step_bytes, 1) + 1)

        def column(example: np.ndarray) -> np.ndarray:
            return np.zeros((self.room, n_envs, *example.shape), example.dtype)

        self._seen = [(part.key, column(part.example), column(part.example)) for part in parts]
        self._actions, lead = column(action), (self.room, n_envs)
        self._action_shape = self._actions.shape[1:]
        self._rewards, self._terminated = (np.zeros(lead, np.float32) for _ in range(2))
        self._done, self._truncated, self._is_init = (np.zeros(lead, bool) for _ in range(3))
        self._flagged = False
        self._last: list[np.ndarray] = []
        """The next observations of the last step that was taken."""
        self._unchecked = any(part.frames for part in parts)
        self._views: dict[int, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, self._arguments, {"_last": self._last}

    def put(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Infos | None
    ) -> None:
        """Copy one step. Without `infos`, no end is a timeout."""
        at = self.count
        for key, before, after in self._seen:
            old, new = (obs, next_obs) if key is None else (obs[key], next_obs[key])
            try:
                before[at], after[at] = old, new
            except ValueError:
                before[at], after[at] = _shaped(old, before[at]), _shaped(new, after[at])
        self._actions[at] = np.asarray(action).reshape(self._action_shape)
        self._rewards[at] = reward
        if self._flagged and not at:
            self._done[:] = self._terminated[:] = self._truncated[:] = self._flagged = False
        timeouts = () if infos is None else _timeouts(infos)
        if any(timeouts) or any(done.tolist()):  # Most steps leave the flags as they are.
            self._flagged = True
            self._done[at], self._truncated[at] = done, timeouts or False
            self._terminated[at] = self._done[at] > self._truncated[at]
        self.count = at + 1

    def take(self) -> dict[str, Any]:
        """Return the steps as flat rows, which hold until the next `put`, and forget them."""
        count, self.count = self.count, 0
        if self._chained:
            self._find_resets(count)
        if self._unchecked:
            self._check_stacks(count)
        return self._views.get(count) or self._views.setdefault(count, self.rows(count))

    def rows(self, count: int) -> dict[str, Any]:
        """Return views of the first steps, in the collector layout."""

        def flat(column: np.ndarray) -> np.ndarray:
            return column[:count].reshape(count * self.n_envs, *(column.shape[2:] or (1,)))

        def observations(side: int) -> Any:
            leaves = {
                key: both[side][:count].reshape(count * self.n_envs, *both[side].shape[2:])
                for key, *both in self._seen
            }
            return leaves.get(None, leaves)

        outcome = {"reward": self._rewards, "done": self._done}
        outcome |= {"terminated": self._terminated, "truncated": self._truncated}
        rows = {
            OBSERVATION: observations(0),
            "action": flat(self._actions),
            NEXT: {OBSERVATION: observations(1), **{k: flat(v) for k, v in outcome.items()}},
            ENV_IDS[0]: {ENV_IDS[1]: np.tile(np.arange(self.n_envs), count)},
        }
        if self._chained:
            rows["is_init"] = flat(self._is_init)
            rows["n_envs"] = np.full(count * self.n_envs, self.n_envs)
        return rows

    def _find_resets(self, count: int) -> None:
        """Flag the steps that do not go on from where their environment's last one ended."""
        jumps = self._is_init[:count]
        jumps[0], jumps[1:] = not self._last, False
        for at, (_, before, after) in enumerate(self._seen):
            within = tuple(range(2, before.ndim))
            jumps[1:] |= (before[1:count] != after[: count - 1]).any(within)
            if self._last:
                jumps[:1] |= (before[:1] != self._last[at]).any(within)
        self._last = [after[count - 1].copy() for _, _, after in self._seen]

    def _check_stacks(self, count: int) -> None:
        """Look once at whether stacks move on as declared. A final observation need not."""
        going = ~self._done[:count]
        self._unchecked = not going.any()
        for part, (_, *both) in zip(self._parts, self._seen, strict=True):
            if part.frames:
                axis = part.dim % part.example.ndim + 1
                old, new = (np.split(side[:count][going], part.frames, axis) for side in both)
                if not np.array_equal(old[1:], new[:-1], equal_nan=True):
                    warn(
                        f"{part.key or OBSERVATION!r} does not move on by one of {part.frames} "
                        f"frames along dim {part.dim}, so little memory is saved. "
                        "Check frame_stack and stack_dim."
                    )


def _timeouts(infos: Infos) -> list[bool]:
    if type(infos) is list or not isinstance(infos, Mapping):
        return [info.get(TIMEOUT, False) for info in infos]
    return np.ravel(infos.get(TIMEOUT, False)).tolist()


def _shaped(obs: ArrayLike, like: np.ndarray) -> np.ndarray:
    """Add or drop dimensions of size 1. Any other reshaping would scramble an image."""
    array = np.asarray(obs)
    if array.squeeze().shape != like.squeeze().shape:
        raise SchemaError(f"observations have shape {list(array.shape)}, not {list(like.shape)}")
    return array.reshape(like.shape)
