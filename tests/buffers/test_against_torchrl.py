"""The same calls on tensorreplay and on TorchRL give the same results."""

import pytest
import torch

import tensorreplay
from tests.helpers import (
    assert_same,
    buffer,
    every_storage,
    lazy_storages,
    numbered,
    prioritized,
    rows,
    steps,
)

torchrl_data = pytest.importorskip("torchrl.data")
LIBS = (tensorreplay, torchrl_data)


def layout(sample):
    leaves = sample.exclude("index_generation").items(include_nested=True, leaves_only=True)
    shapes = {key: (leaf.shape, leaf.dtype) for key, leaf in leaves}
    return type(sample), sample.batch_size, sample.names, sample.device, shapes


@every_storage
def test_a_history_of_writes(kind):
    ours, theirs = (buffer(7, kind=kind, lib=lib) for lib in LIBS)
    for count in (3, 1, 2, 5, 7, 1):
        data = steps(count)
        assert torch.equal(ours.extend(data), theirs.extend(data.clone()))
        assert ours.add(data[0]) == theirs.add(data[0].clone())
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        for index in (0, slice(None), slice(1, 3), torch.tensor([2, 0])):
            assert_same(ours[index], theirs[index], ignore=())


@every_storage
@pytest.mark.parametrize("make", [buffer, prioritized])
@pytest.mark.parametrize("shape", [(5,), (5, 3)], ids=str)
def test_the_layout_of_a_sample(kind, make, shape):
    ours, theirs = (make(kind=kind, lib=lib) for lib in LIBS)
    for rb in (ours, theirs):
        rb.extend(steps(*shape))
    assert layout(ours.sample(4)) == layout(theirs.sample(4))


@lazy_storages
def test_two_dimensions(kind):
    ours, theirs = (
        lib.TensorDictPrioritizedReplayBuffer(
            alpha=1, beta=1, storage=getattr(lib, kind)(15, ndim=2)
        )
        for lib in LIBS
    )
    for _ in range(4):
        data = steps(3, 2)
        assert torch.equal(ours.extend(data), theirs.extend(data))
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        assert_same(ours[:], theirs[:])
        assert layout(ours.sample(4)) == layout(theirs.sample(4))


def test_ordered_epochs():
    def run(lib):
        sampler = lib.SamplerWithoutReplacement(shuffle=False)
        rb = buffer(20, fill=10, lib=lib, sampler=sampler, batch_size=4)
        trace = []
        for step in range(12):
            if step in (4, 7):
                rb.extend(rows(10 * step, 10 * step + 3))
            trace.append((rb.sample()["serial"].tolist(), sampler.ran_out))
        return trace

    assert run(tensorreplay) == run(torchrl_data)


@pytest.mark.parametrize(("alpha", "beta"), [(0.6, 0.4), (1.0, 1.0), (0.0, 0.5), (0.7, 0.0)])
def test_importance_weights(alpha, beta):
    def weights(lib):
        rb = prioritized(7, lib=lib, alpha=alpha, beta=beta)
        rb.extend(rows(0, 5, td_error=torch.tensor([0.5, 2, 1, 3, 0.25])))
        rb.update_priority(torch.tensor([4, 1, 1]), torch.tensor([0.75, 1.0, 5.0]))
        rb.extend(rows(5, 8, td_error=torch.tensor([1.5, 2.5, 0.4])))
        sample = rb.sample(1000)
        return dict(zip(sample["index"].tolist(), sample["priority_weight"].tolist(), strict=True))

    assert weights(tensorreplay) == pytest.approx(weights(torchrl_data), rel=1e-5)


def test_the_rows_that_a_max_value_writer_keeps():
    ours, theirs = (
        buffer(5, lib=lib, writer=lib.TensorDictMaxValueWriter(rank_key="serial")) for lib in LIBS
    )
    for numbers in torch.randperm(40).split(8):
        for rb in (ours, theirs):
            rb.extend(numbered(numbers))
        assert sorted(ours["serial"].tolist()) == sorted(theirs["serial"].tolist())
        assert ours.write_count == theirs.write_count


@pytest.mark.parametrize(
    "options", [{}, {"sample_from_all": True}, {"p": [0.2, 0.8], "num_buffer_sampled": 4}], ids=str
)
def test_the_layout_of_an_ensemble_sample(options):
    ours, theirs = (
        lib.ReplayBufferEnsemble(buffer(fill=3, lib=lib), buffer(fill=5, lib=lib), **options)
        for lib in LIBS
    )
    assert layout(ours.sample(8)) == layout(theirs.sample(8))
    assert_same(ours[[1, 0], [0, 1, 2]], theirs[[1, 0], [0, 1, 2]], ignore=())
