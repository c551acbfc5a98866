"""Files as other libraries write them, and folders and lists of files."""

import os
import pickle
import shutil

import gymnasium as gym
import h5py
import numcodecs
import numpy as np
import pytest
import zarr

from tensorreplay import DatasetError, DatasetWarning, import_dataset
from tests.datasets.tables import EPISODES, by_episode, expected, found, table, without, write

pytestmark = pytest.mark.filterwarnings("error::tensorreplay.DatasetWarning")
ENDS = np.cumsum([length for length, _ in EPISODES])
UNFLAGGED = [(length, False) for length, _ in EPISODES]


def with_finals(episode):
    return np.concatenate([episode["observations"], episode["next_observations"][-1:]])


def save_each(folder, episodes):
    folder.mkdir(exist_ok=True)
    for number, episode in enumerate(episodes):
        np.savez_compressed(folder / f"episode_{number}.npz", **episode)
    return folder


@pytest.mark.parametrize("doubled", [False, True])
def test_d3rlpy_1(tmp_path, doubled):
    arrays = without(table(), "next_observations")
    arrays["episode_terminals"] = arrays["terminals"] | arrays.pop("timeouts")
    arrays["terminals"] |= np.roll(arrays["terminals"], -1) & doubled
    path = write(tmp_path, "hdf5", arrays | {"discrete_action": True, "version": "1.0"})
    assert found(import_dataset(path, final_step="drop")) == expected(has_next=False)
    assert import_dataset([path, path], final_step="drop")["episode"][-1] == 7


def dump_d3rlpy_2(path, episodes, pair=False):
    with h5py.File(path, "w") as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"], file["version"] = len(episodes), "2.1"
        for n, episode in enumerate(episodes):
            for name in (
                [f"observations_{n}_0", f"observations_{n}_1"] if pair else [f"observations_{n}"]
            ):
                file[name] = episode["observations"]
            file[f"actions_{n}"], file[f"rewards_{n}"] = (
                episode["actions"],
                episode["rewards"][:, None],
            )
            file[f"terminated_{n}"] = episode["terminals"][-1]
    return path


def test_d3rlpy_2(tmp_path):
    episodes = EPISODES * 3
    path = dump_d3rlpy_2(tmp_path / "a.h5", by_episode(table(episodes), episodes))
    assert found(import_dataset(path, final_step="drop")) == expected(episodes, has_next=False)
    rows = import_dataset(dump_d3rlpy_2(path, by_episode(table()), pair=True), final_step="keep")[:]
    assert rows["observation", "1"].tolist() == table()["observations"].tolist()
    with h5py.File(path, "a") as file:
        del file["rewards_2"]
    with pytest.raises(DatasetError, match="lacks rewards_2"):
        import_dataset(path)


def imitation(episodes=EPISODES):
    arrays = table(episodes)
    return {
        "obs": np.concatenate([with_finals(each) for each in by_episode(arrays, episodes)]),
        "acts": arrays["actions"],
        "rews": arrays["rewards"],
        "infos": np.full(len(arrays["actions"]), {}),
        "terminal": np.array([ended for _, ended in episodes]),
        "indices": np.cumsum([length for length, _ in episodes[:-1]]),
    }


@pytest.mark.parametrize("episodes", [EPISODES, [(3, True)], [(1, False), (1, True)]])
def test_imitation(tmp_path, episodes):
    path = write(tmp_path, "compressed", imitation(episodes))
    assert found(import_dataset(path)) == expected(episodes)
    twice = [step[1:] for step in found(import_dataset([path, str(path)]))]
    assert twice == [step[1:] for step in expected(episodes)] * 2
    assert ("next", "reward") not in import_dataset(without(imitation(episodes), "rews"))[:]


@pytest.mark.parametrize("offsets", [ENDS, ENDS[:-1], [0, *ENDS], [0, *ENDS[:-1]], [3, 3, 7, 9]])
def test_offsets(offsets):
    arrays = without(table(), "timeouts", "next_observations")
    for name, keys in (("episode_ends", {}), ("borders", {"offsets": "borders"})):
        rb = import_dataset(arrays | {name: offsets}, keys=keys, final_step="drop")
        assert found(rb) == expected(has_next=False)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [(ENDS - 1, "add 1"), ([7, 3, 13], "rising"), ([3, 14], "13 steps"), ([2.5, 13], "whole")],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(DatasetError, match=message):
        import_dataset(table() | {"episode_ends": offsets})


def test_flags_that_are_named_like_offsets():
    assert "episode_ends" in import_dataset(table() | {"episode_ends": np.ones(13, int)})[:]


def diffusion(path, version=2, **more):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name, array in {"action": table()["actions"], **more}.items():
        root.create_array(f"data/{name}", data=array, chunks=(5, *array.shape[1:]))
    root.create_array("meta/episode_ends", data=ENDS)
    return root


@pytest.mark.parametrize("version", [2, 3])
def test_diffusion_policy(tmp_path, version):
    seen, path = table()["observations"], tmp_path / "pusht.zarr"
    root = diffusion(path, version, state=seen, img=np.ones((13, 2, 2, 3), "u1"))
    zipped = shutil.make_archive(tmp_path / "flat", "zip", path)
    wrapped = shutil.make_archive(tmp_path / "wrapped", "zip", tmp_path, path.name)
    for source in (path, zipped, wrapped, root, tmp_path):
        rows = import_dataset(source)[:]
        assert rows["observation"].tolist() == seen.tolist() and rows["img"].all()
        assert rows["next", "truncated"].nonzero()[:, 0].tolist() == (ENDS - 1).tolist()
    rows = import_dataset(path, keys={"observation": "data/img"}, exclude=["state"])[:]
    assert rows["observation"].shape == (13, 2, 2, 3) and "state" not in rows


def test_diffusion_policy_with_any_names_and_a_half_written_episode(tmp_path):
    diffusion(tmp_path, camera=np.arange(15), gripper=np.arange(13))
    with pytest.warns(DatasetWarning, match="2 rows.*half-written"):
        rows = import_dataset(tmp_path)[:]
    assert rows["observation", "camera"].tolist() == rows["observation", "gripper"].tolist()


def test_zarr_arrays_that_cannot_be_read(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    path = tmp_path / "a.zarr"
    root = diffusion(path, state=np.arange(13), img=np.arange(13))
    root.create_array("data/notes", shape=(13,), dtype="u1", compressors=numcodecs.Pickle())
    (path / "data/notes/0").write_bytes(pickle.dumps(Marker()))
    described = path / "data/img/.zarray"
    described.write_text(described.read_text().replace('"id": "', '"id": "unknown_'))
    with pytest.raises(DatasetError, match=r"unknown_.*exclude=\['img'\]"):
        import_dataset(path)
    with pytest.warns(DatasetWarning, match=r"Left out \['notes'\]"):
        assert len(import_dataset(path, exclude=["img"])) == 13
    assert not (tmp_path / "unpickled").exists()
    (path / "data/state/1").unlink()
    with pytest.warns(DatasetWarning, match="2 of its 3 chunks"):
        import_dataset(path, exclude=["img", "notes"])
    (path / "data/state/1").write_bytes(b"cut")
    with pytest.raises(DatasetError, match=r"data/state.*damaged"):
        import_dataset(path, exclude=["img", "notes"])
    root.create_array("data/huge", shape=(2**40,), dtype="f8")
    with pytest.raises(DatasetError, match="holds almost nothing"):
        import_dataset(path, exclude=["img", "notes"])


def padded(layout, flags=True):
    """Episodes with a row for each observation. Actions are floats, and none is 0."""
    episodes = []
    for each in by_episode(table()):
        count, ended = len(each["actions"]) + 1, each["terminals"][-1]
        last = np.arange(count) == count - 1
        episode = {
            "observation": with_finals(each) + 1,
            "action": np.pad(each["actions"] + 1.0, (1, 0) if layout == "dreamer" else (0, 1)),
            "reward": np.pad(each["rewards"] + 0.5, (0, 1) if layout == "rlds" else (1, 0)),
            "discount": np.float32(~(last & ended)),
        }
        marks = {"is_first": last[::-1], "is_last": last, "is_terminal": last & ended}
        episodes.append(episode | marks if flags else episode)
    return episodes


STEPS = [(number, seen + 1, after + 1, *flags) for number, seen, after, *flags in expected()]


@pytest.mark.parametrize(
    ("layout", "flags"), [("dreamer", False), ("dreamer", True), ("dreamer3", True), ("rlds", True)]
)
def test_a_row_for_each_observation(tmp_path, layout, flags):
    episodes = padded(layout, flags)
    folder = save_each(tmp_path / "buffer", episodes)
    assert found(import_dataset(folder)) == found(import_dataset(episodes, layout=layout)) == STEPS
    assert found(import_dataset(folder / "episode_0.npz")) == STEPS[:3]
    if flags:
        joined = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
        assert found(import_dataset(joined)) == STEPS


def test_padded_rows_with_offsets_or_flags_of_other_names():
    episodes = padded("dreamer", flags=False)
    joined = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
    offsets = ENDS + np.arange(1, 5)
    assert found(import_dataset(joined | {"episode_ends": offsets}, layout="dreamer")) == STEPS
    joined["timeouts"] = np.isin(np.arange(17), offsets[1::2] - 1)
    assert found(import_dataset(joined, layout="dreamer")) == STEPS
    with pytest.warns(DatasetWarning, match="padding or chance.*read as layout='plain'"):
        assert len(import_dataset(joined, final_step="keep")) == 17
    with pytest.raises(DatasetError, match="no next ones"):
        import_dataset(table(), layout="dreamer")


def test_dreamers_observations_have_any_names():
    episodes = [
        without(each, "observation") | {"image": each["observation"], "log_x": each["reward"]}
        for each in padded("dreamer")
    ]
    rb = import_dataset(episodes)
    assert found(rb) == STEPS and (rb["next", "discount"] == 0).sum() == 2
    rows = import_dataset([each | {"speed": each["reward"]} for each in episodes])[:]
    assert set(rows["next", "observation"].keys()) == {"image", "speed"}


def test_rows_without_padding_are_not_shifted():
    episodes = [each | {"action": each["action"] + 1} for each in padded("dreamer")]
    with pytest.warns(DatasetWarning, match="no padding.*layout='dreamer'"):
        assert len(import_dataset(episodes, final_step="keep")) == 17
    assert len(import_dataset(episodes, layout="dreamer")) == 13
    assert len(import_dataset(padded("dreamer"), layout="plain", final_step="keep")) == 17
    unflagged = [without(each, "is_first", "is_last", "is_terminal") for each in episodes]
    assert len(import_dataset(unflagged, final_step="keep")) == 17


def test_robomimic(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, dones in enumerate(([0, 1, 1], [0, 1, 0, 0], [1, 1], [0, 0, 0, 0])):
            episode = without(by_episode(table())[number], "terminals", "timeouts")
            file.create_group(f"data/demo_{number}").update(episode | {"dones": dones})
        file["mask/train"] = [b"demo_0"]
    for source in (tmp_path / "demos.hdf5", tmp_path):
        assert found(import_dataset(source, keys={"terminated": "dones"})) == expected()
    bare = import_dataset(tmp_path, exclude=["rewards", "dones", "next_observations"])
    assert len(bare) == 13


def test_flags_that_stay_set_until_the_end():
    episodes = by_episode(table())
    episodes[0]["terminals"][1:] = True
    assert found(import_dataset(episodes)) == expected()
    assert import_dataset(episodes, layout="plain")["episode"][-1] == 4


def test_ogbench(tmp_path):
    def arrays(episodes):
        whole = table([(length, True) for length in episodes])
        return without(whole, "rewards", "timeouts", "next_observations")

    rows = import_dataset(write(tmp_path, "compressed", arrays([3, 3])))[:]
    assert rows["next", "observation"][:, 0].tolist() == [1, 2, 101, 102]
    assert rows["next", "truncated"].flatten().tolist() == [False, True] * 2
    assert not rows["next", "terminated"].any()
    with pytest.warns(DatasetWarning, match="layout='ogbench'"):
        assert len(import_dataset(arrays([3, 4]))) == 5
    assert len(import_dataset(arrays([3, 4]), layout="ogbench")) == 5
    assert len(import_dataset(arrays([3, 4]), keys={"reward": None}, ends="flags")) == 7


def test_rllib_batches_that_cut_episodes():
    names = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")
    arrays = dict(zip(names, table().values(), strict=True))
    arrays["eps_id"] = 7 - arrays["actions"] // 100
    batches = [{name: a[start : start + 5] for name, a in arrays.items()} for start in (0, 5, 10)]
    assert found(import_dataset(batches)) == expected()


def vector_log(mode):
    """Return a log of [time, envs], and the true steps in each lane."""
    envs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode}, max_episode_steps=12)
    envs.action_space.seed(0)
    seen, rows, real, ended = envs.reset(seed=0)[0], [], [], np.zeros(2, bool)
    for _ in range(70):
        action = envs.action_space.sample()
        after, reward, terminated, truncated, _ = envs.step(action)
        rows.append((seen, after, action, reward, terminated, truncated))
        real.append(~ended | (mode != "NextStep"))
        seen, ended = after, terminated | truncated
    return dict(zip(table(), map(np.array, zip(*rows, strict=True)), strict=True)), np.array(real).T


@pytest.mark.parametrize("missing", [(), ("next_observations",)])
def test_fillers_of_a_vector_environment(missing):
    log, real = vector_log("NextStep")
    rows = import_dataset(without(log, *missing), time_dim=0, final_step="keep")[:]
    inner = np.broadcast_to(np.arange(70) < 69, (2, 70))[real]
    assert rows["observation"].tolist() == log["observations"].swapaxes(0, 1)[real].tolist()
    after = log["next_observations"].swapaxes(0, 1)[real]
    assert (rows["next", "observation"].numpy() == after)[inner].all()
    assert rows["episode"].diff().tolist() == rows["next", "done"][:-1, 0].tolist()
    assert len(import_dataset(log, time_dim=0, layout="plain")) == 140


def test_logs_without_fillers_or_rewards_to_tell_by():
    assert len(import_dataset(vector_log("SameStep")[0], time_dim=0)) == 140
    log, real = vector_log("NextStep")
    log["rewards"] *= log["terminals"]
    with pytest.warns(DatasetWarning, match="too sparse.*layout='autoreset'"):
        assert len(import_dataset(log, time_dim=0)) == 140
    assert len(import_dataset(log, time_dim=0, layout="autoreset")) == real.sum()


def test_a_folder_of_episodes(tmp_path):
    lengths = UNFLAGGED * 3
    episodes = [
        {"observations": with_finals(each), "actions": each["actions"], "rewards": each["rewards"]}
        for each in by_episode(table(lengths), lengths)
    ]
    folder = save_each(tmp_path / "buffer", episodes)
    for name in ("notes.txt", "._episode_1.npz", "episode_12.npz.tmp"):
        (folder / name).write_text("stray")
    assert found(import_dataset(folder)) == expected(lengths)
    with pytest.raises(DatasetError, match=r"some in .*buffer"):
        import_dataset(tmp_path)
    (folder / "episode_12.npz").write_bytes((folder / "episode_0.npz").read_bytes()[:100])
    with pytest.raises(DatasetError, match=r"episode_12.npz is damaged"):
        import_dataset(folder)
    assert found(import_dataset(folder, exclude=["episode_12.npz"])) == expected(lengths)
    np.savez(folder / "episode_12.npz", **episodes[0] | {"actions": np.zeros((3, 2))})
    with pytest.raises(DatasetError, match=r"episode_12.npz: 'actions' is missing, differs"):
        import_dataset(folder)


def test_shards_of_many_episodes(tmp_path):
    arrays = without(table(), "next_observations")
    np.savez(tmp_path / "a.npz", **{name: array[:9] for name, array in arrays.items()})
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.update({name: array[9:] for name, array in arrays.items()})
    assert found(import_dataset(tmp_path, final_step="drop")) == expected(has_next=False)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files")
def test_few_files_are_open_at_once(tmp_path):
    counts = []

    def counting(rows):
        counts.append(len(os.listdir("/proc/self/fd")))
        return import_dataset(table())

    save_each(tmp_path, by_episode(table())[2:3] * 20)
    counting(0)
    with pytest.warns(DatasetWarning, match="holds only"):
        import_dataset(tmp_path, counting)
    assert counts[1] <= counts[0] + 2 and len(os.listdir("/proc/self/fd")) <= counts[0]


def test_an_observation_of_several_arrays():
    arrays = table() | {"speed": np.arange(13), "next_speed": np.arange(13) + 1}
    names = ["observations", "speed"]
    keys = {"observation": names, "next_observation": [f"next_{name}" for name in names]}
    rows = import_dataset(arrays, keys=keys)[:]
    assert (rows["next", "observation", "speed"] == rows["observation", "speed"] + 1).all()
