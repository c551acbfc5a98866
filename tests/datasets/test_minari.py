"""Datasets that Minari wrote, and exports that Minari reads."""

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
import torch
from gymnasium import spaces
from minari import namespace
from minari.data_collector import EpisodeBuffer
from pyarrow import feather, parquet
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay import DatasetError, DatasetWarning, export_minari, import_dataset
from tests.datasets.tables import expected, found, table
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::tensorreplay.DatasetWarning")


def create(name, episodes, observation_space, **options):
    """A dataset from (observations, steps, infos) triples, each ending in truncation."""
    buffers = [
        EpisodeBuffer(
            observations=observations,
            actions=list(np.arange(steps)),
            rewards=[0.5 if number else 1] * steps,
            terminations=[False] * steps,
            truncations=[False] * (steps - 1) + [True],
            infos=infos,
        )
        for number, (observations, steps, infos) in enumerate(episodes)
    ]
    return minari.create_dataset_from_buffers(
        name,
        buffers,
        observation_space=observation_space,
        action_space=spaces.Discrete(9),
        **options,
    )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_cartpole(data_format):
    env = gym.make("CartPole-v1", max_episode_steps=12)
    env.action_space.seed(0)
    buffers = []
    for seed in range(12):
        seen, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            seen.append(observation)
            steps.append((action, *outcome))
        names = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(names, map(list, zip(*steps, strict=True)), strict=True))
        buffers.append(EpisodeBuffer(observations=seen, **columns))
    dataset = minari.create_dataset_from_buffers(
        "demo/cartpole-v0", buffers, env=env, data_format=data_format
    )
    rows = import_dataset("demo/cartpole-v0")[:]
    assert len(rows) == dataset.total_steps
    assert rows["next", "terminated"].any() and rows["next", "truncated"].any()
    for episode in dataset:
        own = rows[rows["episode"] == episode.id]
        assert np.array_equal(own["observation"], episode.observations[:-1])
        assert np.array_equal(own["next", "observation"], episode.observations[1:])
        assert np.array_equal(own["action"], episode.actions)
        assert np.array_equal(own["next", "terminated"][:, 0], episode.terminations)
        assert np.array_equal(own["next", "truncated"][:, 0], episode.truncations)
    assert_same(import_dataset(dataset.storage.data_path.parent)[:], rows)
    some = dataset.filter_episodes(lambda episode: episode.id in (2, 11))
    assert len(import_dataset(some)) == len(dataset[2]) + len(dataset[11])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_images_text_and_tuples(data_format):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        mission=spaces.Text(9),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))]),
    )
    observations = {
        "image": np.random.default_rng(0).integers(0, 255, (6, 32, 32, 3), np.uint8),
        "mission": list("abcdef"),
        "pair": (np.arange(6), np.ones((6, 2), "f4")),
    }
    dataset = create("rich-v0", [(observations, 5, {})] * 2, space, data_format=data_format)
    rb = import_dataset(dataset)
    after = rb[:]["next", "observation"]
    assert np.array_equal(after["image"][5:], dataset[1].observations["image"][1:])
    assert list(after["mission"]) == list("bcdef") * 2
    assert after["pair", "0"].tolist() == [1, 2, 3, 4, 5] * 2
    assert rb["next", "reward"].flatten().tolist() == [1] * 5 + [0.5] * 5
    export_minari(rb, "again-v0", observation_space=space)
    again = minari.load_dataset("again-v0")[1].observations
    assert np.array_equal(again["image"], dataset[1].observations["image"])
    assert again["mission"] == list("abcdef") and again["pair"][0].tolist() == list(range(6))


def test_infos_that_only_some_episodes_have():
    infos = [{"x": np.arange(3), "lives": np.zeros(3)}, {"x": np.arange(3) + 10}]
    create("infos-v0", [(np.arange(3), 2, each) for each in infos], spaces.Discrete(9))
    with pytest.warns(DatasetWarning, match="infos/lives.*exclude="):
        rb = import_dataset("infos-v0")
    assert rb["info", "x"].tolist() == [0, 1, 10, 11]
    assert rb["next", "info", "x"].tolist() == [1, 2, 11, 12]
    export_minari(import_dataset("infos-v0", exclude="infos/lives"), "again-v0")
    assert minari.load_dataset("again-v0")[1].infos["x"].tolist() == [10, 11, 12]


def test_an_unknown_id_is_not_downloaded():
    with pytest.raises(FileNotFoundError, match="minari download"):
        import_dataset("demo/absent-v0")


def test_export_round_trip():
    export_minari(import_dataset(table()), "mine/run-v1", metadata={"author": "me"})
    dataset = minari.load_dataset("mine/run-v1")
    assert [len(episode) for episode in dataset] == [3, 4, 2, 4]
    assert list(minari.list_local_datasets()) == ["mine/run-v1"]
    assert found(import_dataset(dataset)) == expected()


@pytest.mark.parametrize("ndim", [1, 2])
def test_export_of_interleaved_environments_after_wraparound(ndim):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8, ndim=ndim))
    for time in range(7):
        seen = torch.tensor([time, 100.0 + time])[:, None].expand(2, 4)
        done = torch.tensor([[time == 4], [False]])
        step = TensorDict(
            observation=seen,
            action=torch.eye(2, dtype=torch.int64),
            collector={"traj_ids": torch.tensor([2 if time > 4 else 0, 1])},
            next={"observation": seen + 1, "reward": seen[:, :1], "done": done, "terminated": done},
            batch_size=[2],
        )
        rb.extend(step if ndim == 1 else step[:, None])
    with pytest.raises(DatasetError, match="wider observation_space"):
        export_minari(rb, "two-v0", env="CartPole-v1")
    export_minari(rb, "two-v0", env="CartPole-v1", observation_space=spaces.Box(0, 999, (4,)))
    dataset = minari.load_dataset("two-v0")
    episodes = sorted(
        (e.observations[:, 0].tolist(), e.actions[0], e.terminations[-1], e.truncations[-1])
        for e in dataset
    )
    assert episodes == [
        ([3, 4, 5], 0, True, False),
        ([5, 6, 7], 0, False, True),
        ([103, 104, 105, 106, 107], 1, False, True),
    ]
    assert dataset.recover_environment().spec.id == "CartPole-v1"


def test_export_loses_no_next_observation():
    rb = import_dataset(table())
    rb[:]["next", "observation"][4] = 7
    with pytest.warns(DatasetWarning, match="In 1 steps"):
        again = import_dataset(export_minari(rb, "split-v0"))
    assert torch.equal(again["next", "observation"], rb["next", "observation"])


def test_a_refused_export_leaves_nothing(tmp_path):
    rb, root = import_dataset(table()), tmp_path / "root"
    with pytest.raises(DatasetError, match="shape of Box"):
        export_minari(rb, "bad-v0", root=root, env="CartPole-v1")
    with pytest.raises(DatasetError, match="observation_key="):
        export_minari(rb, "bad-v0", root=root, observation_key="pixels")
    with pytest.raises(ValueError, match="name-v0"):
        export_minari(rb, "../bad-v0", root=root)
    assert not list(tmp_path.iterdir())
    export_minari(rb, "good-v0", root=root)
    with pytest.raises(FileExistsError):
        export_minari(rb, "good-v0", root=root)


def test_a_long_episode_is_written_in_pieces():
    arrays = table([(11, True), (4, False), (9, False)])
    rb = import_dataset(arrays)
    rb[:]["next", "observation"][18] = 7
    with pytest.warns(DatasetWarning, match="In 1 steps"):
        export_minari(rb, "long-v0")
    dataset = minari.load_dataset("long-v0")
    counted = [each["total_steps"] for each in dataset.storage.get_episode_metadata(range(4))]
    assert counted == [len(episode) for episode in dataset] == [11, 4, 4, 5]
    assert dataset.total_steps == 24 and dataset[0].terminations.nonzero()[0].tolist() == [10]
    assert torch.equal(import_dataset(dataset)["next", "observation"], rb["next", "observation"])


def test_an_export_takes_the_dtypes_of_its_spaces():
    rb = import_dataset(table() | {"actions": np.ones((13, 1))}, dtype=torch.float64)
    space = spaces.Box(-999, 999, (2,), np.float32)
    export_minari(rb, "cast-v0", observation_space=space, action_space=spaces.Discrete(2))
    episode = minari.load_dataset("cast-v0")[0]
    assert episode.observations[0] in space and episode.actions[0] in spaces.Discrete(2)
    rb[:]["action"][5] = 0.5
    with pytest.raises(DatasetError, match="values that Discrete"):
        export_minari(rb, "lossy-v0", action_space=spaces.Discrete(2))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_nested_infos_and_observations_of_two_dimensions(data_format):
    seen = np.arange(60, dtype="f4").reshape(10, 2, 3)
    infos = {"pose": {"xy": seen[:, 0]}, "alive": [True] * 10}
    box = spaces.Box(0, 99, (2, 3))
    create("nested-v0", [(seen, 9, infos)] * 2, box, data_format=data_format)
    rows = import_dataset("nested-v0")[9:]
    assert np.array_equal(rows["next", "observation"], seen[1:]) and rows["info", "alive"].all()
    assert np.array_equal(rows["info", "pose", "xy"], seen[:-1, 0])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_missing_episode(data_format):
    episodes = [(np.arange(3), 2, {})] * 3
    data = create("gap-v0", episodes, spaces.Discrete(9), data_format=data_format).storage.data_path
    if data_format == "arrow":
        (data / "1").rename(data / "other")
    else:
        with h5py.File(data / "main_data.hdf5", "a") as file:
            file.move("episode_1", "other")
    with pytest.raises(DatasetError, match=r"lacks episode_1|1 is missing"):
        import_dataset("gap-v0")


def test_the_hdf5_file_copied_alone(tmp_path):
    folder = export_minari(import_dataset(table()), "alone-v0")
    path = (folder / "data/main_data.hdf5").rename(tmp_path / "main_data.hdf5")
    assert found(import_dataset(path)) == expected()


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
@pytest.mark.parametrize(
    "gappy",
    [
        pa.array([None, *range(6)]),
        pa.array([*[0.5] * 6, None]),
        pa.array([*"abcdef", None]),
        pa.array([[1, 2]] * 6 + [[1, None]], pa.list_(pa.int64(), 2)),
        pa.array([[1, 2]] * 6 + [None], pa.list_(pa.int64(), 2)),
        pa.StructArray.from_arrays([pa.array(range(7))], ["x"], mask=pa.array(np.arange(7) == 5)),
    ],
    ids=lambda array: str(array.type),
)
def test_nulls_are_refused_unless_excluded(data_format, gappy):
    made = create("null-v0", [(np.arange(7), 6, {})], spaces.Discrete(9), data_format=data_format)
    path, files = made.storage.data_path / f"0/part-0.{data_format}", (feather, parquet)
    infos = pa.StructArray.from_arrays([gappy, pa.array(range(7))], ["gappy", "wh.ole"])
    rows = files[data_format == "parquet"].read_table(path).append_column("infos", infos)
    (parquet.write_table if data_format == "parquet" else feather.write_feather)(rows, path)
    with pytest.raises(DatasetError, match=r"null values.*exclude=\['infos/gappy"):
        import_dataset("null-v0")
    rb = import_dataset("null-v0", exclude="infos/gappy")
    assert rb["next", "info", "wh.ole"].tolist() == [1, 2, 3, 4, 5, 6]


def test_the_null_after_the_last_text_action_is_no_value():
    flags = {"terminations": [False] * 4, "truncations": [False] * 3 + [True]}
    episode = EpisodeBuffer(observations=[0] * 5, actions=list("abcd"), rewards=[0] * 4, **flags)
    given = {"observation_space": spaces.Discrete(1), "action_space": spaces.Text(1)}
    minari.create_dataset_from_buffers("say-v0", [episode], data_format="arrow", **given)
    assert list(import_dataset("say-v0")["action"]) == list("abcd")


def test_groups_become_namespaces():
    rb = import_dataset(table())
    namespace.create_namespace("lab", "ours")
    export_minari(rb, "lab/arm/left/run-v0")
    assert namespace.list_local_namespaces() == ["lab", "lab/arm", "lab/arm/left"]
    assert namespace.get_namespace_metadata("lab") == {"description": "ours"}
    for hidden in ("data/run-v0", "lab/data/more/run-v0", "lab/arm/left/run-v0/inner-v0"):
        with pytest.raises(ValueError, match="could not list"):
            export_minari(rb, hidden)
    with pytest.raises(DatasetError, match="could not open"):
        export_minari(rb, "other/run-v0", metadata={"eval_env_spec": "CartPole-v1"})
    assert list(minari.list_local_datasets()) == ["lab/arm/left/run-v0"]
    assert "other" not in namespace.list_local_namespaces()


def test_an_inferred_text_space_holds_every_string():
    texts = ["", *["go on"] * 10, "é\n" * 40_000, "the end ✓"]
    arrays = {"observations": texts, "actions": [*"?" * 11, "!"], "terminals": np.arange(12) == 11}
    rb = import_dataset(arrays | {"rewards": np.zeros(12)}, ends="flags")
    export_minari(rb, "text-v0")
    dataset = minari.load_dataset("text-v0")
    assert dataset[0].observations == texts
    assert all(text in dataset.observation_space for text in texts)
    assert all(text in dataset.action_space for text in dataset[0].actions)
    with pytest.raises(DatasetError, match="wider action_space"):
        export_minari(rb, "letters-v0", action_space=spaces.Text(9))


@pytest.mark.parametrize(
    ("space", "inside", "outside"),
    [
        (spaces.Box(-1, 1, (2,)), [1.0, -1.0], [0.0, 1.5]),
        (spaces.Box(-np.inf, np.inf, ()), np.inf, 1e300),
        (None, 0.0, np.nan),
        (spaces.Discrete(3, start=-1), -1, 2),
        (spaces.MultiDiscrete([2, 5], start=[1, 0]), [2, 4], [0, 4]),
        (spaces.MultiBinary(2), [0, 1], [2, 1]),
    ],
)
def test_values_lie_in_their_space_or_are_refused(space, inside, outside):
    good, bad = (table() | {"actions": [inside] * 12 + [last]} for last in (inside, outside))
    with pytest.raises(DatasetError, match="cannot hold"):
        export_minari(import_dataset(bad), "run-v0", action_space=space)
    export_minari(import_dataset(good), "run-v0", action_space=space)
    dataset = minari.load_dataset("run-v0")
    assert all(action in dataset.action_space for action in dataset[3].actions)
