"""What a stretch of code asked of an accelerator."""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import tensordict
import torch

# Frames in these say nothing of who asked.
_PLUMBING = (
    warnings.__file__,
    *(str(Path(package.__file__).parent) + "/" for package in (torch, tensordict)),
    *(str(Path(__file__).with_name(name)) for name in ("standin", "counts", "accelerators")),
)


@dataclass
class Counts:
    """The launches, copies and waits of all threads, each as "file:line operation".

    Only the stand-in fills `pageable`, `races` and `streams`.
    """

    launched: list[str] = field(default_factory=list, repr=False)
    copied: list[str] = field(default_factory=list)
    """Copies between the host and the device. One within the device is a launch."""
    waited: list[str] = field(default_factory=list)
    pageable: list[str] = field(default_factory=list)
    """Non-blocking copies from memory that is not pinned, which only CUDA makes safe."""
    races: list[str] = field(default_factory=list)
    """Uses of memory that nothing orders after another stream's, or a copy's, use of it."""
    streams: Counter[int] = field(default_factory=Counter)
    """The number of launches and copies by `stream_id`."""

    @property
    def launches(self) -> int:
        return len(self.launched)

    @property
    def copies(self) -> int:
        return len(self.copied)

    @property
    def waits(self) -> int:
        return len(self.waited)


def place(operation: str) -> str:
    """Name an operation with the line that asked for it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno} {operation}"
