"""The buffer of one policy, or of all agents in lockstep."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Unpack

import torch

from tensorreplay.arena.dtypes import has_float64
from tensorreplay.arena.signatures import takes_options
from tensorreplay.buffers import TensorDictReplayBuffer
from tensorreplay.buffers.options import BufferOptions
from tensorreplay.buffers.parts import Rules
from tensorreplay.checkpoint import CheckpointError
from tensorreplay.checks import non_negative, positive_int
from tensorreplay.errors import PriorityError
from tensorreplay.indexes.boundaries import holds
from tensorreplay.indexes.updates import as_values, check_reduction, on_host, reduce_masked
from tensorreplay.kernels.contract import priority_error
from tensorreplay.multi_agent.joint import is_nested, items_of
from tensorreplay.multi_agent.units import MASK, Unit, owner
from tensorreplay.samplers import PrioritizedSampler, Sampler
from tensorreplay.schema import Path
from tensorreplay.schema.private_api import get_entry
from tensorreplay.schema.transfers import send
from tensorreplay.storages import LazyTensorStorage, Storage, TensorStorage
from tensorreplay.storages.picking import Keys
from tensorreplay.views.units import LEARNED, VALID

_ROWS, _STEPS = range(2)


class ErrorRule(NamedTuple):
    """Reduces absolute errors, leaving out burn-in, padding and absent agents."""

    reduction: str | float
    unit: Unit

    @classmethod
    def checked(cls, reduction: str | float, unit: Unit) -> ErrorRule:
        """Return the rule, or refuse its reduction."""
        if isinstance(reduction, str):
            return cls(check_reduction(reduction), unit)
        if not 0 <= reduction <= 1:
            raise ValueError(f"a reduction that is a number must be from 0 to 1, got {reduction}")
        return cls(float(reduction), unit)

    def of(self, rows: Any, errors: Any, key: Any) -> torch.Tensor:
        """Return a priority per row: from `errors`, or else from `key` of the rows or agents."""
        lead = tuple(rows.batch_size) if is_nested(rows) else (len(rows["index"]),)
        errors = get_entry(rows, key) if errors is None else errors
        if errors is not None:
            errors = as_values(errors).abs()
            if errors.numel() == 1 or errors.shape in (lead, (*lead, 1)):
                return errors
            found = [(errors, None)]
        else:
            agents = [value for value in items_of(rows).values() if is_nested(value)]
            found = [
                (as_values(agent.get(key)).abs(), agent.get(MASK, None))
                for agent in agents
                if agent.get(key, None) is not None
            ]
            if not found:
                raise KeyError(f"the sample has no errors under {key!r}, and none were given")
        learned = None if self.unit.kind == "timesteps" else get_entry(rows, LEARNED)
        pairs = [self._masked(values, [learned, present], lead) for values, present in found]
        values, mask = (torch.cat(each, 1) for each in zip(*pairs, strict=True))
        if not (values.is_cpu or has_float64(values.device)):
            values, mask = on_host(values, mask)
        values = values.double()
        bad = mask & ~values.isfinite()  # A reduction could hide it.
        if bad.is_cpu and bad.any():
            raise priority_error(float(values[bad][0]))
        if isinstance(self.reduction, str):
            reduced = reduce_masked(values, mask, self.reduction)
        else:
            high, mean = (reduce_masked(values, mask, name) for name in ("max", "mean"))
            reduced = self.reduction * high + (1 - self.reduction) * mean
        reduced = reduced.masked_fill(~mask.any(1), 0.0)
        # On a device it takes its row's place, to be refused there without a wait.
        return reduced if bad.is_cpu else reduced.where(~bad.any(1), values.where(bad, 0).sum(1))

    def _masked(
        self, values: torch.Tensor, masks: list[Any], lead: tuple[int, ...]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return errors as [rows, errors], and which of them count."""
        dims, burn_in = len(lead), self.unit.burn_in
        if values.shape[:dims] != lead:
            raise PriorityError(f"expected errors for {list(lead)} rows, got {list(values.shape)}")
        counts = torch.ones_like(values, dtype=torch.bool)
        for mask in (mask for mask in masks if mask is not None):
            if burn_in and values.shape[dims : dims + 1] == (self.unit.length - burn_in,):
                mask = mask.narrow(dims, burn_in, self.unit.length - burn_in)
            if values.shape[: mask.ndim] != mask.shape:
                raise PriorityError(
                    f"expected errors of shape {list(lead)}, or of one that begins with "
                    f"{list(mask.shape)}, got {list(values.shape)}"
                )
            shape = mask.shape + (1,) * (values.ndim - mask.ndim)
            counts &= send(mask, values.device).reshape(shape)
        rows = torch.Size(lead).numel()
        return values.reshape(rows, -1), counts.reshape(rows, -1)


@dataclasses.dataclass
class _PolicyRules(Rules):
    """Counts steps, for `learning_starts` and for beta, and makes priorities of signed errors."""

    totals: memoryview
    starts: int
    errors: ErrorRule
    priority_key: Any
    sampler: Sampler
    annealing: tuple[int, float, float]
    """Over how many steps, or 0, beta goes from which value to which."""

    def refusal(self) -> str | None:
        if (steps := self.totals[_STEPS]) >= self.starts:
            return None
        return (
            f"cannot sample before learning_starts={self.starts} steps: {steps} have been written"
        )

    def tally(self, rows: Any, batched: bool) -> Callable[[Any], Any]:
        kind, steps = self.errors.unit.kind, None
        if kind != "timesteps":
            if (mask := get_entry(rows, LEARNED)) is None:
                raise KeyError(
                    f"{kind} need a {LEARNED!r}. Write steps to the MultiAgentReplayBuffer."
                )
            steps = int(mask.sum())
        return functools.partial(self._count, batched, steps)

    def _count(self, batched: bool, steps: int | None, index: Any) -> Any:
        rows = index.shape[0] if batched else 1
        totals, (span, first, final) = self.totals, self.annealing
        totals[_ROWS] += rows
        totals[_STEPS] += rows if steps is None else steps
        if span and isinstance(self.sampler, PrioritizedSampler):
            share = min(1.0, totals[_STEPS] / span)
            self.sampler.beta = (1 - share) * first + share * final
        return index

    def priorities_of(self, rows: Any, given: Any) -> torch.Tensor:
        return self.errors.of(rows, given, self.priority_key)

    def kept_with(self, keys: Keys) -> Keys:
        return frozenset({(LEARNED,), (MASK,), *((path[0], MASK) for path in keys)})

    def real_parts(self, storage: Storage, path: Path, slots: torch.Tensor) -> list[torch.Tensor]:
        unit, masks = self.errors.unit, []
        if unit.is_state(path):  # It has no time dimension.
            return []
        shape = storage.read_column(path, slots[:0]).shape[1:]
        for key in [(VALID,)] * (unit.kind != "timesteps") + [(owner(path), MASK)]:
            if key != path and holds(storage, key):
                mask = storage.read_column(key, slots)
                if shape[: mask.ndim - 1] == mask.shape[1:]:
                    masks.append(mask)
        return masks


class PolicyReplayBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` with the settings of one policy in a `MultiAgentReplayBuffer`.

    Its own `add` and `extend` take finished rows. Other arguments, such as `sampler`, `writer`
    and `batch_size`, are those of any buffer.

    Args:
        capacity: How many rows it holds, unless a tensor `storage` is given.
        unit: What a row is: "timesteps", "sequences", "episodes", or "fragments" as written.
        length: The steps in a row other than a timestep. Shorter ones are padded with zeros.
        burn_in: How many of a sequence's first steps only warm up the recurrent state.
        state_keys: The recurrent states, of which a row keeps the one before its first step.
        zero_state: Keeps zeros in their place.
        prioritized: Draws by (|error| + 1e-6) ** alpha, 0.6 by default, and weighs with beta, 0.4.
        anneal_steps: Beta moves in a line to `final_beta`, 1 by default, as this many are written.
        reduction: Makes one priority of a row's errors: "max", "mean", "min", "median", "sum",
            or a number, R2D2's eta, for eta * max + (1 - eta) * mean.
        learning_starts: There is no sample before this many steps have been written.

    >>> rb = PolicyReplayBuffer(100, prioritized=True, learning_starts=2)
    >>> rb.add(TensorDict(td_error=-2.0)), rb.can_sample(1)
    (0, False)
    >>> rb.add(TensorDict(td_error=3.0)), rb.can_sample(1), rb.sampler.priorities.tolist()
    (1, True, [2.0, 3.0])
    """

    _caches = ("_totals",)
    _renamed: ClassVar[dict[str, str]] = {"_unit": "row_unit"}
    _storage: TensorStorage

    @takes_options(TensorDictReplayBuffer.__init__)
    def __init__(
        self,
        capacity: int | None = None,
        *,
        unit: str = "timesteps",
        length: int | None = None,
        burn_in: int = 0,
        state_keys: Sequence[Any] = (),
        zero_state: bool = False,
        prioritized: bool = False,
        alpha: float | None = None,
        beta: float | None = None,
        anneal_steps: int | None = None,
        final_beta: float | None = None,
        reduction: str | float | None = None,
        learning_starts: int = 0,
        priority_key: Any = "td_error",
        **kwargs: Unpack[BufferOptions],
    ) -> None:
        if (capacity is None) == (kwargs.get("storage") is None):
            raise TypeError("give either a capacity or a storage")
        if capacity is not None:
            kwargs["storage"] = LazyTensorStorage(capacity)
        if prioritized:
            if kwargs.get("sampler") is not None:
                raise TypeError("give either prioritized=True or a sampler")
            settings = 0.6 if alpha is None else alpha, 0.4 if beta is None else beta, 1e-6
            kwargs["sampler"] = lambda: PrioritizedSampler(self._storage.max_size, *settings)
        elif alpha is not None or beta is not None:
            raise TypeError("alpha and beta need prioritized=True")
        if final_beta is not None and anneal_steps is None:
            raise TypeError("final_beta needs anneal_steps")
        self.row_unit = Unit.checked(unit, length, burn_in, state_keys, zero_state)
        """What one row is."""
        self._anneal = anneal_steps is not None and positive_int("anneal_steps", anneal_steps)
        self._final_beta = non_negative("final_beta", 1 if final_beta is None else final_beta)
        self._starts = learning_starts != 0 and positive_int("learning_starts", learning_starts)
        super().__init__(priority_key=priority_key, **kwargs)
        storage, sampler = self._storage, self._sampler
        if not isinstance(storage, TensorStorage) or storage.ndim != 1:
            raise TypeError("the storage must be a one-dimensional tensor or memmap storage")
        if storage.ragged:
            raise TypeError("a policy's storage cannot have ragged keys: pad them, with a mask")
        if not isinstance(sampler, PrioritizedSampler) and (self._anneal or reduction is not None):
            raise TypeError("anneal_steps and reduction need priorities")
        self._first_beta = getattr(sampler, "beta", 0.0)
        self._arena.counters("unit", 3)
        self._arena.array("unit")[:] = self.row_unit.code
        default = getattr(sampler, "reduction", "max")
        self._rule = ErrorRule.checked(default if reduction is None else reduction, self.row_unit)
        self._replan()

    def _rules(self) -> Rules | None:
        self._totals = self._arena.counters("totals", 2)
        if "_rule" not in vars(self):  # The constructor plans again once it knows the sampler.
            return None
        betas = self._anneal, self._first_beta, self._final_beta
        return _PolicyRules(
            self._totals, self._starts, self._rule, self.priority_key, self._sampler, betas
        )

    def _check_loaded(self) -> None:
        if tuple(self._arena.counters("unit", 3)) != self.row_unit.code:
            raise CheckpointError("the checkpoint's rows have another unit, length or burn_in")

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget every row. With `empty_write_count`, steps are counted from 0 again."""
        with self._storage.mutex:
            super().empty(empty_write_count)
            if empty_write_count:
                self._totals[_ROWS] = self._totals[_STEPS] = 0

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities from signed errors, for a sample or for slots: all, or none."""
        super().update_priority(index, None if priority is None else as_values(priority).abs())

    def stats(self) -> dict[str, int | float | bool]:
        """Add counts of rows and bytes. A row that was added and is not stored is evicted."""
        with self._storage.mutex:
            found = super().stats()
            columns = self._storage.current_columns()
            added, stored, steps = self._totals[_ROWS], len(self._storage), self._totals[_STEPS]
        counts = {"added": added, "sampled": found["samples_returned"], "stored": stored}
        for name, rows in {**counts, "evicted": max(0, added - stored)}.items():
            found[f"{name}_rows"] = rows
            found[f"{name}_bytes"] = 0 if columns is None else rows * columns.row_bytes
        return {**found, "added_steps": steps}
