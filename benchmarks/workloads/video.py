"""LeRobot's videos: frames decoded on demand, and an import that passes through little memory.

Both sides decode on as many cores as they do by default.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

import tensorreplay
from benchmarks.harness.memory import MEGABYTE, peak_extra_anonymous_bytes
from benchmarks.harness.rows import Call, Limit, Peer, Reading, Size, Workload
from benchmarks.workloads.datasets import mapped_buffer

CAMERA, FPS, BATCH = "observation.images.top", 30, 64
SMALL, LARGE = (96, 96), (480, 640)


def recorded(shape: tuple[int, int], episodes: int, steps: int) -> Path:
    """A camera that pans over a textured scene, in LeRobot's codec and with its key frames."""
    height, width = shape
    folder = Path(tempfile.gettempdir(), f"lerobot-{height}-{episodes}-{steps}")
    if (folder / "meta/stats.json").exists():  # The harness removes it after each row.
        return folder
    coarse = np.random.default_rng(0).integers(256, size=(height // 8, (width + steps) // 8 + 1, 3))
    scene = coarse.astype(np.uint8).repeat(8, 0).repeat(8, 1)
    clip = np.lib.stride_tricks.sliding_window_view(scene, width, 1).transpose(1, 0, 3, 2)
    episode = {CAMERA: clip[:steps], "action": np.zeros((steps, 6), "f4")}
    write = import_module("examples.lerobot_writer").write_lerobot
    return write(folder, [episode] * episodes, FPS, "pan", "libsvtav1")


def folder_of(shape: tuple[int, int], episodes: int, size: Size) -> Path:
    return recorded(shape, episodes, 150) if size.full else recorded(SMALL, 2, 4)


def on_demand(shape: tuple[int, int], episodes: int, size: Size) -> Call:
    buffer = tensorreplay.import_dataset(folder_of(shape, episodes, size), video="on_demand")
    return partial(buffer.sample, size.pick(BATCH, small=4))


def row_by_row(shape: tuple[int, int], episodes: int, size: Size) -> Call:
    """What LeRobot's PyAV back end does for each row, without its conversion to floats."""
    av, rng = import_module("av"), np.random.default_rng(0)
    path = str(next(folder_of(shape, episodes, size).rglob("*.mp4")))
    with av.open(path) as file:
        rows = file.streams.video[0].frames

    def frame_at(time: float) -> torch.Tensor:
        with av.open(path) as file:
            stream = file.streams.video[0]
            file.seek(round(time / stream.time_base), stream=stream)
            frame = next(each for each in file.decode(stream) if each.time > time - 1e-4)
            return torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)

    count = size.pick(BATCH, small=4)
    return lambda: torch.stack([frame_at(row / FPS) for row in rng.integers(rows, size=count)])


def beside_pyav(name: str, shape: tuple[int, int], episodes: int) -> Workload:
    peer = Peer("PyAV, row by row", partial(row_by_row, shape, episodes), must_reach=2, goal=5)
    return Workload(name, partial(on_demand, shape, episodes), [peer])


def import_memory(size: Size) -> Reading:
    """2,250 frames of 480x640 are 2.07 GB. A small run comes first, to load the libraries."""
    tensorreplay.import_dataset(few := folder_of(SMALL, 2, Size(False)), mapped_buffer)
    with ProcessPoolExecutor(1) as child:  # Here, the import would reuse what the encoder freed.
        folder = child.submit(folder_of, LARGE, 15, size).result() if size.full else few
    extra = peak_extra_anonymous_bytes(lambda: tensorreplay.import_dataset(folder, mapped_buffer))
    return Reading(extra / MEGABYTE, at_most=256, unit="MB")


ROWS = [
    beside_pyav("video_on_demand_96", SMALL, 100),
    beside_pyav("video_on_demand_480", LARGE, 15),
    Limit("import_lerobot_frames_peak_anonymous", import_memory),
]
