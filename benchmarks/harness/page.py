"""Fill the generated sections of the README and docs. All other text stays as it was written."""

import itertools
import re
from collections.abc import Iterator, Mapping

from benchmarks.harness import summary, timing
from benchmarks.harness.discovery import describe
from benchmarks.harness.kept import Kept
from benchmarks.harness.results import Result, Timing, Unmeasured, shortfalls
from benchmarks.harness.rows import Reading
from benchmarks.harness.tables import table, tables

README, FOR_USERS, FOR_DEVELOPERS = "README.md", "docs/performance.md", "docs/benchmarks.md"
SECTION = "<!-- generated: {name} -->\n{text}\n<!-- end -->"
METHOD = f"""\
Each row runs in a process of its own, with one torch thread and the garbage collector on. After a
warm-up, tensorreplay and its peers take turns of about {timing.TURN_SECONDS * 1e3:g} ms, or of one
call if that is longer. There are {timing.ROUNDS} rounds, and down to {timing.LEAST_ROUNDS} for
slow calls. A time is the median turn's wall time per call. A ratio is the peer's time over ours,
so below 1 the peer is faster."""


def fill(page: str, sections: Mapping[str, str]) -> str:
    """Replace each marked section of `page`. One that has no marks is added at the end."""
    for name, text in sections.items():
        opening, closing = SECTION.format(name=name, text="\0").split("\0")
        before, found, rest = page.partition(opening.strip())
        old, closed, after = rest.partition(closing.strip())
        if found and (not closed or "<!-- generated:" in old):
            raise ValueError(f"The page's section {name!r} lacks its {closing.strip()} mark.")
        if not found:
            before, after = f"{page.rstrip()}\n\n## {name.capitalize()}\n\n", "\n"
        page = before + SECTION.format(name=name, text=f"\n{text}\n") + after
    return page


def sections(kept: Kept, rows: list[str], chart: str | None) -> dict[str, dict[str, str]]:
    """Return the text of each page's sections, for the `rows` that are declared now."""
    results = {name: kept.results.get(name, Unmeasured("not run yet", False)) for name in rows}
    headlines = {
        "programs": summary.programs(results),
        "torchrl": summary.ranges(results, torchrl=True),
    }
    return {
        README: headlines,
        FOR_USERS: {
            **headlines,
            "losses": summary.wins_of_peers(results),
            "others": summary.ranges(results, torchrl=False),
        },
        FOR_DEVELOPERS: {
            "missed": "\n\n".join(missed_targets(results)),
            "chart": f"![Time per call of tensorreplay and its peers]({chart})" if chart else "",
            "results": "\n\n".join(groups(results)),
            "method": f"{' '.join(METHOD.split())}\n\n{hardware(kept)}",
        },
    }


def hardware(kept: Kept) -> str:
    """Return a table with a column for each machine."""
    columns = []
    for facts, modules in kept.by_machine():
        dates = sorted(day for name, day in kept.dates.items() if name.partition(".")[0] in modules)
        when = " to ".join(dict.fromkeys(dates[:1] + dates[-1:]))
        columns.append({**facts, "Date": when, "Headings": ", ".join(modules)})
    keys = dict.fromkeys(key for column in columns for key in column)
    lines = [[key, *(column.get(key, "") for column in columns)] for key in keys]
    return table(["Measured on", *[""] * len(columns)], lines, names=len(columns) + 1)


def missed_targets(results: Mapping[str, Result]) -> Iterator[str]:
    """List every missed target, and every gap."""
    missed, gaps = [], []
    for name, result in results.items():
        missed += [f"`{name}`: {each}" for each in shortfalls(result)]
        if isinstance(result, Unmeasured) and not result.failed:
            gaps.append(f"`{name}`: {result.reason}")
        if isinstance(result, Timing):
            gaps += [f"`{name}` beside {peer}: {why}" for peer, why in result.absent.items()]
    if not missed:
        yield "Every measured row meets its target."
    for title, items in ("Targets missed", missed), ("Not measured", gaps):
        if items:
            yield f"{title}:\n\n" + "\n".join(f"- {item}" for item in items)


def groups(results: Mapping[str, Result]) -> Iterator[str]:
    """Give each module of rows a heading, its docstring, and its tables."""
    measured = [name for name in results if isinstance(results[name], Timing | Reading)]
    for module, names in itertools.groupby(measured, lambda name: name.partition(".")[0]):
        yield f"### `{module}`"
        yield re.split(r"\n\n +\S", describe(module).strip())[0]  # Up to any code block.
        yield from tables({name.partition(".")[2]: results[name] for name in names})
