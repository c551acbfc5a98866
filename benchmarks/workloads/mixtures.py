"""A robot batch from unlike members that are renamed, normalised and padded, beside one buffer."""

from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Peer, Size, Workload, on_tensorreplay

MEMBERS, ROWS_EACH, EPISODE, BATCH, WIDTH = 8, 25_000, 200, 64, 32
STATE = "observation", "state"
OFFSETS = {"action": range(50), STATE: [-1, 0]}


def robot(lib: ModuleType, count: int, widths: dict[Any, int], **options: Any) -> Any:
    time = torch.arange(count)
    rows = TensorDict({key: torch.randn(count, width) for key, width in widths.items()}, [count])
    rows.update({"episode": time // EPISODE, "timestamp": time % EPISODE / 30})
    buffer = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(count), **options)
    buffer.extend(rows)
    return buffer


def mixture(lib: ModuleType, size: Size) -> Call:
    members, adapters = [], []
    for kind in range(MEMBERS):
        widths = {f"command{kind}": 6 + kind, f"joints{kind}": 7 + 2 * kind}
        members.append(robot(lib, size.rows(ROWS_EACH), widths))
        statistics = lib.Statistics.of(members[-1], widths)
        adapters.append(lib.Adapter(dict(zip(widths, OFFSETS, strict=True)), statistics=statistics))
    return lib.ReplayBufferEnsemble(
        *members,
        adapters=adapters,
        views=[lib.Windows(OFFSETS), lib.Normalize({"action": "quantiles", STATE: "mean_std"})],
        pad_to=dict.fromkeys(OFFSETS, WIDTH),
        mix="exact",
        batch_size=BATCH,
    ).sample


def one_buffer(lib: ModuleType, size: Size) -> Call:
    """It stores its rows as the mixture serves them, and so only has to copy."""
    count, widths = MEMBERS * size.rows(ROWS_EACH), dict.fromkeys(OFFSETS, WIDTH)
    return robot(lib, count, widths, views=[lib.Windows(OFFSETS)], batch_size=BATCH).sample


ROWS = [
    Workload(
        "8_unlike_robots",
        on_tensorreplay(mixture),
        [Peer("one buffer", on_tensorreplay(one_buffer), must_reach=0.4, goal=0.7)],
    )
]
