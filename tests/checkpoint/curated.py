"""Buffers with removed rows, subsets, splits, draw counts, changed settings and mapped members.

The format-2 fixtures were written from these recipes, so add to them and never change one.
"""

from pathlib import Path

import torch
from tensordict import NonTensorStack

import tensorreplay as tr
from tests.checkpoint import kinds
from tests.checkpoint.kinds import CAPACITY, Kind, buffer, learn, prioritized, steps

DATASET = Path(__file__).with_name("format1") / "prioritized"
REWARD, SIDES = ("next", "reward"), [0.6, 0.4]


def stored(rb):
    """A buffer's rows, which of them may be drawn, and how often they were."""
    if isinstance(rb, tr.ReplayBufferEnsemble):
        return {"p": rb.p} | {str(name): stored(member) for name, member in rb.members.items()}
    counts = rb.draw_counts() if rb.count_draws else None
    return kinds.stored(rb) | {"drawable": rb.drawable_index(), "draws": counts}


def clean(rb, turn):
    """Learn, and remove one of the rows that were drawn."""
    batch = learn(rb, turn)
    rb.remove(batch[:1])
    return batch


def clean_pytree(rb, turn):
    batch, info = rb.sample(kinds.BATCH, return_info=True)
    rb.remove(info["index"][:1])
    return batch


def both_sides(rb, turn):
    """Split again, as a program does each time that it starts."""
    return [side.drawable_index() for side in rb.split_episodes(SIDES, seed=3)]


def retune(rb, turn):
    (view,) = rb._views
    rb.sampler.alpha, view.gamma, view.n = 1 / (turn + 1), 0.5**turn, 1 + turn % 3
    return learn(rb, turn)


def is_high(rows):
    return rows["score"] > 3


def curated(make, *keys, read=clean, write=None, **code):
    return Kind(make, write or kinds.writes(*keys), read, stored, code)


def filled(rb):
    rb.extend(steps(300, 300 + CAPACITY))
    return rb


def listed():
    whole = filled(prioritized(tr.LazyTensorStorage(4 * CAPACITY)))
    return whole.subset(torch.arange(1, CAPACITY))


def write_tasks(rb, start, stop):
    """Repeated, odd and long new strings, so that the table has been swept."""
    usual = ["pick", None, "", "é\0\ud83d"]
    tasks = [usual[n % 5] if n % 5 < 4 else f"{n} " * 10 * n for n in range(start, stop)]
    rb.extend(steps(start, stop).set("task", NonTensorStack.from_list(tasks)))


def write_tokens(rb, start, stop):
    """Rows of up to six ids, of which the newest gets a value under a key that comes late."""
    ids = [list(range(n, n + n * 5 % 7)) for n in range(start, stop)]
    index = rb.extend({"ids": ids, "serial": torch.arange(start, stop)})
    rb.set_at_("late", torch.full((start % 3, 2), start / 2), int(index[-1]))


def as_rows(batch):
    """Replace the jagged leaves, which `plain` does not know, with their rows."""
    return {key: [*leaf.unbind()] if leaf.is_nested else leaf for key, leaf in batch.items()}


def ragged():
    rooms = {"ids": 30, "late": 8}
    storage = tr.LazyTensorStorage(CAPACITY, ragged=rooms, dtypes={"ids": torch.int16})
    return prioritized(storage)


def training(rb):
    return rb.split_episodes(SIDES, seed=3)[0]


def write_online(rb, start, stop):
    rb["online"].extend(steps(start, stop))


def beside_dataset(**online):
    return tr.ReplayBufferEnsemble(
        tr.load(DATASET, mmap=True),
        prioritized(**online),
        names=["demos", "online"],
        p=[1, 3],
        mix="exact",
        on_short="skip",
        count_draws=True,
    )


def annealed():
    dataset = tr.load(DATASET, mmap=True)
    return tr.OfflineToOnlineReplayBuffer(dataset, online_buffer=prioritized(), count_draws=True)


CURATED = {
    "removed": curated(lambda: prioritized(count_draws=True)),
    "removed_shared": curated(lambda: prioritized(count_draws=True, shared=True)),
    "removed_list": curated(lambda: prioritized(tr.ListStorage(CAPACITY), count_draws=True)),
    "removed_two_dimensions": curated(
        lambda: prioritized(tr.LazyTensorStorage(32, ndim=2)), write=kinds.write_envs
    ),
    "removed_deduplicated": curated(
        lambda: buffer(tr.LazyTensorStorage(CAPACITY, deduplicate={"obs": 2}))
    ),
    "removed_compact": curated(lambda: buffer(checkpointer=tr.FlatStorageCheckpointer())),
    "removed_epochs": curated(lambda: buffer(sampler=tr.SamplerWithoutReplacement())),
    "removed_slices": curated(lambda: buffer(sampler=tr.SliceSampler(slice_len=2))),
    "removed_pytree": curated(
        kinds.KINDS["pytree"].make, read=clean_pytree, write=kinds.write_pytree
    ),
    "text_column": curated(buffer, write=write_tasks),
    "listed": curated(listed, read=learn, write=lambda rb, at, _: rb.extend(steps(at, at + 1))),
    "predicate": curated(
        lambda: prioritized(count_draws=True).subset(is_high), "score", where=is_high
    ),
    "split": curated(buffer, read=both_sides),
    "side": curated(lambda: training(filled(prioritized(count_draws=True)))),
    "side_of_predicate": curated(
        lambda: training(buffer(tr.LazyTensorStorage(32)).subset(is_high)),
        "score",
        read=learn,
        where=is_high,
    ),
    "settings": curated(lambda: prioritized(views=[tr.NStep(3, 0.9)]), REWARD, read=retune),
    "reference": curated(beside_dataset, write=write_online),
    "reference_side": curated(lambda: training(beside_dataset()), write=write_online),
    "reference_shared": curated(lambda: beside_dataset(shared=True), write=write_online),
    "reference_annealed": curated(annealed, write=kinds.write_online),
    "ragged": Kind(
        ragged,
        write_tokens,
        lambda rb, turn: as_rows(learn(rb, turn)),
        lambda rb: stored(rb) | {"rows": as_rows(rb.storage[:])},
    ),
}
