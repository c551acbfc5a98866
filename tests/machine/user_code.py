"""The functions and transforms that configurations use. They lie here so that they pickle."""

import re

import tensorreplay as tr
from tests.machine import placing

POISON = 77
"""The action that `Shift` refuses to write."""


class PoisonError(Exception):
    pass


class Shift:
    """Stores actions higher by one, so that an inverse that ran twice, or never, shows."""

    def __call__(self, batch):
        return batch.set("action", batch["action"] - 1)

    def inv(self, rows):
        if (rows["action"] == POISON).any():
            raise PoisonError
        return rows.clone(False).set("action", rows["action"] + 1)


def unchanged(batch):
    """Small batches are only prefetched if there is a transform."""
    return batch


def reached(rows):
    return (rows["next", "achieved_goal"] == rows["desired_goal"]).float()


def prompted(rows):
    return rows["prompt"] > 0


def load(folder, **options):
    """Rebuild a buffer as a user does: by passing the code that the error asks for."""
    try:
        return tr.load(folder, **options)
    except tr.CheckpointError as error:
        wanted = re.findall(r"(\w+)= \((\w+)\)", str(error))
        if not wanted:
            raise
    ours = {"Shift": Shift(), "unchanged": unchanged, "reached": reached, "prompted": prompted}
    if placing.ACCELERATOR.get():
        ours["ToDevice"] = tr.ToDevice(placing.device())
    return tr.load(folder, **options, **{name: ours[shown] for name, shown in wanted})
