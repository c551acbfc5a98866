"""Plan, commit and cancel."""

import math

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tensorreplay import RolloutStateBuffer, SchemaError
from tests.helpers import assert_frequencies
from tests.rollouts import pools
from tests.rollouts.pools import contents, predict, snapshot


def reserve(pool, wanted):
    """Leave exactly these slots reserved."""
    while wanted:
        plan = pool.plan(1)
        if plan["index"].item() in wanted:
            wanted = wanted - {plan["index"].item()}
        else:
            pool.cancel(plan)


def test_a_draw_takes_the_slots_below_the_cap():
    pool = pools.with_leads([0, 2, 4, 1], max_lead=3)
    assert sorted(pool.plan(3)["index"].tolist()) == [0, 1, 3]


def test_slots_repeat_only_if_there_are_too_few():
    pool = pools.with_leads([0, 2, 4, 1], max_lead=3)
    reserve(pool, {0, 3})
    plan = pool.plan(4)
    assert plan["index"].tolist() == [1, 1, 1, 1]
    assert plan["lead"].tolist() == [2, 2, 2, 2]


def test_with_no_eligible_slot_a_plan_raises():
    pool = pools.with_leads([0, 2, 4, 1], max_lead=1)
    reserve(pool, {0})
    with pytest.raises(RuntimeError, match="no slot is eligible: 1 of 4 are reserved"):
        pool.plan(1)


@pytest.mark.parametrize("batch_size", [2, 12])  # By trying slots, and by listing them.
def test_draws_are_uniform_among_the_eligible(batch_size):
    leads = [0, 1, 5, 2] * 6
    pool, draws = pools.with_leads(leads, max_lead=3), []
    reserve(pool, {0})
    for _ in range(600):
        plan = pool.plan(batch_size)
        assert len(set(plan["index"].tolist())) == batch_size
        draws.append(plan["index"][:2])
        pool.cancel(plan)
    assert_frequencies(torch.cat(draws), [0] + [lead < 3 for lead in leads[1:]])


def test_a_commit_stores_a_detached_copy_one_lead_further():
    pool = pools.pool(4)
    plan = pool.plan(4)
    prediction = predict(plan) * torch.ones((), requires_grad=True)
    pool.commit(plan, prediction)
    prediction.detach().zero_()
    plan["state"].zero_()
    assert pool[:]["lead"].tolist() == [1] * 4
    assert not pool[:]["state"].requires_grad
    pools.assert_true_to_cursors(pool)


def test_a_slot_that_reaches_the_cap_is_reseeded():
    pool = pools.with_leads([0, 1, 2], max_lead=3)
    before = pool[:]["start"]
    pools.run(pool, 1)
    assert pool[:]["lead"].tolist() == [1, 2, 0]
    assert (pool[:]["start"] == before).tolist() == [True, True, False]
    assert pool.stats() == {
        "commits": 1,
        "capped": 1,
        "refreshed": 0,
        "non_finite": 0,
        "reserved": 0,
    }


def test_the_defaults():
    pool = RolloutStateBuffer(seed_fn=pools.seed_fn)
    assert (len(pool), pool.refresh_every) == (32, 16)
    caps = []
    for epoch in (0, 7, 8, 15, 16, 100):
        pool.set_epoch(epoch)
        caps.append(pool.max_lead)
    assert caps == [3, 3, 5, 5, 7, 7]


def test_each_commit_of_refresh_every_reseeds_its_slots():
    pool, leads = pools.pool(2, max_lead=9, refresh_every=3), []
    for _ in range(7):
        pools.run(pool, 1, batch_size=2)
        leads.append(pool[0]["lead"].item())
    assert leads == [1, 2, 0, 1, 2, 0, 1]
    assert pool.stats()["refreshed"] == 4


def test_a_slot_is_reseeded_once_whatever_the_causes():
    counts = []

    def seeds(count, generator):
        counts.append(count)
        return pools.seed_fn(count, generator)

    pool = pools.pool(2, max_lead=1, refresh_every=1, seeds=seeds)
    plan = pool.plan(6)
    pool.commit(plan, predict(plan).masked_fill(plan["index"][:, None] == 0, math.nan))
    assert counts == [2, 2]
    assert [pool.stats()[cause] for cause in ("capped", "non_finite", "refreshed")] == [1, 1, 0]


def test_a_repeated_slot_advances_once_with_its_last_row():
    pool = pools.pool(2)
    plan = pool.plan(5)
    pool.commit(plan, torch.arange(5.0)[:, None].expand(5, 3))
    first, second = plan["index"][:2].tolist()
    assert pool[[first, second]]["state"][:, 0].tolist() == [4, 3]
    assert pool[:]["lead"].tolist() == [1, 1]


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_prediction_is_reseeded_and_counted(bad, non_blocking):
    pool = pools.pool(3)
    plan = pool.plan(3)
    prediction = predict(plan)
    prediction[1, 2] = bad
    pool.commit(plan, prediction, non_blocking=non_blocking)
    assert pool[plan["index"]]["lead"].tolist() == [1, 0, 1]
    assert pool.stats()["non_finite"] == 1
    pools.assert_true_to_cursors(pool)


def test_cancel_releases_a_plan_and_keeps_its_slots():
    pool = pools.pool(4)
    before = snapshot(pool)
    plan = pool.plan(4)
    assert pool.stats()["reserved"] == 4
    pool.cancel(plan)
    assert snapshot(pool) == before


@pytest.mark.parametrize("first", ["commit", "cancel"])
def test_a_plan_ends_once(first):
    pool = pools.pool(3)
    plan = pool.plan(3)
    pool.commit(plan, predict(plan)) if first == "commit" else pool.cancel(plan)
    pool.plan(3)  # The same slots, under another plan.
    before = snapshot(pool)
    with pytest.raises(RuntimeError, match="not outstanding"):
        pool.commit(plan, predict(plan))
    with pytest.raises(RuntimeError, match="not outstanding"):
        pool.cancel(plan)
    assert snapshot(pool) == before


@pytest.mark.parametrize(
    ("commit", "error", "message"),
    [
        (lambda p: (p, torch.zeros(3, 4)), SchemaError, r"expected shape \[3, 3\], got \[3, 4\]"),
        (lambda p: (p, torch.zeros(2, 3)), SchemaError, "expected shape"),
        (lambda p: (p, torch.zeros(3)), SchemaError, "expected shape"),
        (lambda p: (p, predict(p).long()), SchemaError, "expected dtype"),
        (lambda p: (p, p.select("state")), SchemaError, "expected a tensor"),
        (lambda p: (p, [1.0, 2.0, 3.0]), TypeError, "a tensor or a TensorDict"),
        (lambda p: (p[:2], predict(p)[:2]), ValueError, "whole"),
        (lambda p: (p[[0, 0, 1]], predict(p)), ValueError, "whole"),
        (lambda p: (p.exclude("plan"), predict(p)), TypeError, "what plan"),
        (lambda p: (pools.pool(3, seed=1).plan(3), predict(p)), RuntimeError, "another pool"),
    ],
)
def test_a_refused_commit_changes_nothing(commit, error, message):
    pool, twin = (pools.with_leads([0, 1, 2], max_lead=3) for _ in range(2))
    plan, _ = pool.plan(3), twin.plan(3)
    with pytest.raises(error, match=message):
        pool.commit(*commit(plan))
    assert snapshot(pool) == snapshot(twin)
    assert pools.run(pool, 5) == pools.run(twin, 5)


def test_a_commit_can_be_repeated_after_seed_fn_fails():
    failures = []

    def seeds(count, generator):
        if failures:
            raise failures.pop()
        return pools.seed_fn(count, generator)

    pool, twin = pools.pool(4, 2, seeds=seeds), pools.pool(4, 2)
    for each in (pool, twin):
        pools.run(each, 1, batch_size=2)
        plan = each.plan(4)
    failures.append(OSError("the disk is away"))
    with pytest.raises(OSError, match="away"):
        pool.commit(plan, predict(plan))
    assert snapshot(pool) == snapshot(twin)
    assert pools.run(pool, 5) == pools.run(twin, 5)


@pytest.mark.parametrize("held", [False, True])
def test_a_refresh_frees_slots_that_a_lower_cap_has_stranded(held):
    pool = pools.with_leads([4, 0], max_lead=5, refresh_every=1)
    reserve(pool, {0} if held else set())
    pool.max_lead = 2
    for plan in pool.outstanding():
        other = pool.plan(1)
        pool.commit(other, predict(other))
        pool.cancel(plan)
    pools.run(pool, 1, batch_size=1)
    assert pool[:]["lead"].tolist() == [0, 0]


def test_refresh_reseeds_all_but_the_reserved():
    pool = pools.with_leads([1, 2, 7], max_lead=3)
    reserve(pool, {1})
    pool.refresh()
    assert pool[:]["lead"].tolist() == [0, 2, 0]


def test_the_seed_and_the_rank_decide_the_stream():
    def plans(**kwargs):
        return pools.run(pools.pool(**kwargs), 6)

    assert plans(seed=1) == plans(seed=1) != plans(seed=2)
    assert plans(rank=0, world_size=2) != plans(rank=1, world_size=2)
    torch.manual_seed(5)
    first, second = plans(seed=None), plans(seed=None)
    torch.manual_seed(5)
    assert first == plans(seed=None) != second


class Cycle(RuleBasedStateMachine):
    """The pool beside a list of leads."""

    def __init__(self):
        super().__init__()
        self.pool = pools.pool(9, max_lead=3, refresh_every=4)
        self.leads, self.plans, self.commits = [0] * 9, [], 0

    def free(self):
        return set(range(9)) - {slot for plan in self.plans for slot in plan["index"].tolist()}

    @rule(size=st.integers(1, 6))
    def plan(self, size):
        eligible = {slot for slot in self.free() if self.leads[slot] < self.pool.max_lead}
        if not eligible:
            with pytest.raises(RuntimeError, match="no slot is eligible"):
                self.pool.plan(size)
            return
        self.plans.append(self.pool.plan(size))
        slots = set(self.plans[-1]["index"].tolist())
        assert slots <= eligible and len(slots) == min(size, len(eligible))

    @precondition(lambda self: self.plans)
    @rule(which=st.integers(0, 9), broken=st.integers(0, 12), non_blocking=st.booleans())
    def commit(self, which, broken, non_blocking):
        plan = self.plans.pop(which % len(self.plans))
        prediction = predict(plan).masked_fill(plan["index"][:, None] == broken, math.inf)
        self.pool.commit(plan, prediction, non_blocking=non_blocking)
        self.commits += 1
        due, cap, slots = not self.commits % 4, self.pool.max_lead, set(plan["index"].tolist())
        for slot in self.free():
            lead = self.leads[slot] + (slot in slots)
            if slot in slots:
                self.leads[slot] = 0 if due or lead >= cap or slot == broken else lead
            elif due and lead >= cap:
                self.leads[slot] = 0

    @precondition(lambda self: self.plans)
    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        self.pool.cancel(self.plans.pop(which % len(self.plans)))

    @rule(cap=st.integers(1, 5))
    def set_cap(self, cap):
        self.pool.max_lead = cap

    @invariant()
    def agrees(self):
        assert self.pool[:]["lead"].tolist() == self.leads
        assert list(map(contents, self.pool.outstanding())) == list(map(contents, self.plans))
        pools.assert_true_to_cursors(self.pool)


TestCycle = Cycle.TestCase
