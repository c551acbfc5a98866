"""Checkpoints, other sizes, and other parts on a pool's storage."""

import math

import pytest
import torch

import tensorreplay
from tensorreplay import CheckpointError, ReplayBuffer, ReplayBufferEnsemble, SchemaError
from tests.helpers import buffer
from tests.resuming import every_resume, resume
from tests.rollouts import pools
from tests.rollouts.pools import contents, snapshot

CURRICULUM = {0: 2, 1: 4}


def busy(size=8, **kwargs):
    """A pool in mid-run, with two outstanding plans."""
    pool = pools.pool(size, CURRICULUM, 5, **kwargs)
    pool.set_epoch(1)
    pools.run(pool, 7)
    pool.plan(2)
    pool.plan(size)
    return pool


def fresh(size=8, **kwargs):
    return pools.pool(size, CURRICULUM, 5, seed=9, **kwargs)


def used():
    pools.run(pool := fresh(), 2)
    return pool


@every_resume
def test_a_resume_is_exact_and_keeps_outstanding_plans(route, tmp_path):
    pool = busy()
    resumed = resume(route, pool, used(), tmp_path, seed_fn=pools.seed_fn)
    assert len(resumed.outstanding()) == 2
    assert (resumed.epoch, resumed.max_lead) == (1, 4)
    assert snapshot(resumed) == snapshot(pool)
    assert pools.run(resumed, 20) == pools.run(pool, 20)


def test_a_pool_that_was_never_used_resumes(tmp_path):
    pool = pools.pool(8, CURRICULUM, 5)
    assert pools.run(resume("loads", pool, used(), tmp_path), 5) == pools.run(pool, 5)


def test_a_save_waits_for_a_non_blocking_commit(tmp_path):
    pool = busy()
    plan = pool.outstanding()[1]
    prediction = pools.predict(plan)
    prediction[-1] = math.nan
    pool.commit(plan, prediction, non_blocking=True)
    resumed = resume("loads", pool, used(), tmp_path)
    pools.assert_true_to_cursors(resumed)
    assert snapshot(resumed) == snapshot(pool)


def test_a_smaller_pool_keeps_the_first_slots(tmp_path):
    pool, resumed = busy(), fresh(3)
    pool.dumps(tmp_path)
    with pytest.warns(UserWarning, match="outstanding plan.* cancelled"):
        resumed.loads(tmp_path)
    assert contents(resumed[:]) == contents(pool[:3])
    assert (resumed.max_lead, resumed.stats()["commits"]) == (4, 7)
    pools.run(resumed, 5)
    pools.assert_true_to_cursors(resumed)


def test_a_larger_pool_is_topped_up_and_keeps_its_plans(tmp_path):
    pool, resumed = busy(), fresh(12)
    pool.dumps(tmp_path)
    resumed.loads(tmp_path)
    assert contents(resumed[:8]) == contents(pool[:])
    assert resumed[8:]["lead"].tolist() == [0] * 4
    assert snapshot(resumed)[1] == snapshot(pool)[1]
    pools.run(resumed, 5)
    pools.assert_true_to_cursors(resumed)


@pytest.mark.parametrize("dtypes", [(None, torch.bfloat16), (torch.bfloat16, None)])
def test_states_are_converted_to_the_new_pools_dtype(dtypes, tmp_path):
    pool, resumed = busy(dtype=dtypes[0]), fresh(dtype=dtypes[1])
    pool.dumps(tmp_path)
    resumed.loads(tmp_path)
    assert resumed.storage[:].dtype is (dtypes[1] or torch.float32)
    assert torch.equal(resumed[:]["state"], pool[:]["state"].bfloat16().float())


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3), (3, 2)])
def test_another_world_size_reseeds_with_a_warning(before, after, tmp_path):
    for rank in range(before):
        busy(rank=rank, world_size=before).dumps(tmp_path)
    for rank in range(after):
        resumed = busy(rank=rank, world_size=after, seed=9)
        with pytest.warns(UserWarning, match=f"from {before} rank.* has {after}"):
            resumed.loads(tmp_path)
        assert resumed[:]["lead"].tolist() == [0] * 8
        assert (resumed.outstanding(), resumed.max_lead) == ([], 4)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (3, 2)])
def test_the_run_after_a_change_of_world_size_resumes_exactly(before, after, tmp_path):
    for rank in range(before):
        busy(rank=rank, world_size=before).dumps(tmp_path)
    ranks = [fresh(rank=rank, world_size=after) for rank in range(after)]
    for pool in ranks:
        with pytest.warns(UserWarning, match="reseeded"):
            pool.loads(tmp_path)
        pools.run(pool, 3)
    for pool in ranks:
        pool.dumps(tmp_path)
    for rank, pool in enumerate(ranks):
        resumed = fresh(rank=rank, world_size=after)
        resumed.loads(tmp_path)
        assert snapshot(resumed) == snapshot(pool)


def test_a_refused_load_changes_nothing(tmp_path):
    pool = busy(rank=1, world_size=2)
    before = snapshot(pool)
    with pytest.raises(CheckpointError, match="rank 0's"):
        pool.load_state_dict(busy(rank=0, world_size=2).state_dict())
    with pytest.raises(CheckpointError, match="not of a RolloutStateBuffer"):
        pool.load_state_dict(buffer(fill=2).state_dict())
    other = pools.pool(3, seeds=lambda count, _: torch.ones(count, 7), rank=1, world_size=2)
    other.plan(1)
    with pytest.raises(SchemaError, match="expected shape"):
        pool.load_state_dict(other.state_dict())
    busy(rank=0, world_size=2).dumps(tmp_path)
    with pytest.raises((CheckpointError, FileNotFoundError), match="rank1"):
        pool.loads(tmp_path)
    assert snapshot(pool) == before


def test_buffers_with_priorities_and_in_ensembles_can_read_the_states():
    pool = pools.pool(4)
    pool.refresh()
    states = tensorreplay.PrioritizedReplayBuffer(alpha=1, beta=1, eps=0, storage=pool.storage)
    states.update_priority(torch.arange(4), torch.zeros(4))
    (plan,) = pools.run(pool, 1, batch_size=1)
    predicted = pool[plan["index"]]["state"]
    assert torch.equal(states.sample(1), predicted)

    observed = ReplayBuffer(storage=tensorreplay.TensorStorage(-torch.ones(4, 3)))
    both = ReplayBufferEnsemble(states, observed, sample_from_all=True).sample(2)
    assert torch.equal(both[0], predicted) and (both[1] == -1).all()
