"""Kill writers and readers of a shared buffer, and check that no row is torn, lost or doubled.

    python -m benchmarks.kills [--rows 1000000] [--kills 200] [--capacity N] [--seed 0]

4 writers store serial-numbered rows while 2 readers sample and update priorities. One of them at
a time is killed with SIGKILL and replaced. With a capacity below the rows, the ring wraps around,
so only torn and doubled rows can be counted. Exits with 1 if any row is wrong.
"""

import argparse
import multiprocessing
import random
import sys
import time
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

import tensorreplay
from tensorreplay.arena.space import Space

WRITERS, READERS = 4, 2
SERIALS_PER_WRITER = 10**12
STALL_SECONDS = 120
FORK = multiprocessing.get_context("fork")


def serial_rows(start: int, count: int, width: int = 8) -> TensorDict:
    """Rows in which every leaf holds the row's serial number."""
    serial = torch.arange(start, start + count)
    wide = serial[:, None].expand(count, width).contiguous()
    return TensorDict(serial=serial, a=wide, next={"b": wide.double()}, batch_size=[count])


def count_torn(rows: TensorDict) -> int:
    serial = rows["serial"][..., None]
    return int(((rows["a"] != serial) | (rows["next", "b"] != serial)).any(-1).sum())


class Outcome(NamedTuple):
    acknowledged: int
    stored: int
    sampled: int
    kills: int
    kills_in_the_lock: int
    torn: int
    lost: int
    doubled: int
    never_sent: int

    @property
    def wrong(self) -> int:
        return self.torn + self.lost + self.doubled + self.never_sent


class Run:
    """The buffer, the processes around it, and what they have done so far."""

    def __init__(self, capacity: int, size: int, width: int) -> None:
        self.size, self.width = size, width
        self.prioritized = _prioritized(capacity, shared=True)
        self.uniform = tensorreplay.TensorDictReplayBuffer(storage=self.prioritized.storage)
        self.starts = [writer * SERIALS_PER_WRITER for writer in range(WRITERS)]
        self.reached, self.allowed = (FORK.RawArray("q", self.starts) for _ in range(2))
        self.sampled, self.torn = (FORK.RawArray("q", READERS) for _ in range(2))
        self.unsure: list[int] = []
        self.processes = [self._start(number) for number in range(WRITERS + READERS)]

    def _start(self, number: int) -> BaseProcess:
        job = (self._write, number) if number < WRITERS else (self._read, number - WRITERS)
        process = FORK.Process(target=job[0], args=job[1:], daemon=True)
        process.start()
        return process

    def _write(self, writer: int) -> None:
        while True:
            if self.reached[writer] < self.allowed[writer]:
                self.prioritized.extend(serial_rows(self.reached[writer], self.size, self.width))
                self.reached[writer] += self.size  # The acknowledgement.
            else:
                time.sleep(0.001)

    def _read(self, reader: int) -> None:
        buffer = self.uniform if reader else self.prioritized
        buffer.wait_until_sampleable(1)
        while True:
            sample = buffer.sample(64)
            self.torn[reader] += count_torn(sample)
            self.sampled[reader] += len(sample)
            buffer.update_priority(sample, torch.rand(len(sample)))

    def allow(self, writes: int) -> None:
        for writer in range(WRITERS):
            self.allowed[writer] += writes * self.size

    def wait(self, left: int) -> None:
        """Wait until at most `left` of the allowed writes are still to be made."""
        deadline = time.monotonic() + STALL_SECONDS
        while sum(self.allowed) - sum(self.reached) > left * self.size:
            if time.monotonic() > deadline or not all(p.is_alive() for p in self.processes):
                raise RuntimeError("a process has failed, or the writers are stuck")
            time.sleep(0.0005)

    def replace(self, number: int) -> None:
        self.processes[number].kill()
        self.processes[number].join()
        if number < WRITERS:  # Its last write may or may not be stored, so it is not sent again.
            self.unsure += range(self.reached[number], self.reached[number] + self.size)
            self.reached[number] += self.size
            self.allowed[number] += self.size
        self.processes[number] = self._start(number)

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()


def _prioritized(capacity: int, shared: bool) -> tensorreplay.TensorDictPrioritizedReplayBuffer:
    storage = tensorreplay.LazyTensorStorage(capacity)
    return tensorreplay.TensorDictPrioritizedReplayBuffer(
        alpha=0.7, beta=1.0, storage=storage, shared=shared
    )


def stress(
    rows: int,
    kills: int,
    capacity: int | None = None,
    size: int = 50,
    width: int = 8,
    seed: int = 0,
) -> Outcome:
    """Write at least `rows` rows, `size` at a time, with `kills` spread over them."""
    warm = _prioritized(8, shared=False)  # Loads the kernels once, for all forks.
    warm.extend(serial_rows(0, 4))
    warm.update_priority(warm.sample(2), 1.0)
    tensorreplay.TensorDictReplayBuffer(storage=warm.storage).sample(2)

    writes = -(-rows // (kills * WRITERS * size))
    room = kills * (WRITERS * writes + 1) * size
    run, chance = Run(capacity or room, size, width), random.Random(seed)
    try:
        for _ in range(kills):
            run.allow(writes)
            run.wait(chance.randrange(WRITERS * writes))
            run.replace(chance.randrange(WRITERS + READERS))
        run.wait(0)
        space: Space = run.prioritized.storage.mutex
        crashes = space.crashes
    finally:
        run.stop()

    stored = run.prioritized[:]
    run.prioritized.sampler.priority_index.check()
    serials = stored["serial"].numpy()
    sent = np.concatenate(list(map(np.arange, run.starts, run.reached)))
    acknowledged = np.setdiff1d(sent, run.unsure)
    wrapped = capacity is not None and capacity < room
    return Outcome(
        acknowledged=len(acknowledged),
        stored=len(serials),
        sampled=sum(run.sampled),
        kills=kills,
        kills_in_the_lock=crashes,
        torn=sum(run.torn) + count_torn(stored),
        lost=0 if wrapped else len(np.setdiff1d(acknowledged, serials)),
        doubled=len(serials) - len(np.unique(serials)),
        never_sent=len(np.setdiff1d(serials, sent)),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Kill the users of a shared buffer.")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows to have acknowledged")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--capacity", type=int, help="by default, room for every row")
    parser.add_argument("--seed", type=int, default=0, help="chooses whom to kill, and when")
    args = parser.parse_args()
    if min(args.rows, args.kills) < 1:
        parser.error("--rows and --kills must be at least 1")
    torch.set_num_threads(1)
    outcome = stress(args.rows, args.kills, args.capacity, seed=args.seed)
    for name, count in outcome._asdict().items():
        print(f"{name.replace('_', ' '):18} {count:12,}")
    return 1 if outcome.wrong else 0


if __name__ == "__main__":
    sys.exit(main())
