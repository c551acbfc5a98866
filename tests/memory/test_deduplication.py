"""Each frame is stored once, read back exactly, and refused if it breaks the promise."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay
from tensorreplay import CapacityError, LazyTensorStorage, OverlapError, SchemaError
from tests.helpers import assert_same, lazy_storages
from tests.memory.worlds import PADDINGS, World, assert_twins, frames_held, packed, plain

NEXT = ("next", "pixels")
compressed_or_not = pytest.mark.parametrize("compress", [None, "pixels"])


def counting(start, stop, **extra):
    """Steps of one endless episode whose observation counts them."""
    now = torch.arange(start, stop).float()
    return TensorDict(x=now, next={"x": now + 1}, **extra, batch_size=[stop - start])


@lazy_storages
@compressed_or_not
@pytest.mark.parametrize("padding", PADDINGS)
def test_episode_ends_and_the_seam_read_back_exactly(kind, compress, padding):
    steps = World(padding=padding, length=4).steps(14)
    rb = packed(10, kind=kind, compress=compress)
    for step in steps:
        rb.add(step)
    assert_same(rb[torch.arange(4, 14) % 10], steps[4:])
    assert steps[7]["next", "truncated"] and not torch.equal(rb[7][NEXT], rb[8]["pixels"])
    sample = rb.sample(64)
    assert_same(sample, steps[torch.where(sample["index"] < 4, 10, 0) + sample["index"]])


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", ["alone", "interleaved", "by environment", "grid"])
def test_every_frame_is_held_once(padding, mode):
    worlds = [World(number, padding=padding, length=5 + number) for number in range(3)]
    steps = torch.stack([world.steps(24) for world in worlds[: 1 if mode == "alone" else 3]])
    rb = packed(100, ndim=1 + (mode == "grid"))
    for chunk in steps.split([1, 1, 9, 13], 1):
        chunk = chunk.transpose(0, 1) if mode == "interleaved" else chunk
        chunk = chunk.exclude("collector") if mode in ("alone", "grid") else chunk
        rb.extend(chunk if mode == "grid" else chunk.reshape(-1))
    frames = torch.cat([steps["pixels"], steps[NEXT]]).reshape(-1, 10)
    distinct = len(frames[frames.bool().any(1)].unique(dim=0))
    first_steps = int((steps["action"] == 1).sum())
    assert frames_held(rb) == distinct + first_steps * (padding == "zeros")


@compressed_or_not
@pytest.mark.parametrize("length", [1, 3, 1000])
def test_memory_stops_growing(compress, length):
    steps = World(padding="noise", shape=(4, 50), length=length).steps(300)
    steps[-1]["next", "done"].fill_(True)
    rb, sizes = packed(100, compress=compress), []
    for _ in range(12):
        for chunk in steps.split(30):
            rb.extend(chunk)
        sizes.append(rb.storage.nbytes)
    assert sizes[-1] == sizes[1]
    assert sizes[-1] < 24_000 + 2 * 200 * frames_held(rb)
    assert frames_held(rb) <= 100 + 4 * (100 // length + 2)


def test_a_slow_environment_outlives_its_stored_steps():
    slow, fast = World(0, length=99), World(1)
    rb, twin = packed(6), plain(6)
    for gap in (2, 5, 6, 9, 0, 5):
        steps = torch.stack([slow.step(), *(fast.step() for _ in range(gap))])
        rb.extend(steps), twin.extend(steps)
        assert_twins(rb, twin)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool, torch.complex64])
def test_any_dtype_and_several_keys(dtype):
    track = torch.randn(9, 3).round().to(dtype)
    data = counting(0, 8, y=track[:-1], note="text").set(("next", "y"), track[1:])
    rb = packed(deduplicate=["x", "y"])
    rb.extend(data[:3]), rb.extend(data[3:])
    assert_same(rb[:], data, ignore=("index", "note"))
    assert rb[2]["note"] == "text"


def test_frames_are_compared_bit_for_bit():
    track = torch.tensor([0.0, -0.0, torch.nan, torch.nan, 0.0])
    rb = packed(deduplicate="x")
    rb.extend(TensorDict(x=track[:-1], next={"x": track[1:]}, batch_size=[4]))
    assert torch.equal(rb["next", "x"].view(torch.int32), track[1:].view(torch.int32))


def test_other_key_names_in_plain_dicts():
    how = {"next_key": "after", "end_key": "over", "traj_key": "env"}
    rb = tensorreplay.ReplayBuffer(storage=LazyTensorStorage(8, deduplicate={"now": how}))
    for now, after, over, env in [
        (0, 1, False, 0),
        (5, 6, True, 1),
        (1, 2, False, 0),
        (9, 8, 0, 1),
    ]:
        rb.add({"now": now, "after": after, "over": bool(over), "env": env})
    assert rb[:]["after"].tolist() == [1, 6, 2, 8] and frames_held(rb) == 7
    with pytest.raises(OverlapError):
        rb.add({"now": 3, "after": 4, "over": False, "env": 0})


def test_a_new_key_keeps_the_episode_going():
    rb = packed(deduplicate="x")
    rb.extend(counting(0, 2))
    with pytest.warns(UserWarning, match="new"), pytest.raises(OverlapError):
        rb.extend(counting(5, 7, extra=torch.ones(2)))
    assert "extra" not in rb[:]
    with pytest.warns(UserWarning, match="new"):
        rb.extend(counting(2, 4, extra=torch.ones(2)))
    assert frames_held(rb) == 5 and rb["extra"].tolist() == [0, 0, 1, 1]


def test_reads_and_inputs_are_not_shared_with_the_storage():
    steps, rb = World().steps(4), packed()
    given = steps.clone()
    rb.extend(given)
    for data in (given, rb[:], rb[1], rb.sample(4)):
        data["pixels"].zero_()
    assert_same(rb[:], steps)


@pytest.mark.parametrize("stored", [0, 3, 10])
@pytest.mark.parametrize("fault", ["unshifted", "skipped step", "unflagged reset"])
def test_a_broken_promise_raises_and_changes_nothing(stored, fault):
    world, rb, twin = World(length=99, padding="noise"), packed(), plain()
    steps = world.steps(stored + 3)
    rb.extend(steps[:stored]), twin.extend(steps[:stored])
    bad = steps[stored:].clone()
    if fault == "unshifted":
        bad[NEXT][2, 0, 0] += 1
    elif fault == "skipped step":
        bad = bad[1:] if stored else bad[::2]
    else:
        bad[2] = World().step()
    before = rb.storage.nbytes
    with pytest.raises(OverlapError, match="pixels"):
        rb.extend(bad)
    assert (rb.storage.nbytes, rb.storage.initialized) == (before, bool(stored))
    assert rb.extend(steps[stored:]).tolist() == twin.extend(steps[stored:]).tolist()
    assert_twins(rb, twin)


def test_interleaving_without_ids_is_refused_with_the_way_out():
    steps = torch.stack([World(0).step(), World(1).step()]).exclude("collector")
    with pytest.raises(OverlapError, match="ndim=2"):
        packed().extend(steps)


def test_is_init_starts_an_episode():
    rb = packed(deduplicate="x")
    for start in (0, 7):
        rb.extend(counting(start, start + 2, is_init=torch.tensor([True, False])))
    assert rb["x"].tolist() == [0, 1, 7, 8]


def test_without_strict_any_rows_are_stored_exactly():
    steps = World().steps(8)[torch.randperm(8)]
    steps[NEXT][3] += 1
    rb = packed(deduplicate={"pixels": {"frames": 4, "strict": False}})
    rb.extend(steps)
    assert_same(rb[:], steps)


def test_editing_frames_is_exact_or_refused():
    steps, rb = World().steps(6), packed()
    rb.extend(steps)
    with pytest.raises(OverlapError):
        rb["pixels"] = steps["pixels"] // 2
    assert_same(rb[:], steps)
    halved = steps.select("pixels", NEXT).apply(lambda leaf: leaf // 2)
    rb.update_(halved)
    assert_same(rb[:], steps.update(halved))
    rb[2] = other = World(1).step()
    assert_same(rb[:], torch.stack([*steps[:2], other, *steps[3:]]))


def test_a_pool_that_cannot_grow_changes_nothing(monkeypatch):
    def full(nbytes):
        raise CapacityError("full")

    steps, rb = World(padding="noise", length=1).steps(8), packed(compress="action")
    rb.extend(steps[:2])
    held = frames_held(rb)
    with monkeypatch.context() as patch, pytest.raises(CapacityError):
        patch.setattr(rb.storage._arena.memory, "check_room", full)
        rb.extend(steps[2:])
    assert_same(rb[:], steps[:2])
    assert frames_held(rb) == held
    rb.extend(steps[2:])
    assert_same(rb[:], steps)


@lazy_storages
def test_a_capacity_whose_frames_cannot_fit_is_refused_at_the_first_write(kind):
    rb = packed(10**7, kind=kind)
    with pytest.raises(CapacityError):
        rb.add(World(shape=(1000, 1000)).step())
    assert not rb.storage.initialized


@pytest.mark.parametrize(
    ("deduplicate", "error"),
    [
        (True, TypeError),
        (1.5, TypeError),
        ({"pixels": 0}, ValueError),
        ({"pixels": {"frame": 4}}, TypeError),
        ({"pixels": {"dim": "last"}}, TypeError),
        ({"pixels": {"next_key": None}}, ValueError),
        (["pixels", NEXT], ValueError),
    ],
)
def test_senseless_options_are_refused_at_construction(deduplicate, error):
    with pytest.raises(error):
        LazyTensorStorage(4, deduplicate=deduplicate)


@pytest.mark.parametrize(
    ("deduplicate", "message"),
    [
        ("pixel", "'pixel'.*'pixels'"),
        ("action", r"\('next', 'action'\)"),
        ({"pixels": 3}, "3 frames"),
        ({"pixels": {"frames": 4, "dim": 2}}, "dim 2"),
        ({"pixels": {"frames": 4, "traj_key": "id"}}, "'id'"),
        ({"pixels": {"next_key": "action"}}, "cannot be deduplicated"),
        ({"pixels": 2}, "Check frames"),
    ],
)
def test_options_that_do_not_fit_the_data_are_refused_at_the_first_write(deduplicate, message):
    rb = packed(deduplicate=deduplicate)
    with pytest.raises(SchemaError, match=message):
        rb.extend(World().steps(4))
    assert not rb.storage.initialized


def test_what_needs_live_rows_or_another_device_is_refused():
    rb = packed(ndim=2)
    rb.extend(World().steps(2)[None])
    for use in (lambda: rb.storage._storage, rb.storage.flatten):
        with pytest.raises(RuntimeError, match="live view"):
            use()
    with pytest.raises(ValueError, match="CPU"):
        packed(device="meta")
