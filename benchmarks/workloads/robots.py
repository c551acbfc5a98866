"""Batches of 64 from an imported LeRobot folder, with 50 actions and 2 observations a row.

It has 25,600 steps in episodes of 400, with 14 floats in a state and in an action. The camera adds
decoded 96x96 frames. The bare copy never has the task's text. LeRobot's row fails unless its batch
equals ours.
"""

import runpy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

import tensorreplay as tr
from benchmarks import ROOT
from benchmarks.harness.rows import Call, Peer, Size, Workload
from benchmarks.peers import bare, lerobot

BATCH_SIZE, FPS, LENGTH, WIDTH, FRAME = 64, 50, 400, 14, (3, 96, 96)
OFFSETS = {"action": range(50), "observation.state": (-1, 0)}
DELTAS = {key: [offset / FPS for offset in offsets] for key, offsets in OFFSETS.items()}
CAMERA = {"observation.image": (-1, 0)}


def folder(size: Size) -> Path:
    path = Path(tempfile.gettempdir(), f"robot-{size.full}")
    if path.exists():  # The harness removes it after each row.
        return path
    write, random = runpy.run_path(ROOT / "examples/lerobot_writer.py"), np.random.default_rng(0)
    episodes = [
        {key: random.standard_normal((LENGTH, WIDTH), np.float32) for key in OFFSETS}
        for _ in range(size.pick(64, small=2))
    ]
    return write["write_lerobot"](path, episodes, FPS, "Stack")


def rows_of(size: Size, camera: bool) -> TensorDict:
    rows = tr.import_dataset(folder(size))[:].exclude("index")
    if camera:
        rows["observation", "image"] = torch.randint(256, (len(rows), *FRAME), dtype=torch.uint8)
    return rows


def buffer(size: Size, camera: bool, text: bool = True) -> tr.ReplayBuffer:
    rows, view = rows_of(size, camera), tr.Windows(OFFSETS | (CAMERA if camera else {}))
    rows = rows if text else rows.exclude("task")
    storage = tr.LazyTensorStorage(len(rows))
    rb = tr.TensorDictReplayBuffer(storage=storage, views=[view], batch_size=BATCH_SIZE)
    rb.extend(rows)
    return rb


def bare_copy(size: Size, camera: bool) -> Call:
    """Clamp the steps to their episodes and copy them, with the other keys but for the text."""
    rows, random = rows_of(size, camera).exclude("task").flatten_keys("."), np.random.default_rng(0)
    columns = {key: leaf.numpy().copy() for key, leaf in rows.items()}
    firsts = np.arange(len(rows)) // LENGTH * LENGTH
    lasts = firsts + LENGTH - 1
    offsets = {key: np.array(each) for key, each in (OFFSETS | CAMERA).items() if key in columns}

    def call() -> object:
        anchors = random.integers(len(firsts), size=BATCH_SIZE)
        first, last, batch = firsts[anchors, None], lasts[anchors, None], {}
        for key, column in columns.items():
            index = anchors
            if key in offsets:
                wanted = anchors[:, None] + offsets[key]
                index = wanted.clip(first, last)
                batch[f"{key}_is_pad"] = index != wanted
            batch[key] = column.take(index, axis=0)
        return batch

    return call


def on_lerobot(size: Size) -> Call:
    dataset, rb = lerobot.Dataset(folder(size), DELTAS), buffer(size, False)
    ours = rb.sample().flatten_keys(".")
    keys = (*OFFSETS, *(f"{key}_is_pad" for key in OFFSETS), "timestamp", "frame_index")
    if dataset.batch(ours["index"].tolist(), keys) != {key: ours[key].tolist() for key in keys}:
        raise AssertionError("LeRobot gives another batch for the same rows")
    random = np.random.default_rng(0)
    return lambda: dataset.batch(random.integers(len(rb), size=BATCH_SIZE).tolist())


def row(name: str, camera: bool, *peers: Peer, text: bool = True) -> Workload:
    copy = Peer(bare.NAME, partial(bare_copy, camera=camera), must_reach=0.5, goal=1)
    return Workload(name, lambda size: buffer(size, camera, text).sample, [copy, *peers])


ROWS = [
    row("windows", False, Peer(lerobot.NAME, on_lerobot, must_reach=100, goal=500)),
    row("windows_without_text", False, text=False),
    row("windows_with_camera", True),
]
