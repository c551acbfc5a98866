"""Folders that TorchRL's `dumps` wrote."""

import json
import warnings

import pytest
import torch
import torchrl.data as theirs
from tensordict import NonTensorStack, TensorDict, lazy_stack

import tensorreplay as tr
from tensorreplay import DatasetError, DatasetWarning, load
from tests.datasets.tables import found, table
from tests.helpers import assert_priorities, assert_same, buffer, prioritized, rows, serials

pytestmark = pytest.mark.filterwarnings("error::tensorreplay.DatasetWarning")


def dumped(rb, tmp_path):
    rb.dumps(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage"])
@pytest.mark.parametrize("fill", [5, 8, 11])
def test_rows_cursor_and_priorities_carry_on(tmp_path, kind, fill):
    old = prioritized(8, 5, kind=kind, lib=theirs, alpha=0.5, beta=0.3, batch_size=2)
    for number in range(5, fill):
        old.extend(rows(number, number + 1))
    old.update_priority(torch.tensor([0]), 50.0)
    priorities = torch.arange(len(old)) + 1.0
    old.update_priority(torch.arange(len(old)), priorities)
    path, given = dumped(old, tmp_path), prioritized(8, 3)
    given.loads(path)
    mapped = load(path, mmap=True)
    for new in (load(path), tr.import_dataset(path), given, mapped):
        assert serials(new) == serials(old[:])
        assert_priorities(new, priorities.tolist())
        assert (new.sampler.alpha, new.sampler.beta, new.batch_size) == (0.5, 0.3, 2)
        assert (new.write_count, new.sampler.default_priority) == (fill, 50)
        if new is not mapped:
            assert new.extend(rows(99, 100)).tolist() == [fill % 8]
        assert new.sample()["priority_weight"].shape == (2,)


@pytest.mark.parametrize("capacity", [2, 6, 20])
def test_another_capacity_keeps_the_newest(tmp_path, capacity):
    old = prioritized(8, 8, lib=theirs)
    old.extend(rows(8, 11))
    old.update_priority(torch.arange(8), old[:]["serial"].float())
    new = prioritized(capacity)
    new.loads(dumped(old, tmp_path))
    assert serials(new) == list(range(3, 11))[-capacity:]
    assert_priorities(new, serials(new))


@pytest.mark.parametrize("steps", [4, 6, 8])
@pytest.mark.parametrize("ndim", [1, 2])
def test_rows_with_two_batch_dimensions(tmp_path, steps, ndim):
    old = theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(6 * ndim, ndim=ndim))
    for time in range(0, steps, 2):
        old.extend(rows(2 * time, 2 * time + 4).reshape(2, 2))
    new = load(dumped(old, tmp_path))
    assert (new.storage.ndim, len(new), new.writer._cursor) == (ndim, len(old), steps % 6)
    assert torch.equal(new[:]["serial"], old[:]["serial"])


def test_odd_keys_and_leaves(tmp_path):
    data = rows(0, 3, half=torch.ones(3, dtype=torch.bfloat16), text=NonTensorStack(*"abc"))
    data.update({"a/b": torch.ones(3), "type": torch.ones(3, 0), "é %": torch.ones(3)})
    agents = [TensorDict(x=torch.randn(3, width), batch_size=[3]) for width in (1, 2)]
    data["agents"] = lazy_stack(agents, 1)
    old = theirs.ReplayBuffer(storage=theirs.LazyTensorStorage(5))
    old.extend(data)
    for mmap in (False, True):
        new = load(dumped(old, tmp_path), mmap=mmap)[:]
        assert_same(new, data, ignore=("agents", "text"))
        assert list(new["text"]) == list("abc")
        assert torch.equal(new["agents"][:, 1]["x"], agents[1]["x"])


def test_tensors_and_pytrees(tmp_path):
    values = torch.randn(3, 2)
    for number, data in enumerate([values, {"a.b": values, "c": (values[:, 0], {"d": values})}]):
        old = theirs.ReplayBuffer(storage=theirs.LazyTensorStorage(5))
        old.extend(data)
        old.dumps(tmp_path / str(number))
        torch.testing.assert_close(load(tmp_path / str(number))[:], data)


def test_an_ensemble(tmp_path):
    members = [prioritized(8, 4, lib=theirs), buffer(4, 3, lib=theirs), buffer(4, lib=theirs)]
    members[0].update_priority(torch.arange(4), torch.arange(4.0) + 1)
    path = dumped(theirs.ReplayBufferEnsemble(*members), tmp_path)
    given = tr.ReplayBufferEnsemble(prioritized(8), buffer(4), buffer(4, 2))
    given.loads(path)
    with pytest.warns(DatasetWarning, match="drawn evenly|empty storage's capacity"):
        built = load(path)
    for new in (given, built):
        assert [serials(new[i]) for i in range(3)] == [[0, 1, 2, 3], [0, 1, 2], []]
        assert_priorities(new[0], [1, 2, 3, 4])
    with pytest.raises(DatasetError, match="an ensemble of 3, but this is one buffer"):
        buffer().loads(path)


def test_a_max_value_writer_and_a_generator(tmp_path):
    generator = torch.Generator().manual_seed(3)
    writer = theirs.TensorDictMaxValueWriter(rank_key="serial")
    old = buffer(3, 5, lib=theirs, writer=writer, generator=generator)
    new = load(dumped(old, tmp_path))
    assert serials(new) == serials(old[:])
    assert new.add(rows(1, 2)[0]) is None
    assert torch.equal(new._rng.get_state(), generator.get_state())


checkpointers = pytest.mark.parametrize(
    "checkpointer", [f"{name}StorageCheckpointer" for name in ("Flat", "Nested", "H5")]
)


@checkpointers
@pytest.mark.parametrize("capacity", [9, 13, 20])
def test_checkpointers_that_save_no_next_entries(tmp_path, checkpointer, capacity):
    steps = tr.import_dataset(table())[:].exclude("index")
    old = theirs.TensorDictReplayBuffer(
        storage=theirs.LazyTensorStorage(capacity), checkpointer=getattr(theirs, checkpointer)()
    )
    for piece in steps.split(5):
        old.extend(piece)
    path = dumped(old, tmp_path)
    assert found(load(path)) == found(old)
    assert load(path).writer._cursor == 13 % capacity
    with pytest.raises(DatasetError, match="cannot be mapped"):
        load(path, mmap=True)


@checkpointers
@pytest.mark.parametrize("capacity", [16, 24, 30])
def test_checkpointers_with_two_environments(tmp_path, checkpointer, capacity):
    episodes = [(5, True), (3, False), (4, False), (2, True), (10, False)]
    steps = tr.import_dataset(table(episodes))[:].exclude("index").reshape(2, 12)
    old = theirs.TensorDictReplayBuffer(
        storage=theirs.LazyTensorStorage(capacity, ndim=2),
        checkpointer=getattr(theirs, checkpointer)(),
    )
    for piece in steps.split(4, 1):
        old.extend(piece)
    assert_same(load(dumped(old, tmp_path))[:], old[:])


def test_pickles_are_refused(tmp_path):
    old = buffer(lib=theirs)
    old.extend(rows(0, 2, tags=NonTensorStack({1}, {2})))
    path = dumped(old, tmp_path)
    with pytest.raises(DatasetError, match=r"tags holds pickled objects.*exclude=\['tags'\]"):
        load(path)
    assert_same(tr.import_dataset(path, exclude="tags")[:], rows(0, 2))
    with pytest.raises(DatasetError, match="only takes exclude"):
        tr.import_dataset(path, exclude="tags", max_episode_steps=5)


def test_options_of_load(tmp_path):
    path = dumped(prioritized(8, 6, lib=theirs), tmp_path)
    new = load(
        path,
        max_size=4,
        scratch_dir=tmp_path / "scratch",
        transform=lambda x: x.set("a", x["serial"]),
    )
    assert new[:]["a"].tolist() == [2, 3, 4, 5] and any((tmp_path / "scratch").iterdir())
    with pytest.raises(TypeError, match="takes no sampler"):
        load(path, sampler=tr.RandomSampler())


def test_priorities_of_several_environments(tmp_path):
    old = prioritized(lib=theirs, storage=theirs.LazyTensorStorage(12, ndim=2))
    old.extend(rows(0, 8).reshape(2, 4))
    old.update_priority(torch.tensor([[3, 0], [1, 1]]), torch.tensor([5.0, 7.0]))
    new = load(dumped(old, tmp_path))
    assert new.sampler.priorities.flatten().tolist() == pytest.approx([1, 1, 1, 7, 1, 1, 5, 1])


def test_a_storage_saved_alone(tmp_path):
    old = theirs.ReplayBuffer(storage=theirs.LazyTensorStorage(20, ndim=2))
    old.extend(rows(0, 6).reshape(2, 3))
    old.storage.dumps(tmp_path)
    new = tr.LazyTensorStorage(20, ndim=2)
    new.loads(tmp_path)
    assert_same(new[:], old.storage[:])
    with pytest.warns(DatasetWarning, match="ndim=1, which is assumed"):
        load(tmp_path)


def test_members_that_share_a_storage(tmp_path):
    def ensemble(lib):
        storage = lib.LazyTensorStorage(4)
        members = [prioritized(lib=lib, storage=storage) for _ in range(2)]
        return lib.ReplayBufferEnsemble(*members), members

    (old, members), (new, _) = ensemble(theirs), ensemble(tr)
    members[0].extend(rows(0, 3))
    for number, member in enumerate(members):
        member.update_priority(torch.arange(3), torch.arange(3.0) + 2 + number)
    new.loads(dumped(old, tmp_path))
    assert serials(new[1]) == [0, 1, 2]
    assert_priorities(new[0], [2, 3, 4])
    assert_priorities(new[1], [3, 4, 5])


def test_an_import_is_saved_and_shared_like_any_buffer(tmp_path):
    new = tr.import_dataset(dumped(prioritized(8, 5, lib=theirs), tmp_path))
    new.share().extend(rows(5, 10))
    new.dumps(tmp_path / "ours")
    assert serials(load(tmp_path / "ours")) == [8, 9, *range(2, 8)]


def test_damage_names_the_file_and_changes_nothing(tmp_path):
    path, new = dumped(prioritized(8, 8, lib=theirs), tmp_path), prioritized(8, 2)
    unread = ("prefetch.pkl", "mintree.memmap")
    for file in [file for file in path.rglob("*.*") if file.name not in unread]:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(DatasetError, match=file.name):
            new.loads(path)
        file.write_bytes(whole)
    meta = path / "storage" / "meta.json"
    described = json.loads(meta.read_text())
    described["obs"]["shape"] = [8, 2**40]
    meta.write_text(json.dumps(described))
    with pytest.raises(DatasetError, match="cut short"):
        new.loads(path)
    assert serials(new) == [0, 1]


def places_in(node):
    """Yield each container in parsed JSON with each of its keys."""
    if isinstance(node, (dict, list)):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places_in(node[key])


def test_any_wrong_value_in_a_description_is_read_or_refused(tmp_path):
    warnings.simplefilter("ignore")
    generator = torch.Generator().manual_seed(0)
    path = dumped(prioritized(8, 11, lib=theirs, generator=generator), tmp_path)
    for file in sorted(path.rglob("*.json")):
        whole = file.read_text()
        for number in range(len(list(places_in(json.loads(whole))))):
            for wrong in (None, -1, 0, 2**62, "../x", []):
                described = json.loads(whole)
                node, key = list(places_in(described))[number]
                node[key] = wrong
                file.write_text(json.dumps(described))
                new = prioritized(8, 2)
                try:
                    new.loads(path)
                except (DatasetError, tr.SchemaError):
                    assert serials(new) == [0, 1], (file, key, wrong)
                else:
                    new.sampler.priority_index.check()
        file.write_text(whole)


def test_rows_that_do_not_fit_change_nothing(tmp_path):
    new = buffer()
    new.extend(rows(0, 2, extra=torch.ones(2)))
    with pytest.raises(tr.SchemaError, match="extra"):
        new.loads(dumped(buffer(8, 3, lib=theirs), tmp_path))
    assert serials(new) == [0, 1]


def test_a_refusal_by_a_later_member_or_row_changes_nothing(tmp_path):
    def members(lib, **options):
        storages = (lib.LazyTensorStorage(8), lib.LazyTensorStorage(8, **options))
        return [
            lib.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=each)
            for each in storages
        ]

    old, new = members(theirs), members(tr, dtypes={"x": torch.uint8})
    for saved, live in zip(old, new, strict=True):
        saved.extend(TensorDict(x=torch.tensor([1, 2, 300]), batch_size=[3]))
        live.update_priority(live.extend(TensorDict(x=torch.arange(5), batch_size=[5])), 4.0)
    with pytest.raises(tr.SchemaError):
        tr.ReplayBufferEnsemble(*new).loads(dumped(theirs.ReplayBufferEnsemble(*old), tmp_path))
    for live in new:
        assert live.add(TensorDict(x=5)) == live.write_count - 1 == 5
        assert live["x"].tolist() == list(range(6))
        assert_priorities(live, [4.0] * 6)


@pytest.mark.parametrize("lazy", [False, True])
def test_names_of_dimensions(tmp_path, lazy):
    data = TensorDict(x=torch.zeros(6, 2), batch_size=[6, 2], names=[None, "time"])
    data["team"] = TensorDict(y=torch.ones(6, 2, 3), batch_size=[6, 2, 3])
    data["team"].names = [None, "time", "agent"]
    if lazy:
        data["team"] = lazy_stack(data["team"].unbind(2), 2, stack_dim_name="agent")
    old = theirs.ReplayBuffer(storage=theirs.TensorStorage(data))
    for mmap in (False, True):
        new = load(dumped(old, tmp_path), mmap=mmap)[:]
        assert (new.names, new["team"].names) == (old[:].names, old[:]["team"].names)


@pytest.mark.parametrize("form", ["default", "pytree", "Flat", "Nested"])
def test_an_excluded_array_need_not_be_there(tmp_path, form):
    steps = tr.import_dataset(table() | {"extra": torch.ones(13)})[:].exclude("index")
    checkpointer = getattr(theirs, f"{form}StorageCheckpointer", lambda: None)()
    old = theirs.ReplayBuffer(storage=theirs.LazyTensorStorage(13), checkpointer=checkpointer)
    old.extend(steps.to_dict() if form == "pytree" else steps)
    path = dumped(old, tmp_path)
    (path / "storage/extra.memmap").unlink()
    with pytest.raises(DatasetError, match="extra"):
        tr.import_dataset(path)
    assert torch.equal(tr.import_dataset(path, exclude="extra")[:]["action"], steps["action"])
