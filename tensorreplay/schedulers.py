"""Schedules for a sampler's settings, such as alpha and beta."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.checks import positive_int
from tensorreplay.samplers import Sampler


class ParameterScheduler(ABC):
    """The base class of schedulers. A subclass defines `_step`, which returns the next value.

    >>> class Halving(ParameterScheduler):
    ...     def _step(self):
    ...         return self.initial_val / 2**self._step_cnt
    >>> sampler = PrioritizedSampler(8, alpha=1.0, beta=1.0)
    >>> Halving(sampler, "alpha").step()
    >>> sampler.alpha
    0.5
    """

    def __init__(
        self,
        obj: ReplayBuffer | Sampler,
        param_name: str,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        if not isinstance(obj, (ReplayBuffer, Sampler)):
            raise TypeError(f"expected a ReplayBuffer or a Sampler, got {type(obj).__name__}")
        self.sampler = obj.sampler if isinstance(obj, ReplayBuffer) else obj
        if not hasattr(self.sampler, param_name):
            raise ValueError(f"{type(self.sampler).__name__} has no attribute {param_name!r}")
        self.param_name = param_name
        self._min_val = float("-inf") if min_value is None else min_value
        self._max_val = float("inf") if max_value is None else max_value
        if self._min_val > self._max_val:
            raise ValueError(f"min_value ({min_value}) is above max_value ({max_value})")
        value = getattr(self.sampler, param_name)
        self.initial_val = value.clone() if hasattr(value, "clone") else value
        self._step_cnt = 0

    @property
    def backend(self) -> ModuleType:
        """Torch if the setting is a tensor and else NumPy, for a subclass's arithmetic."""
        return torch if isinstance(self.initial_val, torch.Tensor) else np

    @abstractmethod
    def _step(self) -> Any:
        """Return the value for step `_step_cnt`, before it is clipped."""

    def step(self) -> None:
        """Advance one step, and set the sampler's value."""
        self._step_cnt += 1
        try:
            value = self._step()
            if hasattr(value, "clamp"):
                value = value.clamp(self._min_val, self._max_val)
            else:
                value = min(max(value, self._min_val), self._max_val)
            setattr(self.sampler, self.param_name, value)
        except BaseException:
            self._step_cnt -= 1
            raise

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's position and settings, without the sampler or any function."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "sampler" and not callable(value)
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict`."""
        vars(self).update(state_dict)


class LambdaScheduler(ParameterScheduler):
    """Sets the initial value times `lambda_fn(step)`.

    >>> sampler = PrioritizedSampler(8, alpha=0.5, beta=0.25)
    >>> LambdaScheduler(sampler, "beta", lambda step: step + 1).step()
    >>> sampler.beta
    0.5
    """

    def __init__(
        self,
        obj: ReplayBuffer | Sampler,
        param_name: str,
        lambda_fn: Callable[[int], float],
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__(obj, param_name, min_value, max_value)
        self.lambda_fn = lambda_fn

    def _step(self) -> Any:
        return self.initial_val * self.lambda_fn(self._step_cnt)


class LinearScheduler(ParameterScheduler):
    """Moves in a line to `final_value` over `num_steps`, then stays there.

    >>> sampler = PrioritizedSampler(8, alpha=0.6, beta=0.5)
    >>> LinearScheduler(sampler, "beta", final_value=1.0, num_steps=2).step()
    >>> sampler.beta
    0.75
    """

    def __init__(
        self, obj: ReplayBuffer | Sampler, param_name: str, final_value: float, num_steps: int
    ) -> None:
        super().__init__(obj, param_name)
        if not num_steps > 0:
            raise ValueError(f"num_steps must be above 0, got {num_steps}")
        self.final_val, self.num_steps = final_value, num_steps

    def _step(self) -> Any:
        if self._step_cnt >= self.num_steps:
            return self.initial_val * 0 + self.final_val
        slope = (self.final_val - self.initial_val) / self.num_steps
        return self.initial_val + slope * self._step_cnt


class StepScheduler(ParameterScheduler):
    """Every `n_steps`, multiplies by `gamma`, or adds it with `mode="additive"`.

    >>> sampler = PrioritizedSampler(8, alpha=0.5, beta=0.4)
    >>> StepScheduler(sampler, "alpha", gamma=0.5).step()
    >>> sampler.alpha
    0.25
    """

    def __init__(
        self,
        obj: ReplayBuffer | Sampler,
        param_name: str,
        gamma: float = 0.9,
        n_steps: int = 1,
        mode: str = "multiplicative",
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__(obj, param_name, min_value, max_value)
        if mode not in ("multiplicative", "additive"):
            raise ValueError(f"mode must be 'multiplicative' or 'additive', got {mode!r}")
        self.gamma, self.n_steps, self.mode = gamma, positive_int("n_steps", n_steps), mode

    def _step(self) -> Any:
        value = getattr(self.sampler, self.param_name)
        if self._step_cnt % self.n_steps:
            return value
        return value + self.gamma if self.mode == "additive" else value * self.gamma


class SchedulerList:
    """Steps several schedulers together.

    >>> sampler = PrioritizedSampler(8, alpha=0.5, beta=0.5)
    >>> SchedulerList([StepScheduler(sampler, name, 0.5) for name in ("alpha", "beta")]).step()
    >>> sampler.alpha, sampler.beta
    (0.25, 0.25)
    """

    def __init__(self, schedulers: ParameterScheduler | Iterable[ParameterScheduler]) -> None:
        if isinstance(schedulers, ParameterScheduler):
            schedulers = [schedulers]
        self.schedulers = list(schedulers)

    def append(self, scheduler: ParameterScheduler) -> None:
        """Add a scheduler."""
        self.schedulers.append(scheduler)

    def step(self) -> None:
        """Step each scheduler."""
        for scheduler in self.schedulers:
            scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """Return every scheduler's state."""
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict`."""
        for scheduler, state in list(zip(self.schedulers, state_dict["schedulers"], strict=True)):
            scheduler.load_state_dict(state)
