"""A user's slips. A checker must report each marked line, by the word after its mark."""

from pathlib import Path

import gymnasium
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.integrations import add_steps, sb3
from tensorreplay.integrations.gymnasium import record
from tensorreplay.replay_buffers import samplers


def names() -> None:
    tr.LazyTensorStorge(10)  # wrong: LazyTensorStorge
    tr.integrations.add_step(1)  # wrong: add_step
    tr.replay_buffers.ReplayBufer()  # wrong: ReplayBufer
    samplers.SliceSamplr()  # wrong: SliceSamplr


def keywords(rb: tr.TensorDictReplayBuffer, rows: TensorDict, env: gymnasium.Env) -> None:
    tr.ReplayBuffer(batchsize=8)  # wrong: batchsize
    tr.TensorDictReplayBuffer(batchsize=8)  # wrong: batchsize
    tr.PrioritizedReplayBuffer(alpha=1, beta=1, batchsize=8)  # wrong: batchsize
    tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, batchsize=8)  # wrong: batchsize
    tr.RateLimitedReplayBuffer(samples_per_insert=1, batchsize=8)  # wrong: batchsize
    tr.HERReplayBuffer(lambda rows: rows["reward"], goalkey="goal")  # wrong: goalkey
    tr.ReplayBufferEnsemble(rb, rb, batchsize=8)  # wrong: batchsize
    tr.OfflineToOnlineReplayBuffer(rb, online_capacity=9, batchsize=8)  # wrong: offline_dataset
    tr.RayReplayBuffer(batchsize=8)  # wrong: batchsize
    tr.ShardedReplayBuffer(2, batchsize=8)  # wrong: batchsize
    tr.PolicyReplayBuffer(10, burnin=2)  # wrong: burnin
    tr.MultiAgentReplayBuffer(tr.PolicyReplayBuffer(10), policymap={})  # wrong: policymap
    tr.RolloutStateBuffer(maxlead=3)  # wrong: maxlead
    tr.LazyTensorStorage(10, n_dim=2)  # wrong: n_dim
    tr.LazyMemmapStorage(10, scratchdir="rows")  # wrong: scratchdir
    tr.ListStorage(maxsize=10)  # wrong: maxsize
    tr.SliceSampler(slice_length=4)  # wrong: slice_length
    tr.SliceSamplerWithoutReplacement(slice_length=4)  # wrong: slice_length
    tr.PrioritizedSliceSampler(10, 1, 1, slice_length=4)  # wrong: slice_length
    tr.PrioritizedMixInSampler(0.5, 10, 1, 1, epsilon=0.1)  # wrong: epsilon
    tr.FIFOSampler(drop_last=True)  # wrong: drop_last
    tr.TensorDictMaxValueWriter(rankkey="score")  # wrong: rankkey
    tr.NStep(3, 0.9, rewardkey="reward")  # wrong: rewardkey
    tr.StepScheduler(rb, "beta", steps=3)  # wrong: steps
    tr.FlatStorageCheckpointer(donekeys=["done"])  # wrong: donekeys
    tr.import_dataset("steps.h5", max_steps=5)  # wrong: max_steps
    tr.export_minari(rb, "steps-v0", environment="CartPole-v1")  # wrong: environment
    rb.sample(batchsize=8)  # wrong: batchsize
    rb.subset([0], batchsize=8)  # wrong: batchsize
    rb.split_episodes([0.5, 0.5], sead=0)  # wrong: sead
    rb.dumps("saved", backgrond=True)  # wrong: backgrond
    rb.loads("saved", verfy=True)  # wrong: verfy
    add_steps(rb, rows, masks=[True])  # wrong: masks
    record(env, rb, auto_reset="NextStep")  # wrong: auto_reset
    sb3.ReplayBuffer(9, env.observation_space, env.action_space, nsteps=3)  # wrong: nsteps


def members(
    rb: tr.TensorDictReplayBuffer, mixed: tr.ReplayBufferEnsemble, agents: tr.MultiAgentReplayBuffer
) -> None:
    rb.smaple(8)  # wrong: smaple
    tr.ReplayBuffer().extned([1])  # wrong: extned
    mixed.add_membr(rb)  # wrong: add_membr
    agents.smaple(8)  # wrong: smaple
    tr.RayReplayBuffer().smaple(8)  # wrong: smaple
    tr.ShardedReplayBuffer(2).smaple(8)  # wrong: smaple
    tr.import_dataset("steps.h5").smaple(8)  # wrong: smaple
    tr.PrioritizedSampler(10, 1, 1).betta = 0.5  # wrong: betta
    print(tr.LazyTensorStorage(10).maxsize)  # wrong: maxsize


def types(rb: tr.TensorDictReplayBuffer) -> None:
    tr.LazyTensorStorage("1000")  # wrong: max_size
    tr.TensorDictReplayBuffer(storage=1000)  # wrong: storage
    tr.TensorDictReplayBuffer(batch_size="8")  # wrong: batch_size
    tr.TensorDictReplayBuffer(views=tr.NStep)  # wrong: views
    tr.TensorDictPrioritizedReplayBuffer(alpha=0.6)  # wrong: beta
    tr.PrioritizedSampler(10, alpha="0.6", beta=0.4)  # wrong: alpha
    tr.SliceSampler(slice_len=[4])  # wrong: slice_len
    tr.import_dataset("steps.h5", ends="flag")  # wrong: ends
    tr.import_dataset("steps.h5", tr.LazyTensorStorage(10))  # wrong: buffer
    rb.sample("8")  # wrong: batch_size
    rb.sample(8, return_info=True).to("cpu")  # wrong: "to"
    rb.dumps(3)  # wrong: path
    rb.set_rng(torch.tensor(0))  # wrong: generator
    rb.append_transform(Path("transform"))  # wrong: transform
