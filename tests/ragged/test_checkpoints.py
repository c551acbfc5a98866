"""Ragged keys through every way of saving, loading and copying."""

import copy
import json
import pickle

import pytest
import torch

import tensorreplay as tr
from tensorreplay.cli import main
from tests.ragged.test_storage import batch, buffer, jag, listed, live

LIVE = {0: [7, 8, 9], 2: [], 3: [4, 5, 6]}


def make(slots=4, room=7):
    return buffer(slots, {"ids": room, "ref": 9}, sampler=tr.PrioritizedSampler(slots, 1, 1))


def used():
    """The ring has wrapped, a row was evicted, and a key came late."""
    rb = make()
    rb.extend(batch([[0], [1, 2, 3], [], [4, 5, 6]]))
    rb.set_at_("ref", jag([[1, 2]], torch.bfloat16), torch.tensor([3]))
    rb.extend(batch([[7, 8, 9]]))
    rb.update_priority(torch.tensor([3]), torch.tensor([5.0]))
    return rb


def loaded(rb, folder, **options):
    rb.dumps(folder)
    return tr.load(folder, **options)


def into(rb, folder, target):
    rb.dumps(folder)
    target.loads(folder)
    return target


def by_state_dict(rb, _):
    (target := make()).load_state_dict(rb.state_dict())
    return target


def in_steps(rb, folder):
    (earlier := make()).extend(batch([[5] * 7]))
    earlier.dumps(folder)
    saving = rb.dumps(folder, background=True)
    rb.extend(batch([[0] * 7]))
    saving.result()
    tr.checkpoint.verify(folder)
    earlier.loads(folder)
    return earlier


WAYS = {
    "load": loaded,
    "loads": lambda rb, folder: into(rb, folder, make()),
    "shared": lambda rb, folder: into(rb.share(), folder, used().share()),
    "background": in_steps,
    "state_dict": by_state_dict,
    "pickle": lambda rb, _: pickle.loads(pickle.dumps(rb)),
    "deepcopy": lambda rb, _: copy.deepcopy(rb),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_goes_on_as_it_would_have(way, tmp_path):
    rb = WAYS[way](used(), tmp_path)
    assert live(rb) == LIVE and rb.storage.ragged == {("ids",): 7, ("ref",): 9}
    assert rb[3]["ref"].tolist() == [1, 2] and rb[3]["ref"].dtype is torch.bfloat16
    assert set(rb.sample(200)["index"].tolist()) == LIVE.keys()
    rb.extend(batch([[1]]))
    assert live(rb) == {**LIVE, 1: [1]}
    rb.extend(batch([[2]]))
    assert live(rb) == {0: [7, 8, 9], 1: [1], 2: [2]}


def test_mapped(tmp_path):
    rb = loaded(used(), tmp_path, mmap=True)
    assert live(rb) == LIVE
    assert all(row in LIVE.values() for row in listed(rb.sample(20)["ids"]))
    with pytest.raises(tr.CheckpointError, match="read-only"):
        rb.extend(batch([[1]]))


def test_another_capacity_or_room(tmp_path):
    assert live(loaded(used(), tmp_path, max_size=2)) == {0: [4, 5, 6], 1: [7, 8, 9]}
    assert live(into(used(), tmp_path, make(room=20))) == {1: [], 2: [4, 5, 6], 3: [7, 8, 9]}
    assert live(into(used(), tmp_path, make(room=4))) == {3: [7, 8, 9]}
    (small := make(room=2)).extend(batch([[1]]))
    with pytest.raises(tr.CheckpointError, match="room for only 2"):
        small.loads(tmp_path)
    assert live(small) == {0: [1]}
    rb = used()
    rb.resize(8)
    rb.extend(batch([[1]]))
    assert live(rb) == {1: [], 2: [4, 5, 6], 3: [7, 8, 9], 4: [1]}
    assert rb.sampler.priorities[2] > 4


def test_removed_rows_take_no_room_in_a_smaller_storage(tmp_path):
    rb = buffer(4, 9)
    rb.extend(batch([[1, 2], [3, 4, 5, 6], [7]]))
    rb.remove(torch.tensor([1]))
    assert live(into(rb, tmp_path, buffer(4, 3))) == {0: [1, 2], 2: [7]}


@pytest.mark.parametrize("span", [(0, 1 << 40), (-5, 1), (1 << 50, 1), (4, -1), (5, 2)])
def test_forged_spans_are_refused(span):
    state, rb = used().state_dict(), used()
    state["arrays"]["storage:packed['ids']"][2] = torch.tensor(span)
    with pytest.raises(tr.CheckpointError, match="outside its room"):
        rb.load_state_dict(state)
    assert live(rb) == LIVE


def test_a_forged_ring_is_refused():
    state, name = used().state_dict(), "ragged['ids']/values"
    parts = json.loads(state["parts"])
    (record,) = (part for part in parts if name in part["arrays"])
    entry = record["arrays"][name]
    entry.update(shape=[2], rows=2, values=[0, 0])
    with pytest.raises(tr.CheckpointError, match="not as described"):
        make().load_state_dict(state | {"parts": json.dumps(parts)})


def test_inspect(tmp_path, capsys):
    used().dumps(tmp_path)
    main(["inspect", str(tmp_path), "--json"])
    (facts,) = json.loads(capsys.readouterr().out)["storages"]
    assert facts["schema"]["ids"] == {"dtype": "int64", "shape": [-1], "elements": 6, "room": 7}
    assert facts["removed"] == 1 and facts["row_bytes"] == (6 * 8 + 2 * 2) // 4
    main(["inspect", str(tmp_path)])
    assert "6 of 7 elements" in capsys.readouterr().out
