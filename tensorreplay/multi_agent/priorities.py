"""From a row's signed errors, for each step and agent, to its priority."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tensorreplay.errors import PriorityError
from tensorreplay.indexes import updates
from tensorreplay.kernels.contract import priority_error
from tensorreplay.multi_agent.joint import is_nested, items_of
from tensorreplay.multi_agent.units import LEARNED, MASK, Unit
from tensorreplay.reductions import check_reduction, reduce_masked
from tensorreplay.schema.private_api import get_entry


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
            errors = updates.as_values(errors).abs()
            if errors.numel() == 1 or errors.shape in (lead, (*lead, 1)):
                return errors
            found = [(errors, None)]
        else:
            agents = [value for value in items_of(rows).values() if is_nested(value)]
            found = [
                (updates.as_values(agent.get(key)).abs(), agent.get(MASK, None))
                for agent in agents
                if agent.get(key, None) is not None
            ]
            if not found:
                raise KeyError(f"the sample has no errors under {key!r}, and none were given")
        learned = None if self.unit.kind == "timesteps" else get_entry(rows, LEARNED)
        pairs = [self._masked(values, [learned, present], lead) for values, present in found]
        values, mask = (torch.cat(each, 1) for each in zip(*pairs, strict=True))
        if not values[mask].isfinite().all():  # A reduction could hide it.
            raise priority_error(float(values[mask & ~values.isfinite()][0]))
        if isinstance(self.reduction, str):
            reduced = reduce_masked(values, mask, self.reduction)
        else:
            high, mean = (reduce_masked(values, mask, name) for name in ("max", "mean"))
            reduced = self.reduction * high + (1 - self.reduction) * mean
        return reduced.masked_fill(~mask.any(1), 0.0)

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
            counts &= mask.to(values.device).reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
        rows = torch.Size(lead).numel()
        return values.reshape(rows, -1).double(), counts.reshape(rows, -1)
