"""No input reaches a kernel with a bad address or size, and no call spoils a later one."""

import os
import threading

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.checkpoint.kinds import KINDS


def rows(start, stop):
    return TensorDict(x=torch.arange(start, stop), batch_size=[stop - start])


def filled(count=64, capacity=64, **options):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(capacity), **options)
    rb.extend(rows(0, count))
    return rb


@pytest.mark.parametrize("move", ["share_memory_", "replace"])
@pytest.mark.parametrize("how", ["state_dict", "folder", "refused"])
def test_adopted_data_is_followed_after_a_load(how, move, tmp_path):
    data = TensorDict(x=torch.ones(50_000, 64), batch_size=[50_000])
    rb = tr.ReplayBuffer(storage=tr.TensorStorage(data))
    if how == "state_dict":
        rb.load_state_dict(rb.state_dict())
    elif how == "folder":
        rb.dumps(tmp_path)
        rb.loads(tmp_path)
    else:
        with pytest.raises(tr.CheckpointError):
            rb.load_state_dict(KINDS["prioritized"].used().state_dict())
    data.share_memory_() if move == "share_memory_" else data.set("x", data["x"].clone())
    data["x"].fill_(2)
    assert (rb.sample(256)["x"] == 2).all()


def test_a_load_reaches_adopted_data_that_has_moved():
    data = TensorDict(x=torch.ones(50_000), batch_size=[50_000])
    rb = tr.ReplayBuffer(storage=tr.TensorStorage(data))
    saved = rb.state_dict()
    data.share_memory_()["x"].zero_()
    rb.load_state_dict(saved)
    assert data["x"].all() and rb.sample(9)["x"].all()


def zero_tensor(*shape):
    x = torch.randn(*shape, requires_grad=True)
    return torch.autograd.grad(torch.sgn(x).sum(), x)[0]


@pytest.mark.parametrize("options", [{}, {"compress": "x"}, {"dtypes": {"x": torch.float16}}])
def test_a_zero_tensor_is_written_as_zeros(options):
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(8, **options))
    rb.extend(TensorDict(x=zero_tensor(2, 3), batch_size=[2]))
    rb.extend(TensorDict(x=torch.ones(3, 3), batch_size=[3]))
    rb.add(TensorDict(x=zero_tensor(3)))
    rb[torch.tensor([2])] = TensorDict(x=zero_tensor(1, 3), batch_size=[1])
    rb.set_at_("x", zero_tensor(1, 3), torch.tensor([3]))
    assert rb[:]["x"].sum(1).tolist() == [0, 0, 0, 0, 3, 0]


def test_a_zero_tensor_as_priorities():
    rb = filled(4, sampler=tr.PrioritizedSampler(64, 1, 1))
    rb.update_priority(torch.arange(2), zero_tensor(2))
    assert rb.sampler.priorities.tolist() == [0, 0, 1, 1]


def test_freed_tensors_are_refused():
    rb, freed = filled(8), rows(0, 4)
    out = rb.sample(4)
    for each in (freed, out):
        each["x"] = each["x"].clone()
        each["x"].untyped_storage().resize_(0)
    for call in (lambda: rb.extend(freed), lambda: rb.sample(4, out=out)):
        with pytest.raises(tr.SchemaError, match="no memory"):
            call()
    assert rb["x"].tolist() == list(range(8))


@pytest.mark.parametrize("transform", [None, lambda batch: batch])
@pytest.mark.parametrize("where", [slice(32), slice(0, 64, 2)])
def test_an_out_that_overlaps_stored_rows_is_refused(where, transform):
    rb = filled(transform=transform)
    with pytest.raises(tr.SchemaError, match="stored rows"):
        rb.sample(32, out=rb.storage[where])
    assert rb["x"].tolist() == list(range(64))


def test_an_out_that_overlaps_a_members_rows_is_refused():
    ensemble = tr.ReplayBufferEnsemble(filled(), filled(), mix="exact")
    out = ensemble.sample(8).set("x", ensemble[1]["x"][:8])
    with pytest.raises(tr.SchemaError, match="stored rows"):
        ensemble.sample(8, out=out)
    assert ensemble[1]["x"].tolist() == list(range(64))


@pytest.mark.parametrize("size", [50, 200])
def test_max_size_is_fixed_by_the_first_write(size):
    rb = filled(90, 100)
    with pytest.raises(ValueError, match="max_size is fixed"):
        rb.storage.max_size = size
    early = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(100))
    early.storage.max_size = size
    early.extend(rows(0, 150))
    assert (len(early), rb.storage.max_size) == (min(size, 150), 100)
    assert early["x"].max() == 149


@pytest.mark.parametrize("name", KINDS)
def test_first_calls_in_inference_mode_spoil_no_later_one(name, tmp_path):
    kind, found = KINDS[name], []
    for inference in (False, True):
        torch.manual_seed(0)
        rb = kind.make()
        with torch.inference_mode(inference):
            batches = kind.play(rb, 0, 2)
            rb.dumps(tmp_path)
        batches += kind.play(rb, 2, 4)
        with torch.inference_mode(inference):
            loaded = tr.load(tmp_path, **kind.code)
            rb.loads(tmp_path)
        found.append([batches, kind.play(rb, 2, 5), kind.play(loaded, 2, 5), kind.held(rb)])
    assert found[0] == found[1]


def test_rows_written_in_inference_mode_can_be_edited():
    rb = tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(8))
    with torch.inference_mode():
        rb.extend(TensorDict(x=torch.zeros(4), td_error=torch.ones(4), batch_size=[4]))
        rb.sample(2)
    rb.set_("x", torch.ones(4))
    rb["x"].add_(1)
    rb.sampler.alpha = 0.5
    weight = torch.ones((), requires_grad=True)
    (rb.sample(3)["x"] * weight).sum().backward()
    assert weight.grad == 6


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_never_sees_half_a_write():
    batches = [TensorDict(dict.fromkeys("ab", torch.full((256, 1024), v)), [256]) for v in (0, 1)]
    rb, stop = tr.ReplayBuffer(storage=tr.LazyTensorStorage(256)), threading.Event()
    rb.extend(batches[0])

    def write():
        while not stop.is_set():
            rb.extend(batches[1]), rb.extend(batches[0])

    thread, torn = threading.Thread(target=write), 0
    thread.start()
    for _ in range(25):
        if not (child := os.fork()):
            a, b = (rb[key].numpy() for key in "ab")
            os._exit(int(a.min() != a.max() or (a != b).any()))
        torn += os.waitpid(child, 0)[1]
    stop.set()
    thread.join()
    assert not torn


def test_a_subclass_may_use_everyday_names_for_its_own_state():
    names = ["lock", "columns", "shared", "gather", "column", "prepare", "index", "rows", "parts"]
    names += ["stream", "mass", "traits", "port", "priorities_", "data", "length", "cursor"]

    def cluttered(kind, *args):
        part = type("Mine", (kind,), {})(*args)
        for name in names:
            setattr(part, name, "mine")
        return part

    storage, writer = cluttered(tr.LazyTensorStorage, 8), cluttered(tr.RoundRobinWriter)
    sampler = cluttered(tr.PrioritizedSampler, 8, 1, 1, 0)
    rb = tr.TensorDictReplayBuffer(storage=storage, sampler=sampler, writer=writer)
    rb.update_priority(rb.extend(rows(0, 3)), [0.0, 1.0, 0.0])
    rb.load_state_dict(rb.state_dict())
    assert rb.sample(4)["x"].tolist() == [1] * 4
