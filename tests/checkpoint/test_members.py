"""A load matches members by name, and restores settings unless the user keeps theirs."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorreplay as tr
from tensorreplay.checkpoint import CheckpointError
from tests.checkpoint import curated, kinds
from tests.checkpoint.curated import REWARD, SIDES, stored
from tests.checkpoint.kinds import plain, steps
from tests.ensemble.test_checkpoints import Shift
from tests.helpers import assert_priorities, buffer, prioritized, rows, serials

pytestmark = pytest.mark.filterwarnings("error:The load restores")
FIRST = {"a": 0, "b": 100, "c": 200, None: 300}


def ensemble(names, fill=0, **options):
    members = [(buffer if options.get("mix") == "epoch" else prioritized)(8) for _ in names]
    for name, member in zip(names, members, strict=True) if fill else ():
        member.extend(rows(FIRST[name], FIRST[name] + fill))
    return tr.ReplayBufferEnsemble(*members, names=list(names), **{"mix": "exact", **options})


def held(rb):
    return {name: serials(member) for name, member in rb.members.items()}


@pytest.fixture(params=["folder", "state dict"])
def loader(request, tmp_path):
    """Save a buffer, and return what loads that into another."""

    def loader(rb):
        if request.param == "folder":
            rb.dumps(tmp_path)
            return lambda into, **options: into.loads(tmp_path, **options)
        state = rb.state_dict()
        return lambda into, **options: into.load_state_dict(state, **options)

    return loader


@pytest.mark.parametrize("shared", [False, True])
def test_members_are_matched_by_name(loader, shared):
    p = {"a": 1, "b": 2, "c": 5}
    rb, other = ensemble("abc", 2, p=p), ensemble("cab", p=p, shared=shared)
    rb["b"].update_priority(torch.arange(2), torch.tensor([3.0, 4.0]))
    rb.p = [5, 2, 1]
    rb.sample(8)
    loader(rb)(other)
    assert held(other) == held(rb)
    assert_priorities(other["b"], [3, 4])
    assert [other.member_stats()[name]["rows_sampled"] for name in "abc"] == [5, 2, 1]
    sample = other.sample(8)
    assert (sample["serial"] // 100).tolist() == [2, 0, 0, 0, 0, 0, 1, 1]
    assert sample["index", "buffer_ids"].tolist() == [0, 1, 1, 1, 1, 1, 2, 2]


def test_a_schedule_and_transforms_follow_their_members(loader):
    schedule = {0: {"a": 1}, 4: {"b": 1}}
    rb = ensemble("ab", 2, schedule=schedule, transforms=[Shift(1), Shift(2)])
    other = ensemble("ba", schedule=schedule, transforms=[Shift(0), Shift(0)])
    rb.sample(4)
    loader(rb)(other)
    assert other.sample(4)["shift"].tolist() == [2, 1, 1, 1]


def test_another_order_begins_a_new_epoch_and_drops_prefetched_batches(loader):
    rb, other = (ensemble(n, 4, mix="epoch", batch_size=2, prefetch=1) for n in ("ab", "ba"))
    rb.sample(), other.sample()
    loader(rb)(other)
    epoch = torch.cat(list(other))
    assert sorted(epoch["serial"].tolist()) == [0, 1, 2, 3, 100, 101, 102, 103]
    assert torch.equal(epoch["index", "buffer_ids"], (epoch["serial"] < 100).long())


@pytest.mark.parametrize("mix", ["exact", "parts", "priority", "epoch"])
@pytest.mark.parametrize("names", ["b", "cab", "cb", [None, "b", "a"]], ids=str)
def test_added_and_dropped_members_on_request(loader, names, mix):
    load, rb = loader(ensemble("ab", 3, mix=mix)), ensemble(names, 1, mix=mix)
    before = plain(stored(rb))
    with pytest.raises(CheckpointError, match=r"\['a', 'b'\].*strict=False"):
        load(rb)
    assert plain(stored(rb)) == before
    load(rb, strict=False)
    assert [len(each) for each in rb.members.values()] == [1 + 2 * (n in ("a", "b")) for n in names]
    assert rb.sample(len(names)).numel() == len(names)
    loader(rb)(rb)


def test_other_members_keep_the_programs_weights(loader):
    rb = ensemble("cb", 1, p=[1, 3])
    loader(ensemble("ab", 3, p=[9, 1]))(rb, strict=False)
    assert rb.p.tolist() == [0.25, 0.75]


def test_no_member_in_common_is_refused(loader):
    with pytest.raises(CheckpointError, match="None is in both"):
        loader(ensemble("ab", 3))(ensemble("c"), strict=False)


def test_members_without_names_go_by_place(loader):
    rb = ensemble([None, None])
    loader(ensemble("ab", 1))(rb)
    assert held(rb) == {0: [0], 1: [100]}


def nested(inner, outer, fill=0):
    members = {"inner": ensemble(inner, fill), "c": buffer(8, fill)}
    return tr.ReplayBufferEnsemble(*(members[name] for name in outer), names=outer, mix="exact")


def test_nested_ensembles(loader):
    load = loader(nested("ab", ["inner", "c"], 2))
    whole, part, one = (nested("ba", ["c", "inner"]) for _ in range(3))
    load(whole)
    load(part, member="inner")
    load(one, member=["inner", "b"])
    load(inner := ensemble("ba"), member="inner")
    assert held(whole["inner"]) == held(part["inner"]) == held(inner)
    assert held(inner) == {"a": [0, 1], "b": [100, 101]}
    assert held(one["inner"]) == {"a": [], "b": [100, 101]}
    assert [len(each["c"]) for each in (whole, part, one)] == [2, 0, 0]
    assert whole.sample(4).shape == (4,)
    load(fewer := nested("b", ["inner"]), strict=False)
    assert set(serials(fewer.sample(4))) <= {100, 101}


@pytest.mark.parametrize("member", ["b", 1, np.int64(1), ["b"]], ids=repr)
def test_one_member_alone(loader, member):
    load, alone, rb = loader(ensemble("ab", 2)), prioritized(8), ensemble("cb", 1)
    load(alone, member=member)
    load(rb, member=member)
    assert serials(alone) == [100, 101]
    assert held(rb) == {"c": [200], "b": [100, 101]}
    load(rb["c"], member=member)
    load((uniform := buffer()).storage, member=member)
    assert serials(rb["c"]) == serials(uniform) == [100, 101]


def test_one_member_is_rebuilt_with_only_its_own_code(tmp_path):
    first, second = buffer(8, 2, transform=torch.neg), buffer(8, 3, transform=torch.clone)
    tr.ReplayBufferEnsemble(first, second, names=["a", "b"]).dumps(tmp_path)
    assert serials(tr.load(tmp_path, member="b", transform=torch.clone, max_size=2)) == [1, 2]


def test_what_names_no_member(loader):
    load, rb = loader(ensemble("ab", 2)), ensemble("cb")
    for into, member, message in [
        (rb, "z", r"no member 'z'; they are \['a', 'b'\]"),
        (rb, 2, "no member 2"),
        (rb, "a", "this ensemble has no member 'a'"),
        (rb, ["b", "x"], "no member 'x'"),
        (prioritized(), None, r"\['a', 'b'\] with member="),
        (prioritized().storage, None, "pass member="),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(into, member=member)
    for member in (1.0, True, []):
        with pytest.raises(TypeError, match="member must be"):
            load(rb, member=member)
    with pytest.raises(CheckpointError, match="into one member"):
        loader(prioritized(8, 2))(rb)
    assert held(rb) == {"c": [], "b": []}


def tuned(p=(1, 3), alpha=0.5, n=2, gamma=0.5, **options):
    members = [prioritized(16, alpha=alpha) for _ in range(2)]
    for member in members:
        member.extend(steps(0, 10, REWARD))
        member.update_priority(torch.arange(10), torch.arange(10) + 1.0)
    views = [tr.NStep(n, gamma)]
    return tr.ReplayBufferEnsemble(*members, p=p, mix="exact", views=views, **options)


def settings(rb):
    return rb.p.tolist(), rb.sampler.alpha, rb._views[0].n, rb._views[0].gamma


SAVED, OTHER = ([0.25, 0.75], 0.5, 2, 0.5), ([0.5, 0.5], 1.0, 3, 0.25)


def test_other_settings_are_restored_with_one_warning(loader):
    load, rb = loader(tuned()), tuned(*OTHER)
    with pytest.warns(UserWarning, match="keep_settings") as caught:
        load(rb)
    (warning,) = caught
    assert warning.filename == __file__
    for words in ("p of the", "0.5, and is given as 1.0", "n of the NStep", "gamma of"):
        assert words in str(warning.message)
    assert settings(rb) == SAVED
    load(rb)
    load(quiet := tuned(*OTHER), keep_settings=False)
    assert settings(quiet) == SAVED


def test_settings_that_moved_during_the_run_are_restored_in_silence(loader, tmp_path):
    rb = tuned()
    rb.p, rb.sampler.alpha, rb._views[0].n, rb._views[0].gamma = OTHER
    rb.dumps(tmp_path / "first")
    for saved in (rb, tr.load(tmp_path / "first")):
        for keep in (None, True):
            loader(saved)(resumed := tuned(p=[2, 6]), keep_settings=keep)
            assert settings(resumed) == OTHER


def test_the_user_keeps_theirs(loader):
    rb, kept = tuned(), tuned(*OTHER)
    rb.sampler.beta = 0.75
    loader(rb)(kept, keep_settings=True)
    assert (settings(kept), kept.sampler.beta) == (OTHER, 0.75)
    like = tuned(*OTHER)
    like.sampler.beta = 0.75
    batches = [each.evaluation_sample(8, generator=torch.Generator()) for each in (kept, like)]
    assert plain(batches[0]) == plain(batches[1])
    loader(kept)(tuned(*OTHER))
    with pytest.warns(UserWarning, match="keep_settings"):
        loader(kept)(tuned())


def test_the_user_keeps_some(loader):
    load, rb = loader(tuned()), tuned(*OTHER)
    with pytest.raises(ValueError, match=r"\['gama'\].*'gamma'"):
        load(rb, keep_settings=["gama"])
    with pytest.raises(UserWarning):
        load(rb)
    assert settings(rb) == OTHER
    load(rb, keep_settings=["p", "gamma"])
    assert settings(rb) == ([0.5, 0.5], 0.5, 2, 0.25)


def test_batches_that_were_prefetched_with_other_settings_are_dropped(loader):
    rb, kept = (tuned(p, batch_size=4, prefetch=2) for p in ([1, 0], [0, 1]))
    rb.sample()
    loader(rb)(kept, keep_settings=True)
    assert kept.sample()["index", "buffer_ids"].tolist() == [1] * 4


def test_an_offline_fraction_is_a_setting(loader):
    def make(fraction):
        return tr.OfflineToOnlineReplayBuffer(
            buffer(8, 8), online_capacity=8, offline_fraction=fraction
        )

    (rb := make(0.5)).anneal(1, 2)
    load, restored, kept = loader(rb), make(0.75), make(0.75)
    with pytest.warns(UserWarning, match="offline_fraction"):
        load(restored)
    load(kept, keep_settings=True)
    assert (restored.offline_fraction, kept.offline_fraction) == (0.25, 0.75)


@pytest.mark.parametrize(
    ("part", "name", "values"),
    [
        (lambda **given: tr.SoftmaxSampler("x", **given), "temperature", (2.0, 3.0)),
        (tr.StalenessAwareSampler, "max_staleness", (2, 3)),
        (lambda **given: tr.PrioritizedSampler(8, 1, 1, **given), "eps", (0.5, 0.25)),
        (lambda **given: tr.Hindsight(kinds.reached, **given), "her_ratio", (0.5, 0.25)),
        (lambda **given: tr.Hindsight(kinds.reached, **given), "strategy", ("final", "future")),
    ],
)
def test_each_other_setting(loader, part, name, values):
    parts = saved, restored, kept = [part(**{name: values[at]}) for at in (0, 1, 1)]
    given = getattr(kept, name)
    rbs = [buffer(**{"views": [p]} if isinstance(p, tr.View) else {"sampler": p}) for p in parts]
    with pytest.warns(UserWarning, match=name):
        loader(rbs[0])(rbs[1])
    loader(rbs[0])(rbs[2], keep_settings=True)
    assert getattr(restored, name) == getattr(saved, name) != given == getattr(kept, name)


def test_an_infinite_setting(loader):
    rb, other = (ensemble("ab", 1, temperature=each) for each in (float("inf"), 2))
    loader(rb)(rb)
    with pytest.warns(UserWarning, match="began as inf"):
        loader(rb)(other)
    assert other.sampler.temperature == float("inf")


def test_settings_and_members_of_format_1():
    rb = tr.ReplayBufferEnsemble(buffer(16), prioritized(16, beta=0.5), names=["new", "online"])
    with pytest.warns(UserWarning, match="alpha .* began as 0.7"):
        rb.loads(curated.DATASET.with_name("ensemble_scheduled"), strict=False)
    assert (len(rb["new"]), len(rb["online"]), rb.sampler.alpha) == (0, 16, 0.7)


def test_counting_may_begin_or_end_at_a_resume(loader):
    counted, uncounted = buffer(8, 2, count_draws=True), buffer(8, 3)
    counted.sample(4)
    loader(counted)(buffer())
    loader(uncounted)(counted)
    assert counted.draw_counts().tolist() == [0, 0, 0]


def sides_after(rb, start, stop):
    sides = rb.split_episodes(SIDES, seed=3)
    kinds.write_members(rb, start, stop)
    return [[member.drawable_index().tolist() for member in s.members.values()] for s in sides]


def pair():
    return tr.ReplayBufferEnsemble(*(buffer(64) for _ in range(2)), mix="exact")


def test_episodes_keep_their_side_in_a_new_process(tmp_path):
    rb = pair()
    for start in range(0, 92, 23):  # It wraps, and the save is in the middle of an episode.
        sides_after(rb, start, start + 23)
    rb.dumps(tmp_path)
    expected = sides_after(rb, 92, 120)
    program = (
        "import sys, tensorreplay; from tests.checkpoint.test_members import sides_after;"
        "print(sides_after(tensorreplay.load(sys.argv[1]), 92, 120))"
    )
    root = curated.DATASET.parents[3]
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=root)
    assert json.loads(output) == expected


@pytest.mark.parametrize("saved", ["whole", "train"])
def test_a_split_that_is_made_before_the_load(loader, saved):
    def program():
        train, valid = (whole := pair()).split_episodes(SIDES)
        return {"whole": whole, "train": train, "valid": valid}

    first, second = program(), program()
    kinds.write_members(first["whole"], 0, 92)
    first["train"].remove(first["train"].sample(4))
    kinds.write_members(second["whole"], 3, 30)
    second["valid"].sample(2)
    loader(first[saved])(second[saved])
    for each in (first, second):
        kinds.write_members(each["whole"], 92, 120)
    for name in first:
        assert plain(stored(second[name])) == plain(stored(first[name]))


@pytest.mark.parametrize(("fractions", "seed"), [(SIDES, 4), ((0.5, 0.5), 3)])
def test_another_split_is_refused(loader, fractions, seed):
    load = loader(curated.training(curated.filled(kinds.buffer())))
    side = kinds.buffer().split_episodes(fractions, seed=seed)[0]
    with pytest.raises(CheckpointError, match=r"\[0.6, 0.4\] with seed 3.*change sides"):
        load(side)
    assert not len(side.storage)
    load(side, strict=False)
    assert 0 < len(side) < len(side.storage)


def test_subsets_of_a_buffer_that_is_loaded(loader):
    rb = buffer(8, 3)
    listed, odd = rb.subset([1]), rb.subset(lambda rows: rows["serial"] % 2 == 1)
    loader(buffer(8, 6))(rb)
    assert (serials(listed), serials(odd)) == ([], [1, 3, 5])


def test_a_subset_and_a_whole_buffer_do_not_stand_in_for_each_other_in_silence(loader):
    listed, side = buffer(8, 4).subset([1, 2]), kinds.buffer()
    with pytest.raises(CheckpointError, match="subset"):
        loader(listed)(buffer())
    with pytest.raises(CheckpointError, match="subset"):
        loader(buffer(8, 4))(listed)
    assert serials(listed) == [1, 2]
    side.extend(steps(0, 10))
    with pytest.raises(CheckpointError, match="subset"):
        loader(listed)(curated.training(side))
