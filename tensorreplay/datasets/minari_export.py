"""Writes a buffer's steps as a Minari dataset."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import string
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey, is_non_tensor

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.datasets import stored_episodes as stored
from tensorreplay.datasets.errors import DatasetError, warn
from tensorreplay.datasets.minari_import import DATASET_ID, datasets_root
from tensorreplay.datasets.minari_spaces import fitted, library, unbounded
from tensorreplay.datasets.tables.arrays import differ, progress_bar, show, spans
from tensorreplay.datasets.tables.steps import REWARD
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.indexes.drawable import drawable_of
from tensorreplay.schema import as_path
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import END_NAMES, EPISODE_IDS, RESERVED

if TYPE_CHECKING:
    from gymnasium import Env, Space

_TEXTS = ("algorithm_name", "code_permalink", "description")


def export_minari(
    buffer: ReplayBuffer | Storage,
    dataset_id: str,
    *,
    root: str | os.PathLike[str] | None = None,
    env: Env[Any, Any] | str | None = None,
    observation_space: Space[Any] | None = None,
    action_space: Space[Any] | None = None,
    observation_key: NestedKey | Sequence[NestedKey] = "observation",
    action_key: NestedKey = "action",
    metadata: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Path:
    """Write the stored steps, a piece at a time, and return the new dataset's folder.

    It goes in `root`, by default where `minari.load_dataset(dataset_id)` looks, and appears whole
    or not at all. Spaces come from the arguments, else from `env` (an environment or its id),
    else they are unbounded boxes. A value outside its space is refused.
    `observation_key` may be a list of keys, which make a dict.
    `metadata` holds Minari's fields, such as `description`. Images are not made lossy.

    >>> import tempfile
    >>> rb = import_dataset({"observations": [0.0, 1.0, 2.0], "actions": [1, 0],
    ...                      "rewards": [0.0, 1.0], "terminals": [False, True]}, ends="flags")
    >>> with tempfile.TemporaryDirectory() as root:
    ...     import_dataset(export_minari(rb, "demo-v0", root=root))["next", "observation"]
    tensor([1., 2.], dtype=torch.float64)
    """
    folder = folder_for(dataset_id, root)
    storages = library("minari.dataset.minari_storage")
    build = library("minari.data_collector").EpisodeBuffer
    storage, described = _storage_of(buffer), _described(dataset_id, metadata or {})
    if isinstance(env, str):
        env = made = library("gymnasium").make(env)
        made.close()
    given = {"observation": observation_space, "action": action_space}
    spaces = {n: getattr(env, f"{n}_space", None) if s is None else s for n, s in given.items()}
    with storage.mutex:
        subset = None if isinstance(buffer, Storage) else buffer.sampler.subset_index
        drawable = drawable_of(storage, subset)
        rows = len(storage) if drawable is None else drawable.count()
        if not rows:
            raise DatasetError("the buffer is empty")
        allowed = None if drawable is None else drawable.flags
        pieces = EpisodePieces(storage, allowed, observation_key, action_key, spaces)
        with appearing(folder) as draft, progress_bar(rows, "exporting", progress) as bar:
            draft.mkdir()
            target = storages.MinariStorage.new(
                draft / "data",
                observation_space=pieces.spaces["observation"],
                action_space=pieces.spaces["action"],
                env_spec=getattr(env, "spec", None),
                jpeg_encoding=False,
            )
            target.update_metadata(described)
            target.update_episodes(build(**fields) for fields in pieces.read(draft.parent, bar))
            # Of an episode that came in several pieces, Minari has only counted the last.
            counts = [{"total_steps": steps} for steps in pieces.long_episodes.values()]
            target.update_episode_metadata(counts, list(pieces.long_episodes))
            _check_opens(draft)
    declare_namespaces(folder, dataset_id)
    return folder


def _check_opens(draft: Path) -> None:
    """Let Minari judge the metadata and the environment's description."""
    try:
        library("minari").MinariDataset(draft / "data")
    except Exception as error:
        raise DatasetError(
            f"Minari could not open a dataset with this metadata and environment: {error!r}"
        ) from error


def _groups(folder: Path, dataset_id: str) -> list[Path]:
    return list(folder.parents)[: dataset_id.count("/")]


def declare_namespaces(folder: Path, dataset_id: str) -> None:
    """Make each group in a dataset's id a namespace. Minari's own call takes no other root."""
    name = library("minari.namespace").NAMESPACE_METADATA_FILENAME
    for group in _groups(folder, dataset_id):
        with contextlib.suppress(FileExistsError), (group / name).open("x") as file:
            file.write("{}")


def folder_for(dataset_id: str, root: str | os.PathLike[str] | None) -> Path:
    """Return where a new dataset goes, having checked its id and that the place is free."""
    if not (isinstance(dataset_id, str) and DATASET_ID.fullmatch(dataset_id)):
        raise ValueError(f"a Minari id looks like 'name-v0' or 'group/name-v0', got {dataset_id!r}")
    folder = (datasets_root() if root is None else Path(root).expanduser()) / dataset_id
    if os.path.lexists(folder):
        raise FileExistsError(f"{folder} already exists")
    for group in _groups(folder, dataset_id):
        if group.name == "data" or (group / "data").exists():
            raise ValueError(
                f"Minari takes a folder that holds 'data' for a dataset, so it could not list "
                f"{dataset_id!r}: give the group {group.name!r} another name"
            )
    return folder


@contextlib.contextmanager
def appearing(folder: Path) -> Iterator[Path]:
    """Yield a path, alone in a temporary folder, that becomes `folder` if all goes well."""
    nearest = next(above for above in folder.absolute().parents if above.exists())
    with tempfile.TemporaryDirectory(prefix=".tensorreplay-", dir=nearest) as scratch:
        draft = Path(scratch, "draft")
        yield draft
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(folder)


def _storage_of(buffer: object) -> Storage:
    if isinstance(buffer, ReplayBufferEnsemble):
        raise DatasetError("an ensemble is exported member by member: pass rb[i]")
    if not isinstance(buffer, (ReplayBuffer, Storage)):
        raise TypeError(f"expected a buffer in this process, got {type(buffer).__name__}")
    return buffer if isinstance(buffer, Storage) else buffer.storage


def _described(dataset_id: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        "dataset_id": dataset_id,
        "minari_version": library("minari").__version__,
    }
    described = dict(metadata)
    for name, value in metadata.items():
        if name in (*own, "total_episodes", "total_steps"):
            raise ValueError(f"metadata cannot set {name!r}, which the export works out")
        if name in _TEXTS and not isinstance(value, str):
            raise TypeError(f"metadata[{name!r}] must be a string, got {value!r}")
        if name in ("author", "author_email"):
            described[name] = {value} if isinstance(value, str) else set(value)
    return described | own


class EpisodePieces:
    """A storage's steps by episode. `spaces` has None for those to work out from the rows."""

    def __init__(
        self,
        storage: Storage,
        allowed: np.ndarray | None,
        observed: Any,
        action: Any,
        spaces: dict[str, Any],
    ) -> None:
        self._allowed = allowed
        self._storage, self._action = storage, as_path(action)
        self._several = isinstance(observed, list)
        self._observed = [as_path(key) for key in (observed if self._several else [observed])]
        if len({key[-1] for key in self._observed}) != max(len(self._observed), 1):
            raise ValueError(f"observation_key must list keys with distinct names, got {observed}")
        first = self._rows(np.zeros(1, np.int64))
        leaves = stored.leaves_in(first, 1)
        self._row_bytes = stored.bytes_of(leaves)
        self._infos = [key for key in leaves if key[0] == "info" and ("next", *key) in leaves]
        self._check(first, list(leaves))
        examples = {"observation": self._observations(first), "action": _plain(first.get(action))}
        text = functools.cache(self._text_space)
        self.spaces = {
            name: unbounded(examples[name], text) if space is None else space
            for name, space in spaces.items()
        }
        self.long_episodes: dict[int, int] = {}
        """The length of each episode that `read` gave in several pieces."""

    def _check(self, first: TensorDictBase, keys: list[tuple[Any, ...]]) -> None:
        needed = [*self._observed, *(("next", *key) for key in self._observed), self._action]
        for key in (*needed, REWARD):
            if not any(have[: len(key)] == key for have in keys):
                raise DatasetError(
                    f"steps have no {show(key)!r}, only {sorted(map(show, keys))}. "
                    "Name other keys with observation_key=NAME and action_key=NAME."
                )
        if first[REWARD].numel() != 1:
            raise DatasetError("Minari takes one reward per step, but steps have several")
        if stored.Numbering()(lambda key: stored.as_column(first.get(key, None), 1)) is None:
            raise DatasetError("each step needs one ('next', 'done') flag or episode id")
        used = [*needed, *self._infos, *(("next", *key) for key in self._infos), *EPISODE_IDS]
        used += [
            (*at, name) for at in ((), ("next",)) for name in (*END_NAMES, "reward", "is_init")
        ]
        used += [(name,) for name in RESERVED]
        rest = [show(key) for key in keys if not any(key[: len(u)] == u for u in used)]
        if rest:
            warn(f"Minari's episodes have no place for {sorted(rest)}, which are left out.")

    def _rows(self, slots: np.ndarray) -> TensorDictBase:
        storage = self._storage
        rows = storage.get(storage.grid.index_of(torch.from_numpy(slots)))
        if isinstance(rows, list) and all(hasattr(row, "to_tensordict") for row in rows):
            rows = torch.stack(rows)
        if not hasattr(rows, "to_tensordict"):
            raise DatasetError("the buffer holds no steps: its rows are not TensorDicts")
        return rows if isinstance(rows, TensorDictBase) else rows.to_tensordict()

    def _observations(self, rows: TensorDictBase) -> Any:
        found = {key[-1]: _plain(rows.get(key)) for key in self._observed}
        return found if self._several else found.popitem()[1]

    def _text_space(self) -> Any:
        """Return a space for all stored strings. It lists their characters, so rows are read."""
        characters, longest = set(string.ascii_letters + string.digits), 1 << 16
        for start, stop in spans(0, len(self._storage), self._row_bytes):
            rows = self._rows(np.arange(start, stop))
            seen = [self._observations(side) for side in (rows, rows["next"])]
            for part in (*seen, _plain(rows.get(self._action))):
                for text in set(_strings(part)):
                    characters.update(text)
                    longest = max(longest, len(text))
        spaces = library("gymnasium.spaces")
        return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))

    def read(self, scratch: Path, bar: Any) -> Iterator[dict[str, Any]]:
        """Yield the fields of `EpisodeBuffer`s. Those with the same id continue each other."""
        slots, starts = _by_episode(
            self._storage, self._allowed, self._row_bytes, scratch / "slots"
        )
        number = steps = 0
        for start, stop in itertools.pairwise(starts):
            for first, end in spans(start, stop, 2 * self._row_bytes):
                # One more row shows whether the piece's last step is continued.
                rows = self._rows(np.array(slots[first : min(end + 1, stop)]))
                now, then = self._observations(rows), self._observations(rows["next"])
                closing = {*(np.flatnonzero(_jumps(now, then)) + 1).tolist(), stop - first}
                edges = sorted({0, end - first, *(at for at in closing if at < end - first)})
                for a, b in itertools.pairwise(edges):
                    piece = rows if b - a == len(rows) else rows[a:b]
                    yield {"id": number, **self._fields(piece, b in closing)}
                    if steps:
                        self.long_episodes[number] = steps + b - a
                    number, steps = (number + 1, 0) if b in closing else (number, steps + b - a)
                bar.update(end - first)
        if splits := number - (len(starts) - 1):
            warn(
                f"In {splits} steps, the next observation is not the following step's. Minari "
                "keeps only one of the two, so an episode was ended at each, as truncated."
            )

    def _fields(self, rows: TensorDictBase, closing: bool) -> dict[str, Any]:
        after = rows["next"]
        flag = {name: bool(after.get(name)[-1].any()) for name in END_NAMES if name in after}
        cut = flag.get("truncated", False)
        ended = flag.get("terminated", flag.get("done", False) and not cut)
        last = (np.arange(len(rows)) == len(rows) - 1) & closing
        states = self._states(rows)
        if closing:
            states = _with_final(states, self._states(after))
        return {
            "observations": fitted(states["seen"], self.spaces["observation"], "observation"),
            "actions": fitted(_plain(rows.get(self._action)), self.spaces["action"], "action"),
            "rewards": _plain(after["reward"]).reshape(-1),
            "terminations": last & ended,
            "truncations": last & (cut or not ended),
            "infos": states["infos"],
        }

    def _states(self, side: TensorDictBase) -> dict[str, Any]:
        infos = _plain(side.select(*self._infos))["info"] if self._infos else {}
        return {"seen": self._observations(side), "infos": infos}


def _by_episode(
    storage: Storage, allowed: np.ndarray | None, row_bytes: int, path: Path
) -> tuple[np.ndarray, list[int]]:
    """Return the slots episode by episode, mapped from a new file, and where each one starts."""

    def numbered() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        numbering = stored.Numbering(storage.grid.width)
        for slots, columns in stored.in_time_order(storage, row_bytes):
            found = numbering(columns)
            if found is None:
                raise DatasetError("some rows lack the ('next', 'done') flag or the episode id")
            kept = slice(None) if allowed is None else allowed[slots]
            yield slots[kept], found.episode[kept]

    lengths = np.zeros(0, np.int64)
    for _, episodes in numbered():
        counts = np.bincount(episodes, minlength=len(lengths))
        counts[: len(lengths)] += lengths
        lengths = counts
    starts = np.concatenate([[0], np.cumsum(lengths)])
    ordered, filled = np.memmap(path, np.int64, "w+", shape=len(storage)), starts[:-1].copy()
    for slots, episodes in numbered():
        order = np.argsort(episodes, kind="stable")
        episodes = episodes[order]
        ordered[filled[episodes] + np.arange(len(order)) - episodes.searchsorted(episodes)] = slots[
            order
        ]
        np.add.at(filled, episodes, 1)
    return ordered, np.unique(starts).tolist()


def _plain(value: Any) -> Any:
    """Return NumPy arrays, lists of strings, and dicts of those."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if is_non_tensor(value):
        texts = value.tolist()
        if not all(isinstance(text, str) for text in texts):
            raise DatasetError("Minari takes tensors and strings, but steps hold other objects")
        if any("\0" in text for text in texts):
            raise DatasetError("HDF5 cannot store a string with a NUL character")
        return texts
    for key in value.keys():  # noqa: SIM118
        if "/" in key or key in ("", "."):
            raise DatasetError(f"Minari cannot store the key {key!r}, which HDF5 takes for a path")
    return {key: _plain(item) for key, item in value.items()}


def _strings(rows: Any) -> list[str]:
    if isinstance(rows, dict):
        return [text for part in rows.values() for text in _strings(part)]
    return rows if isinstance(rows, list) else []


def _with_final(now: Any, then: Any) -> Any:
    if isinstance(now, dict):
        return {key: _with_final(now[key], then[key]) for key in now}
    return now + then[-1:] if isinstance(now, list) else np.concatenate([now, then[-1:]])


def _jumps(now: Any, then: Any) -> np.ndarray:
    if isinstance(now, dict):
        return np.any([_jumps(now[key], then[key]) for key in now], axis=0)
    return differ(np.asarray(now)[1:], np.asarray(then)[:-1])
