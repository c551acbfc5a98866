"""Record the transitions of a Gymnasium environment in a buffer."""

from __future__ import annotations

import os
import secrets
import weakref
from typing import Any, SupportsFloat, TypeVar, cast, overload

import numpy as np
import torch
from gymnasium import Env, Space, Wrapper, spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import Autoreset

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.errors import SchemaError
from tensorreplay.integrations.steps import Writable, extend_streams
from tensorreplay.schema.private_api import pytree
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import ENV_IDS

__all__ = ["Recorder", "VectorRecorder", "record"]

Observation = TypeVar("Observation")
Action = TypeVar("Action")
Info = dict[str, Any]
Mode = AutoresetMode | str | None
_GROUP, _NAME = ENV_IDS
_IDS_TAKEN: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()


@overload
def record(
    env: VectorEnv, rb: Writable, *, autoreset: Mode = None, first_id: int | None = None
) -> VectorRecorder: ...
@overload
def record(
    env: Env[Observation, Action],
    rb: Writable,
    *,
    autoreset: Mode = None,
    first_id: int | None = None,
) -> Recorder[Observation, Action]: ...
def record(
    env: Env[Observation, Action] | VectorEnv,
    rb: Writable,
    *,
    autoreset: Mode = None,
    first_id: int | None = None,
) -> Recorder[Observation, Action] | VectorRecorder:
    """Return `env` in a wrapper that writes each of its true transitions to `rb`.

    Rows have `observation`, `action`, `is_init`, and under `next` the true next `observation`,
    `reward`, `done`, `terminated` and `truncated`. Calls return what they did without the wrapper.

    Args:
        autoreset: How the environment resets itself, if it does not say so.
        first_id: The first environment's id in a flat storage. By default recorders count on from
            each other, or draw their ids at random if other processes can write too.

    >>> import gymnasium
    >>> from tensorreplay.integrations.gymnasium import record
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    >>> env = record(gymnasium.make("CartPole-v1"), rb)
    >>> _ = env.reset(seed=0), env.step(1)
    >>> rb[0]["action"], rb[0]["next", "reward"]
    (tensor(1), tensor([1.]))
    """
    if isinstance(env, VectorEnv):
        return VectorRecorder(env, rb, autoreset=autoreset, first_id=first_id)
    if not isinstance(env, Env):
        raise TypeError(f"record takes a Gymnasium Env or VectorEnv, got a {type(env).__name__}")
    return Recorder(env, rb, autoreset=autoreset, first_id=first_id)


class Recorder(Wrapper[Observation, Action, Observation, Action]):
    """What `record` returns for a single environment.

    >>> import gymnasium
    >>> from tensorreplay.integrations.gymnasium import Recorder
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    >>> env = Recorder(gymnasium.make("CartPole-v1"), rb)
    >>> _ = env.reset(), env.step(0), env.step(1), env.reset(), env.step(0)
    >>> rb["is_init"].flatten().tolist()
    [True, False, True]
    """

    def __init__(
        self,
        env: Env[Observation, Action],
        rb: Writable,
        *,
        autoreset: Mode = None,
        first_id: int | None = None,
    ) -> None:
        super().__init__(env)
        _check_spaces(env.observation_space, env.action_space)
        if rb.storage.ndim > 1:
            raise ValueError("a single environment needs a storage with ndim=1")
        self._rb, self._ids = rb, _Ids(rb, 1, first_id)
        self._mode = _single_mode(env) if autoreset is None else AutoresetMode(autoreset)
        self._observation: Any = None
        self._first, self._ended = True, False

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        self._observation = None
        observation, info = self.env.reset(seed=seed, options=options)
        self._observation = _copy(observation, self.observation_space)
        self._first, self._ended = True, False
        return observation, info

    def step(self, action: Action) -> tuple[Observation, SupportsFloat, bool, bool, Info]:
        before, first, filler = self._observation, self._first, self._ended
        if before is None or (filler and self._mode is AutoresetMode.DISABLED):
            raise _reset_needed()
        taken, self._observation = _copy(action, self.action_space), None
        outcome = observation, reward, terminated, truncated, info = self.env.step(action)
        after = self._observation = _copy(observation, self.observation_space)
        done, self._first = bool(terminated or truncated), True  # True stays if the write fails.
        self._ended = done and self._mode is not AutoresetMode.SAME_STEP
        if filler:
            return outcome
        if done and not self._ended:
            after = _copy(_final_observations(info), self.observation_space)
        row = _step(before, taken, after, reward, terminated, truncated, first, ())
        row[_GROUP] = {_NAME: self._ids.current()[0]}
        self._rb.add(row)
        self._first = done
        return outcome


class VectorRecorder(VectorWrapper):
    """What `record` returns for a vector environment.

    >>> import gymnasium
    >>> from tensorreplay.integrations.gymnasium import VectorRecorder
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    >>> envs = VectorRecorder(gymnasium.make_vec("CartPole-v1", 3), rb)
    >>> _ = envs.reset(), envs.step(envs.action_space.sample())
    >>> rb["collector", "env_ids"].tolist()
    [0, 1, 2]
    """

    def __init__(
        self, env: VectorEnv, rb: Writable, *, autoreset: Mode = None, first_id: int | None = None
    ) -> None:
        super().__init__(env)
        _check_spaces(env.single_observation_space, env.single_action_space)
        self._mode = _vector_mode(env) if autoreset is None else AutoresetMode(autoreset)
        self._rb, self._lanes = rb, rb.storage.ndim > 1
        self._ids = _Ids(rb, env.num_envs, first_id)
        self._observation: Any = None
        self._first, self._ended = np.ones(env.num_envs, bool), np.zeros(env.num_envs, bool)
        self._last: Info = {}

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: Info | None = None
    ) -> tuple[Any, Info]:
        mask = None if options is None else options.get("reset_mask")  # Gymnasium removes it.
        observation, info = self.env.reset(seed=seed, options=options)  # type: ignore[arg-type]
        fresh = _copy(observation, self.single_observation_space)
        if mask is None or self._observation is None:
            self._observation, mask = fresh, np.ones(self.num_envs, bool)
        else:
            mask = _array(mask, bool)
            self._observation = _merged(mask, fresh, self._observation)
        self._first, self._ended = self._first | mask, self._ended & ~mask
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        before, first, fillers = self._observation, self._first, self._ended
        if before is None or (self._mode is AutoresetMode.DISABLED and fillers.any()):
            raise _reset_needed()
        taken, self._observation = _copy(actions, self.single_action_space), None
        outcome = observation, reward, terminated, truncated, info = self.env.step(actions)
        after = self._observation = _copy(observation, self.single_observation_space)
        step = _step(before, taken, after, reward, terminated, truncated, first, first.shape)
        done = step["next"]["done"][:, 0]
        self._first = np.ones_like(first)  # That stays if the write fails.
        if self._mode is not AutoresetMode.SAME_STEP:
            self._ended = done
        elif done.any():
            step["next"]["observation"] = self._with_finals(after, done, info)
        if self._lanes:
            self._add_to_lanes(step, fillers)
        else:
            extend_streams(self._rb, step, self._ids.current(), ~fillers)
        self._first = done | fillers
        return outcome

    def _with_finals(self, observation: Any, done: np.ndarray, info: Info) -> Any:
        """Return the observations after a step, with the true ones in place of those of resets."""
        space, finals = self.single_observation_space, _final_observations(info)
        observation = _copy(observation, space)
        for at in np.flatnonzero(done):
            parts = pytree.tree_leaves(_copy(finals[at], space))
            for column, part in zip(pytree.tree_leaves(observation), parts, strict=True):
                if np.shape(part) != column.shape[1:]:
                    raise SchemaError(
                        f"infos['final_obs'] has shape {list(np.shape(part))}, and observations "
                        f"{list(column.shape[1:])}: a wrapper has changed only one of them"
                    )
                column[at] = part
        return observation

    def _add_to_lanes(self, step: Info, fillers: np.ndarray) -> None:
        """Lanes move together, so a filler's slot repeats the step before it, and is removed."""
        self._last = step = _merged(fillers, self._last, step) if fillers.any() else step
        if not fillers.all():
            index = self._rb.add(step)
            if fillers.any():
                cast(ReplayBuffer, self._rb).remove(index[torch.from_numpy(fillers)])


class _Ids:
    """The ids of one recorder's environments, which no other writer of its buffer has."""

    def __init__(self, rb: Writable, count: int, first: int | None) -> None:
        self._rb, self._count, self._first = rb, count, first
        self._process: int | None = None
        self._ids = self.current()

    def current(self) -> np.ndarray:
        """Return the ids. A copy in another process has its own."""
        if self._process != os.getpid():
            first, storage = self._first, self._rb.storage
            private = isinstance(storage, Storage) and not storage.is_shared
            if first is None and private:
                first = _IDS_TAKEN.get(storage, 0)
                _IDS_TAKEN[storage] = first + self._count
            first = secrets.randbits(62) if first is None else first
            self._process, self._ids = os.getpid(), np.arange(self._count, dtype=np.int64) + first
        return self._ids


def _step(
    before: Any,
    action: Any,
    after: Any,
    reward: object,
    terminated: object,
    truncated: object,
    first: object,
    lead: tuple[int, ...],
) -> Info:
    shape = (*lead, -1)
    stopped, cut = _array(terminated, bool).reshape(shape), _array(truncated, bool).reshape(shape)
    following = {"observation": after, "reward": _array(reward, np.float32).reshape(shape)}
    return {
        "observation": before,
        "action": action,
        "is_init": _array(first, bool).reshape(shape),
        "next": {**following, "done": stopped | cut, "terminated": stopped, "truncated": cut},
    }


def _array(value: object, dtype: Any = None) -> np.ndarray:
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value, dtype)


def _copy(value: Any, space: Space[Any]) -> Any:
    """Copy one value of a space or a batch of them, as environments reuse their arrays."""
    if (dtype := space.dtype) is not None and dtype.kind in "biuf":
        return _array(value, dtype if dtype.kind == "f" else None)
    if isinstance(space, spaces.Dict):
        return {key: _copy(value[key], part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_copy(*pair) for pair in zip(value, space.spaces, strict=True))
    return value if isinstance(value, str) else np.array(value, object)


def _merged(mask: np.ndarray, chosen: Any, others: Any) -> Any:
    """Return a batch with the rows of `chosen` where `mask` is set."""

    def merge(some: np.ndarray, rest: np.ndarray) -> np.ndarray:
        return np.where(mask.reshape(-1, *(1,) * (rest.ndim - 1)), some, rest)

    return pytree.tree_map(merge, chosen, others)


def _check_spaces(*given: Space[Any]) -> None:
    for space in given:
        if isinstance(space, spaces.Dict):
            _check_spaces(*space.spaces.values())
        elif isinstance(space, spaces.Tuple):
            _check_spaces(*space.spaces)
        elif not isinstance(space, spaces.Text) and (space.shape is None or space.dtype is None):
            raise TypeError(f"cannot record {space!r}, whose values have no fixed shape")


def _single_mode(env: Env[Any, Any]) -> AutoresetMode:
    while isinstance(env, Wrapper):
        if isinstance(env, Autoreset):
            return AutoresetMode.NEXT_STEP
        env = env.env
    return AutoresetMode.DISABLED


def _vector_mode(env: VectorEnv) -> AutoresetMode:
    # Some environments write their mode into a class's metadata, where the last one made wins.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            f"{env} does not say how it resets: pass autoreset='NextStep', 'SameStep' or 'Disabled'"
        )
    return AutoresetMode(mode)


def _final_observations(info: Info) -> Any:
    if "final_obs" not in info:
        raise KeyError("an episode ended under same-step autoreset, but infos has no 'final_obs'")
    return info["final_obs"]


def _reset_needed() -> ResetNeeded:
    return ResetNeeded(
        "call reset() on the recorder first, and after an episode's end or a failed step. "
        "If the environment resets itself, tell record() how, with autoreset=."
    )
