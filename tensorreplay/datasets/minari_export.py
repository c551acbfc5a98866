"""Writes a buffer's steps as a Minari dataset."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.datasets.errors import DatasetError, optional_module
from tensorreplay.datasets.minari_episodes import EpisodePieces
from tensorreplay.datasets.minari_import import DATASET_ID, datasets_root
from tensorreplay.datasets.streaming import progress_bar
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.storages import Storage

_PURPOSE = "writing a Minari dataset"
_TEXTS = ("algorithm_name", "code_permalink", "description")


def export_minari(
    buffer: ReplayBuffer | Storage,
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
    """Write the stored steps, a piece at a time, and return the new dataset's folder.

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
    folder = folder_for(dataset_id, root)
    storages = optional_module("minari.dataset.minari_storage", _PURPOSE, "minari")
    build = optional_module("minari.data_collector", _PURPOSE, "minari").EpisodeBuffer
    storage, described = _storage_of(buffer), _described(dataset_id, metadata or {})
    if isinstance(env, str):
        env = optional_module("gymnasium", _PURPOSE, "minari").make(env)
        env.close()
    given = {"observation": observation_space, "action": action_space}
    spaces = {n: getattr(env, f"{n}_space", None) if s is None else s for n, s in given.items()}
    with storage.mutex:
        pieces = EpisodePieces(storage, observation_key, action_key, spaces)
        with appearing(folder) as draft, progress_bar(len(storage), "exporting", progress) as bar:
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
    return folder


def folder_for(dataset_id: str, root: str | os.PathLike[str] | None) -> Path:
    """Return where a new dataset goes, having checked its id and that the place is free."""
    if not (isinstance(dataset_id, str) and DATASET_ID.fullmatch(dataset_id)):
        raise ValueError(f"a Minari id looks like 'name-v0' or 'group/name-v0', got {dataset_id!r}")
    folder = (datasets_root() if root is None else Path(root).expanduser()) / dataset_id
    if os.path.lexists(folder):
        raise FileExistsError(f"{folder} already exists")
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


def _storage_of(buffer: Any) -> Storage:
    if isinstance(buffer, ReplayBufferEnsemble):
        raise DatasetError("an ensemble is exported member by member: pass rb[i]")
    if not isinstance(buffer, (ReplayBuffer, Storage)):
        raise TypeError(f"expected a buffer in this process, got {type(buffer).__name__}")
    return buffer if isinstance(buffer, Storage) else buffer.storage


def _described(dataset_id: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        "dataset_id": dataset_id,
        "minari_version": optional_module("minari", _PURPOSE, "minari").__version__,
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
