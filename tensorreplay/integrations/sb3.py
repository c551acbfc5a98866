"""A replay buffer for Stable-Baselines3 and CleanRL. It needs the extra `sb3`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDictBase

from tensorreplay.arena import CPU
from tensorreplay.arena.devices import indexed
from tensorreplay.buffers import TensorDictReplayBuffer
from tensorreplay.checks import Count, positive_int
from tensorreplay.errors import warn
from tensorreplay.integrations.sb3_draws import PlainDraws
from tensorreplay.integrations.sb3_steps import OBSERVATION, Infos, Part, Steps
from tensorreplay.samplers.prioritized import PrioritizedSampler
from tensorreplay.schema import Path
from tensorreplay.schema.batches import sent
from tensorreplay.schema.private_api import entries
from tensorreplay.storages import LazyTensorStorage
from tensorreplay.storages.labels import DONE, ENV_IDS, GENERATION, INDEX, NEXT, WEIGHT
from tensorreplay.views.n_step import STEPS, NStep

__all__ = ["PrioritizedSamples", "ReplayBuffer"]

Observations = np.ndarray | dict[str, np.ndarray]
_REWARD = (NEXT, "reward")
_WORTH_PACKING = 256
"""Bytes in an observation below which references to it would eat what packing saves."""
_UNANSWERED = 1000
"""Prioritized samples after which it is plain that nobody writes errors back."""


class PrioritizedSamples(ReplayBufferSamples):
    """The usual six fields, and beside them what prioritized replay needs.

    >>> PrioritizedSamples._fields == ReplayBufferSamples._fields
    True
    """

    weights: torch.Tensor
    """Importance weights, `[B, 1]`."""
    indices: torch.Tensor
    """The rows' places in `ReplayBuffer.buffer`, `[B]`."""
    generations: torch.Tensor
    """Tells these rows from those that overwrite them."""


def _stored(*path: str, dtype: type | None = None, flat: bool = False) -> Any:
    """Return a property with a copy of the stored steps, as `[step, env, ...]` like SB3's."""

    def read(self: ReplayBuffer) -> Observations:
        def laid_out(path: Path) -> np.ndarray:
            if count := self.size() * self.n_envs:
                rows = self.buffer.storage.read_column(path, torch.arange(count)).numpy()
            else:
                rows = functools.reduce(operator.getitem, path, self._steps.rows(0))  # type: ignore
            shape = (self.size(), self.n_envs, *(() if flat else rows.shape[1:]))
            rows = np.asarray(rows, dtype).reshape(shape)
            rows.flags.writeable = path == DONE  # SB3 flags a reset there, which `add` sees anyway.
            return rows

        if path[-1] == OBSERVATION and isinstance(self.obs_shape, dict):
            return {key: laid_out((*path, key)) for key in self.obs_shape}
        return laid_out(path)

    return property(read)


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    Pass it as `replay_buffer_class`, and its options as `replay_buffer_kwargs`. The steps are in
    `buffer`, a `TensorDictReplayBuffer`.

    Args:
        optimize_memory_usage: Stores a large observation once, not again as the next one.
        n_steps: The most steps in a sampled transition. Bootstrap with the sample's `discounts`.
        gamma: The model's discount, which `n_steps` above 1 needs.
        frame_stack: Frames in an observation, each to be stored once. For dict observations, a
            dict from the stacked keys to their numbers.
        stack_dim: The dimension of an observation along which its frames lie.
        compress: `"zstd"` (or True) or `"lz4"`, for observations of 256 bytes or more.
        prioritized: Draws steps by the errors given to `update_priorities`.
        alpha: The exponent of priorities.
        beta: The exponent of importance weights. Anneal it through `buffer.sampler.beta`.

    >>> from stable_baselines3 import DQN
    >>> from tensorreplay.integrations import sb3
    >>> model = DQN(
    ...     "MlpPolicy",
    ...     "CartPole-v1",
    ...     replay_buffer_class=sb3.ReplayBuffer,
    ...     replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99},
    ... )
    >>> model.learn(120).replay_buffer.sample(8).discounts.shape
    torch.Size([8, 1])
    """

    observations = _stored(OBSERVATION)
    next_observations = _stored(NEXT, OBSERVATION)
    actions = _stored("action")
    rewards = _stored(*_REWARD, flat=True)
    dones = _stored(NEXT, "done", dtype=np.float32, flat=True)
    timeouts = _stored(NEXT, "truncated", dtype=np.float32, flat=True)

    def __init__(
        self,
        buffer_size: Count,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | Mapping[str, int] | None = None,
        stack_dim: int = 0,
        compress: bool | str = False,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
    ) -> None:
        # SB3's constructor is not called, as it allocates its own arrays.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim, self.device = get_action_dim(action_space), get_device(device)
        self.n_envs = positive_int("n_envs", n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._parts = _parts(observation_space, frame_stack, stack_dim)
        self._keyed = isinstance(observation_space, spaces.Dict)
        self._action = np.zeros(self.action_dim, self._maybe_cast_dtype(action_space.dtype))
        self._n_step = None
        if positive_int("n_steps", n_steps) > 1:
            if gamma is None:
                raise ValueError("n_steps needs gamma beside it: a buffer cannot see the model's")
            self._n_step = NStep(n_steps, gamma)
        self._prioritized, self._unanswered = prioritized, 0
        self._steps = Steps(self._parts, self._action, n_envs, n_steps > 1)
        rows = max(positive_int("buffer_size", buffer_size) // n_envs, 1) * n_envs
        self._buffer = TensorDictReplayBuffer(
            storage=self._storage(rows, "zstd" if compress is True else compress),
            sampler=PrioritizedSampler(rows, alpha, beta) if prioritized else None,
            views=[] if self._n_step is None else [self._n_step],
        )
        keys = list(self.obs_shape) if isinstance(self.obs_shape, dict) else None
        self._plain = PlainDraws(self._buffer, keys)

    def _storage(self, rows: int, codec: str | bool) -> LazyTensorStorage:
        parts = self._parts
        large = [part.path for part in parts if part.example.nbytes >= _WORTH_PACKING]
        # Unflagged resets, and final observations that VecNormalize has rounded, do not overlap.
        how = {"traj_key": ENV_IDS, "strict": False}
        shared = {
            part.path: {"frames": part.frames or 1, "dim": part.dim if part.frames else 0, **how}
            for part in parts
            if part.frames or (self.optimize_memory_usage and part.path in large)
        }
        packed = {key: codec for path in large for key in (path, (NEXT, *path)) if codec}
        return LazyTensorStorage(rows, deduplicate=shared, compress=packed)

    @property
    def buffer(self) -> TensorDictReplayBuffer:
        """The steps. The newest few are written as this is read, so read it anew after `add`."""
        if self._steps.count:
            self._buffer.extend(self._steps.take())
        return self._buffer

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buffer": self.buffer}

    @property
    def buffer_size(self) -> int:  # type: ignore[override]
        """How many steps of each environment fit."""
        return max(self.buffer.storage.max_size // self.n_envs, 1)

    @property
    def pos(self) -> int:  # type: ignore[override]
        """The step that is written next."""
        cursor = self.buffer.write_count % self.buffer.storage.max_size
        return cursor // self.n_envs % self.buffer_size

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether new steps overwrite old ones."""
        return len(self.buffer) == self.buffer.storage.max_size

    def reset(self) -> None:
        """Remove every step."""
        self.buffer.empty()

    def add(
        self,
        obs: ArrayLike | Mapping[str, ArrayLike],
        next_obs: ArrayLike | Mapping[str, ArrayLike],
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Infos,
    ) -> None:
        """Store a step of each environment. `infos` is SB3's list, or Gymnasium's dict."""
        if type(done) is not np.ndarray or done.ndim != 1:
            done = np.ravel(done)
        steps, count = self._steps, len(done)
        if count != steps.n_envs:  # As after a load into another model.
            steps = Steps(self._parts, self._action, count, self._n_step is not None)
        steps.put(
            obs, next_obs, action, reward, done, infos if self.handle_timeout_termination else None
        )
        if steps is not self._steps:
            self._buffer, self._steps, self.n_envs = self.buffer, steps, count
        if steps.count == steps.room:
            self._buffer.extend(steps.take())

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> PrioritizedSamples:
        """Draw transitions, normalised by `env`. Without priorities they are SB3's own tuples."""
        fields = None if self._n_step else self._plain.sample(batch_size, self._steps)
        if fields is None:
            batch = self.buffer.sample(batch_size)
            now, then = entries(batch), entries(batch.get(NEXT))
            seen = now[OBSERVATION], then[OBSERVATION]
            obs, next_obs = (dict(each.items()) for each in seen) if self._keyed else seen
            fields = [obs, now["action"], next_obs, then["terminated"], then["reward"]]
            if self._n_step is not None:
                fields.append(self._n_step.gamma ** now[STEPS].view(-1, 1))
        if env is not None:
            fields[0], fields[2] = _normalised(fields[0], env), _normalised(fields[2], env)
            if self._n_step is None:
                fields[4] = torch.from_numpy(self._normalize_reward(fields[4].numpy(), env))
            else:
                fields[4] = self._clipped_sum(batch, self._n_step, env)
        weights = [now[WEIGHT].view(-1, 1)] if self._prioritized else []
        if self.device != CPU:
            fields, weights = sent((list(fields), weights), indexed(self.device))
        if not self._prioritized:
            return (DictReplayBufferSamples if self._keyed else ReplayBufferSamples)(*fields)  # type: ignore[return-value]
        samples = PrioritizedSamples(*fields)
        samples.weights = weights[0]
        samples.indices, samples.generations = now[INDEX], now[GENERATION]
        self._unanswered += 1
        if self._unanswered == _UNANSWERED:
            warn(
                f"{_UNANSWERED} prioritized samples were drawn with no call of update_priorities. "
                "SB3's algorithms make none: override train() to hand the TD errors back."
            )
        return samples

    def _clipped_sum(self, batch: TensorDictBase, view: NStep, env: VecNormalize) -> torch.Tensor:
        """Clip each reward before the sum. An environment's steps lie `n_envs` rows apart."""
        storage, ahead = self.buffer.storage, np.arange(view.n)
        taken = ahead < batch[STEPS].numpy().reshape(-1, 1)
        offsets = ahead * taken * batch["n_envs"].numpy()[:, None]
        slots = (batch[INDEX].numpy()[:, None] + offsets) % storage.max_size
        rewards = storage.read_column(_REWARD, torch.from_numpy(slots.ravel())).numpy()
        terms = env.normalize_reward(rewards.reshape(slots.shape)) * view.gamma**ahead
        return torch.from_numpy(terms.sum(1, np.float32, keepdims=True, where=taken))

    def update_priorities(
        self, samples: PrioritizedSamples, errors: torch.Tensor | ArrayLike
    ) -> None:
        """Make the size of each row's TD error its priority. Overwritten rows are skipped."""
        if not isinstance(samples, PrioritizedSamples):
            raise TypeError("update_priorities takes a sample of a buffer with prioritized=True")
        rows = {INDEX: samples.indices, GENERATION: samples.generations}
        self.buffer.update_priority(rows, torch.as_tensor(errors).detach().abs())
        self._unanswered = 0

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> NoReturn:
        raise NotImplementedError("draw with sample(), or read given rows with buffer[index]")


def _parts(
    space: spaces.Space, frame_stack: int | Mapping[str, int] | None, dim: int
) -> list[Part]:
    if not isinstance(space, spaces.Dict):
        if isinstance(frame_stack, Mapping):
            raise TypeError("frame_stack takes a number, as these observations are not dicts")
        return [_part(None, space, frame_stack, dim)]
    if not isinstance(frame_stack, Mapping):  # VecFrameStack stacks every key.
        return [_part(key, space[key], frame_stack, dim) for key in space]
    if unknown := [key for key in frame_stack if key not in space.spaces]:
        raise KeyError(f"frame_stack names {unknown}, but observations have {list(space)}")
    return [_part(key, space[key], frame_stack.get(key), dim) for key in space]


def _part(key: str | None, space: spaces.Space, frames: int | None, dim: int) -> Part:
    shape, name = get_obs_shape(space), repr(key or OBSERVATION)
    if isinstance(shape, dict):
        raise NotImplementedError(f"{name} is a nested Dict space: flatten it")
    if frames is not None:
        frames = positive_int("frame_stack", frames)
        if not -len(shape) <= dim < len(shape) or shape[dim] % frames:
            raise ValueError(
                f"{name} has shape {list(shape)}, which does not hold {frames} frames along "
                f"stack_dim={dim}"
            )
    return Part(key, np.zeros(shape, space.dtype), frames, dim)


def _normalised(obs: Any, env: VecNormalize) -> Any:
    if not isinstance(obs, dict):
        return torch.from_numpy(env.normalize_obs(obs.numpy()))
    arrays: Any = env.normalize_obs({key: leaf.numpy() for key, leaf in obs.items()})
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
