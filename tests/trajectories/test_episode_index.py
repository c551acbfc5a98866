import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.indexes import episodes as module
from tensorreplay.indexes.boundaries import DONE, Boundaries
from tensorreplay.kernels import episode_kernels
from tensorreplay.kernels.episodes import PLAIN
from tests.trajectories.data import episodes, filled

DEFINITIONS = {
    "adjacent": Boundaries.of_views(None, DONE, False),
    "as written": Boundaries.of_views(None, DONE, True),
    "numbered": Boundaries.of_slices(fragmented=True),
}
every_definition = pytest.mark.parametrize("name", DEFINITIONS)


def index_of(storage, name="adjacent"):
    index = module.EpisodeIndex(DEFINITIONS[name])
    index.follow(storage)
    return index


def answers(index):
    runs = index.select(least=2)
    slots, drawn = np.arange(len(index.storage)), []
    for kernels in (episode_kernels(), PLAIN):
        drawn.append(np.empty((2, 9), np.int64))
        kernels.draw(index.table, index.tier(1), 2**62 + len(slots), False, 3, 1, 2, drawn[-1])
    assert np.array_equal(*drawn)
    found = (
        runs,
        index.lay_out(runs, 150)[0],
        index.locate(slots),
        index.shift(slots, slots % 7 - 3),
    )
    return [array.tolist() for array in found]


@every_definition
@pytest.mark.parametrize("lanes", [(), (3,)])
def test_compiled_and_plain_loops_keep_the_table_that_a_rebuild_gives(name, lanes, monkeypatch):
    chance, clock = random.Random(0), 0
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(150, ndim=1 + len(lanes)))
    compiled, interpreted = index_of(rb.storage, name), index_of(rb.storage, name)
    for _ in range(40):
        count = chance.choice([1, 2, 5, 17])
        shape, clock = (*lanes, count), clock + count
        data = {
            "episode": torch.rand(shape) < 0.2,
            "step_count": torch.arange(clock - count, clock).expand(shape),
            ("next", "done"): torch.rand(*shape, 1) < 0.1,
        }
        if len(rb) and chance.random() < 0.3:
            rb.storage[chance.randrange(rb.storage.shape[0])] = TensorDict(data, shape)[..., 0]
        else:
            rb.extend(TensorDict(data, shape))
        compiled.check()
        with monkeypatch.context() as patch:
            patch.setattr(module, "episode_kernels", lambda: PLAIN)
            expected = answers(interpreted)
        assert answers(compiled) == expected


@every_definition
def test_a_write_reads_only_the_rows_that_it_changed(name, monkeypatch):
    monkeypatch.setattr(module, "watch_continuity", lambda table: None)

    class Counting(tr.ListStorage):
        read = 0

        def read_column(self, path, slots):
            self.read = max(self.read, len(slots))
            return super().read_column(path, slots)

    data = episodes(500)
    rb = tr.TensorDictReplayBuffer(storage=Counting(100))
    index = index_of(rb.storage, name)
    rb.extend(data[:90])
    assert index.count() == 1
    rb.storage.read = 0
    for part in data[90:].split(10):
        rb.extend(part)
        assert index.select()[1].tolist() == [len(rb)]
    assert rb.storage.read <= 20


def test_more_lengths_than_tiers():
    rb = filled(episodes(*range(1, 21)))
    index = index_of(rb.storage)
    for least in [*range(1, 21), *range(1, 21)]:
        assert index.select(least=least)[1].tolist() == list(range(least, 21))
    index.check()


def test_a_writer_with_a_cursor_of_its_own_still_has_a_seam():
    storage, data = tr.LazyTensorStorage(10), episodes(14)
    storage.set(torch.arange(10), data[:10])
    index = index_of(storage)
    assert index.count() == 1
    storage.set(torch.arange(4), data[10:])
    for first, length in index.select().T:
        serials = storage[(first + np.arange(length)) % 10]["serial"]
        assert (serials.diff() == 1).all()


def test_ids_that_arrive_later_take_over_from_flags():
    rb = filled(episodes(3, 3, ids=False), sampler=tr.SliceSampler(slice_len=2))
    assert tr.Episodes(rb).lengths.tolist() == [3, 3]
    rb["episode"] = torch.tensor([0.5, 0.5, 0.25, 0.25, -0.0, 0.0])
    assert tr.Episodes(rb).lengths.tolist() == [2, 2, 2]


def test_a_duplicate_step_is_an_error_until_it_is_gone():
    rb = filled(episodes(4), 4, sampler=tr.SliceSampler(slice_len=2, fragmented=True))
    rb.sample(2)
    rb.extend(episodes(4)[2:3])
    for _ in range(2):
        with pytest.raises(RuntimeError, match="duplicate records for trajectory 0 at step 2"):
            rb.sample(2)
    rb.extend(episodes(4, first=10))
    assert rb.sample(2)["serial"].min() >= 10


def test_no_slot_out_of_range_reaches_a_loop():
    index = index_of(filled(episodes(3)).storage)
    for slot in (-1, 3, 2**62):
        with pytest.raises(IndexError):
            index.locate(np.array([slot]))
        with pytest.raises(IndexError):
            index.shift(np.array([slot]), np.array([1]))


def test_sampler_and_views_share_one_table():
    views = [tr.Hindsight(lambda rows: rows["next", "reward"]), tr.NStep(2, 0.9)]
    rb = filled(episodes(4, 4), sampler=tr.SliceSampler(slice_len=2), views=views)
    assert all(view._table(rb.storage) is rb.sampler.episode_index for view in views)
    rb.set_sampler(tr.RandomSampler())
    assert views[0]._table(rb.storage) is views[1]._table(rb.storage)


def test_whole_episodes_come_oldest_first_through_the_seam():
    rb = filled(episodes(4, 4, 4, 2), 10, transform=lambda rows: rows.set("seen", rows["serial"]))
    stored = tr.Episodes(rb)
    assert [e["seen"].tolist() for e in stored] == [[4, 5, 6, 7], [8, 9, 10, 11], [12, 13]]
    assert (len(stored), stored[-2]["index"].tolist()) == (3, [8, 9, 0, 1])
    assert stored.containing(torch.tensor([0]))["serial"].tolist() == [8, 9, 10, 11]
    with pytest.raises(IndexError, match="episode 3 is out of range"):
        stored[3]
    reading = iter(stored)
    next(reading)
    rb.extend(episodes(8, first=20))
    assert [e["serial"].tolist() for e in reading] == [[12, 13]]
    rb.empty()
    assert (len(stored), list(stored)) == (0, [])
