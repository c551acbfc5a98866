"""Collect the rows that the modules of `benchmarks.workloads` declare."""

import pkgutil
from importlib import import_module
from typing import TypeVar

from benchmarks import workloads
from benchmarks.harness.rows import Limit, Workload

Row = TypeVar("Row", Workload, Limit)


def discover(kind: type[Row]) -> dict[str, Row]:
    """Return the rows of one kind by `module.name`, so that `-k module` selects a whole file."""
    found: dict[str, Row] = {}
    for module in pkgutil.iter_modules(workloads.__path__):
        for row in import_module(f"{workloads.__name__}.{module.name}").ROWS:
            if isinstance(row, kind):
                name = f"{module.name}.{row.name}"
                if name in found:
                    raise ValueError(f"Two benchmark rows are named {name!r}.")
                found[name] = row
    return found
