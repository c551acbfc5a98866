"""The same programs on TorchRL's ensemble and on ours."""

import pytest
import torch
import torchrl.data
from tensordict import LazyStackedTensorDict
from torchrl.data.replay_buffers.offline_to_online import prefill_replay_buffer

import tensorreplay
from tests.ensemble.members import episodic, ids_of, member
from tests.helpers import assert_frequencies, assert_same, buffer, numbered, row, rows

LIBRARIES = (tensorreplay, torchrl.data)


def both(program):
    return [program(lib) for lib in LIBRARIES]


def ordered(lib, position, **options):
    sampler = lib.SamplerWithoutReplacement(shuffle=False)
    return member(position, size=6, lib=lib, sampler=sampler, **options)


def tracking(lib, capacity=4):
    return buffer(capacity, lib=lib, writer=lib.TensorDictRoundRobinWriter(track_generations=True))


def assert_equal(ours, theirs):
    if isinstance(ours, LazyStackedTensorDict):
        for pair in zip(ours.unbind(0), theirs.unbind(0), strict=True):
            assert_same(*pair, ignore=())
    else:
        assert_same(ours, theirs, ignore=())


@pytest.mark.parametrize("extra", [None, {"a": (2,)}], ids=["like", "unlike"])
def test_samples_and_their_info(extra):
    def program(lib):
        double = ordered(lib, 1, extra=extra, transform=lambda td: td.set("obs", td["obs"] * 2))
        rb = lib.ReplayBufferEnsemble(ordered(lib, 0), double, sample_from_all=True, batch_size=6)
        return rb.sample(), *rb.sample(return_info=True)

    for pair in zip(*both(program), strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize(
    "index",
    [(1, 2), (1, slice(1, 3)), ([2, 0], [1, 4]), (slice(None), slice(2)), (torch.tensor([1]), [0])],
    ids=str,
)
def test_indexing(index):
    def program(lib):
        return lib.ReplayBufferEnsemble(*(member(i, lib=lib) for i in range(3)))[index]

    assert_same(*both(program))


def test_routing_key():
    def program(lib):
        rb = lib.ReplayBufferEnsemble(*(tracking(lib) for _ in range(3)), routing_key=("to", "id"))
        ids = torch.tensor([[2, 0, 2, 2], [2, 2, 0, 2]])[..., None]
        written = rb.extend(numbered(torch.arange(8).view(2, 4), to={"id": ids}))
        added = rb.add(row(9, to={"id": torch.tensor([1])}))
        return rb.stats(), rb.write_count, written, added, *(rb[i][:] for i in range(3))

    ours, theirs = both(program)
    assert ours[:2] == theirs[:2]
    for pair in zip(ours[2:], theirs[2:], strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize(("dim", "shape"), [(0, (2, 3)), (1, (3, 2)), (-2, (2, 2, 2)), (0, (2,))])
def test_routing_dim(dim, shape):
    def program(lib):
        rb = lib.ReplayBufferEnsemble(buffer(lib=lib), buffer(lib=lib), routing_dim=dim)
        written = rb.extend(numbered(torch.arange(torch.Size(shape).numel()).view(shape)))
        return written, rb[0][:], rb[1][:]

    for pair in zip(*both(program), strict=True):
        assert_equal(*pair)


def test_conditional_updates():
    def program(lib):
        rb = lib.ReplayBufferEnsemble(tracking(lib, 2), tracking(lib, 2), routing_key="to")
        written = rb.extend(rows(0, 4, to=torch.tensor([0, 1, 0, 1])))
        rb.add(row(4, to=torch.tensor(1)))
        result = rb.update_if_present(
            index=written.select("buffer_ids", "index"),
            generation=written["index_generation"],
            patch={"serial": torch.arange(10, 14)},
        )
        return result.updated.tolist(), [rb[i][:]["serial"].tolist() for i in range(2)]

    ours, theirs = both(program)
    assert ours == theirs


@pytest.mark.parametrize("lib", LIBRARIES, ids=lambda lib: lib.__name__)
def test_sampleable_weighs_by_rows_and_by_slices(lib):
    plain = [member(0, size=2, lib=lib), buffer(lib=lib), member(2, size=6, lib=lib)]
    sliced = [
        episodic(i, lib.SliceSampler(slice_len=3, traj_key="episode"), length, lib=lib)
        for i, length in enumerate([3, 2, 5])
    ]
    for parts in (plain, sliced):
        rb = lib.ReplayBufferEnsemble(*parts, p="sampleable", num_buffer_sampled=200)
        assert rb.can_sample(600)
        assert_frequencies(ids_of(rb.sample(600)).reshape(200, -1)[:, 0], [1, 0, 3])


def pair(lib, **options):
    return lib.ReplayBufferEnsemble(buffer(lib=lib), buffer(lib=lib), **options)


MISTAKES = {
    "unrouted": lambda lib: pair(lib).extend(rows(0, 2)),
    "both routings": lambda lib: pair(lib, routing_key="to", routing_dim=0),
    "routing_dim not an int": lambda lib: pair(lib, routing_dim="0"),
    "wrong size": lambda lib: pair(lib, routing_dim=0).extend(rows(0, 3)),
    "add along a dimension": lambda lib: pair(lib, routing_dim=0).add(row(0)),
    "unknown id": lambda lib: pair(lib, routing_key="serial").extend(rows(0, 3)),
    "several ids": lambda lib: pair(lib, routing_key="obs").extend(rows(0, 2)),
    "float ids": lambda lib: pair(lib, routing_key="to").extend(rows(0, 2, to=torch.zeros(2))),
    "not a TensorDict": lambda lib: pair(lib, routing_key="to").extend(torch.zeros(2)),
    "nobody sampleable": lambda lib: pair(lib, p="sampleable").sample(2),
    "unknown rule": lambda lib: pair(lib, p="any"),
    "p with all": lambda lib: pair(lib, p=[1, 1], sample_from_all=True),
    "indivisible": lambda lib: pair(lib).sample(3),
    "no such member": lambda lib: pair(lib)[2],
    "no online size": lambda lib: lib.OfflineToOnlineReplayBuffer(member(0, lib=lib)),
    "two online sizes": lambda lib: mixed(lib, online_storage=lib.LazyTensorStorage(4)),
    "all offline": lambda lib: mixed(lib, offline_fraction=1.0),
    "stray option": lambda lib: mixed(lib, split_trajs=True),
    "no batch size": lambda lib: mixed(lib).sample(),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_raise_the_same_class(mistake):
    with pytest.raises((ValueError, TypeError, RuntimeError, IndexError)) as theirs:
        MISTAKES[mistake](torchrl.data)
    with pytest.raises(theirs.type):
        MISTAKES[mistake](tensorreplay)


def plain(lib, data):
    rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(64))
    rb.extend(data)
    return rb


def mixed(lib, **options):
    return lib.OfflineToOnlineReplayBuffer(plain(lib, rows(0, 5)), online_capacity=4, **options)


@pytest.mark.parametrize("fraction", [0.5, 0.25, 0.3, 0.7, 0.01, 0.99])
def test_offline_to_online(fraction):
    def program(lib):
        rb = mixed(lib, offline_fraction=fraction, batch_size=10)

        def layouts():
            return [(rb.sample(size)["serial"] >= 100).tolist() for size in (None, 1, 2, 5, 5, 15)]

        seen = [len(rb), layouts(), rb.extend(rows(100, 103)).tolist(), len(rb), layouts()]
        for step in (0, 3, 5, 10, 12):
            rb.anneal(step, 10)
            seen += [rb.offline_fraction, layouts(), repr(rb)]
        rb.online_buffer.empty()
        return [*seen, layouts(), len(rb.offline_buffer)]

    ours, theirs = both(program)
    assert ours == theirs


@pytest.mark.parametrize("options", [{}, {"n_samples": 7}, {"n_samples": 99}, {"n_samples": 0}])
def test_prefill(options):
    for lib, prefill in zip(
        LIBRARIES, (tensorreplay.prefill_replay_buffer, prefill_replay_buffer), strict=True
    ):
        rb = plain(lib, rows(500, 501))
        assert prefill(rb, plain(lib, rows(0, 20)), chunk_size=3, **options) is rb
        assert len(rb) == 1 + min(20, options.get("n_samples", 20))
        assert set(rb[:]["serial"].tolist()) <= {500, *range(20)}


def test_a_torchrl_buffer_as_the_offline_dataset():
    theirs = member(0, lib=torchrl.data)
    rb = tensorreplay.OfflineToOnlineReplayBuffer(theirs, online_capacity=4)
    rb.extend(rows(100, 102))
    assert rb.offline_buffer is theirs
    assert (rb.sample(4)["serial"] // 100).tolist() == [0, 0, 1, 1]
    assert len(tensorreplay.prefill_replay_buffer(buffer(), theirs)) == 5
