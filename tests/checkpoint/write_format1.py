"""Write the format-1 checkpoints that every later release has to open.

    python -m tests.checkpoint.write_format1

Only kinds that have no checkpoint yet are written. One that a release has shipped is never
written again: if it stops loading, add a step to `tensorreplay.checkpoint.image`.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch

from tensorreplay.checkpoint import image
from tests.checkpoint.kinds import KINDS

FOLDER = Path(__file__).with_name("format1")
SAVED_AFTER, PLAYED_TO = 5, 7
"""The rounds before the save, and those by the end of the expected batches."""
AS_STATE_DICT = "prioritized"


def write(kind, folder, as_state_dict):
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    rb = kind.used(SAVED_AFTER - 1)
    rb.dumps(folder)
    kind.play(rb, SAVED_AFTER - 1, SAVED_AFTER)
    rb.dumps(folder)
    if as_state_dict:
        torch.save(rb.state_dict(), folder / "state_dict.pt")
    expected = {"held": kind.held(rb), "batches": kind.play(rb, SAVED_AFTER, PLAYED_TO)}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main(version=1, kinds=KINDS, as_state_dict=AS_STATE_DICT, finish=lambda folder: None):
    parser = argparse.ArgumentParser(description=f"Write the format-{version} checkpoints.")
    parser.add_argument("--replace", action="store_true", help="write every kind anew")
    replace = parser.parse_args().replace
    if version != image.VERSION:
        parser.error(f"this release writes format {image.VERSION}")
    for name, kind in kinds.items():
        folder = FOLDER.with_name(f"format{version}") / name
        if replace or not folder.exists():
            write(kind, folder, name == as_state_dict)
            finish(folder)
            print(f"wrote {folder}")


if __name__ == "__main__":
    main()
