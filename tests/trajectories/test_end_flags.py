"""End flags under other names, stored discounts, and flags that a reward function sets."""

import pickle

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.helpers import every_storage
from tests.trajectories.data import episodes, filled, in_order, reached

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ENDS, TIMEOUT, TERMINAL = [0, 1, 0, 1, 0], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]
DISCOUNTS = [0.25, 0.5, 0, 0, 0.5]
LAYOUTS = {
    "FastTD3": {"done_key": ("dones", ENDS), "truncated_key": (("next", "truncations"), TIMEOUT)},
    "D4RL": {"done_key": ("terminals", TERMINAL), "truncated_key": ("timeouts", TIMEOUT)},
    "Dreamer": {"done_key": ("is_last", ENDS), "terminated_key": ("is_terminal", TERMINAL)},
    "SB3": {
        "done_key": ("done", ENDS),
        "truncated_key": (("info", "TimeLimit.truncated"), TIMEOUT),
    },
}


def rows_with(*columns):
    rows = TensorDict({"next": {"reward": torch.ones(5)}}, [5])
    for key, values in columns:
        rows[key] = torch.tensor(values)
    return rows


def read(rows, view, **options):
    return filled(rows, sampler=in_order(), views=[view], **options).sample(len(rows))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_flags_can_be_named_and_the_warning_tells_how(layout):
    rows, names = rows_with(*layout.values()), {option: c[0] for option, c in layout.items()}
    batch = read(rows, tr.NStep(3, 0.5, **names))
    assert batch["discount"].tolist() == DISCOUNTS
    assert batch["next", "reward"].tolist() == [1.5, 1, 1.5, 1, 1]
    assert batch[names["done_key"]][2] == 1

    rb = filled(rows, views=[tr.NStep(3, 0.5, done_key=names.pop("done_key"))])
    with pytest.warns(UserWarning, match="truncation") as caught:
        rb.sample(2), rb.extend(rows), rb.sample(2)
    ((option, key),) = names.items()
    assert [f"{option}={key!r}" in str(w.message) for w in caught] == [True]


def test_two_named_flags_need_no_done_and_a_termination_wins():
    rows = rows_with(("terminals", TERMINAL), ("timeouts", ENDS))
    view = tr.NStep(3, 0.5, terminated_key="terminals", truncated_key="timeouts")
    assert read(rows, pickle.loads(pickle.dumps(view)))["discount"].tolist() == DISCOUNTS
    with pytest.raises(KeyError, match="timeouts"):
        read(rows.exclude("timeouts"), view)
    with pytest.raises(ValueError, match="both"):
        tr.NStep(3, 0.5, terminated_key="end", truncated_key="end")


def test_under_slices_that_go_by_ids_the_steps_stop_before_is_init():
    rows = rows_with(("episode", [0] * 5), ("is_init", [True, False, True, False, False]))
    rb = filled(rows, sampler=tr.SliceSampler(slice_len=5), views=[tr.NStep(3, 0.5)])
    assert rb.sample(5)["steps_to_next_obs"].tolist() == [2, 1, 3, 2, 1]


def test_flags_that_ids_hide_are_pointed_out():
    rows = rows_with(("episode", [0, 0, 1, 1, 2]), ("dones", ENDS))
    with pytest.warns(UserWarning, match="done_key='dones'"):
        read(rows, tr.NStep(3, 0.5))


def test_hindsight_ends_episodes_at_named_flags():
    rows = episodes(5, ids=False).exclude(
        *(("next", n) for n in ("done", "terminated", "truncated"))
    )
    rows.update({"terminals": torch.tensor(TERMINAL), "timeouts": torch.tensor(TIMEOUT)})
    options = {"her_ratio": 1, "strategy": "final"}
    names = {"terminated_key": "terminals", "truncated_key": "timeouts"}
    storage = tr.LazyTensorStorage(8)
    rb = tr.HERReplayBuffer(reached, storage=storage, sampler=in_order(), **options, **names)
    rb.extend(rows)
    assert rb.sample(5)["desired_goal"].flatten().tolist() == [2, 2, 4, 4, 5]
    with pytest.warns(UserWarning, match="truncated_key='timeouts'"):
        read(rows, tr.Hindsight(reached, end_key="terminals", **options))


@every_storage
@pytest.mark.parametrize("key", ["discount", ("next", "discount")])
def test_a_stored_discount_counts_once_it_is_named(kind, key):
    rows = rows_with((("next", "done"), [0, 0, 0, 0, 1]), (key, [0.5, 1, 0, 1, 1]))
    with pytest.warns(UserWarning, match="env_discount_key=.*discount"):
        read(rows, tr.NStep(3, 0.5), kind=kind)
    batch = read(rows, tr.NStep(3, 0.5, env_discount_key=key), kind=kind)
    assert batch["next", "reward"].tolist() == [1.375, 1.5, 1, 1.5, 1]
    assert batch["discount"].tolist() == [0, 0, 0, 0.25, 0.5]
    assert batch["steps_to_next_obs"].tolist() == [3, 2, 1, 2, 1]


def test_another_discount_key_keeps_the_stored_one():
    rows = rows_with((("next", "done"), ENDS), ("discount", [1.0, 0, 1, 0, 1]))
    assert read(rows, tr.NStep(1, 0.5, discount_key="mine"))["discount"].tolist() == [1, 0, 1, 0, 1]


def test_rows_that_span_several_steps_are_pointed_out():
    with pytest.warns(UserWarning, match="summed again"):
        read(read(episodes(4), tr.NStep(2, 0.5)), tr.NStep(2, 0.5))


def beside(view, ours, theirs):
    members = filled(ours, views=[view]), filled(theirs, sampler=in_order())
    mixed = tr.ReplayBufferEnsemble(*members, sample_from_all=True, dense="union")
    return mixed.sample(10).reshape(-1)[5:]["discount"].tolist()


def test_another_members_rows_are_read_by_the_same_names():
    rows = rows_with(("dones", ENDS), ("timeouts", TIMEOUT))
    view = tr.NStep(3, 0.5, done_key="dones", truncated_key="timeouts")
    assert beside(view, rows, rows) == [0.5, 0.5, 0.5, 0, 0.5]
    summed = rows.clone().set("steps_to_next_obs", torch.tensor([2, 1, 2, 1, 1]))
    assert beside(view, rows, summed) == [0.25, 0.5, 0.25, 0, 0.5]
    with pytest.warns(UserWarning, match="without gamma"):
        beside(view, rows, rows.clone().set("discount", torch.ones(5)))
    rows = rows_with((("next", "done"), ENDS), (("next", "discount"), [0.5, 1, 1, 0, 1]))
    view = tr.NStep(3, 0.5, env_discount_key=("next", "discount"))
    assert beside(view, rows, rows) == [0.25, 0.5, 0.5, 0, 0.5]


def arriving(*names, in_place=False):
    def reward_fn(rows):
        hit = reached(rows).bool()
        for name in names:
            if in_place:
                rows["next", name][:] = hit
            else:
                rows["next", name] = hit.flatten()
        return hit.float() - 1

    return reward_fn


ARRIVALS = {
    "both": arriving("terminated", "done"),
    "terminated": arriving("terminated"),
    "done": arriving("done"),
    "in place": arriving("terminated", in_place=True),
}


def check_targets(batch, n, length, rows=slice(None)):
    """Each episode ended at its old goal. For a new one, it ends on arrival and nowhere else."""
    batch = batch.reshape(-1)
    serial, goal = batch["serial"], batch["desired_goal"].flatten()
    goal_ahead = torch.where(goal > serial, goal - serial, 99)
    steps = torch.minimum(goal_ahead, length - serial % length).clamp(max=n)
    hit = steps == goal_ahead
    assert hit[rows].any()
    assert not hit[rows].all()
    assert torch.equal((batch["next", "serial"] - serial)[rows], steps[rows])
    assert torch.equal(batch["next", "reward"].flatten()[rows], (hit.float() - steps)[rows])
    assert torch.equal(batch["next", "terminated"].flatten()[rows], hit[rows])
    if "discount" in batch:
        assert torch.equal(batch["discount"].flatten()[rows], (~hit).float()[rows])
    return hit


@every_storage
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("reward_fn", ARRIVALS.values(), ids=ARRIVALS)
def test_flags_that_reward_fn_sets_count(kind, n, reward_fn):
    if reward_fn is ARRIVALS["in place"] and kind == "LazyStackStorage":
        pytest.skip("a lazy stack's leaves are copies")
    data = episodes(5, 5)
    views = [tr.Hindsight(reward_fn, her_ratio=0.5, strategy="episode"), tr.NStep(n, 1)]
    rb = filled(data, kind=kind, views=views[: 1 + (n > 1)], generator=torch.manual_seed(0))
    batch = rb.sample(120)
    hit = check_targets(batch, n, 5, slice(60))
    assert torch.equal(batch["next", "done"].flatten()[:60], hit[:60])
    ends = batch["next", "serial"][60:, None] % 5 == 0
    assert torch.equal(batch["next", "terminated"][60:], ends)
    assert torch.equal(rb[torch.arange(10)]["next", "done"], data["next", "done"])


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("layout", ["flat", "batch_time", "sequence", "lanes"])
def test_they_count_in_slices_and_sequences(n, layout):
    data, parts = episodes(5, 5), {"sample_unit": tr.Sequence(3)}
    if layout != "sequence":
        shape = {"output_layout": layout} if layout == "batch_time" else {}
        parts = {"sampler": tr.SliceSampler(slice_len=3, **shape)}
    views = [tr.Hindsight(ARRIVALS["terminated"], her_ratio=1, strategy="episode"), tr.NStep(n, 1)]
    data = data.reshape(2, 5) if layout == "lanes" else data
    batch = filled(data, views=views[: 1 + (n > 1)], **parts).sample(300)
    hit = check_targets(batch, n, 5)
    closes = (torch.arange(len(hit)) % 3 == 2) & (layout in ("flat", "lanes"))
    assert torch.equal(batch["next", "done"].flatten(), hit | closes)


@pytest.mark.parametrize("keys", [None, ["serial", "desired_goal", "next"]])
def test_a_flag_that_is_not_stored_counts_too(keys):
    data = episodes(5, 5).exclude(("next", "terminated"), ("next", "truncated"))
    view = tr.Hindsight(ARRIVALS["terminated"], her_ratio=0.5, reward_inputs=[])
    batch = filled(data, views=[view, tr.NStep(3, 1)]).sample(400, keys=keys)
    check_targets(batch, 3, 5, slice(200))
    assert torch.equal(batch["next", "terminated"][200:], batch["next", "done"][200:])


def test_a_time_limit_outlasts_relabelling():
    view = tr.Hindsight(ARRIVALS["terminated"], her_ratio=1, strategy="episode")
    batch = filled(episodes(3, truncated=True), views=[view, tr.NStep(2, 1)]).sample(200)
    hit, limit = check_targets(batch, 2, 3), batch["next", "serial"] == 3
    assert torch.equal(batch["next", "truncated"].flatten(), limit)
    assert torch.equal(batch["next", "done"].flatten(), hit | limit)


def test_a_flag_of_the_wrong_size_is_refused():
    def reward_fn(rows):
        rows["next", "done"] = torch.zeros(len(rows), 2, dtype=torch.bool)
        return reached(rows)

    with pytest.raises(RuntimeError, match=r"done.*shape"):
        read(episodes(3), tr.Hindsight(reward_fn))
