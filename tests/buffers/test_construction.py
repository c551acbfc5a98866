"""Names, arguments and defaults are TorchRL's."""

import importlib
import inspect
from itertools import zip_longest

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
        "SliceSampler",
        "SliceSamplerWithoutReplacement",
        "PrioritizedSliceSampler",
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


def unmatched(ours, theirs):
    """Return the arguments of TorchRL's class that ours lacks, or has in another place or default.

    A `**kwargs` of ours stands for none of them. One of theirs stands for those of its bases.
    """
    shown, wanted = inspect.signature(ours).parameters, {}
    for base in theirs.__mro__:
        if "__init__" in vars(base):
            own = list(inspect.signature(base.__init__).parameters.values())[1:]
            by_name = [
                p.replace(kind=p.KEYWORD_ONLY) if wanted else p for p in own if not is_rest(p)
            ]
            wanted = {p.name: p for p in by_name if p.name not in wanted} | wanted
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    found = {name for name in wanted if name not in shown}
    found |= {name for name, at in zip_longest(positional(wanted), positional(shown)) if name != at}
    for name, p in wanted.items():
        if name in shown and p.default is not p.empty and p.default:
            found |= {name} if shown[name].default != p.default else set()
    return found - {None}


def is_rest(parameter):
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def positional(parameters):
    return [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]


@every_name
def test_torchrls_arguments_are_accepted(module, name):
    pytest.importorskip("torchrl")
    found = unmatched(load("tensorreplay", module, name), load("torchrl.data", module, name))
    # TorchRL's ensemble gives its base these itself, so no caller can.
    assert found == ({"storage", "sampler", "writer"} if name == "ReplayBufferEnsemble" else set())


def test_an_argument_is_missed_behind_kwargs_too():
    class Base:
        def __init__(self, *, prefetch=None): ...

    class Theirs(Base):
        def __init__(self, size, device=None, *, eps=1e-8, ndim=1, **kwargs): ...

    def hiding(size, device=None, *, eps=1e-8, **kwargs): ...
    def shuffled(device, size, *, eps=1e-6, ndim=1, prefetch=None): ...
    def complete(size, device=None, more=0, *, eps=1e-8, ndim=1, prefetch=None): ...

    assert unmatched(hiding, Theirs) == {"ndim", "prefetch"}
    assert unmatched(shuffled, Theirs) == {"size", "device", "eps"}
    assert not unmatched(complete, Theirs)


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
