"""What a LeRobot folder says of itself, in either layout: its episodes, files and statistics."""

from __future__ import annotations

import collections
import functools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from tensorreplay.datasets.errors import DatasetError, blaming, optional_module

library = functools.partial(optional_module, purpose="reading a LeRobot dataset", extra="lerobot")
INFO = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_FIELD = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
LFS_POINTER = b"version https://git-lfs"
Stats = dict[str, dict[str, Any]]


def is_lerobot(path: Path) -> bool:
    """Tell whether a folder is a LeRobot dataset."""
    return (path / INFO).exists()


class Clip(NamedTuple):
    """Where one camera's view of an episode is, in seconds."""

    file: str
    start: float = 0.0
    stop: float = math.inf


class Episode(NamedTuple):
    """Files are named from the dataset's folder."""

    length: int
    file: str
    clips: dict[str, Clip]


class Folder:
    """A dataset's description. Each of its other files is only opened when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with blaming(self.path / INFO):
            self.info = info = json.loads(self.file(INFO).read_bytes())
            self.version = info["codebase_version"]
            if self.version not in _VERSIONS:
                raise DatasetError(
                    f"{path} is a LeRobot dataset of {self.version}, and not of "
                    f"{', '.join(_VERSIONS)}. LeRobot has scripts that convert it."
                )
            self.fps, self.features = info["fps"], dict(info["features"])
            self.kinds = {name: str(each["dtype"]) for name, each in self.features.items()}
            if not 0 < self.fps < math.inf:
                raise ValueError(f"its fps is {self.fps}")

    def file(self, name: str) -> Path:
        """Return a file that is there. It may be a link, as in Hugging Face's cache."""
        parts = PureWindowsPath(name)  # It knows both kinds of slash.
        if parts.anchor or ".." in parts.parts:
            raise DatasetError(f"{self.path} names the file {name}, which lies outside it")
        path = self.path / name
        if not path.is_file():
            raise DatasetError(f"{path} is missing")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise DatasetError(f"{path} is a Git LFS pointer: fetch it with git lfs pull")
        return path

    def episodes(self, cameras: Collection[str]) -> dict[int, Episode]:
        """Return the episodes by their number, with the clips of these cameras."""
        found: dict[int, Episode] = {}
        read = self._packed_episodes if self.version == "v3.0" else self._single_episodes
        for number, episode in read(cameras):
            if number in found or number < 0 or episode.length < 0:
                raise DatasetError(f"{self.path} lists episode {number} twice, or wrongly")
            found[number] = episode
        return dict(sorted(found.items()))

    def _single_episodes(self, cameras: Collection[str]) -> Iterator[tuple[int, Episode]]:
        with blaming(self.path / "meta/episodes.jsonl"):
            for line in self._lines("meta/episodes.jsonl"):
                number = int(line["episode_index"])
                with blaming(self.path / INFO):
                    chunk = number // self.info["chunks_size"]
                at = {"episode_index": number, "episode_chunk": chunk}
                clips = {c: Clip(self._named("video_path", video_key=c, **at)) for c in cameras}
                yield number, Episode(int(line["length"]), self._named("data_path", **at), clips)

    def _packed_episodes(self, cameras: Collection[str]) -> Iterator[tuple[int, Episode]]:
        def file(row: Mapping[str, Any], place: str, template: str, **more: str) -> str:
            at = {part: int(row[f"{place}/{part}"]) for part in ("chunk_index", "file_index")}
            return self._named(template, **at, **more)

        def clip(row: Mapping[str, Any], camera: str) -> Clip:
            times = (float(row[f"videos/{camera}/{end}_timestamp"]) for end in ("from", "to"))
            return Clip(file(row, f"videos/{camera}", "video_path", video_key=camera), *times)

        for path in sorted(self.path.glob("meta/episodes/*/*.parquet")):
            with blaming(path):
                for row in self._rows(str(path.relative_to(self.path))):
                    clips = {camera: clip(row, camera) for camera in cameras}
                    data = file(row, "data", "data_path")
                    yield int(row["episode_index"]), Episode(int(row["length"]), data, clips)

    def _named(self, template: str, **fields: object) -> str:
        """Fill in a template. `str.format` would also follow the attributes that it names."""
        with blaming(self.path / INFO):
            return _FIELD.sub(lambda m: format(fields[m[1]], m[2] or ""), self.info[template])

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        with self.file(name).open("rb") as lines:
            yield from (json.loads(line) for line in lines if line.strip())

    def _rows(self, name: str) -> list[dict[str, Any]]:
        with library("pyarrow.parquet").ParquetFile(self.file(name)) as file:
            light = [each for each in file.schema_arrow.names if not each.startswith("stats/")]
            return list(file.read(light, use_threads=False).to_pylist())

    def texts(self, kind: str) -> dict[int, str]:
        """Return each "task" or "subtask" by its number."""
        packed = self.version == "v3.0"
        name = f"meta/{kind}s.{'parquet' if packed else 'jsonl'}"
        with blaming(self.path / name):
            found = {
                int(row[f"{kind}_index"]): row[kind if kind in row else "__index_level_0__"]
                for row in (self._rows if packed else self._lines)(name)
            }
            return {number: text for number, text in found.items() if isinstance(text, str)}

    def stats(self, names: Collection[str]) -> Stats:
        """Return the recorded statistics of some features, over all episodes."""
        apart, whole = "meta/episodes_stats.jsonl", "meta/stats.json"
        if self.version == "v2.1" and (self.path / apart).exists():
            each = collections.defaultdict(list)
            with blaming(self.path / apart):
                for line in self._lines(apart):
                    for name, stats in line["stats"].items():
                        if name in names:
                            each[name].append({k: np.array(v, float) for k, v in stats.items()})
                return {name: _pooled(episodes) for name, episodes in each.items()}
        if not (self.path / whole).exists():
            return {}
        with blaming(self.path / whole):
            found = json.loads(self.file(whole).read_bytes())
            return {name: dict(stats) for name, stats in found.items() if name in names}


def _pooled(episodes: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    """Join statistics as LeRobot does, which takes the weighted mean of quantiles too."""
    common = [key for key in episodes[0] if all(key in episode for episode in episodes)]
    each = {key: np.stack([episode[key] for episode in episodes]) for key in common}
    counts = each.pop("count").reshape(-1)
    pooled = {key: np.average(values, 0, counts) for key, values in each.items()}
    spread = each["std"] ** 2 + (each["mean"] - pooled["mean"]) ** 2
    pooled["std"] = np.sqrt(np.average(spread, 0, counts))
    pooled["min"], pooled["max"] = each["min"].min(0), each["max"].max(0)
    return {key: value.tolist() for key, value in pooled.items()} | {"count": [int(counts.sum())]}
