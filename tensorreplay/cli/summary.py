"""What `inspect` finds out about one store, in a pass whose memory grows only with its episodes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorreplay.cli.stores import Store
from tensorreplay.datasets.stored_episodes import Numbering, bytes_of
from tensorreplay.datasets.streaming import progress_bar
from tensorreplay.datasets.tables.arrays import Key, show
from tensorreplay.datasets.tables.steps import REWARD

_BINS = 40
_LENGTH, _RETURN, _DONE, _TERMINATED = range(4)


class Summary(NamedTuple):
    """`facts` are as the JSON has them. The arrays are what a plot shows."""

    facts: dict[str, Any]
    lengths: np.ndarray | None = None
    returns: np.ndarray | None = None
    priorities: tuple[np.ndarray, np.ndarray] | None = None
    """A histogram: counts, and the edges of their bins."""


def summarize(store: Store, reward_name: str | None, progress: bool | None) -> Summary:
    """Describe a store. Returns add up the key of this name, or by default the reward."""
    schema = {
        show(key): {"dtype": str(dtype or "object").removeprefix("torch."), "shape": list(shape)}
        for key, (dtype, shape) in sorted(store.leaves.items(), key=lambda item: show(item[0]))
    }
    facts: dict[str, Any] = {
        "name": store.name,
        "rows": store.rows,
        "capacity": store.capacity,
        "row_bytes": bytes_of(store.leaves, 0),
        "schema": schema,
        **dict.fromkeys(("episodes", "lengths", "returns", "priorities")),
    }
    summary, reward = Summary(facts), _reward_key(store, reward_name)
    totals = _episode_totals(store, reward, progress) if store.rows else None
    if totals is not None:
        finished, terminated = totals[_DONE] > 0, int(np.count_nonzero(totals[_TERMINATED]))
        facts["episodes"] = {
            "count": len(finished),
            "terminated": terminated,
            "truncated": int(finished.sum()) - terminated,
            "unfinished": int((~finished).sum()),
        }
        counted = totals[:, finished] if finished.any() else totals
        facts["lengths"] = _statistics(counted[_LENGTH])
        summary = summary._replace(lengths=counted[_LENGTH])
        if reward is not None:
            facts["returns"] = {"key": show(reward), **_statistics(counted[_RETURN])}
            summary = summary._replace(returns=counted[_RETURN])
    if store.priorities is not None and store.rows:
        facts["priorities"], histogram = _priorities(store)
        summary = summary._replace(priorities=histogram)
    return summary


def _reward_key(store: Store, name: str | None) -> Key | None:
    numeric = [key for key, (dtype, _) in store.leaves.items() if dtype and not dtype.is_complex]
    if name is not None:
        return next((key for key in numeric if show(key) == name), None)
    rewards = (key for key in numeric if key[:1] == REWARD[:1] and key[-1] == REWARD[-1])
    return min(rewards, key=len, default=None)


def _episode_totals(store: Store, reward: Key | None, progress: bool | None) -> np.ndarray | None:
    """Return a column for each episode, or None if the rows are not steps."""
    numbering, totals = Numbering(store.lanes), np.zeros((4, 0))
    with progress_bar(store.rows, "inspecting", progress) as bar:
        for count, columns in store.pieces(reward):
            found = numbering(columns)
            if found is None:
                return None
            if numbering.count > totals.shape[1]:
                totals = np.pad(totals, ((0, 0), (0, numbering.count)))
            rewards = None if reward is None else columns(reward)
            with np.errstate(all="ignore"):
                gains = math.nan if rewards is None else rewards.sum(1, dtype=np.float64)
                for total, values in zip(
                    totals, (1.0, gains, found.done * 1.0, found.terminated * 1.0), strict=True
                ):
                    np.add.at(total, found.episode, values)
            bar.update(count)
    return totals[:, : numbering.count]


def _statistics(values: np.ndarray) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    measures: dict[str, Any] = {
        "min": np.min,
        "median": np.median,
        "mean": np.mean,
        "max": np.max,
        "std": np.std,
    }
    with np.errstate(all="ignore"):
        found = {
            name: _number(of(finite)) if len(finite) else None for name, of in measures.items()
        }
    return {"count": len(values), "not_finite": len(values) - len(finite), **found}


def _priorities(store: Store) -> tuple[dict[str, Any], tuple[np.ndarray, np.ndarray] | None]:
    """Return the statistics, and a histogram of the positive ones on a logarithmic scale."""
    assert store.priorities is not None
    least, highest, total, zeros = math.inf, 0.0, 0.0, 0
    for values in store.priorities():
        least = min(least, float(values.min(where=values > 0, initial=math.inf)))
        highest, total = max(highest, float(values.max())), total + float(values.sum())
        zeros += int((values == 0).sum())
    measures = {"min": 0.0 if zeros else least, "mean": total / store.rows, "max": highest}
    facts = {**{name: _number(value) for name, value in measures.items()}, "zeros": zeros}
    if not 0 < highest < math.inf:
        return facts, None
    edges = np.geomspace(least / 1.1, highest * 1.1, _BINS + 1)
    counts = np.sum([np.histogram(values, edges)[0] for values in store.priorities()], axis=0)
    return facts, (counts, edges)


def _number(value: float) -> float | None:
    """Return a number that JSON can hold."""
    return float(value) if math.isfinite(value) else None
