"""The inner loops, with two back ends behind the contract in `contract.py`.

Numba serves the CPU. Plain torch serves every other device, and the CPU too when Numba cannot
load or when the environment variable `TENSORREPLAY_KERNELS` is `torch`.
"""

from __future__ import annotations

import functools
import os

import torch

from tensorreplay.arena import CPU
from tensorreplay.errors import warn
from tensorreplay.kernels import drawable, episodes, frames, portable, runs, scores
from tensorreplay.kernels.contract import Backend, PriorityTree, RowMover
from tensorreplay.kernels.wide_tree import WideTree

__all__ = ["Backend", "PriorityTree", "RowMover", "backend_for", "row_mover", "tree_for"]


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """Return the fastest back end for `device`. Numba is not imported before."""
    choice = os.environ.get("TENSORREPLAY_KERNELS", "numba")
    if choice not in ("numba", "torch"):
        raise ValueError(f"TENSORREPLAY_KERNELS must be 'numba' or 'torch', got {choice!r}")
    if device.type == "cpu" and choice == "numba":
        try:
            import numba

            if numba.config.DISABLE_JIT:
                return portable.BACKEND
            from tensorreplay.kernels import cpu
        except (ImportError, OSError) as error:
            warn(f"Numba did not load ({error}); using slower kernels.")
        else:
            return cpu.BACKEND
    return portable.BACKEND


def tree_for(device: torch.device) -> type[PriorityTree]:
    """Return the kind of priority tree that suits `device`."""
    return backend_for(CPU).PriorityTree if device.type == "cpu" else WideTree


def row_mover(columns: list[torch.Tensor], device: torch.device) -> RowMover:
    """Return the fastest mover that can address `columns`, whose slots are on `device`."""
    if all(column.is_cpu and column[:1].is_contiguous() for column in columns):
        return backend_for(device).RowMover(columns)
    return portable.BACKEND.RowMover(columns)


@functools.cache
def episode_kernels() -> episodes.EpisodeKernels:
    """Return the episode table's loops, compiled if Numba is in use."""
    if backend_for(CPU) is portable.BACKEND:
        return episodes.PLAIN
    from tensorreplay.kernels.cpu.episodes import COMPILED

    return COMPILED


@functools.cache
def drawable_kernels() -> drawable.DrawableKernels:
    """Return the loops over the rows that may be drawn, likewise."""
    if backend_for(CPU) is portable.BACKEND:
        return drawable.PLAIN
    from tensorreplay.kernels.cpu.episodes import DRAWABLE

    return DRAWABLE


@functools.cache
def frame_kernels() -> frames.FrameKernels:
    """Return the loops of deduplication, likewise."""
    if backend_for(CPU) is portable.BACKEND:
        return frames.PORTABLE
    from tensorreplay.kernels.cpu.frames import Blocks, match

    return frames.FrameKernels(Blocks, match)


@functools.cache
def score_kernels() -> scores.Kernels:
    """Return the loops over scores, likewise."""
    if backend_for(CPU) is portable.BACKEND:
        return scores.KERNELS
    from tensorreplay.kernels.cpu.scores import KERNELS

    return KERNELS


@functools.cache
def run_gather(device: torch.device) -> runs.Gather:
    """Return the fastest copy of ragged rows on `device`."""
    if backend_for(device) is portable.BACKEND:
        return runs.gather
    from tensorreplay.kernels.cpu.runs import gather

    return gather
