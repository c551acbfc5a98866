"""Every method that an ensemble inherits works, or refuses by name."""

import inspect

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.ensemble.buffer import REFUSED


def member():
    rb = tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(8))
    rb.extend(TensorDict(x=torch.arange(4), batch_size=[4]))
    return rb


@pytest.fixture
def rb():
    return tr.ReplayBufferEnsemble(member(), member(), batch_size=4, mix="exact")


def doubled(batch):
    return batch.set("x", batch["x"] * 2)


def patched(rb, method):
    sample = rb.sample()
    patch = {"x": torch.zeros(4, dtype=torch.int64)}
    return method(index=sample["index"], generation=sample["index_generation"], patch=patch)


def stores(value):
    return tr.TensorStorage(TensorDict(x=torch.full((2,), value), batch_size=[2]))


WORKS = {
    "append_transform": lambda rb, call: not (call(doubled).sample()["x"] % 2).any(),
    "insert_transform": lambda rb, call: not (call(0, doubled).sample()["x"] % 2).any(),
    "as_dataset": lambda rb, call: [len(batch) for batch in call(num_batches=2)] == [4, 4],
    "can_sample": lambda rb, call: call(),
    "client": lambda rb, call: call() is rb,
    "end_episodes": lambda rb, call: call() is None and len(tr.Episodes(rb[0])) == 1,
    "next": lambda rb, call: len(call()) == 4,
    "sample": lambda rb, call: "priority_weight" not in call(include_info=False),
    "sample_many": lambda rb, call: list(map(len, call(2))) == [4, 4],
    "share": lambda rb, call: call()[0].shared,
    "shutdown": lambda rb, call: call() is None and not rb.is_alive,
    "start": lambda rb, call: call() is rb,
    "synchronize": lambda rb, call: call() is None,
    "wait_until_sampleable": lambda rb, call: call(timeout=0),
    "submit_update_if_present": lambda rb, call: patched(rb, call).result().updated.all(),
    "set_storage": lambda rb, call: (
        len(call(tr.StorageEnsemble(stores(5), stores(6)))) == 2
        and rb.sample()["x"].tolist() == [5, 5, 6, 6]
    ),
    "set_sampler": lambda rb, call: (
        len(call(tr.SamplerEnsemble(tr.RandomSampler(), tr.RandomSampler()))) == 2
        and "priority_weight" not in rb.sample()
    ),
    "set_writer": lambda rb, call: (
        len(call(tr.WriterEnsemble(tr.ReservoirWriter(), tr.ReservoirWriter()))) == 2
        and type(rb[1].writer) is tr.ReservoirWriter
    ),
}
SAVING = {"dumps", "dump", "save", "loads", "load", "state_dict", "load_state_dict"}


def test_no_method_is_left_out():
    methods = inspect.getmembers(tr.ReplayBuffer, inspect.isfunction)
    inherited = {name for name, _ in methods if name[0] != "_"} - set(vars(tr.ReplayBufferEnsemble))
    assert inherited == WORKS.keys() | SAVING


@pytest.mark.parametrize("name", WORKS)
def test_it_works(rb, name):
    assert WORKS[name](rb, getattr(rb, name))


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_by_name(rb, name):
    with pytest.raises(NotImplementedError, match=f"call {name} on each member"):
        getattr(rb, name)()


@pytest.mark.parametrize(
    "part", [tr.RandomSampler(), tr.LazyTensorStorage(4), tr.RoundRobinWriter()]
)
def test_a_single_part_cannot_be_swapped_in(rb, part):
    with pytest.raises(TypeError, match=r"For one member, use rb\[i\]"):
        getattr(rb, f"set_{part._part_kind}")(part)
    assert len(rb.sample()) == 4


def test_every_property_can_be_read(rb):
    names = [name for name, _ in inspect.getmembers(type(rb), lambda m: isinstance(m, property))]
    found = {name: getattr(rb, name) for name in names}
    assert (found["write_count"], found["batch_size"], found["dropped_updates"]) == (8, 4, 0)
