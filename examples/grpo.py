"""Group-relative policy updates (GRPO) on a tiny transformer, with generator processes.

    python examples/grpo.py [--generators 2] [--seed 0] [--updates 300]

A prompt is two digits, and the task is to count from the first up to the second and then stop, so
completions differ in length. Generators write them, unpadded, to one shared buffer. The learner
takes whole groups that a recent policy wrote, each of them once. Exits with 0 if the reward rose.
"""

import argparse
import sys
import time
from typing import Any

import torch
from tensordict import TensorDict
from torch import multiprocessing, nn
from tqdm import tqdm

import tensorreplay as tr

DIGITS = 8
STOP = DIGITS
PROMPT_LENGTH, LONGEST = 2, DIGITS + 1
PROMPTS = torch.combinations(torch.arange(DIGITS), with_replacement=True)
GROUP, GROUPS_PER_BATCH = 8, 16
BATCH = GROUP * GROUPS_PER_BATCH
CAPACITY = 8 * BATCH
MAX_STALENESS = 3
CLIP, ENTROPY_BONUS = 0.2, 0.05


class Policy(nn.Module):
    """A causal transformer over the digits and STOP."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.tokens = nn.Embedding(DIGITS + 1, width)
        self.places = nn.Parameter(torch.randn(PROMPT_LENGTH + LONGEST, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, DIGITS + 1))
        self.version: torch.Tensor
        self.register_buffer("version", torch.tensor(0))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the log-probabilities of the token after each of these."""
        hidden = self.tokens(tokens) + self.places[: tokens.shape[1]]
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, causal, is_causal=True)
        return self.head(hidden).log_softmax(-1)


@torch.no_grad()
def complete(policy: Policy, prompts: torch.Tensor) -> TensorDict:
    """Sample a completion of each prompt. Its reward is the share of the answer that it begins."""
    tokens, log_probs = prompts, []
    while len(log_probs) < LONGEST and not (tokens == STOP).any(1).all():
        options = policy(tokens)[:, -1]
        chosen = options.exp().multinomial(1)
        tokens = torch.cat([tokens, chosen], 1)
        log_probs.append(options.gather(1, chosen))
    tokens = tokens[:, PROMPT_LENGTH:]
    stops = (tokens == STOP).long()
    real = stops.cumsum(1) - stops == 0
    first, last = prompts[:, :1], prompts[:, 1:]
    answers = first + torch.arange(tokens.shape[1])
    answers[answers > last] = STOP
    right = ((tokens == answers) & real).cumprod(1).sum(1)
    offsets = nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    return TensorDict(
        prompt=prompts,
        tokens=torch.nested.nested_tensor_from_jagged(tokens[real], offsets),
        log_probs=torch.nested.nested_tensor_from_jagged(torch.cat(log_probs, 1)[real], offsets),
        reward=right / (last - first + 2)[:, 0],
        policy_version=policy.version.expand(len(prompts)),
        batch_size=[len(prompts)],
    )


def generate(buffer: Any, published: Policy, lock: Any, seed: int) -> None:
    """Write groups of completions with the latest weights, until the buffer is shut down."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy = Policy()
    while buffer.is_alive:
        if len(buffer) >= BATCH:  # It counts only fresh rows that wait. More would just go stale.
            time.sleep(0.005)
            continue
        with lock:
            policy.load_state_dict(published.state_dict())
        prompts = PROMPTS[torch.randint(len(PROMPTS), (GROUPS_PER_BATCH,))]
        buffer.extend(complete(policy, prompts.repeat_interleave(GROUP, 0)))


def loss_of(policy: Policy, batch: TensorDict) -> torch.Tensor:
    """Return the clipped objective, in which a completion is judged against its own group."""
    rewards = batch["reward"].view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages, batch = advantages.view(-1, 1), tr.padded(batch)
    tokens, real = batch["tokens"], batch["present", "tokens"]
    options = policy(torch.cat([batch["prompt"], tokens[:, :-1]], 1))[:, PROMPT_LENGTH - 1 :]
    ratios = (options.gather(2, tokens[..., None])[..., 0] - batch["log_probs"]).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    entropy = -(options.exp() * options).sum(-1)
    return -(gains + ENTROPY_BONUS * entropy)[real].mean()


def mean_reward(policy: Policy) -> float:
    """Return the mean reward of new completions of every prompt."""
    return complete(policy, PROMPTS.repeat(GROUP, 1))["reward"].mean().item()


def learn(buffer: Any, policy: Policy, published: Policy, lock: Any, updates: int) -> None:
    """Update the policy once for each batch, publish it, and report on what the batches held."""
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3, fused=True)
    served, staleness, lengths = set(), [], []
    for _ in (progress := tqdm(range(updates), unit="update")):
        batch = buffer.sample(BATCH, wait=True, timeout=120)
        optimizer.zero_grad()
        loss_of(policy, batch).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        policy.version += 1
        with lock:
            published.load_state_dict(policy.state_dict())
        buffer.sampler.consumer_version = policy.version

        served.update(zip(batch["index"].tolist(), batch["index_generation"].tolist(), strict=True))
        staleness.append(batch["staleness"])
        lengths.append(batch["tokens"].offsets().diff())
        progress.set_postfix({"reward": batch["reward"].mean().item()}, refresh=False)
    ages, sizes = torch.cat(staleness), torch.cat(lengths)
    print(f"Of {buffer.write_count} completions, {len(ages)} were served, {len(served)} distinct")
    print(f"Staleness: mean {ages.mean():.2f}, most {ages.max():.0f}")
    print(f"Tokens in one: {sizes.min()} to {sizes.max()}, mean {sizes.float().mean():.1f}")


def train(generators: int, updates: int, seed: int, start: str = "spawn") -> tuple[float, float]:
    """Return the mean reward before and after training."""
    torch.manual_seed(seed)
    policy, published = Policy(), Policy().share_memory()
    published.load_state_dict(policy.state_dict())
    room = CAPACITY * LONGEST * 2 // 3
    buffer = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(CAPACITY, ragged={"tokens": room, "log_probs": room}),
        sampler=tr.PromptGroupSampler(
            samples_per_group=GROUP,
            group_key="prompt",
            whole_groups=True,
            max_staleness=MAX_STALENESS,
        ),
        writer=tr.TensorDictRoundRobinWriter(track_generations=True),
        consume_after_n_samples=1,
        shared=True,
    )
    context: Any = multiprocessing.get_context(start)  # The stubs of its base lack `Process`.
    lock, processes = context.Lock(), []
    try:
        for number in range(generators):
            arguments = (buffer, published, lock, 1_000 + seed * generators + number)
            processes.append(context.Process(target=generate, args=arguments, daemon=True))
            processes[-1].start()
        before = mean_reward(policy)
        learn(buffer, policy, published, lock, updates)
    finally:
        buffer.shutdown()
        for process in processes:
            process.join()
    return before, mean_reward(policy)


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a tiny transformer to count, with GRPO.")
    parser.add_argument("--generators", type=int, default=2, help="how many processes generate")
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the prompts")
    parser.add_argument("--updates", type=int, default=300, help="how many batches to train on")
    args = parser.parse_args()
    if args.updates < 1 or args.generators < 1:
        parser.error("--updates and --generators must be at least 1")

    torch.set_num_threads(1)  # The model is too small to gain from more.
    start = time.monotonic()
    before, after = train(args.generators, args.updates, args.seed)
    seconds = time.monotonic() - start
    print(f"Mean reward: {before:.3f} before, {after:.3f} after {seconds:.0f} seconds")
    return int(after <= before)


if __name__ == "__main__":
    sys.exit(main())
