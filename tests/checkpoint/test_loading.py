"""Loading: into what, with what of the user's, and what stays as it was."""

import collections
import copy
import dataclasses
import enum

import numpy as np
import pytest
import torch
from tensordict import TensorClass, TensorDict

import tensorreplay as tr
from tensorreplay import CheckpointError, LazyTensorStorage, ReplayBuffer
from tensorreplay.checkpoint import arenas, image
from tests.checkpoint import kills, kinds
from tests.checkpoint.folders import manifest_of, record_of, sign, sizes
from tests.checkpoint.kinds import doubled, plain, steps
from tests.helpers import (
    assert_priorities,
    assert_same,
    buffer,
    every_storage,
    numbered,
    prioritized,
    row,
    rows,
    serials,
)


def ranked(capacity, fill, **kwargs):
    """A buffer in which each row's priority is its number plus one."""
    rb = prioritized(capacity, fill, **kwargs)
    rb.update_priority(torch.arange(len(rb)), [number + 1.0 for number in serials(rb)])
    return rb


@every_storage
@pytest.mark.parametrize(("capacity", "kept"), [(3, range(8, 11)), (20, range(3, 11))])
def test_another_capacity_keeps_the_newest_rows(kind, capacity, kept, tmp_path):
    ranked(8, 11, kind=kind).dumps(tmp_path)
    used = ranked(capacity, 2, kind=kind)
    used.loads(tmp_path)
    for rb in (used, tr.load(tmp_path, max_size=capacity)):
        assert serials(rb) == list(kept) and rb.write_count == 11
        assert_priorities(rb, [number + 1 for number in kept])
        assert rb.add(row(11)) == len(kept) % capacity
        assert rb.sampler.priorities.max() == 11


@every_storage
@pytest.mark.parametrize("saved", ["LazyTensorStorage", "ListStorage"])
def test_another_kind_of_storage(saved, kind, tmp_path):
    ranked(8, 5, kind=saved).dumps(tmp_path)
    rb = prioritized(8, kind=kind)
    rb.loads(tmp_path)
    assert [serials(rb[number]) for number in range(len(rb))] == [0, 1, 2, 3, 4]
    assert_priorities(rb, [1, 2, 3, 4, 5])


@pytest.mark.parametrize(("saved", "into"), [("flat", "deduplicated"), ("compressed", "flat")])
def test_packing_can_change(saved, into, tmp_path):
    kinds.KINDS[saved].used().dumps(tmp_path)
    rb = kinds.KINDS[into].used(1)
    rb.loads(tmp_path)
    assert_same(rb[:], kinds.steps(5, 21))


def test_another_capacity_with_two_dimensions(tmp_path):
    rb = tr.TensorDictReplayBuffer(storage=LazyTensorStorage(8, ndim=2))
    rb.extend(numbered(torch.arange(6) + torch.tensor([[0], [10]])))
    rb.dumps(tmp_path)
    assert serials(tr.load(tmp_path, max_size=4).storage[:]) == [[4, 14], [5, 15]]
    with pytest.raises(CheckpointError, match="ndim=2"):
        buffer().loads(tmp_path)


def test_a_mapped_checkpoint_is_read_only(tmp_path):
    rb = kills.new_buffer(200)
    rb.dumps(tmp_path)
    files, mapped = {p: p.read_bytes() for p in tmp_path.iterdir()}, tr.load(tmp_path, mmap=True)
    assert kinds.plain(mapped.sample(3)) == kinds.plain(rb.sample(3))
    for write in (
        lambda: mapped.extend(kills.rows(0, 2)),
        lambda: mapped.add(kills.rows(0, 1)[0]),
        lambda: mapped.__setitem__(0, mapped[1]),
        lambda: mapped.__setitem__("serial", mapped["serial"] + 1),
        lambda: mapped.load_state_dict(tr.load(tmp_path, max_size=9).state_dict()),
        mapped.empty,
    ):
        with pytest.raises(CheckpointError, match="read-only"):
            write()
    assert mapped.write_count == len(mapped) == 100
    mapped.update_priority(torch.tensor([0]), 5.0)
    mapped[0]["wide"].zero_().add_(3)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    kills.write(rb, 200)
    rb.dumps(tmp_path)  # Its files are gone, and their rows stay mapped.
    assert mapped[99]["wide"][0] == 99
    assert len(copy.deepcopy(mapped).extend(kills.rows(0, 2))) == 2


def test_options_that_cannot_be_honoured(tmp_path):
    buffer(8, 3).dumps(tmp_path)
    for options, message in [
        ({"mmap": True, "max_size": 4}, "takes no max_size"),
        ({"verify": False}, "needs mmap=True"),
        ({"scratch_dir": tmp_path}, "takes a scratch_dir"),
        ({"max_size": 2**41}, "2\\^40"),
    ]:
        with pytest.raises(ValueError, match=message):
            tr.load(tmp_path, **options)
    with pytest.raises(TypeError, match="not saved with transform"):
        tr.load(tmp_path, transform=torch.neg)


def test_a_shared_storage_is_saved_once_and_stays_shared(tmp_path):
    kinds.KINDS["ensemble_one_storage"].used().dumps(tmp_path)
    assert sum(name.endswith("rows_obs.npy") for name in sizes(tmp_path)) == 1
    rb = tr.load(tmp_path)
    assert rb[0].storage is rb[1].storage
    apart = tr.ReplayBufferEnsemble(kinds.prioritized(), kinds.buffer(), sample_from_all=True)
    apart.dumps(tmp_path)
    with pytest.raises(CheckpointError, match="are apart in the checkpoint"):
        rb.loads(tmp_path)


def test_other_buffers_on_the_storage_follow_a_load(tmp_path):
    rb = ranked(8, 3)
    rb.dumps(tmp_path)
    rb.extend(rows(3, 8))
    other = prioritized(storage=rb.storage)
    other.update_priority(torch.tensor([7]), 1e6)
    rb.loads(tmp_path)
    assert set(serials(other.sample(50))) == {0, 1, 2}
    assert_priorities(rb, [1, 2, 3])


def test_each_part_saves_and_loads_alone(tmp_path):
    rb, other = ranked(8, 11), prioritized(8)
    for name in ("storage", "sampler", "writer"):
        getattr(rb, name).dumps(tmp_path / name)
        getattr(other, name).loads(tmp_path / name)
    loose = tr.PrioritizedSampler(8, alpha=0.1, beta=0.1)
    loose.load_state_dict(rb.sampler.state_dict(), keep_settings=False)
    rebuilt = tr.TensorDictReplayBuffer(storage=tr.load(tmp_path / "storage"), sampler=loose)
    early = prioritized(8)
    for name in ("sampler", "storage"):
        getattr(early, name).loads(tmp_path / name)
    batch = rb.sample(8)
    for each in (other, rebuilt, early):
        assert_priorities(each, [9, 10, 11, 4, 5, 6, 7, 8])
        assert_same(each.sample(8), batch, ignore=())
    assert other.write_count == 11


@pytest.mark.parametrize("order", [("storage", "sampler"), ("sampler", "storage")])
@pytest.mark.parametrize("name", ["mix_in", "consuming"])
def test_a_sampler_loads_before_or_after_its_rows(name, order):
    rb, other = kinds.KINDS[name].used(), kinds.KINDS[name].make()
    for part in order:
        getattr(other, part).load_state_dict(getattr(rb, part).state_dict())
    assert kinds.KINDS[name].play(other, 5, 7) == kinds.KINDS[name].play(rb, 5, 7)


def test_state_without_a_place_is_refused(tmp_path):
    ranked(8, 5).dumps(tmp_path)
    rb = buffer(8, 2)
    with pytest.raises(CheckpointError, match=r"priorities.*rb\.storage\.loads"):
        rb.loads(tmp_path)
    assert serials(rb) == [0, 1]
    rb.storage.loads(tmp_path)
    assert serials(rb) == [0, 1, 2, 3, 4]
    rb.dumps(tmp_path)
    other = ranked(8, 7)
    other.loads(tmp_path)
    assert_priorities(other, [1] * 5)


def test_aliases_and_the_global_generator(tmp_path):
    rb, state = buffer(8, 5), torch.get_rng_state()
    for save in (rb.save, rb.dump, rb.dumps):
        save(str(tmp_path))
        other = buffer()
        other.load(str(tmp_path))
        assert serials(other) == serials(rb)
    assert torch.equal(torch.get_rng_state(), state)
    batches = []
    for each in (rb, other, buffer(8, 5)):
        torch.manual_seed(5)
        batches.append(serials(each.sample(20)))
    assert batches[0] == batches[1] == batches[2]


def test_a_save_changes_no_other_random_number():
    drawn = []
    for saves in (False, True):
        torch.manual_seed(3)
        first, second = buffer(8, 8), buffer(8, 8)
        if saves:
            first.state_dict(), second.state_dict()
        assert serials(first.sample(20)) != serials(second.sample(20))
        drawn.append(torch.rand(3).tolist())
    assert drawn[0] == drawn[1]


def test_a_state_dict_is_a_snapshot():
    rb, other = ranked(4, 4), prioritized(4)
    state = rb.state_dict()
    rb.extend(rows(4, 8))
    for _ in range(2):
        other.load_state_dict(state)
        assert serials(other) == [0, 1, 2, 3]
        other.extend(rows(8, 12))


def test_a_users_tensors_are_loaded_in_place(tmp_path):
    data = rows(0, 4)
    rb = ReplayBuffer(storage=tr.TensorStorage(data))
    rb.dumps(tmp_path)
    rb.extend(rows(4, 8))
    rb.loads(tmp_path)
    assert serials(data) == [0, 1, 2, 3]


def test_annealing_resumes(tmp_path):
    def annealed(rb):
        return tr.LinearScheduler(rb.sampler, "beta", final_value=1.0, num_steps=10)

    rb = prioritized(8, 5, beta=0.5)
    schedule = annealed(rb)
    for _ in range(4):
        schedule.step()
    rb.dumps(tmp_path)
    loaded = tr.load(tmp_path)
    resumed = annealed(loaded)
    resumed.load_state_dict(schedule.state_dict())
    schedule.step(), resumed.step()
    assert loaded.sampler.beta == rb.sampler.beta == pytest.approx(0.75)


class Scale(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor))

    def forward(self, batch):
        return batch * self.factor


def test_code_is_asked_for_again(tmp_path):
    rb = ReplayBuffer(storage=LazyTensorStorage(4), transform=Scale(3.0), collate_fn=torch.abs)
    rb.append_transform(torch.neg, invert=True)
    rb.add(torch.tensor(2.0))
    rb.dumps(tmp_path)
    with pytest.raises(CheckpointError, match=r"collate_fn= \(abs\), transform= \(Scale, neg\)"):
        tr.load(tmp_path)
    with pytest.raises(CheckpointError, match="2 transform"):
        tr.load(tmp_path, transform=Scale(), collate_fn=torch.abs)
    loaded = tr.load(tmp_path, transform=[Scale(), torch.neg], collate_fn=torch.abs)
    loaded.add(torch.tensor(5.0))
    assert loaded.storage[:].tolist() == [-2, -5] and loaded[:].tolist() == [6, 15]


def test_each_member_gets_its_own_code(tmp_path):
    members = [buffer(8, 3, transform=transform) for transform in (kinds.doubled, TensorDict.clone)]
    tr.ReplayBufferEnsemble(*members).dumps(tmp_path)
    with pytest.raises(CheckpointError, match=r"member0_transform=.*member1_transform="):
        tr.load(tmp_path, transform=kinds.doubled)
    rb = tr.load(tmp_path, member0_transform=kinds.doubled, member1_transform=TensorDict.clone)
    assert [member.transform[0] for member in (rb[0], rb[1])] == [kinds.doubled, TensorDict.clone]


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage", "ListStorage"])
@pytest.mark.parametrize("capacity", [8, 5])
def test_a_load_that_fails_at_the_last_moment_changes_nothing(
    kind, capacity, tmp_path, monkeypatch
):
    monkeypatch.setattr(arenas, "_BACKUP_BYTES", 0)
    monkeypatch.setattr(arenas, "_ALWAYS_BACKED_UP", 60)
    ranked(8, 13, kind=kind).append_transform(Scale()).dumps(tmp_path)
    rb, twin = (ranked(capacity, 4, kind=kind, generator=torch.Generator()) for _ in range(2))
    with pytest.raises(CheckpointError, match="state of a Scale transform"):
        rb.loads(tmp_path)
    assert rb.add(row(4)) == twin.add(row(4))
    assert kinds.plain(kinds.stored(rb)) == kinds.plain(kinds.stored(twin))
    assert_same(rb.sample(9), twin.sample(9), ignore=())
    rb.append_transform(Scale()).loads(tmp_path)
    assert sorted(rb.sampler.priorities.tolist()) == list(range(14 - capacity, 14))


class Step(TensorClass):
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED")


@dataclasses.dataclass
class Note:
    text: str


def test_a_users_types_are_asked_for(tmp_path):
    rb = ReplayBuffer(storage=LazyTensorStorage(4))
    rb.extend(Step(torch.arange(3), batch_size=[3]))
    rb.dumps(tmp_path)
    with pytest.raises(CheckpointError, match=r"types=\[Step\]"):
        tr.load(tmp_path)
    assert tr.load(tmp_path, types=[Step])[:].x.tolist() == [0, 1, 2]
    assert tr.checkpoint.contents(tmp_path).storages["storage"][:]["x"].tolist() == [0, 1, 2]


def test_objects_need_no_pickle(tmp_path):
    values = [
        *(None, True, 2**80, float("inf"), 1j, "\ud800", b"\0", bytearray(b"x"), range(3), {1, 2}),
        *((1, [2]), {(1, 2): {"part": 0}}, collections.OrderedDict(a=1), collections.deque([1], 3)),
        *(np.float32(2), np.array([["a", "bc"]]), np.array([None, 1]), np.zeros((0, 2))),
        *(torch.ones(2, 3).T.bfloat16(), torch.tensor(1j).conj(), torch.int8, torch.Size([2])),
        *(TensorDict(a=torch.zeros(2), b="text"), Pair(1, 2), Colour.RED, Note("x")),
    ]
    rb = ReplayBuffer()
    for value in values:
        rb.add([value])
    rb.dumps(tmp_path)
    assert repr(tr.load(tmp_path, types=[Pair, Colour, Note]).storage[:]) == repr(rb.storage[:])


class Opaque:
    woken = 0

    def __reduce__(self):
        return _wake, ()


def _wake():
    Opaque.woken += 1
    return Opaque()


def test_nothing_is_unpickled_unless_asked(tmp_path):
    rb = ReplayBuffer()
    rb.add(Opaque())
    with pytest.raises(CheckpointError, match=r"Opaque.*allow_pickle=True"):
        rb.dumps(tmp_path)
    rb.dumps(tmp_path, allow_pickle=True)
    for load in (tr.load, rb.loads):
        with pytest.raises(CheckpointError, match="allow_pickle=True"):
            load(tmp_path)
    assert tr.checkpoint.contents(tmp_path).storages["storage"][0] is None and Opaque.woken == 0
    assert type(tr.load(tmp_path, allow_pickle=True)[0]) is Opaque


def test_a_later_release_can_translate_names(tmp_path, monkeypatch):
    ranked(8, 5).dumps(tmp_path)
    manifest = manifest_of(tmp_path)
    assert "tensorreplay." not in str(manifest), "it names a module"
    record_of(manifest, "storage")["class"] = "OldStorage"
    sign(tmp_path, manifest)

    def rename(parts, arrays):
        for record in parts:
            record["class"] = record["class"].replace("OldStorage", "LazyTensorStorage")

    monkeypatch.setitem(image.STEPS, image.VERSION, rename)
    monkeypatch.setattr(image, "VERSION", image.VERSION + 1)
    assert_priorities(tr.load(tmp_path), [1, 2, 3, 4, 5])
    assert tr.checkpoint.contents(tmp_path).version == image.VERSION - 1


def test_between_devices(accelerator, tmp_path):
    rb = ranked(8, 11, storage=LazyTensorStorage(8, device=accelerator.device))
    rb.dumps(tmp_path)
    batch = rb.sample(4)
    assert_same(tr.load(tmp_path).sample(4), batch, ignore=())
    on_cpu = tr.load(tmp_path, device="cpu")
    assert serials(on_cpu) == serials(rb) and on_cpu[:].device.type == "cpu"


def test_deduplicated_rows_in_any_order_load_at_another_size(tmp_path):
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(8, deduplicate={"obs": 2}))
    rb.extend(steps(0, 4))
    rb[2] = steps(11, 12)[0]
    rb.dumps(tmp_path)
    assert plain(tr.load(tmp_path, max_size=16)[:]) == plain(rb[:])


def test_prefetched_slices_are_saved(tmp_path):
    parts = {"storage": tr.LazyTensorStorage(16), "sampler": tr.SliceSampler(slice_len=2)}
    rb = tr.TensorDictReplayBuffer(**parts, batch_size=4, prefetch=2, transform=doubled)
    rb.extend(steps(0, 10))
    rb.sample()
    rb.dumps(tmp_path)
    loaded = tr.load(tmp_path, transform=doubled)
    assert [plain(loaded.sample()) for _ in range(4)] == [plain(rb.sample()) for _ in range(4)]


def test_a_background_save_follows_the_callers_stream(accelerator, tmp_path):
    rb = tr.ReplayBuffer(storage=LazyTensorStorage(4, device=accelerator.device))
    rows = torch.arange(4.0, device=accelerator.device)
    with accelerator.counting() as counts, torch.Stream(accelerator.device):
        rb.extend(rows)
        rb.dumps(tmp_path, background=True).result()
    assert not counts.races and tr.load(tmp_path)[:].tolist() == [0, 1, 2, 3]
