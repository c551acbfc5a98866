"""A pool's parts and settings, and how its slots get their ground truth."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena import Part, Ram, RandomStream
from tensorreplay.arena import shared as shared_arena
from tensorreplay.checkpoint import Persistent
from tensorreplay.checks import positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.rollouts.dice import Dice
from tensorreplay.rollouts.ledger import CURSOR_KEYS, Cursors, Ledger
from tensorreplay.rollouts.states import Leaves, Pinned, States, finite_rows, leaves_of
from tensorreplay.schema import private_api
from tensorreplay.storages import LazyTensorStorage, Storage

SeedFn = Callable[[int, torch.Generator], Any]
EPOCH, CAP, STRANDED, COMMITS, CAPPED, REFRESHED, NON_FINITE = range(7)
"""Positions in a pool's counters. STRANDED is 1 while a slot may be at or past the cap."""
_CURRICULUM = types.MappingProxyType({0: 3, 8: 5, 16: 7})
_SEEDS_AT_ONCE = 256
_SEED_KEYS = frozenset({"state", *CURSOR_KEYS})


class Seeds(NamedTuple):
    """Checked ground truth for some slots."""

    states: Leaves
    cursors: Cursors


class Slots(Persistent):
    """Part of `RolloutStateBuffer`, which documents the arguments."""

    _caches = ("_counts", "_lent")

    def __init__(
        self,
        storage: Storage | None = None,
        seed_fn: SeedFn | None = None,
        max_lead: int | Mapping[int, int] = _CURRICULUM,
        refresh_every: int | None = 16,
        *,
        dtype: torch.dtype | None = None,
        pin_memory: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        storage = LazyTensorStorage(32) if storage is None else storage
        if not isinstance(storage, Storage):
            raise TypeError(f"storage must be a tensorreplay Storage, got {type(storage).__name__}")
        if len(storage) or storage.ndim != 1 or storage._attached_entities:
            raise ValueError("a pool needs an empty, one-dimensional storage of its own")
        if not callable(seed_fn):
            raise TypeError("seed_fn must be a function of a count and a torch.Generator")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype!r}")
        self._curriculum = _curriculum(max_lead)
        self.refresh_every = (
            None if refresh_every is None else positive_int("refresh_every", refresh_every)
        )
        self.rank, self.world_size = _placement(rank, world_size)
        if pin_memory:
            _pin(storage)
        self._storage, self._seed_fn = storage, seed_fn
        self._dtype, self._pin_memory = dtype, pin_memory
        self._states, self._ledger = States(storage, dtype), Ledger(storage.max_size)
        seed = RandomStream().seed() if seed is None else operator.index(seed)
        self._dice = Dice(seed, self.rank)
        self._bind()
        self._counts[CAP] = self._curriculum[0]

    def _bind(self) -> None:
        self._counts = self._arena.counters("counts", 7)
        self._lent = torch.Generator()
        """The generator that `seed_fn` gets, seeded for each call."""

    def _parts(self) -> dict[str, Part]:
        names = ("storage", "states", "ledger", "dice")
        return {name: getattr(self, f"_{name}") for name in names}

    @property
    def storage(self) -> Storage:
        """The part that holds the states."""
        self._settle()
        return self._storage

    def __len__(self) -> int:
        return self._storage.max_size

    @property
    def max_lead(self) -> int:
        """The cap on leads now. Setting it lasts until the next `set_epoch`."""
        return self._counts[CAP]

    @max_lead.setter
    def max_lead(self, cap: int) -> None:
        cap = positive_int("max_lead", cap)
        with self._storage._lock:
            self._counts[STRANDED] |= cap < self._counts[CAP]
            self._counts[CAP] = cap

    @property
    def epoch(self) -> int:
        """What `set_epoch` was last given."""
        return self._counts[EPOCH]

    def set_epoch(self, epoch: int) -> None:
        """Set the cap to the curriculum's for `epoch`."""
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch must not be negative, got {epoch}")
        with self._storage._lock:
            self.max_lead = self._curriculum[max(at for at in self._curriculum if at <= epoch)]
            self._counts[EPOCH] = epoch

    def share(self) -> Self:
        """Move all state into shared memory, for the processes that this pool is then given to."""
        storage = self._storage
        if self._pin_memory:
            raise ValueError("pinned memory cannot be shared: pass pin_memory=False")
        self._settle()
        storage._share()
        with storage._lock:
            for _, part in self._walk():
                if not isinstance(part._arena.memory, shared_arena.Shared):
                    shared_arena.share(part, storage._lock)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        if get_spawning_popen() is not None:
            self.share()  # The storage shares itself, and the ledger must stay with it.
        return super().__getstate__()

    def _settle(self) -> None:
        """Finish what a non-blocking commit has left to do."""

    def _fill(self) -> None:
        """Seed the slots that have never been: all at first use, the new ones after a resize."""
        storage = self._storage
        while len(storage) < storage.max_size:
            slots = np.arange(len(storage), min(len(storage) + _SEEDS_AT_ONCE, storage.max_size))
            self._plant(slots, self._seeds(len(slots), self._dice.roll()))

    def _seeds(self, count: int, seed: int) -> Seeds:
        """Ask for ground truth, and check it."""
        with torch.no_grad():
            return self._checked(self._seed_fn(count, self._lent.manual_seed(seed)), count)

    def _checked(self, given: Any, count: int) -> Seeds:
        if type(given) is TensorDict:
            entries = private_api.entries(given)
        elif isinstance(given, (Mapping, TensorDictBase)):
            entries = dict(given.items())
        elif isinstance(given, torch.Tensor):
            entries = {"state": given}
        else:
            raise TypeError(f"seed_fn must return a TensorDict, got {type(given).__name__}")
        if "state" not in entries or not _SEED_KEYS.issuperset(entries):
            raise SchemaError(
                f"seed_fn must return 'state' and any of {list(CURSOR_KEYS)}, got {list(entries)}"
            )
        states = self._states.checked(entries["state"], count, "seed_fn's state")
        if finite_rows(states) is not None:
            raise ValueError("seed_fn returned a state that is not finite in the stored dtype")
        cursors = {key: self._cursor(key, entries.get(key), count) for key in CURSOR_KEYS}
        if not len(self._storage):
            self._states.adopt_form(leaves_of(entries["state"]))
        return Seeds(states, cursors)

    def _cursor(self, key: str, given: Any, count: int) -> np.ndarray | int:
        if given is None:
            return int(key == "stride")
        known = self._ledger.cursors.get(key)
        values = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
        inner = known.shape[1:] if known is not None else values.shape[1:] * (key == "stride")
        if values.dtype.kind not in "iu" or values.shape not in ((count, *inner), ()):
            raise SchemaError(
                f"seed_fn's {key!r}: expected integers of shape {[count, *inner]}, "
                f"got {values.dtype} of {list(values.shape)}"
            )
        if key == "lead" and values.min() < 0:
            raise ValueError("seed_fn returned a negative lead")
        return values

    def _plant(self, slots: np.ndarray, seeds: Seeds) -> None:
        self._states.write(slots, seeds.states)
        self._ledger.record(slots, seeds.cursors)
        self._notice_stranded(slots.tolist())

    def _notice_stranded(self, slots: Iterable[int]) -> None:
        if max(map(self._ledger.leads.__getitem__, slots)) >= self._counts[CAP]:
            self._counts[STRANDED] = 1


def _curriculum(max_lead: int | Mapping[int, int]) -> dict[int, int]:
    caps = max_lead if isinstance(max_lead, Mapping) else {0: max_lead}
    checked = {operator.index(at): positive_int("max_lead", cap) for at, cap in caps.items()}
    if min(checked, default=1) != 0:
        raise ValueError(f"max_lead's epochs must begin at 0, got {sorted(checked)}")
    return checked


def _placement(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the number of ranks, by default those of torch.distributed."""
    if (rank is None) != (world_size is None):
        raise ValueError("rank and world_size are given together")
    if rank is None or world_size is None:
        dist = torch.distributed
        joined = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
    if not 0 <= operator.index(rank) < positive_int("world_size", world_size):
        raise ValueError(f"rank {rank} is not one of {world_size}")
    return int(rank), int(world_size)


def _pin(storage: Storage) -> None:
    if not torch.accelerator.is_available():
        raise RuntimeError("pin_memory=True needs an accelerator, and torch finds none")
    on_host = str(getattr(storage, "device", None)) == "cpu"
    if not (on_host and isinstance(storage._arena.memory, Ram)):
        raise ValueError("pin_memory=True needs a LazyTensorStorage on the CPU")
    storage._arena.memory = Pinned()
