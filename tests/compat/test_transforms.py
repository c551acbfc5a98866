"""TorchRL's transforms give the same batches in both libraries."""

import pytest
import torch
import torchrl.data
from tensordict import TensorDict
from torchrl.envs import GymEnv
from torchrl.envs import transforms as T

import tensorreplay
from tests.helpers import assert_same, buffer

PIXELS = ["pixels", ("next", "pixels")]
OBSERVATIONS = ["observation", ("next", "observation")]
TRANSFORMS = {
    "images": lambda: T.Compose(T.ToTensorImage(in_keys=PIXELS), T.Resize(4, 4, in_keys=PIXELS)),
    "nested": lambda: T.Compose(T.Compose(T.ToTensorImage(in_keys=PIXELS)), T.GrayScale(PIXELS)),
    "rename": lambda: T.RenameTransform(["observation"], ["state"]),
    "rename_on_write": lambda: T.RenameTransform([], [], ["stored"], ["observation"]),
    "reward_to_go": lambda: T.Reward2GoTransform(gamma=0.5, out_keys=["to_go"]),
    "multi_step": lambda: T.MultiStepTransform(n_steps=3, gamma=0.5),
    "exclude": lambda: T.ExcludeTransform("pixels"),
    "scaling": lambda: T.RewardScaling(1.0, 2.0, in_keys=[("next", "reward")]),
}


def episodes():
    """Three episodes of four steps."""
    done = (torch.arange(12) % 4 == 3)[:, None]

    def moment(done):
        return {
            "observation": torch.randn(12, 2),
            "pixels": torch.randint(256, (12, 8, 8, 3), dtype=torch.uint8),
            **{"done": done, "terminated": done, "truncated": done & False},
        }

    after = {**moment(done), "reward": torch.randn(12, 1)}
    steps = {**moment(done & False), "next": after, "episode": torch.arange(12) // 4}
    return TensorDict(steps, batch_size=[12], names=["time"])


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("appended", [False, True])
def test_writes_reads_and_samples(name, appended):
    data = [episodes(), episodes()]

    def run(lib):
        transform = TRANSFORMS[name]()
        sampler = lib.SamplerWithoutReplacement(shuffle=False)
        rb = buffer(32, lib=lib, sampler=sampler, transform=None if appended else transform)
        if appended:
            rb.append_transform(transform)
        for batch in data:
            rb.extend(batch.clone())
        return rb.storage[:].clone(), rb.sample(5), rb.sample(40), rb[torch.arange(3)]

    for actual, expected in zip(run(tensorreplay), run(torchrl.data), strict=True):
        assert_same(actual, expected, ignore=())


def test_frame_stacks_from_slices():
    data = episodes().exclude(*PIXELS)

    def run(lib):
        rb = lib.ReplayBuffer(
            storage=lib.LazyTensorStorage(16),
            sampler=lib.SliceSamplerWithoutReplacement(slice_len=4, shuffle=False),
            transform=T.Compose(
                lambda batch: batch.reshape(-1, 4).refine_names(None, "time"),
                T.CatFrames(N=2, dim=-1, in_keys=OBSERVATIONS),
            ),
        )
        rb.extend(data.clone())
        return rb.sample(12)

    assert_same(run(tensorreplay), run(torchrl.data))


@pytest.mark.filterwarnings("ignore:TorchRL's SliceSampler was replaced")
@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
def test_the_transform_and_sampler_that_catframes_makes(kind):
    stack = T.CatFrames(N=2, dim=-1, in_keys=["observation"], out_keys=["stack"])
    steps = T.TransformedEnv(GymEnv("Pendulum-v1"), stack).rollout(12)
    transform, sampler = stack.make_rb_transform_and_sampler(5, traj_key="episode")
    rb = getattr(tensorreplay, kind)(
        storage=tensorreplay.LazyTensorStorage(16), sampler=sampler, transform=transform
    )
    rb.extend(steps.set("episode", torch.zeros(12)).set("step", torch.arange(12)))
    sample = rb.sample(5)
    assert "stack" not in rb.storage[:] and sample.shape == (5,)
    assert torch.equal(sample["stack"], steps["stack"][sample["step"]])
