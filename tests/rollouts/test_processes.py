"""Pools in real processes: one per rank under torch.distributed, and one shared by all."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist

from tests.processes.workers import FORK, SPAWN, run
from tests.rollouts import pools

STEPS, INTERRUPTED_AT = 12, 5


class Trainer:
    """Data-parallel training that always holds the next plan, as a prefetcher would."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.weights, self.pool = torch.randn(3, 3), pools.pool(8, 3, 4, seed=None)

    def train(self, steps):
        pool, seen = self.pool, []
        for _ in range(steps):
            (plan,) = pool.outstanding() or [pool.plan(2)]
            pool.plan(2)
            features = plan["state"] / pools.DATASET_SPAN
            prediction = plan["state"] + features @ self.weights
            gradient = features.T @ (prediction - pools.predict(plan))
            dist.all_reduce(gradient)
            self.weights -= 0.01 * gradient
            pool.commit(plan, prediction)
            seen.append(pools.contents(plan))
        return seen


def rank_of_two(rank, folder, resuming):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    store, patience = (folder / f"store{resuming}").as_uri(), datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    trainer, weights = Trainer(seed=int(resuming)), folder / f"weights{rank}.pt"
    if resuming:
        trainer.pool.loads(folder / "pool")
        trainer.weights = torch.load(weights)
    else:
        trainer.train(INTERRUPTED_AT)
        trainer.pool.dumps(folder / "pool")
        torch.save(trainer.weights, weights)
    plans = trainer.train(STEPS - INTERRUPTED_AT)
    outcome = plans, pools.snapshot(trainer.pool), trainer.weights.tolist()
    torch.save(outcome, folder / f"{resuming}{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks_resume_exactly(tmp_path):
    pools.run(pools.pool(), 1)  # The ranks inherit the compiled kernels.
    for resuming in (False, True):
        assert run(FORK, *((rank_of_two, rank, tmp_path, resuming) for rank in (0, 1))) == [0, 0]
    straight, resumed = (
        [torch.load(tmp_path / f"{resuming}{rank}.pt") for rank in (0, 1)]
        for resuming in (False, True)
    )
    assert resumed == straight
    assert len(straight[0][0]) == STEPS - INTERRUPTED_AT
    assert straight[0][0] != straight[1][0], "the ranks drew the same plans"
    assert straight[0][2] == straight[1][2], "the ranks did not train together"
    assert sorted(path.name for path in (tmp_path / "pool").iterdir()) == ["rank0", "rank1"]


def cycle(pool, steps):
    for _ in range(steps):
        plan = pool.plan(3)
        pool.commit(plan, pools.predict(plan))


@pytest.mark.parametrize("context", [FORK, SPAWN], ids=["fork", "spawn"])
def test_processes_share_one_pool(context):
    pool = pools.pool(16, 4, 5).share()
    workers = 2 if context is FORK else 1
    assert run(context, *[(cycle, pool, 50)] * workers) == [0] * workers
    assert (pool.stats()["commits"], pool.stats()["reserved"]) == (50 * workers, 0)
    assert pool[:]["lead"].any()
    pools.assert_true_to_cursors(pool)
    assert pools.run(copy.deepcopy(pool), 5) == pools.run(pool, 5)


def test_a_plan_outlives_the_process_that_made_it(tmp_path):
    pool = pools.pool(4).share()
    assert run(FORK, (pool.plan, 4)) == [0]
    (plan,) = pool.outstanding()
    pool.dumps(tmp_path)
    with pytest.raises(ValueError, match="shared pool"):
        pool.commit(plan, pools.predict(plan), non_blocking=True)
    pool.commit(plan, pools.predict(plan))
    assert pool[:]["lead"].tolist() == [1] * 4
    pool.loads(tmp_path)
    assert run(FORK, (pools.run, pool, 0)) == [0]
    assert pool[:]["lead"].tolist() == [1] * 4
