"""An ensemble's diagnostics, its members' counters, and draws that leave both alone."""

import copy
import math

import pytest
import torch

import tensorreplay as tr
from tensorreplay import ReplayBufferEnsemble
from tests.ensemble.members import by_serial, counts_of, ids_of, member, members, weighted
from tests.helpers import assert_frequencies, buffer, prioritized

LAYOUTS = {
    "parts": {"p": [1, 3]},
    "all": {"sample_from_all": True},
    "exact": {"mix": "exact", "p": [1, 2]},
    "scheduled": {"mix": "exact", "schedule": [(0, [1, 0]), (6, [0, 1])]},
    "priority": {"mix": "priority"},
    "epoch": {"mix": "epoch"},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_path = pytest.mark.parametrize("path", ["one call", "transformed", "nested"])


def built(layout, path="one call", **options):
    """Return an ensemble, and the two buffers of five rows that it draws from."""
    own = [member(at, make=prioritized if layout == "priority" else buffer) for at in range(2)]
    second, options = own[1], LAYOUTS[layout] | options
    if path == "transformed":
        second.append_transform(lambda batch: batch.set("obs", torch.rand_like(batch["obs"])))
    elif path == "nested":
        second = ReplayBufferEnsemble(second, mix=options.get("mix", "parts"))
    return ReplayBufferEnsemble(own[0], second, names=["a", "b"], **options), own


@every_layout
@every_path
def test_counters_ages_and_draws_agree_with_the_batches(layout, path):
    rb, own = built(layout, path, count_draws=True)
    serials = torch.cat([rb.sample(4)["serial"].flatten() for _ in range(9)])
    found, counts = rb.diagnostics(), serials.bincount(minlength=200).view(2, 100)[:, :5]
    assert all(type(value) in (int, float) and math.isfinite(value) for value in found.values())
    assert (found["size"], found["rows_sampled"]) == (10, len(serials))
    assert found["replay_ratio"] == found["draws/mean"] == len(serials) / 10
    assert found["age/mean"] == pytest.approx((4.0 - serials % 100).mean().item())
    assert found["never_drawn"] == pytest.approx((counts == 0).float().mean().item())
    for name, each, draws in zip("ab", own, counts, strict=True):
        assert each.draw_counts().tolist() == draws.tolist()
        assert each.stats()["samples_returned"] == rb[name].stats()["samples_returned"]
        assert each.stats()["samples_returned"] == found[f"members/{name}/rows_sampled"]
        assert found[f"members/{name}/rows_sampled"] == draws.sum()
        assert rb.member_stats()[name]["rows_sampled"] == draws.sum()
        assert each.stats()["sample_calls"] == rb.member_stats()[name]["times_drawn"]
        assert found[f"members/{name}/draws/max"] == draws.max()
    assert ("members/b/members/0/size" in found) == (path == "nested")


def test_priorities_and_the_effective_sample_size_by_hand():
    rb = ReplayBufferEnsemble(weighted(0, [1.0, 3.0]), weighted(1, [9.0, 2.0, 2.0]), mix="exact")
    rb[1].remove([0])
    found = rb.diagnostics()  # The chances are 1/8, 3/8, 1/4 and 1/4.
    assert found["effective_sample_size"] == pytest.approx(64 / 18)
    assert [found[f"members/{at}/effective_sample_size"] for at in (0, 1)] == pytest.approx(
        [1.6, 2]
    )
    assert [found[f"priority/{at}"] for at in ("min", "p50", "max")] == [1, 2, 3]
    assert (found["size"], found["storage_size"], found["members/1/share"]) == (4, 5, 0.5)
    pooled = ReplayBufferEnsemble(weighted(0, [1.0, 3.0]), weighted(1, [4.0]), mix="priority")
    assert pooled.diagnostics()["effective_sample_size"] == pytest.approx(64 / 26)


@every_layout
def test_an_empty_ensemble_has_diagnostics(layout):
    rb = built(layout, count_draws=True)[0]
    rb.sample(4)
    rb.empty()
    assert rb.diagnostics()["size"] == 0
    assert all(map(math.isfinite, rb.diagnostics().values()))


def test_the_age_of_the_whole_is_that_of_its_latest_batches():
    old = member(0, sampler=tr.PrioritizedSampler(8, alpha=1, beta=1, eps=0))
    old.update_priority(torch.arange(5), [1.0, 0, 0, 0, 0])
    rb = ReplayBufferEnsemble(old, member(1, 1), p=[1, 7], num_buffer_sampled=1)
    ids = torch.cat([ids_of(rb.sample(2)) for _ in range(300)])[-32:]
    assert rb.diagnostics()["age/mean"] == 4 * (ids == 0).float().mean()
    rb.p = [0, 1]
    rb.sample_many(32, 2)
    found = rb.diagnostics()
    assert (found["age/max"], found["members/0/age/max"]) == (0, 4)


def test_counting_is_opt_in_and_reaches_later_members_and_subsets():
    rb, own = built("exact", "nested")
    rb.sample(3)
    assert not rb.count_draws
    assert not [key for key in rb.diagnostics() if "draw" in key]
    rb.count_draws = True
    rb.add_member(late := member(2))
    subset = rb.subset(lambda rows: rows["serial"] % 100 < 2)
    assert all(each.count_draws for each in (*own, late, subset, copy.deepcopy(rb)))
    subset.sample(300)
    assert (subset.diagnostics()["never_drawn"], rb.diagnostics()["never_drawn"]) == (0, 1)
    rb.count_draws = False
    assert not any(each.count_draws for each in (*own, late))


# Evaluation.


@every_layout
@every_path
@pytest.mark.parametrize("seeded", [False, True], ids=["global", "generator"])
def test_evaluation_changes_nothing(layout, path, seeded):
    def run(evaluates):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if seeded else None
        rb, seen = built(layout, path, count_draws=True, generator=generator)[0], []
        for _ in range(4):
            for p in (None, [5, 1]) if evaluates else ():
                assert rb.evaluation_sample(14, p=p).numel() == 14
            seen.append(rb.sample(4)["serial"].tolist())
        return seen, rb.diagnostics(), rb.stats(), rb.member_stats(), torch.rand(1).item()

    assert run(True) == run(False)


@every_layout
def test_its_own_p_holds_for_that_batch(layout):
    rb = built(layout)[0]
    sample = rb.evaluation_sample(1000, p={"b": 1})
    assert_frequencies(sample["serial"], [0] * 100 + [1] * 5)
    ids = torch.stack([ids_of(rb.evaluation_sample(2, p=[1, 2])).flatten() for _ in range(150)])
    assert_frequencies(ids, [1, 2])
    with pytest.raises(ValueError, match="unknown member 'c'"):
        rb.evaluation_sample(2, p={"c": 1})


def test_without_one_it_has_the_shares_of_now():
    rb = built("scheduled")[0]
    rb.sampler.schedule_step = 2
    assert counts_of(rb.evaluation_sample(6), 2) == [4, 2]
    epoch = ReplayBufferEnsemble(member(0, 2), member(1, 6), mix="epoch")
    assert counts_of(epoch.evaluation_sample(100), 2) == [25, 75]
    annealed = tr.OfflineToOnlineReplayBuffer(member(0), online_buffer=member(1))
    annealed.anneal(1, 2)
    assert counts_of(annealed.evaluation_sample(8), 2) == [2, 6]


def test_asking_for_online_rows_alone_does_not_fall_back_on_offline_ones():
    rb = tr.OfflineToOnlineReplayBuffer(member(0), online_capacity=8)
    assert counts_of(rb.evaluation_sample(4), 2) == [4, 0]
    with pytest.raises(RuntimeError, match="no member"):
        rb.evaluation_sample(4, p={"online": 1})


def test_members_with_less_than_a_row_of_each_batch_get_their_share():
    rb = ReplayBufferEnsemble(*members(4), mix="exact", p=[1, 2, 3, 4])
    assert_frequencies(
        torch.cat([ids_of(rb.evaluation_sample(2)) for _ in range(200)]), [1, 2, 3, 4]
    )


def test_its_weights_go_by_its_own_p():
    pair = weighted(0, [1.0, 3.0]), weighted(1, [5.0, 5.0])
    rb = ReplayBufferEnsemble(*pair, mix="exact", comparable_weights="union")
    sample = rb.evaluation_sample(2000, p=[4, 1])  # The chances are 0.2, 0.6, 0.1 and 0.1.
    assert_frequencies(sample["serial"], [2, 6, *[0] * 98, 1, 1])
    weights = by_serial(sample, "priority_weight")
    assert list(weights.values()) == pytest.approx([1 / 2, 1 / 6, 1, 1])


def test_a_generator_repeats_it_and_members_use_up_no_rows():
    rb = ReplayBufferEnsemble(member(0), member(1, sampler=tr.FIFOSampler()), mix="exact")
    first, second = (
        rb.evaluation_sample(40, generator=torch.Generator().manual_seed(0))["serial"].tolist()
        for _ in range(2)
    )
    assert first == second != rb.evaluation_sample(40)["serial"].tolist()
    assert rb.sample(10)["serial"][5:].tolist() == [*range(100, 105)]
