"""Checks of what is on a device, which do not wait for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch

Judge = Callable[..., None]
"""Takes arrays from the device, and raises the error that they stand for, if any."""


class Verdicts:
    """Checks that are made on the host, once their numbers have arrived there."""

    def __init__(self) -> None:
        self._pending: deque[tuple[list[torch.Tensor], torch.Event, Judge]] = deque()

    def post(self, judge: Judge, *reports: torch.Tensor) -> None:
        """Have `judge` look at what these tensors hold now."""
        device = reports[0].device
        if device.type != "meta":
            copies = [report.to("cpu", non_blocking=True) for report in reports]
            copied = torch.Event(device)
            copied.record(torch.accelerator.current_stream(device))
            self._pending.append((copies, copied, judge))

    def collect(self, *, wait: bool = False) -> None:
        """Raise the first error among the reports that have arrived, or with `wait` among all."""
        while self._pending:
            reports, copied, judge = self._pending[0]
            if wait:
                copied.synchronize()
            elif not copied.query():
                return
            self._pending.popleft()
            try:
                judge(*(report.numpy() for report in reports))
            except (ValueError, IndexError, RuntimeError) as error:
                raise type(error)(f"an earlier call failed on the device: {error}") from None
