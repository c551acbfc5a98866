"""A buffer for every sampler, writer, storage, view and ensemble, and a script to run on it."""

import torch

import tensorreplay as tr
from tests.processes.workers import serial_rows

CAPACITY = 32
BATCH = 4


def steps(start, count):
    """Serial-numbered rows, in episodes of five, with every key that some part reads."""
    rows = serial_rows(start, count, width=2)
    serial = rows["serial"]
    score, done = (serial * 37 % 101).float(), (serial % 5 == 4)[:, None]
    goal = serial[:, None].float()
    rows.update({"episode": serial // 5, "score": score, "td_error": score + 1})
    rows.update({"policy_version": -(serial % 3), "prompt": serial % 3, "member": serial % 2})
    rows.update({"state": 3 * goal, "desired_goal": goal, "achieved_goal": goal})
    rows["next"].update({"done": done, "terminated": done, "reward": goal, "achieved_goal": goal})
    return rows


def reached(rows):
    return (rows["next", "achieved_goal"] == rows["desired_goal"]).float()


def plain(storage=None, **parts):
    storage = tr.LazyTensorStorage(CAPACITY) if storage is None else storage
    return tr.TensorDictReplayBuffer(storage=storage, **parts)


def prioritized():
    return plain(sampler=tr.PrioritizedSampler(CAPACITY, 0.7, 0.5))


def ensemble(*members, key="member", **options):
    return tr.ReplayBufferEnsemble(*members, routing_key=key, **options)


def from_parts():
    return ensemble(
        storages=tr.StorageEnsemble(tr.LazyTensorStorage(CAPACITY), tr.LazyMemmapStorage(CAPACITY)),
        samplers=tr.SamplerEnsemble(tr.RandomSampler(), tr.SamplerWithoutReplacement()),
        writers=tr.WriterEnsemble(tr.RoundRobinWriter(), tr.RoundRobinWriter()),
    )


SAMPLERS = {
    "ConsumingSampler": lambda: tr.ConsumingSampler(2),
    "FIFOSampler": tr.FIFOSampler,
    "MixInSampler": lambda: tr.MixInSampler(0.5),
    "PrioritizedMixInSampler": lambda: tr.PrioritizedMixInSampler(
        0.5, max_capacity=CAPACITY, alpha=0.7, beta=0.5
    ),
    "PrioritizedSampler": lambda: tr.PrioritizedSampler(CAPACITY, 0.7, 0.5),
    "PrioritizedSliceSampler": lambda: tr.PrioritizedSliceSampler(CAPACITY, 0.7, 0.5, slice_len=2),
    "PromptGroupSampler": lambda: tr.PromptGroupSampler(num_groups=2, group_key="prompt"),
    "RandomSampler": tr.RandomSampler,
    "SamplerWithoutReplacement": tr.SamplerWithoutReplacement,
    "SliceSampler": lambda: tr.SliceSampler(slice_len=2),
    "SliceSamplerWithoutReplacement": lambda: tr.SliceSamplerWithoutReplacement(slice_len=2),
    "SoftmaxSampler": lambda: tr.SoftmaxSampler("score"),
    "StalenessAwareSampler": lambda: tr.StalenessAwareSampler(max_staleness=2),
    "StreamingSliceSampler": lambda: tr.StreamingSliceSampler(slice_len=2),
}
WRITERS = {
    "DiversityWriter": lambda: tr.DiversityWriter("score", "state", cutoff=4),
    "ReservoirWriter": tr.ReservoirWriter,
    "RoundRobinWriter": lambda: tr.RoundRobinWriter(track_generations=True),
    "TensorDictMaxValueWriter": lambda: tr.TensorDictMaxValueWriter("score"),
    "TensorDictRoundRobinWriter": tr.TensorDictRoundRobinWriter,
}
BUFFERS = {
    "LazyTensorStorage compress": lambda: plain(tr.LazyTensorStorage(CAPACITY, compress="a")),
    **{name: lambda make=make: plain(sampler=make()) for name, make in SAMPLERS.items()},
    **{name: lambda make=make: plain(writer=make()) for name, make in WRITERS.items()},
    "ImmutableDatasetWriter": lambda: plain(
        tr.TensorStorage(steps(0, CAPACITY)), writer=tr.ImmutableDatasetWriter()
    ),
    "LazyMemmapStorage": lambda: plain(tr.LazyMemmapStorage(CAPACITY)),
    "LazyTensorStorage narrowed": lambda: plain(
        tr.LazyTensorStorage(CAPACITY, dtypes={"score": torch.float16})
    ),
    "LazyTensorStorage ndim=2": lambda: plain(
        tr.LazyTensorStorage(CAPACITY, ndim=2), sampler=tr.PrioritizedSampler(CAPACITY, 0.7, 0.5)
    ),
    "TensorStorage": lambda: plain(tr.TensorStorage(steps(1000, CAPACITY).contiguous().clone())),
    "NStep": lambda: plain(views=[tr.NStep(n=3, gamma=0.5)]),
    "TokenBudgetSampler": lambda: plain(
        tr.LazyTensorStorage(CAPACITY, ragged={"state": 100}),
        sampler=tr.TokenBudgetSampler(3, "state"),
        transform=tr.padded,
    ),
    "Windows": lambda: plain(views=[tr.Windows({"state": [-1, 0, 2]})]),
    "Sequence": lambda: plain(sample_unit=tr.Sequence(2)),
    "Transition": lambda: plain(sample_unit=tr.Transition()),
    "HERReplayBuffer Hindsight": lambda: tr.HERReplayBuffer(
        reached, storage=tr.LazyTensorStorage(CAPACITY)
    ),
    "ReplayBufferEnsemble": lambda: ensemble(plain(), prioritized(), p=[1, 3]),
    "ReplayBufferEnsemble exact": lambda: ensemble(plain(), prioritized(), mix="exact"),
    "ReplayBufferEnsemble priority": lambda: ensemble(prioritized(), prioritized(), mix="priority"),
    "ReplayBufferEnsemble epoch": lambda: ensemble(plain(), plain(), mix="epoch"),
    "ReplayBufferEnsemble scheduled": lambda: ensemble(
        plain(), plain(), mix="exact", schedule=[(0, [1, 0]), (8, [0, 1])]
    ),
    "ReplayBufferEnsemble nested": lambda: ensemble(
        ensemble(prioritized(), prioritized(), plain(), key="prompt", mix="exact"),
        plain(),
        mix="exact",
    ),
    "OfflineToOnlineReplayBuffer": lambda: tr.OfflineToOnlineReplayBuffer(
        plain(tr.TensorStorage(steps(1000, CAPACITY).clone())), online_buffer=prioritized()
    ),
    "StorageEnsemble SamplerEnsemble WriterEnsemble": from_parts,
}
"""By the public names that each one tests."""
REFUSED = {
    "CompressedListStorage": lambda: tr.CompressedListStorage(CAPACITY),
    "LazyStackStorage": lambda: tr.LazyStackStorage(CAPACITY),
    "ListStorage": lambda: tr.ListStorage(CAPACITY),
}


def leaves(rb):
    """The buffers that hold rows."""
    return (
        [leaf.buffer for leaf in rb._roster.leaves()]
        if isinstance(rb, tr.ReplayBufferEnsemble)
        else [rb]
    )


def seed(rb, number):
    """Make the next draws the same in every process, which otherwise each has its own stream."""
    torch.manual_seed(number)
    for _, part in rb._walk():
        if hasattr(part, "salt"):
            part.salt = 0


def write(rb, turn):
    rows = steps(10 * turn, 10)
    if not isinstance(rb.writer, tr.ImmutableDatasetWriter):
        return rb.extend(rows.reshape(2, 5) if rb.storage.ndim == 2 else rows)


def read(rb, turn):
    if isinstance(rb.sampler, tr.StalenessAwareSampler) and turn % 3 == 0:
        rb.sampler.consumer_version = turn // 3
    sample = rb.sample(BATCH)
    rb.update_priority(sample, (sample["serial"] % 7 + turn).float())
    return sample


def contents(rb, turn):
    return [(len(leaf), leaf.write_count, leaf[:]) for leaf in leaves(rb)]


def empty(rb, turn):
    if not isinstance(rb.writer, tr.ImmutableDatasetWriter):
        rb.empty()


SCRIPT = [
    *[write, read, read] * 5,  # Past the capacity. Alternate calls go to the other process.
    *(contents, contents, empty, write, write, read, read, contents),
]


def perform(rb, place):
    """Make one call of the script, and return its result in plain Python."""
    seed(rb, place)
    return as_lists(SCRIPT[place](rb, SCRIPT[:place].count(write)))


def as_lists(value):
    if isinstance(value, (list, tuple)):
        return [as_lists(each) for each in value]
    if hasattr(value, "batch_size") and hasattr(value, "items"):
        return {key: as_lists(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value
