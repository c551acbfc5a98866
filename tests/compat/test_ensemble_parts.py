"""An ensemble's parts on their own, and its transforms across processes, beside TorchRL's."""

import multiprocessing

import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import tensorreplay as tr
from tests.compat.test_buffers import Hoarder, Tally

both = pytest.mark.parametrize("lib", [tr, torchrl.data], ids=["ours", "theirs"])
DONE = ("next", "done")


def rows(count, first=0):
    done = torch.zeros(count, 1, dtype=torch.bool)
    return TensorDict(
        {"x": first + torch.arange(count), "env": torch.zeros(count).long(), DONE: done}, [count]
    )


def member(lib, count=4, ndim=1, **options):
    writer = lib.TensorDictRoundRobinWriter(track_generations=True)
    storage = lib.LazyTensorStorage(8, ndim=ndim)
    rb = lib.TensorDictReplayBuffer(storage=storage, writer=writer, **options)
    if count:
        rb.extend(rows(count) if ndim == 1 else rows(count).view(2, -1))
    return rb


def at(ids, index):
    return TensorDict(
        buffer_ids=torch.tensor(ids), index=torch.tensor(index), batch_size=[len(ids)]
    )


@both
def test_writers_take_their_storages_from_an_ensemble_of_them(lib):
    writers = lib.WriterEnsemble(lib.RoundRobinWriter(), lib.RoundRobinWriter())
    storages = lib.StorageEnsemble(lib.LazyTensorStorage(8), lib.LazyTensorStorage(8))
    with pytest.raises(TypeError, match="StorageEnsemble"):
        writers.register_storage(storages[0])
    with pytest.raises(ValueError, match=r"storages|members"):
        writers.register_storage(storages[:1])
    writers.register_storage(storages)
    writers[1].extend(rows(3))
    assert (len(storages[0]), len(storages[1]), writers._write_count) == (0, 3, 3)
    writers._empty()
    assert writers._write_count == 0
    assert type(storages.checkpointer).__name__ == "StorageEnsembleCheckpointer"
    with pytest.raises(NotImplementedError, match="member storages"):
        storages.as_dataset()


@both
def test_generations_go_by_member(lib):
    rb = lib.ReplayBufferEnsemble(member(lib), member(lib))
    rb[1].extend(rows(6))
    assert rb.writer.generations_of(at([1, 0, 1, 0], [1, 1, 2, 7])).tolist() == [1, 0, 0, -1]
    assert rb.writer.generations_of(at([1, 0], [[1, 2], [0, 7]])).tolist() == [[1, 0], [0, -1]]
    with pytest.raises(TypeError):
        rb.writer.generations_of(torch.arange(2))
    with pytest.raises(ValueError, match="must lie in"):
        rb.writer.generations_of(at([2], [0]))


@pytest.mark.parametrize("ndim", [1, 2])
def test_generations_are_a_samples_own_whoever_the_members_are(ndim):
    inner = tr.ReplayBufferEnsemble(member(tr, 11), member(tr, 3), mix="exact")
    rb = tr.ReplayBufferEnsemble(member(tr), inner, member(tr, 6, ndim), mix="exact")
    rb[2].extend(rows(4).view(2, 2) if ndim == 2 else rows(4))
    rb.remove_member(0)
    sample = rb.sample(64)
    assert sample["index_generation"].unique().tolist() == [0, 1]
    assert torch.equal(rb.writer.generations_of(sample["index"]), sample["index_generation"])


@both
def test_samplers_speak_for_their_members(lib):
    assert not lib.SamplerEnsemble(lib.RandomSampler()).requires_shared_state
    samplers = lib.SamplerEnsemble(lib.SamplerWithoutReplacement(), sample_from_all=True)
    assert samplers.requires_shared_state
    storages = lib.StorageEnsemble(member(lib).storage)
    samplers.sample(storages, 3)
    samplers._empty()
    assert samplers.sample(storages, 3)[0]["index"].shape == (1, 3)


@pytest.mark.parametrize("mixing", [{"mix": "exact"}, {"schedule": [(0, [1]), (9, [2])]}])
def test_a_mix_that_remembers_needs_shared_state(mixing):
    assert tr.SamplerEnsemble(tr.RandomSampler(), **mixing).requires_shared_state


@both
def test_a_bare_index_is_harmless_without_priorities(lib):
    with pytest.warns(UserWarning, match="update_priority"):
        lib.ReplayBufferEnsemble(member(lib)).update_priority(torch.arange(2), torch.ones(2))


@both
@pytest.mark.parametrize("kind", ["SliceSampler", "StreamingSliceSampler"])
def test_a_stream_with_one_id_can_be_ended(lib, kind):
    sampler = getattr(lib, kind)(slice_len=2, end_key=DONE, traj_key="env")
    rb = lib.ReplayBufferEnsemble(member(lib, 3, sampler=sampler))
    rb.end_streams()
    assert rb[0][:][DONE].flatten().tolist() == [False, False, True]
    rb[0].extend(rows(3, first=10))
    if lib is tr:  # TorchRL's slices go by the id alone, and so across the end.
        assert (rb[0].sample(200)["x"].view(-1, 2).diff() == 1).all()
    rb[0].extend(rows(1).set("env", torch.ones(1).long()))
    with pytest.raises(RuntimeError, match="same trajectory id"):
        rb.end_streams()
    assert rb[0][:][DONE].sum() == 1


@both
def test_a_stray_argument_for_a_dataset_is_a_value_error(lib):
    with pytest.raises(ValueError, match="only forwarded when") as caught:
        lib.OfflineToOnlineReplayBuffer(member(lib), online_capacity=4, batchsize=2)
    assert lib is not tr or isinstance(caught.value, TypeError)


def ensemble(*members, **options):
    return tr.ReplayBufferEnsemble(*members or [member(tr)], routing_key="env", **options)


WAYS = {
    "given": lambda t: ensemble(transform=t, shared=True),
    "then shared": lambda t: ensemble(transform=t).share(),
    "for a member": lambda t: ensemble(transforms=[t]).share(),
    "the member's own": lambda t: ensemble(member(tr, 0, transform=t)).share(),
    "nested": lambda t: ensemble(ensemble(transforms=[t])).share(),
    "appended": lambda t: ensemble(shared=True).append_transform(t),
    "appended to a member": lambda t: (rb := ensemble(shared=True), rb[0].append_transform(t))[0],
    "over a shared member": lambda t: ensemble(member(tr, shared=True), transform=t).share(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_transforms_state_is_shared_or_refused(way):
    with pytest.raises(RuntimeError, match="share_memory_"):
        WAYS[way](Hoarder())
    rb = WAYS[way](tally := Tally())
    worker = multiprocessing.get_context("fork").Process(target=rb.extend, args=(rows(3),))
    worker.start()
    worker.join(30)
    assert (worker.exitcode, tally.count) == (0, 3)
