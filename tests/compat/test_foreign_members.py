"""TorchRL's own buffers and datasets as members of our ensemble."""

import pytest
import torch
import torchrl.data
from torchrl.data.datasets.common import BaseDatasetExperienceReplay

from tensorreplay import ReplayBufferEnsemble
from tests.helpers import buffer, every_storage, numbered, prioritized, rows, serials


def mixed(foreign, own=None):
    own = buffer(fill=4) if own is None else own
    return ReplayBufferEnsemble(own, foreign, sample_from_all=True)


@every_storage
def test_a_buffer_stays_live(kind):
    theirs = buffer(4, kind=kind, lib=torchrl.data)
    rb = mixed(theirs)
    assert not rb.can_sample(2)
    theirs.extend(rows(10, 12))
    written = rows(12, 14)
    rb[1].extend(written)
    assert len(theirs) == len(rb[1]) == rb[1].write_count == 4 and "index" not in written
    sample = rb.sample(200)
    assert set(serials(sample[1])) == {10, 11, 12, 13}
    assert torch.equal(sample[1]["index", "index"] + 10, sample[1]["serial"])
    assert serials(rb[[1], [0, 3]]) == [[10, 13]]
    theirs.append_transform(lambda batch: batch.set("late", batch["serial"]))
    assert "late" in rb.sample(2)[1]


def test_a_dataset_with_slices():
    class Demonstrations(BaseDatasetExperienceReplay):
        data_path = data_path_root = None

        def _is_downloaded(self):
            return True

    dataset = Demonstrations(
        storage=torchrl.data.TensorStorage(rows(0, 12, episode=torch.arange(12) // 4)),
        sampler=torchrl.data.SliceSampler(slice_len=2, traj_key="episode"),
        writer=torchrl.data.ImmutableDatasetWriter(),
    )
    rb = mixed(dataset)
    part = rb.sample(16)[1]
    assert (part["serial"].reshape(4, 2).diff() == 1).all()
    assert (part["episode"].reshape(4, 2).diff() == 0).all()
    with pytest.raises(RuntimeError, match="allow writing"):
        rb[1].extend(rows(0, 1))


def test_lanes():
    theirs = torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(12, ndim=2))
    theirs.extend(numbered(torch.arange(8).reshape(2, 4)))
    part = ReplayBufferEnsemble(theirs).sample(50)[0]
    time, lane = part["index", "index"].unbind(-1)
    assert torch.equal(part["serial"], lane * 4 + time)


def test_priorities_reach_it_unless_they_are_late():
    theirs = prioritized(2, fill=2, lib=torchrl.data, eps=0.0)
    rb = mixed(theirs, prioritized(fill=4))
    sample = rb.sample(100)
    theirs.extend(rows(2, 3))
    rb.update_priority(sample, torch.full((2, 50), 0.25))
    assert [theirs.sampler._sum_tree[slot] for slot in range(2)] == [1.0, 0.25]
    weights = rb.sample(200)[1]["priority_weight"]
    assert set(weights.tolist()) == {0.25, 1.0}


def test_its_ensemble_is_refused():
    with pytest.raises(TypeError, match="cannot be a member"):
        mixed(torchrl.data.ReplayBufferEnsemble(buffer(fill=1, lib=torchrl.data)))
