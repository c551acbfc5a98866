"""An ensemble's `remove`, `subset` and `split_episodes`: what is drawn, and with what weights."""

import pytest
import torch

import tensorreplay as tr
from tensorreplay import NStep, ReplayBufferEnsemble
from tests.ensemble.members import (
    by_serial,
    counts_of,
    ids_of,
    member,
    members,
    stepping,
    transitions,
    weighted,
)
from tests.helpers import assert_frequencies, assert_priorities, buffer, prioritized, rows

MIXES = ["parts", "exact", "priority", "epoch"]
every_mix = pytest.mark.parametrize("mix", MIXES)
WAYS = ["remove", "predicate", "indices", "nested"]


def mixed(mix, *members, **options):
    return ReplayBufferEnsemble(*members, mix=mix, **options)


def drawn(rb, size=400):
    return set(rb.sample(size)["serial"].flatten().tolist())


def assert_serials(sample, chances):
    assert_frequencies(sample["serial"], [chances.get(serial, 0) for serial in range(300)])


def narrowed(way, pair, **options):
    """An ensemble of two members of four rows, which may draw only 1, 2, 3 and 101, 103."""
    if way == "nested":
        pair = [pair[0], ReplayBufferEnsemble(pair[1], mix=options["mix"])]
    rb = ReplayBufferEnsemble(*pair, **options)
    if way == "remove":
        assert rb.remove(([0, 1, 1], [0, 0, 2])) == 3
        return rb
    if way == "indices":
        return rb.subset({0: [1, 2, 3], 1: torch.tensor([False, True, False, True])})
    return rb.subset(lambda rows: (rows["serial"] % 100 > 0) & (rows["serial"] != 102))


def unequal():
    """The rows that `narrowed` leaves out have the lowest and the highest priorities."""
    return [weighted(0, [0.01, 1.0, 2.0, 3.0]), weighted(1, [50.0, 2.0, 0.01, 6.0])]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({"mix": "exact", "p": [3, 4]}, [1, 1, 1, 2, 2]),
        ({"mix": "exact", "p": "size"}, [1] * 5),
        ({"mix": "exact", "p": "sampleable"}, [1] * 5),
        ({"mix": "parts", "sample_from_all": True}, [2, 2, 2, 3, 3]),
        ({"mix": "parts", "p": "size", "num_buffer_sampled": 1400}, [1] * 5),
    ],
    ids=str,
)
def test_uniform_draws_are_among_the_rows_that_are_left(way, options, chances):
    rb = narrowed(way, [member(0, 4), member(1, 4)], **options)
    assert_serials(rb.sample(1400), dict(zip([1, 2, 3, 101, 103], chances, strict=True)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("options", "chances", "weights"),
    [
        # Within their members the rows have n P = 1/2, 1, 3/2 and 1/2, 3/2.
        ({"mix": "exact"}, [2, 4, 6, 3, 9], [1, 1 / 2, 1 / 3, 1, 1 / 3]),
        (
            {"mix": "exact", "comparable_weights": "union"},
            [2, 4, 6, 3, 9],
            [1, 1 / 2, 1 / 3, 2 / 3, 2 / 9],
        ),
        ({"mix": "parts", "sample_from_all": True}, [2, 4, 6, 3, 9], [1, 1 / 2, 1 / 3, 1, 1 / 3]),
        ({"mix": "priority"}, [1, 2, 3, 2, 6], [1, 1 / 2, 1 / 3, 1 / 2, 1 / 6]),
    ],
    ids=["exact", "union", "parts", "priority"],
)
def test_prioritized_draws_and_weights_count_only_those_rows(way, options, chances, weights):
    sample, left = narrowed(way, unequal(), **options).sample(4000), [1, 2, 3, 101, 103]
    assert_serials(sample, dict(zip(left, chances, strict=True)))
    assert list(by_serial(sample, "priority_weight").values()) == pytest.approx(weights)


@pytest.mark.parametrize("way", WAYS)
def test_a_uniform_members_size_in_the_union_is_of_those_rows(way):
    rb = narrowed(way, [unequal()[0], member(1, 4)], mix="exact", comparable_weights="union")
    weights = by_serial(rb.sample(600), "priority_weight")
    assert list(weights.values()) == pytest.approx([1, 1 / 2, 1 / 3, 1 / 3, 1 / 3])


def test_the_weights_of_slices_count_only_their_starts():
    def sliced(position, last):
        sampler = tr.PrioritizedSliceSampler(100, alpha=1, beta=1, eps=0, slice_len=2)
        rb = stepping(position, [4], sampler=sampler)
        rb.update_priority(torch.arange(4), [1.0, 1.0, 1.0, last])
        return rb

    rb = mixed("exact", sliced(0, 0.01), sliced(1, 100.0))
    assert rb.sample(200)["priority_weight"].tolist() == pytest.approx([1] * 200)
    rb[1].remove([1])
    sample = rb.sample(200)
    assert set(sample["serial"][100:].tolist()) == {102, 103}
    assert sample["priority_weight"].tolist() == pytest.approx([1] * 200)


@pytest.mark.parametrize("way", WAYS)
def test_an_epoch_has_each_of_those_rows_once(way):
    rb = narrowed(way, [member(0, 4), member(1, 4)], mix="epoch", batch_size=2)
    for _ in range(3):
        assert sorted(torch.cat(list(rb))["serial"].tolist()) == [1, 2, 3, 101, 103]


# Removal.


def test_a_removal_in_the_middle_of_an_epoch_repeats_no_row():
    rb = mixed("epoch", *members(2), batch_size=4)
    batches = iter(rb)
    seen = next(batches)["serial"].tolist()
    gone, *others = sorted({*range(5), *range(100, 105)} - set(seen))
    rb.remove(([gone // 100], [gone % 100]))
    assert sorted(torch.cat(list(batches))["serial"].tolist()) == others


FORMS = {
    "sample": lambda rb: (sample := rb.sample(4), sample),
    "info": lambda rb: rb.sample(4, return_info=True),
    "index": lambda rb: (sample := rb.sample(4), sample["index"]),
    "rows": lambda rb: (sample := rb.sample(4).flatten()[1:3], sample),
    "row": lambda rb: (sample := rb.sample(4).flatten()[1], sample),
    "parts": lambda rb: (torch.cat([*(parts := rb.sample_parts(4)).values()]), parts),
}


@every_mix
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("nested", [False, True])
def test_any_form_of_a_sample_is_removed(mix, form, nested):
    own = [member(at, make=prioritized if mix == "priority" else buffer) for at in range(3)]
    rb = mixed(mix, own[0], mixed(mix, *own[1:])) if nested else mixed(mix, *own[:2])
    sample, named = FORMS[form](rb)
    gone = set(sample["serial"].flatten().tolist())
    assert (rb.remove(named), rb.remove(named)) == (len(gone), 0)
    left = {serial for each in own for serial in each["serial"].tolist()}
    assert left == {100 * at + slot for at in range(3) for slot in range(5)} - gone
    assert rb.stats()["size"] == (15 if nested else 10) - len(gone)
    assert not drawn(rb) & gone


def test_a_lazy_sample_and_a_member_of_several_environments():
    lanes = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8, ndim=2))
    lanes.extend(rows(100, 106, x=torch.zeros(6)).reshape(2, 3))
    rb = ReplayBufferEnsemble(member(0), lanes, sample_from_all=True)
    gone = set((sample := rb.sample(2))["serial"].flatten().tolist())
    assert rb.remove(sample) == 2
    assert drawn(rb) == {*range(5), *range(100, 106)} - gone


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (([0, 1], [0, 7]), IndexError, "member 1"),
        (([0, 1], [0, -1]), IndexError, "negative"),
        (([0, 5], [0, 0]), IndexError, "id 5"),
        (torch.tensor([0]), TypeError, "whose rows"),
    ],
)
def test_a_refused_removal_changes_no_member(index, error, message):
    rb = mixed("exact", *members(2))
    with pytest.raises(error, match=message):
        rb.remove(index)
    assert rb.stats()["size"] == 10


def test_a_late_update_revives_nothing_and_a_late_removal_spares_the_new_row():
    rb = mixed("priority", weighted(0, [1.0] * 8), weighted(1, [1.0]))
    sample = rb.sample(400)
    first = sample[sample["serial"] == 0]
    rb.remove(first)
    rb.update_priority(first, 100.0)
    assert 0 not in drawn(rb)
    rb[0].extend(rows(8, 9))
    assert rb.remove(first) == 0
    assert 8 in drawn(rb)


def test_the_rows_of_a_member_that_has_left_stay():
    rb = mixed("exact", *members(2))
    sample, gone = rb.sample(2), rb.remove_member(0)
    assert (rb.remove(sample), len(gone)) == (1, 5)


def test_the_one_call_for_uniform_members_gives_way_and_returns():
    rb = mixed("exact", member(0, 8), member(1, 2))
    assert len(drawn(rb)) == 10
    rb[0].remove([0, 1])
    assert drawn(rb) == {*range(2, 8), 100, 101}
    rb[0].extend(rows(8, 10))
    assert_serials(rb.sample(1600), dict.fromkeys(range(2, 10), 1) | {100: 4, 101: 4})


def test_prefetched_batches_lose_removed_rows():
    rb = mixed("exact", *members(2), prefetch=2, batch_size=100)
    rb.sample()
    rb.synchronize()
    rb.remove(([0, 1], [0, 4]))
    assert not {0, 104} & set(torch.cat([rb.sample() for _ in range(3)])["serial"].tolist())


def test_a_member_with_nothing_left_is_short():
    pair = members(2)
    pair[1].remove(slice(None))
    assert not mixed("exact", *pair).can_sample(2)
    with pytest.raises(RuntimeError, match="member 1 has no row that may be drawn"):
        mixed("exact", *pair).sample(2)
    assert drawn(mixed("exact", *pair, on_short="skip")) == set(range(5))
    assert drawn(mixed("epoch", *pair)) == set(range(5))


@pytest.mark.parametrize("way", ["remove", "subset"])
def test_an_ensembles_n_step_sums_stop_before_a_row_that_is_left_out(way):
    rb = mixed("exact", stepping(0, [4]), stepping(1, [4]), views=[NStep(3, gamma=1.0)])
    rb.sample(2)
    if way == "remove":
        rb.remove(([0], [2]))
    else:
        rb = rb.subset(lambda rows: rows["serial"] != 2)
    sums = by_serial(rb.sample(300), ("next", "reward"))
    assert sums == {0: 2, 1: 1, 3: 1, 100: 3, 101: 3, 102: 2, 103: 1}


# Subsets.


def test_a_subset_shares_rows_follows_writes_and_keeps_names_ids_and_weights():
    rb = mixed("exact", *members(3), names=["a", "b", None], p=[1, 1, 3], routing_key="to")
    rb.remove_member("a")
    even = rb.subset(lambda rows: rows["serial"] % 2 == 0)
    assert list(even.members) == ["b", 2]
    assert even["b"].storage is rb["b"].storage
    assert counts_of(even.sample(8), 3) == [0, 2, 6]
    rb["b"].extend(rows(105, 107))
    assert drawn(even) == {100, 102, 104, 106, 200, 202, 204}
    rb.remove((sample := even.sample(400))[sample["serial"] > 200])
    assert drawn(even) == {100, 102, 104, 106, 200}
    with pytest.raises(RuntimeError, match="a subset shares its rows"):
        even.empty()


def test_a_member_that_is_left_out_stays_whole():
    rb = mixed("exact", *members(2), names=["a", "b"])
    assert drawn(rb.subset({"b": [1]})) == {*range(5), 101}
    with pytest.raises(KeyError, match="no member 'c'"):
        rb.subset({"c": [1]})
    with pytest.raises(TypeError, match="a predicate, or a dict"):
        rb.subset([1])


def test_a_subsets_priorities_are_its_own():
    rb = mixed("exact", weighted(0, [1.0, 2.0]), weighted(1, [3.0]))
    subset = rb.subset({0: [1], 1: [0]})
    subset.update_priority(subset.sample(2), [7.0, 8.0])
    assert_priorities(rb[0], [1, 2])
    assert_priorities(subset[1], [8])


@pytest.mark.parametrize(
    ("given", "options", "counts"),
    [
        ({"mix": "exact", "p": [1, 9]}, {"p": [3, 1]}, [15, 5]),
        ({"mix": "exact", "p": [1, 9]}, {"temperature": 2}, [5, 15]),
        ({"mix": "exact", "p": [1, 9]}, {"mix": "epoch"}, [5, 5]),
        ({"p": [1, 9], "lazy": True}, {"mix": "exact"}, [2, 18]),
        ({"p": [1, 9]}, {"sample_from_all": True}, [10, 10]),
        ({"sample_from_all": True}, {"mix": "exact"}, [10, 10]),
    ],
    ids=str,
)
def test_options_replace_the_ensembles(given, options, counts):
    rb = ReplayBufferEnsemble(*members(2), **given)
    subset = rb.subset(lambda rows: rows["serial"] >= 0, batch_size=20, **options)
    assert counts_of(subset.sample(), 2) == counts


def test_each_member_of_a_subset_or_a_side_gets_a_sampler_of_its_own():
    rb = mixed("exact", *(stepping(at, [1] * 4, prioritized) for at in range(2)))
    in_order = tr.SamplerWithoutReplacement(shuffle=False)
    subset = rb.subset({0: [1, 2], 1: [0, 3]}, sampler=in_order)
    assert subset.sample(4)["serial"].tolist() == [1, 2, 100, 103]
    sides = rb.split_episodes([0.5, 0.5], sampler=tr.RandomSampler(), mix="epoch", batch_size=8)
    assert sorted(s for side in sides for s in side.sample()["serial"].tolist()) == [
        *range(4),
        *range(100, 104),
    ]


# Splits.


def episodes_of(rb):
    """The episodes of two rows that an ensemble draws from, having checked that they are whole."""
    serials = drawn(rb, 2000)
    assert serials == {serial ^ 1 for serial in serials}
    return {serial // 2 for serial in serials}


def twenty_episodes(mix="exact", nested=False, **options):
    make = prioritized if mix == "priority" else buffer
    first, second = (stepping(at, [2] * 10, make) for at in range(2))
    options |= {"sample_from_all": True} if mix == "parts" else {}
    return mixed(mix, first, mixed(mix, second) if nested else second, **options)


@every_mix
@pytest.mark.parametrize("nested", [False, True])
def test_each_member_is_split_and_later_episodes_fall_to_one_side(mix, nested):
    rb = twenty_episodes(mix, nested)
    sides = rb.split_episodes([0.8, 0.2], seed=3)
    train, valid = map(episodes_of, sides)
    assert (len(train), sorted(episode // 50 for episode in valid)) == (16, [0, 0, 1, 1])
    assert not train & valid
    for row in transitions(0, [2] * 10, start=20):
        rb[0].add(row)
    more_train, more_valid = map(episodes_of, sides)
    assert (train < more_train, valid <= more_valid) == (True, True)
    assert sorted([*more_train, *more_valid]) == [*range(20), *range(50, 60)]


def test_the_sides_stay_after_a_resume(tmp_path):
    rb = twenty_episodes(names=["a", "b"])
    train, valid = rb.split_episodes([0.7, 0.3])
    rb["b"].extend(transitions(1, [2] * 10, start=20))
    train.dumps(tmp_path)
    resumed = mixed("exact", buffer(100), buffer(100), names=["a", "b"]).split_episodes([0.7, 0.3])
    resumed[0].loads(tmp_path)
    assert list(map(episodes_of, resumed)) == [episodes_of(train), episodes_of(valid)]


@pytest.mark.parametrize("mix", ["exact", "priority"])
def test_draws_and_weights_on_a_side_are_those_of_its_rows_alone(mix):
    whole = [stepping(at, [2] * 4, prioritized, eps=0.0) for at in range(2)]
    for at, each in enumerate(whole):
        each.update_priority(torch.arange(8), 1.0 + torch.arange(8) * (1 + at))
    for side in mixed(mix, *whole).split_episodes([0.5, 0.5]):
        masses = [{s: 1 + s % 100 * (1 + at) for s in side[at]["serial"].tolist()} for at in (0, 1)]
        totals = [sum(own.values()) if mix == "exact" else 1 for own in masses]
        chances = {s: m / totals[at] for at in (0, 1) for s, m in masses[at].items()}
        sample = side.sample(4000)
        assert_serials(sample, chances)
        weights = {serial: min(chances.values()) / chance for serial, chance in chances.items()}
        assert by_serial(sample, "priority_weight") == pytest.approx(weights)


def test_offline_to_online_splits_into_its_own_kind():
    rb = tr.OfflineToOnlineReplayBuffer(stepping(0, [2] * 10), online_capacity=100)
    rb.anneal(1, 2)
    train, valid = rb.split_episodes([0.5, 0.5])
    assert not ids_of(train.sample(8)).any()
    train.extend(transitions(1, [2] * 20))
    assert (counts_of(valid.sample(8), 2), len(train) + len(valid)) == ([2, 6], 60)
    train.anneal(3, 4)
    assert (train.offline_fraction, rb.offline_fraction) == (0.125, 0.25)
    assert not episodes_of(train) & episodes_of(valid)


def test_the_sides_of_a_shared_ensemble_are_shared():
    online = tr.OfflineToOnlineReplayBuffer(stepping(0, [2] * 10), online_capacity=8)
    for rb in (twenty_episodes(nested=True), online):
        train, valid = rb.share().split_episodes([0.5, 0.5])
        assert train.shared
        assert not episodes_of(train) & episodes_of(valid)


def test_a_member_without_episodes_is_named():
    with pytest.raises(ValueError, match=r"no episodes to split.*member 1"):
        mixed("exact", stepping(0), stepping(1, writer=tr.ReservoirWriter())).split_episodes(
            [0.5, 0.5]
        )
