"""Write what only release 0.1.0 could: its pickles, and the checkpoints that its faults made.

The files in `released/` came from commit 2c7e846, and are never written again.
"""

import json
import pickle
import zipfile
from pathlib import Path

import torch

import tensorreplay as tr
from tests.checkpoint.kinds import KINDS, buffer, doubled, prioritized, steps
from tests.checkpoint.write_format1 import PLAYED_TO, SAVED_AFTER

FOLDER = Path(__file__).with_name("released")
PICKLES = FOLDER / "pickles.zip"


def others():
    """What programs pickle beside whole buffers in use."""
    rb = prioritized(batch_size=2).append_transform(doubled, invert=True)
    rb.extend(steps(0, 10))
    early = tr.PrioritizedSampler(16, alpha=1, beta=1)
    early.update_priority([1], [3.0])
    return {
        "buffer": rb,
        "unused": {name: kind.make() for name, kind in KINDS.items()},
        "delayed": buffer(sampler=tr.SliceSampler(slice_len=2), delayed_init=True),
        "delayed_prioritized": prioritized(delayed_init=True),
        "moving": buffer(transform=tr.ToDevice("cpu")),
        "early": early,
        "scheduler": tr.LinearScheduler(rb.sampler, "beta", 1.0, 5),
        "episodes": tr.Episodes(rb),
        "trajectories": list(tr.iter_trajectories(steps(0, 7, "version"), "version")),
        "rows": tr.TensorStorage(torch.arange(3)).as_dataset(),
        "errors": [tr.CheckpointError("a"), tr.OverlapError("b"), tr.DatasetError("c")],
    }


def write_pickles():
    with zipfile.ZipFile(PICKLES, "x", zipfile.ZIP_LZMA) as archive:
        for name, kind in KINDS.items():
            torch.manual_seed(0)
            rb = kind.used(SAVED_AFTER)
            archive.writestr(f"{name}.pickle", pickle.dumps(rb))
            torch.manual_seed(1)
            expected = {"held": kind.held(rb), "batches": kind.play(rb, SAVED_AFTER, PLAYED_TO)}
            archive.writestr(f"{name}.json", json.dumps(expected))
        archive.writestr("others.pickle", pickle.dumps(others()))


def write_spoiled():
    """A compressed storage that was loaded, and so lost its rows, then saved."""
    rb = KINDS["noisy_zstd"].used()
    rb.load_state_dict(rb.state_dict())
    rb.dumps(FOLDER / "spoiled")


def write_far_clock():
    """A whole buffer, saved and loaded until the release refused its own checkpoint."""
    torch.manual_seed(0)
    kind, folder = KINDS["prioritized_mix_in"], FOLDER / "far_clock"
    rb = kind.used(SAVED_AFTER)
    while True:
        rb.dumps(folder)
        try:
            rb.loads(folder)
        except tr.CheckpointError:
            break
    expected = {"held": kind.held(rb), "batches": kind.play(rb, SAVED_AFTER, PLAYED_TO)}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir()
    write_pickles()
    write_spoiled()
    write_far_clock()
