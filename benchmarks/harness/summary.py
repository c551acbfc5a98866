"""Sum the results up for users: whole programs, a range for each kind of work, and the losses.

Every comparison with another library falls in exactly one range, so none can be left out.
"""

import re
from collections.abc import Iterator, Mapping

from benchmarks.harness.results import Comparison, Result, Timing
from benchmarks.harness.rows import Reading
from benchmarks.harness.tables import number, table
from benchmarks.peers import LIBRARIES

PROGRAMS = {
    "programs.sb3_dqn": "Stable-Baselines3's DQN on CartPole",
    "programs.cleanrl_dqn": "CleanRL's DQN on CartPole",
    "programs.sb3_atari_deduplicated": "100,000 Atari steps (5,645 MB in SB3), each frame once",
    "programs.sb3_atari_compressed": "The same, compressed",
}
KINDS = {  # The first pattern that matches a row's name gives its kind.
    r"programs\.": "Whole training runs",
    r"(flat|inputs)\.add": "`add`, plain or prioritized",
    r"(flat|inputs)\.extend": "`extend`",
    r"(flat|inputs|atari)\.sample": "`sample`, also with a priority update",
    r"opt_in\.": "`sample` with the opt-in settings",
    r"slices\.": "Slices, sequences and hindsight",
    r"ensemble\.": "Ensembles",
    r"breakout\.": "Sampling deduplicated or compressed frames",
    r"ragged\.": "Token rows in ragged keys",
    r"lists\.|table\.\w+_list_": "List storages",
    r"table\.": "TorchRL's own benchmarks of the other storages",
    r"(processes|remote)\.": "Two writers and a sampler, shared or on Ray",
    r"robots\.": "Robot batches with chunks of actions",
    r"multi_agent\.": "Multi-agent replay",
    r"top_k\.": "Top-k and diversity writes",
    r"cuda\.": "On a GPU",
}


def kind(name: str) -> str:
    """A row that no pattern knows goes by its module's name."""
    known = (title for pattern, title in KINDS.items() if re.match(pattern, name))
    return next(known, f"`{name.partition('.')[0]}`")


def beside_libraries(results: Mapping[str, Result]) -> Iterator[tuple[str, Comparison]]:
    for name, result in results.items():
        if isinstance(result, Timing):
            yield from ((name, c) for c in result.comparisons if c.peer.startswith(LIBRARIES))


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 9.95 else f"{ratio:.{1 if ratio >= 1.95 else 2}f}x"


def ranges(results: Mapping[str, Result], *, torchrl: bool) -> str:
    """Return the least and the greatest ratio of each kind: beside TorchRL, or beside the rest."""
    found: dict[str, dict[str, list[float]]] = {title: {} for title in KINDS.values()}
    for name, each in beside_libraries(results):
        if each.peer.startswith("TorchRL") == torchrl:
            found.setdefault(kind(name), {}).setdefault(each.peer, []).append(each.ratio)
    lines = [
        [title, peer, " to ".join(dict.fromkeys(map(times, (min(ratios), max(ratios)))))]
        for title, peers in found.items()
        for peer, ratios in peers.items()
    ]
    if torchrl:
        return table(["Work", "Speed beside TorchRL"], [line[::2] for line in lines], names=1)
    return table(["Work", "Beside", "Speed"], lines, names=2)


def programs(results: Mapping[str, Result]) -> str:
    lines = []
    for name, result in results.items():
        if name.startswith("programs.") and isinstance(result, Timing | Reading):
            if isinstance(result, Reading):
                figure = f"{number(result.value)} {result.unit}"
            else:
                figure = ", ".join(f"{times(each.ratio)} the speed" for each in result.comparisons)
            lines.append([PROGRAMS.get(name, f"`{name}`"), figure])
    return table(["Program", "With this buffer"], lines, names=1)


def wins_of_peers(results: Mapping[str, Result]) -> str:
    lines = [
        f"- {kind(name)}: {each.peer} is {times(1 / each.ratio)} as fast in `{name}`."
        for name, each in beside_libraries(results)
        if each.ratio < 1
    ]
    return "\n".join(lines) or "No other library is faster in a measured row."
