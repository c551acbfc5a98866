"""Episodes whose rows say where they belong."""

import torch
from tensordict import TensorDict

import tensorreplay


def episodes(*lengths, first=0, truncated=False, ids=True):
    """Whole episodes. `serial` counts rows from `first`, and each step leads to `serial + 1`."""
    sizes = torch.tensor(lengths)
    episode = torch.arange(len(lengths)).repeat_interleave(sizes)
    time = torch.cat([torch.arange(length) for length in lengths])
    done = (time == sizes[episode] - 1)[:, None]
    serial = torch.arange(len(time)) + first
    data = TensorDict(
        {
            "serial": serial,
            "owner": episode + first,
            "step_count": time[:, None],
            "is_init": (time == 0)[:, None],
            "achieved_goal": serial[:, None].clone(),
            "desired_goal": torch.full((len(time), 1), -1),
            "next": {
                "serial": serial + 1,
                "achieved_goal": serial[:, None] + 1,
                "desired_goal": torch.full((len(time), 1), -1),
                "reward": torch.ones(len(time), 1),
                "done": done,
                "terminated": done & (not truncated),
                "truncated": done & truncated,
            },
        },
        [len(time)],
    )
    return data.set("episode", episode + first) if ids else data


def interleaved(*lengths):
    """The same episodes, as environments that step together write them."""
    data = episodes(*lengths)
    return data[data["step_count"][:, 0].argsort(stable=True)]


def reached(rows):
    return (rows["next", "achieved_goal"] == rows["desired_goal"]).float()


def filled(data, capacity=None, *, lib=tensorreplay, kind="LazyTensorStorage", **kwargs):
    options = {"ndim": data.ndim} if data.ndim > 1 else {}
    storage = getattr(lib, kind)(capacity or data.numel() + 2 * data.shape[0], **options)
    rb = lib.TensorDictReplayBuffer(storage=storage, **kwargs)
    rb.extend(data)
    return rb


def in_order(lib=tensorreplay):
    return lib.SamplerWithoutReplacement(shuffle=False)


def slices_of(batch):
    """The serial numbers of a flat batch, cut after each row that is marked truncated."""
    ends = batch["next", "truncated"].flatten().nonzero().flatten() + 1
    return [tuple(part.tolist()) for part in batch["serial"].tensor_split(ends)[:-1]]
