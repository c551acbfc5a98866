"""Writing and sampling the usual steps in one full buffer."""

from types import ModuleType

from benchmarks.harness.rows import Call, Peer, Size, Workload, beside_torchrl, on_tensorreplay
from benchmarks.peers import bare, cpprb, sb3
from benchmarks.usual import batch_pool, error_pool, prioritized_buffer, step_pool, uniform_buffer


def add(lib: ModuleType, size: Size) -> Call:
    buffer, pool = uniform_buffer(lib, size.rows()), step_pool()
    return lambda: buffer.add(next(pool))


def add_six_leaves(lib: ModuleType, size: Size) -> Call:
    buffer = uniform_buffer(lib, size.rows(), sb3.six_leaf_steps)
    pool = step_pool(sb3.six_leaf_steps)
    return lambda: buffer.add(next(pool))


def add_prioritized(lib: ModuleType, size: Size) -> Call:
    buffer, pool = prioritized_buffer(lib, size.rows()), step_pool()
    return lambda: buffer.add(next(pool))


def extend_64(lib: ModuleType, size: Size) -> Call:
    buffer, pool = uniform_buffer(lib, size.rows()), batch_pool(64)
    return lambda: buffer.extend(next(pool))


def sample(lib: ModuleType, size: Size) -> Call:
    return uniform_buffer(lib, size.rows()).sample


def sample_and_update(lib: ModuleType, size: Size) -> Call:
    buffer, errors = prioritized_buffer(lib, size.rows()), error_pool()

    def call() -> None:
        batch = buffer.sample()
        batch.set("td_error", next(errors))
        buffer.update_tensordict_priority(batch)

    return call


BARE_COPY = Peer(bare.NAME, lambda size: bare.sample(size.rows()))

ROWS = [
    beside_torchrl(
        "add", add, must_reach=8, goal=20, also=[Peer(cpprb.NAME, cpprb.add, must_reach=1)]
    ),
    Workload(
        "add_six_leaves", on_tensorreplay(add_six_leaves), [Peer(sb3.NAME, sb3.add, must_reach=0.5)]
    ),
    beside_torchrl(
        "add_prioritized",
        add_prioritized,
        must_reach=12,
        goal=40,
        also=[Peer(cpprb.NAME, cpprb.add_prioritized, must_reach=1)],
    ),
    beside_torchrl("extend_64", extend_64, must_reach=8, goal=15),
    beside_torchrl(
        "sample",
        sample,
        must_reach=4,
        goal=10,
        also=[
            Peer(cpprb.NAME, cpprb.sample, must_reach=1),
            Peer(sb3.NAME, sb3.sample, must_reach=1),  # Its 6 leaves against our 11.
            BARE_COPY,
        ],
    ),
    beside_torchrl(
        "sample_and_update",
        sample_and_update,
        must_reach=7,
        goal=10,
        also=[Peer(cpprb.NAME, cpprb.sample_and_update, must_reach=1), BARE_COPY],
    ),
]
