"""A buffer on a device is saved, described, and handed to threads and processes."""

import copy
import multiprocessing
import os
import pickle
import warnings

import pytest
import torch

import tensorreplay as tr
from tensorreplay.cli import main
from tests.devices.test_rows import rows, same

ABSENT = "cuda:99"


def host_buffer(**options):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8), **options)
    rb.extend(rows(8))
    return rb


def test_leaves_from_to_device_are_tensors_of_their_own(accelerator):
    data = rows(4, extra=True)
    with accelerator.counting() as counts:
        moved = tr.ToDevice(accelerator.device)(data)
    assert (counts.copies, counts.waits, counts.pageable) == (1, 0, []) and same(moved, data)
    assert all(leaf.untyped_storage().nbytes() == leaf.nbytes for leaf in moved.values(True, True))
    weight = torch.ones(3, device=accelerator.device, requires_grad=True)
    loss = (moved["obs"] * weight).sum()
    moved["next", "obs"].clamp_(-1, 1)
    loss.backward()


def test_an_edit_of_one_of_many_batches_spoils_no_graph_over_another():
    first, second = host_buffer().sample_many(2, 4)
    loss = (first["obs"] * torch.ones(3, requires_grad=True)).sum()
    second["obs"].clamp_(-1, 1)
    loss.backward()


@pytest.mark.parametrize("pinned", [False, True])
def test_jagged_and_text_leaves_are_sent_and_pinned(accelerator, pinned):
    options = {"pin_memory": True} if pinned else {"transform": tr.ToDevice(accelerator.device)}
    storage = tr.LazyTensorStorage(4, ragged={"ids": 64, "logp": 64})
    rb = tr.TensorDictReplayBuffer(storage=storage, **options)
    for n in range(4):
        rb.add({"ids": [n] * n or torch.zeros(0).long(), "logp": torch.ones(n), "task": f"t{n}"})
    with accelerator.counting() as counts:
        batch = rb.sample(6)
    assert (counts.copies, counts.waits) == (0 if pinned else 1, 0), counts
    drawn, values = batch["index"].tolist(), batch["ids"].values()
    assert values.is_pinned() if pinned else values.device == accelerator.device
    assert values.tolist() == [n for n in drawn for _ in range(n)]
    assert batch["ids"].offsets() is batch["logp"].offsets()
    assert list(batch["task"]) == [f"t{n}" for n in drawn]


def test_metadata_rides_in_the_one_copy_and_follows_later_transforms(accelerator):
    sampler = tr.PrioritizedSampler(8, 0.7, 0.5)
    rb = host_buffer(transform=tr.ToDevice(accelerator.device), sampler=sampler)
    with accelerator.counting() as counts:
        batch = rb.sample(6)
    assert (counts.copies, counts.waits) == (1, 0) and counts.launches <= 3, counts
    rb.append_transform(lambda batch: batch.set("twice", batch["obs"] * 2))
    with accelerator.counting() as counts:
        rb.sample(6)
    assert not counts.waits and counts.launches <= 7, counts
    rb.update_priority(torch.arange(8), torch.arange(1.0, 9))
    rb.append_transform(lambda batch: batch.apply_(lambda leaf: leaf.flip(0)))
    batch = rb.sample(16)
    assert (
        batch["index"].argmax()
        in batch["priority_weight"].eq(batch["priority_weight"].min()).nonzero()
    )


@pytest.mark.parametrize("on_device", [False, True])
def test_prefetching_keeps_to_the_learners_streams(accelerator, on_device):
    if accelerator.device.type == "mps":
        pytest.skip("it has one stream")
    device, seen = accelerator.device, set()

    def doubled(batch):
        seen.add(torch.accelerator.current_stream())
        return batch.set("twice", batch["obs"] * 2)

    storage = tr.LazyTensorStorage(8, device=device if on_device else "cpu")
    rb = tr.TensorDictReplayBuffer(storage=storage, prefetch=2, batch_size=4)
    rb.append_transform(tr.ToDevice(device)).append_transform(doubled)
    first, second = torch.Stream(device), torch.Stream(device)
    with accelerator.counting() as counts:
        for stream, before in ((first, second), (second, first)):
            stream.wait_stream(before)
            with stream:
                for _ in range(4):
                    rb.extend(rows(3))
                    batch = rb.sample()
                    assert torch.equal(batch["twice"], batch["obs"] * 2)
        rb.state_dict()
    assert seen == {first, second} and not counts.races, counts.races


STORAGES = {
    "adopted": lambda data, device: tr.TensorStorage(data.to(device)),
    "moved": lambda data, device: tr.TensorStorage(data, device=device),
    "auto": lambda data, device: tr.LazyTensorStorage(8, device="auto"),
    "lazy": lambda data, device: tr.LazyTensorStorage(8, device=device),
}


@pytest.mark.parametrize("kind", STORAGES)
@pytest.mark.parametrize("joined", [False, True])
def test_a_buffer_comes_back_on_its_device_and_resumes(accelerator, kind, joined, tmp_path):
    device = accelerator.device

    def make():
        storage = STORAGES[kind](rows(8), device)
        rb = tr.TensorDictReplayBuffer(storage=storage, generator=torch.Generator().manual_seed(1))
        rb.extend(rows(8).to(device))
        return tr.ReplayBufferEnsemble(rb, sample_from_all=True) if joined else rb

    rb, into, from_state = make(), make(), make()
    rb.dumps(tmp_path)
    into.loads(tmp_path)
    from_state.load_state_dict(rb.state_dict())
    copies = [
        tr.load(tmp_path),
        into,
        from_state,
        copy.deepcopy(rb),
        pickle.loads(pickle.dumps(rb)),
    ]
    expected = rb.sample(16)
    for each in copies:
        sample = each.sample(16)
        assert sample["obs"].device == device and same(sample, expected.cpu())
    assert tr.load(tmp_path, max_size=4).sample(2)["obs"].device == device
    assert tr.load(tmp_path, device="cpu").sample(2)["obs"].is_cpu


def test_a_checkpoint_from_a_device_that_is_absent_shows_the_way_to_the_cpu(accelerator, tmp_path):
    name = str(accelerator.device)
    storage = tr.LazyTensorStorage(8, device=name)
    rb = tr.TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=storage, sampler_device=name if accelerator.has_float64 else None
    )
    rb.extend(data := rows(8))
    state = rb.state_dict()
    state["parts"] = state["parts"].replace(name, "xpu:0")
    host = tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(8))
    rb.dumps(tmp_path)
    for each in (host, rb):
        each.load_state_dict(state)
        assert same(each[:].exclude("index"), data)
    with accelerator.counting() as counts:
        assert tr.load(tmp_path, device="cpu").sample(4)["priority_weight"].is_cpu
    assert not (counts.launches or counts.copies), counts
    auto = tr.LazyTensorStorage(8, device="auto")
    with pytest.raises(tr.CheckpointError, match="device='cpu'"):
        tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=auto).load_state_dict(state)


def test_an_absent_device_can_be_described_until_the_first_write(tmp_path, capsys):
    assert tr.LazyTensorStorage(8, device="xpu").device == torch.device("xpu", 0)
    rb = tr.TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=tr.LazyTensorStorage(8, device=ABSENT), sampler_device=ABSENT
    )
    rb.dumps(tmp_path)
    assert not main(["inspect", str(tmp_path)])
    for each in (rb, pickle.loads(pickle.dumps(rb)), tr.load(tmp_path)):
        assert ABSENT in repr(each)
        with pytest.raises(RuntimeError, match=f"{ABSENT} cannot be used"):
            each.extend(rows(2))
        assert not len(each)
    tr.load(tmp_path, device="cpu").extend(rows(2))
    fed = host_buffer(transform=pickle.loads(pickle.dumps(tr.ToDevice(ABSENT))))
    with pytest.raises(RuntimeError, match=f"{ABSENT} cannot be used"):
        fed.sample(2)


class Unopened:
    """Pickles a buffer for a worker, which need not import torch to open it."""

    def __init__(self, rb):
        self.rb = rb

    def __reduce__(self):
        return len, (bytes(multiprocessing.reduction.ForkingPickler.dumps(self.rb)),)


@pytest.mark.parametrize("written", [False, True])
def test_a_spawned_worker_gets_no_private_copy_in_silence(accelerator, written):
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(8, device=accelerator.device))
    rb.extend(torch.zeros(4 * written))
    worker = multiprocessing.get_context("spawn").Process(target=int, args=(Unopened(rb),))
    with pytest.warns(UserWarning, match="own copy.*cannot be shared"):
        worker.start()
    worker.kill()
    worker.join()
    rb.extend(torch.ones(2))
    with pytest.raises(TypeError, match="cannot be shared"):
        tr.ReplayBuffer(storage=tr.LazyTensorStorage(8, device=accelerator.device), shared=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_nor_does_a_forked_one():
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(8, device="meta"))
    rb.extend(torch.zeros(2))
    rb.add(torch.zeros(()))

    def work():
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            rb.add(torch.zeros(()))
            rb.add(torch.zeros(()))
        os._exit(sum("own copy" in str(each.message) for each in heard))

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 1
