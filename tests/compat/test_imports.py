"""Import orders, mirrored paths and Hydra configs."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict

import tensorreplay

REGISTERED = """
for name in ("PrioritizedSampler", "SliceSampler", "ConsumingSampler", "RoundRobinWriter"):
    assert issubclass(getattr(tensorreplay, name), getattr(torchrl.data, name)), name
assert isinstance(sampler, torchrl.data.replay_buffers.Sampler)
assert not isinstance(sampler, torchrl.data.PrioritizedSampler)
assert type(torchrl.data.replay_buffers.__loader__).__name__ == "SourceFileLoader"
"""
OURS = "import tensorreplay; sampler = tensorreplay.RandomSampler()"
ORDERS = {
    "ours first": f"{OURS}; import sys; assert 'torchrl' not in sys.modules; import torchrl.data",
    "torchrl first": f"import torchrl.data; {OURS}",
}


@pytest.mark.parametrize("order", ORDERS)
def test_either_import_order(order):
    subprocess.run([sys.executable, "-c", ORDERS[order] + REGISTERED], check=True)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("StoreStorage", "RayReplayBuffer"),
        ("RemoteTensorDictReplayBuffer", "RayReplayBuffer"),
        ("D4RLExperienceReplay", "torchrl.data.datasets"),
        ("Composite", "torchrl.data"),
    ],
)
@pytest.mark.parametrize("module", ["tensorreplay", "tensorreplay.replay_buffers.storages"])
def test_what_is_left_out_names_its_alternative(module, name, advice):
    with pytest.raises(ImportError, match=advice):
        exec(f"from {module} import {name}")


CONFIG = """
_target_: LIBRARY.TensorDictReplayBuffer
batch_size: 4
priority_key: [next, error]
storage: {_target_: LIBRARY.LazyTensorStorage, max_size: 1e2, device: cpu}
writer: {_target_: LIBRARY.replay_buffers.writers.TensorDictRoundRobinWriter, _partial_: true}
sampler:
  _target_: LIBRARY.replay_buffers.PrioritizedSliceSampler
  max_capacity: 100
  alpha: 1.0
  beta: 1.0
  slice_len: 2
  traj_key: [collector, traj_ids]
  truncated_key: [next, cut]
  span: [false, false]
transform: {_target_: torchrl.envs.transforms.RenameTransform, in_keys: [x], out_keys: [y]}
"""


def instantiate(config, **options):
    return pytest.importorskip("hydra.utils").instantiate(config, **options)


def episodes():
    data = {"x": torch.arange(8), "collector": {"traj_ids": torch.arange(8) // 4}}
    return TensorDict({**data, "next": {"done": (torch.arange(8) % 4 == 3)[:, None]}}, [8])


def test_a_yaml_config():
    omegaconf = pytest.importorskip("omegaconf")
    rb = instantiate(omegaconf.OmegaConf.create(CONFIG.replace("LIBRARY", "tensorreplay")))
    rb.extend(episodes())
    sample = rb.sample()
    assert (sample["y"].reshape(2, 2).diff() == 1).all() and ("next", "cut") in sample
    rb.update_tensordict_priority(sample.set(("next", "error"), torch.full((4,), 3.0)))
    assert rb.sampler.priorities.max() == 3
    rb.load_state_dict(rb.state_dict())


PRIORITIES = {"max_capacity": 8, "alpha": 1.0, "beta": 1.0, "eps": 1e-8, "reduction": "max"}
STRUCTURED = [
    ("storage", "LazyTensorStorage", {"max_size": 8}),
    ("storage", "LazyMemmapStorage", {"max_size": 8}),
    ("storage", "ListStorage", {}),
    ("storage", "LazyStackStorage", {}),
    ("sampler", "RandomSampler", {}),
    ("sampler", "ConsumingSampler", {}),
    ("sampler", "SamplerWithoutReplacement", {}),
    ("sampler", "PrioritizedSampler", PRIORITIES),
    ("sampler", "SliceSampler", {"slice_len": 2}),
    ("sampler", "SliceSamplerWithoutReplacement", {"slice_len": 2}),
    ("sampler", "StreamingSliceSampler", {"slice_len": 2}),
    ("sampler", "PrioritizedSliceSampler", {"slice_len": 2, **PRIORITIES}),
    ("writer", "RoundRobinWriter", {}),
    ("writer", "TensorDictRoundRobinWriter", {}),
    ("writer", "TensorDictMaxValueWriter", {"rank_key": "x"}),
    ("sample_unit", "Transition", {}),
    ("sample_unit", "Sequence", {"length": 1}),
    ("sample_unit", "SubgoalTriplet", {}),
]


@pytest.mark.parametrize(("role", "name", "options"), STRUCTURED, ids=[s[1] for s in STRUCTURED])
@pytest.mark.parametrize("outer", ["ReplayBuffer", "TensorDictReplayBuffer"])
def test_torchrls_structured_configs(outer, role, name, options):
    pytest.importorskip("hydra")
    from torchrl.trainers.algorithms.configs import data as configs

    def ours(name, **options):
        config = getattr(configs, name + "Config")(**options)
        return dataclasses.replace(config, _target_=f"tensorreplay.replay_buffers.{name}")

    parts = {"storage": ours("LazyTensorStorage", max_size=8), role: ours(name, **options)}
    rb = instantiate(ours(outer, batch_size=4, **parts))
    assert type(getattr(rb, "_" + role)) is getattr(tensorreplay, name)
    rb.extend(episodes())
    assert len(rb.sample()) == (16 if name == "SubgoalTriplet" else 4)
