"""What it takes to serve a `DataLoader`: numbered passes, and batches that reach their reader."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch.utils.data import default_convert, get_worker_info

from tensorreplay.arena.locks import Mutex
from tensorreplay.arena.space import Space
from tensorreplay.errors import LimitError
from tensorreplay.schema.tree import Branch, Kind, Node
from tensorreplay.storages import Storage

_MAX_WORKERS, _STARTING_AT_ONCE = 128, 8
_LOADER, _NUMBER, _AWAITED = range(3)
_LOCAL: dict[int, Any] = {}


class Passes:
    """Numbers one process's passes over a dataset. All workers of a pass get the same number.

    The first of them to start takes the next number, and leaves it in a line for the others.
    """

    def __init__(self) -> None:
        self._table = torch.zeros(
            1 + _STARTING_AT_ONCE, _AWAITED + _MAX_WORKERS, dtype=torch.int64, device="cpu"
        )
        """The next number, and then for each line its loader, its number, and who is to come."""
        self._owner = os.getpid()
        self._lock: Space | None = None

    def _own(self) -> None:
        """Count apart from the process that this one got the dataset from, such as another rank."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._table, self._owner, self._lock = self._table.clone(), os.getpid(), None

    def expect_workers(self) -> None:
        """Let the processes that start from now on count along."""
        self._own()
        self._table.share_memory_()
        if self._lock is None and os.name == "posix":
            self._lock = Space(Mutex())

    def set_next(self, number: int) -> None:
        """Give the next pass this number."""
        self._own()
        self._table[0, _NUMBER] = number

    def join(self) -> int:
        """Return the number of the pass that this process is starting on."""
        self._own()
        worker = get_worker_info()
        if worker is not None and worker.num_workers > _MAX_WORKERS:
            raise LimitError(f"{worker.num_workers} workers are past the limit of {_MAX_WORKERS}")
        head, *lines = self._table.numpy()
        with self._lock or contextlib.nullcontext():
            if worker is not None:
                loader, own = hash((worker.seed - worker.id, worker.num_workers)), worker.id
                for line in sorted(lines, key=lambda line: line[_NUMBER]):
                    if line[_LOADER] == loader and line[_AWAITED + own]:
                        line[_AWAITED + own] = 0
                        return int(line[_NUMBER])
                line = min(lines, key=lambda line: (line[_AWAITED:].any(), line[_NUMBER]))
                awaited = [at != own and at < worker.num_workers for at in range(_MAX_WORKERS)]
                line[:] = loader, head[_NUMBER], *awaited
            head[_NUMBER] += 1
            return int(head[_NUMBER]) - 1

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            return vars(self)
        return {**vars(self), "_table": self._table.clone(), "_lock": None}


def keep_batches_whole() -> None:
    """Have the loader that is starting on a dataset let TensorDicts through, if it would convert.

    Torch's `default_convert` fails on them, and a dataset has no public way to replace it. If the
    loader is not found among the callers, it needs `collate_fn=tensordict_collate`.
    """
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.utils."):
        frame = frame.f_back
    fetcher: Any = frame and frame.f_locals.get("self")
    if getattr(fetcher, "collate_fn", None) is default_convert:
        fetcher.collate_fn = _converted


def _converted(batch: Any) -> Any:
    return batch if is_tensor_collection(batch) else default_convert(batch)


def send_local_classes(storages: Iterable[Storage]) -> None:
    """Let forked workers send back rows of a tensorclass that was defined in a function."""
    for storage in storages:
        if (layout := storage._arena.notes.get("layout")) is not None:
            _register(layout.root)


def _register(node: Node) -> None:
    if isinstance(node, Branch):
        if node.kind is Kind.TENSORCLASS and "<locals>" in node.detail.__qualname__:
            _LOCAL[id(node.detail)] = node.detail
            ForkingPickler.register(node.detail, _by_address)
        for child in node.children:
            _register(child)


def _by_address(rows: Any) -> tuple[Any, ...]:
    return _blank, (id(type(rows)),), rows.__getstate__()


def _blank(address: int) -> Any:
    return _LOCAL[address].__new__(_LOCAL[address])
