"""Strings are codes and a table, and come back exactly by every route."""

import copy
import enum
import pickle
import random

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import tensorreplay as tr
from tensorreplay.arena import Arena, text
from tensorreplay.arena.text import TextColumn

ODD = ["", None, "\0", "a\0", "\ud83d", "\ud83d\ude00", "\U0001f600", "é" * 2_000_000, "pick", ""]
STORAGES = {
    "ram": tr.LazyTensorStorage,
    "files": tr.LazyMemmapStorage,
    "interleaved": lambda size: tr.LazyTensorStorage(size, interleave=True),
    "consolidated": lambda size: tr.LazyTensorStorage(size, consolidated=True),
    "packed": lambda size: tr.LazyTensorStorage(size, compress="x"),
}
every_storage = pytest.mark.parametrize("make", STORAGES.values(), ids=STORAGES)


def rows(tasks, first=0):
    data = TensorDict(x=torch.arange(first, first + len(tasks)), batch_size=[len(tasks)])
    return data.set("task", NonTensorStack.from_list(list(tasks)))


def filled(storage, tasks, **options):
    rb = tr.TensorDictReplayBuffer(storage=storage, **options)
    rb.extend(rows(tasks))
    return rb


def tasks_of(rb):
    return rb[:].get("task").tolist()


def is_text(rb):
    return "task: text" in repr(rb.storage)


@every_storage
def test_any_string_comes_back_by_every_route(make, tmp_path):
    rb = filled(make(16), ODD)
    batch = rb.sample(64)
    assert batch.get("task").tolist() == [ODD[x] for x in batch["x"]]
    rb.dumps(tmp_path)
    same, larger, listed, shared = (
        tr.TensorDictReplayBuffer(storage=storage)
        for storage in (make(16), make(40), tr.LazyStackStorage(16), tr.LazyTensorStorage(16))
    )
    shared.share()
    same.load_state_dict(rb.state_dict())
    for each in (larger, listed, shared):
        each.loads(tmp_path)
    copies = [copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))]
    loaded = [tr.load(tmp_path), tr.load(tmp_path, mmap=True)]
    for each in (rb, same, larger, shared, *copies, *loaded):
        assert tasks_of(each) == ODD and is_text(each)
    listed.dumps(tmp_path)
    assert [row.get("task").data for row in tr.load(tmp_path)[:].unbind(0)] == ODD
    rb.resize(4)
    assert tasks_of(rb) == ODD[-4:]


def test_repeated_strings_take_four_bytes_a_row():
    plain = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(50_000))
    plain.extend(rows(["a"]).exclude("task"))
    rb = filled(tr.LazyTensorStorage(50_000), ["open the drawer " * 50, "close it"] * 2000)
    assert rb.storage.nbytes - plain.storage.nbytes < 4.5 * 50_000


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("make", [tr.LazyTensorStorage, tr.LazyMemmapStorage])
def test_a_ring_of_new_strings_stays_bounded(make, shared, monkeypatch):
    monkeypatch.setattr(text, "_CACHED_BYTES", 4000)
    rb, twin, rng = (
        filled(make(20), ["first"] * 20, shared=shared),
        ["first"] * 20,
        random.Random(0),
    )
    cursor = 0
    for step in range(300):
        choices = [f"{step} {n} " * rng.randrange(9) for n in range(30)] + [None, *twin]
        new = rng.choices(choices, k=rng.choice([1, 1, 3, 25]))
        if len(new) == 1:
            rb.add({"x": 0, "task": new[0]})
        else:
            rb.extend(rows(new))
        for task in new:
            twin[cursor], cursor = task, (cursor + 1) % 20
        assert tasks_of(rb) == twin
    arena = rb.storage._arena
    tables = [spec.nbytes for name, spec in arena.specs.items() if name.startswith(text.PREFIX)]
    assert len(tables) == 2 and sum(tables) < 12_000
    if make is tr.LazyMemmapStorage and not shared:
        assert len(list(arena.memory.folder.glob("text*"))) == 2


def test_staged_codes_outlast_a_sweep_and_a_change_to_objects():
    arena = Arena()
    TextColumn.store(arena, "c", np.array(["a", "b"], object))
    column = TextColumn(arena, "c")
    waiting = column.stage(np.array(["waiting"], object))
    for number in range(200):
        column.write([0], column.stage(np.array([str(number)], object)), 1, slice(None))
    column.write([1], waiting, 1, slice(None))
    assert column.read(column.array).tolist() == ["199", "waiting"]
    column.stage(np.array([3], object))
    column.write([0], waiting, 1, slice(None))
    assert column.array.tolist() == ["waiting"] * 2 and not column.known


class Mode(enum.StrEnum):
    PICK = "pick"


@every_storage
@pytest.mark.parametrize("other", [{"goal": [1]}, b"bytes", Mode.PICK])
def test_a_column_of_text_takes_another_object(make, other):
    rb = filled(make(8), ["pick", None])
    for _ in range(3):
        rb.add(rows(["pick"])[0])
    rb.sample(1, keys=["task"])
    rb.add(TensorDict(x=0).set_non_tensor("task", other))
    rb.add(rows(["pick"])[0])
    found = tasks_of(rb)
    assert found == ["pick", None, "pick", "pick", "pick", other, "pick"] and not is_text(rb)
    assert type(found[5]) is type(other)
    assert all(task in found for task in rb.sample(9, keys=["task"]).get("task").tolist())
    assert "pick" in rb.sample(99, keys=["task"]).get("task").tolist()
    assert not any(name.startswith(text.PREFIX) for name in rb.storage._arena.specs)


@pytest.mark.filterwarnings("ignore:This write brings")
def test_a_shared_column_refuses_another_object_by_name():
    rb = filled(tr.LazyTensorStorage(4), ["a", "b"], shared=True)
    for key in ("task", "info"):
        with pytest.raises(TypeError, match=key):
            rb.add(rows(["c"])[0].set_non_tensor(key, {"goal": 1}))
        assert tasks_of(rb) == ["a", "b"] and "info" not in rb[:]


def test_saves_keep_the_strings_of_their_moment(tmp_path):
    rb = filled(tr.LazyTensorStorage(50), [f"old {n}" for n in range(50)])
    for turn in range(4):
        before, saving = tasks_of(rb), rb.dumps(tmp_path, background=True)
        for step in range(6):
            rb.extend(rows([f"{turn} {step} {n}" for n in range(30)]))
        if turn == 3:
            rb.add(TensorDict(x=0).set_non_tensor("task", [1]))
        saving.result()
        assert tasks_of(tr.load(tmp_path)) == before


def test_a_load_in_place_forgets_the_codes_of_before(tmp_path):
    filled(tr.LazyTensorStorage(8), ["b", "a"]).dumps(tmp_path)
    rb = filled(tr.LazyTensorStorage(8), ["a", "b"])
    rb.add({"x": 0, "task": "a"})
    rb.add({"x": 0, "task": "a"})
    rb.loads(tmp_path)
    rb.add({"x": 0, "task": "a"})
    assert tasks_of(rb) == ["b", "a", "a"]


def test_hooks_see_strings_and_decide_what_is_saved(tmp_path):
    def turned(data, **_):
        return data.copy().set(
            "task", rows([t[::-1] for t in data.get("task").tolist()]).get("task")
        )

    rb, other = (
        filled(tr.LazyTensorStorage(4), ["secret", "b"]),
        filled(tr.LazyTensorStorage(4), "c"),
    )
    rb.register_save_hook(turned)
    other.register_load_hook(turned)
    rb.dumps(tmp_path)
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    other.loads(tmp_path)
    assert tasks_of(other) == ["secret", "b"] and is_text(other)


def test_lanes_edits_top_k_adopted_rows_and_ensembles():
    lanes = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(6, ndim=2), dim_extend=1)
    lanes.extend(torch.stack([rows("abcd"), rows("efgh")]))
    assert lanes.storage[:].get("task").tolist() == [["d", "h"], ["b", "f"], ["c", "g"]]
    best = filled(tr.LazyTensorStorage(2), "abcd", writer=tr.TensorDictMaxValueWriter("x"))
    assert sorted(tasks_of(best)) == ["c", "d"]
    adopted = tr.TensorDictReplayBuffer(storage=tr.TensorStorage(rows("uv")))
    adopted[1] = rows("w")[0]
    assert tasks_of(adopted) == ["u", "w"] and is_text(adopted)
    batch = tr.ReplayBufferEnsemble(best, adopted, sample_from_all=True).sample(64)
    assert set(np.ravel(batch.get("task").tolist())) == set("cduw")


@pytest.mark.parametrize("make", [tr.LazyTensorStorage, tr.LazyMemmapStorage])
def test_a_shared_column_is_resized_and_loaded(make, tmp_path):
    rb = filled(make(4), "abcde", shared=True)
    rb.dumps(tmp_path)
    rb.resize(3)
    assert tasks_of(rb) == list("cde")
    rb.extend(rows(["long " * 999]))
    rb.loads(tmp_path)
    assert tasks_of(rb) == list("cde")


def test_a_save_again_writes_little_of_a_large_table(tmp_path):
    rb = filled(tr.LazyTensorStorage(4000), [f"{n} " * 200 for n in range(3000)])
    rb.dumps(tmp_path)
    before = set(tmp_path.iterdir())
    rb.extend(rows(["one more"]))
    rb.dumps(tmp_path)
    assert sum(path.stat().st_size for path in set(tmp_path.iterdir()) - before) < 500_000
    assert tasks_of(tr.load(tmp_path, mmap=True)) == tasks_of(rb)


def test_a_column_that_holds_objects_is_not_coded():
    storage = filled(tr.LazyTensorStorage(4), "ab").storage
    codes, known = storage.current_columns().coded(("task",))
    codes[0] = known["b"]
    assert storage[:]["task"] == ["b", "b"]
    storage.set(1, TensorDict(x=0).set_non_tensor("task", [1]))
    assert not known and storage.current_columns().coded(("task",)) is None


def test_rows_of_text_alone():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4))
    rb.extend(rows("abcde").exclude("x"))
    rb[torch.tensor([3, 1])] = rows("yz").exclude("x")
    assert rb[torch.arange(4)]["task"] == list("ezcy") and len(rb.sample(5)["task"]) == 5


def test_each_row_of_a_sample_is_the_callers_own():
    rb = filled(tr.LazyTensorStorage(4), ["a"])
    batch = rb.sample(3)
    batch.get("task").tensordicts[0].data = "changed"
    batch[1] = batch[1].set_non_tensor("task", "too")
    assert batch["task"] == ["changed", "too", "a"] and rb.sample(2)["task"] == ["a", "a"]
