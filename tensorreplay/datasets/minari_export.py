"""Writes a buffer's steps as a Minari dataset."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.datasets.arrays import Key, progress_bar, show
from tensorreplay.datasets.errors import DatasetError, optional_module, warn
from tensorreplay.datasets.minari_import import DATASET_ID, datasets_root
from tensorreplay.datasets.stored_episodes import FLAGS, ID_KEYS, StoredEpisodes, stored_episodes
from tensorreplay.schema import as_path
from tensorreplay.storages.labels import RESERVED

_PURPOSE = "writing a Minari dataset"


def export_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    *,
    root: str | os.PathLike[str] | None = None,
    env: Any = None,
    observation_space: Any = None,
    action_space: Any = None,
    observation_key: Any = "observation",
    action_key: Any = "action",
    metadata: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Path:
    """Write the stored steps, one episode at a time, and return the new dataset's folder.

    It goes in `root`, by default where `minari.load_dataset(dataset_id)` looks, and appears whole
    or not at all. Spaces come from the arguments, else from `env` (an environment or its id),
    else they are unbounded boxes. `observation_key` may be a list of keys, which make a dict.
    `metadata` holds Minari's fields, such as `description`. Images are not made lossy.

    >>> import tempfile
    >>> rb = import_dataset({"observations": [0.0, 1.0, 2.0], "actions": [1, 0],
    ...                      "rewards": [0.0, 1.0], "terminals": [False, True]}, ends="flags")
    >>> with tempfile.TemporaryDirectory() as root:
    ...     import_dataset(export_minari(rb, "demo-v0", root=root))["next", "observation"]
    tensor([1., 2.], dtype=torch.float64)
    """
    minari = optional_module("minari", _PURPOSE)
    storages = optional_module("minari.dataset.minari_storage", _PURPOSE)
    if not DATASET_ID.fullmatch(dataset_id):
        raise ValueError(f"a Minari id looks like 'name-v0' or 'group/name-v0', got {dataset_id!r}")
    folder = (datasets_root() if root is None else Path(root)) / dataset_id
    if folder.exists():
        raise FileExistsError(f"{folder} already exists")
    if hasattr(buffer, "_rbs"):
        raise DatasetError("an ensemble is exported member by member: pass rb[i]")
    if isinstance(env, str):
        env = optional_module("gymnasium", _PURPOSE).make(env)
        env.close()
    given = {"observation": observation_space, "action": action_space}
    spaces = {n: getattr(env, f"{n}_space", None) if s is None else s for n, s in given.items()}
    described = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    for name, value in (metadata or {}).items():
        is_set = name in ("author", "author_email") and isinstance(value, str)
        described[name] = {value} if is_set else value

    storage = buffer.storage
    with storage._lock:
        episodes = stored_episodes(storage)
        if episodes is None:
            raise DatasetError(
                "the buffer holds no steps: each row needs one ('next', 'done') or episode id"
            )
        writer = _Episodes(storage, episodes, observation_key, as_path(action_key), spaces)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".tensorreplay-", dir=folder.parent) as scratch,
            progress_bar(len(storage), dataset_id, progress) as bar,
        ):
            draft = Path(scratch, "dataset")
            draft.mkdir()
            target = storages.MinariStorage.new(
                draft / "data",
                observation_space=writer.spaces["observation"],
                action_space=writer.spaces["action"],
                env_spec=getattr(env, "spec", None),
                jpeg_encoding=False,
            )
            target.update_metadata(described)
            target.update_episodes(writer.buffers(bar))
            draft.rename(folder)
    return folder


class _Episodes:
    """Makes Minari's episodes, which have one observation more than steps, from stored rows."""

    def __init__(
        self, storage: Any, episodes: StoredEpisodes, observed: Any, action: Key, spaces: Any
    ) -> None:
        self._storage, self._episodes, self._action = storage, episodes, action
        self._several = isinstance(observed, list)
        self._observed = [as_path(key) for key in (observed if self._several else [observed])]
        first = self._rows(episodes.slots[:1])
        keys = [as_path(key) for key in first.keys(True, True, is_leaf=_is_leaf)]
        needed = [*self._observed, *(("next", *key) for key in self._observed), action]
        for key in (*needed, ("next", "reward")):
            if first.get(key, None) is None:
                raise DatasetError(
                    f"steps have no {show(key)!r}, only {sorted(map(show, keys))}. "
                    "Name other keys with observation_key= and action_key=."
                )
        if first["next", "reward"].numel() != 1:
            raise DatasetError("Minari takes one reward per step, but steps have several")
        self._infos = [key for key in keys if key[0] == "info" and ("next", *key) in keys]
        used = [*needed, *self._infos, *(("next", *key) for key in self._infos), *ID_KEYS]
        used += [(*at, name) for at in ((), ("next",)) for name in (*FLAGS, "reward", "is_init")]
        used += [(name,) for name in RESERVED]
        rest = [show(key) for key in keys if not any(key[: len(u)] == u for u in used)]
        if rest:
            warn(f"Minari's episodes have no place for {sorted(rest)}, which are left out.")
        examples = {"observation": self._observations(first), "action": _plain(first.get(action))}
        self.spaces = {
            name: _unbounded(examples[name]) if space is None else space
            for name, space in spaces.items()
        }

    def _rows(self, slots: np.ndarray) -> TensorDictBase:
        storage = self._storage
        rows = storage.get(storage._index_of(torch.from_numpy(slots)))
        rows = torch.stack(rows) if isinstance(rows, list) else rows
        return rows if isinstance(rows, TensorDictBase) else rows.to_tensordict()

    def _observations(self, rows: TensorDictBase) -> Any:
        found = {key[-1]: _plain(rows.get(key)) for key in self._observed}
        return found if self._several else found.popitem()[1]

    def buffers(self, bar: Any) -> Iterator[Any]:
        """Yield an `EpisodeBuffer` for each run of steps that continue each other."""
        build, splits = optional_module("minari.data_collector", _PURPOSE).EpisodeBuffer, 0
        for start, stop in itertools.pairwise(self._episodes.starts):
            rows = self._rows(self._episodes.slots[start:stop])
            jumps = _jumps(self._observations(rows), self._observations(rows["next"]))
            edges = [0, *(np.flatnonzero(jumps) + 1).tolist(), len(rows)]
            splits += len(edges) - 2
            for first, end in itertools.pairwise(edges):
                yield build(**self._fields(rows[first:end] if len(edges) > 2 else rows))
            bar.update(len(rows))
        if splits:
            warn(
                f"In {splits} steps, the next observation is not the following step's. Minari "
                "keeps only one of the two, so an episode was ended at each, as truncated."
            )

    def _fields(self, rows: TensorDictBase) -> dict[str, Any]:
        after = rows["next"]
        flag = {name: bool(after.get(name)[-1].any()) for name in FLAGS if name in after}
        cut = flag.get("truncated", False)
        ended = flag.get("terminated", flag.get("done", False) and not cut)
        last = np.arange(len(rows)) == len(rows) - 1
        observations = _with_final(self._observations(rows), self._observations(after))
        infos = {}
        if self._infos:
            now, then = (_plain(side.select(*self._infos)["info"]) for side in (rows, after))
            infos = _with_final(now, then)
        actions = _plain(rows.get(self._action))
        return {
            "observations": _fitted(observations, self.spaces["observation"], "observation"),
            "actions": _fitted(actions, self.spaces["action"], "action"),
            "rewards": _plain(after["reward"]).reshape(-1),
            "terminations": last & ended,
            "truncations": last & (cut or not ended),
            "infos": infos,
        }


def _is_leaf(kind: type) -> bool:
    return issubclass(kind, (torch.Tensor, NonTensorData, NonTensorStack))


def _plain(value: Any) -> Any:
    """Return NumPy arrays, lists of strings, and dicts of those."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, (NonTensorData, NonTensorStack)):
        texts = value.tolist()
        if not all(isinstance(text, str) for text in texts):
            raise DatasetError("Minari takes tensors and strings, but steps hold other objects")
        return texts
    return {key: _plain(item) for key, item in value.items()}


def _with_final(now: Any, then: Any) -> Any:
    if isinstance(now, dict):
        return {key: _with_final(now[key], then[key]) for key in now}
    return now + then[-1:] if isinstance(now, list) else np.concatenate([now, then[-1:]])


def _jumps(now: Any, then: Any) -> np.ndarray:
    if isinstance(now, dict):
        return np.any([_jumps(now[key], then[key]) for key in now], axis=0)  # type: ignore[no-any-return]
    following, claimed = np.asarray(now)[1:], np.asarray(then)[:-1]
    unequal = (following != claimed) & ((following == following) | (claimed == claimed))
    return unequal.any(axis=tuple(range(1, unequal.ndim)))  # type: ignore[no-any-return]


def _unbounded(rows: Any) -> Any:
    spaces = optional_module("gymnasium.spaces", _PURPOSE)
    if isinstance(rows, dict):
        inner = {key: _unbounded(item) for key, item in rows.items()}
        numbered = list(inner) == list(map(str, range(len(inner))))
        return spaces.Tuple(inner.values()) if numbered else spaces.Dict(inner)
    if isinstance(rows, list):
        return spaces.Text(1 << 16, min_length=0)
    low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(rows.dtype.kind) or (
        np.iinfo(rows.dtype).min,
        np.iinfo(rows.dtype).max,
    )
    return spaces.Box(low, high, rows.shape[1:], rows.dtype)


def _fitted(rows: Any, space: Any, name: str) -> Any:
    """Give rows their space's form. TorchRL stores a discrete value one-hot, or in a column."""
    inner = getattr(space, "spaces", None)
    if inner is not None:
        named = (
            inner if isinstance(inner, Mapping) else dict(zip(map(str, range(len(inner))), inner))
        )
        if not isinstance(rows, dict) or rows.keys() != named.keys():
            raise DatasetError(f"the stored {name} does not have the keys of {space}")
        parts = {key: _fitted(rows[key], named[key], f"{name}/{key}") for key in named}
        return parts if isinstance(inner, Mapping) else tuple(parts.values())
    if isinstance(rows, list) and space.shape is None:
        return rows
    if isinstance(rows, np.ndarray):
        if rows.shape[1:] == space.shape:
            return rows
        if space.shape == () and rows.shape[1:] == (1,):
            return rows[:, 0]
        one_hot = space.shape == () and rows.shape[1:] == (getattr(space, "n", None),)
        if one_hot and ((rows == 1).sum(1) == 1).all() and ((rows != 0).sum(1) == 1).all():
            return rows.argmax(1) + space.start
    raise DatasetError(f"the stored {name} does not have the shape of {space}")
