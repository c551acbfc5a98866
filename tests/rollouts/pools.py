"""Pools whose states tell their own cursors, so that any slot can be checked by itself."""

import torch
from tensordict import TensorDict

from tensorreplay import LazyTensorStorage, RolloutStateBuffer

DATASET_SPAN = 1_000


def truth(dataset, start, stride=1, lead=0):
    """The state at a cursor: its dataset and time, repeated."""
    return (dataset * DATASET_SPAN + start + stride * lead)[:, None].expand(-1, 3).float()


def seed_fn(count, generator):
    dataset, start, stride = (
        torch.randint(low, high, (count,), generator=generator)
        for low, high in ((0, 3), (0, 900), (1, 3))
    )
    cursor = {"dataset": dataset, "start": start, "stride": stride}
    return TensorDict(state=truth(**cursor), **cursor, batch_size=[count])


def pool(size=8, max_lead=3, refresh_every=None, *, seeds=seed_fn, seed=0, **kwargs):
    storage = LazyTensorStorage(size)
    return RolloutStateBuffer(storage, seeds, max_lead, refresh_every, seed=seed, **kwargs)


def with_leads(leads, max_lead, **kwargs):
    """A pool whose first slots have these leads. Later seeds begin at 0."""
    waiting = [torch.tensor(leads)]

    def seeds(count, generator):
        made = seed_fn(count, generator)
        if waiting:
            made["lead"] = waiting.pop()
            made["state"] = truth(**made.exclude("state"))
        return made

    return pool(len(leads), max_lead, seeds=seeds, **kwargs)


def predict(plan):
    """What a perfect simulator returns."""
    return plan["state"] + plan["stride"][:, None]


def contents(rows):
    return {key: value.tolist() for key, value in rows.items()}


def snapshot(pool):
    return contents(pool[:]), [contents(plan) for plan in pool.outstanding()], pool.stats()


def run(pool, steps, batch_size=3):
    """Commit any outstanding plans, then `steps` new ones. Return all of them."""
    plans = pool.outstanding()
    for plan in plans:
        pool.commit(plan, predict(plan))
    for _ in range(steps):
        plans.append(pool.plan(batch_size))
        pool.commit(plans[-1], predict(plans[-1]))
    return [contents(plan) for plan in plans]


def assert_true_to_cursors(pool):
    slots = pool[:]
    assert torch.equal(slots["state"], truth(**slots.exclude("state", "index")))
