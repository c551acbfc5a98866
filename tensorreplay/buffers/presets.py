"""TorchRL's buffer classes, each a `ReplayBuffer` with some of its parts chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena.signatures import takes_options
from tensorreplay.buffers.base import ReplayBuffer
from tensorreplay.buffers.options import BufferOptions, CommonOptions, LimiterOption, SamplerOption
from tensorreplay.errors import MAX_ROWS
from tensorreplay.rate_limiter import RateLimiter
from tensorreplay.samplers import PrioritizedSampler, Sampler
from tensorreplay.schema import NestedKey, as_key
from tensorreplay.schema.private_api import is_tensordict
from tensorreplay.views.hindsight import Hindsight, HindsightStrategy
from tensorreplay.writers import TensorDictRoundRobinWriter


class _AllButSampler(CommonOptions, LimiterOption): ...


class _AllButLimiter(CommonOptions, SamplerOption): ...


class TensorDictReplayBuffer(ReplayBuffer[TensorDict]):
    """A `ReplayBuffer` of TensorDicts, whose samples carry `index` and the sampler's metadata.

    A written row's value under `priority_key` becomes its priority.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> _ = rb.extend(TensorDict(x=torch.arange(10), batch_size=[10]))
    >>> sample = rb.sample()
    >>> torch.equal(sample["x"], sample["index"])
    True
    """

    _is_tensordict = True
    _default_writer = TensorDictRoundRobinWriter

    @takes_options(ReplayBuffer.__init__)
    def __init__(
        self, *, priority_key: NestedKey = "td_error", **options: Unpack[BufferOptions]
    ) -> None:
        self.priority_key = as_key(priority_key)
        super().__init__(**options)

    def _plain_like(self, **options: Any) -> ReplayBuffer:
        return TensorDictReplayBuffer(**{"priority_key": self.priority_key, **options})

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        """Write a batch of rows. With `update_priority=False` their priority key is not used."""
        if not (isinstance(tensordicts, dict) or is_tensordict(tensordicts)):
            raise ValueError(
                f"{type(self).__name__} only accepts TensorDictBase and dict, got "
                f"{type(tensordicts).__name__}. Use a ReplayBuffer for other data."
            )
        return super().extend(tensordicts, update_priority=update_priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample's rows from its priority key."""
        priorities = self._own_port.priorities
        if priorities.active:
            with self._storage.mutex:
                priorities.apply(priorities.of_sample(data, None))


class _WithPriorities(ReplayBuffer):
    """Builds the sampler along with the storage. Priorities are always in sync with writes."""

    _sampler_options: dict[str, Any]

    def _default_sampler(self) -> Sampler:
        return PrioritizedSampler(min(self._storage.max_size, MAX_ROWS), **self._sampler_options)

    @property
    def prioritized_sampler(self) -> PrioritizedSampler:
        """The same as `sampler`."""
        return self.sampler

    if TYPE_CHECKING:

        @property
        def sampler(self) -> PrioritizedSampler: ...  # type: ignore[override]


class PrioritizedReplayBuffer(_WithPriorities):
    """A `ReplayBuffer` with a `PrioritizedSampler`, to which its own arguments go.

    `sync=False`, TorchRL's way round several processes, changes nothing here.

    >>> rb = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(8))
    >>> _ = rb.extend(torch.zeros(8, 3))
    >>> batch, info = rb.sample(2, return_info=True)
    >>> info["priority_weight"]
    tensor([1., 1.])
    >>> rb.update_priority(info, [0.5, 2.0])
    """

    @takes_options(ReplayBuffer.__init__)
    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float,
        sampler_device: torch.device | str | None = None,
        sync: bool = True,
        **options: Unpack[BufferOptions],
    ) -> None:
        if sampler_device is not None and options.get("sampler") is not None:
            raise TypeError("sampler_device cannot be given along with a sampler")
        self._sampler_options = {
            "alpha": alpha,
            "beta": beta,
            "eps": eps,
            "dtype": dtype,
            "device": sampler_device,
        }
        super().__init__(**options)


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer, _WithPriorities):
    """A `TensorDictReplayBuffer` with a `PrioritizedSampler`, to which its own arguments go.

    `sync=False`, TorchRL's way round several processes, changes nothing here.

    >>> rb = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(8))
    >>> _ = rb.add(TensorDict(x=torch.zeros(3)))
    >>> sample = rb.sample(1)
    >>> rb.update_tensordict_priority(sample.set("td_error", torch.tensor([2.5])))
    >>> rb.sampler.priorities.tolist()
    [2.5]
    """

    @takes_options(ReplayBuffer.__init__)
    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        priority_key: NestedKey = "td_error",
        eps: float = 1e-8,
        sampler_device: torch.device | str | None = None,
        sync: bool = True,
        reduction: str = "max",
        **options: Unpack[_AllButSampler],
    ) -> None:
        self._sampler_options = {
            "alpha": alpha,
            "beta": beta,
            "eps": eps,
            "reduction": reduction,
            "device": sampler_device,
        }
        super().__init__(priority_key=priority_key, **options)


class RateLimitedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `RateLimiter`, to which its own arguments go.

    As in TorchRL, `sample` only waits with `wait=True`, and otherwise raises a RuntimeError.

    >>> rb = RateLimitedReplayBuffer(samples_per_insert=2, batch_size=4)
    >>> _ = rb.extend(torch.zeros(2))
    >>> rb.sample().shape, rb.can_sample()
    (torch.Size([4]), False)
    """

    _limiter: RateLimiter
    if TYPE_CHECKING:

        @property
        def rate_limiter(self) -> RateLimiter: ...

    @takes_options(ReplayBuffer.__init__)
    def __init__(
        self,
        *,
        samples_per_insert: float,
        min_size: int = 1,
        tolerance: float | None = None,
        timeout: float | None = None,
        **options: Unpack[_AllButLimiter],
    ) -> None:
        if samples_per_insert is None:
            raise TypeError("samples_per_insert must be a number, got None")
        limiter = RateLimiter(min_size, samples_per_insert, tolerance, timeout)
        limiter.always_waits = False
        super().__init__(rate_limiter=limiter, **options)

    @property
    def samples_per_insert(self) -> float | None:
        """How many rows may be sampled per row written."""
        return self._limiter.samples_per_insert

    def stats(self) -> dict[str, Any]:
        """Return the buffer's counts, with the limiter's."""
        with self._storage.mutex:
            return {**super().stats(), **self._limiter.stats()}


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

    @takes_options(ReplayBuffer.__init__)
    def __init__(
        self,
        reward_fn: Callable[[Any], torch.Tensor],
        *,
        her_ratio: float = 0.8,
        strategy: HindsightStrategy | str = "future",
        goal_key: NestedKey = "desired_goal",
        achieved_goal_key: NestedKey = "achieved_goal",
        reward_key: NestedKey = ("next", "reward"),
        end_key: NestedKey = ("next", "done"),
        terminated_key: NestedKey | None = None,
        truncated_key: NestedKey | None = None,
        traj_key: NestedKey | None = None,
        fragmented: bool | None = None,
        priority_key: NestedKey = "td_error",
        **options: Unpack[BufferOptions],
    ) -> None:
        self._hindsight = Hindsight(
            reward_fn,
            her_ratio=her_ratio,
            strategy=strategy,
            goal_key=goal_key,
            achieved_goal_key=achieved_goal_key,
            reward_key=reward_key,
            end_key=end_key,
            terminated_key=terminated_key,
            truncated_key=truncated_key,
            traj_key=traj_key,
            fragmented=fragmented,
        )
        options["views"] = (self._hindsight, *options.get("views", ()))
        super().__init__(priority_key=priority_key, **options)
