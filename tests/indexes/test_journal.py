"""A journal whose arrays are implied answers as one that writes them all."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.arena import Arena
from tensorreplay.journal import CLOCK, CURSOR, LENGTH, Journal

SIZE = 7
CHANGES = {
    "add": lambda journal: journal.append(1, SIZE),
    "extend": lambda journal: journal.append(5, SIZE),
    "lap": lambda journal: journal.append(SIZE, SIZE),
    "nothing": lambda journal: journal.append(0, SIZE),
    "overflow": lambda journal: journal.append(SIZE + 2, SIZE),
    "edit": lambda journal: journal.edit(np.arange(journal.header[LENGTH])),
    "replace": lambda journal: journal.replace(np.arange(journal.header[LENGTH] // 2)),
    "rewind": lambda journal: journal.header.__setitem__(CURSOR, 0),
    "shrink": lambda journal: journal.shrink(journal.header[LENGTH] // 2),
    "clear": Journal.clear,
    "read writes": lambda journal: journal.writes,
    "read stamps": lambda journal: journal.stamps,
}


def new_journal(length):
    arena = Arena()
    arena.allocate(Journal.specs(SIZE))
    journal = Journal(arena)
    journal.header[LENGTH] = length
    return journal


def answers(journal):
    ticks = range(-1, journal.header[CLOCK] + 1)
    logs = [None if (log := journal.since(tick)) is None else log.tolist() for tick in ticks]
    return list(journal.header), logs, [journal.written_since(tick).tolist() for tick in ticks]


@given(
    st.lists(st.sampled_from(["add", "extend", "lap", "nothing", "read writes"]), max_size=6),
    st.lists(st.sampled_from(list(CHANGES)), max_size=5),
    st.sampled_from([0, 0, SIZE]),
)
def test_it_does_not_matter_when_the_arrays_are_filled_in(appends, others, born_with):
    lazy, eager = new_journal(born_with), new_journal(born_with)
    for name in appends + others:
        CHANGES[name](lazy)
        CHANGES[name](eager)
        CHANGES["read stamps"](eager)
        assert answers(lazy) == answers(eager)
    assert np.array_equal([lazy.writes, lazy.stamps], [eager.writes, eager.stamps])
    assert answers(lazy) == answers(eager)


@pytest.mark.parametrize("copy", ["none", "pickle", "load", "map"])
def test_slices_of_a_ring_need_no_number_for_each_row(tmp_path, copy):
    sampler = tr.SliceSampler(slice_len=2, traj_key="episode")
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(10), sampler=sampler, batch_size=4)
    for episode in range(4):
        rb.extend(TensorDict(episode=torch.full([3], episode), batch_size=[3]))
        rb.sample()
    if copy == "pickle":
        rb = pickle.loads(pickle.dumps(rb))
    elif copy != "none":
        rb.dumps(tmp_path / "saved")
        rb = tr.load(tmp_path / "saved", mmap=copy == "map")
    rb.sample()
    assert not any(rb.storage._arena.array(name)[1:].any() for name in ("writes", "stamps"))
    assert len(rb.sampler.episode_index.table.ids) == 1
    assert rb.storage.journal.writes.tolist() == [2, 2, *[1] * 8]
    assert rb.storage.journal.stamps.tolist() == [11, 12, *range(3, 11)]
