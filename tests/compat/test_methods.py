"""Conditional updates, queries, datasets and the other less common methods."""

import pytest
import torch
import torchrl.data
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import DataLoader

import tensorreplay
from tensorreplay import tensordict_collate, traj
from tests.helpers import assert_same, buffer, numbered, prioritized, rows, serials

LIBS = (tensorreplay, torchrl.data)
both_libraries = pytest.mark.parametrize("lib", LIBS, ids=["ours", "torchrl"])


def tracked(lib=tensorreplay, **options):
    writer = lib.TensorDictRoundRobinWriter(track_generations=True)
    return buffer(4, fill=4, lib=lib, writer=writer, **options)


HANDLES = {"index": torch.arange(2), "generation": torch.zeros(2, dtype=torch.int64)}
GOOD = {"obs": torch.full((2, 3), -1.0)}


@both_libraries
@pytest.mark.parametrize(
    ("error", "options"),
    [
        (KeyError, {"patch": {**GOOD, "absent": torch.zeros(2)}}),
        (ValueError, {"patch": {**GOOD, "serial": torch.zeros(2)}}),
        (ValueError, {"patch": {"obs": torch.zeros(2, 4)}}),
        (ValueError, {"generation": torch.zeros(3, dtype=torch.int64)}),
        (ValueError, {"version": 1}),
        (ValueError, {"version": 1, "version_key": "next.obs"}),
        (ValueError, {"version": 1, "version_key": "obs"}),
        (ValueError, {"version": 1, "version_key": ("next", "obs")}),
        (ValueError, {"version": torch.arange(3), "version_key": "serial"}),
    ],
)
def test_a_refused_patch_changes_nothing(lib, error, options):
    rb = tracked(lib)
    with pytest.raises(error):
        rb.update_if_present(**{**HANDLES, "patch": GOOD, **options})
    assert_same(rb[:], rows(0, 4))


@both_libraries
def test_patches_need_generations_and_a_tensor_storage(lib):
    for rb in (buffer(fill=2, lib=lib), tracked(lib, kind="ListStorage")):
        with pytest.raises(RuntimeError, match="not supported"):
            rb.update_if_present(**HANDLES, patch=GOOD)


@both_libraries
def test_submitted_patches(lib):
    rb = tracked(lib)
    assert rb.submit_update_if_present(**HANDLES, patch=GOOD).result().updated_count == 2
    future = rb.submit_update_if_present(**HANDLES, patch={"absent": torch.zeros(2)})
    with pytest.raises(KeyError):
        rb.synchronize()
    assert isinstance(future.exception(), KeyError)
    rb.synchronize()


def test_a_patch_keeps_priorities_and_skips_what_is_not_stored():
    rb = prioritized(storage=tensorreplay.LazyTensorStorage(8, ndim=2))
    index = rb.extend(numbered(torch.arange(6).reshape(2, 3)))
    rb.update_priority(index, torch.arange(6.0))
    index = torch.tensor([[2, 1], [3, 0], [-1, 0], [0, 2], [99, 0]])
    patch = {"serial": torch.full((5,), -1)}
    result = rb.update_if_present(index=index, generation=[0] * 5, patch=patch)
    assert result.updated.tolist() == [True, False, False, False, False]
    assert rb["serial"].tolist() == [[0, 1, 2], [3, 4, -1]]
    assert rb.sampler.priorities.tolist() == list(range(6))


@both_libraries
def test_small_methods(lib):
    sampler = lib.SamplerWithoutReplacement(shuffle=False)
    rb = buffer(8, fill=3, lib=lib, sampler=sampler, batch_size=2)
    batches = [rb.next() for _ in range(4)]
    assert [None if b is None else serials(b) for b in batches] == [[0, 1], [2], None, [0, 1]]
    rb.write_all(rows(7, 9))
    assert serials(rb.read_all_in_order()) == [7, 8, 2] and len(rb.read_all_in_order(1)) == 1
    assert rb.client() is rb and rb.service_backend == "direct"
    delayed = buffer(8, lib=lib, delayed_init=True)
    assert (delayed.stats()["capacity"], delayed.initialized) == (8, False)


QUESTIONS = [
    lambda traj: None,
    lambda traj: traj.length >= 2,
    lambda traj: (traj.reward.sum() > 3) & ~(traj.serial.first() == 0),
    lambda traj: (traj["next", "reward"] > 1).all() | (traj.total_reward < 2),
    lambda traj: (traj.obs.mean() > 6) & (traj.reward != 1).any(),
    lambda traj: lambda episode: episode.serial[-1] % 2 == 0,
]


def episodes(lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    data = rows(0, len(ids), episode=ids)
    data["next", "reward"] = (data["serial"] % 3).float()[:, None]
    data["next", "done"] = torch.cat([ids[1:] != ids[:-1], torch.tensor([False])])[:, None]
    return data


def doubled_reward(data):
    return data.set(("next", "reward"), data["next", "reward"] * 2)


@pytest.mark.filterwarnings("ignore:No trajectory id")
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=6),
    st.sampled_from(QUESTIONS),
    st.sampled_from(["LazyTensorStorage", "ListStorage", "lanes", "transform", "flat"]),
    st.booleans(),
)
def test_queries_match_torchrl(lengths, question, setting, with_ids):
    data = episodes(lengths) if with_ids else episodes(lengths).exclude("episode")

    def found(lib):
        if setting == "flat":
            return lib.filter_trajectories(data, question(lib.traj))
        if setting == "lanes":
            rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(20, ndim=2))
            for step in torch.stack([data, data.clone().set("serial", -data["serial"])]).unbind(1):
                rb.add(step)
        else:
            kind, transform = (
                (setting, None) if "Storage" in setting else ("LazyTensorStorage", doubled_reward)
            )
            # TorchRL does not know where a list's ring was last written, so that one never wraps.
            storage = getattr(lib, kind)(30 if kind == "ListStorage" else 10)
            rb = lib.ReplayBuffer(storage=storage, transform=transform)
            for piece in data.clone().split(3):
                rb.extend(piece)
        return rb.query(question(lib.traj))

    for actual, expected in zip(found(tensorreplay), found(torchrl.data), strict=True):
        assert actual.length == expected.length
        assert_same(actual.data, expected.data)


@both_libraries
def test_a_trajectory_and_what_queries_refuse(lib):
    rb = buffer(lib=lib)
    assert rb.query() == []
    rb.extend(episodes([3, 2]))
    first = rb.query()[0]
    assert first[1:].serial.tolist() == [1, 2] and first["next", "reward"].shape == (3, 1)
    assert first.get("absent", 5) == 5 and not hasattr(first, "absent")
    with pytest.raises(TypeError, match="any"):
        rb.query(lib.traj.reward > 0)
    with pytest.raises(KeyError):
        rb.query(lib.traj.absent.sum() > 0)
    with pytest.raises(KeyError):
        rb.query(trajectory_key="absent")
    with pytest.raises(KeyError):
        buffer(fill=2, lib=lib).query()


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "ListStorage", "LazyStackStorage"])
def test_a_query_returns_copies(kind):
    rb = buffer(kind=kind)
    rb.extend(episodes([3]))
    rb.query(traj.length > 0)[0].data.apply_(torch.zeros_like)
    assert serials(rb) == [0, 1, 2]


@both_libraries
def test_export_orders_interleaved_episodes(lib):
    class Serials:
        def to_external(self, dataset):
            return [int(dataset[place]["serial"]) for place in range(len(dataset))]

    rb = buffer(lib=lib)
    assert rb.export(Serials()) == []
    rb.extend(rows(0, 4, episode=torch.tensor([0, 1, 0, 1]), step=torch.tensor([1, 0, 0, 1])))
    assert rb.export(Serials()) == [0, 1, 2, 3]
    assert rb.export(Serials(), trajectory_key="episode", step_key="step") == [2, 0, 1, 3]
    with pytest.raises(ValueError, match="together"):
        rb.export(Serials(), trajectory_key="episode")


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "ListStorage"])
def test_a_storage_feeds_a_data_loader(kind):
    dataset = buffer(fill=5, kind=kind).storage.as_dataset()
    loader = DataLoader(dataset, batch_size=2, collate_fn=tensordict_collate)
    assert [serials(batch) for batch in loader] == [[0, 1], [2, 3], [4]]
    with pytest.raises(RuntimeError, match="flat"):
        tensorreplay.LazyTensorStorage(4, ndim=2).as_dataset()


def test_lasting_workers_see_later_writes():
    rb = buffer(fill=2)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(rb.storage.as_dataset(), 4, collate_fn=tensordict_collate, **options)
    assert [serials(batch) for batch in loader] == [[0, 1]]
    rb.extend(rows(2, 4))
    assert [serials(batch) for batch in loader] == [[0, 1, 2, 3]]


@both_libraries
@pytest.mark.parametrize("ndim", [1, 2])
def test_subclasses_that_use_torchrls_helpers(lib, ndim):
    class EveryOther(lib.RoundRobinWriter):
        def extend(self, data):
            room = self._storage._max_size_along_dim0(batched_data=data)
            index = torch.arange(self._cursor, self._cursor + len(data[::2])) % room
            self._storage.set(index, data[::2])
            self._cursor = (int(index[-1]) + 1) % room
            self._write_count += len(index)
            index = self._replicate_index(index)
            self._mark_update_entities(index)
            return index

    class Counting(lib.RandomSampler):
        def sample(self, storage, batch_size):
            return storage._rand_given_ndim(batch_size), {"full": storage._is_full}

    class Clipping(lib.ReplayBuffer):
        def extend(self, data):
            return super().extend(TensorDict(x=data["x"].clamp(max=4), batch_size=data.shape))

    storage = lib.LazyTensorStorage(4 * ndim, ndim=ndim)
    rb = Clipping(storage=storage, writer=EveryOther(), sampler=Counting())
    shape = (2, 8)[2 - ndim :]
    index = rb.extend(TensorDict(x=torch.arange(8).expand(shape), batch_size=shape))
    assert index.shape == ((4,), (8, 2))[ndim - 1] and rb.write_count == 4
    batch, info = rb.sample(50, return_info=True)
    assert set(batch["x"].tolist()) == {0, 2, 4} and info["full"] and storage._len == 4 * ndim
