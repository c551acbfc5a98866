"""What a save writes, and that it is one moment's snapshot whatever writers do meanwhile."""

import json
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import tensorreplay
from tensorreplay import CheckpointError, LazyMemmapStorage, LazyTensorStorage
from tensorreplay.checkpoint import frozen, writing
from tests.checkpoint import kills, kinds
from tests.checkpoint.folders import bytes_written, manifest_of, named_files, sizes
from tests.helpers import assert_same, buffer, prioritized, row, rows, serials


def test_only_live_rows_are_written(tmp_path):
    rb = prioritized(1_000_000, 10)
    assert bytes_written(rb.dumps, tmp_path) < 20_000
    assert sum(each.nbytes for each in rb.state_dict()["arrays"].values()) < 20_000
    assert tensorreplay.load(tmp_path).storage.max_size == 1_000_000


def test_numpy_opens_every_array(tmp_path):
    rb = prioritized(8, 5)
    rb.dumps(tmp_path)
    for path in tmp_path.glob("*.npy"):
        np.load(path, allow_pickle=False)
    (file,) = manifest_of(tmp_path)["arrays"]["storage:rows['next', 'obs']"]["files"]
    assert np.array_equal(np.load(tmp_path / file["name"], mmap_mode="r"), rb[:]["next", "obs"])


@pytest.mark.parametrize("large", [writing._LARGE, 1 << 20], ids=["small", "on threads"])
def test_a_repeated_save_writes_what_changed(large, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_LARGE", large)
    rb = kills.new_buffer(2000)
    kills.write(rb, 1000)
    full = bytes_written(rb.dumps, tmp_path)
    assert bytes_written(rb.dumps, tmp_path) < full / 500
    kills.write(rb, 20)
    assert bytes_written(rb.dumps, tmp_path) < full / 15
    kills.load_whole(tmp_path)
    rb[1000]["wide"][7] = -1  # Through a live view, which the storage never hears of.
    assert bytes_written(rb.dumps, tmp_path) < full / 15
    resumed = tensorreplay.load(tmp_path)
    assert_same(resumed[:], rb[:])
    assert bytes_written(resumed.dumps, tmp_path) < full / 500


def test_many_saves_leave_a_bounded_folder(tmp_path):
    rb = kills.new_buffer(400)
    (tmp_path / "notes.txt").write_text("mine")
    for count in [1] * 70 + [150, 30, 0, 399, 40, 40, 40]:
        kills.write(rb, count)
        rb.dumps(tmp_path)
        assert sum(sizes(tmp_path).values()) < 2.1 * rb.storage.nbytes
        if count != 1:
            assert_same(tensorreplay.load(tmp_path, mmap=True)[:], kills.load_whole(tmp_path)[:])
    rb.empty()
    rb.dumps(tmp_path)
    assert len(tensorreplay.load(tmp_path)) == 0
    assert sizes(tmp_path).keys() == named_files(tmp_path) | {"notes.txt"}


@pytest.fixture
def held_back(monkeypatch):
    """An event that background saves wait for, before they read their first array."""
    gate, add = threading.Event(), writing.Draft.add

    def add_later(draft, name, source):
        assert threading.current_thread() is threading.main_thread() or gate.wait(60)
        add(draft, name, source)

    monkeypatch.setattr(writing.Draft, "add", add_later)
    monkeypatch.setattr(frozen, "_GROUP_BYTES", 200)
    yield gate
    gate.set()


CHANGES = {
    "add": lambda rb: rb.add(row(99)),
    "extend": lambda rb: rb.extend(rows(100, 111)),
    "lap": lambda rb: rb.extend(rows(100, 150)),
    "assign": lambda rb: rb.__setitem__(torch.tensor([0, len(rb) - 1]), rows(200, 202)),
    "set": lambda rb: rb.storage.set(0, row(300)),
    "column": lambda rb: rb.__setitem__("serial", torch.full((len(rb),), 7)),
    "set_at_": lambda rb: rb.set_at_("serial", torch.tensor([8]), torch.tensor([0])),
    "priority": lambda rb: rb.update_priority(torch.tensor([0]), 9.0),
    "sample": lambda rb: rb.sample(3),
    "empty": lambda rb: (rb.empty(), rb.add(row(400))),
    "share": lambda rb: isinstance(rb.storage, LazyTensorStorage) and rb.share(),
}


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage", "LazyStackStorage"])
def test_a_background_save_holds_the_moment_of_its_call(kind, held_back, tmp_path):
    def check(fill, changes):
        rb = prioritized(20, fill, kind=kind)
        held_back.clear()
        state, saving = rb.state_dict(), rb.dumps(tmp_path, background=True)
        for change in changes:
            CHANGES[change](rb)
        assert not saving.done()
        held_back.set()
        saving.result()
        saved = tensorreplay.load(tmp_path).state_dict()["arrays"]
        assert all(torch.equal(saved[k], v) for k, v in state["arrays"].items() if k != "heap")

    for change in CHANGES:
        check(27, [change])
    changes = st.lists(st.sampled_from(list(CHANGES)), min_size=2, max_size=5)
    settings(max_examples=8)(given(st.integers(2, 30), changes)(check))()


@pytest.mark.parametrize("name", ["top_k", "diversity", "deduplicated", "multi_agent_independent"])
def test_other_writers_during_a_background_save(name, held_back, tmp_path):
    kind = kinds.KINDS[name]
    rb = kind.used()
    held, saving = kind.held(rb), rb.dumps(tmp_path, background=True)
    batches = kind.play(rb, 5, 12)
    held_back.set()
    loaded = tensorreplay.load(tmp_path)  # It waits for the save.
    assert kind.held(loaded) == held and kind.play(loaded, 5, 12) == batches
    assert saving.result() is None


@pytest.mark.parametrize("shared", [False, True])
def test_saves_while_a_thread_writes(shared, tmp_path):
    rb, stop = kills.new_buffer(3000), threading.Event()
    kills.write(rb.share(shared), 1500)

    def write():
        while not stop.wait(0.001):
            kills.write(rb, 37)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for folder in (tmp_path / "a", tmp_path / "b", tmp_path / "a"):
            saving = rb.dumps(folder, background=True)
            rb.dumps(tmp_path / "c")
            saving.result()
            kills.load_whole(folder), kills.load_whole(tmp_path / "c")
    finally:
        stop.set()
        writer.join()


def test_saves_and_loads_while_another_process_writes(tmp_path):
    rb, fork = kills.new_buffer(3000).share(), multiprocessing.get_context("fork")
    kills.write(rb, 1500)
    stop, stopped, loaded = fork.Event(), fork.Event(), fork.Event()

    def write():
        while not stop.wait(0.001):
            kills.write(rb, 37)
        stopped.set()
        assert loaded.wait(120)
        assert_same(rb[:], kills.load_whole(tmp_path)[:])
        kills.write(rb, 5)

    writer = fork.Process(target=write, daemon=True)
    writer.start()
    for background in (False, True):
        rb.dumps(tmp_path, background=background)
        saved = kills.load_whole(tmp_path)
    stop.set()
    assert stopped.wait(120)
    rb.loads(tmp_path)
    loaded.set()
    writer.join(120)
    assert writer.exitcode == 0 and rb.write_count == saved.write_count + 5


def test_a_load_waits_for_a_background_save(held_back, tmp_path):
    rb = buffer(8, 8)
    saving = rb.dumps(tmp_path, background=True)
    threading.Timer(0.1, held_back.set).start()
    rb.load_state_dict(buffer(8, 13).state_dict())
    saving.result()
    assert serials(tensorreplay.load(tmp_path)) == list(range(8))


def test_a_background_failure_reaches_the_future_and_the_log(tmp_path, caplog):
    rb = tensorreplay.ReplayBuffer()
    rb.add(object())
    with pytest.raises(CheckpointError, match="allow_pickle"):
        rb.dumps(tmp_path, background=True).result()
    assert str(tmp_path) in caplog.text and not sizes(tmp_path)


def test_awkward_keys(tmp_path):
    keys = ["a/b", "..", ".", "A", "a", "é名", "../../x", "a\0b", "x" * 400, "\ud800", "'", " "]
    leaves = {key: torch.full((3,), number) for number, key in enumerate(keys)}
    data = TensorDict({**leaves, "nested": {"..": {"..": torch.ones(3)}}}, 3)
    rb = buffer()
    rb.extend(data)
    folder = tmp_path / "one" / "two"
    rb.dumps(folder)
    assert_same(tensorreplay.load(folder)[:], data)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {folder}
    assert len({name.lower() for name in sizes(folder)}) == len(sizes(folder))


def test_the_scratch_dir_can_hold_the_checkpoint(tmp_path):
    rb = tensorreplay.ReplayBuffer(storage=LazyMemmapStorage(8, scratch_dir=tmp_path))
    rb.extend(rows(0, 8))
    rb.dumps(tmp_path)
    rb.extend(rows(8, 12))
    rb.loads(tmp_path)
    assert serials(rb) == list(range(8))
    rb.extend(rows(20, 30))
    rb.storage.cleanup()
    again = tensorreplay.load(tmp_path, scratch_dir=tmp_path)
    again.extend(rows(40, 50))
    assert serials(tensorreplay.load(tmp_path)) == list(range(8))


def test_a_manifest_past_its_limit_is_not_written(tmp_path):
    buffer(8, 3).dumps(tmp_path)
    rb = buffer()
    rb.add(TensorDict({"x" * (5 << 20): torch.zeros(())}))
    with pytest.raises(tensorreplay.LimitError, match="16 MB"):
        rb.dumps(tmp_path)
    assert serials(tensorreplay.load(tmp_path)) == [0, 1, 2]


def test_rows_at_the_limits_of_nesting_and_leaves():
    deep = torch.arange(2)
    for _ in range(32):
        deep = {"x": deep}
    wide = {f"leaf {number}": torch.arange(2) for number in range(4096)}
    for data in (deep, wide):
        rb, other = (tensorreplay.ReplayBuffer(storage=LazyTensorStorage(2)) for _ in range(2))
        rb.extend(data)
        state = rb.state_dict()
        other.load_state_dict(state)
        assert kinds.plain(other[:]) == kinds.plain(data)
        assert len(json.dumps(state["parts"])) < 4 << 20
    rb = tensorreplay.ReplayBuffer()
    rb.add(cycle := Cycle())
    cycle.append(cycle)
    with pytest.raises(CheckpointError, match="pickle"):
        rb.state_dict()


class Cycle(list):
    pass
