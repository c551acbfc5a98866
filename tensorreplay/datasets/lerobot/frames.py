"""A LeRobot dataset's frames as rows, a bounded number at a time."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict

from tensorreplay.checks import Count, positive_int
from tensorreplay.datasets.errors import DatasetError, blaming
from tensorreplay.datasets.lerobot.folder import Episode, Folder, library
from tensorreplay.datasets.lerobot.values import as_array, as_images
from tensorreplay.datasets.tables.arrays import OBJECT_BYTES, Key, as_rows, spans
from tensorreplay.datasets.tables.roles import Reading
from tensorreplay.storages.labels import BY_ID, END_NAMES, IS_INIT, RESERVED
from tensorreplay.storages.video import decoding
from tensorreplay.storages.video.decoding import SECOND, Videos

if TYPE_CHECKING:
    import pyarrow

EPISODE, NUMBER, TIME = "episode", "episode_index", "timestamp"
_TASK, _LONG_RUN = ("task",), 100
_OURS = (*RESERVED, EPISODE, *IS_INIT, "collector")
"""Keys that mean something else in a buffer."""
_FLAGS = tuple(f"next.{name}" for name in END_NAMES)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The options that only LeRobot folders take. `import_dataset` explains each."""

    episodes: Iterable[SupportsIndex] | None = None
    image_size: Count | Sequence[Count] | None = None
    video: str = "decode"

    def __post_init__(self) -> None:
        if self.video not in ("decode", "on_demand"):
            raise ValueError(f"video must be 'decode' or 'on_demand', got {self.video!r}")
        if self.episodes is not None:
            given = self.episodes.tolist() if hasattr(self.episodes, "tolist") else self.episodes
            numbers: list[Any] = list(given) if isinstance(given, Iterable) else [None]
            if any(type(n) is bool or not hasattr(n, "__index__") for n in numbers):
                raise TypeError(f"episodes must be a list of numbers, got {self.episodes!r}")
            object.__setattr__(self, "episodes", sorted(set(map(operator.index, numbers))))

    @property
    def size(self) -> tuple[int, int] | None:
        """The images' height and width."""
        if (size := self.image_size) is None:
            return None
        sides = list(size) if isinstance(size, Iterable) else [size, size]
        if len(sides) != 2:
            raise ValueError(f"image_size must be a number or (height, width), got {size!r}")
        return positive_int("image_size", sides[0]), positive_int("image_size", sides[1])

    def refuse(self) -> None:
        """Refuse these options, as the source is of another format."""
        for field in dataclasses.fields(self):
            if getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name}= is only for LeRobot folders")


class Frames:
    """A dataset whose files are there and long enough. It has `rows` and `chunks`, as steps do."""

    def __init__(self, path: Path, reading: Reading, choice: Choice) -> None:
        if dataclasses.replace(reading, exclude=(), dtype=None) != Reading():
            raise ValueError(
                "a LeRobot folder records its episodes and names, so of the options for tables it "
                "only takes exclude= and dtype="
            )
        self.folder = folder = Folder(path)
        self.on_demand, self._size = choice.video == "on_demand", choice.size
        self._floats = reading.dtype or torch.float32
        texts = {kind for kind in ("task", "subtask") if f"{kind}_index" in folder.kinds}
        if not any(folder.path.glob("meta/subtasks.*")):
            texts.discard("subtask")
        names = _without([*folder.kinds, *sorted(texts - folder.kinds.keys())], reading.exclude)
        self._texts = {kind: folder.texts(kind) for kind in sorted(texts) if kind in names}
        self.keys = _keys(names)
        """Each feature's key in a row."""
        self._cameras = [name for name in names if folder.kinds.get(name) == "video"]
        self.episodes = self._chosen(folder.episodes(self._cameras), choice.episodes)
        self.rows = sum(episode.length for episode in self.episodes.values())
        self._files: dict[str, list[int]] = collections.defaultdict(list)
        for number, episode in self.episodes.items():
            self._files[episode.file].append(number)
        self._early_flags = False
        for name in self._files:
            self._check_table(name)
        self.sizes: dict[Key, tuple[int, int]] = {}
        """The height and width of each video's frames."""
        self._video_numbers: dict[str, int] = {}
        self.videos = self._checked_videos()
        self._forms: dict[str, tuple[object, ...]] = {}

    def _chosen(self, listed: dict[int, Episode], wanted: Any) -> dict[int, Episode]:
        path, total = self.folder.path, self.folder.info.get("total_episodes")
        if wanted is None and isinstance(total, int) and len(listed) < total:
            raise DatasetError(
                f"{path / 'meta'} lists {len(listed)} of the dataset's {total} episodes. Fetch "
                "the rest, or choose some with episodes=."
            )
        for number in wanted or ():
            if number not in listed:
                raise DatasetError(
                    f"{path} has no episode {number}: its {len(listed)} episodes have numbers "
                    f"from {min(listed, default=0)} to {max(listed, default=0)}"
                )
        chosen = {n: listed[n] for n in (listed if wanted is None else wanted) if listed[n].length}
        if not chosen:
            raise DatasetError(f"no episode with a frame is in {path}, or is chosen")
        return chosen

    def _columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns that some features are made from."""
        made = {kind: f"{kind}_index" for kind in self._texts} | dict.fromkeys(self._cameras, TIME)
        return list(dict.fromkeys([NUMBER, *(made.get(name, name) for name in names)]))

    @contextlib.contextmanager
    def _table(self, name: str) -> Iterator[Any]:
        path = self.folder.file(name)
        reader = functools.partial(library("pyarrow.parquet").ParquetFile, pre_buffer=False)
        with blaming(path), reader(path, buffer_size=1 << 20) as file:
            yield file

    def _check_table(self, name: str) -> None:
        """Hold a file to the list of episodes, by its few light columns."""
        path, flags = self.folder.path / name, [flag for flag in _FLAGS if flag in self.keys]
        with self._table(name) as file:
            for column in self._columns(self.keys):
                if column not in file.schema_arrow.names:
                    raise DatasetError(f"{path} lacks {column!r}. {self._advice(column)}")
            table = file.read([NUMBER, *flags], use_threads=False)
            numbers, *values = (
                self._values(name, column, table[column].combine_chunks())
                for column in (NUMBER, *flags)
            )
            ours = np.isin(numbers.ravel(), self._files[name])
            numbers = numbers.ravel()[ours]
        counts = collections.Counter(
            dict(zip(*np.unique(numbers, return_counts=True), strict=True))
        )
        for number in self._files[name]:
            if counts[number] != (length := self.episodes[number].length):
                raise DatasetError(
                    f"{path} has {counts[number]} frames of episode {number}, which has {length}"
                )
        inner = np.append(np.diff(numbers) == 0, False)
        self._early_flags |= any(flag[ours][inner].any() for flag in values)

    def _checked_videos(self) -> Videos:
        folder, tolerance = self.folder, 0.25 / self.folder.fps
        files: list[tuple[str, int]] = []
        for camera in self._cameras:
            library("av")
            about = folder.features[camera].get("info") or {}
            if about.get("video.is_depth_map") or about.get("is_depth_map"):
                raise DatasetError(f"{camera!r} is a video of depths. {self._advice(camera)}")
            ends: dict[str, float] = {}
            for episode in self.episodes.values():
                file, start, _ = episode.clips[camera]
                ends[file] = max(ends.get(file, 0), start + episode.length / folder.fps)
            for file, end in ends.items():
                path = folder.file(file)
                self._video_numbers[file], nbytes = len(files), path.stat().st_size
                files.append((file, nbytes))
                with _of_videos(), decoding.opened(str(path), nbytes) as decoder:
                    size = self._size or decoder.size
                    if decoder.end < end - tolerance:  # Some headers leave out the last frame.
                        decoder.at(end - 1 / folder.fps, tolerance)
                decoding.close_decoders()
                if size != (first := self.sizes.setdefault(self.keys[camera], size)):
                    raise DatasetError(
                        f"the video {path} has frames of {size}, and earlier ones {first}. "
                        "Choose one size with image_size=."
                    )
        return Videos(str(folder.path), files, tolerance)

    @functools.cached_property
    def about(self) -> dict[str, Any]:
        """The facts for the storage that takes these rows."""
        folder = self.folder
        kept = {name: each for name, each in folder.features.items() if name in self.keys}
        return {
            "fps": folder.fps,
            "robot_type": folder.info.get("robot_type"),
            "names": {
                name: each["names"]
                for name, each in kept.items()
                if each.get("names") and each["dtype"] not in ("video", "image")
            },
            "stats": folder.stats(kept),
            **({BY_ID: True} if self._early_flags else {}),
        }

    @property
    def tasks(self) -> list[str]:
        """The text of each of the dataset's tasks."""
        return list(self._texts.get("task", {}).values())

    @property
    def pictures(self) -> list[str]:
        """The features that are videos or images."""
        return [name for name in self.keys if self.folder.kinds.get(name) in ("video", "image")]

    def chunks(
        self, first_episode: int = 0, only: Collection[Key] | None = None
    ) -> Iterator[TensorDict]:
        """Yield the rows in order, with all keys or `only` some. The episode is free."""
        names = [name for name, key in self.keys.items() if only is None or key in only]
        for file, numbers in self._files.items():
            try:
                for batch in self._batches(file, numbers, names):
                    columns = self._arrays(file, batch, names, not self.on_demand)
                    columns[EPISODE,] = first_episode + self._numbers(file, batch)
                    yield from self._in_runs(columns, len(batch))
            finally:
                decoding.close_decoders()

    def _in_runs(self, columns: dict[Key, np.ndarray], count: int) -> Iterator[TensorDict]:
        """Yield long runs of one task apart, as an object for each row would take most time."""
        tasks = columns.get(_TASK) if _TASK[0] in self._texts else None
        cuts: list[int] = (
            [] if tasks is None else (np.flatnonzero(tasks[1:] != tasks[:-1]) + 1).tolist()
        )
        if tasks is None or len(cuts) * _LONG_RUN > count:
            yield as_rows(columns, count, self._floats)
            return
        for start, stop in itertools.pairwise([0, *cuts, count]):
            run = {key: values[start:stop] for key, values in columns.items() if key != _TASK}
            task = NonTensorData(tasks[start], batch_size=[stop - start])
            yield as_rows(run, stop - start, self._floats).set(_TASK, task)

    def strip(self, count: int) -> dict[str, np.ndarray]:
        """Return evenly spaced frames of the first episode, for each camera."""
        number, episode = next(iter(self.episodes.items()))
        wanted = np.unique(np.linspace(0, episode.length - 1, count).round().astype(int))
        pieces, names, seen = [], self.pictures, 0
        for batch in self._batches(episode.file, [number], names) if names else ():
            if len(rows := wanted[(wanted >= seen) & (wanted < seen + len(batch))] - seen):
                pieces.append(self._arrays(episode.file, batch.take(rows), names, True))
            seen += len(batch)
        decoding.close_decoders()
        return {name: np.concatenate([each[self.keys[name]] for each in pieces]) for name in names}

    def _batches(
        self, name: str, numbers: Sequence[int], names: Sequence[str]
    ) -> Iterator[pyarrow.RecordBatch]:
        """Yield the rows of some episodes of a file, without reading row groups that have none."""
        _, count = next(spans(0, self.rows, sum(map(self._row_bytes, names))))
        with self._table(name) as file:
            for group in range(file.num_row_groups):
                column = file.read_row_group(group, [NUMBER], use_threads=False)[NUMBER]
                ours, start = np.isin(as_array(column.combine_chunks()).ravel(), numbers), 0
                batches = file.iter_batches(count, [group], self._columns(names), use_threads=False)
                for batch in batches if ours.any() else ():
                    kept, start = ours[start : start + len(batch)], start + len(batch)
                    if kept.any():
                        yield batch if kept.all() else batch.filter(kept)

    def _row_bytes(self, name: str) -> int:
        kind = self.folder.kinds.get(name, "string")
        if kind == "video":
            return 16 if self.on_demand else 3 * math.prod(self.sizes[self.keys[name]])
        if kind == "string":
            return OBJECT_BYTES
        with blaming(self.folder.path / "meta/info.json"):
            values = math.prod(map(int, self.folder.features[name]["shape"]))
        return 8 * values if kind != "image" else 2 * max(values, 3 * math.prod(self._size or ()))

    def _arrays(
        self, file: str, batch: pyarrow.RecordBatch, names: Iterable[str], decode: bool
    ) -> dict[Key, np.ndarray]:
        arrays = {}
        for name in names:
            key, column = self.keys[name], self._columns([name])[-1]
            values = self._values(file, column, batch[column])
            if name in self._texts:
                values = self._looked_up(file, name, values.ravel())
            elif name in self._cameras:
                values = self._references(name, self._numbers(file, batch), values.ravel())
                with _of_videos():
                    values = (
                        self.videos.frames(values, self.sizes[key]).numpy() if decode else values
                    )
            if name not in self._cameras:
                form = values.dtype.kind, list(values.shape[1:])
                if form != (first := self._forms.setdefault(name, form)):
                    raise DatasetError(
                        f"{self.folder.path / file}: {name!r} is {values.dtype}{form[1]}, unlike "
                        f"the earlier rows of shape {first[1]}. {self._advice(name)}"
                    )
            arrays[key] = values
        return arrays

    def _numbers(self, file: str, batch: pyarrow.RecordBatch) -> np.ndarray:
        return self._values(file, NUMBER, batch[NUMBER]).ravel().astype(np.int64)

    def _values(self, file: str, name: str, column: pyarrow.Array) -> np.ndarray:
        try:
            if self.folder.kinds.get(name) == "image":
                return as_images(column, self.folder, self._size)
            return as_array(column)
        except (ValueError, OSError, SyntaxError, AttributeError) as error:
            raise DatasetError(
                f"{self.folder.path / file}: {name!r} cannot be read: {error}. {self._advice(name)}"
            ) from error

    def _advice(self, name: str) -> str:
        needed = name == NUMBER or name in self._columns([*self._texts, *self._cameras])
        return "Other keys depend on it." if needed else f"Leave it out with exclude=[{name!r}]."

    def _looked_up(self, file: str, kind: str, numbers: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(numbers, return_inverse=True)
        if unknown := set(distinct.tolist()) - self._texts[kind].keys():
            raise DatasetError(
                f"{self.folder.path / file} names {kind} {min(unknown)}, which has no text. "
                f"Leave the texts out with exclude=[{kind!r}]."
            )
        return np.array([self._texts[kind][number] for number in distinct], object)[places]

    def _references(self, camera: str, numbers: np.ndarray, times: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(numbers, return_inverse=True)
        clips = [self.episodes[number].clips[camera] for number in distinct]
        start, stop = np.array([clip[1:] for clip in clips])[places].T
        at, slack = start + times, self.videos.tolerance
        for row in np.flatnonzero(~((at >= start - slack) & (at < stop - slack))):
            raise DatasetError(
                f"the video {self.folder.path / clips[places[row]].file} is too short: its clip "
                f"of episode {numbers[row]} has no frame at {times[row]:.3f} s"
            )
        files = np.array([self._video_numbers[clip.file] for clip in clips], np.int64)
        return np.stack([files[places], np.rint(at * SECOND).astype(np.int64)], 1)


@contextlib.contextmanager
def _of_videos() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(str(error)) from error


def _without(names: list[str], excluded: Iterable[str]) -> list[str]:
    """Leave out the feature of each name, or else the group."""
    gone = set()
    for given in excluded:
        dotted = given if given in names else given.replace("/", ".")
        found = [dotted] if dotted in names else [n for n in names if n.startswith(f"{dotted}.")]
        if not found:
            raise DatasetError(
                f"there is no feature {given!r} to exclude (there is {', '.join(names)})"
            )
        gone.update(found)
    return [name for name in names if name not in gone]


def _keys(names: Collection[str]) -> dict[str, Key]:
    """Nest at each dot, but not below another feature, so that flattening gives the names back."""
    keys = {}
    for name in names:
        parts = name.split(".") if all(name.split(".")) else [name]
        prefixes = (n for n in range(1, len(parts)) if ".".join(parts[:n]) in names)
        depth = next(prefixes, len(parts)) - 1
        key = (*parts[:depth], ".".join(parts[depth:]))
        keys[name] = (f"lerobot_{key[0]}", *key[1:]) if key[0] in _OURS else key
        if key[0] in _OURS and (renamed := f"lerobot_{name}") in names:
            raise DatasetError(f"{name!r} would become {renamed!r}, which exists: exclude one")
    return keys
