"""A user's programs, which run, and in which a checker must find no fault."""

from pathlib import Path
from typing import assert_type

import gymnasium
import numpy as np
import torch
import torchrl.data as theirs
from tensordict import TensorDict, TensorDictBase
from torchrl.envs.transforms import RenameTransform

import tensorreplay as tr
from tensorreplay.integrations import add_steps, sb3
from tensorreplay.integrations.gymnasium import record
from tensorreplay.replay_buffers import LazyMemmapStorage, ReplayBuffer
from tensorreplay.replay_buffers.samplers import SliceSampler
from tensorreplay.replay_buffers.scheduler import LinearScheduler
from tensorreplay.replay_buffers.storages import ListStorage


def steps(count: int = 16) -> TensorDict:
    time = torch.arange(count)
    seen, done = time[:, None].float(), time[:, None] % 8 == 7
    after = {"observation": seen + 1, "reward": seen, "done": done, "terminated": done}
    return TensorDict(
        {"observation": seen, "action": time, "episode": time // 8, "next": after}, [count]
    )


def filled() -> tr.TensorDictReplayBuffer:
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(32), batch_size=4)
    assert_type(rb.extend(steps()), torch.Tensor)
    return rb


def reading(folder: Path) -> None:
    rb = filled()
    assert_type(rb.sample(), TensorDict)
    assert_type(rb.evaluation_sample(4), TensorDict)
    assert_type(rb.sample_many(2), list[TensorDict])
    assert_type(next(iter(rb)), TensorDict)
    batch, info = rb.sample(4, return_info=True)
    assert_type(batch, TensorDict)
    print(info["index"], rb[0]["action"], rb["next", "reward"].sum(), rb[:4].batch_size)
    training, _ = rb.split_episodes([0.5, 0.5], seed=0)
    assert_type(training.sample(4, keys=["action", ("next", "reward")]), TensorDict)
    rb.dumps(folder / "saved")
    rb.loads(str(folder / "saved"))
    print(tr.load(folder / "saved", mmap=True).sample(4)["action"])
    assert_type(rb.append_transform(lambda rows: rows), tr.TensorDictReplayBuffer)


def priorities(folder: Path) -> None:
    preset = tr.TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=tr.LazyTensorStorage(32), batch_size=4
    )
    composed = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(32), sampler=tr.PrioritizedSampler(32, 0.6, 0.4), batch_size=4
    )
    preset.sampler.beta = 0.5
    composed.sampler.beta = 0.5
    for rb in (preset, composed):
        rb.extend(steps())
        batch = rb.sample()
        rb.update_priority(batch["index"], np.ones(4))
        rb.update_tensordict_priority(batch.set("td_error", torch.rand(4)))
    LinearScheduler(preset, "beta", final_value=1, num_steps=10).step()


def loose_arguments(folder: Path) -> None:
    rb = tr.TensorDictReplayBuffer(
        storage=LazyMemmapStorage(np.int64(32), scratch_dir=folder),
        sampler=SliceSampler(slice_len=np.int64(2), end_key=("next", "done")),
        writer=tr.TensorDictRoundRobinWriter,
        batch_size=np.int64(4),
    )
    rb.extend(steps())
    rb.sample(np.int64(4))
    tr.TensorDictReplayBuffer(
        storage=lambda: tr.LazyTensorStorage(1e3, device="cpu"), views=[tr.NStep(3, 0.99)]
    )
    anything = ReplayBuffer(storage=ListStorage(4), collate_fn=lambda rows: rows)
    anything.extend(["one", "two"])
    print(anything.sample(2)[0].upper())


def torchrls_parts(folder: Path) -> None:
    rb = tr.TensorDictReplayBuffer(
        storage=theirs.LazyTensorStorage(32),
        sampler=theirs.SamplerWithoutReplacement(),
        writer=theirs.TensorDictRoundRobinWriter(),
        transform=RenameTransform(["action"], ["move"]),
    )
    rb.extend(steps())
    member = theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(32))
    member.extend(steps())
    tr.ReplayBufferEnsemble(filled(), member, p=[0.5, 0.5]).sample(4)


def composites(folder: Path) -> None:
    mixed = tr.ReplayBufferEnsemble(filled(), filled(), names=["a", "b"], p=(1, 3), dense="strict")
    print(mixed.sample(4)["action"], len(mixed.members["a"]), mixed[0].sample())
    agents = tr.MultiAgentReplayBuffer({"a": tr.PolicyReplayBuffer(10, prioritized=True)})
    agents.extend([TensorDict(a={"seen": 1}), TensorDict(a={"seen": 2})])
    assert_type(agents.sample(2), TensorDictBase)


def other_libraries(folder: Path) -> None:
    arrays = {"observations": [0.0, 1.0, 2.0], "actions": [1, 0], "rewards": [0.0, 1.0]}
    rb = tr.import_dataset([arrays])
    assert_type(rb, tr.TensorDictReplayBuffer)
    sized = tr.import_dataset([arrays], lambda rows: tr.ReplayBuffer(storage=ListStorage(rows)))
    assert_type(tr.import_dataset([arrays], sized), tr.ReplayBuffer)
    assert_type(tr.export_minari(rb, "steps-v0", root=folder, observation_key="observation"), Path)

    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(32))
    envs = record(gymnasium.make_vec("CartPole-v1", 2), rb)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    assert_type(add_steps(rb, rb[:2], mask=torch.tensor([True, False])), torch.Tensor)

    spaces = envs.single_observation_space, envs.single_action_space
    adapter = sb3.ReplayBuffer(8, *spaces, device="cpu", prioritized=True)
    adapter.add(np.zeros(4), np.ones(4), [0], [1.0], [False], [{}])
    adapter.buffer.sampler.beta = 0.5
    samples = adapter.sample(2)
    adapter.update_priorities(samples, samples.weights)


def on_ray() -> None:
    """Only checked, as it would start a cluster."""
    one = tr.RayReplayBuffer(storage=lambda: tr.LazyTensorStorage(32), batch_size=4)
    shards = tr.ShardedReplayBuffer(
        2,
        replay_buffer_cls=tr.TensorDictPrioritizedReplayBuffer,
        alpha=0.6,
        beta=0.4,
        storage=tr.LazyTensorStorage(32),
    )
    for rb in (one, shards):
        record(gymnasium.make("CartPole-v1"), rb.client())
        print(tr.import_dataset("steps.h5", rb).sample(4)["action"])
        rb.close()


PROGRAMS = [reading, priorities, loose_arguments, torchrls_parts, composites, other_libraries]
