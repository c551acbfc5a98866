"""Priorities, n-step returns, hindsight and packed rows at once, saved, mixed and shared."""

import copy
import multiprocessing
import pickle

import pytest
import torch

import tensorreplay as tr
from tests.helpers import assert_same
from tests.trajectories.data import episodes, reached

LENGTH, N, GAMMA, CAPACITY, BATCH = 5, 3, 0.5, 24, 16
NARROWED = {"dtypes": {"pixels": torch.uint8}}
PACKED = {"deduplicate": {"pixels": 2}, "compress": {"pixels": "lz4"}, **NARROWED}
IN_TURNS = {**PACKED, "deduplicate": {"pixels": {"frames": 2, "strict": False}}}
PARTS = {
    "rows": lambda: {"sampler": tr.PrioritizedSampler(CAPACITY, 1, 1)},
    "slices": lambda: {"sampler": tr.PrioritizedSliceSampler(CAPACITY, 1, 1, slice_len=2)},
    "sequences": lambda: {**PARTS["rows"](), "sample_unit": tr.Sequence(2)},
}
every_kind = pytest.mark.parametrize("parts", PARTS)


def stacks(serial, ahead=0):
    """The two frames that each step sees, or those that it leads to."""
    time = (serial % LENGTH + ahead)[..., None] + torch.arange(2)
    return (
        (serial[..., None] // LENGTH * 7 + time)
        .remainder(256)[..., None]
        .float()
        .expand(*time.shape, 40)
    )


def steps(start, stop):
    """Steps of episodes of `LENGTH`, which end in termination."""
    data = episodes(*[LENGTH] * (stop // LENGTH + 1))[start:stop]
    data["pixels"], data["next", "pixels"] = stacks(data["serial"]), stacks(data["serial"], 1)
    return data


def make(parts, storage=None, **options):
    storage = tr.LazyTensorStorage(CAPACITY, **PACKED) if storage is None else storage
    views = [tr.NStep(N, GAMMA)]
    return tr.HERReplayBuffer(
        reached, her_ratio=0.5, storage=storage, views=views, **PARTS[parts](), **options
    )


def check(batch, written):
    """Work every row out from its serial number and its goal."""
    batch = batch.reshape(-1)
    serial, goal = batch["serial"], batch["desired_goal"][:, 0]
    end = (serial // LENGTH + 1) * LENGTH
    following = torch.minimum(serial + N, end.clamp(max=written))
    assert serial.min() >= written - CAPACITY
    assert torch.equal(batch["next", "serial"], following)
    assert torch.equal(batch["pixels"], stacks(serial))
    assert torch.equal(batch["next", "pixels"], stacks(following - 1, 1))
    assert torch.equal(batch["discount"][:, 0], GAMMA ** (following - serial) * (following < end))
    relabelled = goal >= 0
    assert relabelled.any() and not relabelled.all()
    assert ((serial < goal) & (goal <= end.clamp(max=written)))[relabelled].all()
    for_goal = GAMMA ** (goal - serial - 1.0) * (goal <= following)
    for_ones = (1 - GAMMA ** (following - serial)) / (1 - GAMMA)
    assert torch.equal(batch["next", "reward"][:, 0], torch.where(relabelled, for_goal, for_ones))


def train(rb, turns, members=None):
    """Write seven steps a turn, sample, check, and send errors back."""
    batches = []
    for turn in turns:
        for member in members or [rb]:
            member.extend(steps(7 * turn, 7 * turn + 7))
        batch = rb.sample(BATCH)
        check(batch, 7 * turn + 7)
        rb.update_tensordict_priority(batch.clone().set("td_error", batch["serial"] % 4 + 0.5))
        batches.append(batch.reshape(-1))
    return torch.cat(batches)


def seeded():
    return {"generator": torch.Generator().manual_seed(3)}


@every_kind
@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage"])
def test_packed_rows_give_the_batches_of_plain_ones(parts, kind):
    storages = getattr(tr, kind)(CAPACITY, **PACKED), tr.LazyTensorStorage(CAPACITY)
    packed, plain = (make(parts, storage, **seeded()) for storage in storages)
    assert_same(train(packed, range(6)), train(plain, range(6)), ignore=())
    assert len(packed.sampler.priorities.unique()) > 2
    stored = packed[:]
    assert_same(stored[stored["serial"].argsort()], steps(42 - CAPACITY, 42))


def through_a_folder(rb, fresh, path):
    rb.dumps(path)
    fresh.loads(path)
    return fresh


def through_load(rb, fresh, path):
    rb.dumps(path)
    return tr.load(path, reward_fn=reached)


def through_a_state_dict(rb, fresh, path):
    torch.save(rb.state_dict(), path)
    fresh.load_state_dict(torch.load(path, weights_only=True))
    return fresh


ROUTES = {
    "loads": through_a_folder,
    "load": through_load,
    "state_dict": through_a_state_dict,
    "pickle": lambda rb, *_: pickle.loads(pickle.dumps(rb)),
    "deepcopy": lambda rb, *_: copy.deepcopy(rb),
}


@every_kind
@pytest.mark.parametrize("route", ROUTES)
def test_a_restored_buffer_goes_on_in_mid_episode(parts, route, tmp_path):
    rb, fresh = make(parts, **seeded()), make(parts, **seeded())
    train(rb, range(4))
    train(fresh, range(1))
    rb.strategy = "final"
    restored = ROUTES[route](rb, fresh, tmp_path / "saved")
    assert_same(train(restored, range(4, 6)), train(rb, range(4, 6)), ignore=())


@every_kind
@pytest.mark.parametrize("mix", [{"sample_from_all": True}, {"mix": "exact"}], ids=str)
def test_an_ensemble_of_such_members(parts, mix, tmp_path):
    members = make(parts), make(parts, tr.LazyTensorStorage(CAPACITY))
    rb = tr.ReplayBufferEnsemble(*members, **mix, **seeded())
    train(rb, range(4), members)
    rows = BATCH * (1 + (parts == "sequences"))
    assert rb.sample(BATCH).shape == ((rows,) if "mix" in mix else (2, rows // 2))
    assert all(len(member.sampler.priorities.unique()) > 2 for member in members)
    rb.dumps(tmp_path)
    restored = tr.load(tmp_path, reward_fn=reached)
    batches = [train(each, range(4, 6), [each[0], each[1]]) for each in (restored, rb)]
    assert_same(*batches, ignore=())


@every_kind
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("options", [NARROWED, IN_TURNS], ids=["narrowed", "packed"])
def test_another_process_trains_on_shared_rows(parts, options):
    rb = make(parts, tr.LazyTensorStorage(CAPACITY, **options), shared=True)
    train(rb, range(2))
    child = multiprocessing.get_context("fork").Process(target=train, args=(rb, range(2, 5)))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    check(rb.sample(200), 35)
    train(rb, range(5, 7))


def test_prefetched_batches_are_whole():
    rb = make("slices", batch_size=BATCH, prefetch=2)
    rb.extend(steps(0, 23))
    for _ in range(5):
        check(rb.sample(), 23)
