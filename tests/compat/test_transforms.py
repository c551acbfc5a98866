"""TorchRL's transforms give the same batches in both libraries."""

import pytest
import torch
import torchrl.data
from tensordict import TensorDict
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


@pytest.mark.parametrize("strict", [False, True])
def test_frame_stacks_from_slices(strict):
    data = episodes().exclude(*PIXELS)

    def run(lib):
        stack = T.CatFrames(N=2, dim=-1, in_keys=["observation"])
        sampler = lib.SliceSamplerWithoutReplacement(slice_len=4, shuffle=False)
        if strict:
            transform = stack.make_rb_transform_and_sampler(3)[0]
            sampler = lib.SliceSampler(slice_len=2, traj_key="episode")
            sampler._batch_size_multiplier = 2
        else:
            transform = T.Compose(
                lambda batch: batch.reshape(-1, 4).refine_names(None, "time"),
                T.CatFrames(N=2, dim=-1, in_keys=OBSERVATIONS),
            )
        if strict:
            rb = buffer(16, lib=lib, sampler=sampler, transform=transform)
            steps = data.clone()
            for key in OBSERVATIONS:
                steps[key] = steps[key].repeat(1, 2)
            rb.extend(steps)
            return rb.sample(6)
        rb = lib.ReplayBuffer(
            storage=lib.LazyTensorStorage(16), sampler=sampler, transform=transform
        )
        rb.extend(data.clone())
        return rb.sample(12)

    actual, expected = run(tensorreplay), run(torchrl.data)
    assert actual["observation"].shape == expected["observation"].shape
    if not strict:
        assert_same(actual, expected)
