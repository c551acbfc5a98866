"""A mapped member is saved as the name and the checksum of its dataset."""

import shutil
from pathlib import Path

import pytest
import torch

import tensorreplay as tr
from tensorreplay import checkpoint
from tensorreplay.checkpoint import CheckpointError, writing
from tests.checkpoint import kinds
from tests.checkpoint.curated import stored
from tests.checkpoint.folders import bytes_written, manifest_of, record_of, sizes
from tests.checkpoint.kinds import plain
from tests.helpers import buffer, prioritized, rows, serials

COUNT, DATASET_BYTES = 5000, 5000 * 52


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    buffer(COUNT, COUNT).dumps("demos")


def mixed(demos="demos", online=3, **options):
    demos = tr.load(demos, mmap=True) if isinstance(demos, str) else demos
    options = {"names": ["demos", "online"], "mix": "exact", **options}
    return tr.ReplayBufferEnsemble(demos, prioritized(8, online), **options)


def saved(**options):
    rb = mixed(online=5)
    rb["demos"].remove([1, 2])
    rb.dumps("run", **options)
    return rb


def assert_resumed(rb, original):
    assert plain(stored(rb)) == plain(stored(original))
    assert rb["demos"].storage.mapped_from is not None
    rb["online"].extend(rows(0, 1))
    with pytest.raises(CheckpointError, match="read-only"):
        rb["demos"].extend(rows(0, 1))


def size_of(folder):
    return sum(sizes(folder).values())


@pytest.mark.parametrize("background", [False, True])
def test_rows_are_left_where_they_are_and_mapped_again(background, tmp_path):
    rb, run = mixed(), tmp_path / "project/run"
    for turn in range(2):
        rb["demos"].remove([turn])
        rb["online"].extend(rows(9, 10))
        saving = rb.dumps(run, background=background)
        held = plain(stored(rb))
        rb["demos"].remove([10 + turn])
        assert saving is None or saving.result() is None
        assert size_of(run) < DATASET_BYTES / 5
        fresh = mixed(online=0)
        fresh.loads(run)
        assert plain(stored(fresh)) == plain(stored(tr.load(run))) == held
    assert len(tr.load("demos")) == COUNT


def test_self_contained(tmp_path):
    rb, run = saved(), tmp_path / "project/run"
    assert bytes_written(lambda to: rb.dumps(to, self_contained=True), run) > DATASET_BYTES
    state, same = rb.state_dict(self_contained=True), mixed(online=0)
    shutil.rmtree("demos")
    same.loads(run)
    assert_resumed(same, rb)
    in_memory = mixed(buffer(COUNT))
    in_memory.load_state_dict(state)
    for whole in (tr.load(run), in_memory):
        assert plain(stored(whole)) == plain(stored(rb))
        whole["demos"].extend(rows(0, 1))


def test_a_later_save_may_refer_again(tmp_path):
    rb = saved(self_contained=True)
    rb.dumps("run")
    assert size_of(tmp_path / "project/run") < DATASET_BYTES / 5
    assert_resumed(tr.load("run"), rb)


def test_a_state_dict_refers_too():
    rb, fresh, bare = saved(), mixed(), mixed(buffer(COUNT))
    state = rb.state_dict()
    assert sum(each.nbytes for each in state["arrays"].values()) < DATASET_BYTES / 5
    shutil.move("demos", "elsewhere")
    fresh.load_state_dict(state)
    with pytest.raises(FileNotFoundError, match="member 'demos'"):
        bare.load_state_dict(state)
    bare.load_state_dict(state, datasets="elsewhere")
    assert_resumed(fresh, rb)
    assert_resumed(bare, rb)


def test_a_lone_buffer_is_copied_unless_asked(tmp_path):
    rb = tr.load("demos", mmap=True)
    rb.remove([0])
    rb.dumps(tmp_path / "copy")
    rb.dumps(tmp_path / "light", self_contained=False)
    assert size_of(tmp_path / "light") * 5 < DATASET_BYTES < size_of(tmp_path / "copy")
    light = tr.load(tmp_path / "light")
    assert serials(light) == list(range(1, COUNT))
    mixed(light).dumps("run")
    shutil.rmtree(tmp_path / "light")  # It is the dataset that a reference leads to.
    assert len(tr.load("run")["demos"]) == COUNT - 1


@pytest.mark.parametrize("given", [str, lambda path: [path], lambda path: {"demos": path}])
def test_a_moved_dataset_can_be_pointed_to(given, tmp_path):
    rb = saved()
    shutil.move("demos", "elsewhere")
    checkpoint.verify("run", datasets=given("elsewhere"))
    found = checkpoint.contents("run", datasets=given("elsewhere"))
    assert found.datasets == {"member0/storage": tmp_path / "project/elsewhere"}
    assert len(found.storages["member0/storage"]) == COUNT
    loaded, fresh = tr.load("run", datasets=given("elsewhere")), mixed("elsewhere")
    loaded.dumps("again")
    fresh.loads("run")
    for each in (loaded, fresh, tr.load("again")):
        assert_resumed(each, rb)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_moves_as_a_whole(carry, tmp_path):
    rb = saved()
    carry(tmp_path / "project", tmp_path / "other")
    (tmp_path / "latest").symlink_to(tmp_path / "other/run")
    for run in ("other/run", "latest"):
        loaded = tr.load(tmp_path / run)
        assert loaded["demos"].storage.mapped_from == tmp_path / "other/demos"
        assert_resumed(loaded, rb)


def test_a_checkpoint_moves_alone(tmp_path):
    rb = saved()
    buffer(8, 8).dumps(tmp_path / "demos")
    (tmp_path / "demos/manifest.json").write_text("{")
    shutil.move("run", tmp_path / "run")
    assert_resumed(tr.load(tmp_path / "run"), rb)


def change_a_row():
    dataset = tr.load("demos")
    dataset[7] = rows(1, 2)[0]
    dataset.dumps("demos")


def add_a_key():
    dataset = buffer(COUNT)
    dataset.extend(rows(0, COUNT, more=torch.zeros(COUNT)))
    dataset.dumps("demos")


def flip_a_byte():
    column = next(Path("demos").glob("*serial*"))
    column.write_bytes(column.read_bytes()[:-1] + b"\1")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda: shutil.rmtree("demos"), FileNotFoundError, "'demos'.*demos has no checkpoint"),
        (change_a_row, CheckpointError, "member 'demos'.*demos has changed"),
        (lambda: buffer(COUNT, 9).dumps("demos"), CheckpointError, "demos has changed"),
        (flip_a_byte, CheckpointError, "demos.*serial.* is damaged"),
    ],
    ids=["missing", "edited", "replaced", "damaged"],
)
def test_a_missing_or_changed_dataset_is_named(spoil, error, message):
    saved()
    spoil()
    members = prioritized(8, 2), buffer(COUNT, 3), buffer(8, 1)
    rb = tr.ReplayBufferEnsemble(*members, names=["online", "demos", "new"], p=[1, 2, 3])
    held = plain(stored(rb))
    for load in (tr.load, checkpoint.verify, checkpoint.contents):
        with pytest.raises(error, match=message):
            load("run")
    with pytest.raises(error, match=message):
        rb.loads("run", strict=False)
    assert plain(stored(rb)) == held
    assert len(tr.load("run", member="online")) == 5


def test_wrong_folders_are_named():
    saved()
    shutil.rmtree("demos")
    buffer(8, 8).dumps("other")
    with pytest.raises(FileNotFoundError, match=r"typo has no checkpoint; .*other has other rows"):
        tr.load("run", datasets=["typo", "other"])


@pytest.mark.parametrize("self_contained", [None, True])
@pytest.mark.parametrize("change", [change_a_row, add_a_key])
def test_a_program_that_maps_other_rows_is_refused(change, self_contained):
    saved(self_contained=self_contained)
    change()
    rb = mixed()
    rb["demos"].remove([4])
    held = plain(stored(rb))
    with pytest.raises(CheckpointError, match=r"maps .*demos.*other rows for member 'demos'"):
        rb.loads("run")
    assert plain(stored(rb)) == held


def test_a_failure_after_the_marks_puts_them_back():
    saved()
    rb = tr.ReplayBufferEnsemble(
        tr.load("demos", mmap=True), prioritized(storage=tr.LazyTensorStorage(8, ndim=2))
    )
    rb[0].remove([4])
    with pytest.raises(CheckpointError, match="ndim"):
        rb.loads("run")
    assert serials(rb[0])[:5] == [0, 1, 2, 3, 5]


def test_the_same_rows_written_again_are_the_same_dataset(monkeypatch):
    monkeypatch.setattr(writing, "_LARGE", 100_000)  # Which a column grows past.
    tr.load("demos").dumps("demos", full=True)
    rb = saved()
    shutil.rmtree("demos")
    again = prioritized(COUNT)
    for start in range(0, COUNT, 1000):
        again.extend(rows(start, start + 1000))
        again.dumps("demos")
    again.remove([9])
    again.dumps("demos")
    assert_resumed(tr.load("run"), rb)


@pytest.mark.parametrize("spoil", [lambda: shutil.rmtree("demos"), change_a_row])
def test_a_dataset_that_is_lost_during_a_run_is_copied(spoil):
    rb = mixed()
    spoil()
    rb.dumps("run")
    assert serials(tr.load("run")["demos"]) == list(range(COUNT))


def test_a_save_over_its_own_dataset_keeps_the_rows():
    rb = mixed()
    for _ in range(2):
        rb.dumps("demos")
        assert serials(tr.load("demos")["demos"]) == list(range(COUNT))


def test_marks_that_the_dataset_came_with_can_be_added_to():
    dataset = tr.load("demos")
    dataset.remove([0])
    dataset.dumps("demos")
    rb = saved()
    assert serials(tr.load("run")["demos"])[0] == 3
    assert serials(tr.load("demos"))[0] == 1
    assert_resumed(tr.load("run"), rb)


def test_nested_ensembles_and_a_member_of_a_saved_ensemble_as_the_dataset(tmp_path):
    tr.ReplayBufferEnsemble(buffer(8, 2), buffer(8, 6), names=["a", "b"]).dumps("both")
    second = tr.load("both", member="b", mmap=True)
    rb = tr.ReplayBufferEnsemble(second, mixed(), names=["second", "inner"], mix="exact")
    rb.dumps("run")
    reference = record_of(manifest_of(tmp_path / "project/run"), "member0/storage")["reference"]
    assert (reference["part"], reference["relative"]) == ("member1/storage", "../both")
    assert plain(tr.load("run").sample(8)) == plain(rb.sample(8))
    shutil.move("demos", "elsewhere")
    with pytest.raises(FileNotFoundError, match=r"member \['inner', 'demos'\]"):
        tr.load("run", datasets="both")
    assert len(tr.load("run", member=["inner", "demos"], datasets="elsewhere")) == COUNT


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage", "ListStorage"])
@pytest.mark.parametrize(("capacity", "fill"), [(COUNT, 0), (COUNT, 2), (4, 0)])
def test_a_member_that_is_not_mapped_takes_the_rows(kind, capacity, fill):
    buffer(COUNT, 6).dumps("demos")
    saved()
    rb = mixed(buffer(capacity, fill, kind=kind))
    rb.loads("run")
    assert serials(rb["demos"]) == [0, 3, 4, 5][capacity < 6 :]
    assert rb.sample(4).shape == (4,)


def test_a_shared_ensemble_takes_the_rows():
    original, rb = saved(), mixed(buffer(COUNT), shared=True)
    rb.loads("run")
    assert plain(stored(rb)) == plain(stored(original))
    assert rb["demos"].shared and rb["demos"].storage.mapped_from is None


def test_a_subset_of_a_mapped_buffer_outlasts_a_load():
    saved()
    rb = mixed(tr.load("demos", mmap=True).subset([0, 1, 7]))
    rb.loads("run")
    assert serials(rb["demos"]) == [0, 7]
    rb.dumps("run")
    assert serials(tr.load("run")["demos"]) == [0, 7]


def test_placement_is_for_the_writable_members():
    rb = saved()
    loaded = tr.load("run", max_size=2)
    assert (len(loaded["demos"]), serials(loaded["online"])) == (COUNT - 2, [3, 4])
    assert plain(stored(tr.load("run", mmap=True, verify=False))) == plain(stored(rb))


@pytest.mark.parametrize("self_contained", [None, True])
@pytest.mark.parametrize(
    "name",
    [
        "compact",
        "wide",
        "text",
        "list_prioritized",
        "two_dimensions",
        "interleaved",
        "deduplicated",
        "memmap",
        "tensor",
        "noisy_lz4_deduplicated",
        "compressed_list",
        "slice_epochs",
        "n_step",
        "top_k",
        "shared",
    ],
)
def test_any_kind_of_buffer_can_be_the_dataset(name, self_contained):
    kind = kinds.KINDS[name]
    kind.used().dumps("demos")
    rb, fresh = (tr.ReplayBufferEnsemble(tr.load("demos", mmap=True)) for _ in range(2))
    kind.read(rb[0], 5)
    rb.dumps("run", self_contained=self_contained)
    assert bool(checkpoint.contents("run").datasets) != bool(self_contained)
    checkpoint.verify("run")
    fresh.loads("run")
    expected = plain(kind.read(rb[0], 6))
    for resumed in (fresh, tr.load("run")):
        torch.rand(1)
        assert plain(kind.read(resumed[0], 6)) == expected
        assert kind.held(resumed[0]) == kind.held(rb[0])
