"""Windows of steps around each drawn row, with their own offsets for each key."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from itertools import chain, combinations, product
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.errors import LimitError, SchemaError
from tensorreplay.indexes.arrays import namespace, placed
from tensorreplay.indexes.boundaries import MissingKeyError
from tensorreplay.indexes.episodes import EpisodeIndex
from tensorreplay.samplers.base import Info
from tensorreplay.schema import NestedKey, Path, as_key, as_path, show_key
from tensorreplay.schema.private_api import get_entry, set_entry
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE, END_NAMES, IS_INIT, STEPS, StandIn
from tensorreplay.storages.lookup import Lookup
from tensorreplay.storages.picking import Keys, Picker, listed_paths
from tensorreplay.views.base import EpisodeView, Neighbours, rows_on_lanes
from tensorreplay.views.n_step import NStep
from tensorreplay.views.names import overlaps, spellings

_TOLERANCE = 1e-4
"""How many seconds an offset may lie beside a step, as in LeRobot."""
_FARTHEST = 1 << 40


class Group(NamedTuple):
    """The keys of one storage that have the same offsets."""

    paths: tuple[Path, ...]
    offsets: np.ndarray
    """In steps, as `[1, T]`."""
    late: bool
    """Whether they count from the last step that an `NStep` took."""
    picker: Picker


class Windows(EpisodeView):
    """Gives some keys the steps at their own offsets from each drawn row, as `[B, T, ...]`.

    Steps are held within the episode, and `<key>_is_pad` beside each key is True where that moved
    one. Other keys keep the drawn row's value. No other step of a key is copied.

    Args:
        offsets: For each leaf or branch, its offsets. `"a.b"` also names the nested `("a", "b")`.
        seconds: Whether offsets are in seconds. Each must then fall on a step.
        fps: The steps in a second. By default that of the imported dataset, `storage.about["fps"]`.
        strict: Whether rows must have every key. Else those that they lack are passed over.
        done_key: Flags each episode's last row, as do its siblings `terminated` and `truncated`.
        traj_key: Holds episode ids. By default a slice sampler's usual keys do, if stored.
        fragmented: Follows those ids through interleaved rows; by default, if `ndim` is 1.

    >>> rb = TensorDictReplayBuffer(
    ...     storage=LazyTensorStorage(8),
    ...     sampler=SamplerWithoutReplacement(shuffle=False),
    ...     views=[Windows({"action": range(3)})],
    ... )
    >>> _ = rb.extend(TensorDict(action=[10, 11, 12, 20], episode=[0, 0, 0, 1], batch_size=[4]))
    >>> batch = rb.sample(2)
    >>> batch["action"].tolist(), batch["action_is_pad"].tolist()
    ([[10, 11, 12], [11, 12, 12]], [[False, False, False], [False, False, True]])
    """

    _caches = ("_plans",)

    def __init__(
        self,
        offsets: Mapping[Any, Iterable[float]],
        *,
        seconds: bool = False,
        fps: float | None = None,
        strict: bool = True,
        done_key: NestedKey = DONE,
        traj_key: NestedKey | None = None,
        fragmented: bool | None = None,
    ) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise TypeError(f"offsets must be a dict from keys to their offsets, got {offsets!r}")
        if fps is not None and not seconds:
            raise ValueError("fps is only for offsets in seconds: pass seconds=True with it")
        self.offsets = {as_key(key): _checked(key, each, seconds) for key, each in offsets.items()}
        self.seconds, self.fps, self.strict = seconds, None if fps is None else _rate(fps), strict
        self.own_keys = tuple(path for key in self.offsets for path in spellings(key))
        _refuse_overlaps(map(as_path, self.offsets))
        if self.fps is not None:
            self._in_steps(self.fps)
        options = {"seconds": seconds, "fps": self.fps, "strict": strict, "done_key": done_key}
        self._arguments = (
            (self.offsets,),
            {**options, "traj_key": traj_key, "fragmented": fragmented},
        )
        self._find_episodes_by(traj_key, done_key, fragmented)
        self._bind()

    def _bind(self) -> None:
        self._plans: dict[tuple[int, Keys | None], Lookup[list[Group]]] = {}

    @property
    def stand_ins(self) -> Mapping[Any, StandIn]:
        """A member that lacks a key has nothing but padding there."""
        return dict.fromkeys(self.flags_of_keys().values(), True)

    def flags_of_keys(self) -> Mapping[Path, Path]:
        return {path: pad_path(path) for path in self.own_keys}

    def join_buffer(self, parts: Neighbours) -> None:
        earlier, later = self._views_around(parts)
        for view in later:
            if view.reads_stored:
                raise ValueError(f"list {type(view).__name__} before Windows")
        for view in earlier:
            for key, own in product(view.touched_keys(), self.own_keys):
                if overlaps(as_path(key), own):
                    raise ValueError(
                        f"Windows reads {show_key(own)} as it is stored, which would undo the work "
                        f"of the {type(view).__name__} before it. Give that key no window, or "
                        "list that view later."
                    )
        super().join_buffer(parts)
        self._bind()

    def table(self, storage: Storage) -> EpisodeIndex:
        """Return the episodes that windows are held in. The caller holds the lock."""
        return self._table(storage)

    def groups(self, storage: Storage) -> list[Group]:
        """Return what is to be read of a storage that has rows. The caller holds the lock."""
        source = self._source_of(storage)
        wanted = source.paths if isinstance(source, Picker) else None
        if (plan := self._plans.get((id(storage), wanted))) is None:
            plan = self._plans[id(storage), wanted] = Lookup()
        return plan.get(storage, functools.partial(self._plan, wanted))

    def _in_steps(self, fps: float) -> dict[Any, tuple[int, ...]]:
        for key, offsets in self.offsets.items():
            for offset in offsets:
                if abs(offset * fps) > _FARTHEST:
                    raise LimitError(f"{show_key(as_path(key))}: {offset} is beyond 2**40 steps")
                if abs(offset - round(offset * fps) / fps) > _TOLERANCE:
                    raise ValueError(
                        f"{show_key(as_path(key))}: {offset} s does not fall on a step, as there "
                        f"are {fps:g} in a second"
                    )
        return {key: tuple(round(x * fps) for x in each) for key, each in self.offsets.items()}

    def _found(self, stored: list[Path], storage: Storage) -> dict[Path, tuple[int, ...]]:
        """Return the offsets in steps, under the keys as the rows spell them."""
        fps = (self.fps or storage.about.get("fps")) if self.seconds else 1
        if fps is None:
            raise ValueError("offsets in seconds need fps=, as these rows have no frame rate")
        found = []
        for key, offsets in self._in_steps(_rate(fps)).items():
            paths = [p for p in spellings(key) if any(leaf[: len(p)] == p for leaf in stored)]
            if self.strict and not paths:
                raise MissingKeyError(
                    f"Windows finds no {show_key(as_path(key))}. The stored keys are "
                    f"{[as_key(leaf) for leaf in stored]}"
                )
            found += [(path, offsets) for path in paths]
        _refuse_overlaps(path for path, _ in found)
        return dict(found)

    def _plan(self, wanted: Keys | None, storage: Storage) -> list[Group]:
        stored = listed_paths(storage)
        parts, views = self._neighbours(storage), self._views_with(storage)
        late = [as_path(key) for view in views if isinstance(view, NStep) for key in view.next_keys]
        groups: dict[tuple[tuple[int, ...], bool], dict[Path, list[Path]]] = {}
        for path, offsets in self._found(stored, storage).items():
            leaves = [leaf for leaf in stored if overlaps(leaf, path)]
            flag = next((leaf for leaf in leaves if leaf[-1] in (*END_NAMES, *IS_INIT)), None)
            if flag and parts and parts.sampler.draw_traits.slices:
                raise ValueError(f"slices set {show_key(flag)}, so it cannot have a window")
            if pad_path(path) in stored:
                raise SchemaError(f"Windows would replace the stored {show_key(pad_path(path))}")
            leaves = [p for p in leaves if wanted is None or any(overlaps(p, w) for w in wanted)]
            if leaves:
                is_late = any(overlaps(path, key) for key in late)
                groups.setdefault((offsets, is_late), {})[path] = leaves
        return [
            Group((*keys,), np.array([steps]), is_late, Picker(storage, chain(*keys.values())))
            for (steps, is_late), keys in groups.items()
        ]

    def _reach(self, storage: Storage) -> tuple[int, int]:
        back = ahead = 0
        taken = [view.widest for view in self._views_with(storage) if isinstance(view, NStep)]
        for group in self.groups(storage):
            back = max(back, -int(group.offsets.min()))
            ahead = max(ahead, int(group.offsets.max()) + (max(taken) - 1 if group.late else 0))
        return back, ahead

    def apply(self, batch: Any, index: Any, info: Info, storage: Storage) -> Any:
        self._check_batch(batch)
        finder, anchors = self._anchors(self._table(storage), index)
        xp = namespace(anchors)
        for paths, offsets, late, picker in self.groups(storage):
            offsets = xp.asarray(offsets)
            if late:
                steps = batch.get(STEPS).reshape(-1, 1)
                offsets = offsets + (steps.numpy(force=True) if xp is np else steps) - 1
            slots, padding = finder.window(anchors, offsets)
            rows = (
                picker.gather_shaped(slots) if xp is np else rows_on_lanes(picker, storage, slots)
            )
            for number, path in enumerate(paths):
                flags = placed(xp.copy(padding) if number else padding, storage.grid.device)
                _place(batch, path, functools.reduce(get_entry, path, rows), flags)
        return batch

    def __repr__(self) -> str:
        return f"Windows({self.offsets}{', seconds=True' * self.seconds})"


def pad_path(path: Path) -> Path:
    """Return the key that tells which steps of a key's window are padding."""
    return (*path[:-1], f"{path[-1]}_is_pad")


def _refuse_overlaps(paths: Iterable[Path]) -> None:
    for one, other in combinations(paths, 2):
        if overlaps(one, other):
            raise ValueError(f"{show_key(one)} and {show_key(other)} overlap: give one a window")


def _rate(fps: float) -> float:
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be positive, got {fps}")
    return float(fps)


def _checked(key: NestedKey, offsets: Iterable[float], seconds: bool) -> list[float]:
    name = show_key(as_path(key))
    if isinstance(offsets, str) or not isinstance(offsets, Iterable):
        raise TypeError(f"{name} needs a list of offsets, such as range(4), got {offsets!r}")
    values = np.array(offsets if isinstance(offsets, np.ndarray) else list(offsets))
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iuf":
        raise ValueError(f"{name} needs one or more offsets in a flat list, got {offsets!r}")
    if values.dtype.kind == "f" and not seconds:
        raise TypeError(f"{name} has offsets that are no integers: for seconds, pass seconds=True")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} has an offset that is not finite")
    return list(values.tolist())


def _place(holder: TensorDictBase, path: Path, value: Any, padding: torch.Tensor) -> None:
    """Put a window and its flags into a batch, which may lack the branches above them."""
    for depth, name in enumerate(path):
        if holder.ndim > 1:
            whose = show_key(path[:depth]) if depth else "a row"
            raise SchemaError(
                f"{whose} has batch dimensions of its own, so {show_key(path)} cannot have a "
                f"window{' by itself' * bool(depth)}"
            )
        if depth < len(path) - 1:
            if (below := get_entry(holder, name)) is None:
                below = holder.set(name, TensorDict(batch_size=holder.batch_size)).get(name)
            holder = below
    if type(holder) is TensorDict and type(value) is torch.Tensor:
        set_entry(holder, name, value)
        set_entry(holder, f"{name}_is_pad", padding)
    else:
        holder.set(name, value).set(f"{name}_is_pad", padding)
