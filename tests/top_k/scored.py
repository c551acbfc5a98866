"""Buffers of (state, score) rows."""

import torch
from tensordict import TensorDict

import tensorreplay
from tensorreplay import DiversityWriter, TensorDictMaxValueWriter


def rows(*pairs):
    states, scores = zip(*pairs, strict=True)
    return TensorDict(
        state=torch.tensor(states), score=torch.tensor(scores).float(), batch_size=[len(pairs)]
    )


def buffer(capacity, *pairs, kind="LazyTensorStorage", **kwargs):
    rb = tensorreplay.TensorDictReplayBuffer(
        storage=getattr(tensorreplay, kind)(capacity), **kwargs
    )
    if pairs:
        rb.extend(rows(*pairs))
    return rb


def top_k(capacity, *pairs, **kwargs):
    return buffer(capacity, *pairs, writer=TensorDictMaxValueWriter("score"), **kwargs)


def diverse(capacity, *pairs, kind="LazyTensorStorage", sampler=None, **settings):
    writer = DiversityWriter("score", "state", **settings)
    return buffer(capacity, *pairs, kind=kind, writer=writer, sampler=sampler)


def held(rb):
    """The stored pairs, worst first."""
    pairs = [(rb[slot]["state"].tolist(), rb[slot]["score"].item()) for slot in range(len(rb))]
    return sorted(pairs, key=lambda pair: pair[::-1])
