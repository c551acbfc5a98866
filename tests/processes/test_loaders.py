"""What forks and loader workers see of buffers that nobody asked to share."""

import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch.utils.data import DataLoader

import tensorreplay as tr
from tests.processes.test_dataset import batches, buffer, rows_of
from tests.processes.workers import FORK, run


def rows(start, stop, note=str):
    made = [
        TensorDict(x=torch.tensor(x)).set_non_tensor("note", note(x)) for x in range(start, stop)
    ]
    return torch.stack(made)


def noted(storage=tr.LazyMemmapStorage, note=str, **options):
    rb = tr.TensorDictReplayBuffer(storage=storage(8), batch_size=4, **options)
    rb.extend(rows(0, 8, note))
    return rb


def is_whole(batch):
    return [int(complex(note).real) for note in batch["note"]] == batch["x"].tolist()


def loader(dataset, workers=1, context="fork", **options):
    options |= {"multiprocessing_context": context, "timeout": 100} if workers else {}
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_needs_no_collate_function_for_tensordicts(workers):
    rb = noted(tr.LazyTensorStorage)
    found = list(loader(rb.as_dataset(num_batches=3), workers))
    assert len(found) == 3 and all(map(is_whole, found))
    assert rb.shared == bool(workers)


def test_workers_return_a_local_tensorclass():
    @tensorclass
    class Step:
        x: torch.Tensor

    rb = tr.ReplayBuffer(storage=tr.LazyMemmapStorage(8), batch_size=2)
    dataset = rb.as_dataset(num_batches=1)
    assert run(FORK, (len, rb)) == [0]
    rb.extend(Step(x=torch.ones(4), batch_size=[4]))
    (batch,) = loader(dataset)
    assert type(batch) is Step and batch.x.tolist() == [1, 1]


@pytest.mark.parametrize("note", [str, complex])
def test_a_worker_sees_whole_rows_or_is_refused(note):
    rb = noted(note=note)
    for start in (8, 16):
        found = iter(loader(rb.as_dataset(num_batches=10)))
        assert is_whole(next(found))
        rb.extend(rows(start, start + 6, complex))
        with pytest.raises(RuntimeError, match=r"stopped sharing|no longer whole"):
            for batch in found:
                assert is_whole(batch)
        del found
    assert is_whole(rb[:]) and rb.write_count == 20


def test_a_child_cannot_change_files_that_are_not_shared():
    rb = noted(note=complex)

    def child():
        assert rb.remove([0]) == 1 and is_whole(rb.sample())
        for write in (lambda: rb.add(rows(9, 10, complex)[0]), rb.empty):
            with pytest.raises(RuntimeError, match="may write"):
                write()

    assert run(FORK, (child,)) == [0]
    assert rb["x"].tolist() == list(range(8))


def test_two_copies_do_not_take_one_folder(tmp_path):
    rb = tr.ReplayBuffer(storage=tr.LazyMemmapStorage(8, scratch_dir=tmp_path, existsok=True))
    written = FORK.Event()

    def child():
        assert written.wait(60)
        with pytest.raises(RuntimeError, match="same folder"):
            rb.extend(torch.zeros(2))

    process = FORK.Process(target=child)
    process.start()
    rb.extend(torch.ones(2))
    written.set()
    process.join()
    assert process.exitcode == 0 and rb[:].tolist() == [1, 1]


CHANGES = {
    "extend": lambda rb: rb.extend(rows(8, 10, complex)),
    "assign": lambda rb: rb.__setitem__(slice(2), rows(8, 10, complex)),
    "edit": lambda rb: rb.update_(rows(8, 16, complex), keys_to_update=["x", "note"]),
    "route": lambda rb: tr.ReplayBufferEnsemble(rb, routing_key="to").extend(
        rows(8, 10, complex).set("to", torch.zeros(2, dtype=torch.int64))
    ),
}


@pytest.mark.filterwarnings("ignore:This write brings")
@pytest.mark.parametrize("change", CHANGES)
def test_a_fork_makes_no_buffer_refuse_objects(change):
    rb = noted(sampler=tr.PrioritizedSampler(8, 1.0, 1.0))
    rb.update_priority(torch.arange(8), torch.eye(8)[7] + 1e-9)
    assert run(FORK, (int,)) == [0] and rb.shared
    CHANGES[change](rb)
    assert not rb.shared and rb["x"][0] == 8 and is_whole(rb[:]) and is_whole(rb.sample())


def test_a_buffer_that_was_asked_to_share_goes_on_doing_so():
    rb = noted()
    assert run(FORK, (int,)) == [0]
    with pytest.raises(TypeError, match="cannot be shared"):
        rb.share().extend(rows(8, 10, complex))
    assert rb.shared


def test_a_loader_leaves_storages_and_members_free_to_change():
    rb = tr.ReplayBufferEnsemble(noted(tr.LazyTensorStorage), batch_size=4)
    assert len(list(loader(rb.as_dataset(num_batches=1)))) == 1
    rb.add_member(noted(tr.ListStorage))
    rb[0].set_storage(tr.ListStorage(4))
    assert not rb.shared and not rb[0].shared


@pytest.mark.parametrize("sampler", [tr.SamplerWithoutReplacement, tr.RandomSampler])
def test_a_seed_repeats_passes_that_differ_from_each_other(sampler):
    def passes(context):
        dataset = tr.ReplayBufferDataset(buffer(sampler=sampler()), seed=3, num_batches=13)
        lasting = loader(dataset, 2, persistent_workers=True)
        found = [batches(dataset, 0), batches(dataset, 1, context)]
        return [*found, *([batch.tolist() for batch in lasting] for _ in range(2))]

    found = passes("fork")
    assert len(set(map(str, found))) == 4
    assert found == passes("fork" if sampler is tr.RandomSampler else "spawn")
    assert sampler is tr.RandomSampler or all(sorted(rows_of(e)) == [*range(50)] for e in found)


def test_loaders_that_start_together_each_get_a_whole_epoch():
    dataset = buffer(sampler=tr.SamplerWithoutReplacement()).as_dataset()
    started = [iter(loader(dataset, 2)) for _ in range(2)]
    first, second = (torch.cat(list(each)).tolist() for each in started)
    assert first != second and sorted(first) == sorted(second) == list(range(50))


def test_ranks_that_inherit_a_dataset_count_their_own_passes():
    dataset = buffer(sampler=tr.SamplerWithoutReplacement()).as_dataset()
    ours, theirs = FORK.Pipe()
    for _ in range(2):
        assert run(FORK, (lambda: theirs.send(batches(dataset, 0)),)) == [0]
    assert ours.recv() == ours.recv()


def refuses_writes(batch):
    member = torch.utils.data.get_worker_info().dataset.replay_buffer[0]
    with pytest.raises(tr.CheckpointError, match="read-only"):
        member.empty()
    return batch


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_mapped_member_is_shared_without_its_rows(tmp_path, context):
    def wide(start):
        return rows(start, start + 8).set("wide", torch.ones(8, 1 << 16))

    saved = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8))
    saved.extend(wide(0))
    saved.dumps(tmp_path)
    mapped = tr.load(tmp_path, mmap=True)
    address = mapped[:]["wide"].data_ptr()
    live = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8), shared=True)
    live.extend(wide(8))
    rb = tr.ReplayBufferEnsemble(mapped, live, mix="exact", batch_size=8, shared=True)
    assert mapped.shared and mapped[:]["wide"].data_ptr() == address
    assert run(FORK, (mapped.remove, slice(7))) == [0]
    for batch in loader(rb.as_dataset(num_batches=2), 1, context, collate_fn=refuses_writes):
        assert is_whole(batch) and batch["wide"].all() and batch["x"].min() == 7


@pytest.mark.filterwarnings("ignore:This write brings")
@pytest.mark.parametrize("packing", [{"deduplicate": {"x": 3}}, {"compress": "x"}])
def test_packed_rows_are_lent_taken_back_and_mapped(tmp_path, packing):
    frames = torch.arange(20.0).unfold(0, 3, 1)
    steps = TensorDict(x=frames[:-1], next={"x": frames[1:]}, batch_size=[17])
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyMemmapStorage(8, **packing), batch_size=16)
    rb.extend(steps[:6])
    rb.dumps(tmp_path)
    for each, context in ((rb, "fork"), (tr.load(tmp_path, mmap=True), "spawn")):
        (batch,) = loader(each.as_dataset(num_batches=1), 1, context)
        assert each.shared and torch.equal(batch["x"], frames[batch["index"]])
    rb.extend(steps[6:].set_non_tensor("note", 1j))
    assert not rb.shared and torch.equal(rb.latest(8)["x"], frames[9:-1])
