"""Real Breakout steps under a random policy. A long run is kept in the temporary folder."""

import functools
import io
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import zstandard
from tensordict import TensorDict

CHUNK_STEPS = 1_000
RECORDINGS = Path(tempfile.gettempdir())  # Read at import: each row has its own, soon deleted.
FIELDS = ("pixels", "next_pixels", "action", "reward", "terminated", "truncated", "episode")


def breakout(count: int) -> Iterator[TensorDict]:
    """Yield `count` steps in chunks, with both 4x84x84 stacks just as Gymnasium gave them."""
    for chunk in [_short(count)] if count <= CHUNK_STEPS else _recorded(count):
        yield _as_steps({name: torch.from_numpy(chunk[name]) for name in FIELDS})


@functools.cache
def _short(count: int) -> Mapping[str, np.ndarray]:
    return next(_play(count))


def _recorded(count: int) -> Iterator[Mapping[str, np.ndarray]]:
    folder = RECORDINGS / f"tensorreplay-breakout-{count}"
    if not (folder / "complete").exists():
        folder.mkdir(exist_ok=True)
        for number, chunk in enumerate(_play(count)):
            packed = io.BytesIO()
            np.savez(packed, **chunk)
            (folder / f"{number:05}.npz.zst").write_bytes(zstandard.compress(packed.getvalue()))
        (folder / "complete").touch()
    for path in sorted(folder.glob("*.npz.zst")):
        with np.load(io.BytesIO(zstandard.decompress(path.read_bytes()))) as chunk:
            yield chunk


def _play(count: int) -> Iterator[dict[str, np.ndarray]]:
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1))
    env = gym.wrappers.FrameStackObservation(env, 4)
    env.action_space.seed(0)
    pixels, episode = env.reset(seed=0)[0], 0
    for start in range(0, count, CHUNK_STEPS):
        played = []
        for _ in range(min(CHUNK_STEPS, count - start)):
            action = env.action_space.sample()
            after, reward, terminated, truncated, _ = env.step(action)
            played.append((pixels, after, action, reward, terminated, truncated, episode))
            pixels = after
            if terminated or truncated:
                pixels, episode = env.reset()[0], episode + 1
        yield dict(zip(FIELDS, map(np.array, zip(*played, strict=True)), strict=True))


def _as_steps(chunk: dict[str, torch.Tensor]) -> TensorDict:
    ends = {name: chunk[name][:, None] for name in ("terminated", "truncated")}
    ends["done"] = ends["terminated"] | ends["truncated"]
    after = {"pixels": chunk["next_pixels"], "reward": chunk["reward"][:, None].float(), **ends}
    return TensorDict(
        pixels=chunk["pixels"],
        action=chunk["action"],
        collector={"traj_ids": chunk["episode"]},
        next=after,
        **{name: torch.zeros_like(flag) for name, flag in ends.items()},
        batch_size=[len(chunk["action"])],
    )
