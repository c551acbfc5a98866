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


def write(name):
    kind, folder = KINDS[name], FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    rb = kind.used(SAVED_AFTER - 1)
    rb.dumps(folder)
    kind.play(rb, SAVED_AFTER - 1, SAVED_AFTER)
    rb.dumps(folder)
    if name == AS_STATE_DICT:
        torch.save(rb.state_dict(), folder / "state_dict.pt")
    expected = {"held": kind.held(rb), "batches": kind.play(rb, SAVED_AFTER, PLAYED_TO)}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replace", action="store_true", help="write every kind anew")
    replace = parser.parse_args().replace
    if image.VERSION != 1:
        parser.error(f"this release writes format {image.VERSION}")
    for name in KINDS:
        if replace or not (FOLDER / name).exists():
            write(name)
            print(f"wrote {FOLDER / name}")


if __name__ == "__main__":
    main()
