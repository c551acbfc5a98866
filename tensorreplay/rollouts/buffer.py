"""The pool, whose cycle is to plan, and then to commit or cancel."""

from __future__ import annotations

import contextlib
import operator
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena import Part, Ram, RandomStream
from tensorreplay.arena.part import share
from tensorreplay.buffers.options import AnyStorage
from tensorreplay.checkpoint import CheckpointError, Persistent
from tensorreplay.checkpoint.encoding import Encoder
from tensorreplay.checkpoint.errors import blaming, require
from tensorreplay.checkpoint.image import Image
from tensorreplay.checkpoint.loading import trusting
from tensorreplay.checkpoint.reading import MANIFEST, PathLike, opened
from tensorreplay.checkpoint.restore import restore, undone_on_failure
from tensorreplay.checks import positive_int
from tensorreplay.interrupts import deferred, interruptible
from tensorreplay.rollouts.ledger import Dice, Ledger
from tensorreplay.rollouts.states import (
    Leaves,
    Pinned,
    SeedFn,
    Seeds,
    States,
    checked_seeds,
    finite_rows,
    leaves_of,
    staged,
)
from tensorreplay.schema.private_api import get_entry, make_tensordict
from tensorreplay.storages import LazyTensorStorage, Storage, indexing

EPOCH, CAP, STRANDED, COMMITS, CAPPED, REFRESHED, NON_FINITE = range(7)
"""Positions in a pool's counters. STRANDED is 1 while a slot may be at or past the cap."""
Planned: TypeAlias = TensorDictBase | Mapping[str, Any]
_CURRICULUM = types.MappingProxyType({0: 3, 8: 5, 16: 7})
_SEEDS_AT_ONCE = 256
_COPIED_AT_ONCE = 256


class _Arriving(NamedTuple):
    """Predictions on their way from an accelerator, each row's slot, and each slot's row."""

    slots: np.ndarray
    rows: dict[int, int]
    leaves: Leaves
    events: list[Any]
    plan: int


class RolloutStateBuffer(Persistent):
    """Trains an autoregressive simulator on its own predictions, one step at a time.

    Each slot holds a `state` and a cursor: the `dataset`, the `start` of its rollout there, the
    `stride`, and the `lead`, which counts steps since ground truth.

    Args:
        storage: An empty storage, whose capacity is the number of slots; 32 by default.
        seed_fn: Takes a count and a `torch.Generator`, and returns that many ground-truth slots:
            a TensorDict of `state` (a tensor or a TensorDict) and any of the cursor's keys.
        max_lead: The cap on leads, or `{epoch: cap}` for `set_epoch`. By default 3, then 5 from
            epoch 8 and 7 from epoch 16.
        refresh_every: Each commit of this many reseeds its slots. None turns that off.
        dtype: What floating-point states are stored as, such as `torch.bfloat16`.
        pin_memory: Keeps states, and returns plans, in page-locked memory.
        seed: With the rank, it seeds the pool's own generator. By default torch's gives one.
        rank: With `world_size`, this process's place. By default torch.distributed tells.

    >>> def seed_fn(count, generator):
    ...     start = torch.randint(100, (count,), generator=generator)
    ...     return TensorDict(state=start.float(), start=start, batch_size=[count])
    >>> pool = RolloutStateBuffer(LazyTensorStorage(2), seed_fn, max_lead=3)
    >>> plan = pool.plan(2)
    >>> pool.commit(plan, plan["state"] + 1)
    >>> pool[:]["lead"], pool[:]["state"] - pool[:]["start"]
    (tensor([1, 1]), tensor([1., 1.]))
    """

    _arriving: _Arriving | None = None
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
        if len(storage) or storage.ndim != 1 or storage.listeners:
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
        placement = self._arena.counters("placement", 2)
        placement[0], placement[1] = self.rank, self.world_size

    def _parts(self) -> dict[str, Part]:
        names = ("storage", "states", "ledger", "dice")
        return {name: getattr(self, f"_{name}") for name in names}

    @property
    def storage(self) -> AnyStorage:
        """The part that holds the states."""
        self._settle()
        return cast(AnyStorage, self._storage)

    def __len__(self) -> int:
        return self._storage.max_size

    @property
    def max_lead(self) -> int:
        """The cap on leads now. Setting it lasts until the next `set_epoch`."""
        return self._counts[CAP]

    @max_lead.setter
    def max_lead(self, cap: int) -> None:
        cap = positive_int("max_lead", cap)
        with self._storage.mutex:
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
        with self._storage.mutex:
            self.max_lead = self._curriculum[max(at for at in self._curriculum if at <= epoch)]
            self._counts[EPOCH] = epoch

    def share(self) -> Self:
        """Move all state into shared memory, for the processes that this pool is then given to."""
        storage = self._storage
        if self._pin_memory:
            raise ValueError("pinned memory cannot be shared: pass pin_memory=False")
        self._settle()
        with storage.mutex:
            space = storage.share_rows()
            with space:
                share([part for _, part in self._walk()], space)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        if get_spawning_popen() is not None:
            self.share()  # The storage shares itself, and the ledger must stay with it.
        return super().__getstate__()

    # The cycle.

    def plan(self, batch_size: int) -> TensorDict:
        """Draw and reserve slots, uniformly among the unreserved whose lead is below the cap.

        Slots repeat only if there are too few. Rows also show their `index` and the `plan`'s id.
        """
        size = positive_int("batch_size", batch_size)
        with self._storage.mutex:
            self._fill()
            slots = self._ledger.draw(self._dice, size, self._counts[CAP])
            if not slots:
                raise RuntimeError(
                    f"no slot is eligible: {self._ledger.reserved} of {len(self)} are reserved, "
                    f"and the others have reached max_lead={self.max_lead}. Commit or cancel a "
                    "plan, or call refresh()."
                )
            if self._arriving is not None and not self._arriving.rows.keys().isdisjoint(slots):
                self._settle()
            rows = self._rows(np.array(slots) if len(slots) == size else np.resize(slots, size))
            return self._batch(rows, self._ledger.reserve(self._dice, slots, size))

    def commit(self, plan: Planned, prediction: Any, *, non_blocking: bool = False) -> None:
        """Store each row's detached prediction one lead further, and release the plan.

        A slot that reaches the cap, is due for refresh, or got a non-finite prediction is
        reseeded instead, once. A refused commit changes nothing. With `non_blocking`, the call
        does not wait for an accelerator's copy; whatever next reads those slots does.
        """
        ids, index = _identity(plan)
        with self._storage.mutex:
            ledger, counts = self._ledger, self._counts
            held = ledger.held(ids, index)
            leaves = self._states.checked(prediction, len(index), "prediction")
            if non_blocking and self._storage.is_shared:
                raise ValueError("a shared pool cannot commit with non_blocking=True")
            self._settle()
            sound = held if non_blocking else _finite(held, leaves)
            leads, last = ledger.leads, counts[CAP] - 1
            onward = {slot: row for slot, row in sound.items() if leads[slot] < last}
            capped, broken = len(sound) - len(onward), len(held) - len(sound)
            due = self.refresh_every is not None and not (counts[COMMITS] + 1) % self.refresh_every
            ending = [slot for slot in held if due or slot not in onward]
            if due and counts[STRANDED]:
                ending += ledger.stranded(counts[CAP])
            seeds = self._seeds(len(ending), ids[0]) if ending else None
            if due:
                counts[STRANDED] = 0
            elif onward:
                self._advance(np.array(index), onward, leaves, ids[0] if non_blocking else None)
            if seeds is not None:
                self._plant(np.array(ending), seeds)
            ledger.release(held)
            counts[COMMITS] += 1
            counts[CAPPED] += capped
            counts[NON_FINITE] += broken
            counts[REFRESHED] += len(ending) - capped - broken

    def cancel(self, plan: Planned) -> None:
        """Release a plan, and leave its slots as they are."""
        ids, index = _identity(plan)
        with self._storage.mutex:
            self._ledger.release(self._ledger.held(ids, index))
            self._notice_stranded(index)

    def refresh(self) -> None:
        """Reseed every slot that is not reserved."""
        with self._storage.mutex:
            self._fill()
            self._settle()
            slots = self._ledger.stranded(0)
            if slots:
                self._reseed(np.array(slots))
                self._counts[REFRESHED] += len(slots)

    def outstanding(self) -> list[TensorDict]:
        """Return the plans that are neither committed nor cancelled, oldest first."""
        with self._storage.mutex:
            return [self._batch(self._rows(at), plan) for plan, at in self._ledger.outstanding()]

    def stats(self) -> dict[str, int]:
        """Count the commits, the slots reserved now, and the reseeded slots by their cause."""
        places = {"commits": COMMITS, "capped": CAPPED, "refreshed": REFRESHED}
        with self._storage.mutex:
            self._settle()
            counts = {name: self._counts[place] for name, place in places.items()}
            counts["non_finite"] = self._counts[NON_FINITE]
            return {**counts, "reserved": self._ledger.reserved}

    def __getitem__(self, index: Any) -> TensorDict:
        """Return copies of slots, without reserving them."""
        with self._storage.mutex:
            slots = indexing.resolve(index, (len(self),), len(self))
            self._fill()
            self._settle()
            return self._batch(self._rows(slots.flatten()), None).reshape(slots.shape)

    def __repr__(self) -> str:
        settings = f"max_lead={self.max_lead}, refresh_every={self.refresh_every}"
        return f"{type(self).__name__}({len(self)} slots, {settings})"

    def _rows(self, slots: np.ndarray) -> dict[str, Any]:
        index = torch.from_numpy(slots)
        rows = {"state": self._states.read(index)}
        for key, values in self._ledger.cursors.items():
            rows[key] = torch.from_numpy(values.take(slots, 0))
        rows["index"] = index
        return rows

    def _batch(self, rows: dict[str, Any], plan: int | None) -> TensorDict:
        size = rows["index"].shape
        if plan is not None:
            rows["plan"] = torch.from_numpy(np.array([plan] * size[0]))
        batch = make_tensordict(rows, size, None, None)
        return batch.pin_memory() if self._pin_memory else batch

    def _advance(
        self, index: np.ndarray, rows: dict[int, int], leaves: Leaves, later: int | None
    ) -> None:
        """Store each slot's row of `leaves`: now, or with a plan's id in `later` when it is in."""
        if later is None:
            self._states.write(index, leaves, rows.values())
        else:
            copies, events = staged(leaves, self._storage.grid.device)
            self._arriving = _Arriving(index, rows, copies, events, later)
        leads = self._ledger.leads
        for slot in rows:
            leads[slot] += 1

    def _settle(self) -> None:
        """Finish what a non-blocking commit has left to do."""
        if self._arriving is None:
            return
        with self._storage.mutex:
            if self._arriving is None:
                return
            index, rows, leaves, events, plan = self._arriving
            for event in events:
                event.synchronize()
            sound = _finite(rows, leaves)
            if broken := [slot for slot in rows if slot not in sound]:
                # The commit seeded any capped slots with `plan` itself.
                self._plant(np.array(broken), self._seeds(len(broken), ~plan))
                self._counts[NON_FINITE] += len(broken)
            self._states.write(index, leaves, sound.values())
            self._arriving = None

    # Ground truth.

    def _fill(self) -> None:
        """Seed the slots that have never been: all at first use, the new ones after a resize."""
        storage = self._storage
        while len(storage) < storage.max_size:
            slots = np.arange(len(storage), min(len(storage) + _SEEDS_AT_ONCE, storage.max_size))
            self._reseed(slots)

    def _seeds(self, count: int, seed: int) -> Seeds:
        """Ask for ground truth, and check it."""
        with torch.no_grad(), interruptible():
            given = self._seed_fn(count, self._lent.manual_seed(seed))
        return checked_seeds(given, count, self._states, self._ledger.cursors)

    def _reseed(self, slots: np.ndarray) -> None:
        try:
            self._plant(slots, self._seeds(len(slots), self._dice.roll()))
        except BaseException:
            self._dice.unroll()
            raise

    def _plant(self, slots: np.ndarray, seeds: Seeds) -> None:
        self._states.write(slots, seeds.states)
        self._ledger.record(slots, seeds.cursors)
        self._notice_stranded(slots.tolist())

    def _notice_stranded(self, slots: Iterable[int]) -> None:
        if max(map(self._ledger.leads.__getitem__, slots)) >= self._counts[CAP]:
            self._counts[STRANDED] = 1

    # Checkpoints: one for each rank.

    def _recipe(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = ("storage", "seed_fn", "dtype", "pin_memory")
        arguments = {name: getattr(self, f"_{name}") for name in names}
        arguments |= {"max_lead": self._curriculum, "refresh_every": self.refresh_every}
        return (), {**arguments, "seed": 0, "rank": self.rank, "world_size": self.world_size}

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with self._storage.mutex:
            self._settle()
            yield

    def _check_loaded(self) -> None:
        require(
            self._ledger.size == len(self) and self._counts[CAP] > 0,
            "its pool has another size: make the pool that you want, and call its loads",
        )

    def _folder(self, path: PathLike) -> Path:
        return Path(path) if self.world_size == 1 else Path(path, f"rank{self.rank}")

    def dumps(
        self,
        path: PathLike,
        *,
        background: bool = False,
        allow_pickle: bool = False,
        full: bool = False,
        self_contained: bool | None = None,
    ) -> Any:
        """Save atomically in `path`, or with several ranks in `path/rank<r>`. No rank waits."""
        return super().dumps(
            self._folder(path),
            background=background,
            allow_pickle=allow_pickle,
            full=full,
            self_contained=self_contained,
        )

    def loads(  # type: ignore[override]
        self, path: PathLike, *, types: Iterable[type] = (), allow_pickle: bool = False
    ) -> None:
        """Resume from `dumps`, outstanding plans included.

        A pool of another size keeps the first slots, or tops them up. With another number of
        ranks, it keeps only its epoch and counts, and reseeds with a warning.
        """
        # A folder may have been used with one rank and with several. The later run counts.
        runs = []
        for folder in (Path(path), Path(path, "rank0")):
            if (folder / MANIFEST).exists():
                with deferred, opened(folder, verify=False) as image:
                    world_size = _values(image, "placement")[1]
                    commits = _values(image, "counts")[COMMITS]
                    runs.append((commits, world_size == self.world_size, folder))
        _, same_world, folder = max(runs, default=(0, True, Path(path)))
        with deferred, opened(self._folder(path) if same_world else folder) as image:
            self._resume(image, types, allow_pickle)

    def load_state_dict(  # type: ignore[override]
        self,
        state_dict: Mapping[str, Any],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Like `loads`, from this rank's `state_dict`."""
        self._resume(Image.from_state_dict(state_dict), types, allow_pickle)

    def _resume(self, image: Image, types: Iterable[type], allow_pickle: bool) -> None:
        trust, (rank, world_size) = trusting(types, allow_pickle, True), _values(image, "placement")
        if world_size == self.world_size and rank != self.rank:
            raise CheckpointError(f"{image.origin} is rank {rank}'s, and this is rank {self.rank}")
        with blaming(image.origin):
            record = image.parts[-1]
            size = image.parts[record["parts"]["storage"]]["max_size"]
            dtype = Encoder()(self._dtype)
            same_dtype = record.get("kwargs", {}).get("dtype", dtype) == dtype
        if (size, world_size, same_dtype) == (len(self), self.world_size, True):
            return restore(self, image, trust)
        saved = RolloutStateBuffer(
            LazyTensorStorage(size), self._seed_fn, seed=0, rank=0, world_size=1
        )
        restore(saved, image, trust._replace(on_cpu=True))
        with self._paused(), undone_on_failure(self):
            if world_size == self.world_size:
                self._take_slots(saved, min(len(saved.storage), len(self)))
            else:
                warnings.warn(
                    f"The checkpoint is from {world_size} rank(s) and this run has "
                    f"{self.world_size}, so every slot is reseeded.",
                    stacklevel=3,
                )
                self._storage._empty()
                self._ledger.release(range(len(self)))
            self._counts[:] = saved._counts
            self._counts[STRANDED] = 1

    def _take_slots(self, saved: RolloutStateBuffer, count: int) -> None:
        pieces = []
        for slots in torch.arange(count).split(_COPIED_AT_ONCE) if count else ():
            states = saved._states.read(slots)
            pieces.append((slots.numpy(), self._states.checked(states, len(slots), "saved state")))
        self._ledger.check_strides(saved._ledger)
        self._storage._empty()
        if count:
            self._states.adopt_form(leaves_of(states))
        for numbers, leaves in pieces:
            self._states.write(numbers, leaves)
        lost = self._ledger.take_over(saved._ledger, count)
        self._dice.take_over(saved._dice)
        if lost:
            warnings.warn(
                f"{lost} outstanding plan(s) held slots past the first {count}, and are cancelled.",
                stacklevel=4,
            )


def _values(image: Image, name: str) -> list[int]:
    with blaming(image.origin):
        record = image.parts[-1]
        require("ledger" in record["parts"], "it is not of a RolloutStateBuffer")
        values = [int(value) for value in record["arrays"][name]["values"]]
        require(len(values) == {"placement": 2, "counts": 7}[name], f"{name} is damaged")
        return values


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


def _finite(rows: dict[int, int], leaves: Leaves) -> dict[int, int]:
    """Keep the slots whose row of `leaves` is finite."""
    finite = finite_rows(leaves)
    return rows if finite is None else {slot: row for slot, row in rows.items() if finite[row]}


def _identity(plan: Any) -> tuple[list[int], list[int]]:
    """Return each row's plan id and slot."""
    ids = get_entry(plan, "plan") if hasattr(plan, "get") else None
    index = None if ids is None else get_entry(plan, "index")
    if ids is None or index is None or index.ndim != 1:
        raise TypeError("expected what plan() returned, with its keys 'plan' and 'index'")
    return ids.tolist(), index.tolist()
