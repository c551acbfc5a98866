"""Names, arguments and defaults are TorchRL's."""

import importlib
import inspect

import pytest

import tensorreplay
from tests.helpers import buffer, prioritized, rows, serials

MODULES = {
    "replay_buffers": [
        "ReplayBuffer",
        "TensorDictReplayBuffer",
        "PrioritizedReplayBuffer",
        "TensorDictPrioritizedReplayBuffer",
        "ReplayBufferEnsemble",
    ],
    "replay_buffers.storages": [
        "Storage",
        "ListStorage",
        "TensorStorage",
        "LazyTensorStorage",
        "LazyMemmapStorage",
        "LazyStackStorage",
        "StorageEnsemble",
    ],
    "replay_buffers.samplers": [
        "Sampler",
        "RandomSampler",
        "SamplerWithoutReplacement",
        "PrioritizedSampler",
        "SamplerEnsemble",
    ],
    "replay_buffers.writers": [
        "Writer",
        "RoundRobinWriter",
        "TensorDictRoundRobinWriter",
        "TensorDictMaxValueWriter",
        "ImmutableDatasetWriter",
        "WriterEnsemble",
    ],
    "replay_buffers.scheduler": [
        "LinearScheduler",
        "StepScheduler",
        "LambdaScheduler",
        "SchedulerList",
    ],
}
every_name = pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in MODULES.items() for name in names]
)


def load(package, module, name):
    return getattr(importlib.import_module(f"{package}.{module}"), name)


@every_name
def test_import_paths(module, name):
    assert load("tensorreplay", module, name) is getattr(tensorreplay, name)
    if not module.endswith("scheduler"):
        assert load("tensorreplay", "replay_buffers", name) is getattr(tensorreplay, name)


@every_name
def test_torchrls_arguments_are_accepted(module, name):
    pytest.importorskip("torchrl")
    ours = inspect.signature(load("tensorreplay", module, name).__init__).parameters
    theirs = inspect.signature(load("torchrl.data", module, name).__init__).parameters

    def positional(parameters):
        return [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours)[: len(positional(theirs))] == positional(theirs)
    takes_more = any(p.kind is p.VAR_KEYWORD for p in ours.values())
    for p in theirs.values():
        if p.name in ours and p.default is not p.empty and p.default:
            assert ours[p.name].default == p.default, p.name
        elif p.kind is p.KEYWORD_ONLY:
            assert p.name in ours or takes_more, p.name


def test_a_spec_class_points_back_to_torchrl():
    with pytest.raises((ImportError, AttributeError), match=r"(?i)torchrl"):
        from tensorreplay import Composite  # noqa: F401


def test_an_unknown_name_is_an_ordinary_attribute_error():
    assert not hasattr(tensorreplay, "NoSuchThing")


@pytest.mark.parametrize("make", [buffer, prioritized])
def test_an_unknown_argument_is_refused(make):
    with pytest.raises(TypeError, match="batchsize"):
        make(batchsize=3)


def test_default_parts():
    assert isinstance(buffer().sampler, tensorreplay.RandomSampler)
    assert isinstance(buffer().writer, tensorreplay.TensorDictRoundRobinWriter)
    assert isinstance(tensorreplay.ReplayBuffer().writer, tensorreplay.RoundRobinWriter)
    assert isinstance(prioritized().sampler, tensorreplay.PrioritizedSampler)
    assert isinstance(prioritized(), tensorreplay.TensorDictReplayBuffer)
    assert isinstance(buffer(), tensorreplay.ReplayBuffer)


def test_parts_may_be_given_as_factories():
    rb = tensorreplay.TensorDictReplayBuffer(
        storage=lambda: tensorreplay.LazyTensorStorage(4),
        sampler=tensorreplay.SamplerWithoutReplacement,
        writer=tensorreplay.TensorDictRoundRobinWriter,
        transform_factory=lambda: lambda td: td.set("copy", td["serial"]),
    )
    rb.extend(rows(0, 4))
    assert sorted(rb.sample(4)["copy"].tolist()) == [0, 1, 2, 3]


def test_a_storage_of_the_wrong_type_is_refused():
    with pytest.raises(TypeError, match="storage"):
        tensorreplay.ReplayBuffer(storage=3)


def test_a_buffer_can_be_subclassed():
    class Doubling(tensorreplay.TensorDictReplayBuffer):
        def extend(self, data):
            super().extend(data)
            return super().extend(data)

    rb = Doubling(storage=tensorreplay.LazyTensorStorage(4))
    rb.extend(rows(0, 2))
    assert serials(rb) == [0, 1, 0, 1]


def test_repr_names_the_parts_and_the_keys():
    rb = prioritized(4321, batch_size=17)
    assert "LazyTensorStorage" in repr(rb)
    rb.extend(rows(0, 3))
    for part in ("TensorDictPrioritizedReplayBuffer", "PrioritizedSampler", "4321", "17", "obs"):
        assert part in repr(rb)
