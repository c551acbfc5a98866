"""Every way to save a buffer and go on from it."""

import copy
import io
import pickle

import pytest
import torch

import tensorreplay

every_resume = pytest.mark.parametrize(
    "route", ["load", "loads", "state_dict", "pickle", "deepcopy"]
)


def resume(route, saved, other, folder, **code):
    """Return a copy of `saved`. It is `other`, for the routes that load into one that exists."""
    if route == "pickle":
        return pickle.loads(pickle.dumps(saved))
    if route == "deepcopy":
        return copy.deepcopy(saved)
    if route == "load":
        saved.dumps(folder, background=True).result()
        return tensorreplay.load(folder, **code)
    if route == "loads":
        saved.dumps(folder)
        other.loads(folder)
    else:
        torch.save(saved.state_dict(), file := io.BytesIO())
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other
