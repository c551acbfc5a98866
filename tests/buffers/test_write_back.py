"""`update`, against a twin that goes by a unique id in every row."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

import tensorreplay as tr
from tensorreplay.errors import SchemaError

T = 4


def steps(start, count, lanes=None, width=2):
    shape = [count] if lanes is None else [lanes, count]
    uid = start * 10 + torch.arange(int(np.prod(shape))).reshape(shape)
    done = ((start + torch.arange(count)) % 3 == 2).expand(shape)[..., None]
    rows = {"uid": uid, "h": torch.zeros(*shape, width), "next": {"done": done.clone()}}
    return TensorDict(rows, batch_size=shape)


def buffer(storage=None, tracked=False, **options):
    writer = tr.TensorDictRoundRobinWriter(track_generations=tracked)
    storage = tr.LazyTensorStorage(24) if storage is None else storage
    return tr.TensorDictReplayBuffer(storage=storage, writer=writer, **options)


def latents(*buffers):
    reads = [rb.storage[:] for rb in buffers]
    rows = [(torch.stack(each) if type(each) is list else each).reshape(-1) for each in reads]
    uids, values = ([x for each in rows for x in each[key].tolist()] for key in ("uid", "h"))
    return dict(zip(uids, values, strict=True))


def check(rb, sample, members=None, removed=()):
    members = members or [rb]
    expected, values = latents(*members), torch.rand(*sample.shape, 2, requires_grad=True)
    real = torch.ones(sample.shape, dtype=torch.bool)
    for key in ("validity_mask", ("collector", "mask")):
        real &= sample.get(key, real)
    found = []
    lines = (sample["uid"].flatten(), real.flatten(), values.reshape(-1, 2))
    for uid, counts, value in zip(*(each.tolist() for each in lines), strict=True):
        found.append(counts and uid in expected and uid not in removed)
        if found[-1]:
            expected[uid] = value
    result = rb.update(sample, {"h": values})
    assert latents(*members) == expected
    assert result.updated.shape == sample.shape
    assert result.updated.flatten().tolist() == found


PADDED = {"slice_len": T, "strict_length": False, "end_key": ("next", "done")}
READS = {
    "rows": lambda: {},
    "prioritized": lambda: {"sampler": tr.PrioritizedSampler(24, 1.0, 1.0)},
    "sequence": lambda: {"sample_unit": tr.Sequence(3, burn_in=1)},
    "slices": lambda: {"sampler": tr.SliceSampler(**PADDED, pad_output=True)},
    "batch_time": lambda: {"sampler": tr.SliceSampler(**PADDED, output_layout="batch_time")},
    "prefetch": lambda: {"prefetch": 2, "batch_size": 16},
}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("read", READS)
def test_only_real_rows_that_are_still_stored_are_written(read, lanes, tracked):
    torch.manual_seed(0)
    rb = buffer(tr.LazyTensorStorage(24, ndim=2 if lanes else 1), tracked, **READS[read]())
    for start in range(0, 30, 5):
        rb.extend(steps(start, 5, lanes))
    for turn in range(4):
        sample = rb.sample(16).reshape(-1, T)
        rb.extend(steps(30 + 5 * turn, 5, lanes))
        known = tracked or (turn and read != "prefetch")
        check(rb, sample[1:, 1:].clone() if known else sample)


@pytest.mark.parametrize(
    "make",
    [
        lambda: buffer(tr.ListStorage(24)),
        lambda: buffer(tr.LazyMemmapStorage(24)),
        lambda: buffer(tr.LazyTensorStorage(24, compress=["h"])),
        lambda: buffer(shared=True),
    ],
)
def test_storages(make):
    rb = make()
    for start in (0, 15):
        rb.extend(steps(start, 15))
    for start in (30, 40):
        sample = rb.sample(32)
        rb.extend(steps(start, 10))
        check(rb, sample)


def test_removed_rows_subsets_and_emptying():
    rb = buffer()
    rb.extend(steps(0, 10))
    subset = rb.subset(lambda rows: rows["uid"] < 6)
    sample = subset.sample(40)
    rb.remove([1, 2])
    check(subset, sample, removed={1, 2})
    check(rb, sample, removed={1, 2})
    rb.empty()
    assert not rb.update(sample, {"h": torch.ones(40, 2)}).updated_count
    rb.extend(steps(10, 10))
    check(rb, sample)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_resize_drops_late_updates(tracked):
    rb = buffer(tracked=tracked)
    rb.extend(steps(0, 20))
    sample = rb.sample(40)
    rb.resize(10)
    assert not rb.update(sample, {"h": torch.ones(40, 2)}).updated_count


def test_a_sample_that_cannot_be_dated_is_refused():
    rb = buffer()
    rb.extend(steps(0, 24))
    sample = rb.sample(40)
    rb.extend(steps(24, 12))
    with pytest.raises(RuntimeError, match="track_generations=True"):
        rb.update(sample[1:].clone(), {"h": torch.ones(39, 2)})
    assert not rb["h"].any()
    assert "index_generation" not in rb.sample(1)
    check(rb, sample[1:])
    for twin in (rb, copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))):
        assert "index_generation" in twin.sample(1)


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"typo": torch.ones(2, 4, 2)}, KeyError),
        ({"h": torch.ones(4, 2, 2)}, SchemaError),
        ({"h": torch.ones(2, 4, 3)}, SchemaError),
        ({"h": torch.ones(2, 4, 2), "uid": torch.ones(2, 4)}, SchemaError),
        ({"h": "text"}, TypeError),
        (torch.ones(2, 4, 2), TypeError),
    ],
)
def test_bad_values_change_nothing(values, error):
    rb = buffer()
    rb.extend(steps(0, 8))
    with pytest.raises(error):
        rb.update(rb.sample(8).reshape(2, 4), values)
    assert not rb["h"].any()


def test_info_nested_keys_and_other_forms_of_values():
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(4), sampler=tr.SamplerWithoutReplacement())
    rb.extend({"a": {"x": torch.zeros(4)}, "y": torch.zeros(4, 1)})
    info = rb.sample(4, return_info=True)[1]
    index = info["index"]
    rb.update(info, {"a": {"x": index.numpy() * 1.0}, "y": index.reshape(2, 2).bfloat16()})
    assert rb[:]["a"]["x"].tolist() == rb[:]["y"].flatten().tolist() == [0, 1, 2, 3]


def test_rows_that_are_padded_trajectories():
    rb = buffer()
    rows = steps(0, T, 5)
    rows["collector", "mask"] = torch.arange(T) <= torch.arange(5)[:, None]
    rb.extend(rows)
    check(rb, rb.sample(6))
    check(rb, rb.sample(6).reshape(-1))
    with pytest.raises(SchemaError, match="whole"):
        rb.update(rb.sample(6)[:, :2], {"h": torch.ones(6, 2, 2)})


@pytest.mark.parametrize("read", ["sequence", "slices"])
def test_update_if_present_skips_padding_and_priorities_do_not_count_it(read):
    options = READS[read]()
    if read == "slices":
        options["sampler"] = tr.PrioritizedSliceSampler(24, 1.0, 1.0, **PADDED, pad_output=True)
    rb = buffer(tracked=True, **options)
    rb.extend(steps(0, 9))
    sample = rb.sample(16)
    real = sample["validity_mask" if read == "sequence" else ("collector", "mask")]
    patch = {"h": torch.where(real, 1.0, -1.0)[:, None].expand(-1, 2)}
    result = rb.update_if_present(
        index=sample["index"], generation=sample["index_generation"], patch=patch
    )
    assert torch.equal(result.updated, real)
    assert rb["h"].min() >= 0
    rb.update_priority(sample, torch.ones(len(sample)))
    assert rb.dropped_updates == 0


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("options", [{}, {"mix": "exact"}, {"sample_from_all": True}])
@pytest.mark.parametrize("read", ["rows", "sequence", "slices"])
def test_ensembles(read, options, nested):
    members = [buffer(**READS[read]()) for _ in range(2)]
    for number, member in enumerate(members):
        for start in (0, 15):
            member.extend(steps(1000 * number + start, 15))
    rb = tr.ReplayBufferEnsemble(*members, **options)
    rb = tr.ReplayBufferEnsemble(rb, mix="exact") if nested else rb
    for start in (30, 40):
        sample = rb.sample(16)
        members[0].extend(steps(start, 10))
        check(rb, sample, members)


def test_unlike_members():
    members = [buffer() for _ in range(3)]
    members[0].extend(steps(0, 1, width=3))
    members[1].extend(steps(1, 1, width=2))
    members[2].extend(steps(2, 1).exclude("h"))
    dense = tr.ReplayBufferEnsemble(*members, mix="exact", dense=True)
    result = dense.update(dense.sample(3), {"h": torch.arange(9.0).reshape(3, 3)})
    assert result.updated.tolist() == [True, True, False]
    assert latents(*members[:2]) == {0: [0, 1, 2], 10: [3, 4]}
    lazy = tr.ReplayBufferEnsemble(*members[:2], sample_from_all=True)
    sample = lazy.sample(2)
    with pytest.raises(SchemaError, match="member 1"):
        lazy.update(sample, {"h": torch.ones(2, 1, 3)})
    assert latents(*members[:2]) == {0: [0, 1, 2], 10: [3, 4]}
    assert isinstance(sample, LazyStackedTensorDict)
    lazy.update(sample, sample.select("h").apply(torch.neg))
    assert latents(*members[:2]) == {0: [0, -1, -2], 10: [-3, -4]}


def test_multi_agent_padding_states_and_absent_agents():
    def policy():
        return tr.PolicyReplayBuffer(8, unit="sequences", length=T, state_keys=["state"])

    def step(last, agents):
        own = {"h": torch.zeros(2), "state": torch.zeros(T), "next": {"done": torch.tensor(last)}}
        return TensorDict({agent: TensorDict(own).clone() for agent in agents})

    rb = tr.MultiAgentReplayBuffer({"a": policy(), "b": policy()})
    rb.extend([step(False, "ab"), step(True, "ab")])
    sample, values = rb.sample(1), {"h": torch.ones(1, T, 2), "state": torch.ones(1, T)}
    with pytest.raises(KeyError):
        rb.update(sample, {"a": values, "b": {"typo": torch.ones(1)}})
    assert not rb["a"]["h"].any()
    assert rb.update(sample, {"a": values})["a"].updated_count == 1
    assert rb["a"]["h"][0, :, 0].tolist() == [1, 1, 0, 0]
    assert rb["a"]["state"].all()

    rb = tr.MultiAgentReplayBuffer(policy(), policy_map={"a": "a", "b": "b"})
    rb.extend([step(False, "ab"), step(False, "a"), step(True, "a")])
    rb.flush()
    rb.update(rb.sample(1), dict.fromkeys("ab", values))
    assert [rb["joint"][a, "h"][0, :, 0].tolist() for a in "ab"] == [[1, 1, 1, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("transform", [None, lambda rows: rows])
def test_a_sample_from_before_the_first_update_can_be_refilled(transform):
    rb = buffer(transform=transform)
    rb.extend(steps(0, 24))
    sample = rb.sample(8)
    for start in (24, 36):
        rb.extend(steps(start, 12))
        check(rb, sample)
        rb.sample(8, out=sample)


def test_adopted_rows_take_priorities_and_updates_through_padding():
    sampler = tr.PrioritizedSampler(6, 1, 1, eps=0)
    rb = buffer(tr.TensorStorage(steps(0, 6)), sampler=sampler, sample_unit=tr.Sequence(T))
    sample = rb.sample(200)
    rb.update_tensordict_priority(sample.set("td_error", torch.full(sample.shape, 5.0)))
    assert sampler.priorities.tolist() == [5] * 6
    where = {"index": sample["index"], "generation": sample["index_generation"]}
    result = rb.update_if_present(**where, patch={"h": sample["h"] + 1})
    assert torch.equal(result.updated, sample["validity_mask"])


def test_an_adopted_row_that_was_overwritten_once_is_skipped():
    rb = buffer(tr.TensorStorage(steps(0, 6)), sampler=tr.SamplerWithoutReplacement(shuffle=False))
    sample = rb.sample(6)
    rb.extend(steps(10, 2))
    assert rb.update(sample, {"h": sample["h"] + 1}).updated.tolist() == [False] * 2 + [True] * 4
