"""Rows whose ragged leaves follow from their `serial`, so that any batch can be checked."""

import torch
from tensordict import TensorDict

import tensorreplay as tr

ROOM = {"ids": 4000, ("more", "points"): 4000}


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def ids_of(serial):
    return torch.arange(serial % 7) + 100 * serial


def points_of(serial):
    return torch.full((serial % 3, 2), float(serial))


def rows(serials, **more):
    serials = list(serials)
    data = {
        "serial": torch.tensor(serials),
        "ids": jagged(map(ids_of, serials)),
        "more": {"points": jagged(map(points_of, serials))},
    }
    return TensorDict(data | more, batch_size=[len(serials)])


def storage(size=64):
    return tr.LazyTensorStorage(size, ragged=ROOM)


def filled(serials=range(20), **options):
    rb = tr.TensorDictReplayBuffer(storage=storage(), **options)
    rb.extend(rows(serials))
    return rb


def listed(leaf):
    return [row.tolist() for row in leaf.unbind()]


def check(batch):
    """Assert that a batch's rows are whole, and return their serials."""
    serials = batch["serial"].tolist()
    assert batch["ids"].layout is torch.jagged
    assert listed(batch["ids"]) == [ids_of(serial).tolist() for serial in serials]
    assert listed(batch["more"]["points"]) == [points_of(serial).tolist() for serial in serials]
    return serials
