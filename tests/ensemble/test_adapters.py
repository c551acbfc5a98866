"""Mixtures of unlike robots, beside a naive twin and beside the general path."""

import gc
import pickle
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import interpolate, pad
from torch.utils.data import DataLoader

import tensorreplay as tr
from tensorreplay.ensemble.reading import Request

STATE, TOP = ("observation", "state"), ("observation", "top")
NAMES, FPS, LENGTH = ["arm", "legs", "hand"], [10, 20, 10], 6


def rows_of(seed=0):
    random = torch.Generator().manual_seed(seed)

    def noise(*shape, dtype=torch.float32):
        return (torch.rand(24, *shape, generator=random) * 255).to(dtype)

    tasks = [f"task {n // LENGTH}" for n in range(24)]
    arm = {"u": noise(2), "qpos": noise(3), "cam": noise(3, 12, 16, dtype=torch.uint8)}
    seen = {"state": noise(5), "top": noise(3, 6, 8, dtype=torch.uint8)}
    legs = {"action": noise(4), "observation": seen, "value": noise(3)}
    hand = {"action": noise(3), "seen": {"x": noise(dtype=torch.int16), "junk": noise(9)}}
    rows = [TensorDict(each, [24]) for each in (arm | {"v": noise(2)}, legs, hand)]
    rows[0]["task"] = tasks
    return [each.set("episode", (torch.arange(24) + seed) // LENGTH) for each in rows]


RENAMES = [{"u": "action", "qpos": STATE, "cam": "observation.top", "v": "value"}, {}]
RENAMES += [{"seen.x": STATE, "seen": None}]
STORED = [("u", "qpos"), ("action", STATE), ("action", ("seen", "x"))]


def mixture(rows=None, storage=lambda at: tr.LazyTensorStorage(24), sampler=None, **options):
    members = []
    for at, own in enumerate(rows or rows_of()):
        rb = tr.TensorDictReplayBuffer(storage=storage(at), sampler=sampler and sampler())
        rb.extend(own)
        rb.storage.about = {"fps": FPS[at], "stats": tr.Statistics.of(rb).to_dict()}
        members.append(rb)
    offsets = {"action": [0, 0.1, 0.2], "observation": [-0.1, 0]}
    usual = {
        "adapters": [
            tr.Adapter(RENAMES[0], image_size=(6, 8), exempt={"action": [-1]}),
            None,
            tr.Adapter(RENAMES[2], statistics=tr.Statistics.of(members[2])),
        ],
        "views": [
            tr.Windows(offsets, seconds=True),
            tr.Normalize({"action": "range", STATE: "mean_std"}),
        ],
        "pad_to": {"action": 6, "observation.state": 7},
        "names": NAMES,
        "mix": "exact",
    }
    return tr.ReplayBufferEnsemble(*members, **(usual | options))


def window(rows, slot, steps):
    own = (rows["episode"] == rows["episode"][slot]).nonzero()
    wanted = slot + torch.tensor(steps)
    held = wanted.clamp(own.min(), own.max())
    return rows[held], held != wanted


def assert_right(batch, rows=None):
    rows = rows or rows_of()
    for row in batch.reshape(-1).unbind(0):
        at, slot = row["index", "buffer_ids"].item(), row["index", "index"].item()
        own, (action, state), step = rows[at], STORED[at], FPS[at] // 10
        ahead, late = window(own, slot, [0, step, 2 * step])
        behind, early = window(own, slot, [-step, 0])
        low, high = own[action].aminmax(dim=0)
        expected = 2 * (ahead[action] - low) / (high - low) - 1
        if at == 0:
            expected[:, -1] = ahead[action][:, -1]
        states = own[state].float().reshape(24, -1)
        seen = (behind[state].reshape(2, -1) - states.mean(0)) / states.std(0, correction=0)
        for key, value, width in (("action", expected, 6), (STATE, seen, 7)):
            torch.testing.assert_close(row[key], pad(value, (0, width - value.shape[1])))
            assert row["present", key].tolist() == [[n < value.shape[1] for n in range(width)]]
        assert torch.equal(row["action_is_pad"], late)
        assert torch.equal(row["observation_is_pad"], early)
        frames = torch.zeros(2, 3, 6, 8).byte() if at == 2 else behind["cam" if at == 0 else TOP]
        assert torch.equal(row[TOP], interpolate(frames, (6, 8), mode="bilinear", antialias=True))
        assert row["present", TOP].all() == (at < 2)
        assert row["task"] == (own["task"][slot] if at == 0 else None)


def form(batch):
    return {k: (v.shape, getattr(v, "dtype", None)) for k, v in batch.items(True)}


def is_direct(rb, size=6):
    return rb._own_port.own_reads.read(size, Request()).together


def unchanged(rows):
    return rows


def prioritized():
    return tr.PrioritizedSampler(24, 1.0, 1.0)


def packed(at):
    return tr.LazyTensorStorage(24, compress=[["cam", "u"], [TOP], ["action"]][at])


@pytest.mark.parametrize(
    ("options", "direct"),
    [
        ({}, True),
        ({"mix": "parts", "sample_from_all": True}, True),
        ({"mix": "epoch"}, True),
        ({"mix": "priority", "sampler": prioritized}, True),
        ({"storage": packed, "prefetch": 1, "batch_size": 12}, True),
        ({"storage": lambda at: tr.LazyMemmapStorage(24)}, True),
        ({"transforms": [unchanged, None, None]}, False),
        ({"storage": lambda at: tr.ListStorage(24)}, False),
    ],
)
def test_rows_are_those_of_the_naive_twin(options, direct):
    rb = mixture(**options)
    assert_right(rb.sample(12))
    assert is_direct(rb) == direct


def test_the_direct_path_gives_the_general_one_s_bits():
    options = {
        "sampler": lambda: tr.SamplerWithoutReplacement(shuffle=False),
        "fill": {"action": -3},
    }
    direct, general = (mixture(**options, transforms=[t] * 3).sample(36) for t in (None, unchanged))
    assert form(direct) == form(general)
    assert direct["task"] == general["task"]
    assert (direct.exclude("task") == general.exclude("task")).all()


@pytest.mark.parametrize("transform", [None, unchanged])
def test_the_form_is_the_same_whoever_is_drawn(transform):
    rb = mixture(transforms=[transform, None, transform])
    whole = form(rb.sample(6))
    for weights in torch.eye(3):
        rb.p = weights
        batch = rb.sample(6)
        assert form(batch) == whole
        assert_right(batch)
    assert form(rb.evaluation_sample(6)) == whole


def test_a_missing_camera_is_all_padding():
    adapters = [tr.Adapter(rename, image_size=(4, 4)) for rename in RENAMES]
    batch = mixture(adapters=adapters, views=[tr.Windows({TOP: [0]})]).sample(3)
    assert batch["observation", "top_is_pad"].tolist() == [[False], [False], [True]]
    assert batch[TOP].shape == (3, 1, 3, 4, 4)


def test_some_keys_alone():
    batch = mixture().sample(6, keys=["action"])
    assert set(batch.keys()) == {"action", "action_is_pad", "present", "index"}
    assert batch["action"].shape == (6, 3, 6)


def test_a_policy_s_values_go_back_to_each_member():
    rb, rows = mixture(), rows_of()
    batch = rb.sample(9)
    predicted = batch["action"] + ~batch["present", "action"]
    back = rb.invert("action", predicted, batch)
    for at, (member, slot) in enumerate(zip(*batch["index"].values(), strict=True)):
        action, state = (rows[member][key][slot] for key in STORED[member])
        torch.testing.assert_close(
            back[at, 0], pad(action, (0, 6 - len(action))), atol=1e-4, rtol=0
        )
        own = rb.invert("action", predicted[at], NAMES[member])
        assert torch.equal(own, back[at, :, : len(action)])
        assert torch.equal(rb.normalize(STATE, state, NAMES[member]), batch[STATE][at, 1])
    assert rb.invert("action", predicted.to("meta"), batch).shape == predicted.shape


def test_running_statistics_reach_the_direct_path():
    stats = tr.Statistics().update({"x": torch.tensor([0.0, 2.0])})
    member = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4))
    rb = tr.ReplayBufferEnsemble(
        member, adapters=[tr.Adapter({"y": "x"})], views=[tr.Normalize(["x"], stats)], mix="exact"
    )
    stale = rb._own_port.own_reads
    member.extend(TensorDict(y=[3.0], batch_size=[1]))
    assert rb.sample(1)["x"].item() == stale.sample(1)[0]["x"].item() == 2
    stats.update({"x": torch.tensor([4.0, 6.0])})
    assert rb.sample(1)["x"].item() == 0
    assert is_direct(rb)


def test_priorities_and_updates_reach_the_stored_rows():
    rb = mixture(sampler=prioritized)
    batch = rb.sample(3)
    rb.update_priority(batch, torch.full((3,), 1e9))
    rb.update(batch, {"value": -torch.ones(3, 3)})
    again = rb.sample(3)
    assert torch.equal(again["index", "index"], batch["index", "index"])
    assert again["value"].tolist() == [[-1, -1, 0], [-1, -1, -1], [0, 0, 0]]
    assert (rb["arm"]["v"] == -1).sum() == 2


def test_copies_subsets_and_new_members():
    rb = mixture()
    for like in (pickle.loads(pickle.dumps(rb)), *rb.split_episodes([0.5, 0.5])):
        assert_right(like.sample(6))
    whole = form(rb.sample(6))
    arm = rb.remove_member("arm")
    with pytest.raises(tr.SchemaError, match=r"rename names 'nothing'.*'arm'"):
        rb.add_member(arm, name="arm", adapter=tr.Adapter({"nothing": "action"}))
    rb.add_member(arm, name="arm", adapter=tr.Adapter(RENAMES[0], image_size=(6, 8)))
    assert form(rb.sample(6)) == whole
    assert form(tr.ReplayBufferEnsemble(rb, mix="exact").sample(6).exclude("index")) == form(
        rb.sample(6).exclude("index")
    )


def test_a_checkpoint_holds_all_that_was_declared(tmp_path):
    mixture().dumps(tmp_path)
    assert_right(tr.load(tmp_path).sample(12))
    gc.disable()  # So that a former plan's episodes are still there to be mistaken for these.
    try:
        other = mixture(rows_of(1))
        assert_right(other.sample(12), rows_of(1))
        other.loads(tmp_path)
        assert_right(other.sample(36))
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader")
@pytest.mark.parametrize(
    ("start", "mix"), [("fork", "exact"), ("fork", "epoch"), ("spawn", "exact")]
)
def test_workers_and_ranks_read_it(start, mix):
    rb, seen = mixture(mix=mix, batch_size=6), []
    rb.sample()
    for rank in range(2 if start == "fork" else 1):
        dataset = tr.ReplayBufferDataset(rb, num_batches=6, seed=0, rank=rank, world_size=2)
        workers = 2 if start == "fork" else 1
        for batch in DataLoader(dataset, None, num_workers=workers, multiprocessing_context=start):
            assert_right(batch)
            seen.append(
                tuple((24 * batch["index", "buffer_ids"] + batch["index", "index"]).tolist())
            )
    assert len(set(seen)) == len(seen) >= 6
    assert mix != "epoch" or sorted(sum(seen, ())) == list(range(72))


@pytest.mark.parametrize(
    ("arm", "options", "message"),
    [
        ({}, {"pad_to": {"action": 3}}, "member 'legs', key 'action' is 4 wide"),
        ({}, {"pad_to": {"acton": 8}}, "pad_to names 'acton'"),
        ({}, {"views": [tr.Windows({"u": [0]})]}, "Windows names 'u'"),
        ({}, {"views": [tr.Normalize(["qpos"])]}, "Normalize names 'qpos'"),
        ({"w": "x"}, {}, "rename names 'w'.*member 'arm'"),
        ({"w": "x"}, {"transforms": [unchanged] * 3}, "rename names 'w'.*member 'arm'"),
        ({"v": "action"}, {}, "both 'u' and 'v' to 'action'.*member 'arm'"),
        ({"v": "task"}, {}, "both .* to 'task'"),
        ({"v": "observation"}, {}, "both 'v' and .* to 'observation'"),
    ],
)
def test_refusals_name_their_cause(arm, options, message):
    adapters = [tr.Adapter(RENAMES[0] | arm), None, tr.Adapter(RENAMES[2])]
    with pytest.raises(tr.SchemaError, match=message):
        mixture(adapters=adapters, **options).sample(3)


def test_a_dotted_name_beside_a_leaf_is_not_under_it():
    """LeRobot has `observation.state` along with `observation.state.gripper`."""
    member = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(2))
    member.extend(TensorDict({"q": [1.0, 3.0], "q.grip": [7.0, 7.0], "episode": [0, 0]}, [2]))
    batch = tr.ReplayBufferEnsemble(
        member,
        adapters=[
            tr.Adapter({"q": "s", "q.grip": ("s.grip",)}, statistics=tr.Statistics.of(member))
        ],
        views=[tr.Windows({"s": [-1, 1]}), tr.Normalize(["s"])],
        mix="exact",
    ).sample(1)
    assert (batch["s"].tolist(), batch["s.grip"].tolist()) == ([[-1, 1]], [7])


def test_lerobot_folders_mix_whether_decoded_or_on_demand():
    pytest.importorskip("av")
    pytest.importorskip("pyarrow")
    folder, batches = Path(__file__).parents[1] / "datasets" / "lerobot" / "v3.0", []
    for video in ("decode", "on_demand"):
        rb = tr.ReplayBufferEnsemble(
            tr.import_dataset(folder, video=video),
            adapters=[tr.Adapter({"observation.images": "cameras"}, image_size=(16, 16))],
            views=[tr.Windows({"cameras": [-1, 0], STATE: [0]}), tr.Normalize([STATE])],
            pad_to={STATE: 32},
            mix="exact",
            generator=torch.Generator().manual_seed(0),
        )
        batches.append(rb.sample(4).exclude("task", "note"))
        assert is_direct(rb)
    assert batches[0]["cameras", "top"].shape == (4, 2, 3, 16, 16)
    assert (batches[0] == batches[1]).all()
