"""Multi-agent replay with checkpoints, ensembles and several processes."""

import pytest
import torch

from tensorreplay import (
    CheckpointError,
    FIFOSampler,
    MixInSampler,
    MultiAgentReplayBuffer,
    PolicyReplayBuffer,
    ReplayBufferEnsemble,
    ReservoirWriter,
)
from tests.helpers import assert_priorities
from tests.multi_agent.steps import agent, episode, independent, joint, lockstep, stored
from tests.processes.workers import FORK, SPAWN, run
from tests.resuming import every_resume, resume

RECURRENT = {"unit": "sequences", "length": 4, "burn_in": 1, "state_keys": ["state"]}
RECURRENT |= {"prioritized": True, "anneal_steps": 40, "reduction": 0.9, "learning_starts": 3}


def unlike_policies(seed):
    generator = torch.Generator().manual_seed(seed)
    mixed = {"sampler": MixInSampler(0.5), "writer": ReservoirWriter()}
    rings = {
        "a": PolicyReplayBuffer(4, **RECURRENT, generator=generator),
        "b": PolicyReplayBuffer(6, **mixed, generator=generator),
    }
    return MultiAgentReplayBuffer(rings)


def joint_sequences(seed):
    return lockstep(capacity=4, **RECURRENT, generator=torch.Generator().manual_seed(seed))


def train(rb, start, stop):
    seen = []
    for step in range(start, stop):
        rb.add(joint(a=agent(step, step % 7 == 6), b=agent(-step, step % 7 == 6)))
        if rb.can_sample(2):
            batch = rb.sample(2)
            seen.append({key: leaf.tolist() for key, leaf in batch.items(True, True)})
            own = batch if "index" in batch else batch["a"]
            rb.update_priority(own, batch["a", "obs"].float(), "a")
    return seen, rb.stats()


@pytest.mark.parametrize("make", [unlike_policies, joint_sequences])
@every_resume
def test_a_resume_in_mid_sequence_is_exact(make, route, tmp_path):
    rb, resumed = make(0), make(1)
    train(rb, 0, 11), train(resumed, 50, 55)
    resumed = resume(route, rb, resumed, tmp_path)
    assert train(resumed, 11, 25) == train(rb, 11, 25)


def test_a_snapshot_keeps_its_own_waiting_steps():
    rb = independent("a", unit="sequences", length=2)
    rb.add(joint(a=1))
    state = rb.state_dict()
    for second in (2, 3):
        rb.add(joint(a=second))
        assert stored(rb, "a") == [[1, second]]
        rb.load_state_dict(state)


@pytest.mark.parametrize(
    "other",
    [
        lambda: independent("a", **RECURRENT),
        lambda: independent("abc", **RECURRENT),
        lambda: lockstep(**RECURRENT),
        lambda: independent(prioritized=True),
        lambda: independent(**{**RECURRENT, "burn_in": 2}),
    ],
)
def test_a_checkpoint_of_other_policies_or_units_is_refused(other):
    rb, target = independent(**RECURRENT), other()
    rb.extend(joint(a=[1, 2, 3, 4], b=[1, 2, 3, 4]))
    with pytest.raises(CheckpointError):
        target.load_state_dict(rb.state_dict())
    assert len(target) == 0


def test_policies_buffers_are_members_of_an_ensemble():
    rb = independent(prioritized=True, learning_starts=2)
    both = ReplayBufferEnsemble(rb["a"], rb["b"], sample_from_all=True)
    rb.add(joint(a=1, b=11))
    with pytest.raises(RuntimeError, match="learning_starts"):
        both.sample(4)
    rb.add(joint(a=2, b=12))
    batch = both.sample(60)
    both.update_priority(batch, batch["obs"].float())
    assert_priorities(rb["a"], [1, 2])
    assert_priorities(rb["b"], [11, 12])


def collect(rb, first):
    for start in range(first, first + 40, 4):
        for step in joint(a=episode(start, start + 3), b=episode(start, start + 3)):
            rb.add(step)


@pytest.mark.parametrize(
    ("make", "context"), [(independent, FORK), (lockstep, FORK), (independent, SPAWN)]
)
def test_processes_write_whole_sequences_to_one_buffer(make, context):
    settings = {"prioritized": True, "anneal_steps": 40, "learning_starts": 40}
    rb = make(capacity=64, unit="sequences", length=2, **settings).share()
    rb.add(joint(a=-2, b=-2))  # It waits in this process.
    firsts = (0, 40) if context is FORK else (0,)
    assert run(context, *((collect, rb, first) for first in firsts)) == [0] * len(firsts)
    rb.add(joint(a=-1, b=-1))
    rows = stored(rb, "b", ("b", "obs") if make is lockstep else "obs")
    assert sorted(rows) == [[n, n + 1] for n in range(-2, 40 * len(firsts), 2)]
    assert rb.can_sample(4) and rb["b"].sampler.beta == 1
    assert rb["b"].stats()["added_steps"] == 2 * len(rows)


def drain(rb, served):
    while True:
        try:
            served[rb.sample(3, "a")["obs"]] += 1
        except RuntimeError:
            return


def test_processes_are_served_each_row_once():
    rb, served = independent("a", 200, sampler=FIFOSampler).share(), torch.zeros(2, 200)
    rb.extend(joint(a=list(range(200))))
    assert run(FORK, *((drain, rb, own) for own in served.share_memory_())) == [0, 0]
    assert served.sum(0).tolist() == [1] * 200
