"""Columns that `update_if_present` adds, and drawing only the groups that have them."""

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.processes.workers import FORK, die_after, run
from tests.samplers.test_groups import SIZE, completions, grouped, groups_in


def patched(rb, index, add_keys=True, **patch):
    generation = rb.writer.generations_of(index)
    return rb.update_if_present(index=index, generation=generation, patch=patch, add_keys=add_keys)


@pytest.mark.parametrize("kind", [tr.LazyTensorStorage, tr.LazyMemmapStorage])
def test_later_writes_may_lack_an_added_column(kind, tmp_path):
    rb = grouped(4, None, kind=kind)
    index = rb.extend(completions([0] * 4))
    with pytest.raises(KeyError):
        patched(rb, index, False, score=torch.ones(4, 2))
    assert patched(rb, index[:3], score=torch.ones(3, 2)).updated_count == 3
    rb.dumps(tmp_path)
    resized = tr.load(tmp_path)
    resized.resize(3)
    resized.add(completions([1])[0])
    assert resized["score"][:, 0].tolist() == [0, 1, 0]
    for each in (rb, tr.load(tmp_path)):
        each.add(completions([1])[0])
        each.extend(completions([1]))
        assert each["score"].tolist() == [[0, 0], [0, 0], [1, 1], [0, 0]]
        with pytest.raises(tr.SchemaError):
            each.extend(completions([1]).set("score", torch.ones(1, 3)))


@pytest.mark.parametrize("shared", [False, True])
def test_a_refused_patch_adds_nothing(shared):
    rb = grouped(shared=shared)
    index = rb.extend(completions([0, 0]))
    for bad in [{"serial": torch.ones(2)}, {"other": torch.ones(3)}, {"next": torch.ones(2)}]:
        with pytest.raises((ValueError, tr.SchemaError)):
            patched(rb, index, score=torch.ones(2), **bad)
    assert "score" not in rb[:] and "added" not in rb.storage._arena.notes


def test_an_ensemble_adds_the_column_to_its_members():
    members = [grouped(uses=None), grouped(uses=None)]
    for member in members:
        member.extend(completions([0] * SIZE))
    ensemble = tr.ReplayBufferEnsemble(*members, sample_from_all=True)
    batch = ensemble.sample(2 * SIZE)
    handle = {"index": batch["index"], "generation": batch["index_generation"]}
    ensemble.update_if_present(**handle, patch={"score": batch["serial"] + 1}, add_keys=True)
    assert [member["score"].tolist() for member in members] == [[1, 2, 3]] * 2


def test_a_ragged_column_is_added_whole_or_not_at_all():
    rb = grouped(kind=lambda size: tr.LazyTensorStorage(size, ragged={"reference": 6}))
    index = rb.extend(completions([0] * SIZE))
    with pytest.raises(tr.SchemaError, match="room"):
        patched(rb, index[:2], reference=[torch.ones(1), torch.ones(7)], score=torch.ones(2))
    assert "score" not in rb[:]
    patched(rb, index[:2], reference=[torch.ones(1), torch.ones(4)])
    assert rb.sample(SIZE)["reference"].offsets().tolist() == [0, 1, 5, 5]


def is_scored(rows):
    return rows.get("scored", torch.zeros(len(rows), dtype=torch.bool))


def generate(rb, part, prompts):
    """Write one row of each group."""
    for prompt in prompts:
        row = completions([prompt], start=prompt * SIZE + part)[0]
        rb.add(row.set("ids", torch.arange(1 + int(row["serial"]) % 5)))


def score(rb, unscored, rows):
    while rows:
        batch = unscored.sample(4, wait=True, timeout=20)
        patch = {
            "reference": batch["ids"] * 0.5,
            "scored": torch.ones(len(batch), dtype=torch.bool),
        }
        handle = {"index": batch["index"], "generation": batch["index_generation"]}
        rows -= rb.update_if_present(**handle, patch=patch, add_keys=True).updated_count


def learn(ready, results, groups):
    for _ in range(groups):
        batch = ready.sample(SIZE, wait=True, timeout=20)
        assert batch["reference"].offsets().diff().tolist() == (1 + batch["serial"] % 5).tolist()
        assert torch.equal(batch["reference"].values(), batch["ids"].values() * 0.5)
        results.extend(TensorDict(serial=batch["serial"].sort().values, batch_size=[SIZE]))


def test_generators_a_scorer_and_two_learners_in_processes():
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(64, ragged={"ids": 400, "reference": 400}),
        writer=tr.TensorDictRoundRobinWriter(track_generations=True),
        shared=True,
    )
    unscored = rb.subset(lambda rows: ~is_scored(rows), consume_after_n_samples=1)
    sampler = tr.PromptGroupSampler(samples_per_group=SIZE, whole_groups=True, max_staleness=0)
    ready = rb.subset(is_scored, sampler=sampler, consume_after_n_samples=1)
    results = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(64), shared=True)
    jobs = [(generate, rb, part, torch.randperm(20).tolist()) for part in range(SIZE)]
    jobs += [(score, rb, unscored, 20 * SIZE), *[(learn, ready, results, 10)] * 2]
    assert run(FORK, *jobs[::-1]) == [0] * len(jobs)
    assert groups_in(results[:]) == torch.arange(20 * SIZE).view(-1, SIZE).tolist()
    generate(rb, 0, [20])
    assert (len(ready), len(unscored), rb[60]["reference"].numel()) == (0, 1, 0)


def die_while_patching(rb, after):
    die_after(after)
    patched(rb, torch.arange(SIZE), score=torch.ones(SIZE), scored=torch.ones(SIZE, dtype=bool))


def test_a_killed_scorer_leaves_all_of_its_patch_or_none():
    for after in range(100, 100_000, 400):
        rb = grouped(shared=True)
        rb.extend(completions([0] * SIZE))
        finished = run(FORK, (die_while_patching, rb, after)) == [0]
        rb.extend(completions([1]))
        rows = rb.storage[:SIZE]
        values = torch.cat([rows.get("score", torch.zeros(SIZE)), is_scored(rows)])
        assert values.unique().tolist() in ([1], [finished])
        if finished:
            break
