"""Batches that are filled up to a number of elements."""

import copy
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import tensorreplay as tr
from tests.ragged.serials import check, filled, rows, storage

INNER = {
    "uniform": tr.RandomSampler,
    "epochs": tr.SamplerWithoutReplacement,
    "priorities": lambda: tr.PrioritizedSampler(64, 1, 1),
    "scores": lambda: tr.SoftmaxSampler("serial", temperature=50),
    "fifo": tr.FIFOSampler,
    "consuming": tr.ConsumingSampler,
}


def budgeted(budget, inner=None, serials=range(40), **options):
    return filled(serials, sampler=tr.TokenBudgetSampler(budget, "ids", inner, **options))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("budget", [8, 17, 5000])
def test_batches_are_those_of_a_greedy_loop(budget, padded):
    def cost(serials):
        columns = [[serial % period for serial in serials] for period in (7, 3)]
        return sum(max(each) * len(each) if padded else sum(each) for each in columns)

    wanted = [[]]
    for serial in range(64):
        if cost([*wanted[-1], serial]) > budget:
            wanted.append([])
        wanted[-1].append(serial)
    keys, inner = ["ids", ("more", "points")], tr.SamplerWithoutReplacement(shuffle=False)
    rb = filled(range(64), sampler=tr.TokenBudgetSampler(budget, keys, inner, padded=padded))
    assert list(map(check, rb)) == list(map(check, rb)) == wanted


@pytest.mark.parametrize("inner", ["uniform", "priorities"])
def test_long_rows_are_drawn_as_often_as_short_ones(inner):
    rb = budgeted(6, INNER[inner](), [1, 6])
    drawn = torch.cat([rb.sampler.sample(rb.storage, 6)[0] for _ in range(1500)])
    assert drawn.float().mean() == pytest.approx(0.5, abs=0.04)  # It is 0.35 if they are dropped.


@pytest.mark.parametrize("inner", ["epochs", "fifo", "consuming"])
def test_each_row_comes_once_unless_it_is_removed_meanwhile(inner):
    rb = budgeted(11, INNER[inner]())
    first = check(rb.sample())
    gone = [serial for serial in range(0, 40, 3) if serial not in first]
    rb.remove(gone)
    batches = [first, *map(check, rb)]
    assert sorted([*itertools.chain(*batches), *gone]) == list(range(40))
    assert all(sum(serial % 7 for serial in batch) <= 11 for batch in batches)


def test_a_row_that_did_not_fit_is_not_used_up(tmp_path):
    sampler = tr.TokenBudgetSampler(9, "ids")
    rb, served = filled(range(10), sampler=sampler, consume_after_n_samples=1), []
    for start in range(10, 50, 2):
        served += check(rb.sample()) if len(rb) else []
        rb.extend(rows([start, start + 1]))
        assert len(rb) + len(served) == start + 2
    rb.dumps(tmp_path)
    rb = tr.load(tmp_path)
    assert sorted(itertools.chain(served, *map(check, rb))) == list(range(50))


@pytest.mark.parametrize("inner", INNER)
def test_it_resumes_exactly_and_evaluation_changes_nothing(inner, tmp_path):
    rb = budgeted(10, INNER[inner]())
    rb.sample()
    rb.dumps(tmp_path)
    others = [tr.load(tmp_path), budgeted(10, INNER[inner]()), copy.deepcopy(rb).share()]
    others[1].loads(tmp_path)
    check(rb.evaluation_sample())
    wanted = [check(rb.sample()) for _ in range(5)]
    for other in others:
        assert [check(other.sample()) for _ in range(5)] == wanted


def test_priorities_subsets_and_schedules_reach_the_inner_sampler():
    rb = budgeted(30, tr.PrioritizedSampler(64, 1, 0.5, eps=0))
    tr.LinearScheduler(rb, "beta", 1.0, 1).step()
    rb.update_priority(torch.arange(40), torch.arange(40.0))
    odd = rb.subset(lambda rows: rows["serial"] % 2 == 1)
    for buffer in (rb, odd, rb, odd):
        batch = buffer.sample()
        torch.testing.assert_close(batch["priority_weight"], 1 / batch["serial"])
    assert len(odd) == 20 and all(serial % 2 for serial in check(batch))


def test_a_waiting_row_is_dropped_once_it_is_overwritten():
    rb = budgeted(6, tr.FIFOSampler(), [6, 13])
    assert check(rb.sample()) == [6]
    rb.empty()
    assert not rb.can_sample()
    rb.extend(rows([6, 13]))
    rb.sample()
    rb[1] = rb[0].exclude("index")
    assert [check(batch) for batch in rb] == [[6]]


def test_whole_fresh_groups_are_served_once(tmp_path):
    groups = tr.PromptGroupSampler(samples_per_group=4, whole_groups=True, max_staleness=1)
    sampler = tr.TokenBudgetSampler(40, "ids", groups)
    rb = tr.TensorDictReplayBuffer(storage=storage(), sampler=sampler, consume_after_n_samples=1)
    serials = torch.arange(42)
    rb.extend(rows(range(42), query=serials // 4, policy_version=(serials >= 8) * 2))
    rb.sampler.consumer_version = 3
    rb.dumps(tmp_path)
    batches = list(rb)
    assert list(map(check, tr.load(tmp_path))) == list(map(check, batches))
    assert sorted(itertools.chain(*map(check, batches))) == list(range(8, 40))
    for batch in batches:
        assert len(batch["ids"].values()) <= 40 and (batch["staleness"] == 1).all()
        assert (batch["query"].view(-1, 4).diff() == 0).all()


def test_rows_are_capped_and_one_over_the_budget_is_refused_or_alone():
    assert len(budgeted(50, serials=[0, 7]).sample()) == 50
    assert len(budgeted(50).sample(3)) == 3
    rb = budgeted(4, tr.FIFOSampler(), [1, 6, 2])
    assert check(rb.sample()) == [1]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"row at \[1\] alone would take 6 of a budget of 4"):
            rb.sample()
    rb.remove([1])
    assert check(rb.sample()) == [2]
    rb = budgeted(4, tr.FIFOSampler(), [1, 6, 2], oversize="alone")
    assert list(map(check, rb)) == [[1], [6], [2]]


def test_ranks_share_an_epoch():
    rb = budgeted(12, tr.SamplerWithoutReplacement())
    sets = [tr.ReplayBufferDataset(rb, seed=0, rank=rank, world_size=2) for rank in range(2)]
    batches = [check(batch) for each in sets for batch in DataLoader(each, batch_size=None)]
    assert sorted(itertools.chain(*batches)) == list(range(40))


@pytest.mark.parametrize(
    "inner",
    [
        tr.SliceSampler(slice_len=2),
        tr.MixInSampler(0.5),
        tr.StalenessAwareSampler(),
        tr.SamplerWithoutReplacement(drop_last=True),
        tr.PromptGroupSampler(num_groups=2),
        tr.PromptGroupSampler(samples_per_group=2, max_sample_count=1),
    ],
)
def test_what_cannot_be_cut_is_refused(inner):
    with pytest.raises(ValueError, match=type(inner).__name__):
        budgeted(9, inner)


def test_a_plain_key_and_an_ensemble_are_refused():
    with pytest.raises(ValueError, match="'serial' is not one"):
        filled(sampler=tr.TokenBudgetSampler(9, "serial"))
    with pytest.raises(ValueError, match="TokenBudgetSampler"):
        tr.ReplayBufferEnsemble(budgeted(9), filled())
