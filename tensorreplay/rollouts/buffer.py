"""The pool's cycle: plan, then commit or cancel."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.checks import positive_int
from tensorreplay.rollouts.resuming import Resuming
from tensorreplay.rollouts.slots import CAP, CAPPED, COMMITS, NON_FINITE, REFRESHED, STRANDED
from tensorreplay.rollouts.states import Leaves, finite_rows, staged
from tensorreplay.schema.private_api import get_entry, make_tensordict
from tensorreplay.storages import LazyTensorStorage, indexing


class _Arriving(NamedTuple):
    """Predictions on their way from an accelerator, each row's slot, and each slot's row."""

    slots: np.ndarray
    rows: dict[int, int]
    leaves: Leaves
    events: list[Any]
    plan: int


class RolloutStateBuffer(Resuming):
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

    def plan(self, batch_size: int) -> TensorDict:
        """Draw and reserve slots, uniformly among the unreserved whose lead is below the cap.

        Slots repeat only if there are too few. Rows also show their `index` and the `plan`'s id.
        """
        size = positive_int("batch_size", batch_size)
        with self._storage._lock:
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

    def commit(self, plan: Any, prediction: Any, *, non_blocking: bool = False) -> None:
        """Store each row's detached prediction one lead further, and release the plan.

        A slot that reaches the cap, is due for refresh, or got a non-finite prediction is
        reseeded instead, once. A refused commit changes nothing. With `non_blocking`, the call
        does not wait for an accelerator's copy; whatever next reads those slots does.
        """
        ids, index = _identity(plan)
        with self._storage._lock:
            ledger, counts = self._ledger, self._counts
            held = ledger.held(ids, index)
            leaves = self._states.checked(prediction, len(index), "prediction")
            if non_blocking and self._storage._undo is not None:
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

    def cancel(self, plan: Any) -> None:
        """Release a plan, and leave its slots as they are."""
        ids, index = _identity(plan)
        with self._storage._lock:
            self._ledger.release(self._ledger.held(ids, index))
            self._notice_stranded(index)

    def refresh(self) -> None:
        """Reseed every slot that is not reserved."""
        with self._storage._lock:
            self._fill()
            self._settle()
            slots = self._ledger.stranded(0)
            if slots:
                self._plant(np.array(slots), self._seeds(len(slots), self._dice.roll()))
                self._counts[REFRESHED] += len(slots)

    def outstanding(self) -> list[TensorDict]:
        """Return the plans that are neither committed nor cancelled, oldest first."""
        with self._storage._lock:
            return [self._batch(self._rows(at), plan) for plan, at in self._ledger.outstanding()]

    def stats(self) -> dict[str, int]:
        """Count the commits, the slots reserved now, and the reseeded slots by their cause."""
        places = {"commits": COMMITS, "capped": CAPPED, "refreshed": REFRESHED}
        with self._storage._lock:
            self._settle()
            counts = {name: self._counts[place] for name, place in places.items()}
            counts["non_finite"] = self._counts[NON_FINITE]
            return {**counts, "reserved": self._ledger.reserved}

    def __getitem__(self, index: Any) -> TensorDict:
        """Return copies of slots, without reserving them."""
        with self._storage._lock:
            slots = indexing.resolve(index, (len(self),), len(self))
            self._fill()
            self._settle()
            return self._batch(self._rows(slots.flatten()), None).reshape(slots.shape)

    def __repr__(self) -> str:
        settings = f"max_lead={self.max_lead}, refresh_every={self.refresh_every}"
        return f"{type(self).__name__}({len(self)} slots, {settings})"

    def _blank(self, size: int) -> RolloutStateBuffer:
        storage = LazyTensorStorage(size)
        return RolloutStateBuffer(storage, self._seed_fn, seed=0, rank=0, world_size=1)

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
            copies, events = staged(leaves, self._storage._slot_device)
            self._arriving = _Arriving(index, rows, copies, events, later)
        leads = self._ledger.leads
        for slot in rows:
            leads[slot] += 1

    def _settle(self) -> None:
        if self._arriving is None:
            return
        with self._storage._lock:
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
