"""LeRobot's own dataset, in the interpreter that `LEROBOT_PYTHON` names, as it pins other versions.

Run as a script, it reads a line of row numbers, makes their batch, and answers with a line.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

NAME = "LeRobot"


class Dataset:
    """Serves batches of a folder, with LeRobot's `delta_timestamps`."""

    def __init__(self, folder: Path, deltas: dict[str, list[float]]) -> None:
        import pytest

        if not (python := os.environ.get("LEROBOT_PYTHON")):
            pytest.skip("set LEROBOT_PYTHON to an interpreter that has lerobot")
        command = [python, "-I", __file__, str(folder), json.dumps(deltas)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(command, text=True, bufsize=1, **pipes)

    def batch(self, rows: list[int], keys: tuple[str, ...] = ()) -> dict[str, list]:
        """Have a batch made, and return some of its keys."""
        print(json.dumps([rows, keys]), file=self._server.stdin)
        return json.loads(self._server.stdout.readline())


def serve(folder: str, deltas: str) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    answers, sys.stdout = sys.stdout, sys.stderr
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    torch.set_num_threads(1)
    dataset = LeRobotDataset("local/data", root=folder, delta_timestamps=json.loads(deltas))
    for rows, keys in map(json.loads, sys.stdin):
        batch = torch.utils.data.default_collate([dataset[row] for row in rows])
        print(json.dumps({key: batch[key].tolist() for key in keys}), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
