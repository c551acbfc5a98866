"""Add prioritized replay to Stable-Baselines3's DQN, and learn CartPole.

The buffer draws the rows. What is left to the agent is to weight its loss, and to hand the errors
back. The hyperparameters are RL Zoo's. Needs `pip install "tensorreplay[sb3]"`.
"""

import argparse

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from torch import nn

from tensorreplay.integrations.sb3 import ReplayBuffer

ZOO = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
FIRST_BETA = 0.4


class PrioritizedDQN(DQN):
    """A DQN for a `ReplayBuffer` with `prioritized=True`."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        rb, remaining = self.replay_buffer, max(self._current_progress_remaining, 0)
        assert isinstance(rb, ReplayBuffer)
        rb.buffer.sampler.beta = 1 - (1 - FIRST_BETA) * remaining
        for _ in range(gradient_steps):
            data = rb.sample(batch_size, env=self._vec_normalize_env)
            discounts = self.gamma if data.discounts is None else data.discounts
            with torch.no_grad():
                best = self.q_net_target(data.next_observations).max(1, keepdim=True).values
                targets = data.rewards + (1 - data.dones) * discounts * best
            values = self.q_net(data.observations).gather(1, data.actions.long())
            losses = nn.functional.smooth_l1_loss(values, targets, reduction="none")
            loss = (data.weights * losses).mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            rb.update_priorities(data, values - targets)
            self.logger.record_mean("train/loss", loss.item())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--uniform", action="store_true", help="use SB3's DQN as it is")
    options = parser.parse_args(arguments)
    model = (DQN if options.uniform else PrioritizedDQN)(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"prioritized": not options.uniform},
        seed=options.seed,
        device="cpu",
        **ZOO,
    )
    model.learn(options.steps)
    env = Monitor(gym.make("CartPole-v1"))
    env.reset(seed=options.seed)
    score, _ = evaluate_policy(model, env, n_eval_episodes=20)
    print(f"Mean return {score:.1f} over 20 episodes, after {model.num_timesteps} steps")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
