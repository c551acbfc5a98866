"""Whole groups, a staleness bound and consume-once, alone and together."""

import collections
import copy
import random
import threading

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.helpers import assert_frequencies

SIZE = 3


def completions(prompts, versions=0, start=0):
    serial = start + torch.arange(len(prompts))
    return TensorDict(
        query=torch.tensor(prompts),
        policy_version=torch.tensor(versions).expand(len(prompts)),
        serial=serial,
        next={"reward": serial.float()},
        batch_size=[len(prompts)],
    )


def grouped(capacity=32, uses=1, shared=False, kind=tr.LazyTensorStorage, **options):
    options = {"samples_per_group": SIZE, "whole_groups": True} | options
    return tr.TensorDictReplayBuffer(
        storage=kind(capacity),
        sampler=tr.PromptGroupSampler(**options),
        writer=tr.TensorDictRoundRobinWriter(track_generations=True),
        consume_after_n_samples=uses,
        shared=shared,
    )


def groups_in(batch):
    return sorted(batch["serial"].view(-1, SIZE).tolist())


@pytest.mark.parametrize("uses", [None, 1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_against_a_naive_twin(seed, uses, tmp_path):
    rng, capacity, bound = random.Random(seed), 17, [None, 0, 2, 2][seed]
    rb, version, serial = grouped(capacity, uses, seed == 3, max_staleness=bound), 0, 0
    length, stored = 0, {}  # By slot: serial, prompt, version and draws.

    def waiting():
        fresh = [r for r in stored.values() if bound is None or version - r[2] <= bound]
        return sorted(row for row in fresh if uses is None or row[3] < uses)

    for step in range(100):
        action = rng.choice(["write"] * 5 + ["sample"] * 4 + ["version", "remove", "copy"])
        if action == "write":
            prompts = [rng.randrange(3) for _ in range(rng.randint(1, 5))]
            versions = [version - rng.choice([0, 0, 0, 1, 3]) for _ in prompts]
            left = waiting()
            slots = rb.extend(completions(prompts, versions, serial)).tolist()
            if uses and len(left) + len(slots) <= capacity == len(rb.storage) == length:
                assert not any(stored.get(slot) in left for slot in slots)  # No leak of room.
            for slot, *row in zip(slots, prompts, versions, strict=True):
                stored[slot], serial = [serial, *row, 0], serial + 1
        elif action == "version" and bound is not None:
            rb.sampler.consumer_version = version = version + (1 if uses else rng.randint(-1, 2))
        elif action == "remove" and stored:
            rb.remove(torch.tensor([slot := rng.choice(sorted(stored))]))
            del stored[slot]
        elif action == "copy" and seed < 3:
            if step % 4:
                rb = copy.deepcopy(rb)
            else:
                rb.dumps(tmp_path / "saved")
                rb = tr.load(tmp_path / "saved")
        by_prompt = collections.defaultdict(list)
        for row in waiting():
            by_prompt[row[1]].append(row[0])
        whole = [
            rows[n * SIZE : (n + 1) * SIZE]
            for rows in by_prompt.values()
            for n in range(len(rows) // SIZE)
        ]
        assert [rb.can_sample(n * SIZE) for n in (1, 2, 3)] == [len(whole) >= n for n in (1, 2, 3)]
        assert len(rb) == len(waiting() if uses else stored)
        length, count = len(rb.storage), rng.randint(1, 2)
        if action == "sample" and len(whole) < count:
            with pytest.raises(RuntimeError, match="Cannot sample"):
                rb.sample(count * SIZE)
        elif action == "sample":
            batch = rb.sample(count * SIZE)
            assert batch["serial"].unique().numel() == count * SIZE
            assert all(group in whole for group in groups_in(batch))
            if bound is not None:
                assert batch["staleness"].tolist() == (version - batch["policy_version"]).tolist()
            for slot in batch["index"].tolist():
                stored[slot][3] += 1
        rb.sampler._groups.check()


def test_sample_waits_for_the_last_row_of_a_group():
    rb = grouped()
    rb.extend(completions([5, 6, 5, 6]))
    with pytest.raises(TimeoutError):
        rb.sample(SIZE, wait=True, timeout=0.01)
    threading.Timer(0.02, rb.extend, [completions([6], start=4)]).start()
    assert groups_in(rb.sample(SIZE, wait=True, timeout=60)) == [[1, 3, 4]]
    with pytest.raises(ValueError, match="not divisible"):
        rb.sample(SIZE + 1, wait=True)


def test_whole_groups_are_drawn_evenly_and_evaluation_uses_none_up():
    rb = grouped()
    rb.extend(completions([0] * 7 + [1] * 3 + [2] * 2))
    firsts = torch.stack([rb.evaluation_sample(SIZE)["serial"][0] for _ in range(300)])
    assert_frequencies(firsts // 3, [1, 1, 1])
    assert len(rb) == 12


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("reward", [[3, 2, 1], [6, 5, 4]]), ("recency", [[1, 2, 3], [4, 5, 6]])],
)
def test_a_strategy_chooses_within_a_larger_group(strategy, expected):
    rb = grouped(strategy=strategy)
    rb.extend(completions([0] * 7))
    assert groups_in(rb.sample(2 * SIZE)) == expected and len(rb) == 1


def test_iteration_ends_with_the_whole_groups_and_mark_update_revives_one():
    rb = grouped().subset(lambda rows: rows["query"] < 4, batch_size=2 * SIZE)
    rb.extend(completions([0, 1, 2, 3, 4] * SIZE + [0]))
    batches = list(rb)
    assert len(batches) == 2 and len(rb) == 1 and not rb.can_sample(SIZE)
    rb.mark_update(batches[0]["index"])
    assert groups_in(rb.sample()) == groups_in(batches[0])


def test_without_whole_groups_repeats_count_as_one_draw():
    rb = grouped(uses=2, whole_groups=False, kind=tr.LazyStackStorage)
    rb.extend(completions([7, 7]))
    with pytest.warns(UserWarning, match="replacement"):
        assert [(len(rb.sample(SIZE)), len(rb)) for _ in range(2)] == [(SIZE, 2), (SIZE, 0)]
    assert not rb.can_sample(SIZE)


def test_fresh_rows_are_served_once_and_stale_ones_give_up_their_slots(tmp_path):
    sampler = tr.StalenessAwareSampler(max_staleness=1)
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(6), sampler=sampler, consume_after_n_samples=1
    )
    rb.extend(completions([0] * 6, [2, 2, 1, 0, 1, 0]))
    sampler.consumer_version = 2
    assert rb.extend(completions([0, 0], 2, start=6)).tolist() == [3, 5]
    first = rb.sample(4)["serial"].tolist()
    rb.dumps(tmp_path)
    moved = tr.load(tmp_path)
    moved.resize(9)
    for each in (rb, tr.load(tmp_path), moved):
        assert sorted(first + each.sample(4)["serial"].tolist()) == [0, 1, 2, 4, 6, 7]
        assert not each.can_sample(1)
        with pytest.raises(RuntimeError, match="used up"):
            each.sample(1)


def test_a_load_into_a_buffer_that_was_made_alike_draws_the_same(tmp_path):
    saved, loaded = (grouped(max_staleness=1) for _ in range(2))
    saved.extend(completions(list(range(8)) * SIZE, [0, 1, 2, 2] * 6))
    saved.sampler.consumer_version = 2
    saved.sample(SIZE)
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    draws = []
    for rb in (saved, loaded):
        torch.manual_seed(1)
        draws.append([groups_in(rb.sample(SIZE)) for _ in range(5)])
        assert not rb.can_sample(SIZE)
    assert draws[0] == draws[1]


def test_groups_stay_whole_in_an_ensemble():
    members = [grouped(), grouped()]
    for number, member in enumerate(members):
        member.extend(completions([number] * SIZE, start=number * SIZE))
    ensemble = tr.ReplayBufferEnsemble(*members, sample_from_all=True)
    assert groups_in(ensemble.sample(2 * SIZE)) == [[0, 1, 2], [3, 4, 5]]
    assert not ensemble.can_sample(2 * SIZE)


def test_what_is_refused():
    with pytest.raises(TypeError, match="needs samples_per_group"):
        tr.PromptGroupSampler(num_groups=2, whole_groups=True)
    with pytest.raises(AttributeError, match="max_staleness"):
        grouped().sampler.max_staleness = 1
    with pytest.raises(ValueError, match="conflicts"):
        grouped(max_sample_count=2)
    with pytest.raises(ValueError, match="new sampler"):
        tr.ReplayBuffer(sampler=grouped(uses=None).sampler, consume_after_n_samples=1)
