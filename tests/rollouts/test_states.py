"""What slots hold, and where."""

import math

import pytest
import torch
from tensordict import TensorDict

import tensorreplay
from tensorreplay import LazyTensorStorage, RolloutStateBuffer, SchemaError
from tests.helpers import every_storage
from tests.rollouts import pools
from tests.rollouts.pools import predict


def nested(count, generator):
    ocean = {"heat": torch.rand(count, 2, 2, generator=generator).double()}
    state = TensorDict(ocean=ocean, month=torch.zeros(count).long(), batch_size=[count])
    return TensorDict(state=state, stride=torch.tensor([[1, 5]] * count), batch_size=[count])


@every_storage
def test_any_storage_holds_the_same_slots(kind):
    pool = RolloutStateBuffer(getattr(tensorreplay, kind)(8), pools.seed_fn, 3, 4, seed=0)
    assert pools.run(pool, 12) == pools.run(pools.pool(8, 3, 4), 12)
    pools.assert_true_to_cursors(pool)


def test_slots_keep_their_dataset_start_and_stride():
    pool = pools.pool(300)
    pools.run(pool, 30, batch_size=20)
    slots = pool[:]
    assert [len(slots[key].unique()) for key in ("dataset", "stride", "lead")] == [3, 2, 3]
    pools.assert_true_to_cursors(pool)


def test_a_bare_state_gets_the_default_cursor():
    slot = pools.pool(2, seeds=lambda count, _: torch.ones(count))[0]
    assert pools.contents(slot) == dict(state=1, dataset=0, start=0, stride=1, lead=0, index=0)


@every_storage
def test_a_state_may_be_a_tensordict_and_have_several_strides(kind):
    pool = RolloutStateBuffer(getattr(tensorreplay, kind)(2), nested, dtype=torch.bfloat16)
    plan = pool.plan(2)
    pool.commit(plan, plan["state"].apply(torch.ones_like))
    state = pool[:]["state"]
    assert (state["ocean", "heat"].dtype, state["month"].dtype) == (torch.float64, torch.int64)
    assert (state == 1).all()
    assert pool[:]["stride"].tolist() == [[1, 5]] * 2
    plan = pool.plan(2)
    with pytest.raises(SchemaError, match="expected a TensorDict of"):
        pool.commit(plan, plan["state"].exclude("month"))


def test_bfloat16_halves_the_states_and_plans_keep_the_seeds_dtype():
    pool = pools.pool(2, dtype=torch.bfloat16)
    plan = pool.plan(2)
    pool.commit(plan, torch.full((2, 3), math.pi))
    assert pool.storage[:].dtype is torch.bfloat16
    assert torch.equal(pool[:]["state"], torch.full((2, 3), 3.140625))


def test_finite_means_finite_as_stored():
    pool = pools.pool(2, dtype=torch.float16)
    plan = pool.plan(2)
    pool.commit(plan, torch.tensor([[6e4], [7e4]]).expand(2, 3))  # The first only overflows a sum.
    assert pool[plan["index"]]["lead"].tolist() == [1, 0]


def test_a_slot_is_not_read_before_its_copy_ends(device):
    pool, twin = pools.pool(6, 3, 5), pools.pool(6, 3, 5)
    for _ in range(20):
        plan, same = pool.plan(2).to(device), twin.plan(2)
        assert pools.contents(plan) == pools.contents(same)
        prediction = predict(plan)
        pool.commit(plan, prediction, non_blocking=True)
        prediction.fill_(-1)
        twin.commit(same, predict(same))
    assert torch.equal(pool.storage[:], twin.storage[:])


def test_pinned_states_and_plans(accelerator):
    pool = pools.pool(pin_memory=True)
    plan = pool.plan(2)
    assert plan["state"].is_pinned() and pool.storage[:].is_pinned()
    plan = plan.to(accelerator.device, non_blocking=True)
    pool.commit(plan, predict(plan), non_blocking=True)
    pools.assert_true_to_cursors(pool)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pinning_needs_an_accelerator():
    with pytest.raises(RuntimeError, match="needs an accelerator"):
        pools.pool(pin_memory=True)


@pytest.mark.parametrize(
    ("made", "error", "message"),
    [
        (None, TypeError, "must return a TensorDict"),
        ({"start": torch.zeros(2).long()}, SchemaError, "must return 'state'"),
        ({"state": torch.ones(2), "strat": 0}, SchemaError, "strat"),
        (torch.ones(3), SchemaError, "expected shape"),
        (torch.tensor([1, math.nan]), ValueError, "not finite"),
        ({"state": torch.ones(2), "start": torch.ones(2)}, SchemaError, "expected integers"),
        ({"state": torch.ones(2), "lead": -1}, ValueError, "negative lead"),
    ],
)
def test_bad_seeds_are_refused(made, error, message):
    pool = pools.pool(2, seeds=lambda count, generator: made)
    with pytest.raises(error, match=message):
        pool.plan(1)
    assert len(pool.storage) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"storage": 32}, "must be a tensorreplay Storage"),
        ({"storage": LazyTensorStorage(4, ndim=2)}, "one-dimensional"),
        ({"seed_fn": None}, "seed_fn must be a function"),
        ({"max_lead": 0}, "at least 1"),
        ({"max_lead": {8: 5}}, "begin at 0"),
        ({"refresh_every": 0}, "at least 1"),
        ({"dtype": torch.int8}, "floating-point"),
        ({"rank": 0}, "together"),
        ({"rank": 2, "world_size": 2}, "not one of 2"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RolloutStateBuffer(**{"seed_fn": pools.seed_fn, **arguments})
