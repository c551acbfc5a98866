"""Plan plus commit at 10,000 slots, beside a pool that scans a list of slots in Python."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from tensordict import TensorDict

from benchmarks.harness.rows import Call, Peer, Size, Workload, on_tensorreplay

SLOTS = 10_000
BATCH_SIZE = 8
MAX_LEAD = 7
REFRESH_EVERY = 16
STATE_SIZE = 40
SeedFn = Callable[[int, torch.Generator], TensorDict]


def ground_truth() -> SeedFn:
    states = torch.randn(1_000, STATE_SIZE)

    def seed_fn(count: int, generator: torch.Generator) -> TensorDict:
        start = torch.randint(len(states), (count,), generator=generator)
        return TensorDict(state=states[start], start=start, batch_size=[count])

    return seed_fn


@dataclass
class Slot:
    state: torch.Tensor
    start: int
    lead: int


class ScanningPool:
    """The same cycle written plainly, with no checks and no lock."""

    def __init__(self, size: int, seed_fn: SeedFn) -> None:
        self.seed_fn, self.generator = seed_fn, torch.Generator().manual_seed(0)
        self.slots, self.commits = self.seeds(size), 0
        self.reserved: set[int] = set()

    def seeds(self, count: int) -> list[Slot]:
        seeds = self.seed_fn(count, self.generator)
        pairs = zip(seeds["state"], seeds["start"].tolist(), strict=True)
        return [Slot(state, start, 0) for state, start in pairs]

    def eligible(self) -> list[int]:
        return [
            index
            for index, slot in enumerate(self.slots)
            if slot.lead < MAX_LEAD and index not in self.reserved
        ]

    def plan(self, count: int) -> dict[str, torch.Tensor]:
        eligible = self.eligible()
        order = torch.randperm(len(eligible), generator=self.generator)[:count]
        chosen = [eligible[place] for place in order.tolist()]
        self.reserved.update(chosen)
        slots = [self.slots[index] for index in chosen]
        return {
            "index": torch.tensor(chosen),
            "state": torch.stack([slot.state for slot in slots]),
            "start": torch.tensor([slot.start for slot in slots]),
            "lead": torch.tensor([slot.lead for slot in slots]),
        }

    def commit(self, plan: dict[str, torch.Tensor], prediction: torch.Tensor) -> None:
        self.commits += 1
        ending = []
        for index, state in zip(plan["index"].tolist(), prediction.detach(), strict=True):
            slot = self.slots[index]
            slot.state, slot.lead = state.clone(), slot.lead + 1
            if slot.lead == MAX_LEAD or not self.commits % REFRESH_EVERY:
                ending.append(index)
            self.reserved.remove(index)
        for index, slot in zip(ending, self.seeds(len(ending)) if ending else (), strict=True):
            self.slots[index] = slot


def cycle(pool: ScanningPool) -> Call:
    prediction = torch.randn(BATCH_SIZE, STATE_SIZE)
    return lambda: pool.commit(pool.plan(BATCH_SIZE), prediction)


def scan_alone(size: Size) -> Call:
    return ScanningPool(size.rows(SLOTS), ground_truth()).eligible


def ours(lib: ModuleType, size: Size) -> Call:
    storage = lib.LazyTensorStorage(size.rows(SLOTS))
    return cycle(lib.RolloutStateBuffer(storage, ground_truth(), MAX_LEAD, REFRESH_EVERY, seed=0))


def scanning(size: Size) -> Call:
    return cycle(ScanningPool(size.rows(SLOTS), ground_truth()))


PEERS = [
    Peer("Scanning pool", scanning, must_reach=5),
    Peer("Python scan", scan_alone, must_reach=5),
]
ROWS = [Workload("plan_and_commit", on_tensorreplay(ours), PEERS)]
