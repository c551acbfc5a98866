"""One episode's rows, and the splitting of a flat batch into them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorClass, TensorDictBase

from tensorreplay.errors import warn
from tensorreplay.indexes.boundaries import BARE_IDS, END_FLAGS, Boundaries
from tensorreplay.schema import NestedKey, Path, as_path, show_key
from tensorreplay.storages.labels import END_NAMES, ENV_IDS, EPISODE_IDS, IS_INIT

Record: Any = TensorClass["nocast"]
"""The base of tensorclasses that keep their fields as they are given."""
DEFAULT_DONE_KEYS = (END_NAMES[0], *END_NAMES[:0:-1])
"""The flags that end an episode, in TorchRL's order."""
_IDS = (EPISODE_IDS[0], BARE_IDS, *EPISODE_IDS[1:])
"""In the order of TorchRL's queries."""


class Trajectory(Record):
    """One episode's rows, under `data`. An attribute reads a key, at the root or under `next`.

    >>> steps = TensorDict({"next": {"reward": torch.ones(3)}}, batch_size=[3])
    >>> episode = Trajectory(steps)
    >>> episode.length, episode.reward, episode.total_reward
    (3, tensor([1., 1., 1.]), tensor(3.))
    """

    data: TensorDictBase

    def __post_init__(self) -> None:
        shape = getattr(self.data, "batch_size", None)
        if shape and not self.batch_size:  # type: ignore[has-type]
            if len(shape) > 1:
                raise ValueError(f"a Trajectory has a single batch dimension, got {list(shape)}")
            self.batch_size = shape

    @property
    def length(self) -> int:
        """The number of steps."""
        return int(self.batch_size[0])

    @property
    def total_reward(self) -> torch.Tensor:
        """The sum of the rewards."""
        return self.reward.sum()

    def get(self, key: NestedKey, default: Any = None) -> Any:
        """Return the value under `key`, or for a plain name else under `("next", key)`."""
        found = (self.data.get(path, None) for path in places_of(key))
        return next((value for value in found if value is not None), default)

    def keys(
        self,
        include_nested: bool = False,
        leaves_only: bool = False,
        is_leaf: Callable[[type], bool] | None = None,
        *,
        sort: bool = False,
    ) -> Any:
        """The keys of `data`."""
        return self.data.keys(include_nested, leaves_only, is_leaf, sort=sort)


def _forward_keys(cls: Any) -> None:
    """Send keys on to `data`. A tensorclass replaces these methods if its body defines them."""
    field, rows = cls.__getattr__, cls.__getitem__

    def attribute(self: Trajectory, name: str) -> Any:
        try:
            return field(self, name)
        except AttributeError:
            if name.startswith("_"):
                raise
        if (value := self.get(name)) is None:
            keys = list(self.data.keys(True, True))
            raise AttributeError(f"the trajectory has no entry {name!r}. Its keys are {keys}")
        return value

    def item(self: Trajectory, index: Any) -> Any:
        named = all(isinstance(part, str) for part in as_path(index) or (0,))
        return self.data[index] if named else rows(self, index)

    def shown(self: Trajectory) -> str:
        size = f"length={self.length}" if self.ndim == 1 else f"batch_size={tuple(self.shape)}"
        return f"Trajectory({size}, keys={sorted(self.data.keys())})"

    cls.__getattr__, cls.__getitem__, cls.__repr__ = attribute, item, shown


_forward_keys(Trajectory)


def places_of(key: Any) -> tuple[Path, ...]:
    """Return where a trajectory looks for `key`, in order."""
    return ((key,), ("next", key)) if isinstance(key, str) else (as_path(key),)


def boundaries_of(holds: Callable[[Path], bool], trajectory_key: Any) -> Boundaries:
    """Choose the keys that tell episodes apart, given a test for a key with one value a row."""
    ids = _IDS if trajectory_key is None else (as_path(trajectory_key),)
    for path in filter(holds, ids):
        return Boundaries((path,), tuple(filter(holds, END_FLAGS)), True, fragmented=None)
    if trajectory_key is not None:
        raise KeyError(
            f"the trajectory_key, {show_key(ids[0])}, is not found in the data, or is not one value"
        )
    for parent in (("next",), ()):
        ends = tuple(filter(holds, [(*parent, name) for name in DEFAULT_DONE_KEYS]))
        if ends:
            warn(
                f"No trajectory id is stored, so rows split on the end-of-episode flags {ends}. "
                "An episode that stops without one is joined to the next. Pass trajectory_key."
            )
            return Boundaries(end_keys=ends)
    raise KeyError(
        f"Cannot split data into trajectories: it has no ids, under any of {_IDS}, and no flags "
        f"named {DEFAULT_DONE_KEYS}. Pass trajectory_key."
    )


def iter_trajectories(
    data: TensorDictBase, trajectory_key: NestedKey | None = None
) -> Iterator[Trajectory]:
    """Yield views of the episodes in a flat batch, split where ids change and on flags.

    Rows with `("collector", "env_ids")` are sorted by environment first, which copies them.

    >>> steps = TensorDict(episode=torch.tensor([4, 4, 9]), batch_size=[3])
    >>> [episode.length for episode in iter_trajectories(steps)]
    [2, 1]
    """
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"iter_trajectories expects a TensorDictBase, got {type(data).__name__}")
    if data.ndim != 1:
        raise ValueError(f"expected a single batch dimension, got {list(data.batch_size)}")
    if not len(data):
        return

    def values_of(path: Path) -> torch.Tensor | None:
        values = data.get(path, None)
        single = isinstance(values, torch.Tensor) and values.numel() == len(data)
        return values.reshape(len(data)).cpu() if single else None

    keys = boundaries_of(lambda path: values_of(path) is not None, trajectory_key)
    if (envs := values_of(ENV_IDS)) is not None:
        data = data[envs.argsort(stable=True)]
    cuts = torch.zeros(len(data) - 1, dtype=torch.bool)
    for path in (ENV_IDS, *keys.id_keys):
        if (values := values_of(path)) is not None:
            cuts |= values[:-1] != values[1:]
    for path in keys.end_keys:
        if (values := values_of(path)) is not None:
            cuts |= values[:-1].bool()
    if isinstance(inits := data.get(IS_INIT, None), torch.Tensor) and inits.numel():
        cuts |= inits.reshape(len(data), -1)[1:].bool().all(1).cpu()
    starts = [0, *(cuts.nonzero()[:, 0] + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
        yield Trajectory(data[start:end])
