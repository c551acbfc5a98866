"""`sample(out=...)` and `sample_many` give what plain calls of `sample` give."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.helpers import assert_frequencies


def rows(count):
    serial = torch.arange(count)
    nested = {"y": serial.bfloat16()[:, None], "z": serial % 2 == 0}
    return TensorDict(x=serial[:, None].repeat(1, 3).float(), next=nested, batch_size=[count])


def double(batch):
    return batch.set("x", 2 * batch["x"])


KINDS = {
    "uniform": {},
    "prioritized": {"sampler": lambda: tr.PrioritizedSampler(20, 0.7, 0.5)},
    "epochs": {"sampler": lambda: tr.SamplerWithoutReplacement(drop_last=True)},
    "transformed": {"transform": double},
    "list": {"storage": lambda: tr.LazyStackStorage(20), "collate_fn": lambda rows: rows.clone()},
    "interleaved": {"storage": lambda: tr.LazyTensorStorage(20, interleave=True)},
    "narrowed": {"storage": lambda: tr.LazyTensorStorage(20, dtypes={"x": torch.uint8})},
    "prefetched": {"prefetch": 2, "transform": double},
    "shared": {"shared": True},
}


def buffer(**options):
    options = {"storage": tr.LazyTensorStorage(20), "batch_size": 4, **options}
    rb = tr.TensorDictReplayBuffer(generator=torch.Generator().manual_seed(1), **options)
    rb.update_priority(rb.extend(rows(20)), torch.arange(20) + 1.0)
    return rb


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_out_receives_the_batch_that_sample_would_return(kind, locked):
    rb, twin = buffer(**KINDS[kind]), buffer(**KINDS[kind])
    out, _ = rb.sample().set("loss", torch.ones(4)), twin.sample()
    if locked:
        out.lock_()
    for _ in range(7):
        assert rb.sample(out=out) is out
        assert (out.exclude("loss") == twin.sample()).all()
    assert out["loss"].tolist() == [1] * 4


def test_out_keeps_its_tensors_and_a_locked_one_its_metadata_too():
    rb = buffer(**KINDS["prioritized"])
    out = rb.sample().lock_()
    x, index = out["x"], out["index"]
    rb.sample(out=out)
    assert out["x"] is x and out["index"] is index
    assert x[:, 0].tolist() == index.tolist()


@pytest.mark.parametrize("row", [torch.arange(6), {"a": (torch.arange(6), torch.ones(6, 2))}])
def test_out_may_be_a_tensor_or_a_pytree(row):
    rb = tr.ReplayBuffer(
        storage=tr.LazyTensorStorage(6), sampler=tr.SamplerWithoutReplacement(shuffle=False)
    )
    rb.extend(row)
    out = rb.sample(3)
    rb.sample(3, out=out)
    assert (out if isinstance(out, torch.Tensor) else out["a"][0]).tolist() == [3, 4, 5]


def test_autograd_refuses_a_graph_over_overwritten_rows():
    rb, weight = buffer(), torch.ones(3, requires_grad=True)
    out = rb.sample()
    loss = (out["x"] * weight).sum()
    rb.sample(out=out)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: out[:2],
        lambda out: out.exclude(("next", "z")),
        lambda out: out.set("x", out["x"].double()),
        lambda out: out.set("x", out["x"][:, :1]),
        lambda out: out.set("x", out["x"].requires_grad_()),
        lambda out: out.set("x", out["x"][:1].expand(4, 3)),
    ],
)
def test_an_out_that_does_not_fit_is_refused_unchanged(spoil):
    rb = buffer()
    out = spoil(rb.sample())
    before = out.clone()
    with pytest.raises(tr.SchemaError, match="the sample has"):
        rb.sample(out=out)
    assert (out == before).all()


def test_the_short_batch_of_an_epoch_does_not_fit():
    rb = buffer(sampler=tr.SamplerWithoutReplacement(), batch_size=15)
    with pytest.raises(tr.SchemaError, match=r"\[5, 3\]"):
        rb.sample(out=rb.sample())


def test_out_must_be_a_container():
    with pytest.raises(TypeError, match="earlier sample"):
        buffer().sample(out=3)


@pytest.mark.parametrize("kind", KINDS)
def test_many_batches_are_whole_and_independent(kind):
    rb = buffer(**KINDS[kind])
    batches = rb.sample_many(5)
    assert [batch.shape for batch in batches] == [(4,)] * 5
    assert set(batches[0].keys(True, True)) == set(rb.sample().keys(True, True))
    batches[0]["next", "y"].fill_(-1)
    for batch in batches[1:]:
        assert batch["next", "y"][:, 0].tolist() == batch["index"].tolist()


def test_many_prioritized_batches_have_the_right_draws_and_weights():
    rb = buffer(sampler=tr.PrioritizedSampler(20, 1, 1, eps=0), batch_size=100)
    batches = rb.sample_many(100)
    drawn = torch.cat(batches)
    assert_frequencies(drawn["index"], list(range(1, 21)))
    torch.testing.assert_close(drawn["priority_weight"], 1 / (drawn["index"] + 1.0))
    rb.update_priority(batches[3], 50.0)
    assert (rb.sampler.priorities == 50).nonzero()[:, 0].tolist() == sorted(
        set(batches[3]["index"].tolist())
    )


def test_many_refuses_a_bad_count_and_an_empty_buffer():
    with pytest.raises(ValueError, match="count"):
        buffer().sample_many(0)
    with pytest.raises(RuntimeError, match="empty"):
        tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(4)).sample_many(2, 2)
