"""Imports, exports and the command stream: about 1 GB of rows passes through little memory."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import tensorreplay
from benchmarks.harness.memory import MEGABYTE, peak_extra_anonymous_bytes
from benchmarks.harness.rows import SMALL_ROWS, USUAL_ROWS, Limit, Reading, Size
from benchmarks.usual import EPISODE_STEPS, filled
from tensorreplay.cli import main

STEPS = 5 * USUAL_ROWS
FRAMES, FRAME = 20_000, (4, 84, 84)
Save = Callable[[Path, int], Any]


def d4rl_arrays(rows: int, shape: tuple[int, ...] = (17,), dtype: str = "f4") -> dict[str, Any]:
    """A table without timeouts, so that its ends must be found by comparing observations."""
    time = np.arange(rows)

    def states(at: np.ndarray) -> np.ndarray:
        values = (at + time // EPISODE_STEPS).astype(dtype)
        return np.broadcast_to(values.reshape(rows, *(1,) * len(shape)), (rows, *shape))

    return {
        "observations": states(time),
        "next_observations": states(time + 1),
        "actions": np.zeros((rows, 6), "f4"),
        "rewards": np.ones(rows, "f4"),
        "terminals": time == rows - 1,
    }


def hdf5_file(path: Path, rows: int) -> Path:
    with import_module("h5py").File(path, "w") as file:
        file.update(d4rl_arrays(rows))
    return path


def npz_of_frames(path: Path, rows: int) -> Path:
    with path.open("wb") as file:
        np.savez_compressed(file, **d4rl_arrays(max(rows * FRAMES // STEPS, 2), FRAME, "u1"))
    return path


def mapped_buffer(rows: int) -> Any:
    return tensorreplay.TensorDictReplayBuffer(storage=tensorreplay.LazyMemmapStorage(rows))


def mapped_steps(_: Path, rows: int) -> Any:
    return tensorreplay.import_dataset(d4rl_arrays(rows), mapped_buffer)


def minari_folder(path: Path, rows: int) -> Path:
    return tensorreplay.export_minari(mapped_steps(path, rows), "steps-v0", root=path)


def torchrl_folder(path: Path, rows: int) -> Path:
    torchrl = import_module("torchrl.data")
    storage = torchrl.LazyMemmapStorage(rows, scratch_dir=path.with_suffix(".scratch"))
    filled(torchrl.TensorDictReplayBuffer(storage=storage), rows).dumps(path)
    return path


def import_mapped(source: Path, _: Path) -> None:
    tensorreplay.import_dataset(source, mapped_buffer)


def export(buffer: Any, path: Path) -> None:
    tensorreplay.export_minari(buffer, "steps-v0", root=path)


def convert_and_inspect(source: Path, path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["convert", str(source), str(path)]) == main(["inspect", str(path)]) == 0


def extra_memory(save: Save, work: Callable[[Any, Path], None], size: Size) -> Reading:
    """A small run comes first, so that loading libraries and kernels is not counted."""
    with tempfile.TemporaryDirectory() as folder:
        if size.full:
            work(save(Path(folder, "small"), SMALL_ROWS), Path(folder, "small-out"))
        source = save(Path(folder, "source"), size.rows(STEPS))
        extra = peak_extra_anonymous_bytes(lambda: work(source, Path(folder, "out")))
    return Reading(extra / MEGABYTE, at_most=256, unit="MB")


ROWS = [
    Limit("import_hdf5_peak_anonymous", partial(extra_memory, hdf5_file, import_mapped)),
    Limit("import_npz_frames_peak_anonymous", partial(extra_memory, npz_of_frames, import_mapped)),
    Limit("import_minari_peak_anonymous", partial(extra_memory, minari_folder, import_mapped)),
    Limit("import_torchrl_peak_anonymous", partial(extra_memory, torchrl_folder, import_mapped)),
    Limit("export_minari_peak_anonymous", partial(extra_memory, mapped_steps, export)),
    Limit(
        "convert_and_inspect_peak_anonymous", partial(extra_memory, hdf5_file, convert_and_inspect)
    ),
]
