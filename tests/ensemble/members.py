"""Members whose rows say where they came from: 100 * member + slot."""

import torch

from tests.helpers import buffer, prioritized, rows


def member(position, size=5, make=buffer, extra=None, **options):
    rb = make(8, **options)
    leaves = {key: torch.zeros(size, *shape) for key, shape in (extra or {}).items()}
    rb.extend(rows(100 * position, 100 * position + size, **leaves))
    return rb


def members(count):
    return [member(position) for position in range(count)]


def assert_traceable(sample):
    """Assert that the metadata of a sample names the rows in it."""
    ids, index = sample["index", "buffer_ids"], sample["index", "index"]
    assert ids.dtype == index.dtype == torch.int64
    assert ids.shape == index.shape == sample.batch_size
    assert (ids == ids[:, :1]).all()
    assert torch.equal(sample["serial"], 100 * ids + index)


def weighted(position, priorities, **options):
    """A prioritized member, with alpha and beta 1 and no eps unless given, and these priorities."""
    rb = member(position, len(priorities), prioritized, **{"eps": 0.0, **options})
    rb.update_priority(torch.arange(len(priorities)), torch.tensor(priorities, dtype=torch.float64))
    return rb


def episodic(position, sampler, length=4, episodes=2, **options):
    """A member of `episodes` episodes of `length` rows."""
    size = length * episodes
    rb = buffer(size, sampler=sampler, **options)
    steps = rows(100 * position, 100 * position + size, episode=torch.arange(size) // length)
    steps["next", "done"] = (torch.arange(size) % length == length - 1)[:, None]
    rb.extend(steps)
    return rb


def transitions(position, lengths, start=0, flags=("done", "terminated")):
    """Episodes of these lengths, which terminate, with a reward of 1 for each step."""
    first = 100 * position + start
    steps = rows(first, first + sum(lengths))
    ends = torch.zeros(len(steps), 1, dtype=torch.bool)
    ends[torch.tensor(lengths).cumsum(0) - 1] = True
    return steps.update(
        {"next": {"reward": torch.ones(len(steps), 1), **dict.fromkeys(flags, ends)}}
    )


def stepping(position, lengths=(3,), make=buffer, flags=("done", "terminated"), **options):
    """A member of such episodes, with room for 100 rows."""
    rb = make(100, **options)
    rb.extend(transitions(position, lengths, flags=flags))
    return rb


def by_serial(sample, key):
    """The one value under `key` of each row that a sample has, by the row's serial number."""
    columns = (sample[each].flatten().tolist() for each in ("serial", key))
    pairs = sorted(set(zip(*columns, strict=True)))
    assert len(dict(pairs)) == len(pairs), f"one row has several values: {pairs}"
    return dict(pairs)


def ids_of(sample):
    return sample["index", "buffer_ids"]


def counts_of(sample, members):
    """How many of a sample's rows each member gave."""
    return torch.bincount(ids_of(sample).flatten(), minlength=members).tolist()


def assert_rows_named(sample):
    """Like `assert_traceable`, for a sample of any layout."""
    assert ids_of(sample).shape == sample.batch_size
    assert torch.equal(sample["serial"], 100 * ids_of(sample) + sample["index", "index"])
