"""Jagged leaves through each way of reading a buffer, and through what is built from buffers."""

import functools
import itertools

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

import tensorreplay as tr
from tests.ragged.serials import check, filled, ids_of, jagged, listed, rows, storage


def prioritized(serials=range(20), **options):
    return filled(serials, sampler=tr.PrioritizedSampler(64, 1, 1), **options)


def stepping(**options):
    serials = torch.arange(20)
    after = {"reward": torch.ones(20, 1), "done": (serials % 5 == 4)[:, None]}
    rb = tr.TensorDictReplayBuffer(storage=storage(), **options)
    rb.extend(rows(range(20), episode=serials // 5, next=after, x=serials.float()))
    return rb


def fixed_width(serials):
    """Its serials are 3 more than a multiple of 7, so all its ids are equally long."""
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(8), sampler=tr.PrioritizedSampler(8, 1, 1)
    )
    ids = torch.stack(list(map(ids_of, serials))).int()
    rb.extend(TensorDict(serial=serials, ids=ids, batch_size=[len(serials)]))
    return rb


def test_each_way_of_sampling_gives_whole_rows():
    rb = prioritized()
    out = rb.sample(4)
    earlier, values = out["ids"], listed(out["ids"])
    assert rb.sample(4, out=out) is out and check(out) == out["index"].tolist()
    assert listed(earlier) == values
    for batch in rb.sample_many(2, 3):
        check(batch)
    some = rb.sample(5, keys=["ids"])
    assert "more" not in some
    assert listed(some["ids"]) == [ids_of(slot).tolist() for slot in some["index"].tolist()]
    assert check(rb.latest(3)) == [17, 18, 19]
    check(filled(transform=tr.ToDevice("cpu")).sample(4))
    with pytest.raises(tr.SchemaError, match="ids"):
        rb.sample(4, out=tr.padded(out))


def test_prefetched_batches_are_saved_without_pickle(tmp_path):
    rb = filled(prefetch=2, batch_size=4, transform=torch.nn.Identity())
    check(rb.sample())
    rb.dumps(tmp_path)
    loaded = tr.load(tmp_path, transform=torch.nn.Identity())
    assert [check(loaded.sample()) for _ in range(4)] == [check(rb.sample()) for _ in range(4)]


def test_workers_send_jagged_batches():
    rb = filled(sampler=tr.SamplerWithoutReplacement(), batch_size=6)
    loader = DataLoader(rb.as_dataset(), None, num_workers=2, multiprocessing_context="fork")
    assert sorted(itertools.chain(*map(check, loader))) == list(range(20))


def test_an_update_writes_jagged_values_and_refuses_padding():
    rb = prioritized()
    batch = rb.sample(30)
    rb.remove(batch["index"][:1])
    with pytest.raises(tr.SchemaError, match="'ids' is ragged"):
        rb.update(batch, {"ids": tr.padded(batch)["ids"]})
    updated = rb.update(batch, {"ids": -batch["ids"], "serial": -batch["serial"]}).updated
    assert updated.tolist() == (batch["index"] != batch["index"][0]).tolist()
    for slot in range(20):
        sign = -1 if slot in batch["index"][updated] else 1
        assert torch.equal(rb.storage[slot]["ids"], sign * ids_of(slot))


def test_an_update_brings_a_ragged_key_that_no_write_has():
    rb = tr.TensorDictReplayBuffer(storage=storage(), sampler=tr.FIFOSampler())
    rb.extend(rows([1, 2, 4]).exclude("more"))
    batch = rb.sample(2)
    rb.update(batch, {("more", "points"): rows([1, 2])["more", "points"]})
    assert check(rb[:2]) == [1, 2] and not len(rb[2]["more", "points"])


def test_episodes_and_flat_views_keep_rows_whole():
    assert check(tr.Episodes(stepping())[1].data) == [5, 6, 7, 8, 9]
    for options in (
        {"sampler": tr.SliceSampler(slice_len=3)},
        {"sample_unit": tr.Sequence(3)},
        {"views": [tr.NStep(2, gamma=0.5)]},
        {"views": [tr.Windows({"x": [-1, 0]})]},
        {"views": [tr.Normalize(["x"], {"x": {"mean": 0.0, "std": 1.0}})]},
    ):
        check(stepping(**options).sample(6))


def test_what_needs_a_second_batch_dimension_is_refused_by_name():
    for options in (
        {"sampler": tr.SliceSampler(slice_len=3, output_layout="batch_time")},
        {"views": [tr.Windows({"ids": [0, 1]})]},
    ):
        with pytest.raises(tr.SchemaError, match="'ids' is ragged"):
            stepping(**options).sample(6)
        assert "ids" not in stepping(**options).sample(6, keys=["x"])
    with pytest.raises(TypeError, match="ragged"):
        tr.PolicyReplayBuffer(storage=storage())


def test_statistics_are_those_of_the_elements():
    values, statistics = rows(range(20))["more", "points"].values(), tr.Statistics.of(stepping())
    torch.testing.assert_close(statistics["more.points"].mean.float(), values.mean(0))
    view = tr.Normalize(["more"], statistics)
    ensemble = tr.ReplayBufferEnsemble(stepping(), stepping(), mix="exact", views=[view])
    batch = ensemble.sample(8)
    wanted = rows(batch["serial"].tolist())["more", "points"].values()
    found = view.invert("more.points", batch["more", "points"].values())
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("mix", ["parts", "exact"])
def test_an_ensemble_reads_and_writes_back(mix):
    members = prioritized(), prioritized(range(20, 30))
    ensemble = tr.ReplayBufferEnsemble(*members, mix=mix)
    batch = ensemble.sample(8)
    parts = batch.tensordicts if mix == "parts" else [batch]
    serials = [*itertools.chain(*map(check, parts))]
    assert tr.packed(batch)["serial"].tolist() == serials
    assert tr.padded(batch)["present", "ids"].sum() == sum(serial % 7 for serial in serials)
    again = ensemble[batch["index"]]
    assert torch.equal(tr.packed(again)["ids"], tr.packed(batch)["ids"])
    ensemble.update_priority(batch, torch.full(batch.shape, 5.0))
    assert sum((each.sampler.priorities == 5).sum() for each in members) == len(set(serials))
    ensemble.update(parts[0], {"ids": -parts[0]["ids"]})
    assert listed(ensemble[parts[0]["index"]]["ids"]) == listed(-parts[0]["ids"])


def test_ragged_rows_go_beside_those_of_one_width():
    plain = fixed_width([3, 10])
    ensemble = tr.ReplayBufferEnsemble(prioritized(), plain, mix="exact", dense=True)
    batch = ensemble.sample(8)
    assert listed(batch["ids"]) == [ids_of(serial).tolist() for serial in batch["serial"].tolist()]
    assert batch["present", "more", "points"].tolist() == [True] * 4 + [False] * 4
    assert not tr.padded(batch)["present", "more", "points"][4:].any()
    ensemble.update(batch, {"ids": batch["ids"] * 0})
    assert not plain[batch["index", "index"][4:]]["ids"].any()


def test_stacked_dense_parts_are_padded():
    members = filled(), fixed_width([3, 10])
    batch = tr.ReplayBufferEnsemble(*members, dense=True, fill={"ids": -1}).sample(8)
    assert batch.shape == (2, 4) and torch.equal(batch["present", "ids"], batch["ids"] >= 0)
    wanted = torch.cat([ids_of(serial) for serial in batch["serial"].flatten().tolist()])
    assert torch.equal(batch["ids"][batch["present", "ids"]], wanted)
    batch = tr.dense_batch(tr.ReplayBufferEnsemble(*members).sample(8))
    assert torch.equal(batch["present", "ids"].sum(-1), batch["serial"] % 7)


@pytest.mark.parametrize("transform", [tr.packed, functools.partial(tr.padded, multiple_of=8)])
def test_an_ensemble_takes_the_transforms(transform):
    ensemble = tr.ReplayBufferEnsemble(
        prioritized(), prioritized(), mix="exact", transform=transform
    )
    batch = ensemble.sample(6)
    assert batch["index", "index"].tolist() == batch["serial"].tolist()
    ensemble.update_priority(batch, torch.ones(6))
    for rb in (ensemble, filled(transform=transform)):
        assert {"offsets", "present"} & {*rb.sample(6, keys=["ids"]).keys()}


def test_a_routed_write_is_split_or_changes_nothing():
    members = [tr.TensorDictReplayBuffer(storage=storage()) for _ in range(2)]
    ensemble = tr.ReplayBufferEnsemble(*members, routing_key="to")
    ensemble.extend(rows(range(9), to=torch.arange(9) % 2))
    with pytest.raises(tr.SchemaError, match="room"):
        huge = jagged([torch.arange(1), torch.arange(5000)])
        ensemble.extend(rows([1, 2], to=torch.arange(2), ids=huge))
    assert [check(member[:]) for member in members] == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]
