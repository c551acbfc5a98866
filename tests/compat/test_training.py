"""TorchRL's trainers and losses, with our buffers."""

import functools

import pytest
import torch
import torchrl.data
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import collectors, modules, objectives, trainers
from torchrl.envs import GymEnv
from torchrl.trainers import algorithms

import tensorreplay
from tests.helpers import buffer, prioritized

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
pendulum = functools.partial(GymEnv, "Pendulum-v1")


def collect(name, frames=32):
    return GymEnv(name).rollout(frames, break_when_any_done=False)


def gaussian_actor():
    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=pendulum().action_spec,
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )


def critic():
    return modules.ValueOperator(modules.MLP(4, 1, num_cells=[8]), ["observation", "action"])


def dqn():
    actor = modules.QValueActor(nn.Linear(4, 2), spec=GymEnv("CartPole-v1").action_spec)
    return objectives.DQNLoss(actor, action_space="one_hot"), collect("CartPole-v1")


def sac():
    return objectives.SACLoss(gaussian_actor(), critic()), collect("Pendulum-v1")


def td3():
    actor = modules.Actor(nn.Linear(3, 1))
    return objectives.TD3Loss(actor, critic(), bounds=(-2, 2)), collect("Pendulum-v1")


def with_target(loss):
    objectives.SoftUpdate(loss, tau=0.1)
    return loss


@pytest.mark.parametrize("algorithm", [dqn, sac, td3])
def test_off_policy_losses_write_priorities_back(algorithm):
    loss, data = algorithm()
    rb = prioritized(32)
    rb.extend(data)
    for _ in range(2):
        sample = rb.sample(16)
        losses = with_target(loss)(sample)
        sum(value for key, value in losses.items() if key.startswith("loss")).backward()
        rb.update_tensordict_priority(sample)
        errors = sample["td_error"].reshape(16, -1).amax(1).tolist()
        expected = dict(zip(sample["index"].tolist(), errors, strict=True))
        assert rb.sampler.priorities[list(expected)].tolist() == list(expected.values())
    assert sample["priority_weight"].min() < 1


def ppo():
    actor, value = gaussian_actor(), modules.ValueOperator(nn.Linear(3, 1))
    with torch.no_grad():
        estimate = objectives.value.GAE(gamma=0.9, lmbda=0.9, value_network=value)
        data = estimate(pendulum().rollout(32, actor))
    return objectives.ClipPPOLoss(actor, value), data


def test_a_ppo_epoch_adds_up_to_the_whole_batch():
    loss, data = ppo()
    rb = buffer(32, sampler=tensorreplay.SamplerWithoutReplacement(), batch_size=8)
    rb.extend(data)
    for key in ("loss_objective", "loss_critic"):
        parts = torch.stack([loss(batch)[key] for batch in rb])
        torch.testing.assert_close(parts.mean(), loss(data)[key])


def test_ppo_with_priorities():
    loss, data = ppo()
    rb = prioritized(32, priority_key="surprise")
    rb.extend(data)
    sample = rb.sample(8)
    loss(sample)["loss_objective"].backward()
    rb.update_tensordict_priority(sample.set("surprise", sample["advantage"].abs()))
    assert torch.equal(rb.sampler.priorities[sample["index"]].float(), sample["surprise"][:, 0])


def schedule(loss):
    """A trainer's arguments for two batches of 16 frames, with two updates after each."""
    frames = {"frames_per_batch": 16, "total_frames": 32}
    return {
        "collector": collectors.Collector(pendulum, loss.actor_network, **frames),
        "total_frames": 32,
        "frame_skip": 1,
        "optim_steps_per_batch": 2,
        "loss_module": loss,
        "optimizer": torch.optim.SGD(loss.parameters(), 0.01),
        "progress_bar": False,
    }


@pytest.mark.parametrize("iterate", [False, True])
def test_the_trainer(iterate):
    loss, rb = with_target(sac()[0]), prioritized(64, batch_size=8)
    before = [parameter.clone() for parameter in loss.parameters()]
    trainer = trainers.Trainer(**schedule(loss))
    hook = trainers.ReplayBufferTrainer(rb, iterate=iterate)
    hook.register(trainer)
    trainer.train()
    assert (len(rb), rb.stats()["sample_calls"]) == (32, 4)
    assert len(rb.sampler.priorities.unique()) > 4
    assert not all(map(torch.equal, before, loss.parameters()))

    resumed = prioritized(64, batch_size=8)
    trainers.ReplayBufferTrainer(resumed).load_state_dict(hook.state_dict())
    assert torch.equal(resumed.sampler.priorities, rb.sampler.priorities)


def test_the_trainer_recognizes_a_prioritized_sampler():
    with pytest.raises(ValueError, match="Prioritized sampler not supported"):
        trainers.ReplayBufferTrainer(tensorreplay.PrioritizedReplayBuffer(alpha=1, beta=1))


def run_trainer(kind, loss, rb, **options):
    options.update(schedule(loss), replay_buffer=rb, enable_logging=False)
    getattr(algorithms, kind)(**options).train()


def test_the_sac_trainer():
    loss, rb = sac()[0], prioritized(64, batch_size=8)
    run_trainer("SACTrainer", loss, rb, target_net_updater=objectives.SoftUpdate(loss, tau=0.1))
    assert len(rb) == 32 and len(rb.sampler.priorities.unique()) > 4


def test_the_ppo_trainer_knows_our_epochs(recwarn):
    def counts(lib):
        loss, rb = (
            ppo()[0],
            buffer(16, lib=lib, sampler=lib.SamplerWithoutReplacement(), batch_size=8),
        )
        run_trainer("PPOTrainer", loss, rb, num_epochs=2)
        return rb.stats()

    assert counts(tensorreplay) == counts(torchrl.data)
    assert not [each for each in recwarn if "SamplerWithoutReplacement" in str(each.message)]


def test_the_offline_to_online_trainer_anneals():
    loss, data = sac()
    offline = tensorreplay.ReplayBuffer(storage=tensorreplay.TensorStorage(data))
    rb = tensorreplay.OfflineToOnlineReplayBuffer(offline, online_capacity=64, batch_size=8)
    updater = objectives.SoftUpdate(loss, tau=0.1)
    run_trainer("OfflineToOnlineTrainer", loss, rb, target_net_updater=updater, anneal_frames=64)
    assert len(rb.online_buffer) == 32 and rb.offline_fraction == 0.25
