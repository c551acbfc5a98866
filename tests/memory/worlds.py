"""Environments whose steps overlap as a real one's do, and pairs of buffers to feed them to."""

import numpy as np
import torch
from tensordict import TensorDict

import tensorreplay
from tests.helpers import assert_same

PADDINGS = ["repeat", "zeros", "noise"]


class World:
    """One environment. Frames are random, apart from some that stand still."""

    def __init__(self, number=0, *, frames=4, dim=0, shape=(2, 5), padding="repeat", length=5):
        self.random = np.random.default_rng(number)
        self.frames, self.dim, self.shape, self.padding = frames, dim, shape, padding
        self.length, self.episode = length, 1000 * number - 1
        self.reset()

    def frame(self):
        return torch.from_numpy(self.random.integers(1, 256, self.shape, dtype=np.uint8))

    def reset(self):
        first = self.frame()
        pad = {"repeat": first.clone, "zeros": lambda: first * 0, "noise": self.frame}
        self.stack = [*(pad[self.padding]() for _ in range(self.frames - 1)), first]
        self.episode, self.time = self.episode + 1, 0

    def step(self, end=None):
        """Take a step, which ends the episode by `end`, or else by the time limit."""
        before, self.time = torch.cat(self.stack, self.dim), self.time + 1
        still = self.random.random() < 0.15
        self.stack = [*self.stack[1:], self.stack[-1] if still else self.frame()]
        end = end or ("truncated" if self.time == self.length else None)
        flags = {name: torch.tensor([end == name]) for name in ("terminated", "truncated")}
        step = TensorDict(
            pixels=before,
            action=torch.tensor(self.time),
            collector={"traj_ids": torch.tensor(self.episode)},
            next={
                "pixels": torch.cat(self.stack, self.dim),
                "reward": torch.tensor([float(self.random.integers(9))]),
                "done": torch.tensor([end is not None]),
                **flags,
            },
        )
        if end:
            self.reset()
        return step

    def steps(self, count):
        return torch.stack([self.step() for _ in range(count)])


def packed(capacity=8, *, kind="LazyTensorStorage", ndim=1, buffer=None, **options):
    """A buffer that deduplicates a default `World`'s stacks, unless `options` say otherwise."""
    options = {"deduplicate": {"pixels": 4}, **options}
    storage = getattr(tensorreplay, kind)(capacity, ndim=ndim, **options)
    return tensorreplay.TensorDictReplayBuffer(storage=storage, **(buffer or {}))


def plain(capacity=8, **options):
    return packed(capacity, deduplicate=None, **options)


def assert_twins(rb, twin):
    assert len(rb) == len(twin)
    if len(twin):
        assert_same(rb[:], twin[:], ignore=())


def frames_held(rb):
    """How many frames the first pool holds, having checked its counts against a recount."""
    storage = rb.storage
    group = storage._packer.groups[0]
    pool, ids = group.pool, [group._ids(leaf).ravel() for leaf in range(len(group.paths))]
    counts = np.bincount(np.concatenate(ids), minlength=pool._size)
    assert np.array_equal(counts[1:], pool._counts[1:])
    live = np.flatnonzero(counts[1:]) + 1
    blocks = np.concatenate([pool._blocks_of(live), pool._free[1 : 1 + pool._free[0]]])
    assert sorted(blocks.tolist()) == list(range(1, pool._size)), "a block is lost or doubled"
    return len(live)
