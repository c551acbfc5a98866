"""The usual steps, in the forms that programs really hold. A write is timed from that form."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

from tensordict import NonTensorData, NonTensorStack, TensorDict

import tensorreplay
from benchmarks.forms import BATCH_FORMS, ROW_FORMS, Form
from benchmarks.harness.rows import Call, Peer, Size, Workload, beside_torchrl
from benchmarks.peers import sb3
from benchmarks.usual import BATCH_SIZE, POOL_WRITES, chunks, steps, uniform_buffer

ENVS, TEXT_ROWS = 8, 100_000
TASKS = [f"put block {number} in the bowl" for number in range(10)]


def cycling(write: Callable[[Any], object], pool: Iterable[Any]) -> Call:
    items = itertools.cycle(list(pool))
    return lambda: write(next(items))


def single_steps() -> list[TensorDict]:
    return [step.clone() for step in steps(POOL_WRITES).unbind(0)]


def add(form: Form, lib: ModuleType, size: Size) -> Call:
    return cycling(uniform_buffer(lib, size.rows()).add, map(form, single_steps()))


def one_float64(step: TensorDict) -> TensorDict:
    return step.set("observation", step["observation"].double())


def extend(form: Form, lengths: list[int], lib: ModuleType, size: Size) -> Call:
    return cycling(uniform_buffer(lib, size.rows()).extend, (form(steps(n)) for n in lengths))


def with_tasks(count: int) -> TensorDict:
    names = (NonTensorData(TASKS[row % len(TASKS)]) for row in range(count))
    return steps(count).set("task", NonTensorStack(*names))


def add_text(lib: ModuleType, size: Size) -> Call:
    pairs = zip(single_steps(), itertools.cycle(TASKS))
    pool = (step.set_non_tensor("task", task) for step, task in pairs)
    return cycling(uniform_buffer(lib, size.rows(TEXT_ROWS), with_tasks).add, pool)


def sample_text(lib: ModuleType, size: Size) -> Call:
    return uniform_buffer(lib, size.rows(TEXT_ROWS), with_tasks).sample


def lanes(lib: ModuleType, size: Size) -> Any:
    storage = lib.LazyTensorStorage(size.rows(), ndim=2)
    buffer = lib.TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE)
    for chunk in chunks(size.rows()):
        buffer.extend(chunk.reshape(ENVS, -1))
    return buffer


def extend_lanes(lib: ModuleType, size: Size) -> Call:
    return cycling(lanes(lib, size).extend, (steps(64).reshape(ENVS, -1) for _ in range(100)))


def add_gymnasium(size: Size) -> Call:
    """The dict is made in the timed call, from what `env.step` returned."""
    buffer = uniform_buffer(tensorreplay, size.rows(), sb3.six_leaf_steps)

    def write(values: tuple[Any, ...]) -> None:
        observation, after, action, reward, done, truncated = values
        following = {"observation": after, "reward": reward, "done": done, "truncated": truncated}
        buffer.add({"observation": observation, "action": action, "next": following})

    keys = sb3.KEY_OF_ARRAY.values()
    pool = (ROW_FORMS["numbers"](TensorDict({str(k): s[k] for k in keys})) for s in single_steps())
    return cycling(write, (tuple(step.values()) for step in pool))


SAME, MANY = [64] * 100, list(range(15, 115))
ROWS = [
    beside_torchrl("add_aliased", partial(add, ROW_FORMS["aliased"]), must_reach=8, goal=15),
    beside_torchrl("add_float64", partial(add, one_float64), must_reach=6, goal=15),
    beside_torchrl("add_text", add_text, must_reach=5, goal=15),
    *(
        beside_torchrl(
            name, partial(extend, BATCH_FORMS[form], lengths), must_reach=least, goal=goal
        )
        for name, form, lengths, least, goal in [
            ("extend_strided", "strided", SAME, 6, 12),
            ("extend_100_lengths", "tidy", MANY, 6, 12),
            ("extend_lazy_stack", "lazy_stack", SAME, 4, 10),
        ]
    ),
    beside_torchrl("extend_lanes", extend_lanes, must_reach=6, goal=12),
    beside_torchrl("sample_lanes", lambda *given: lanes(*given).sample, must_reach=5, goal=10),
    beside_torchrl("sample_text", sample_text, must_reach=2, goal=5),
    Workload("add_gymnasium", add_gymnasium, [Peer(sb3.NAME, sb3.add, must_reach=1, goal=1.5)]),
]
