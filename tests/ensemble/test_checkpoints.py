"""An ensemble that is saved and loaded goes on with the same batches."""

import copy
import pickle

import pytest
import torch

import tensorreplay
from tensorreplay import (
    CheckpointError,
    OfflineToOnlineReplayBuffer,
    ReplayBufferEnsemble,
    SamplerEnsemble,
    StorageEnsemble,
)
from tests.ensemble.members import counts_of, member, members, weighted
from tests.helpers import assert_same, rows


def uneven():
    return [weighted(0, [1.0, 2.0]), weighted(1, [3.0, 1.0, 2.0], extra={"a": ()})]


def changed():
    rb = ReplayBufferEnsemble(*uneven(), names=["a", "b"], mix="exact", p=[1, 2])
    rb.add_member(member(2), name="c", weight=4)
    rb.remove_member("a")
    return rb


def from_parts():
    parts = members(2)
    return ReplayBufferEnsemble(
        storages=StorageEnsemble(*(part.storage for part in parts)),
        samplers=SamplerEnsemble(*(part.sampler for part in parts), p=[1, 3], mix="exact"),
    )


def annealed():
    rb = OfflineToOnlineReplayBuffer(member(0), online_capacity=4, offline_fraction=0.8)
    rb.extend(rows(100, 103))
    rb.anneal(1, 2)
    return rb


KINDS = {
    "parts": lambda: ReplayBufferEnsemble(*members(3), p=[1, 2, 3], num_buffer_sampled=2),
    "dense": lambda: ReplayBufferEnsemble(*uneven(), sample_from_all=True, dense=True),
    "remainders": lambda: ReplayBufferEnsemble(*members(3), mix="exact", p=[1, 2, 4]),
    "size": lambda: ReplayBufferEnsemble(*uneven(), mix="exact", p="size", temperature=3),
    "schedule": lambda: ReplayBufferEnsemble(
        *members(2), mix="exact", schedule=[(0, [1, 0]), (9, [0, 1])]
    ),
    "priority": lambda: ReplayBufferEnsemble(*uneven(), mix="priority"),
    "epoch": lambda: ReplayBufferEnsemble(*members(3), mix="epoch"),
    "nested": lambda: ReplayBufferEnsemble(
        member(2), ReplayBufferEnsemble(*uneven(), mix="priority"), mix="exact", p=[1, 2]
    ),
    "generator": lambda: ReplayBufferEnsemble(
        *members(2), mix="exact", generator=torch.Generator().manual_seed(1)
    ),
    "prefetch": lambda: ReplayBufferEnsemble(*members(3), mix="exact", batch_size=4, prefetch=2),
    "changed": changed,
    "from parts": from_parts,
    "offline to online": annealed,
}


def train(rb, steps):
    batches = []
    for _ in range(steps):
        batches.append(rb.sample(4))
        rb.update_priority(batches[-1], batches[-1]["serial"] % 3 + 0.5 * len(batches))
    return batches


def by_load(rb, make, path):
    rb.dumps(path)
    return lambda: tensorreplay.load(path)


def by_loads(rb, make, path):
    rb.dumps(path)
    return lambda: (other := make(), other.loads(path))[0]


def by_state_dict(rb, make, path):
    state = rb.state_dict()
    return lambda: (other := make(), other.load_state_dict(state))[0]


def by_pickle(rb, make, path):
    saved, random = pickle.dumps(rb), torch.get_rng_state()
    return lambda: (torch.set_rng_state(random), pickle.loads(saved))[1]


@pytest.mark.parametrize("save", [by_load, by_loads, by_state_dict, by_pickle])
@pytest.mark.parametrize("kind", KINDS)
def test_save_continue_restore_continue(kind, save, tmp_path):
    rb = KINDS[kind]()
    train(rb, 2)
    restore = save(rb, KINDS[kind], tmp_path / "saved")
    expected = train(rb, 5)
    restored = restore()
    for ours, theirs in zip(train(restored, 5), expected, strict=True):
        assert_same(ours, theirs, ignore=())
    assert type(restored) is type(rb)
    assert restored.member_stats() == rb.member_stats()


def test_a_loaded_ensemble_goes_on_with_ids_annealing_and_settings(tmp_path):
    changed().dumps(tmp_path / "changed")
    assert tensorreplay.load(tmp_path / "changed").add_member(member(3)) == 3
    annealed().dumps(tmp_path / "annealed")
    loaded = tensorreplay.load(tmp_path / "annealed")
    loaded.anneal(3, 4)
    assert loaded.offline_fraction == pytest.approx(0.2)
    rb = ReplayBufferEnsemble(*members(2), routing_key="to")
    rb.sampler.num_buffer_sampled = 3
    rb.dumps(tmp_path / "set")
    loaded = tensorreplay.load(tmp_path / "set")
    assert (loaded.sample(6).shape, loaded.routing_key) == ((3, 2), "to")


class Shift(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.register_buffer("by", torch.tensor(by))

    def forward(self, td):
        return td.set("shift", self.by.expand(td.shape))


def test_per_member_transforms_are_given_again_and_get_their_state_back(tmp_path):
    rb = ReplayBufferEnsemble(*members(2), mix="exact", transforms=[Shift(1), Shift(2)])
    rb.dumps(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="transforms"):
        tensorreplay.load(tmp_path / "saved")
    loaded = tensorreplay.load(tmp_path / "saved", transforms=[Shift(0), Shift(0)])
    assert loaded.sample(2)["shift"].tolist() == [1, 2]


@pytest.mark.parametrize("names", [["b", "c"], ["a"], ["a", "b", "c"]], ids=str)
def test_other_members_are_refused_and_nothing_changes(names):
    state = ReplayBufferEnsemble(member(5), member(6), names=["a", "b"], p=[1, 9]).state_dict()
    rb = ReplayBufferEnsemble(*members(len(names)), names=names, mix="exact")
    with pytest.raises(CheckpointError):
        rb.load_state_dict(state)
    sample = rb.sample(6)
    assert counts_of(sample, len(names)) == [6 // len(names)] * len(names)
    assert sample["serial"].max() < 500


def test_a_copy_reads_its_own_rows():
    rb = ReplayBufferEnsemble(*members(2), mix="exact")
    rb.sample(2)
    copied = copy.deepcopy(rb)
    for position in range(2):
        rb[position]["serial"] = -1
    assert (copied.sample(8)["serial"] >= 0).all()
