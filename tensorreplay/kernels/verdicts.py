"""Checks whose result is on a device, and is read without waiting for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch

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
