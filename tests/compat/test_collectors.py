"""TorchRL's collectors write into our buffers: in this process, in others, and on Ray."""

import functools

import pytest
import torch
from torchrl import collectors
from torchrl.envs import GymEnv, SerialEnv

import tensorreplay
from tests.helpers import buffer, prioritized
from tests.remote.cluster import OBJECT_STORE_BYTES, assert_loopback_only, descendants, ray_folder

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
pendulum = functools.partial(GymEnv, "Pendulum-v1")


def assert_real_steps(data):
    """Pendulum's first two observations are a cosine and a sine, so zeros are not a step."""
    for key in ("observation", ("next", "observation")):
        radius = data[key][..., :2].norm(dim=-1)
        torch.testing.assert_close(radius, torch.ones_like(radius))


def assert_consecutive(steps):
    assert torch.equal(steps["observation"][..., 1:, :], steps["next", "observation"][..., :-1, :])


def learn_from(collector, rb):
    """Sample and write priorities back while the collector runs."""
    try:
        for _ in collector:
            sample = rb.sample(8)
            assert_real_steps(sample)
            rb.update_tensordict_priority(sample.set("td_error", torch.full((8,), 0.25)))
    finally:
        collector.shutdown()


@pytest.mark.parametrize("make", [buffer, prioritized])
@pytest.mark.parametrize("extend_buffer", [True, False])
def test_one_process(make, extend_buffer):
    rb = make(64)
    options = {"replay_buffer": rb, "extend_buffer": extend_buffer}
    learn_from(collectors.Collector(pendulum, frames_per_batch=8, total_frames=24, **options), rb)
    assert len(rb) == rb.write_count == 24
    assert_consecutive(rb[:])


def test_several_environments_give_slices():
    rb = tensorreplay.TensorDictReplayBuffer(
        storage=tensorreplay.LazyTensorStorage(40, ndim=2),
        sampler=tensorreplay.SliceSampler(slice_len=4),
    )
    env = SerialEnv(2, pendulum)
    learn_from(
        collectors.Collector(env, frames_per_batch=16, total_frames=48, replay_buffer=rb), rb
    )
    assert rb[:].shape == (2, 20)
    assert_consecutive(rb.sample(64).reshape(16, 4))


def test_a_background_thread():
    rb = prioritized(64)
    collector = collectors.Collector(
        pendulum, frames_per_batch=8, total_frames=32, replay_buffer=rb
    )
    collector.start()
    try:
        assert_real_steps(rb.sample(8, wait=True, timeout=300))
    finally:
        collector.async_shutdown()
    assert len(rb) == rb.write_count >= 8


@pytest.mark.parametrize(
    ("kind", "make", "workers"),
    [("MultiSyncCollector", prioritized, 2), ("MultiAsyncCollector", prioritized, 1)],
)
def test_other_processes(kind, make, workers):
    rb = make(512)
    options = {"frames_per_batch": 16, "total_frames": 64, "replay_buffer": rb}
    learn_from(getattr(collectors, kind)([pendulum] * workers, **options), rb)
    assert rb.shared and len(rb) == rb.write_count >= 64
    assert_real_steps(rb[:])
    assert len(rb["collector", "traj_ids"].unique()) >= workers
    assert set(rb.sampler.priorities.tolist()) == {0.25, 1.0}


@pytest.mark.slow
def test_ray():
    pytest.importorskip("ray")
    from torchrl.collectors.distributed import RayCollector

    earlier, config = descendants(), {"num_cpus": 2, "object_store_memory": OBJECT_STORE_BYTES}
    # The buffer starts a Ray for this machine alone, and the collector finds it running.
    with (
        ray_folder(),
        prioritized(
            512, service_backend="ray", service_backend_options={"ray_init_config": config}
        ) as rb,
    ):
        collector = RayCollector(
            [pendulum],
            frames_per_batch=16,
            total_frames=48,
            replay_buffer=rb,
            remote_configs={"num_cpus": 0},
        )
        assert_loopback_only(descendants() - earlier)
        learn_from(collector, rb)
        assert len(rb) == rb.write_count >= 48
        assert_consecutive(rb[:])
        assert rb.sample(200)["priority_weight"].min() < 1
