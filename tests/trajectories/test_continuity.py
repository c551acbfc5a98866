"""The warning about stored steps that do not follow each other."""

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs.transforms import MultiStepTransform

import tensorreplay as tr
from tensorreplay.indexes import continuity
from tests.helpers import every_storage
from tests.trajectories.data import filled, reached

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def walks(envs, steps, key="observation", shape=(3,)):
    """Random walks, as [env, time]."""
    noise = torch.randn(envs, steps + 1, *shape, generator=torch.Generator().manual_seed(0))
    states, goal = noise.cumsum(1), torch.zeros(envs, steps, 1)
    after = {
        key: states[:, 1:].clone(),
        "reward": goal + 1,
        "done": goal > 0,
        "achieved_goal": goal,
    }
    rows = {key: states[:, :-1].clone(), "desired_goal": goal, "next": after}
    return TensorDict(rows, [envs, steps])


def mixed(envs=4, steps=10, **options):
    return torch.cat(walks(envs, steps, **options).unbind(1))


def n_step(rows, **options):
    return filled(rows, views=[tr.NStep(3, 0.9)], **options)


READERS = {
    "NStep": lambda rows: n_step(rows).sample(4),
    "Hindsight": lambda rows: filled(rows, views=[tr.Hindsight(reached)]).sample(4),
    "Sequence": lambda rows: filled(rows, sample_unit=tr.Sequence(2)).sample(4),
    "slices": lambda rows: filled(rows, sampler=tr.SliceSampler(slice_len=2)).sample(4),
    "Episodes": lambda rows: len(tr.Episodes(filled(rows))),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("rows", [mixed(), torch.cat(walks(2, 9).unbind(0))], ids=["envs", "reset"])
def test_every_reader_warns_and_names_the_fixes(read, rows):
    with pytest.warns(UserWarning, match="ndim=2.*env_ids.*add_steps.*end_episodes.*is_init"):
        read(rows)


@every_storage
def test_it_warns_once_for_a_storage(kind):
    rb = n_step(mixed()[:4], capacity=30, kind=kind, sample_unit=tr.Sequence(2))
    with pytest.warns(UserWarning, match="do not follow") as caught:
        for rows in mixed()[4:].split(4):
            rb.extend(rows)
            rb.sample(2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "rows",
    [
        mixed(2000, 2),
        mixed(key="x", shape=()),
        mixed(key="pixels", shape=(84, 84)),
        mixed(key=("agents", "observation"), shape=(2, 3)),
        mixed().rename_key_(("next", "observation"), "next_observation"),
    ],
)
def test_other_layouts_are_noticed(rows):
    with pytest.warns(UserWarning, match="do not follow"):
        n_step(rows).sample(4)


def test_a_real_environment_warns_only_of_a_reset_without_a_flag():
    env, rb = (
        gymnasium.make("CartPole-v1"),
        tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(100), views=[tr.NStep(3, 0.9)]),
    )

    def play(seed, steps):
        before, _ = env.reset(seed=seed)
        for _ in range(steps):
            after, reward, done, *_ = env.step(1)
            rb.add(TensorDict(obs=before, next={"obs": after, "reward": reward, "done": done}))
            rb.sample(2)
            before = after
            if done:
                break

    for seed in range(12):
        play(seed, 99)
    play(0, 6)
    with pytest.warns(UserWarning, match="do not follow"):
        for seed in range(10):
            play(seed, 99)


def with_nans(rows):
    rows["observation"][5:9] = rows["next", "observation"][4:8] = torch.nan
    rows["observation"][12, 0] = rows["next", "observation"][11, 0] = torch.inf


def with_both_places(rows):
    rows["reward"], rows["done"] = torch.rand(len(rows), 1), rows["next", "done"]


def normalised(rows):
    for start in range(0, len(rows), 8):
        for key in ("observation", ("next", "observation")):
            rows[key][start : start + 8] /= 1 + start / 1000


def noisy(rows):
    rows["observation"] += torch.randn(len(rows), 3)


def rounded(rows):
    rows["next", "observation"] += 2000
    rows["observation"] = (rows["observation"] + 2000).half()


def written_back(rows):
    for key in ("recurrent_state", "state", "h"):
        rows[key], rows["next", key] = rows["observation"].clone(), rows["next", "observation"]
        rows[key][10:14] = 50


def written_back_beside_any_name(rows):
    written_back(rows)
    rows.rename_key_("observation", "x").rename_key_(("next", "observation"), ("next", "x"))


def with_text(rows):
    rows["obs_text"] = rows["next", "obs_text"] = "go"


@pytest.mark.parametrize(
    "edit",
    [
        with_nans,
        with_both_places,
        normalised,
        noisy,
        rounded,
        written_back,
        written_back_beside_any_name,
        with_text,
    ],
)
def test_honest_rows_raise_no_alarm(edit):
    rows = walks(1, 60)[0].clone()
    edit(rows)
    n_step(rows, capacity=60).sample(4)


@pytest.mark.parametrize("options", [{}, {"deduplicate": "observation"}, {"ndim": 2}])
def test_nor_do_rings_lanes_and_packed_rows(options):
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(24, **options), views=[tr.NStep(3, 0.9)]
    )
    for rows in walks(2, 70).split(5, 1):
        rb.extend(rows if "ndim" in options else rows[0])
        rb.sample(4)


def test_nor_do_ids_summed_rows_or_readers_that_pass_over_resets():
    n_step(mixed().set("episode", torch.arange(40) % 4)).sample(4)
    filled(mixed(), sample_unit=tr.Sequence(2, "include_reset")).sample(4)
    summing = MultiStepTransform(3, 0.9)
    filled(walks(1, 30)[0], sampler=tr.SliceSampler(slice_len=2), transform=summing).sample(4)


def test_looks_grow_rare_and_never_raise(monkeypatch):
    looks = []
    monkeypatch.setattr(continuity, "_find_jump", lambda *_: looks.append(1) or 1 / 0)
    rb = n_step(walks(1, 1)[0], capacity=50)
    for row in walks(1, 400)[0][1:]:
        rb.add(row)
        rb.sample(1), rb.sample(1)
    assert 10 < len(looks) < 25
