"""Sampling a batch of 256 from ensembles whose members share the usual million rows."""

from functools import partial
from types import ModuleType

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import USUAL_ROWS, Call, Peer, Size, Workload, beside_torchrl
from benchmarks.peers import bare
from benchmarks.usual import BATCH_SIZE, MakeRows, steps, uniform_buffer


def unlike_steps(kind: int, count: int) -> TensorDict:
    """Steps with shapes, and one key, that no other kind has."""
    rows = steps(count, observation_size=17 + 4 * kind, action_size=6 + kind)
    return rows.set(f"sensor_{kind}", torch.randn(count, 3))


LIKE: list[MakeRows] = [steps] * 4
UNLIKE: list[MakeRows] = [partial(unlike_steps, kind) for kind in range(4)]


def ensemble_row(
    name: str, members: list[MakeRows], *, draws: int, goal: float, flatten: bool = False
) -> Workload:
    count = len(members)

    def member_rows(size: Size) -> int:
        return size.rows(USUAL_ROWS // count)

    def sample(lib: ModuleType, size: Size) -> Call:
        buffers = [
            uniform_buffer(lib, member_rows(size), make, batch_size=None) for make in members
        ]
        options = (
            {"sample_from_all": True}
            if draws == count
            else {"p": [1 / count] * count, "num_buffer_sampled": draws}
        )
        ensemble = lib.ReplayBufferEnsemble(*buffers, batch_size=BATCH_SIZE, **options)
        return (lambda: ensemble.sample().reshape(-1)) if flatten else ensemble.sample

    def bare_copy(size: Size) -> Call:
        return bare.sample_members(member_rows(size), members, draws)

    return beside_torchrl(name, sample, must_reach=6, goal=goal, also=[Peer(bare.NAME, bare_copy)])


ROWS = [
    ensemble_row("4_unlike", UNLIKE, draws=4, goal=30),
    ensemble_row("16_of_80_like", LIKE * 20, draws=16, goal=20),
    ensemble_row("16_of_80_unlike", UNLIKE * 20, draws=16, goal=20),
    ensemble_row("4_like_flattened", LIKE, draws=4, goal=20, flatten=True),
]
