"""The consuming, staleness-aware, prompt-group and streaming samplers."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torchrl.data
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

import tensorreplay
from tensorreplay import (
    ConsumingSampler,
    PromptGroupSampler,
    StalenessAwareSampler,
    StreamingSliceSampler,
)
from tests.helpers import assert_frequencies, buffer, every_storage, row, rows, serials

LIBS = (tensorreplay, torchrl.data)
histories = st.lists(st.tuples(st.sampled_from("wwwsssae"), st.integers(1, 8)), max_size=25)


@given(histories, st.integers(1, 3), st.sampled_from(["LazyTensorStorage", "ListStorage"]))
def test_consumption_against_a_naive_twin(history, limit, kind):
    rb = buffer(6, kind=kind, consume_after_n_samples=limit)
    left, spent, cursor, serial = {}, [], 0, 0
    for action, count in history:
        if action in "wa":
            count = 1 if action == "a" else count
            slots, spent = spent[:count], spent[count:]
            taken, passed = set(slots), 0
            while len(slots) < count:
                if cursor not in taken or passed >= 6:
                    slots.append(cursor)
                cursor, passed = (cursor + 1) % 6, passed + 1
            if action == "a":
                assert [rb.add(row(serial))] == slots
            else:
                assert rb.extend(rows(serial, serial + count)).tolist() == slots
            left.update({slot: [serial + step, limit] for step, slot in enumerate(slots)})
            serial += count
        elif action == "e" and count > 6:
            rb.empty(empty_write_count=False)
            left, spent, cursor = {}, [], 0
        elif left:
            batch = rb.sample(count)
            assert len(set(batch["index"].tolist())) == len(batch) == min(count, len(left))
            for slot, number in zip(batch["index"].tolist(), serials(batch), strict=True):
                assert left[slot][0] == number
                left[slot][1] -= 1
                if not left[slot][1]:
                    del left[slot]
                    spent.append(slot)
        else:
            with pytest.raises(RuntimeError, match="empty"):
                rb.sample(count)
        assert (len(rb), rb.write_count, rb.can_sample(1)) == (len(left), serial, bool(left))
        rb.sampler.consumption_index.check()


@pytest.mark.parametrize("lib", LIBS)
def test_used_slots_are_refilled_first_and_iteration_ends(lib):
    rb = buffer(8, fill=5, lib=lib, sampler=lib.ConsumingSampler(), batch_size=2)
    used = rb.sample()["index"].tolist()
    assert (rb.stats()["size"], rb.stats()["storage_size"]) == (3, 5)
    assert rb.extend(rows(5, 8)).tolist() == [*used, 5]
    assert [len(batch) for batch in rb] == [2, 2, 2]
    assert len(rb) == 0 and rb.sampler.ran_out
    rb.add(row(9))
    assert not rb.sampler.ran_out and serials(rb.sample()) == [9]


def test_a_used_sample_can_be_written_again_and_a_refused_write_takes_no_slot():
    rb = buffer(8, fill=4, consume_after_n_samples=1)
    batch = rb.sample(4)
    with pytest.raises(tensorreplay.SchemaError):
        rb.extend(batch.exclude("obs"))
    assert len(rb) == 0
    assert torch.equal(rb.extend(batch), batch["index"]) and len(rb) == 4


def test_consumption_is_uniform_and_survives_falling_behind():
    rb = buffer(7, fill=7, consume_after_n_samples=10**6)
    assert_frequencies(torch.cat([rb.sample(3)["index"] for _ in range(500)]), np.ones(7))
    rb = buffer(3000, fill=10, consume_after_n_samples=1)
    used = rb.sample(4)["index"]
    tensorreplay.TensorDictReplayBuffer(storage=rb.storage).extend(rows(10, 2500))
    assert len(rb) == 2496
    rb.mark_update(used[:1])
    assert len(rb) == 2497


@pytest.mark.parametrize("lib", LIBS)
def test_what_consumption_refuses(lib):
    for error, options in [
        (ValueError, {"consume_after_n_samples": 0}),
        (TypeError, {"consume_after_n_samples": True}),
        (ValueError, {"consume_after_n_samples": 1, "prefetch": 1, "batch_size": 1}),
        (ValueError, {"consume_after_n_samples": 1, "sampler": lib.SamplerWithoutReplacement()}),
        (ValueError, {"consume_after_n_samples": 1, "sampler": lib.ConsumingSampler(2)}),
        (ValueError, {"consume_after_n_samples": 1, "storage": lib.LazyTensorStorage(4, ndim=2)}),
        (TypeError, {"consume_after_n_samples": 1, "writer": lib.ImmutableDatasetWriter()}),
    ]:
        with pytest.raises(error):
            lib.TensorDictReplayBuffer(**options)


def versioned(versions, lib=tensorreplay, kind="LazyTensorStorage", **options):
    rb = buffer(len(versions), kind=kind, lib=lib, sampler=lib.StalenessAwareSampler(**options))
    rb.extend(rows(0, len(versions), policy_version=torch.tensor(versions)))
    rb.sampler.consumer_version = max(versions)
    return rb


@every_storage
def test_staleness_weights(kind):
    rb = versioned([3, 0, 2, 3, 1], kind=kind, max_staleness=2)
    batch = rb.sample(1500)
    assert_frequencies(batch["index"], [1, 0, 1 / 2, 1, 1 / 3])
    assert torch.equal(batch["staleness"], 3.0 - batch["policy_version"])
    rb.extend(batch[:1])


@pytest.mark.parametrize("weights", [[1.0, 2.0, 4.0], [1e-6, 2e-6, 1.0]])
def test_distinct_stale_rows_are_drawn_one_after_another(weights):
    table = torch.tensor(weights)
    rb = versioned([2, 1, 0], staleness_weight_fn=lambda staleness: table[staleness.long()])
    pairs = torch.stack([rb.sample(2)["index"] for _ in range(600)])
    chances = [
        (a != b) * weights[a] * weights[b] / (sum(weights) - weights[a])
        for a, b in itertools.product(range(3), repeat=2)
    ]
    assert_frequencies(pairs[:, 0] * 3 + pairs[:, 1], chances)


@pytest.mark.parametrize("lib", LIBS)
def test_staleness_errors(lib):
    rb = versioned([0, 0], lib, max_staleness=0)
    rb.sampler.increment_consumer_version()
    with pytest.raises(RuntimeError, match="exceed max_staleness"):
        rb.sample(1)
    with pytest.raises(KeyError, match="age"):
        versioned([0], lib, version_key="age").sample(1)


def test_stale_rows_cannot_be_sampled_and_bad_weights_are_refused():
    rb = versioned([0, 0], max_staleness=0)
    rb.sampler.consumer_version = 1
    assert not rb.can_sample(1)
    rb.sampler.consumer_version = -1
    with pytest.raises(RuntimeError, match="finite"):
        rb.sample(1)


def completions(prompts, rewards):
    data = TensorDict({"next": {"reward": torch.tensor(rewards)[:, None]}}, [len(prompts)])
    return data.set("query", NonTensorStack(*prompts))


@pytest.mark.filterwarnings("ignore:.*replacement")
@pytest.mark.parametrize("strategy", ["recency", "reward", "variance"])
@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyStackStorage"])
def test_prompt_groups_match_torchrl(strategy, kind):
    twins = [
        buffer(
            12,
            lib=lib,
            kind=kind if lib is tensorreplay else "LazyStackStorage",
            sampler=lib.PromptGroupSampler(samples_per_group=2, strategy=strategy),
        )
        for lib in LIBS
    ]
    for _ in range(4):
        data = completions(list("abcabcabc"), torch.randn(9).tolist())
        chosen = []
        for rb in twins:
            rb.extend(data.clone())
            batch = rb.sample(6)
            assert batch["query"][::2] == batch["query"][1::2]
            chosen.append(sorted(batch["index"].tolist()))
        assert chosen[0] == chosen[1]
    twins[0].sampler._groups.check()


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=7), st.integers(1, 7))
def test_the_variance_strategy_finds_the_widest_subset(rewards, size):
    size = min(size, len(rewards))
    rb = buffer(8, sampler=PromptGroupSampler(num_groups=1, strategy="variance"))
    rb.extend(completions("a" * len(rewards), [float(reward) for reward in rewards]))
    widest = max(map(np.var, itertools.combinations(rewards, size)))
    assert rb.sample(size)["next", "reward"].numpy().var() == pytest.approx(widest, abs=1e-4)


def test_groups_are_uniform_whatever_their_size_and_short_ones_warn():
    rb = buffer(8, sampler=PromptGroupSampler(num_groups=1, group_key="tokens"))
    rb.extend(rows(0, 4, tokens=torch.tensor([[1, 2], [1, 2], [1, 2], [1, 3]])))
    assert_frequencies(torch.cat([rb.sample(1)["index"] for _ in range(600)]), [1, 1, 1, 3])
    with pytest.warns(UserWarning, match="replacement"):
        assert len(rb.sample(5)["tokens"].unique(dim=0)) == 1
    with pytest.raises(ValueError, match="divisible"):
        buffer(8, fill=3, sampler=PromptGroupSampler(num_groups=2, group_key="serial")).sample(3)


@given(histories, st.integers(1, 3), st.randoms(use_true_random=False), st.booleans())
def test_new_slices_match_torchrl(history, length, random, with_ids):
    ours, theirs = (
        buffer(200, lib=lib, sampler=lib.StreamingSliceSampler(slice_len=length)) for lib in LIBS
    )
    episode = 0
    for action, count in history:
        if action in "wa":
            done = torch.tensor([random.random() < 0.2 for _ in range(count)])
            data = TensorDict({"next": {"done": done[:, None]}}, [count])
            if with_ids:
                data["episode"] = episode + done.cumsum(0) - done.long()
                episode += int(done.sum())
            for rb in (ours, theirs):
                rb.extend(data.clone())
        elif action == "e":
            for rb in (ours, theirs):
                rb.empty()
        elif size := min(count, len(theirs.sampler._queued_slices)) * length:
            actual, expected = ours.sample(size), theirs.sample(size)
            for key in ("index", ("next", "done"), ("next", "truncated")):
                assert torch.equal(actual[key], expected[key])


def test_new_slices_that_the_ring_cut_are_dropped_and_the_rest_is_filled_in():
    rb = buffer(7, sampler=StreamingSliceSampler(slice_len=3))
    rb.extend(rows(0, 11, episode=torch.zeros(11)))
    assert serials(rb.sample(3)) == [6, 7, 8]
    rb.extend(rows(11, 12, episode=torch.zeros(1)))
    batch = rb.sample(30)["serial"].reshape(10, 3)
    assert batch[0].tolist() == [9, 10, 11] and (batch.diff() == 1).all()
    assert len(batch[1:, 0].unique()) > 1


def test_new_slices_are_found_past_many_short_episodes():
    rb = buffer(2000, sampler=StreamingSliceSampler(slice_len=2))
    rb.extend(rows(0, 1004, episode=torch.arange(1004).clamp(max=999)))
    assert serials(rb.sample(4)) == [999, 1000, 1001, 1002]


SAMPLERS = {
    "consuming": lambda: ConsumingSampler(2),
    "staleness": lambda: StalenessAwareSampler(
        staleness_weight_fn=torch.exp, version_key="episode"
    ),
    "groups": lambda: PromptGroupSampler(num_groups=2, group_key="episode", strategy="recency"),
    "streaming": lambda: StreamingSliceSampler(slice_len=2),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("route", ["copy", "state_dict", "dumps", "share"])
def test_a_sampler_goes_on_where_it_was(name, route, tmp_path):
    def advance(rb, start):
        torch.manual_seed(start)
        rb.extend(rows(start, start + 12, episode=torch.arange(start, start + 12) // 4 % 5))
        return serials(rb.sample(4))

    rb = buffer(16, sampler=SAMPLERS[name]())
    advance(rb, 0), advance(rb, 12)
    other = copy.deepcopy(rb)
    if route == "share":
        other.share()
    elif route == "state_dict":
        other = buffer(16, sampler=SAMPLERS[name]())
        other.load_state_dict(rb.state_dict())
    elif route == "dumps":
        other = buffer(16, sampler=SAMPLERS[name]())
        rb.dumps(tmp_path)
        other.loads(tmp_path)
    for start in (24, 36):
        assert advance(other, start) == advance(rb, start)
