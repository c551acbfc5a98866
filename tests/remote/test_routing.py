"""How writes are cut up and batches are joined, which needs no Ray."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tensorreplay.remote.addressing import Router
from tensorreplay.schema.batches import join_rows, take_rows

writes = st.lists(st.lists(st.booleans(), max_size=12), max_size=12)


def shards_of(router, data, alive):
    """Each row's shard, having checked that it has exactly one."""
    found = np.full(len(data), -1)
    for shard, rows in router.route(data, len(data), alive, True).items():
        rows = slice(None) if rows is None else rows
        assert shard in alive
        assert (found[rows] == -1).all()
        found[rows] = shard
    assert (found >= 0).all()
    return found.tolist()


@given(writes, st.sets(st.integers(0, 3), min_size=1), st.integers(1, 200), st.booleans())
def test_an_episode_stays_on_one_shard_across_writes(writes, alive, capacity, with_ids):
    router, homes, episode = Router(4, 0, capacity, None, ()), {}, 0
    for flags in writes:
        done = torch.tensor(flags, dtype=torch.bool)
        ids = episode + done.cumsum(0) - done.long()
        episode += sum(flags)
        data = TensorDict({"next": {"done": done[:, None]}}, [len(flags)])
        if with_ids:
            data["collector", "traj_ids"] = ids
        for number, shard in zip(ids.tolist(), shards_of(router, data, sorted(alive)), strict=True):
            assert homes.setdefault(number, shard) == shard


def test_episodes_are_spread_whatever_the_stride_of_their_ids():
    for stride in (1, 4, 1_000):
        data = TensorDict(episode=torch.arange(400) * stride, batch_size=[400])
        counts = np.bincount(shards_of(Router(4, 0, 100, None, ()), data, range(4)))
        assert len(counts) == 4
        assert counts.min() > 70


def test_small_writes_take_turns_and_large_ones_are_cut():
    router = Router(3, 1, 160, None, ())
    assert [shards_of(router, torch.zeros(2), range(3)) for _ in range(3)] == [
        [1, 1],
        [2, 2],
        [0, 0],
    ]
    assert np.bincount(shards_of(router, torch.zeros(90), range(3))).tolist() == [30, 30, 30]


def test_parts_of_any_container_join_to_the_whole():
    whole = {
        "x": torch.arange(5),
        "pair": (torch.arange(5.0), TensorDict(y=torch.ones(5), batch_size=[5])),
    }
    joined = join_rows([take_rows(whole, slice(2)), take_rows(whole, np.arange(2, 5))], fill=True)
    assert joined["x"].tolist() == joined["pair"][0].tolist() == [0, 1, 2, 3, 4]
    assert joined["pair"][1].shape == (5,)
    assert join_rows([["a"], ["b", "c"]]) == ["a", "b", "c"]


def test_a_key_that_one_shard_lacks_is_zero_in_its_rows():
    new = TensorDict(x=torch.ones(2), more={"y": torch.ones(2, 3)}, batch_size=[2])
    joined = join_rows([TensorDict(x=torch.ones(1), batch_size=[1]), new], fill=True)
    assert joined["more", "y"].sum(1).tolist() == [0, 3, 3]
