"""Sampling a batch of 256 from ensembles whose members share the usual million rows."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import (
    USUAL_ROWS,
    Call,
    Peer,
    Setup,
    Size,
    Workload,
    beside_torchrl,
    on_tensorreplay,
    on_torchrl,
)
from benchmarks.peers import bare
from benchmarks.usual import (
    BATCH_SIZE,
    MakeRows,
    error_pool,
    prioritized_buffer,
    steps,
    uniform_buffer,
)


def unlike_steps(kind: int, count: int) -> TensorDict:
    """Steps with shapes, and one key, that no other kind has."""
    rows = steps(count, observation_size=17 + 4 * kind, action_size=6 + kind)
    return rows.set(f"sensor_{kind}", torch.randn(count, 3))


LIKE: list[MakeRows] = [steps] * 4
UNLIKE: list[MakeRows] = [partial(unlike_steps, kind) for kind in range(4)]


def ensemble_of(lib: ModuleType, size: Size, members: list[MakeRows], **options: Any) -> Any:
    members = members[: size.pick(len(members), small=16)]
    rows = size.rows(USUAL_ROWS // len(members))
    buffers = [uniform_buffer(lib, rows, make, batch_size=None) for make in members]
    if "num_buffer_sampled" in options:
        options["p"] = [1 / len(members)] * len(members)
    return lib.ReplayBufferEnsemble(*buffers, batch_size=BATCH_SIZE, **options)


def ensemble_row(
    name: str, members: list[MakeRows], *, draws: int, goal: float, flatten: bool = False
) -> Workload:
    count = len(members)
    options = {"sample_from_all": True} if draws == count else {"num_buffer_sampled": draws}

    def sample(lib: ModuleType, size: Size) -> Call:
        ensemble = ensemble_of(lib, size, members, **options)
        return (lambda: ensemble.sample().reshape(-1)) if flatten else ensemble.sample

    def bare_copy(size: Size) -> Call:
        return bare.sample_members(size.rows(USUAL_ROWS // count), members, draws)

    return beside_torchrl(name, sample, must_reach=6, goal=goal, also=[Peer(bare.NAME, bare_copy)])


def sampling(members: list[MakeRows], **options: Any) -> Setup:
    return on_tensorreplay(lambda lib, size: ensemble_of(lib, size, members, **options).sample)


def one_buffer(lib: ModuleType, size: Size) -> Call:
    return uniform_buffer(lib, size.rows()).sample


def four_prioritized(lib: ModuleType, size: Size) -> tuple[Any, Iterator[torch.Tensor]]:
    members = [prioritized_buffer(lib, size.rows(USUAL_ROWS // 4)) for _ in range(4)]
    ensemble = lib.ReplayBufferEnsemble(*members, sample_from_all=True, batch_size=BATCH_SIZE)
    return ensemble, (errors.view(4, -1) for errors in error_pool())


def write_back(lib: ModuleType, size: Size) -> Call:
    ensemble, errors = four_prioritized(lib, size)

    def call() -> None:
        sample = ensemble.sample()
        sample["td_error"] = next(errors)
        ensemble.update_tensordict_priority(sample)

    return call


def write_back_by_hand(lib: ModuleType, size: Size) -> Call:
    """TorchRL's ensemble ignores an update, so each part's errors are taken to its member."""
    ensemble, errors = four_prioritized(lib, size)

    def call() -> None:
        where = ensemble.sample()["index"]
        members = where["buffer_ids"][:, 0].tolist()
        for member, index, error in zip(members, where["index"], next(errors), strict=True):
            ensemble[member].update_priority(index, error)

    return call


ONE_BUFFER = Peer("one buffer", on_tensorreplay(one_buffer), must_reach=1 / 2)

ROWS = [
    ensemble_row("4_unlike", UNLIKE, draws=4, goal=30),
    ensemble_row("16_of_80_like", LIKE * 20, draws=16, goal=20),
    ensemble_row("16_of_80_unlike", UNLIKE * 20, draws=16, goal=20),
    ensemble_row("4_like_flattened", LIKE, draws=4, goal=20, flatten=True),
    Workload(
        "16_of_1000",
        sampling(LIKE * 250, num_buffer_sampled=16),
        [Peer("16 of 80", sampling(LIKE * 20, num_buffer_sampled=16), must_reach=1 / 1.5)],
    ),
    Workload("4_like_dense", sampling(LIKE, sample_from_all=True, dense=True), [ONE_BUFFER]),
    Workload("4_like_exact", sampling(LIKE, mix="exact", p=[1, 2, 3, 4]), [ONE_BUFFER]),
    Workload(
        "4_prioritized_write_back",
        on_tensorreplay(write_back),
        [Peer("TorchRL", on_torchrl(write_back_by_hand), must_reach=6)],
    ),
]
