"""Write a small LeRobot v3.0 folder with pyarrow and PyAV alone. The other examples import this."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FIRST = {"chunk_index": 0, "file_index": 0}
os.environ.setdefault("SVT_LOG", "1")  # Or the AV1 encoder prints its settings.


def write_lerobot(
    folder: str | Path,
    episodes: Sequence[dict[str, Any]],
    fps: int,
    tasks: str | Sequence[str],
    codec: str = "libx264",
) -> Path:
    """Write episodes, which are dicts from names such as "observation.state" to arrays.

    An array is [steps] or [steps, values], or for a video uint8 [steps, height, width, 3] with
    even sides. `tasks` is one text, or one for each episode. LeRobot's own codec is "libsvtav1".
    """
    folder, lengths = Path(folder), np.array([len(next(iter(e.values()))) for e in episodes])
    texts = [tasks] * len(episodes) if isinstance(tasks, str) else list(tasks)
    distinct, ends = list(dict.fromkeys(texts)), np.cumsum(lengths)
    cameras = [name for name, array in episodes[0].items() if np.ndim(array) == 4]
    steps = np.concatenate([np.arange(length) for length in lengths])
    columns = {n: np.concatenate([e[n] for e in episodes]) for n in episodes[0] if n not in cameras}
    columns |= {
        "timestamp": (steps / fps).astype("f4"),
        "frame_index": steps,
        "episode_index": np.repeat(np.arange(len(episodes)), lengths),
        "index": np.arange(len(steps)),
        "task_index": np.repeat([distinct.index(text) for text in texts], lengths),
    }
    columns = {name: array.reshape(len(steps), -1) for name, array in columns.items()}
    features = {
        name: {"dtype": str(array.dtype), "shape": array.shape[1:], "names": None}
        for name, array in columns.items()
    }
    stats = {name: _stats(array) for name, array in columns.items()}
    listed = {
        "episode_index": np.arange(len(episodes)),
        "tasks": [[text] for text in texts],
        "length": lengths,
        "dataset_from_index": ends - lengths,
        "dataset_to_index": ends,
    }
    for place in ("data", "meta/episodes", *(f"videos/{name}" for name in cameras)):
        listed |= {f"{place}/{part}": 0 * lengths for part in FIRST}
    for name in cameras:
        clips = [episode[name] for episode in episodes]
        _write_video(_made(folder / VIDEO.format(video_key=name, **FIRST)), clips, fps, codec)
        listed[f"videos/{name}/from_timestamp"] = (ends - lengths) / fps
        listed[f"videos/{name}/to_timestamp"] = ends / fps
        names = ["height", "width", "channels"]
        features[name] = {"dtype": "video", "shape": clips[0].shape[1:], "names": names}
        pixels = np.concatenate([clip[::10, ::4, ::4].reshape(-1, 3, 1, 1) for clip in clips])
        stats[name] = _stats(pixels / 255)
    table = {
        name: pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])
        if array.shape[1] > 1
        else array.ravel()
        for name, array in columns.items()
    }
    pq.write_table(pa.table(table), _made(folder / DATA.format(**FIRST)))
    pq.write_table(pa.table(listed), _made(folder / "meta/episodes/chunk-000/file-000.parquet"))
    # LeRobot reads this file with pandas, and looks for the text in the index.
    pandas = {"index_columns": ["task"], "columns": [_described("task"), _described("task_index")]}
    named = {"task_index": np.arange(len(distinct)), "task": distinct}
    pq.write_table(
        pa.table(named, metadata={"pandas": json.dumps(pandas)}), folder / "meta/tasks.parquet"
    )
    info = {
        "codebase_version": "v3.0",
        "robot_type": None,
        "total_episodes": len(episodes),
        "total_frames": len(steps),
        "total_tasks": len(distinct),
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "fps": fps,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": DATA,
        "video_path": VIDEO if cameras else None,
        "features": features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info, indent=2))
    (folder / "meta/stats.json").write_text(json.dumps(stats, indent=2))
    return folder


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _described(name: str) -> dict[str, Any]:
    return {"name": name, "pandas_type": "object", "numpy_type": "object", "metadata": None}


def _stats(array: np.ndarray) -> dict[str, Any]:
    values = array.astype("f8")
    found = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    found |= {f"q{q:02}": np.percentile(values, q, axis=0) for q in (1, 10, 50, 90, 99)}
    return {name: value.tolist() for name, value in found.items()} | {"count": [len(values)]}


def _write_video(path: Path, clips: list[np.ndarray], fps: int, codec: str) -> None:
    options = {"g": "2", "crf": "30", "preset": "12"} if "av1" in codec else {"g": "2"}
    with av.open(str(path), "w") as file:
        stream: Any = file.add_stream(codec, fps, options=options)
        stream.height, stream.width = clips[0].shape[1:3]
        stream.pix_fmt = "yuv420p"
        for clip in clips:
            for frame in clip:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
