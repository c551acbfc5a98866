"""Offering 16 scored states to a full top-k or diversity buffer, beside torchgfn."""

from functools import partial
from types import ModuleType

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Peer, Size, Workload, on_tensorreplay
from benchmarks.peers import torchgfn


def wrap(states: torch.Tensor, scores: torch.Tensor) -> TensorDict:
    return TensorDict(state=states, log_reward=scores, batch_size=[len(states)])


def add(lib: ModuleType, size: Size, diverse: bool) -> Call:
    capacity = size.rows(torchgfn.CAPACITY)
    if diverse:
        writer = lib.DiversityWriter("log_reward", "state", cutoff=torchgfn.CUTOFF)
    else:
        writer = lib.TensorDictMaxValueWriter("log_reward")
    buffer = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(capacity), writer=writer)
    buffer.extend(wrap(*torchgfn.scored_states(capacity)))
    batches = torchgfn.offers(wrap)
    return lambda: buffer.extend(next(batches))


def row(name: str, diverse: bool, must_reach: float) -> Workload:
    peer = Peer(torchgfn.NAME, partial(torchgfn.add, diverse=diverse), must_reach)
    return Workload(name, on_tensorreplay(partial(add, diverse=diverse)), [peer])


ROWS = [row("add_16", False, must_reach=5), row("add_16_diverse", True, must_reach=3)]
