"""Interleaved and consolidated leaves share one block, and behave as any others."""

import copy
import itertools

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr

DTYPES = [torch.bool, torch.bfloat16, torch.float64, torch.uint8, torch.float32, torch.cdouble]


def rows(*shape):
    leaves = {f"k{n}": torch.randn(*shape, n, 3).to(dtype) for n, dtype in enumerate(DTYPES)}
    more = {"flag": torch.rand(shape) > 0.5, "image": torch.randn(*shape, 100)}
    return TensorDict({**leaves, **more}, shape)


def pair(size=7, **options):
    storages = (tr.LazyTensorStorage(size, interleave=on, **options) for on in (True, False))
    return [tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=s) for s in storages]


def test_small_leaves_share_one_stride_and_large_ones_stay_contiguous():
    rb, _ = pair()
    rb.extend(rows(3))
    view = rb[:]
    small = [view[key] for key in ("k1", "k2", "k3", "k4", "k5", "flag")]
    assert len({leaf.stride(0) * leaf.itemsize for leaf in small}) == 1
    assert view["image"].is_contiguous()
    assert all(leaf.is_contiguous() for leaf in rb.sample(4).values())


@pytest.mark.parametrize("ndim", [1, 2])
def test_every_kind_of_write_matches_a_plain_storage(ndim):
    buffers, lead = pair(8, ndim=ndim), (2,) * (ndim - 1)
    for count in (3, 4, 11):
        data, flags = rows(*lead, count), torch.rand(()) > 0.5
        for rb in buffers:
            rb.extend(data)
            rb[:1] = rb[-1:].exclude("index")
            rb[1:2]["flag"].fill_(flags)
        assert (buffers[0][:] == buffers[1][:]).all()


def test_copies_checkpoints_and_sharing_keep_the_rows(tmp_path):
    rb, plain = pair()
    rb.extend(rows(9))
    expected = rb[:].clone()
    rb.dumps(tmp_path / "saved")
    plain.loads(tmp_path / "saved")
    loaded = tr.load(tmp_path / "saved")
    assert not loaded[:]["flag"].is_contiguous()
    for other in (plain, loaded, copy.deepcopy(rb), rb.share()):
        assert (other[:] == expected).all()


def test_only_the_cpu_interleaves():
    with pytest.raises(ValueError, match="on the CPU"):
        tr.LazyTensorStorage(4, device="meta", interleave=True)


def test_consolidated_leaves_lie_end_to_end(tmp_path):
    rb, data = tr.ReplayBuffer(storage=tr.LazyTensorStorage(5, consolidated=True)), rows(5)
    rb.extend(data)
    leaves = [leaf for leaf in rb[:].values() if leaf.numel()]
    leaves.sort(key=torch.Tensor.data_ptr)
    for leaf, following in itertools.pairwise(leaves):
        assert leaf.is_contiguous()
        assert 0 <= following.data_ptr() - leaf.data_ptr() - leaf.nbytes < 64
    rb.dumps(tmp_path / "saved")
    assert (rb[:] == data).all() and (tr.load(tmp_path / "saved")[:] == data).all()
    with pytest.raises(ValueError, match="choose one"):
        tr.LazyTensorStorage(5, consolidated=True, interleave=True)
