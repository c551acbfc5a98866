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
from tensorreplay.storages import indexing


class _Arriving(NamedTuple):
    """Predictions on their way from an accelerator, of which `rows` go to `slots`."""

    slots: np.ndarray
    rows: np.ndarray
    leaves: Leaves
    events: list[Any]
    seed: int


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
            slots = self._ledger.draw(self._stream, size, self._counts[CAP])
            if not len(slots):
                raise RuntimeError(
                    f"no slot is eligible: {self._ledger.reserved} of {len(self)} are reserved, "
                    f"and the others have reached max_lead={self.max_lead}. Commit or cancel a "
                    "plan, or call refresh()."
                )
            if self._arriving is not None and np.isin(slots, self._arriving.slots).any():
                self._settle()
            rows = self._rows(slots if len(slots) == size else np.resize(slots, size))
            return self._batch(rows, self._ledger.reserve(slots, size, self._stream.seed()))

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
            slots, rows = np.array(list(held)), np.array(list(held.values()))
            finite = None if non_blocking else finite_rows(leaves)
            broken = 0 if finite is None else len(rows) - int(finite[rows].sum())
            onward = ledger.leads[slots] < counts[CAP] - 1
            if broken:
                onward &= finite[rows]  # type: ignore[index]
            advancing = int(np.count_nonzero(onward))
            capped, ending = len(slots) - advancing - broken, slots[~onward]
            due = self.refresh_every is not None and not (counts[COMMITS] + 1) % self.refresh_every
            if due:
                onward[:], ending = False, np.concatenate([slots, self._stranded()])
            if len(ending):
                seeds = self._seeds(len(ending))
                counts[STRANDED] &= not due
                self._plant(ending, seeds)
            if advancing and not due:
                whole = advancing == len(index)
                self._advance(slots[onward], rows[onward], leaves, whole, non_blocking)
            ledger.release(slots)
            counts[COMMITS] += 1
            counts[CAPPED] += capped
            counts[NON_FINITE] += broken
            counts[REFRESHED] += len(ending) - capped - broken

    def cancel(self, plan: Any) -> None:
        """Release a plan, and leave its slots as they are."""
        ids, index = _identity(plan)
        with self._storage._lock:
            self._ledger.release(np.array(list(self._ledger.held(ids, index))))

    def refresh(self) -> None:
        """Reseed every slot that is not reserved."""
        with self._storage._lock:
            self._fill()
            self._settle()
            slots = self._ledger.stranded(0)
            if len(slots):
                self._plant(slots, self._seeds(len(slots)))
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
            return self._batch(self._rows(slots.reshape(-1)), None).reshape(slots.shape)

    def __repr__(self) -> str:
        settings = f"max_lead={self.max_lead}, refresh_every={self.refresh_every}"
        return f"{type(self).__name__}({len(self)} slots, {settings})"

    def _rows(self, slots: np.ndarray) -> dict[str, Any]:
        index = torch.from_numpy(slots.copy())
        rows = {"state": self._states.read(index)}
        for key, values in self._ledger.cursors.items():
            rows[key] = torch.from_numpy(values[slots])
        rows["index"] = index
        return rows

    def _batch(self, rows: dict[str, Any], plan: int | None) -> TensorDict:
        size = rows["index"].shape
        if plan is not None:
            rows["plan"] = torch.from_numpy(np.full(size[0], plan))
        batch = make_tensordict(rows, size, None, None)
        return batch.pin_memory() if self._pin_memory else batch

    def _stranded(self) -> np.ndarray:
        if not self._counts[STRANDED]:
            return np.zeros(0, np.int64)
        return self._ledger.stranded(self._counts[CAP])

    def _advance(
        self, slots: np.ndarray, rows: np.ndarray, leaves: Leaves, whole: bool, non_blocking: bool
    ) -> None:
        if non_blocking:
            copies, events = staged(leaves, self._storage._slot_device)
            self._arriving = _Arriving(slots, rows, copies, events, self._stream.seed())
        else:
            self._states.write(slots, leaves, None if whole else rows)
        self._ledger.leads[slots] += 1

    def _settle(self) -> None:
        with self._storage._lock:
            if self._arriving is None:
                return
            slots, rows, leaves, events, seed = self._arriving
            for event in events:
                event.synchronize()
            finite = finite_rows(leaves)
            if finite is not None and not (good := finite[rows]).all():
                broken = slots[~good]
                self._plant(broken, self._seeds(len(broken), seed))
                self._counts[NON_FINITE] += len(broken)
                slots, rows = slots[good], rows[good]
            self._states.write(slots, leaves, rows)
            self._arriving = None


def _identity(plan: Any) -> tuple[list[int], list[int]]:
    """Return each row's plan id and slot."""
    ids = get_entry(plan, "plan") if hasattr(plan, "get") else None
    index = None if ids is None else get_entry(plan, "index")
    if ids is None or index is None or index.ndim != 1:
        raise TypeError("expected what plan() returned, with its keys 'plan' and 'index'")
    return ids.tolist(), index.tolist()
