import pytest
import torch
import torchrl.data

import tensorreplay as tr
from tests.helpers import assert_frequencies, assert_same, every_storage
from tests.trajectories.data import episodes, filled, in_order, interleaved, reached


def her(data, capacity=32, kind="LazyTensorStorage", reward_fn=reached, lib=tr, **options):
    storage = getattr(lib, kind)(capacity, **({"ndim": 2} if data.ndim > 1 else {}))
    rb = lib.HERReplayBuffer(reward_fn, storage=storage, **{"her_ratio": 1.0, **options})
    rb.extend(data)
    return rb


def pairs(batch):
    return set(zip(*(batch[k].flatten().tolist() for k in ("serial", "desired_goal")), strict=True))


@every_storage
def test_the_final_goal_is_the_state_after_the_last_action(kind):
    data = episodes(3, ids=False)
    rb = her(data, kind=kind, strategy="final", sampler=in_order())
    batch = rb.sample(3)
    assert batch["desired_goal"].tolist() == batch["next", "desired_goal"].tolist() == [[3]] * 3
    assert batch["next", "reward"].flatten().tolist() == [0, 0, 1]
    assert_same(rb[torch.arange(3)], data)


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("lengths", [(4, 4, 4, 2), (14,)])
def test_goals_come_from_later_in_the_episode_after_wraparound(lengths, ids):
    data = episodes(*lengths, ids=ids)
    data["next", "done"][-1] = data["next", "terminated"][-1] = False
    owner, rb = data["owner"].tolist(), her(data, 10)
    later = {(a, b + 1) for a in range(4, 14) for b in range(a, 14) if owner[a] == owner[b]}
    assert pairs(rb.sample(2000)) == later
    rb.strategy = "final"
    assert pairs(rb.sample(500)) == set(dict(sorted(later)).items())


@pytest.mark.parametrize(
    ("strategy", "weights"),
    [
        ("future", [0, 0, 0, 0, 1, 1, 1]),
        ("final", [0, 0, 0, 0, 0, 0, 1]),
        ("episode", [0, 0, 0, 1, 1, 1, 1]),
        ("random", [0, 1, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_goals_are_uniform_over_the_strategys_steps(strategy, weights):
    batch = her(episodes(2, 4, 1), strategy=strategy).sample(20_000)
    assert_frequencies(batch["desired_goal"][batch["serial"] == 3], weights)


def test_interleaved_and_vectorized_environments():
    ends = {(0, 3), (1, 3), (2, 3), (3, 5), (4, 5)}
    assert pairs(her(interleaved(3, 2), strategy="final").sample(200)) == ends
    lanes = torch.stack([episodes(3, 2, ids=False), episodes(5, first=10, ids=False)])
    ends |= {(serial, 15) for serial in range(10, 15)}
    assert pairs(her(lanes, strategy="final").sample(300)) == ends


def test_without_a_next_achieved_goal_batches_are_torchrls():
    def reward_fn(rows):
        return (rows["achieved_goal"] == rows["desired_goal"]).float()

    data = episodes(3, 4, 3).exclude(("next", "achieved_goal"))
    options = {"reward_fn": reward_fn, "strategy": "final", "her_ratio": 0.75}
    batches = [
        her(data, lib=lib, sampler=in_order(lib), **options).sample(10)
        for lib in (tr, torchrl.data)
    ]
    assert_same(*batches, ignore=())


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"sampler": tr.SliceSampler(slice_len=3)},
        lambda: {"sampler": tr.PrioritizedSliceSampler(9, 1, 1, slice_len=3)},
        lambda: {"sampler": tr.SliceSampler(slice_len=3, output_layout="batch_time")},
        lambda: {"sample_unit": tr.Sequence(3)},
    ],
)
def test_a_slice_or_sequence_gets_one_goal_that_lies_ahead(parts):
    rb = her(episodes(6, 7), her_ratio=0.5, views=[tr.NStep(2, 0.5)], **parts())
    batch = rb.sample(120).reshape(-1, 3)
    changed, kept = batch.chunk(2)
    assert (kept["desired_goal"] == -1).all()
    goals, serials = changed["desired_goal"][..., 0], changed["serial"]
    assert (goals == goals[:, :1]).all()
    assert torch.equal(goals, changed["next", "desired_goal"][..., 0])
    assert ((goals > serials) & ((goals <= 6) == (serials < 6))).all()
    expected = (goals == serials + 1) + 0.5 * (goals == serials + 2)
    assert torch.equal(changed["next", "reward"][..., 0], expected)


def test_members_of_an_ensemble_relabel_and_sum_by_themselves():
    def member(first):
        views = [tr.Hindsight(reached, her_ratio=1, strategy="final"), tr.NStep(3, 0.5)]
        return filled(episodes(3, first=first), sampler=tr.PrioritizedSampler(9, 1, 1), views=views)

    rb = tr.ReplayBufferEnsemble(member(0), member(10), sample_from_all=True)
    batch = rb.sample(60)
    assert torch.equal(batch["next", "reward"][..., 0], 0.5 ** (2 - batch["serial"] % 10))
    rb.update_priority(batch, batch["serial"].float())
    assert rb[1].sampler.priorities.tolist() == [10, 11, 12]


def test_a_generator_makes_goals_repeatable_with_prefetch():
    def goals(seed):
        generator = torch.Generator().manual_seed(seed)
        rb = her(episodes(20), generator=generator, batch_size=8, prefetch=2, sampler=in_order())
        return [rb.sample()["desired_goal"].tolist() for _ in range(4)]

    assert goals(0) == goals(0) != goals(1)


@pytest.mark.parametrize("key", ["goal_key", "achieved_goal_key", "reward_key", "end_key"])
def test_a_mistyped_key_lists_the_stored_ones(key):
    with pytest.raises(KeyError, match=r"typo.*stored keys"):
        her(episodes(3), **{key: "typo"}).sample(2)


def test_bad_settings_and_rewards():
    for options in ({"her_ratio": 1.1}, {"strategy": "past"}):
        with pytest.raises(ValueError, match=r"her_ratio|past"):
            her(episodes(3), **options)
    with pytest.raises(RuntimeError, match=r"shape \[4, 1\], got \[3\]"):
        her(episodes(3), reward_fn=lambda rows: torch.zeros(3)).sample(4)
