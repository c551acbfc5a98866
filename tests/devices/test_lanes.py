"""Returns, sequences, windows and slices are found on the device as on the host, without a wait."""

import contextlib
import itertools
import random

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.helpers import assert_same
from tests.trajectories.data import in_order, reached

STATISTICS = {"state": {"mean": [1.0, 2.0], "std": [2.0, 4.0]}}
VIEWS = {
    "n-step": lambda: [tr.NStep(3, 0.5)],
    "long returns, factors": lambda: [tr.NStep(10**6, 0.5, env_discount_key=("next", "factor"))],
    "named flags": lambda: [
        tr.NStep(4, 0.5, done_key="over", truncated_key=("next", "terminated"), fragmented=False)
    ],
    "sequence": lambda: [tr.Sequence(3, burn_in=2, bootstrap=1)],
    "stopping": lambda: [tr.Sequence(3, "stop", burn_in=1, dilation=2)],
    "resets": lambda: [tr.Sequence(4, "include_reset", burn_in=1)],
    "windows": lambda: [tr.Windows({"state": [-3, 0], "action": [1, 2, 1 << 30], "over": [-3, 0]})],
    "stacked": lambda: [
        tr.Sequence(2, burn_in=1),
        tr.NStep(3, 0.5),
        tr.Windows({"state": [-1, 0], ("next", "state"): [-1, 1]}),
        tr.Normalize(["state", ("next", "state")], STATISTICS),
    ],
}
SLICES = {
    "strict": {"slice_len": 3},
    "padded": {"slice_len": 4, "strict_length": False, "pad_output": True, "span": (2, True)},
    "by time": {"num_slices": 4, "output_layout": "batch_time", "span": 1, "end_key": "over"},
}
LAYOUTS = {
    "lanes": (3, ()),
    "lanes, ids": (3, ("episode", "is_init")),
    "ring": (0, ("is_init",)),
    "ring, ids": (0, ("episode",)),
    "ring, environments": (0, ("episode", "collector")),
}


def steps(lanes, length, extras=(), chance=0.08):
    """Random steps. Their numbers are whole, so that sums are exact in any order."""
    shape = (lanes, length) if lanes else (length,)

    def flag():
        return torch.rand(*shape, 1) < chance

    def numbers(high, *row):
        return torch.randint(high, (*shape, *row))

    after = {"terminated": flag(), "truncated": flag(), "factor": numbers(6).clamp(max=2) / 2}
    after |= {"done": after["terminated"] | flag(), "reward": numbers(4, 1).float()}
    after["state"] = numbers(99, 2).float()
    rows = {"state": numbers(99, 2).float(), "action": numbers(99), "over": flag().float()}
    optional = {
        "episode": (numbers(8) == 0).int(),
        "is_init": torch.rand(*shape, 2) < 0.3,
        "collector": {"env_ids": numbers(2)},
    }
    return TensorDict({**rows, "next": after, **{key: optional[key] for key in extras}}, shape)


def buffer(device, lanes, length=14, **parts):
    storage = tr.LazyTensorStorage(length * (lanes or 1), ndim=1 + bool(lanes), device=device)
    return tr.TensorDictReplayBuffer(storage=storage, **parts)


def history(buffers, lanes, extras, turns=8):
    """Do the same to each buffer, and yield after each change."""
    torch.manual_seed(seed := len(extras) + lanes)
    choose = random.Random(seed).randint
    for turn in range(turns):
        data, ended = steps(lanes, choose(1, 8) if turn else 5, extras), choose(0, 1)
        index = torch.tensor([[1, 2]] if lanes else [1])
        for rb in buffers:
            rb.extend(data)
            if turn in (2, 4, 5):
                rb.end_episodes([ended] if turn > 2 and (lanes or "collector" in extras) else None)
            if turn == 3:
                rb.storage[:]["next", "done"][tuple(index[0].view(-1).tolist())].logical_not_()
                rb.mark_update(index)
            if turn == 6:  # Which leaves a second seam.
                rb.storage.set(2, data[..., 0])
            if turn == 7:
                rb.remove(index)
        yield turn


def without_float64(accelerator):
    return contextlib.nullcontext() if accelerator.real else accelerator.without_float64()


def covering(names):
    """Pair each name with two layouts, and so each layout with several names."""
    layouts = itertools.cycle(LAYOUTS)
    return [(name, next(layouts)) for name in names for _ in range(2)]


@pytest.mark.parametrize(("views", "layout"), covering(VIEWS))
def test_views_give_what_they_do_on_the_host(accelerator, views, layout):
    lanes, extras = LAYOUTS[layout]
    with without_float64(accelerator):
        pair = [
            buffer(device, lanes, sampler=in_order(), views=VIEWS[views](), writer=tracking())
            for device in (accelerator.device, "cpu")
        ]
        for _ in history(pair, lanes, extras):
            assert_same(*(rb.sample(len(rb)) for rb in pair), ignore=())


def tracking():
    return tr.TensorDictRoundRobinWriter(track_generations=True)


def seeded(rb, size):
    torch.manual_seed(size)
    try:
        return rb.sample(size)
    except RuntimeError as error:
        assert "sufficient length" in str(error)
        return TensorDict()


@pytest.mark.parametrize(("options", "layout"), covering(SLICES))
def test_one_seed_draws_the_same_slices_as_on_the_host(accelerator, options, layout):
    lanes, extras = LAYOUTS[layout]
    size = 16 if options == "by time" else 120
    with without_float64(accelerator):
        pair = [
            buffer(on, lanes, sampler=tr.SliceSampler(**SLICES[options]), views=[tr.NStep(3, 0.5)])
            for on in (accelerator.device, "cpu")
        ]
        for _ in history(pair, lanes, extras):
            with torch.random.fork_rng(devices=[]):
                assert_same(*(seeded(rb, size) for rb in pair), ignore=())


@pytest.mark.parametrize("extras", [(), ("episode",)])
def test_one_stored_step_is_an_episode(accelerator, extras):
    data = steps(0, 1, extras)
    for parts in (
        lambda: {"views": VIEWS["stacked"]()},
        lambda: {"sampler": tr.SliceSampler(**SLICES["padded"])},
    ):
        pair = [buffer(device, 0, **parts()) for device in (accelerator.device, "cpu")]
        for rb in pair:
            rb.extend(data)
        assert_same(*(rb.sample(4) for rb in pair), ignore=())


def test_steps_too_far_for_lanes_come_from_the_table(accelerator):
    data = ending_at(1500, length=2000)
    views = [tr.NStep(1200, 1), tr.Windows({"action": [-1100, 1100]})]
    pair = [
        buffer(on, 0, 2000, sampler=in_order(), views=views) for on in (accelerator.device, "cpu")
    ]
    for rb in pair:
        rb.extend(data.exclude("state"))
    assert_same(*(rb.sample(400) for rb in pair), ignore=())


def ending_at(*lasts, length):
    data = steps(0, length, chance=0)
    data["next", "done"][list(lasts)] = True
    return data


def test_slices_choose_an_episode_and_then_a_start(accelerator):
    rb = buffer(accelerator.device, 0, 9, sampler=tr.SliceSampler(slice_len=2))
    rb.extend(ending_at(1, 2, length=8))
    starts = rb.sample(16_000)["index"][::2, 0].cpu().bincount(minlength=8) / 8000
    expected = torch.tensor([0.5, 0, 0, 0.125, 0.125, 0.125, 0.125, 0])
    assert torch.equal(starts == 0, expected == 0)
    torch.testing.assert_close(starts, expected, atol=0.03, rtol=0)


def test_slices_are_refused_as_soon_as_the_last_long_episode_is_cut(accelerator):
    rb = buffer(accelerator.device, 0, 8, sampler=tr.SliceSampler(slice_len=3))
    rb.extend(ending_at(3, length=4))
    for _ in range(5):
        rb.extend(ending_at(0, length=1))
        assert rb.sample(30)["index"].max() == 3
    rb.extend(ending_at(0, length=1))
    with pytest.raises(RuntimeError, match="longest stored has 2"):
        rb.sample(3)


def prioritized(device, lanes, *views):
    sampler = tr.PrioritizedSampler(14 * (lanes or 1), alpha=1, beta=1)
    return buffer(device, lanes, sampler=sampler, views=views)


@pytest.mark.parametrize(
    ("lanes", "options"), [(0, {}), (3, {"episode_boundary": "stop", "dilation": 2})]
)
def test_anchors_get_the_priorities_that_they_do_on_the_host(accelerator, lanes, options):
    ours, host = pair = [
        prioritized(device, lanes, tr.Sequence(3, burn_in=1, **options))
        for device in (accelerator.device, "cpu")
    ]
    late = None
    for _ in history(pair, lanes, (), turns=6):
        if late is not None:
            ours.update_tensordict_priority(late.to(accelerator.device))
            host.update_tensordict_priority(late)
            torch.testing.assert_close(ours.sampler.priorities.cpu(), host.sampler.priorities)
            assert ours.dropped_updates == host.dropped_updates
        late = host.sample(20)
        late["td_error"] = torch.rand(80).where(late["validity_mask"], torch.nan)
    assert host.dropped_updates


@pytest.mark.parametrize("bad", [-1, torch.nan, torch.inf])
def test_a_maximum_does_not_hide_a_bad_priority(accelerator, bad):
    rb = prioritized(accelerator.device, 0, tr.Sequence(2, "stop"))
    rb.extend(ending_at(length=4))
    batch = rb.sample(2).set("td_error", torch.tensor([2, bad, 2, 2]).to(accelerator.device))
    with pytest.raises(tr.PriorityError):
        rb.update_tensordict_priority(batch)
        _ = rb.sampler.priorities
    assert rb.sampler.priorities.tolist() == [1] * 4


def counted(accelerator, rb, data, turns=6):
    """Return the counts of several writes, samples and updates, that go round the ring."""
    ones = torch.ones(1024).to(accelerator.device)

    def turn():
        rb.extend(data)
        assert rb.can_sample(12)
        batch = rb.sample(12)
        errors = ones[: batch.numel()].view(batch.shape)
        rb.update_tensordict_priority(batch.set("td_error", errors))

    for _ in range(2):
        turn()
    with accelerator.counting() as counts:
        for _ in range(turns):
            turn()
    assert not counts.pageable and not counts.races
    return counts


@pytest.mark.parametrize(
    ("views", "layout", "priorities"),
    [
        ("n-step", "ring, ids", False),
        ("stacked", "lanes", False),
        ("stacked", "ring", True),
        ("stopping", "lanes, ids", True),
    ],
)
def test_views_never_wait(accelerator, views, layout, priorities):
    if priorities and not accelerator.has_float64:
        pytest.skip("the tree is on the host")
    (lanes, extras), device, views = LAYOUTS[layout], accelerator.device, VIEWS[views]()
    rb = prioritized(device, lanes, *views) if priorities else buffer(device, lanes, views=views)
    rb.extend(data := steps(lanes, 4, extras))
    rb.end_episodes()
    assert not counted(accelerator, rb, data.to(device) if priorities else data).waited


@pytest.mark.parametrize(("options", "lanes"), [("strict", 3), ("padded", 3), ("by time", 0)])
def test_slices_never_wait(accelerator, options, lanes):
    sampler = tr.SliceSampler(**SLICES[options])
    rb = buffer(accelerator.device, lanes, 40, sampler=sampler, views=[tr.NStep(2, 0.5)])
    data = steps(lanes, 4, chance=0).to(accelerator.device)
    assert not counted(accelerator, rb, data, turns=12).waited


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: tr.SliceSamplerWithoutReplacement(slice_len=3),
        lambda: tr.SliceSampler(slice_len=3, strict_length=False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*short flat batch")
def test_the_table_of_the_host_waits_once_for_a_write(accelerator, sampler):
    rb = buffer(accelerator.device, 3, 40, sampler=sampler())
    assert counted(accelerator, rb, steps(3, 4, ["is_init"], chance=0.01)).waits == 6


@pytest.mark.parametrize(
    ("kind", "most"), [("n-step", 70), ("sequence", 60), ("windows", 55), ("slices", 70)]
)
def test_a_write_and_a_sample_take_few_launches(accelerator, kind, most):
    parts = {"views": VIEWS[kind]()} if kind in VIEWS else {"sampler": tr.SliceSampler(slice_len=3)}
    rb = buffer(accelerator.device, 3, 400, **parts)
    counts = counted(accelerator, rb, steps(3, 4, chance=0).to(accelerator.device), turns=1)
    assert counts.launches <= most


def test_the_first_sample_warns_of_steps_that_do_not_follow(accelerator):
    rb = buffer(accelerator.device, 0, 99, views=[tr.NStep(2, 0.5)])
    data = ending_at(length=40)
    data["obs"] = torch.arange(40.0) + 100 * (torch.arange(40) >= 20)
    rb.extend(data.set(("next", "obs"), data["obs"] + 1))
    with pytest.warns(UserWarning, match="in slot 19 differs"):
        rb.sample(1)


def test_views_that_stay_on_the_host_need_no_float64(accelerator):
    def rewards(rows):
        return reached(rows).cpu().double()

    def trained(device):
        torch.manual_seed(0)
        statistics = tr.Statistics(["state"]).update(data.to(device))
        views = [tr.Hindsight(rewards), tr.NStep(2, 0.5), tr.Normalize(["state"], statistics)]
        sampler = tr.PrioritizedSliceSampler(99, 1, 1, slice_len=2)
        for each in (sampler, tr.SliceSampler(slice_len=2)):
            rb = buffer(device, 0, sampler=each, views=views)
            rb.extend(data)
            yield (batch := rb.sample(8))
            rb.update_tensordict_priority(batch.clone().set("td_error", batch["state"][:, 0].abs()))
        yield TensorDict(mean=tr.Statistics.of(rb, ["state"])["state"].mean)

    data = ending_at(3, length=9).set("desired_goal", torch.zeros(9, 1))
    data["next", "achieved_goal"] = torch.arange(9.0)[:, None]
    with without_float64(accelerator):
        for ours, expected in zip([*trained(accelerator.device)], trained("cpu"), strict=True):
            assert_same(ours, expected, ignore=())
