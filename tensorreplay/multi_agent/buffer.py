"""The buffer that routes joint steps to policies."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena import Part
from tensorreplay.arena.locks import Held, Mutex
from tensorreplay.buffers import write_back
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.parts import known_to_any
from tensorreplay.buffers.writes import empty_all
from tensorreplay.checkpoint import Persistent
from tensorreplay.episodes import ending
from tensorreplay.errors import SchemaError
from tensorreplay.interrupts import atomic, deferred
from tensorreplay.multi_agent import joint
from tensorreplay.multi_agent.policy import PolicyReplayBuffer
from tensorreplay.multi_agent.streams import Unfinished
from tensorreplay.multi_agent.writes import JOINT, Write
from tensorreplay.schema.private_api import make_tensordict
from tensorreplay.storages.base import share_all
from tensorreplay.storages.labels import INDEX, NEXT
from tensorreplay.storages.picking import as_keys
from tensorreplay.transaction import Pending, Step, carry_out

Steps: TypeAlias = TensorDictBase | dict[Any, Any]


class MultiAgentReplayBuffer(Persistent):
    """Replay for several agents, from joint steps.

    A joint step holds a TensorDict for each agent, or for each group with the agents along its
    last batch dimension. What follows a step is under (agent, "next") or ("next", agent). An
    agent is absent if it is left out, or if its "mask" is false.

    Args:
        buffers: A `PolicyReplayBuffer` for each policy, which gets its agents' steps
            independently. Or a single one, which keeps the joint steps in lockstep.
        policy_map: The policy of each agent or group. By default it is the one with the name of
            the agent, of its group, or of the agent less a final `_number`.
        group_map: The agents of each group, as TorchRL's environments have it.
        shared_keys: Nested entries that are not agents. "collector" and tensors never are.

    >>> rb = MultiAgentReplayBuffer({"cat": PolicyReplayBuffer(4), "mouse": PolicyReplayBuffer(8)})
    >>> rb.add(TensorDict(cat={"x": [1.0, 2.0]}, mouse_0={"y": 3}, mouse_1={"y": 3}))
    >>> batch = rb.sample(4)
    >>> len(rb["mouse"]), batch["cat", "x"].shape, batch["mouse", "y"]
    (2, torch.Size([4, 2]), tensor([3, 3, 3, 3]))
    """

    _caches = ("_lock", "_limited")
    _lock: Mutex

    def __init__(
        self,
        buffers: Mapping[str, PolicyReplayBuffer] | PolicyReplayBuffer,
        *,
        policy_map: Mapping[str, str] | None = None,
        group_map: Mapping[str, Sequence[str]] | None = None,
        shared_keys: Collection[str] = (),
    ) -> None:
        self._lockstep = not isinstance(buffers, Mapping)
        self._buffers = dict(buffers) if isinstance(buffers, Mapping) else {JOINT: buffers}
        for name, buffer in self._buffers.items():
            if not (isinstance(name, str) and isinstance(buffer, PolicyReplayBuffer)):
                raise TypeError(
                    "expected a PolicyReplayBuffer, or one for each policy's name; got a "
                    f"{type(buffer).__name__}" + ("" if self._lockstep else f" for {name!r}")
                )
        if len({id(buffer) for buffer in self._buffers.values()}) < len(self._buffers):
            raise ValueError("two policies have one buffer. Join their agents with policy_map.")
        policies = None if self._lockstep else self._buffers
        self._roster = joint.Roster(policies, policy_map or {}, group_map or {}, shared_keys)
        if not self._roster.policies:
            raise ValueError("name the policies: by their buffers, or in policy_map or group_map")
        self._unfinished = Unfinished()
        self._bind()

    def _bind(self) -> None:
        vars(self).setdefault("_lock", Mutex(delays_forks=False))  # A child has its own streams.
        self._limited = any(each.rate_limiter is not None for each in self._buffers.values())

    def _paused(self) -> AbstractContextManager[Any]:
        """Keep a save from falling between the parts of one write."""
        return self._lock

    def _parts(self) -> dict[str, Part]:
        buffers = {f"policy:{name}": buffer for name, buffer in self._buffers.items()}
        return {**buffers, "unfinished": self._unfinished}

    @property
    def policies(self) -> list[str]:
        """The names of the policies."""
        return list(self._roster.policies)

    def __getitem__(self, policy: str) -> PolicyReplayBuffer:
        """Return a policy's buffer. In lockstep they all have the same one, also called "joint"."""
        if policy not in self._buffers and policy not in self._roster.policies:
            raise KeyError(f"there is no policy {policy!r}. The policies are {self.policies}")
        return self._buffers[JOINT if self._lockstep else policy]

    def __contains__(self, policy: object) -> bool:
        return policy in self._roster.policies

    __iter__ = None  # Python would otherwise try `self[0]`.

    def __len__(self) -> int:
        """How many rows all the buffers hold."""
        return sum(map(len, self._buffers.values()))

    def add(self, step: Steps, *, env: int = 0) -> None:
        """Write one joint step of environment `env`, or a batch of them for `env`, `env + 1`...

        A refused write changes no buffer. A dict is always one step.
        """
        step = self._as_steps(step, 0)
        joint.check_steps(step, 1)
        self._write(step, False, env)

    def extend(self, steps: Steps | Sequence[Steps], *, env: int = 0) -> None:
        """Write joint steps of batch size [time] or [envs, time], or a list of those for `add`.

        A dict's leaves begin with [time].
        """
        if isinstance(steps, (list, tuple)):
            if not steps:
                return
            steps = [self._as_steps(step, 0) for step in steps]
        data = joint.dense(self._as_steps(steps, 1), self._roster)
        joint.check_steps(data, 2)
        if not data.batch_size:
            raise SchemaError("extend() needs a batch dimension. Use add() for one joint step.")
        self._write(data, True, env)

    def _as_steps(self, data: Any, lead: int) -> Any:
        if not isinstance(data, dict):
            return data
        buffers = self._buffers.values()
        known = known_to_any(buffer.storage for buffer in buffers)
        if any(buffer.row_unit.kind != "timesteps" for buffer in buffers):  # Rows are not steps.
            known = {path: leaf._replace(shape=()) for path, leaf in known.items()}
        return joint.as_steps(data, lead, self._roster, known)

    def add_pettingzoo(
        self,
        observations: Mapping[str, Any],
        actions: Mapping[str, Any],
        outcome: Sequence[Mapping[str, Any]],
        *,
        env: int = 0,
    ) -> None:
        """Write a step of a PettingZoo parallel environment, where `outcome = env.step(actions)`.

        Each agent that acted gets "observation" and "action", and under "next" "observation",
        "reward", "terminated", "truncated" and "done".
        """
        following, rewards, terminations, truncations = outcome[:4]
        step = {}
        for agent, action in actions.items():
            after = {
                "observation": following[agent],
                "reward": np.float32(rewards[agent]),
                "terminated": bool(terminations[agent]),
                "truncated": bool(truncations[agent]),
                "done": bool(terminations[agent] or truncations[agent]),
            }
            step[agent] = {"observation": observations[agent], "action": action, NEXT: after}
        self.add(_as_tensors(step), env=env)

    def _write(self, data: TensorDictBase, timed: bool, env: int) -> None:
        if 0 not in data.batch_size:
            with self._lock:
                write = Write(self._buffers, self._unfinished, self._lockstep)
                write.route(data, self._roster, timed, env)
                write.commit()

    def flush(self, *, env: int | None = None, drop: bool = False) -> None:
        """End the unfinished episodes of `env` or of all, as after a reset without a done flag.

        Their last steps are written as rows, or with `drop` discarded.
        """
        with self._lock:
            write = Write(self._buffers, self._unfinished, self._lockstep)
            for key in self._unfinished.streams:
                if env in (None, key[0]):
                    write.close(key, drop)
            write.commit()

    def end_episodes(self, env_ids: Any = None) -> None:
        """Do `flush` for these environments or for all, and end the episodes of the stored rows."""
        with self._lock:
            for env in [None] if env_ids is None else ending.checked_ids(env_ids).tolist():
                self.flush(env=env)
            storages = [buffer.storage for buffer in self._buffers.values()]
            ending.end_episodes(storages, env_ids, lenient=True)

    def can_sample(self, batch_size: int | None = None, policy: str | None = None) -> bool:
        """Tell whether `sample` would succeed."""
        buffers = self._buffers.values() if policy is None else [self[policy]]
        return all(buffer.can_sample(batch_size) for buffer in buffers)

    def sample(
        self,
        batch_size: int | None = None,
        policy: str | None = None,
        *,
        keys: Iterable[Any] | None = None,
    ) -> TensorDictBase:
        """Return a batch for each policy, under its name, or the batch of one `policy`.

        In lockstep it is a batch of joint rows, with only the agents of `policy` if one is named.
        `keys` are those of a buffer's `sample`, and every policy that is sampled must have them.
        """
        some: dict[str, Any] = {} if keys is None else {"keys": as_keys(keys)}
        if self._lockstep:
            batch = self[JOINT if policy is None else policy].sample(batch_size, **some)
            return batch if policy in (None, JOINT) else self._only(batch, policy)
        if policy is not None:
            return self[policy].sample(batch_size, **some)
        # A writer holds `_lock` while it waits for a rate limiter, and so for this call.
        with nullcontext() if self._limited else self._lock, deferred if self._limited else atomic:
            # Asked first, or one policy's failure would use up another's unseen rows.
            for name, buffer in self._buffers.items():
                if not (buffer._own_port.prefetcher or buffer.can_sample(batch_size)):
                    raise RuntimeError(
                        f"cannot sample for {name!r}: its buffer is empty, has served its rows, "
                        "or has not reached learning_starts"
                    )
                if some:
                    buffer._own_port.keyed(**some).check()
            batches = {name: rb.sample(batch_size, **some) for name, rb in self._buffers.items()}
        return make_tensordict(batches, torch.Size(), None)

    def _only(self, batch: TensorDictBase, policy: Any) -> TensorDictBase:
        """Leave out the agents, and the whole groups, in which `policy` has no part."""
        roster, others = self._roster, []
        for name, value in batch.items():
            if joint.is_nested(value) and name != NEXT and name not in roster.shared_keys:
                agents = roster.group_map.get(name, [name])
                if all(roster.policy_of(agent) != policy for agent in agents):
                    others += [name, (NEXT, name)]
        return batch.exclude(*others)

    def update_priority(self, sample: Any, errors: Any = None, policy: str | None = None) -> None:
        """Set priorities from the signed errors of what `sample` returned: all, or none.

        `errors` maps policies to theirs, and is by default each batch's "td_error". For the
        batch of one `policy`, or in lockstep, it is that batch's errors.
        """
        if self._lockstep or policy is not None:
            self[JOINT if policy is None else policy].update_priority(sample, errors)
            return
        self._require_all(sample)
        if isinstance(errors, (torch.Tensor, np.ndarray, list, float)):
            raise TypeError("errors must map policies to their errors")
        names = (sample if errors is None else errors).keys()
        ports = {name: self[name]._own_port for name in names}

        def prepare(name: str) -> Pending[None]:
            priorities, given = ports[name].priorities, None if errors is None else errors[name]
            return priorities.prepare(priorities.of_sample(sample[name], given))

        active = [name for name, port in ports.items() if port.priorities.active]
        with Held([ports[name].parts.storage for name in active]):
            carry_out([Step(functools.partial(prepare, name)) for name in active])

    def update(
        self, sample: Any, values: write_back.Values, policy: str | None = None
    ) -> ConditionalUpdateResult | dict[str, ConditionalUpdateResult]:
        """Write `values` to the rows of what `sample` returned, less padding and absent agents.

        `values` and the result map policies to theirs, and all are written or none. For the batch
        of one `policy`, or in lockstep, they are that batch's.
        """
        if self._lockstep or policy is not None:
            return self[JOINT if policy is None else policy].update(sample, values)
        self._require_all(sample)
        given: dict[str, dict[Any, torch.Tensor]] = {}
        for path, value in write_back.tensors_in(values):
            given.setdefault(path[0], {})[path[1:]] = value
        buffers = {name: self[name]._own_port.parts for name in given}
        shares = {
            name: write_back.returned_to(parts.storage, sample[name], given[name])
            for name, parts in buffers.items()
        }
        steps = [Step(functools.partial(write_back.prepare, buffers[n], shares[n])) for n in given]
        with Held([parts.storage for parts in buffers.values()]):
            found = carry_out(steps)
        write_back.track_generations(buffers.values())
        return {
            name: write_back.result_of(updated.reshape(shares[name].shape))
            for name, updated in zip(given, found, strict=True)
        }

    def _require_all(self, sample: Any) -> None:
        if INDEX in sample.keys() and INDEX not in self._buffers:  # noqa: SIM118
            raise TypeError("this is the batch of one policy: name it with policy=")

    def stats(self) -> dict[str, dict[str, int | float | bool]]:
        """Return each buffer's `stats`, by policy, or in lockstep under "joint"."""
        return {name: buffer.stats() for name, buffer in self._buffers.items()}

    def empty(self) -> None:
        """Forget every row and every unfinished episode."""
        with self._lock:
            empty_all(list(self._buffers.values()))
            self._unfinished.streams.clear()

    def share(self) -> Self:
        """Share every policy's buffer between processes. Unfinished episodes stay in theirs."""
        share_all(self)
        return self

    def __repr__(self) -> str:
        sizes = {name: len(buffer) for name, buffer in self._buffers.items()}
        return f"{type(self).__name__}({'lockstep' if self._lockstep else 'independent'}, {sizes})"


def _as_tensors(value: Any) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, TensorDictBase):
        source = {key: _as_tensors(each) for key, each in value.items()}
        return make_tensordict(source, torch.Size(), None)
    if isinstance(value, (torch.Tensor, TensorDict)):
        return value
    return torch.from_numpy(np.array(value))
