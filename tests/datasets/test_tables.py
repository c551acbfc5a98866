"""D4RL-style HDF5 and .npz files, in the variations that people save."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorreplay as tr
from tensorreplay import DatasetError, DatasetWarning, import_dataset
from tests.datasets.tables import expected, found, table, without, write

pytestmark = pytest.mark.filterwarnings("error::tensorreplay.DatasetWarning")
every_format = pytest.mark.parametrize("kind", ["hdf5", "npz", "compressed"])


@every_format
@pytest.mark.parametrize("flags", ["bool", "f4", ">i2"])
@pytest.mark.parametrize("column", [False, True])
def test_flags_and_rewards_of_any_form(tmp_path, kind, flags, column):
    arrays = table()
    for name in ("terminals", "timeouts"):
        arrays[name] = arrays[name].astype(flags)
    for name in ("terminals", "timeouts", "rewards") if column else ():
        arrays[name] = arrays[name][:, None]
    assert found(import_dataset(write(tmp_path, kind, arrays))) == expected()


@given(
    episodes=st.lists(st.tuples(st.integers(2, 6), st.booleans()), min_size=1, max_size=5),
    missing=st.sampled_from([(), ("timeouts",), ("next_observations",)]),
)
def test_any_episodes_with_an_array_missing(episodes, missing):
    arrays = without(table(episodes), *missing)
    ends = "jumps" if "timeouts" in missing else "auto"
    rb = import_dataset(arrays, final_step="drop", ends=ends)
    assert found(rb) == expected(episodes, has_next="next_observations" in arrays)


@every_format
def test_time_limits_are_found_from_next_observations(tmp_path, kind):
    arrays = without(table(), "timeouts")
    arrays["next_observations"] = arrays["next_observations"].astype("f8") + 1e-9
    rb = import_dataset(write(tmp_path, kind, arrays), dtype=torch.float32)
    assert [step[3:] for step in found(rb)] == [step[3:] for step in expected()]
    assert rb["next", "observation"].dtype == torch.float32


@every_format
def test_a_last_step_without_a_next_observation(tmp_path, kind):
    path = write(tmp_path, kind, without(table(), "next_observations"))
    with pytest.warns(DatasetWarning, match="2 truncated episodes.*final_step") as caught:
        assert found(import_dataset(path)) == expected(has_next=False)
    assert caught[0].filename == __file__
    kept = found(import_dataset(path, final_step="keep"))
    assert len(kept) == 13 and kept[6] == (1, 103, 103, False, True)


def test_neither_timeouts_nor_next_observations():
    arrays = without(table(), "next_observations", "timeouts")
    with pytest.warns(DatasetWarning, match="max_episode_steps"):
        import_dataset(arrays, final_step="drop")
    rb = import_dataset(arrays, max_episode_steps=4, final_step="drop")
    assert found(rb) == expected(has_next=False)
    arrays["terminals"][:] = False
    with pytest.raises(DatasetError, match="nothing shows where episodes end"):
        import_dataset(arrays)
    assert len(import_dataset(arrays, ends="flags", final_step="drop")) == 12


def test_dones():
    arrays = table()
    arrays["dones"] = arrays.pop("terminals") | arrays["timeouts"]
    assert found(import_dataset(arrays)) == expected()
    del arrays["timeouts"]
    with pytest.warns(DatasetWarning, match="keys={'terminated': 'dones'}"):
        assert import_dataset(arrays)["next", "terminated"].sum() == 4
    assert found(import_dataset(arrays, max_episode_steps=4)) == expected()
    assert not import_dataset(arrays, keys={"truncated": "dones"})["next", "terminated"].any()
    arrays["not_done"] = 1.0 - arrays.pop("dones")
    assert found(import_dataset(arrays, max_episode_steps=4)) == expected()


@pytest.mark.parametrize("name", ["episode_starts", "traj_ids"])
def test_starts_or_ids_in_place_of_timeouts(name):
    arrays = without(table(), "timeouts", "next_observations")
    seen = arrays["actions"]
    arrays[name] = seen % 100 == 0 if name == "episode_starts" else 7 - seen // 100
    assert found(import_dataset(arrays, final_step="drop")) == expected(has_next=False)


@every_format
def test_one_more_observation_per_episode(tmp_path, kind):
    arrays = table()
    last = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    finals = arrays.pop("next_observations")[last]
    arrays["observations"] = np.insert(arrays["observations"], last + 1, finals, 0)
    assert found(import_dataset(write(tmp_path, kind, arrays))) == expected()


@every_format
@pytest.mark.parametrize("time_dim", [0, 1])
def test_two_leading_dimensions(tmp_path, kind, time_dim):
    episodes = [(2, True), (3, False), (5, False), (5, True)]
    arrays = {name: a.reshape(3, 5, *a.shape[1:]) for name, a in table(episodes).items()}
    arrays = {name: a.swapaxes(1, time_dim) for name, a in arrays.items()}
    path = write(tmp_path, kind, arrays)
    with pytest.raises(DatasetError, match="time_dim=0"):
        import_dataset(path)
    assert found(import_dataset(path, time_dim=time_dim)) == expected(episodes)


def test_shuffled_rows_keep_their_flags():
    order = np.random.default_rng(0).permutation(13)
    arrays = {name: a[order] for name, a in without(table(), "timeouts").items()}
    with pytest.warns(DatasetWarning, match="not to be in episode order"):
        assert import_dataset(arrays)["next", "truncated"].sum() <= 1
    assert import_dataset(arrays, ends="flags")["next", "terminated"].sum() == 2


@every_format
def test_other_arrays(tmp_path, kind):
    extras = {"infos/qpos": np.asfortranarray(np.arange(39.0).reshape(13, 3)), "cost": np.ones(13)}
    extras |= {"task": np.array([b"a", b"bc"] * 7)[:13], "metadata/seed": 3, "mean": np.zeros(2)}
    path = write(tmp_path, kind, table() | extras)
    with pytest.warns(DatasetWarning, match=r"Left out \['mean'\]"):
        rows = import_dataset(path)[:]
    assert rows["info", "qpos"].tolist() == extras["infos/qpos"].tolist()
    assert list(rows["task"][:3]) == ["a", "bc", "a"] and rows["cost"].shape == (13,)
    assert "info" not in import_dataset(path, exclude=["infos", "mean"])[:]


def test_a_group_per_episode_with_nested_observations(tmp_path):
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        for number in range(11):
            arrays = table([(2, True)])
            for name in ("obs", "next_obs"):
                file[f"data/demo_{number}/{name}/arm"] = np.arange(2) + number + (name != "obs")
            for name in ("actions", "rewards", "terminals"):
                file[f"data/demo_{number}/{name}"] = arrays[name]
    rows = import_dataset(tmp_path / "demos.h5")[:]
    assert rows["observation", "arm"][::2].tolist() == rows["episode"][::2].tolist() == [*range(11)]
    assert (rows["next", "observation", "arm"] == rows["observation", "arm"] + 1).all()


def test_a_second_import_gets_new_episode_numbers(capsys):
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyMemmapStorage(30), sampler=tr.SliceSampler(slice_len=4)
    )
    import_dataset(table(), import_dataset(table(), rb), progress=True)
    assert rb["episode"].unique().tolist() == list(range(8))
    assert set(rb.sample(400)["episode"].tolist()) == {1, 3, 5, 7}
    assert "100%" in capsys.readouterr().err
    with pytest.warns(DatasetWarning, match="only 6 of the 13"):
        import_dataset(table(), lambda n: tr.ReplayBuffer(storage=tr.LazyTensorStorage(n // 2)))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"rewards": np.zeros(12)}, {}, "'rewards' has 12 rows, but 'terminals' has 13"),
        ({"terminals": np.full(13, 0.5)}, {}, "holds 0.5 at row 0"),
        ({"obs": np.zeros(13)}, {}, "could be the observation.*keys="),
        ({"next_observations": np.zeros((13, 3))}, {}, "next ones"),
        ({"actions": np.array([{}] * 13)}, {}, "Pickled objects are never read"),
        ({}, {"exclude": "rewards"}, "keys={'reward': NAME}"),
        ({}, {"keys": {"reward": "r"}}, "no unused array has that name"),
        ({}, {"keys": {"rewards": "r"}}, "no role 'rewards'"),
        ({}, {"ends": "guess"}, "ends must be one of"),
        ({}, {"exclude": "infos"}, "no array 'infos' to exclude"),
        ({name: a[:0] for name, a in table().items()}, {}, "empty"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, change, options, message):
    rb = import_dataset(table())
    with pytest.raises(ValueError, match=message):
        import_dataset(write(tmp_path, "npz", table() | change), rb, **options)
    assert rb.write_count == 13


@every_format
def test_damaged_files(tmp_path, kind):
    path = write(tmp_path, kind, table())
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(DatasetError, match=path.name):
            import_dataset(path)


@every_format
def test_memory_does_not_follow_the_files_size(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("tensorreplay.datasets.tables.arrays.CHUNK_ROWS", 64)
    arrays = without(table([(500, True)] * 8), "next_observations")
    path = write(tmp_path, kind, arrays | {"observations": np.zeros((4000, 1024), "f4")})
    rb = import_dataset(path, lambda n: tr.ReplayBuffer(storage=tr.LazyMemmapStorage(n)))
    tracemalloc.start()
    import_dataset(path, rb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rb.write_count == 8000 and peak < 4000 * 4096 / 4
