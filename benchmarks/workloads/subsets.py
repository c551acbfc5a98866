"""A 90% split, a tenth of the episodes removed, and counted draws, beside the untouched buffer."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import tensorreplay
from benchmarks.harness.memory import resident_bytes
from benchmarks.harness.rows import Call, Limit, Peer, Reading, Size, Workload
from benchmarks.usual import BATCH_SIZE, batch_pool, filled, prioritized_buffer, uniform_buffer
from benchmarks.workloads.growth import growth_row
from benchmarks.workloads.slices import SLICE_LEN


def sliced_buffer(lib: ModuleType, rows: int) -> Any:
    parts = {
        "storage": lib.LazyTensorStorage(rows),
        "sampler": lib.SliceSampler(slice_len=SLICE_LEN),
    }
    return filled(lib.TensorDictReplayBuffer(**parts, batch_size=BATCH_SIZE), rows)


def split(buffer: Any) -> Any:
    return max(buffer.split_episodes([0.9, 0.1], seed=0), key=len)


def removed(buffer: Any) -> Any:
    episodes = tensorreplay.Episodes(buffer)
    episodes.remove(list(range(9, len(episodes), 10)))
    return buffer


def counted(buffer: Any) -> Any:
    buffer.count_draws = True
    return buffer


def beside_whole(name: str, build: Callable[..., Any], change: Any, must_reach: float) -> Workload:
    def whole(size: Size) -> Any:
        return build(tensorreplay, size.rows())

    peer = Peer("whole buffer", lambda size: whole(size).sample, must_reach, goal=0.95)
    return Workload(name, lambda size: change(whole(size)).sample, [peer])


def extend_and_sample_split(lib: ModuleType, size: Size) -> Call:
    buffer, pool = uniform_buffer(lib, size.rows()), batch_pool(8)
    train = split(buffer)
    return lambda: (buffer.extend(next(pool)), train.sample())


def resident(make: Callable[[Any], Any], size: Size) -> Reading:
    make(uniform_buffer(tensorreplay, size.rows(10_000))).sample()
    buffer = uniform_buffer(tensorreplay, size.rows())
    before = resident_bytes()
    (subset := make(buffer)).sample()
    return Reading((resident_bytes() - before) / len(subset.storage), 17, "bytes a row")


def rewarded(buffer: Any) -> Any:
    return buffer.subset(lambda rows: rows["next", "reward"] > 0)


KINDS = {"uniform": uniform_buffer, "prioritized": prioritized_buffer, "slices": sliced_buffer}
ROWS = [
    *(
        beside_whole(f"{change.__name__}_{kind}", build, change, must_reach=0.7)
        for change in (split, removed)
        for kind, build in KINDS.items()
    ),
    beside_whole("counted_draws", uniform_buffer, counted, must_reach=0.85),
    growth_row("extend_and_sample_split_at_10x", extend_and_sample_split),
    Limit("resident_split", partial(resident, split)),
    Limit("resident_predicate", partial(resident, rewarded)),
]
