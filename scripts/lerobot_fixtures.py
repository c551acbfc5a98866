"""Have LeRobot write a folder for tests/datasets/lerobot, and store what it reads from it.

Run this in an environment with lerobot 0.4.4 for v3.0, and in one with lerobot 0.3.3 for v2.1,
both with numpy<2.4:

    python scripts/lerobot_fixtures.py tests/datasets/lerobot

LeRobot chooses each frame's file and time. PyAV decodes it, as torchvision no longer reads video.
"""

import json
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import torch
from lerobot.datasets import lerobot_dataset

FPS, LENGTHS = 10, (7, 12, 2, 9)
WINDOWS = {"action": range(5), "observation.state": (-1, 0), "observation.images.top": (-2, 0)}
SIDES = ["height", "width", "channels"]
FEATURES = {
    "observation.images.top": ("video", (64, 80, 3), SIDES),
    "observation.images.wrist": ("image", (6, 8, 3), SIDES),
    "observation.state": ("float32", (3,), ["x", "y", "z"]),
    "observation.state.gripper": ("float32", (1,), None),
    "observation.depth": ("uint16", (2, 3), None),
    "action": ("float32", (2,), None),
    "next.reward": ("float32", (1,), None),
    "next.done": ("bool", (1,), None),
    "next.success": ("bool", (1,), None),
    "note": ("string", (1,), None),
}


def decode(path, timestamps, tolerance_s, backend=None):
    with av.open(str(path)) as file:
        frames = {frame.time: frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)}
    nearest = [min(frames, key=lambda time: abs(time - wanted)) for wanted in timestamps]
    assert np.allclose(nearest, timestamps, rtol=0, atol=tolerance_s)
    return torch.from_numpy(np.stack([frames[time] for time in nearest])).permute(0, 3, 1, 2) / 255


def write(root):
    features = {
        name: {"dtype": dtype, "shape": shape, "names": names}
        for name, (dtype, shape, names) in FEATURES.items()
    }
    dataset = lerobot_dataset.LeRobotDataset.create("local/arm", FPS, features, root, "arm")
    current, rng = hasattr(dataset, "finalize"), np.random.default_rng(0)
    for episode, length in enumerate(LENGTHS):
        if current:  # The third episode begins new files.
            limit = 1e-6 if episode == 2 else 100
            dataset.meta.info |= {"data_files_size_in_mb": limit, "video_files_size_in_mb": limit}
        for step in range(length):
            top = np.full((64, 80, 3), (60 * episode, 40, 200 - 15 * step), np.uint8)
            top[16:32, 6 * step : 6 * step + 12] = 255
            frame = {
                "observation.images.top": top,
                "observation.images.wrist": rng.integers(256, size=(6, 8, 3), dtype=np.uint8),
                "observation.state": rng.normal(episode, size=3).astype("f4"),
                "observation.state.gripper": rng.random(1, "f4"),
                "observation.depth": rng.integers(60_000, size=(2, 3), dtype=np.uint16),
                "action": rng.normal(size=2).astype("f4"),
                "next.reward": np.array([step / 4], "f4"),
                "next.done": np.array([step >= length - 2]),  # As in LeRobot's PushT.
                "next.success": np.array([episode == 1 and step > 8]),
                "note": f"step {step}",
            }
            task = "stack the cubes" if episode == 1 and step > 4 else "pick up the café's cup"
            dataset.add_frame(frame | {"task": task}) if current else dataset.add_frame(frame, task)
        dataset.save_episode()
    if current:
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


def read(root, **options):
    dataset = lerobot_dataset.LeRobotDataset("local/arm", root, video_backend="pyav", **options)
    batch = torch.utils.data.default_collate([dataset[row] for row in range(len(dataset))])
    for name in dataset.meta.camera_keys:
        batch[name] = (batch[name] * 255).round().byte()
    return {name: np.asarray(values) for name, values in batch.items()}, dataset.meta.stats


if __name__ == "__main__":
    lerobot_dataset.decode_video_frames = decode
    root = Path(sys.argv[1], lerobot_dataset.CODEBASE_VERSION).resolve()
    shutil.rmtree(root, ignore_errors=True)
    write(root)
    rows, stats = read(root)
    seconds = {name: [step / FPS for step in steps] for name, steps in WINDOWS.items()}
    windows = read(root, delta_timestamps=seconds)[0]
    np.savez_compressed(f"{root}.npz", **rows, stats=json.dumps(stats, default=np.ndarray.tolist))
    np.savez_compressed(
        f"{root}-windows.npz", **{k: v for k, v in windows.items() if k.startswith((*WINDOWS,))}
    )
