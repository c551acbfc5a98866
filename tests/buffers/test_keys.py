"""`sample(keys=...)` gives what `sample()` would, less the other keys, and copies no more."""

import copy

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import tensorreplay as tr
from tensorreplay.storages.columns import Columns
from tensorreplay.storages.packing.group import Group

KEYS = ["action", ("next", "state")]
WANTED = {"action", ("next", "state")}


def steps(count=12, first=0):
    number = torch.arange(first, first + count + 1)
    seen = TensorDict(
        pixels=number.view(-1, 1).expand(-1, 512).to(torch.uint8),
        state=number * 1.0,
        achieved_goal=number,
        batch_size=[count + 1],
    )
    data, number = seen[:-1].clone(), number[:-1]
    data["next"] = seen[1:].clone().update({"reward": number / 2, "done": number % 4 == 3})
    return data.update({"action": number, "desired_goal": -number})


def keys_of(batch):
    return set(batch.keys(True, True))


def filled(storage=None, data=None, kind=tr.TensorDictReplayBuffer, **options):
    storage = tr.LazyTensorStorage(12) if storage is None else storage
    rb = kind(storage=storage, **options)
    rb.extend(steps() if data is None else data)
    return rb


def reached(rows):
    return (rows["next", "achieved_goal"] == rows["desired_goal"]) + rows["state"]


def hindsight(**options):
    return tr.Hindsight(reached, **options)


def prioritized():
    return tr.PrioritizedSampler(12, 0.6, 0.4)


def packed():
    return tr.LazyTensorStorage(
        12, deduplicate={"pixels": 1}, compress=True, dtypes={("next", "state"): torch.float16}
    )


def lanes(**options):
    return filled(tr.LazyTensorStorage(12, ndim=2), steps().view(3, 4), **options)


SPARING = {
    "plain": filled,
    "memmap": lambda: filled(tr.LazyMemmapStorage(12)),
    "adopted": lambda: tr.TensorDictReplayBuffer(storage=tr.TensorStorage(steps())),
    "packed": lambda: filled(packed()),
    "shared": lambda: filled(shared=True),
    "shared prioritized": lambda: filled(shared=True, sampler=prioritized()),
    "lanes": lanes,
    "lanes, slices": lambda: lanes(sampler=tr.SliceSampler(slice_len=2)),
    "slices": lambda: filled(sampler=tr.SliceSampler(slice_len=2)),
    "prioritized": lambda: filled(sampler=prioritized()),
    "subset": lambda: filled().subset([1, 2, 3]),
    "limited": lambda: filled(rate_limiter=tr.RateLimiter(1, 100)),
    "n-step": lambda: filled(packed(), views=[tr.NStep(3, 0.9)]),
    "sequence": lambda: filled(sample_unit=tr.Sequence(3), sampler=prioritized()),
    "hindsight": lambda: filled(views=[hindsight(reward_inputs=["state"]), tr.NStep(2, 0.9)]),
    "exact": lambda: tr.ReplayBufferEnsemble(filled(), filled(packed()), mix="exact"),
    "parts": lambda: tr.ReplayBufferEnsemble(filled(), filled(), sample_from_all=True),
    "stand-ins": lambda: tr.ReplayBufferEnsemble(
        filled(views=[tr.NStep(2, 0.9)]), filled(sampler=prioritized()), mix="exact"
    ),
    "slices beside rows": lambda: tr.ReplayBufferEnsemble(
        filled(sampler=tr.SliceSampler(slice_len=2)), filled(), mix="exact"
    ),
    "nested": lambda: tr.ReplayBufferEnsemble(SPARING["exact"](), filled(), mix="exact"),
}


class WithSum(tr.View):
    def apply(self, batch, index, info, storage):
        return batch.set("action", batch["pixels"].sum(-1))


class OwnSample(tr.TensorDictReplayBuffer):
    def _sample(self, batch_size):
        batch, info = super()._sample(batch_size)
        return summed(batch), info


def summed(batch):
    return batch.set("action", batch["pixels"].sum(-1))


OTHERS = {
    "list": lambda: filled(tr.ListStorage(12)),
    "list, n-step": lambda: filled(tr.ListStorage(12), views=[tr.NStep(2, 0.9)]),
    "lazy stack": lambda: filled(tr.LazyStackStorage(12)),
    "compressed list": lambda: filled(tr.CompressedListStorage(12)),
    "transform": lambda: filled(transform=summed),
    "collate": lambda: filled(collate_fn=summed),
    "own view": lambda: filled(views=[WithSum()]),
    "own _sample": lambda: filled(kind=OwnSample),
    "any reward": lambda: filled(views=[hindsight()]),
    "member's transform": lambda: tr.ReplayBufferEnsemble(
        filled(transform=summed), filled(tr.ListStorage(12)), mix="exact"
    ),
    "ensemble's transform": lambda: tr.ReplayBufferEnsemble(filled(), filled(), transform=summed),
}


def both(rb, keys):
    """Return a sample of `keys`, and the whole one that a copy draws in its place."""
    twin = copy.deepcopy(rb)
    torch.manual_seed(1)
    some = rb.sample(8, keys=keys)
    torch.manual_seed(1)
    return some, twin.sample(8)


@pytest.mark.parametrize("keys", [KEYS, [("next", "reward")], []], ids=str)
@pytest.mark.parametrize("name", SPARING | OTHERS)
def test_the_batch_is_the_whole_one_less_the_other_keys(name, keys):
    some, whole = both((SPARING | OTHERS)[name](), keys)
    flags = {("next", "done")} if "slices" in name else set()
    metadata = keys_of(whole) - keys_of(steps()) | flags
    assert keys_of(some) == set(keys) | metadata
    assert some.batch_size == whole.batch_size
    for key in keys_of(some):
        torch.testing.assert_close(some[key], whole[key])


@pytest.mark.parametrize("name", SPARING)
def test_other_leaves_are_not_copied_or_decoded(name, monkeypatch):
    rb = SPARING[name]()
    rb.sample(8, keys=KEYS)

    def only_small(method):
        def checked(self, *args):
            assert not any(path[-1] == "pixels" for path in self.schema.paths)
            return method(self, *args)

        return checked

    monkeypatch.setattr(Columns, "gather", only_small(Columns.gather))
    monkeypatch.setattr(Group, "decode", None)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert keys_of(rb.sample(64, keys=KEYS)) >= WANTED
    assert all(event.cpu_memory_usage < 64 * 512 for event in profile.events())


@pytest.mark.parametrize("name", ["plain", "packed", "limited", "n-step", "list", "nested"])
@pytest.mark.parametrize("key", ["actoin", ("next", "action"), ("action", "x")])
def test_an_unknown_key_lists_the_stored_ones_and_draws_nothing(name, key):
    rb = (SPARING | OTHERS)[name]()
    before = rb.stats(), torch.get_rng_state().tolist()
    with pytest.raises(KeyError, match=r"stored keys are .*'desired_goal'"):
        rb.sample(8, keys=["state", key])
    assert (rb.stats(), torch.get_rng_state().tolist()) == before


def test_keys_may_be_branches_metadata_or_one_string():
    rb = filled(packed())
    some, whole = both(rb, ("next", ("next", "state"), "index"))
    assert (some == whole.select("next", "index")).all()
    assert keys_of(rb.sample(2, keys="state")) == {"state", "index"}
    with pytest.raises(TypeError, match="list of keys"):
        rb.sample(2, keys=3)


@pytest.mark.parametrize("name", ["plain", "parts"])
def test_keys_choose_among_what_a_transform_makes(name):
    rb = SPARING[name]().append_transform(lambda batch: batch.rename_key_("state", "input"))
    assert set(rb.sample(2, keys=["input"]).keys()) == {"input", "index"}
    with pytest.raises(KeyError, match=r"batch has the keys .*'input'"):
        rb.sample(2, keys=["inptu"])


def test_a_view_may_say_what_it_needs():
    class Modest(tr.View):
        added_keys = ("double",)

        def needed_keys(self):
            return ["state"]

        def apply(self, batch, index, info, storage):
            assert "pixels" not in batch
            return batch.set("double", batch["state"] * 2)

    batch = filled(views=[Modest()]).sample(4, keys=["action"])
    assert keys_of(batch) == {"action", "double", "index"}


def test_n_step_still_refuses_next_keys_that_are_not_stored():
    rb = filled(views=[tr.NStep(2, 0.9, next_keys=["after"])])
    with pytest.raises(KeyError, match="next_keys"):
        rb.sample(2, keys=["action"])


def test_a_plan_is_kept_and_follows_the_storage():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(12))
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample(2, keys=["next"])
    rb.extend(steps())
    assert rb._own_port.keyed(KEYS) is rb._own_port.keyed(KEYS[::-1])
    rb.sample(2, keys=["next"])
    rb["next", "bonus"] = torch.ones(12)
    assert rb.sample(2, keys=["next"])["next", "bonus"].all()
    rb.resize(1)
    assert rb.sample(2, keys=["next"])["next", "state"].tolist() == [12, 12]


@pytest.mark.parametrize("name", ["plain", "packed", "n-step", "exact"])
def test_out_is_an_earlier_sample_of_the_same_keys(name):
    rb = SPARING[name]()
    out = rb.sample(8, keys=KEYS).zero_()
    assert rb.sample(8, keys=KEYS, out=out) is out
    assert (out["next", "state"] > out["action"]).all() and "pixels" not in out


def test_prefetched_batches_come_first():
    sampler = tr.SamplerWithoutReplacement(shuffle=False)
    rb = filled(sampler=sampler, prefetch=2, batch_size=2, transform=lambda batch: batch)
    batches = [rb.sample(keys=["action"] if turn else None) for turn in range(6)]
    assert torch.cat([batch["action"] for batch in batches]).tolist() == list(range(12))
    assert all(keys_of(batch) == {"action", "index"} for batch in batches[1:])


def test_priorities_go_back_from_a_sample_of_some_keys():
    rb = SPARING["sequence"]()
    batch = rb.sample(1, keys=["action"])
    rb.update_priority(batch, torch.full((3,), 5.0))
    assert rb.sampler.priorities[batch["anchor_index"][0]] == 5


@pytest.mark.parametrize("dense", [False, True])
def test_a_member_may_lack_a_key(dense):
    members = filled(), filled(data=steps().exclude("action"))
    rb = tr.ReplayBufferEnsemble(*members, sample_from_all=True, dense=dense)
    batch = rb.sample(4, keys=["action"])
    if dense:
        assert batch["present", "action"].tolist() == [[True, True], [False, False]]
        assert set(batch.keys()) == {"action", "index", "present"}
    else:
        assert [set(part.keys()) for part in batch] == [{"action", "index"}, {"index"}]


@tensorclass
class Step:
    big: torch.Tensor
    small: torch.Tensor


def test_other_containers():
    def sampled(data, keys, storage=tr.LazyTensorStorage):
        return filled(storage(4), data, tr.ReplayBuffer).sample(2, keys=keys)

    ones = torch.ones(4)
    nested = {"a": {"b": ones, "c": ones}, "pair": (ones, ones), "d": ones}
    batch = sampled(nested, [("a", "b"), "pair"])
    assert (list(batch), list(batch["a"]), len(batch["pair"])) == (["a", "pair"], ["b"], 2)
    assert list(sampled([{"a": 1, "b": 2}], ["b"], tr.ListStorage)) == ["b"]
    for storage in (tr.LazyTensorStorage, tr.ListStorage):
        step = sampled(Step(ones, ones, batch_size=[4]), ["small"], storage)
        assert step.big is None and step.small.all()
    agents = [TensorDict(x=torch.ones(4, size), y=ones, batch_size=[4]) for size in (1, 2)]
    data = TensorDict(agents=lazy_stack(agents, 1), batch_size=[4])
    assert keys_of(sampled(data, [("agents", "y")])["agents"][:, 1]) == {"y"}
    text = TensorDict(task="lift", x=ones, y=ones, batch_size=[4])
    assert set(sampled(text, ["task"]).keys()) == {"task"}
    with pytest.raises(KeyError):
        sampled(ones, ["x"])


def test_a_multi_agent_buffer_checks_every_policy_before_it_draws():
    rb = tr.MultiAgentReplayBuffer({name: tr.PolicyReplayBuffer(12) for name in "ab"})
    rb.extend(TensorDict(a=steps(), b=steps().exclude("action"), batch_size=[12]))
    with pytest.raises(KeyError, match="'action'"):
        rb.sample(2, keys=["action"])
    assert not rb.stats()["a"]["sample_calls"]
    batch = rb.sample(2, keys=iter(["state"]))
    assert all("state" in part and "pixels" not in part for part in batch.values())
    assert "pixels" not in rb.sample(2, "a", keys=["action"])
