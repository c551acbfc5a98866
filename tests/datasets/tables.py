"""Tables of known episodes, and the files that hold them."""

import h5py
import numpy as np

EPISODES = [(3, True), (4, False), (2, True), (4, False)]


def table(episodes=EPISODES):
    """D4RL's arrays for (length, terminated) pairs. Step t of episode e observes 100 e + t."""
    seen = np.array([100 * e + t for e, (n, _) in enumerate(episodes) for t in range(n)], "f4")
    last = np.array([t == n - 1 for n, _ in episodes for t in range(n)])
    ended = np.array([flag for n, flag in episodes for _ in range(n)])
    return {
        "observations": np.stack([seen, -seen], 1),
        "next_observations": np.stack([seen + 1, -seen - 1], 1),
        "actions": seen.astype(np.int64),
        "rewards": seen / 2,
        "terminals": last & ended,
        "timeouts": last & ~ended,
    }


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def by_episode(arrays, episodes=EPISODES):
    edges = np.cumsum([length for length, _ in episodes])[:-1]
    pieces = zip(*(np.split(array, edges) for array in arrays.values()), strict=True)
    return [dict(zip(arrays, piece, strict=True)) for piece in pieces]


def expected(episodes=EPISODES, *, has_next=True):
    """(episode, observation, next observation, terminated, truncated) for each step."""
    steps = []
    for number, (length, terminated) in enumerate(episodes):
        length -= not (has_next or terminated)
        for time in range(length):
            last, seen = time == length - 1, 100 * number + time
            after = seen if last and terminated and not has_next else seen + 1
            steps.append((number, seen, after, last and terminated, last and not terminated))
    return steps


def found(rb):
    """The same for a buffer, having checked the layout of its steps."""
    rows = rb[:]
    after, seen = rows["next"], rows["observation"][:, 0]
    assert after["reward"].shape == after["done"].shape == (len(rb), 1)
    assert (after["done"] == after["terminated"] | after["truncated"]).all()
    assert not (rows["done"] | rows["terminated"] | rows["truncated"]).any()
    assert (rows["action"] == seen).all() and (after["reward"][:, 0] == seen / 2).all()
    columns = (after["observation"], after["terminated"], after["truncated"])
    lists = (rows["episode"].tolist(), seen.tolist(), *(c[:, 0].tolist() for c in columns))
    return list(zip(*lists, strict=True))


def write(folder, kind, arrays):
    """Save with the real library. The suffix is left neutral, as the contents tell the format."""
    path = folder / "dataset.bin"
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            for name, array in arrays.items():
                file.create_dataset(
                    name, data=array, compression="gzip" if np.ndim(array) else None
                )
    else:
        with path.open("wb") as file:
            (np.savez if kind == "npz" else np.savez_compressed)(file, **arrays)
    return path
