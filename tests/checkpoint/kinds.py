"""One small buffer of every kind, and a program that exercises each.

The format-1 fixtures were written from these recipes, so add to them and never change one.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

import tensorreplay as tr

CAPACITY, EPISODE, BATCH, WRITTEN = 16, 5, 4, 3
"""A round writes `WRITTEN` steps and samples `BATCH`."""


def steps(start, stop, *keys):
    """Steps of episodes of five, with stacks of two frames, and any of some further `keys`."""
    serial = torch.arange(start, stop)
    frame = (serial + serial // EPISODE * 7)[:, None, None] + torch.arange(3)[:, None]
    frames = frame.expand(-1, 3, 4).float()
    done = (serial % EPISODE == EPISODE - 1)[:, None]
    more = {
        "score": (serial * 7 % 11).float(),
        "version": serial // 4,
        "prompt": serial % 2,
        "desired_goal": torch.full((len(serial), 1), -1.0),
        ("next", "achieved_goal"): serial[:, None].float(),
        ("next", "reward"): serial[:, None] / 4,
    }
    data = {"obs": frames[:, :2], ("next", "obs"): frames[:, 1:], ("next", "done"): done}
    return TensorDict(data | {key: more[key] for key in keys}, len(serial)).clone()


def writes(*keys):
    return lambda rb, start, stop: rb.extend(steps(start, stop, *keys))


def learn(rb, turn):
    """Sample, and send errors back where they count."""
    batch = rb.sample(BATCH)
    if is_tensor_collection(batch) and "priority_weight" in batch.keys():  # noqa: SIM118
        errors = (torch.arange(batch.numel()) * 3 + turn) % 7 + 0.5
        rb.update_tensordict_priority(batch.clone().set("td_error", errors.reshape(batch.shape)))
    return batch


def stored(rb):
    """A buffer's rows, counts and priorities."""
    if isinstance(rb, tr.ReplayBufferEnsemble):
        return {str(name): stored(member) for name, member in rb.members.items()}
    rows = rb.storage[:] if len(rb.storage) else None
    priorities = getattr(rb.sampler, "priorities", None)
    return {"rows": rows, "length": len(rb), "written": rb.write_count, "priorities": priorities}


@dataclass(frozen=True)
class Kind:
    make: Callable[[], Any]
    write: Callable[[Any, int, int], Any] = field(default_factory=writes)
    read: Callable[[Any, int], Any] = learn
    contents: Callable[[Any], Any] = stored
    code: dict[str, Any] = field(default_factory=dict)
    """What `tensorreplay.load` has to be given."""

    def play(self, rb, start, stop):
        """Run some rounds, and return what they sampled. The first writes a few episodes."""
        batches = []
        for turn in range(start, stop):
            first = (turn + 2) * WRITTEN if turn else 0
            self.write(rb, first, (turn + 3) * WRITTEN)
            batches.append(plain(self.read(rb, turn)))
        return batches

    def used(self, rounds=5):
        """A buffer that has wrapped around, and has been sampled and updated."""
        rb = self.make()
        self.play(rb, 0, rounds)
        return rb

    def held(self, rb):
        return plain(self.contents(rb))


def plain(value):
    """Spell any batch in JSON's values, exactly."""
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "shape": list(value.shape), "values": _flat(value)}
    if isinstance(value, LazyStackedTensorDict):
        return plain(list(value.tensordicts))
    if isinstance(value, dict) or is_tensor_collection(value):
        return {str(key): plain(value[key]) for key in sorted(value.keys(), key=str)}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return value


def _flat(tensor):
    return [each if math.isfinite(each) else str(each) for each in tensor.flatten().tolist()]


def buffer(storage=None, **kwargs):
    storage = tr.LazyTensorStorage(CAPACITY) if storage is None else storage
    return tr.TensorDictReplayBuffer(storage=storage, **kwargs)


def prioritized(storage=None, **kwargs):
    storage = tr.LazyTensorStorage(CAPACITY) if storage is None else storage
    return tr.TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=storage, **kwargs)


def sampled_by(sampler, *keys, **kwargs):
    return Kind(lambda: buffer(sampler=sampler(), **kwargs), writes(*keys))


def in_storage(storage):
    return Kind(lambda: buffer(storage()))


def reached(rows):
    return (rows["next", "achieved_goal"] == rows["desired_goal"]).float()


def doubled(batch):
    return batch.set("obs", batch["obs"] * 2)


def write_objects(rb, start, stop):
    rb.extend(
        [{"text": f"é{n}", "x": torch.arange(n % 3), "n": (n, None)} for n in range(start, stop)]
    )


def write_pytree(rb, start, stop):
    serial = torch.arange(start, stop)
    rb.extend({"x": serial.bfloat16(), "pair": (serial > 4, [serial[:, None].to(torch.uint8)])})


def write_text(rb, start, stop):
    rows = [TensorDict(x=torch.tensor(n), text=f"row {n}") for n in range(start, stop)]
    rb.extend(torch.stack(rows))


def of_wide_rows(storage):
    def sums(rb):
        return [rb[slot]["wide"].sum() for slot in range(len(rb))]

    return Kind(
        lambda: buffer(storage()), write_wide, lambda rb, _: rb.sample(BATCH)["wide"].sum(1), sums
    )


def write_versions(rb, start, stop):
    rb.extend(steps(start, stop, "version"))
    rb.sampler.consumer_version = stop // 4


def write_wide(rb, start, stop):
    """Rows of several blocks in all, so that a repeated save writes a patch."""
    wide = torch.arange(start, stop, dtype=torch.uint8)[:, None].expand(-1, 6000)
    rb.extend(TensorDict(wide=wide, batch_size=[stop - start]))


def noisy_frames(start, stop):
    """Frames with from no noise to nothing else, so that they compress to unlike sizes."""
    frames = torch.zeros(stop - start, 1600, dtype=torch.uint8)
    for frame, serial in zip(frames, range(start, stop), strict=True):
        count, generator = serial % 5 * 400, torch.Generator().manual_seed(serial)
        frame[:count] = torch.randint(256, (count,), generator=generator)
    return frames.view(-1, 40, 40)


def write_noisy(rb, start, stop):
    stacks = noisy_frames(start, stop + 2).unfold(0, 2, 1).movedim(-1, 1)
    rb.extend(TensorDict(pixels=stacks[:-1], next={"pixels": stacks[1:]}, batch_size=stop - start))


def of_noisy_frames(**options):
    def digests(rows):
        stacks = torch.stack([rows["pixels"], rows["next", "pixels"]], 1)
        return [zlib.crc32(each.numpy().tobytes()) for each in stacks]

    return Kind(
        lambda: buffer(tr.LazyTensorStorage(CAPACITY, **options)),
        write_noisy,
        lambda rb, _: digests(rb.sample(BATCH)),
        lambda rb: digests(rb[:]) if len(rb) else None,
    )


def write_envs(rb, start, stop):
    rb.extend(torch.stack([steps(start, stop), steps(start + 102, stop + 102)]))


def write_members(rb, start, stop):
    for number, member in enumerate(rb.members.values()):
        if isinstance(member, tr.ReplayBufferEnsemble):
            write_members(member, start, stop)
        elif not isinstance(member.writer, tr.ImmutableDatasetWriter):
            member.extend(steps(start + 100 * number, stop + 100 * number))


def write_online(rb, start, stop):
    rb.extend(steps(start, stop))
    rb.anneal(stop, 60)


def write_unlike(rb, start, stop):
    rb[0].extend(steps(start, stop))
    rb[1].extend(steps(start, stop, "score").select("score"))


def ensemble(*members, write=write_members, read=learn, **kwargs):
    return Kind(lambda: tr.ReplayBufferEnsemble(*(m() for m in members), **kwargs), write, read)


def on_one_storage():
    storage = tr.LazyTensorStorage(CAPACITY)
    return tr.ReplayBufferEnsemble(prioritized(storage), buffer(storage), sample_from_all=True)


def regrouped():
    rb = tr.ReplayBufferEnsemble(buffer(), buffer(), names=["old", "kept"], mix="exact")
    rb.remove_member("old")
    rb.add_member(prioritized(), name="new", weight=2.0)
    return rb


def dataset():
    return buffer(tr.TensorStorage(steps(500, 510)), writer=tr.ImmutableDatasetWriter())


def write_joint(rb, start, stop):
    rb.extend(
        TensorDict(
            cat=steps(start, stop), mouse=steps(start + 51, stop + 51), batch_size=[stop - start]
        )
    )


def learn_jointly(rb, turn):
    batch = rb.sample(BATCH)
    errors = torch.arange(BATCH) - turn / 2
    rb.update_priority(batch, errors if "index" in batch.keys() else {"cat": errors})  # noqa: SIM118
    return batch


def independent():
    cat = tr.PolicyReplayBuffer(CAPACITY, prioritized=True, anneal_steps=50)
    mouse = tr.PolicyReplayBuffer(CAPACITY, unit="sequences", length=3, burn_in=1)
    return tr.MultiAgentReplayBuffer({"cat": cat, "mouse": mouse})


def lockstep():
    joint = tr.PolicyReplayBuffer(CAPACITY, prioritized=True)
    return tr.MultiAgentReplayBuffer(joint, policy_map={"cat": "cat", "mouse": "mouse"})


def multi_agent(make):
    return Kind(make, write_joint, learn_jointly, lambda rb: [stored(rb[n]) for n in rb.policies])


def seed_states(count, generator):
    start = torch.randint(100, (count,), generator=generator)
    return TensorDict(state=start.float(), start=start, batch_size=[count])


def roll_out(pool, turn):
    """Commit the last round's plan, and leave a new one outstanding."""
    for plan in pool.outstanding():
        pool.commit(plan, plan["state"] + 1)
    return pool.plan(2)


GOALS = "desired_goal", ("next", "achieved_goal"), ("next", "reward")
KINDS = {
    "flat": Kind(buffer),
    "generator": Kind(lambda: buffer(generator=torch.Generator().manual_seed(1))),
    "prioritized": Kind(prioritized),
    "prefetch": Kind(
        lambda: prioritized(batch_size=BATCH, prefetch=2, transform=doubled),
        code={"transform": doubled},
    ),
    "pytree": Kind(
        lambda: tr.PrioritizedReplayBuffer(alpha=1, beta=1, storage=tr.LazyTensorStorage(CAPACITY)),
        write_pytree,
    ),
    "text": Kind(buffer, write_text),
    "two_dimensions": Kind(lambda: prioritized(tr.LazyTensorStorage(32, ndim=2)), write_envs),
    "compact": Kind(lambda: buffer(checkpointer=tr.FlatStorageCheckpointer())),
    "wide": of_wide_rows(lambda: tr.LazyTensorStorage(CAPACITY)),
    "shared": Kind(lambda: prioritized(shared=True)),
    "rate_limited": Kind(
        lambda: tr.RateLimitedReplayBuffer(
            samples_per_insert=2, storage=tr.LazyTensorStorage(CAPACITY)
        )
    ),
    "rate_limiter": Kind(
        lambda: buffer(rate_limiter=tr.RateLimiter(min_size=2, samples_per_insert=2, timeout=0))
    ),
    "list": Kind(
        lambda: tr.ReplayBuffer(storage=tr.ListStorage(CAPACITY), collate_fn=list),
        write_objects,
        code={"collate_fn": list},
    ),
    "list_prioritized": Kind(lambda: prioritized(tr.ListStorage(CAPACITY))),
    "lazy_stack": in_storage(lambda: tr.LazyStackStorage(CAPACITY)),
    "memmap": in_storage(lambda: tr.LazyMemmapStorage(CAPACITY)),
    "tensor": in_storage(lambda: tr.TensorStorage(steps(200, 200 + CAPACITY))),
    "interleaved": in_storage(lambda: tr.LazyTensorStorage(CAPACITY, interleave=True)),
    "deduplicated": in_storage(lambda: tr.LazyTensorStorage(CAPACITY, deduplicate={"obs": 2})),
    "compressed": in_storage(lambda: tr.LazyTensorStorage(CAPACITY, compress="obs")),
    "narrowed": in_storage(lambda: tr.LazyTensorStorage(CAPACITY, dtypes={"obs": torch.uint8})),
    "compressed_zstd": of_wide_rows(
        lambda: tr.LazyTensorStorage(CAPACITY, compress={"wide": "zstd"})
    ),
    "compressed_lz4": of_wide_rows(
        lambda: tr.LazyTensorStorage(CAPACITY, compress={"wide": "lz4"})
    ),
    "noisy_zstd": of_noisy_frames(compress={"pixels": "zstd"}),
    "noisy_lz4_deduplicated": of_noisy_frames(
        compress={"pixels": "lz4"}, deduplicate={"pixels": 2}
    ),
    "compressed_list": of_wide_rows(lambda: tr.CompressedListStorage(CAPACITY)),
    "without_replacement": Kind(
        lambda: buffer(tr.TensorStorage(steps(200, 214)), sampler=tr.SamplerWithoutReplacement())
    ),
    "slices": sampled_by(lambda: tr.SliceSampler(slice_len=2)),
    "slice_epochs": sampled_by(
        lambda: tr.SliceSamplerWithoutReplacement(slice_len=2, drop_last=True), batch_size=BATCH
    ),
    "prioritized_slices": sampled_by(
        lambda: tr.PrioritizedSliceSampler(CAPACITY, alpha=0.7, beta=0.5, slice_len=2)
    ),
    "streaming_slices": sampled_by(lambda: tr.StreamingSliceSampler(slice_len=2)),
    "consuming": sampled_by(lambda: tr.ConsumingSampler(2)),
    "fifo": sampled_by(tr.FIFOSampler),
    "mix_in": sampled_by(lambda: tr.MixInSampler(0.6)),
    "prioritized_mix_in": sampled_by(
        lambda: tr.PrioritizedMixInSampler(0.6, max_capacity=CAPACITY, alpha=0.7, beta=0.5)
    ),
    "softmax": sampled_by(lambda: tr.SoftmaxSampler("score"), "score"),
    "staleness": Kind(
        lambda: buffer(sampler=tr.StalenessAwareSampler(version_key="version")), write_versions
    ),
    "prompt_groups": sampled_by(
        lambda: tr.PromptGroupSampler(num_groups=2, group_key="prompt"), "prompt"
    ),
    "sequences": Kind(lambda: buffer(sample_unit=tr.Sequence(2, burn_in=1))),
    "subgoals": Kind(lambda: buffer(sample_unit=tr.SubgoalTriplet())),
    "n_step": Kind(
        lambda: prioritized(sample_unit=tr.Transition(), views=[tr.NStep(n=3, gamma=0.5)]),
        writes(("next", "reward")),
    ),
    "hindsight": Kind(
        lambda: tr.HERReplayBuffer(reached, storage=tr.LazyTensorStorage(CAPACITY)),
        writes(*GOALS),
        code={"reward_fn": reached},
    ),
    "hindsight_view": Kind(
        lambda: buffer(views=[tr.Hindsight(reached, strategy=tr.HindsightStrategy.FINAL)]),
        writes(*GOALS),
        code={"reward_fn": reached},
    ),
    "top_k": Kind(
        lambda: buffer(writer=tr.TensorDictMaxValueWriter(rank_key="score")), writes("score")
    ),
    "diversity": Kind(
        lambda: buffer(writer=tr.DiversityWriter("score", "obs", cutoff=3)), writes("score")
    ),
    "reservoir": Kind(lambda: buffer(writer=tr.ReservoirWriter())),
    "ensemble": ensemble(buffer, prioritized, p=[1, 3]),
    "ensemble_unlike": ensemble(buffer, buffer, write=write_unlike, sample_from_all=True),
    "ensemble_by_priority": ensemble(prioritized, prioritized, mix="priority"),
    "ensemble_epochs": ensemble(dataset, dataset, mix="epoch"),
    "ensemble_nested": ensemble(regrouped, buffer, mix="exact"),
    "ensemble_one_storage": Kind(on_one_storage, write_members),
    "offline_to_online": Kind(
        lambda: tr.OfflineToOnlineReplayBuffer(dataset(), online_buffer=prioritized()), write_online
    ),
    "ensemble_scheduled": ensemble(
        dataset,
        prioritized,
        mix="exact",
        names=["offline", "online"],
        schedule={0: [3, 1], 9: [0, 1]},
    ),
    "multi_agent_independent": multi_agent(independent),
    "multi_agent_lockstep": multi_agent(lockstep),
    "rollout_pool": Kind(
        lambda: tr.RolloutStateBuffer(tr.LazyTensorStorage(6), seed_states, max_lead=3),
        lambda pool, start, stop: None,
        roll_out,
        lambda pool: [pool[:], pool.stats()] if len(pool.storage) else None,
        {"seed_fn": seed_states},
    ),
}


def windowed(**kwargs):
    statistics = tr.Statistics(["obs"]).update(steps(0, 9))
    return {"views": [tr.Windows({"obs": [-1, 0]}), tr.Normalize(["obs"], statistics)], **kwargs}


def write_tokens(rb, start, stop):
    rb.extend({"ids": [[n] * (n % 4 + 1) for n in range(start, stop)]})


LATER = {
    "windows": Kind(lambda: prioritized(**windowed())),
    "mixture": Kind(
        lambda: tr.ReplayBufferEnsemble(
            buffer(), buffer(), **windowed(adapters=[tr.Adapter({"next.obs": None}), None])
        ),
        write_members,
    ),
    "token_budget": Kind(
        lambda: buffer(
            tr.LazyTensorStorage(CAPACITY, ragged={"ids": 30}),
            sampler=tr.TokenBudgetSampler(7, "ids"),
            transform=tr.padded,
        ),
        write_tokens,
        contents=lambda rb: rb[:] if len(rb) else None,
        code={"transform": tr.padded},
    ),
}
"""Kinds that format 1 did not have."""
