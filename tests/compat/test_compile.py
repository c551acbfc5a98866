"""Buffers inside a compiled step."""

import pytest
import torch
import torchrl.data
from torch._dynamo.testing import CompileCounter

import tensorreplay
from tests.helpers import rows, serials


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def compilable(lib, sampler=None):
    storage = lib.LazyTensorStorage(40, compilable=True)
    return lib.TensorDictReplayBuffer(
        storage=storage, sampler=sampler, batch_size=4, compilable=True
    )


@pytest.mark.parametrize(
    "sampler",
    [
        tensorreplay.RandomSampler,
        lambda: tensorreplay.PrioritizedSampler(40, 1, 1),
        lambda: tensorreplay.SliceSampler(slice_len=2),
    ],
    ids=["uniform", "prioritized", "slices"],
)
def test_no_recompilation_as_the_buffer_grows_and_wraps(sampler):
    rb, counter = compilable(tensorreplay, sampler), CompileCounter()

    @torch.compile(backend=counter)
    def step(data):
        rb.extend(data)
        rb.add(data[0])
        sample = rb.sample()
        error = sample["obs"].sum(-1) + 1
        rb.update_tensordict_priority(sample.set("td_error", error))
        rb.update_priority(sample["index"], error)
        return sample, error

    def run(number):
        sample, error = step(rows(4 * number, 4 * number + 4, episode=torch.zeros(4)))
        assert error.tolist() == [3 * serial + 1 for serial in serials(sample)]
        return max(serials(sample))

    run(0)
    compiled = counter.frame_count
    with torch.compiler.set_stance("fail_on_recompile"):
        newest = max(run(number) for number in range(1, 14))
    assert counter.frame_count == compiled > 0
    assert newest > 30 and (len(rb), rb.write_count) == (40, 70)


def test_the_length_is_read_anew_in_compiled_code():
    rb = compilable(tensorreplay)

    @torch.compile(backend="eager")
    def step(data):
        rb.extend(data)
        return data["obs"] * 0 + len(rb) + rb.write_count + rb[0:1]["obs"]

    assert [int(step(rows(0, 2)).max()) for _ in range(4)] == [4, 8, 12, 16]


@pytest.mark.parametrize("lib", [tensorreplay, torchrl.data], ids=["ours", "torchrl"])
@pytest.mark.parametrize("call", [lambda rb, data: rb.extend(data), lambda rb, data: rb.sample()])
def test_neither_library_fits_in_one_graph(lib, call):
    rb = compilable(lib)
    rb.extend(rows(0, 4))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda data: call(rb, data), backend="eager", fullgraph=True)(rows(0, 4))
