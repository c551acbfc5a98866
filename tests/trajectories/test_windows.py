"""Windows for each key, against lists of episodes."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import tensorreplay as tr
from tests.trajectories.data import in_order

STATE, IMAGE = ("observation", "state"), ("observation", "image")
OFFSETS = {"action": range(5), STATE: [-1, 0], IMAGE: [-1, 0], "task": [7, -30, 0]}
LENGTHS = [1, 6, 2, 13, 4]


def steps(lengths=LENGTHS, first=0):
    serial = first + torch.arange(sum(lengths))
    episode = first + torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    rows = TensorDict(serial=serial, episode=episode, batch_size=[len(serial)])
    rows["action"], rows[STATE] = serial[:, None] * torch.tensor([1.0, -1.0]), serial.double()
    noise = np.random.default_rng(first).integers(0, 256, (len(serial), 3, 12, 12), np.uint8)
    rows[IMAGE] = torch.from_numpy(noise)
    return rows.set("task", NonTensorStack(*(f"task {number % 3}" for number in serial.tolist())))


def buffer(view=None, storage=None, rows=None, **parts):
    storage = tr.LazyTensorStorage(40) if storage is None else storage
    views = view if isinstance(view, list) else [view or tr.Windows(OFFSETS)]
    rb = tr.TensorDictReplayBuffer(storage=storage, views=views, **parts)
    rb.extend(steps() if rows is None else rows)
    return rb


def listed(value):
    return value.tolist() if hasattr(value, "tolist") else value


def check(batch, rows, offsets=OFFSETS):
    """`rows` are those that may be drawn, each episode's in time order."""
    serials, episodes = rows["serial"].tolist(), rows["episode"].tolist()
    batch = batch.reshape(-1)
    for key, wanted in offsets.items():
        *parent, name = (key,) if isinstance(key, str) else key
        stored, shown = listed(rows[key]), listed(batch[key])
        pads = batch[*parent, f"{name}_is_pad"].tolist()
        for serial, window, pad in zip(batch["serial"].tolist(), shown, pads, strict=True):
            at = serials.index(serial)
            run = [place for place, episode in enumerate(episodes) if episode == episodes[at]]
            places = [run.index(at) + offset for offset in wanted]
            assert window == [stored[run[min(max(k, 0), len(run) - 1)]] for k in places]
            assert pad == [not 0 <= k < len(run) for k in places]


STORAGES = {
    "plain": lambda size: tr.LazyTensorStorage(size),
    "memmap": lambda size: tr.LazyMemmapStorage(size),
    "compressed": lambda size: tr.LazyTensorStorage(size, compress={IMAGE: "zstd"}),
    "narrowed": lambda size: tr.LazyTensorStorage(size, dtypes={"action": torch.float16}),
    "list": lambda size: tr.LazyStackStorage(size),
}
SAMPLERS = {
    "uniform": tr.RandomSampler,
    "prioritized": lambda: tr.PrioritizedSampler(40, 0.7, 0.5),
    "slices": lambda: tr.SliceSampler(slice_len=2),
    "padded slices": lambda: tr.SliceSampler(slice_len=2, output_layout="batch_time"),
}


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
def test_windows_stay_in_their_episode_around_the_ring(storage, sampler):
    rb = buffer(storage=storage(40), sampler=sampler())
    check(rb.sample(64), steps())
    rb.extend(more := steps([3, 17], 100))
    check(rb.sample(128), torch.cat([steps(), more])[-40:])


def test_lanes_interleaved_environments_and_removed_rows():
    lanes = torch.stack([steps(), steps(LENGTHS[::-1], 100)])
    check(
        buffer(storage=tr.LazyTensorStorage(60, ndim=2), rows=lanes).sample(99), lanes.reshape(-1)
    )
    turns = lanes.permute(1, 0).reshape(-1)
    rb = buffer(storage=tr.LazyTensorStorage(60), rows=turns)
    check(rb.sample(99), turns)

    rb, rows = buffer(), steps()
    rb.remove(torch.tensor([12]))
    rows["episode"][13:22] = 99
    check(rb.sample(99), rows[rows["serial"] != 12])


def test_only_the_wanted_steps_are_copied(monkeypatch):
    from tensorreplay.storages.packing.pool import CompressedPool as Pool

    rb, counts, read = buffer(storage=STORAGES["compressed"](40)), [], Pool.read
    monkeypatch.setattr(Pool, "read", lambda *a: counts.append(sum(map(len, a[1]))) or read(*a))
    rb.sample(8)
    batch = rb.sample(8, keys=["action", "serial", STATE])
    assert counts == [16]
    assert set(batch.keys(True, True)) == {
        *("action", "action_is_pad", "serial", "index"),
        *(STATE, ("observation", "state_is_pad")),
    }
    check(batch, steps(), {key: OFFSETS[key] for key in ("action", STATE)})


def test_branches_dotted_names_and_seconds():
    batch = buffer(tr.Windows({"observation": [-2, 0]}), sampler=in_order()).sample(4)
    assert batch["observation"].shape == (4, 2) and batch[IMAGE].shape == (4, 2, 3, 12, 12)
    assert batch[STATE].tolist() == [[0, 0], [1, 1], [1, 2], [1, 3]]
    assert batch["observation_is_pad"][:, 0].tolist() == [True, True, True, False]

    deltas = {"action": np.arange(5) / 30, "observation.state": torch.tensor([-1 / 30, 0])}
    wanted = {key: OFFSETS[key] for key in ("action", STATE)}
    check(buffer(tr.Windows(deltas, seconds=True, fps=30)).sample(64), steps(), wanted)
    rb = buffer(tr.Windows(deltas, seconds=True), rows=steps().flatten_keys("."))
    with pytest.raises(ValueError, match="no frame rate"):
        rb.sample(1)
    rb.storage.about = {"fps": 30}
    check(rb.sample(64).unflatten_keys("."), steps(), wanted)


def test_priorities_go_to_the_anchors():
    rb = buffer(sampler=tr.PrioritizedSampler(40, 1, 1, eps=0))
    batch = rb.sample(3)
    rb.update_tensordict_priority(batch.set("td_error", batch["serial"] + 2.0))
    changed = (rb.sampler.priorities != 1).nonzero().flatten()
    assert changed.tolist() == batch["serial"].unique().tolist()


def test_windows_under_next_follow_n_steps():
    rows = steps([5])
    rows["next"] = {"state": rows[STATE] + 1, "reward": torch.ones(5, 1)}
    views = [tr.NStep(3, 0.5), tr.Windows({STATE: [-1, 0], ("next", "state"): [-1, 0]})]
    batch = buffer(views, rows=rows, sampler=in_order()).sample(5)
    assert batch["next", "state"].tolist() == [[2, 3], [3, 4], [4, 5], [4, 5], [4, 5]]
    assert batch[STATE][:, 1].tolist() == [0, 1, 2, 3, 4]
    assert batch["next", "reward"].flatten().tolist() == [1.75, 1.75, 1.75, 1.5, 1]


def test_saved_pickled_prefetched_and_in_an_ensemble(tmp_path):
    rb = buffer(prefetch=2, batch_size=16)
    rb.sample(), rb.dumps(tmp_path / "saved")
    for each in tr.load(tmp_path / "saved"), pickle.loads(pickle.dumps(rb)), rb.share():
        for _ in range(4):
            check(each.sample(), steps())
    members = buffer([]), buffer([], rows=steps(first=100))
    both = tr.ReplayBufferEnsemble(*members, views=[tr.Windows(OFFSETS)], mix="exact", dense=True)
    check(both.sample(64), torch.cat([steps(), steps(first=100)]))


@pytest.mark.parametrize(
    ("offsets", "options", "error", "message"),
    [
        ({}, {}, TypeError, "dict from keys"),
        ({"action": 3}, {}, TypeError, "list of offsets"),
        ({"action": []}, {}, ValueError, "one or more"),
        ({"action": [0.0, 0.1]}, {}, TypeError, "seconds=True"),
        ({"action": [0]}, {"fps": 10}, ValueError, "seconds=True"),
        ({"action": [0.05]}, {"seconds": True, "fps": 10}, ValueError, "does not fall on a step"),
        ({"action": [np.nan]}, {"seconds": True}, ValueError, "not finite"),
        ({"action": [2**50]}, {}, tr.LimitError, "beyond"),
        ({"observation": [0], STATE: [0]}, {}, ValueError, "overlap"),
        ({"observation": [0], "observation.state": [0]}, {}, ValueError, "overlap"),
        ({"actoin": [0]}, {}, KeyError, "no key 'actoin'.*'action'"),
    ],
)
def test_mistakes_are_named(offsets, options, error, message):
    with pytest.raises(error, match=message):
        buffer(tr.Windows(offsets, **options)).sample(2)


def test_what_cannot_combine_is_refused():
    window = tr.Windows({("next", "reward"): [0]})
    with pytest.raises(ValueError, match="undo the work of the NStep"):
        buffer([tr.NStep(2, 0.5), window])
    with pytest.raises(ValueError, match="list NStep before"):
        buffer([window, tr.NStep(2, 0.5)])
    rows = steps().set("agents", TensorDict(x=torch.zeros(26, 3), batch_size=[26, 3]))
    with pytest.raises(tr.SchemaError, match="'agents' has batch dimensions"):
        buffer(tr.Windows({("agents", "x"): [0]}), rows=rows).sample(2)
    assert buffer(tr.Windows({"agents": [0, 1]}), rows=rows).sample(4)["agents"].shape == (4, 2, 3)
    assert "wrist" not in buffer(tr.Windows({"wrist": [0]}, strict=False)).sample(2)
