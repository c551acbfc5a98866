"""Tables that are odd, ambiguous or damaged in the ways that real files are."""

import zipfile

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

import tensorreplay as tr
from tensorreplay import DatasetError, DatasetWarning, import_dataset
from tests.datasets.tables import EPISODES, by_episode, expected, found, table, without, write
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::tensorreplay.DatasetWarning")
every_format = pytest.mark.parametrize("kind", ["hdf5", "npz", "compressed"])


@pytest.mark.parametrize("name", ["dones", "not_done"])
def test_a_done_flag_that_leaves_out_time_limits(name):
    arrays = without(table(), "timeouts")
    arrays[name] = arrays.pop("terminals") ^ (name == "not_done")
    assert found(import_dataset(arrays)) == expected()


def test_timeouts_that_are_never_set():
    assert found(import_dataset(table() | {"timeouts": np.zeros(13)})) == expected()


def test_terminals_that_include_time_limits():
    arrays = table()
    arrays["terminals"] |= arrays["timeouts"]
    with pytest.warns(DatasetWarning, match="keys={'done': 'terminals'}"):
        import_dataset(arrays)
    assert found(import_dataset(arrays, keys={"done": "terminals"})) == expected()
    assert import_dataset(arrays, keys={"terminated": "terminals"})["next", "terminated"].sum() == 4


def test_a_time_limit_does_not_hide_episodes_that_were_cut_sooner():
    episodes = [(3, False), (3, False), (2, True), (3, False)]
    arrays = without(table(episodes), "timeouts")
    assert found(import_dataset(arrays, max_episode_steps=4)) == expected(episodes)


def test_next_observations_that_are_only_the_following_rows():
    arrays = without(table(), "timeouts")
    arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    with pytest.warns(DatasetWarning, match="cannot be seen.*max_episode_steps"):
        import_dataset(arrays)
    assert [s[3:] for s in found(import_dataset(arrays, max_episode_steps=4))] == [
        s[3:] for s in expected()
    ]


def test_a_jump_beside_recorded_timeouts():
    arrays = table([*EPISODES, (3, False)])
    arrays["timeouts"][6] = False
    with pytest.warns(DatasetWarning, match="In 1 rows.*first is 6"):
        assert not import_dataset(arrays)["next", "done"][6]
    assert import_dataset(arrays, ends="jumps")["next", "truncated"][6]


@pytest.mark.parametrize("time_dim", [0, 1])
def test_time_limits_inside_an_environments_lane(time_dim):
    episodes = [(3, False), (4, True), (4, False), (3, False)]
    arrays = without(table(episodes), "timeouts") | {"task": np.array(list("abcdefghijklmn"))}
    arrays = {k: a.reshape(2, 7, *a.shape[1:]).swapaxes(1, time_dim) for k, a in arrays.items()}
    rb = import_dataset(arrays, time_dim=time_dim)
    assert found(rb) == expected(episodes) and "".join(rb[:]["task"]) == "abcdefghijklmn"


@every_format
def test_lanes_longer_than_a_piece(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("tensorreplay.datasets.tables.arrays.CHUNK_BYTES", 40)
    episodes = [(3, False), (4, True), (7, False)]
    arrays = without(table(episodes), "next_observations")
    arrays = {name: a.reshape(2, 7, *a.shape[1:]) for name, a in arrays.items()}
    rb = import_dataset(write(tmp_path, kind, arrays), time_dim=1, final_step="drop")
    assert found(rb) == expected(episodes, has_next=False)


def test_episodes_of_one_step_leave_no_gap_in_the_numbers():
    arrays = without(table([(2, True), (1, False), (2, True)]), "next_observations")
    assert import_dataset(arrays, final_step="drop")["episode"].tolist() == [0, 0, 1, 1]


def test_interleaved_episodes_are_not_cut_into_single_steps():
    arrays = table() | {"episode_id": np.arange(13) % 2}
    with pytest.raises(DatasetError, match=r"episodes are mixed.*keys={'episode': None}"):
        import_dataset(arrays)
    assert found(import_dataset(arrays, keys={"episode": None})) == expected()


def test_states_beside_observations():
    arrays = without(table(), "next_observations")
    arrays |= {"states": np.arange(13.0), "next_states": np.arange(13.0) + 1}
    rb = import_dataset(arrays, final_step="drop")
    assert found(rb) == expected(has_next=False) and "next_states" in rb[:]
    arrays = {name.replace("observations", "pixels"): a for name, a in table().items()}
    assert found(import_dataset(arrays, keys={"observation": "pixels"})) == expected()


def test_steps_that_are_in_torchrls_layout_already(tmp_path):
    steps = import_dataset(table())[:].exclude("index")
    steps["next", "cost"] = torch.ones(13)
    assert_same(import_dataset(steps)[:], steps)
    steps.to_h5(tmp_path / "steps.h5").close()
    assert_same(import_dataset(tmp_path / "steps.h5")[:], steps)


@every_format
def test_one_group_around_everything(tmp_path, kind):
    path = write(tmp_path, kind, {f"train/{name}": a for name, a in table().items()})
    assert found(import_dataset(path)) == expected()


@every_format
def test_structured_and_unusual_dtypes(tmp_path, kind):
    goal = np.zeros(13, [("xy", "f2", 2), ("id", ">u2")])
    goal["id"] = np.arange(13)
    extras = {"goal": goal, "seed": np.arange(13, dtype=np.ulonglong), "none": np.zeros((13, 0))}
    rows = import_dataset(write(tmp_path, kind, table() | extras))[:]
    assert rows["goal", "id"].tolist() == rows["seed"].tolist() == list(range(13))
    assert (rows["goal", "xy"].shape, rows["none"].shape) == ((13, 2), (13, 0))


def test_what_people_hold_in_memory():
    extras = {
        "half": torch.ones(13, dtype=torch.bfloat16),
        "names": np.array(["a"] * 13, object),
        "nested": TensorDict(text=NonTensorStack(*"abcdefghijklm"), batch_size=[13]),
        "ragged": [[0] * number for number in range(13)],
    }
    with pytest.warns(DatasetWarning, match=r"Left out \['ragged'\]"):
        rows = import_dataset(table() | extras, dtype=torch.float16)[:]
    assert (rows["names"][0], rows["nested", "text"][12]) == ("a", "m")
    assert rows["half"].dtype == rows["observation"].dtype == torch.float16


def test_a_list_of_episodes():
    episodes = by_episode(without(table(), "timeouts"))
    empty = {name: array[:0] for name, array in episodes[0].items()}
    assert found(import_dataset([empty, *episodes, {}])) == expected()
    episodes[2]["actions"] = np.zeros((2, 3))
    with pytest.raises(DatasetError, match="episode 2: 'actions' is missing, differs"):
        import_dataset(episodes)


def test_d4rls_description_of_its_policy_is_skipped(tmp_path):
    described = {"metadata/policy/bias": np.zeros(13), "metadata/algorithm": np.bytes_("SAC")}
    assert "metadata" not in import_dataset(write(tmp_path, "hdf5", table() | described))[:]


def test_open_groups_and_links_to_other_files(tmp_path):
    with h5py.File(tmp_path / "parts.h5", "w") as file:
        for number, episode in enumerate(by_episode(table())):
            file.create_group(f"episode_{3 - number}").update(episode)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for number in range(4):
            file[f"train/episode_{number}"] = h5py.ExternalLink("parts.h5", f"episode_{3 - number}")
        file.create_group("test").update(table())
        assert found(import_dataset(file["train"])) == expected()
        assert found(import_dataset(file["test"])) == expected()
        assert found(import_dataset(dict(file["test"]))) == expected()
        assert found(import_dataset(list(file["train"].values()))) == expected()
        file["test/loop"] = file["test"]
        with pytest.raises(DatasetError, match="nested deeper than 32"):
            import_dataset(file["test"])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\x80\x04K\x01.", "pickle"), (b"\x93NUMPY", "savez"), (b"version https://git-lfs", "LFS")],
)
def test_other_files_are_told_apart(tmp_path, content, message):
    (tmp_path / "data.hdf5").write_bytes(content)
    with pytest.raises(DatasetError, match=message):
        import_dataset(tmp_path / "data.hdf5")


def test_a_pickle_in_an_npz_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    path = write(tmp_path, "npz", table() | {"infos": np.array([Marker()] * 13)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._actions.npy", b"resource fork")
    with pytest.warns(DatasetWarning, match=r"Left out \['infos'\]"):
        assert found(import_dataset(path)) == expected()
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("held", [0, 13])
def test_damage_deep_in_a_file_changes_nothing(tmp_path, held, monkeypatch):
    monkeypatch.setattr("tensorreplay.datasets.tables.arrays.CHUNK_ROWS", 500)
    arrays = without(table([(1000, False)] * 3), "next_observations")
    path, last = write(tmp_path, "npz", arrays), arrays["actions"][-1500:].tobytes()
    path.write_bytes(path.read_bytes().replace(last, last[:-1] + b"\1"))
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3000))
    if held:
        import_dataset(table(), rb)
    with pytest.raises(DatasetError, match=r"actions.npy in .* is damaged"):
        import_dataset(path, rb, final_step="drop")
    assert len(rb) == rb.write_count == held


@pytest.mark.parametrize("kind", ["npz", "compressed"])
def test_a_flipped_bit_in_an_npz_never_gives_wrong_steps(tmp_path, kind):
    path = write(tmp_path, kind, table())
    whole = path.read_bytes()

    @given(st.integers(0, whole.index(b"PK\1\2") - 1), st.integers(0, 7))
    def check(place, bit):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            rb = import_dataset(path)
        except DatasetError as error:
            assert path.name in str(error)
        else:
            assert found(rb) == expected()

    check()


def test_targets_of_every_kind():
    def into(**parts):
        return import_dataset(table(), lambda rows: tr.TensorDictReplayBuffer(**parts))

    assert found(into(storage=tr.ListStorage())) == expected()
    assert found(into(storage=tr.LazyTensorStorage(13, deduplicate="observation"))) == expected()
    sampler = tr.PrioritizedSampler(13, alpha=1, beta=1)
    assert into(storage=tr.LazyTensorStorage(13), sampler=sampler).sampler.priorities.sum() == 13
    ensemble = tr.ReplayBufferEnsemble(import_dataset(table()), import_dataset(table()))
    with pytest.raises(TypeError, match=r"pass rb\[i\]"):
        import_dataset(table(), ensemble)
    with pytest.raises(TypeError, match="expected a buffer, got int"):
        import_dataset(table(), lambda rows: rows)
