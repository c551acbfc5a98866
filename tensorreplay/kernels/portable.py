"""The back end in plain torch, for any device."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorreplay.arena import RandomStream
from tensorreplay.kernels import contract
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, FAN_OUT, MAX_MASS
from tensorreplay.kernels.mover import RowMover, check_slots

Judge = Callable[..., Exception | None]
"""Takes a report's numbers, and returns the error that they stand for, if any."""


class Verdicts:
    """Raises for a failed check at once on the CPU, and elsewhere when its report has arrived."""

    def __init__(self, device: torch.device) -> None:
        self.immediate = device.type == "cpu"
        self._pending: deque[tuple[torch.Tensor, torch.Event | None, Judge]] = deque()

    def post(self, report: torch.Tensor, judge: Judge) -> None:
        """Have `judge` look at a few numbers, now or as soon as they reach the host."""
        if self.immediate:
            if (error := judge(*report.tolist())) is not None:
                raise error
        elif report.is_cpu:
            self._pending.append((report, None, judge))
        elif not report.is_meta:
            copy, copied = report.to("cpu", non_blocking=True), torch.Event(report.device)
            copied.record(torch.accelerator.current_stream(report.device))
            self._pending.append((copy, copied, judge))

    def collect(self, *, wait: bool = False) -> None:
        """Raise the first error among the reports that have arrived, or with `wait` among all."""
        while self._pending:
            report, copied, judge = self._pending[0]
            if copied is not None and wait:
                copied.synchronize()
            elif copied is not None and not copied.query():
                return
            self._pending.popleft()
            if (error := judge(*report.tolist())) is not None:
                raise type(error)(f"an earlier call failed on the device: {error}")


class PriorityTree(contract.PriorityTree):
    def __init__(self, *arrays: Any) -> None:
        super().__init__(*arrays)
        self._verdicts = Verdicts(self.masses.device)

    def settle(self) -> None:
        self._verdicts.collect(wait=True)

    def update(
        self,
        slots: torch.Tensor,
        values: torch.Tensor,
        length: int,
        capacity: int,
        generations: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> int | torch.Tensor:
        self._verdicts.collect()
        if not len(slots):
            return 0
        values = values.double()
        bad = ~(values.isfinite() & (values >= 0) & (self._mass(values) <= MAX_MASS))
        worst, farthest = torch.where(bad, values, 0.0), slots.max()
        # Only a refused value is not 0 there. One of the extremes shows it, be it NaN.
        report = torch.stack([*worst.aminmax(), farthest.double()])
        self._verdicts.post(report, functools.partial(_refusal, capacity))
        asked = (slots >= 0) & ~bad.any() & (farthest < capacity)
        if not length:
            return 0 if generations is None else asked.sum()
        live = asked & (slots < length)
        stale: int | torch.Tensor = 0
        if generations is not None:
            sampled, writes = generations
            live &= writes[slots.clamp(0, length - 1)] - 1 == sampled
            stale = (asked & ~live).sum()
        live &= self.priorities[slots.clamp(0, length - 1)] >= 0
        torch.maximum(self.highest, torch.where(live, values, 0.0).max(), out=self.highest)
        # Masks would need a host round trip. Instead every entry writes its slot's final
        # value, and skipped entries, sorted to the front, rewrite the last entry's slot.
        keys, order = torch.where(live, slots, -1).sort(stable=True)
        keys = torch.where(keys < 0, keys[-1:], keys).clamp(min=0)
        last = torch.searchsorted(torch.where(live[order], keys, -1), keys, right=True) - 1
        final = torch.where(live.any(), values[order][last], self.priorities[keys])
        self._write(keys, final)
        return stale

    def renew(self, slots: torch.Tensor) -> None:
        self._write(slots, self.default().clone().expand(len(slots)))

    def bar(self, slots: torch.Tensor) -> None:
        self._write(slots, self.priorities.new_full(slots.shape, contract.BARRED))

    def rebuild(self, length: int) -> None:
        self.priorities[length:] = 0
        self.masses[:length] = self._mass(self.priorities[:length])
        self.masses[length:] = 0
        width = len(self.masses)
        for level in range(len(self.levels) - 1):
            width = contract.padded(width) // FAN_OUT
            self._recompute(level, torch.arange(width, device=self.masses.device))

    def draw(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        device = self.masses.device
        total, least = self.nodes[:2, self.levels[-2]]
        self._verdicts.collect()
        if self._verdicts.immediate or not self.settings[EPS]:
            self._verdicts.post(total.reshape(1).clone(), _massless)
        generator = stream.generator_on(device)
        rest = total * torch.rand(count, 1, dtype=torch.float64, device=device, generator=generator)
        slots = torch.zeros(count, dtype=torch.int64, device=device)
        places = torch.arange(FAN_OUT, device=device)
        for level in reversed(range(len(self.levels) - 1)):
            children = self._below(level, 0)[slots]
            sums = children.cumsum(1)
            # Rounding can run past the end: then take the last child that has any mass.
            last = (places * (children > 0)).amax(1, keepdim=True)
            child = (sums <= rest).sum(1, keepdim=True).minimum(last)
            rest = rest - torch.where(child > 0, sums.gather(1, (child - 1).clamp(min=0)), 0.0)
            slots = slots * FAN_OUT + child[:, 0]
        return slots, ((self.masses[slots] / least) ** -self.settings[BETA]).to(dtype)

    def _mass(self, priorities: torch.Tensor) -> torch.Tensor:
        masses = (priorities + self.settings[EPS]) ** self.settings[ALPHA]
        return masses.masked_fill_(priorities < 0, 0.0)

    def _write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        self.priorities[slots] = values
        self.masses[slots] = self._mass(values)
        for level in range(len(self.levels) - 1):
            slots = slots // FAN_OUT
            self._recompute(level, slots)

    def _below(self, level: int, row: int) -> torch.Tensor:
        """Return the children of a level's nodes, one node per line."""
        if level:
            return self.nodes[row, self.levels[level - 1] : self.levels[level]].view(-1, FAN_OUT)
        return (self.priorities if row == 2 else self.masses).view(-1, FAN_OUT)

    def _recompute(self, level: int, parents: torch.Tensor) -> None:
        at = parents + self.levels[level]
        self.nodes[0, at] = self._below(level, 0)[parents].sum(1)
        children = self._below(level, 1)[parents]
        least = torch.where(children > 0, children, torch.inf).amin(1)
        self.nodes[1, at] = least.nan_to_num(posinf=0.0)
        if len(self.nodes) == 3:
            self.nodes[2, at] = self._below(level, 2)[parents].amax(1)


def _refusal(capacity: int, low: float, high: float, farthest: float) -> Exception | None:
    if low or high:
        return contract.priority_error(low or high)
    return contract.slot_error(int(farthest), capacity) if farthest >= capacity else None


def _massless(total: float) -> Exception | None:
    return None if total > 0 else contract.no_mass_error()


def uniform(stream: RandomStream, count: int, high: int, device: torch.device) -> torch.Tensor:
    return torch.randint(high, (count,), generator=stream.generator_on(device), device=device)


def shuffled(seed: int, size: int, start: int, end: int, device: torch.device) -> torch.Tensor:
    # On the host, as the number of passes depends on the values.
    radix = contract.shuffle_radix(size)
    values = np.arange(start, end, dtype=np.uint64)
    waiting = np.arange(len(values))
    while len(waiting):
        high, low = np.divmod(values[waiting], radix)
        for turn in range(contract.SHUFFLE_ROUNDS):
            bits = seed + (low * 8 + turn + 1) * 0x9E3779B97F4A7C15
            bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
            bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
            high, low = low, (high + (((bits ^ (bits >> 31)) >> 32) * radix >> 32)) % radix
        values[waiting] = high * radix + low
        waiting = waiting[values[waiting] >= size]
    return torch.from_numpy(values.astype(np.int64)).to(device, non_blocking=True)


def mark_run(
    writes: np.ndarray, stamps: np.ndarray, log: np.ndarray, start: int, end: int, clock: int
) -> None:
    ticks = np.arange(clock, clock + end - start)
    writes[start:end] += 1
    stamps[start:end] = ticks + 1
    log[ticks[-len(log) :] % len(log)] = np.arange(start, end)[-len(log) :]


def generations(writes: np.ndarray, slots: torch.Tensor) -> torch.Tensor:
    check_slots(slots, len(writes))
    return torch.from_numpy(writes)[slots] - 1


BACKEND = contract.Backend(RowMover, PriorityTree, uniform, shuffled, mark_run, generations)
