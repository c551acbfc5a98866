"""Users' subclasses, checkpointers and hooks, written as for TorchRL."""

import pytest
import torch

import tensorreplay as tr
from tensorreplay import CheckpointError, LazyTensorStorage, ReplayBuffer
from tests.checkpoint import kills, kinds
from tests.checkpoint.folders import bytes_written
from tests.helpers import assert_priorities, assert_same, buffer, prioritized, rows, serials


class Cycling(tr.Sampler):
    def __init__(self):
        self.next = 0

    def sample(self, storage, batch_size):
        self.next += batch_size
        return torch.arange(self.next - batch_size, self.next) % len(storage), {}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state_dict):
        self.next = state_dict["next"]


class CyclingInFiles(Cycling):
    def state_dict(self):
        raise NotImplementedError

    def dumps(self, path):
        (path / "inner").mkdir()
        (path / "inner" / "next").write_text(str(self.next))

    def loads(self, path):
        self.next = int((path / "inner" / "next").read_text())


@pytest.mark.parametrize("sampler", [Cycling, CyclingInFiles])
def test_a_sampler_saves_itself(sampler, tmp_path):
    rb = buffer(8, 8, sampler=sampler())
    for _ in range(3):
        rb.sample(1)
        rb.dumps(tmp_path)
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) <= 1
    with pytest.raises(CheckpointError, match=rf"sampler= \({sampler.__name__}\)"):
        tr.load(tmp_path)
    with pytest.raises(CheckpointError, match="saved its own state"):
        buffer().loads(tmp_path)
    other = buffer(sampler=sampler())
    other.loads(tmp_path)
    for each in (other, tr.load(tmp_path, sampler=sampler()), tr.load(tmp_path, sampler=sampler)):
        assert serials(each.sample(2)) == [3, 4]


def test_a_users_files_are_checked_too(tmp_path):
    buffer(8, 8, sampler=CyclingInFiles()).dumps(tmp_path)
    next(tmp_path.rglob("next")).write_text("7")
    with pytest.raises(CheckpointError, match="next is damaged"):
        tr.checkpoint.verify(tmp_path)


class Extended:
    """Adds to what its base class saves."""

    extra = 0

    def state_dict(self):
        return {**super().state_dict(), "extra": self.extra}

    def load_state_dict(self, state_dict):
        self.extra = state_dict.pop("extra")
        super().load_state_dict(state_dict)


def test_subclasses_that_call_ours(tmp_path):
    bases = tr.TensorDictReplayBuffer, LazyTensorStorage, tr.PrioritizedSampler, tr.RoundRobinWriter
    Buffer, Storage, Sampler, Writer = (type(f"My{b.__name__}", (Extended, b), {}) for b in bases)

    def make():
        return Buffer(storage=Storage(4000), sampler=Sampler(4000, 1, 1), writer=Writer())

    rb, by_folder, by_state = make(), make(), make()
    rb.update_priority(rb.extend(rows(0, 4000)), torch.arange(4000.0))
    rb.extra, rb.storage.extra, rb.sampler.extra, rb.writer.extra = 1, 2, 3, 4
    assert bytes_written(rb.dumps, tmp_path) < 1.3 * rb.storage.nbytes
    by_folder.loads(tmp_path)
    by_state.load_state_dict(rb.state_dict())
    batch = rb.sample(5)
    for each in (by_folder, by_state):
        assert [p.extra for p in (each, each.storage, each.sampler, each.writer)] == [1, 2, 3, 4]
        assert_same(each.sample(5), batch, ignore=())
    with pytest.raises(CheckpointError, match="your class MyTensorDictReplayBuffer"):
        tr.load(tmp_path)


class InADict(tr.Storage):
    def __init__(self, max_size):
        super().__init__(max_size)
        self.rows = {}

    def set(self, cursor, data, *, set_cursor=True):
        self.rows.update(zip(cursor.tolist(), data, strict=True))

    def get(self, index):
        return [self.rows[place] for place in index.tolist()]

    def __len__(self):
        return len(self.rows)


class InASavedDict(InADict):
    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state_dict):
        self.rows = {}
        self.set(torch.tensor(list(state_dict["rows"])), state_dict["rows"].values())


def test_a_storage_that_keeps_its_own_rows(tmp_path):
    def make(storage):
        return tr.PrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, collate_fn=list)

    rb = make(InADict(3))
    rb.extend(list("ab"))
    with pytest.raises(CheckpointError, match="InADict keeps its rows itself"):
        rb.dumps(tmp_path)
    rb = make(InASavedDict(3))
    rb.extend(list("abcd"))
    rb.update_priority(torch.arange(3), [4.0, 2.0, 3.0])
    rb.dumps(tmp_path)
    other = tr.load(tmp_path, storage=InASavedDict(3), collate_fn=list)
    assert_priorities(other, [4, 2, 3])
    assert other.sample(9) == rb.sample(9) and other.extend(["e"]).tolist() == [1]
    with pytest.raises(CheckpointError, match="max_size 3"):
        make(InASavedDict(5)).loads(tmp_path)


def hooked(save=None, load=None, capacity=8):
    rb = prioritized(capacity)
    if save is not None:
        rb.register_save_hook(save)
    if load is not None:
        rb.register_load_hook(load)
    return rb


def test_hooks_change_what_is_saved(tmp_path):
    def shrink(data, path):
        assert path == tmp_path
        return {"numbers": data["serial"].to(torch.uint8)}

    def grow(data, out):
        return rows(0, 20)[data["numbers"].long()]

    rb = hooked(shrink, grow)
    rb.update_priority(rb.extend(rows(0, 11))[3:], torch.arange(3.0, 11))
    rb.dumps(tmp_path)
    assert not list(tmp_path.glob("*obs*"))
    for capacity, kept in ((8, [8, 9, 10, 3, 4, 5, 6, 7]), (2, [9, 10])):
        other = hooked(load=grow, capacity=capacity)
        other.loads(tmp_path)
        assert serials(other) == kept
        assert_priorities(other, kept)
    with pytest.raises(CheckpointError, match="saved with load hooks"):
        tr.load(tmp_path)
    with pytest.raises(CheckpointError, match="has to undo"):
        hooked(load=lambda data, out: data).loads(tmp_path)


def test_a_save_hook_alone(tmp_path):
    seen = []
    for hook, expected in (
        (lambda data, path: seen.append(len(data)) or data, [0, 1, 2]),
        (lambda data, path: data.apply(torch.zeros_like), [0, 0, 0]),
        (lambda data, path: data.set("serial", data["serial"] * 5), [0, 5, 10]),
    ):
        rb = hooked(hook)
        rb.extend(rows(0, 3))
        rb.dumps(tmp_path)
        assert tr.load(tmp_path)["serial"].tolist() == expected and serials(rb) == [0, 1, 2]
    assert seen == [3]


def test_what_a_hook_leaves_out_never_reaches_the_disk(tmp_path):
    rb = kills.new_buffer(5000).share()
    rb.register_save_hook(lambda data, path: data.exclude("wide"))
    assert bytes_written(rb.dumps, tmp_path) < 200_000


class Beside(tr.TensorStorageCheckpointer):
    def dumps(self, storage, path):
        super().dumps(storage, path)
        torch.save(storage[:]["serial"].clone(), path / "serial.pt")

    def loads(self, storage, path):
        super().loads(storage, path)
        self.found = torch.load(path / "serial.pt").tolist()


def test_a_users_checkpointer(tmp_path):
    buffer(8, 3, checkpointer=Beside()).dumps(tmp_path / "buffer")
    Beside().dumps(buffer(8, 3).storage, tmp_path / "storage")
    rb, storage, direct = buffer(checkpointer=Beside()), LazyTensorStorage(8), Beside()
    rb.loads(tmp_path / "buffer")
    direct.loads(storage, tmp_path / "storage")
    assert serials(rb) == rb.storage.checkpointer.found == direct.found == serials(storage[:])
    with pytest.raises(CheckpointError, match="checkpointer of yours"):
        tr.load(tmp_path / "buffer")


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("way", ["flat", "nested", "hooks"])
def test_compact_checkpoints_lose_nothing(way, ndim, tmp_path):
    def make():
        return tr.TensorDictReplayBuffer(storage=LazyTensorStorage(60, ndim=ndim))

    def write(start, stop):
        data = torch.stack([kinds.steps(start + lane, stop + lane) for lane in (0, 102)])
        for key in ("obs", ("next", "obs")):
            data[key] = data[key].repeat(1, 1, 1, 500)
        for each in (rb, plain):
            each.extend(data if ndim == 2 else data[0])

    rb, plain = make(), make()
    if way == "hooks":
        rb.register_save_hook(tr.TED2Flat())
        rb.register_load_hook(tr.Flat2TED())
    else:
        kind = tr.FlatStorageCheckpointer if way == "flat" else tr.NestedStorageCheckpointer
        rb.storage.checkpointer = kind()
    write(0, 73)
    assert bytes_written(rb.dumps, tmp_path / "a") < 0.7 * bytes_written(
        plain.dumps, tmp_path / "b"
    )
    write(73, 76)
    rb.dumps(tmp_path / "a", background=True).result()
    rb.loads(tmp_path / "a")
    assert bytes_written(tr.load(tmp_path / "a").dumps, tmp_path / "a") < 20_000
    for each in (rb, tr.load(tmp_path / "a"), tr.load(tmp_path / "a", mmap=True)):
        assert_same(each[:], plain[:])


def test_the_hdf5_checkpointer_saves_in_the_one_format(tmp_path):
    with pytest.warns(UserWarning, match="no HDF5 file"):
        checkpointer = tr.H5StorageCheckpointer()
    rb = ReplayBuffer(storage=tr.LazyTensorStorage(8), checkpointer=checkpointer)
    rb.register_save_hook(tr.H5Split())
    rb.register_load_hook(tr.H5Combine())
    rb.extend(rows(0, 5))
    expected = rb[:].clone()
    rb.dumps(tmp_path / "a")
    rb.extend(rows(5, 7))
    rb.loads(tmp_path / "a")
    assert_same(rb[:], expected)


def test_what_is_refused():
    with pytest.raises(NotImplementedError, match="FlatStorageCheckpointer"):
        tr.H5StorageCheckpointer(checkpoint_file="other.h5")
    with pytest.raises(NotImplementedError, match="only as a hook"):
        tr.TED2Flat()(rows(0, 2))
    with pytest.raises(NotImplementedError, match="need a tensor storage"):
        ReplayBuffer().register_save_hook(tr.TED2Flat())
    with pytest.raises(TypeError, match="StorageCheckpointerBase"):
        ReplayBuffer(checkpointer="flat")
    with pytest.raises(TypeError, match="callable"):
        buffer().register_load_hook(None)
