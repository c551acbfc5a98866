"""Find each agent's part of a joint step."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from tensorreplay.errors import SchemaError
from tensorreplay.multi_agent.units import MASK
from tensorreplay.schema import Leaf, Path, as_path
from tensorreplay.schema.flatten import as_tensordict
from tensorreplay.schema.private_api import entries, make_tensordict
from tensorreplay.storages.labels import NEXT, RESERVED


class Entry(NamedTuple):
    """One agent, or with `grouped` several along a batch dimension after the joint step's."""

    name: str
    grouped: bool
    agents: Sequence[str]
    policies: Sequence[str]
    """Each agent's policy."""
    targets: Sequence[str]
    """Those policies, each once."""

    @classmethod
    def of(cls, name: str, grouped: bool, agents: Sequence[str], policies: list[str]) -> Entry:
        """Return the entry of these agents."""
        return cls(name, grouped, agents, policies, list(dict.fromkeys(policies)))


def items_of(data: Any) -> dict[str, Any]:
    """Return the top-level entries of any TensorDict, for reading only."""
    return entries(data) if type(data) is TensorDict else dict(data.items())


def is_nested(value: Any) -> bool:
    """Tell whether a value is a TensorDict of further values."""
    if type(value) is TensorDict or type(value) is torch.Tensor:
        return type(value) is TensorDict
    return isinstance(value, TensorDictBase) and not is_non_tensor(value)


class Roster:
    """Knows the agents and their policies. With `policies` None, the maps name all of them."""

    def __init__(
        self,
        policies: Collection[str] | None,
        policy_map: Mapping[str, str],
        group_map: Mapping[str, Sequence[str]],
        shared_keys: Collection[str],
    ) -> None:
        if isinstance(shared_keys, str) or any(isinstance(v, str) for v in group_map.values()):
            raise TypeError("shared_keys and each group's agents must be lists of names")
        self.policy_map = dict(policy_map)
        self.group_map = {group: list(agents) for group, agents in group_map.items()}
        self.shared_keys = {"collector", *shared_keys}
        self._groups = {agent: group for group, agents in group_map.items() for agent in agents}
        if policies is None:
            known = [self.policy_map.get(agent, group) for agent, group in self._groups.items()]
            policies = [*self.policy_map.values(), *(self.policy_map.get(g, g) for g in known)]
        self.policies = list(dict.fromkeys(policies))
        for name in (*self.policy_map, *self._groups):
            self.policy_of(name)
        self._entries: dict[tuple[str, tuple[int, ...]], Entry] = {}

    def policy_of(self, agent: str, group: str | None = None) -> str:
        """Look for the agent, its group, then its name less any `_number`: as a key of the
        policy map, or else as a policy."""
        stem, _, number = agent.rpartition("_")
        names = [agent, group or self._groups.get(agent), stem if number.isdigit() else None]
        mapped = [self.policy_map[name] for name in names if name in self.policy_map]
        for name in mapped[:1] or names:
            if name in self.policies:
                return name
        if mapped:
            raise KeyError(f"{agent!r} maps to {mapped[0]!r}, not to one of {self.policies}")
        raise KeyError(
            f"{agent!r} belongs to none of the policies {self.policies}. Put it in policy_map or "
            "group_map, or in shared_keys if it is not an agent."
        )

    def split(self, data: TensorDictBase) -> tuple[list[Entry], dict[str, Any], dict[str, Any]]:
        """Return a joint step's agents, and what they share at the top and under `next`."""
        top, dims = items_of(data), len(data.batch_size)
        found, shared, shared_next = [], {}, {}
        for name, value in top.items():
            if name == NEXT or name in RESERVED:
                continue
            if name in self.shared_keys or not is_nested(value):
                shared[name] = value
                continue
            shape = tuple(value.batch_size)[dims:]
            found.append(self._entries.get((name, shape)) or self._entry(name, shape))
        for name, value in items_of(top[NEXT]).items() if NEXT in top else ():
            if name in self.shared_keys or not is_nested(value):
                shared_next[name] = value
            elif name not in top:
                self.policy_of(name)  # An agent that only joins at the next step has not acted.
        if not found:
            raise KeyError(f"a joint step needs a TensorDict per agent or group, got {list(top)}")
        return found, shared, shared_next

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        agents = self.group_map.get(name)
        if not shape and agents in (None, [name]):
            entry = Entry.of(name, False, [name], [self.policy_of(name)])
        else:
            if agents is None:
                agents = [f"{name}_{number}" for number in range(shape[0])]
            if shape != (len(agents),):
                raise SchemaError(
                    f"the group {name!r} needs the joint step's batch size followed by "
                    f"[{len(agents)}] for its agents, got {list(shape)} there"
                )
            entry = Entry.of(name, True, agents, [self.policy_of(agent, name) for agent in agents])
        self._entries[name, shape] = entry
        return entry


def own_steps(
    data: TensorDictBase, entry: Entry, shared: dict[str, Any], shared_next: dict[str, Any]
) -> tuple[TensorDictBase, torch.Tensor | None]:
    """Return an entry as single-agent steps that include what is shared, and who is present."""
    top = items_of(data)
    own = top[entry.name]
    source = items_of(own)
    following = items_of(top[NEXT]).get(entry.name) if NEXT in top else None
    if following is None and not (shared or shared_next or MASK in source):
        return own, None
    shape, dims = own.batch_size, len(data.batch_size)
    source = dict(source)
    after = dict(items_of(source[NEXT])) if NEXT in source else {}
    if following is not None:
        if following.batch_size != shape:
            raise SchemaError(f"{entry.name!r} has another batch size under {NEXT!r}")
        after.update(items_of(following))
    for target, values in ((source, shared), (after, shared_next)):
        for key, value in values.items():
            if key not in target:
                target[key] = _for_each_agent(value, dims, shape) if entry.grouped else value
    if after:
        source[NEXT] = make_tensordict(after, shape, own.device)
    present = source.pop(MASK, None)
    if present is not None:
        present = presence(present, entry.name, shape)
    return make_tensordict(source, shape, own.device), present


def _for_each_agent(value: Any, dims: int, shape: torch.Size) -> Any:
    value = value.unsqueeze(dims)
    return value if shape[-1] == 1 else value.expand(*shape, *value.shape[dims + 1 :])


def presence(mask: torch.Tensor, name: str, shape: torch.Size) -> torch.Tensor:
    """Return an entry's `mask` in the entry's batch size."""
    if getattr(mask, "dtype", None) is not torch.bool or mask.numel() != shape.numel():
        raise SchemaError(
            f"{(name, MASK)} says who is present, so it must be a bool for each of {list(shape)}"
        )
    return mask.reshape(shape)


def with_masks(
    data: TensorDictBase, found: list[Entry], shared_next: Collection[str]
) -> TensorDict:
    """Return joint steps in which each entry has a mask."""
    source, names = dict(items_of(data)), {entry.name for entry in found}
    after = {
        name: value
        for name, value in (items_of(source[NEXT]) if NEXT in source else {}).items()
        if name in names or name in shared_next
    }
    for name in (entry.name for entry in found):
        own = source[name]
        values = dict(items_of(own))
        if MASK in values:
            values[MASK] = presence(values[MASK], name, own.batch_size)
        else:
            values[MASK] = torch.ones(own.batch_size, dtype=torch.bool, device=own.device)
        source[name] = make_tensordict(values, own.batch_size, own.device)
    if NEXT in source:
        source[NEXT] = make_tensordict(after, data.batch_size, data.device)
    return make_tensordict(source, data.batch_size, data.device)


def with_absent(rows: TensorDict, like: TensorDictBase) -> TensorDict:
    """Return `rows` with zeros for each masked entry that only `like`, a single row, has."""
    source = entries(rows)
    absent = [
        name
        for name, value in items_of(like).items()
        if name not in source and name != NEXT and is_nested(value) and MASK in items_of(value)
    ]
    if not absent:
        return rows
    rows = rows.copy()
    for key in (key for name in absent for key in (name, (NEXT, name))):
        value = like.get(key, None)
        if value is not None:
            rows.set(key, value.apply(torch.zeros_like).expand(*rows.shape, *value.shape))
    return rows


def stack_steps(steps: Sequence[Any], roster: Roster) -> TensorDictBase:
    """Stack joint steps along time, though agents may be missing from some."""
    for step in steps:
        check_steps(step, 1)
    masked = [with_masks(step, *roster.split(step)[::2]) for step in steps]
    if masked[0].batch_dims and not masked[0].numel():
        return masked[0].unsqueeze(-1)
    seen: set[str] = set()
    for step in list(masked):
        if not seen.issuperset(entries(step)):
            seen.update(entries(step))
            like = step[0] if step.batch_dims else step
            masked = [with_absent(other, like) for other in masked]
    try:
        return TensorDict.stack(masked, masked[0].batch_dims).contiguous()
    except (RuntimeError, KeyError) as error:
        raise SchemaError(f"the steps differ in more than who is present: {error}") from None


def check_steps(data: Any, most: int) -> None:
    """Refuse what is not a TensorDict with at most `most` batch dimensions."""
    if not is_nested(data):
        raise TypeError(f"a joint step is a TensorDict or a dict, got {type(data).__name__}")
    if len(data.batch_size) > most:
        raise SchemaError(
            f"add() takes the batch size [] or [envs], and extend() takes [time] or [envs, time]; "
            f"got {list(data.batch_size)}"
        )


def as_steps(data: Any, lead: int, roster: Roster, known: Mapping[Path, Leaf]) -> Any:
    """Return a dict of joint steps as a TensorDict. Its groups are those of the `group_map`.

    `known` has the stored leaves, which may be those of single agents.
    """
    if not isinstance(data, dict):
        return data
    names = {as_path(key)[0] for key in data}
    leaves = dict(known)
    for name in names - roster.shared_keys - {NEXT} - {path[0] for path in known}:
        for path, leaf in known.items():
            leaves.setdefault((name, *path), leaf)
            if path[0] == NEXT:
                leaves.setdefault((NEXT, name, *path[1:]), leaf)
    steps = as_tensordict(data, lead, leaves)
    for name, agents in roster.group_map.items():
        for group in (steps.get(key, None) for key in (name, (NEXT, name))):
            if is_nested(group) and group.batch_dims == lead and agents != [name]:
                try:
                    group.batch_size = (*steps.batch_size, len(agents))
                except RuntimeError as error:
                    message = f"the group {name!r} has {len(agents)} agents: {error}"
                    raise SchemaError(message) from None
    return steps


def dense(data: Any, roster: Roster) -> TensorDictBase:
    """Return the argument of `extend` as one TensorDict, with time last."""
    if isinstance(data, LazyStackedTensorDict):
        parts = data.tensordicts
        if data.stack_dim == data.batch_dims - 1:
            return stack_steps(parts, roster)
        return stack_steps([dense(part, roster) for part in parts], roster).transpose(0, 1)
    return stack_steps(data, roster) if isinstance(data, (list, tuple)) else data
