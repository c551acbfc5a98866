"""Collect the rows that the modules of `benchmarks.workloads` declare, and choose among them."""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from importlib import import_module

from benchmarks import workloads
from benchmarks.harness.rows import Call, Limit, Size, Workload

Row = Workload | Limit


def discover(*kinds: type[Row]) -> dict[str, Row]:
    """Return the rows of these kinds by `module.name`, so that `-k module` selects a whole file."""
    found: dict[str, Row] = {}
    for module in pkgutil.iter_modules(workloads.__path__):
        for row in rows_of(module.name):
            name = f"{module.name}.{row.name}"
            if name in found:
                raise ValueError(f"Two benchmark rows are named {name!r}.")
            found[name] = row
    return {name: row for name, row in found.items() if isinstance(row, kinds)}


def rows_of(module: str) -> Sequence[Row]:
    """A module that does not import stands as one row that fails, and so stops no other."""
    try:
        return import_module(f"{workloads.__name__}.{module}").ROWS
    except Exception as error:
        cause = error

    def fail(size: Size) -> Call:
        raise cause

    return [Workload("ROWS", fail, peers=[])]


def describe(module: str) -> str:
    """Return the docstring of a module of rows."""
    try:
        return import_module(f"{workloads.__name__}.{module}").__doc__ or ""
    except Exception:
        return ""


def select(keywords: Mapping[str, Sequence[str]], patterns: Sequence[str]) -> list[str]:
    """Return the names in which, or in whose keywords, a pattern is found; all if there is none."""
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        found = {name for name, words in keywords.items() if any(map(search, [name, *words]))}
        if not found:
            raise ValueError(f"No benchmark row matches the regular expression {pattern!r}.")
        chosen |= found
    return [name for name in keywords if name in chosen or not patterns]


def peer_names(rows: Mapping[str, Row]) -> dict[str, list[str]]:
    return {
        name: [peer.name for peer in row.peers] if isinstance(row, Workload) else []
        for name, row in rows.items()
    }
