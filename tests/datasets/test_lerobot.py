"""LeRobot folders, beside what LeRobot itself reads from them (scripts/lerobot_fixtures.py)."""

import copy
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorreplay as tr
from tensorreplay import DatasetError, import_dataset
from tensorreplay.cli import main

av = pytest.importorskip("av")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

from examples.lerobot_writer import write_lerobot  # noqa: E402

FIXTURES = Path(__file__).with_name("lerobot")
TOP, WRIST = "observation.images.top", "observation.images.wrist"
CAMERA = tuple(TOP.split("."))
LENGTHS = [7, 12, 2, 9]
DATA = "data/chunk-000/file-000.parquet"
VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
both_ways = pytest.mark.parametrize("video", ["decode", "on_demand"])


@pytest.fixture(params=["v2.1", "v3.0"])
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


@pytest.fixture
def v3(tmp_path):
    return shutil.copytree(FIXTURES / "v3.0", tmp_path / "v3.0")


def lerobots(folder, suffix=""):
    found = dict(np.load(FIXTURES / f"{folder.name}{suffix}.npz"))
    found.pop("stats", None)
    return {"lerobot_index" if name == "index" else name: rows for name, rows in found.items()}


def assert_same(batch, expected, rows=slice(None)):
    flat = batch.flatten_keys(".")
    for name, values in expected.items():
        ours = np.asarray(flat.get(name).tolist() if values.dtype.kind == "U" else flat[name])
        assert ours.shape == values[rows].shape, name
        if name == TOP:  # Processors round YUV to RGB differently.
            assert ours.dtype == np.uint8
            assert np.abs(ours.astype(int) - values[rows]).max() <= 3
        else:
            assert np.array_equal(ours, values[rows]), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_column(path, name, change):
    table = pq.read_table(path)
    column = pa.array(change(table[name].to_pylist()))
    table = table.set_column(table.schema.get_field_index(name), name, column)
    pq.write_table(table, path, row_group_size=5)


@both_ways
def test_rows_are_lerobots(folder, video):
    rb, expected = import_dataset(folder, video=video), lerobots(folder)
    assert set(rb[:].flatten_keys(".").keys()) == {*expected, "episode", "index"}
    assert_same(rb[:], expected)
    assert_same(rb[3], expected, 3)
    batch = rb.sample(50)
    assert_same(batch, expected, batch["index"].numpy())
    assert batch["observation", "state.gripper"].shape == batch["next", "done"].shape == (50,)
    assert rb["episode"].tolist() == expected["episode_index"].tolist()


@both_ways
def test_windows_are_lerobots(folder, video):
    offsets = {"action": range(5), ("observation", "state"): [-1, 0], CAMERA: [-2, 0]}
    rb = import_dataset(
        folder,
        lambda rows: tr.TensorDictReplayBuffer(
            storage=tr.LazyTensorStorage(rows), sample_unit=tr.Windows(offsets)
        ),
        video=video,
    )
    batch = rb.sample(400)
    assert_same(batch, lerobots(folder, "-windows"), batch["lerobot_index"].numpy())


def test_statistics_are_lerobots(folder):
    about = import_dataset(folder).storage.about
    expected = json.loads(np.load(FIXTURES / f"{folder.name}.npz")["stats"].item())
    assert (about["fps"], about["names"]) == (10, {"observation.state": ["x", "y", "z"]})
    assert about["stats"].keys() == expected.keys()
    for name, stats in expected.items():
        assert about["stats"][name].keys() == stats.keys()
        for measure, values in stats.items():
            np.testing.assert_allclose(about["stats"][name][measure], values, strict=False)


@both_ways
def test_early_flags_cut_no_episode(folder, video):
    rb = import_dataset(folder, video=video)
    assert [len(episode) for episode in tr.Episodes(rb)] == LENGTHS
    slices = tr.TensorDictReplayBuffer(storage=rb.storage, sampler=tr.SliceSampler(slice_len=12))
    assert slices.sample(12)["frame_index"].tolist() == list(range(12))


@pytest.mark.parametrize(
    "storage",
    [tr.LazyMemmapStorage, lambda rows: tr.LazyTensorStorage(rows, compress=True), tr.ListStorage],
)
def test_any_storage_takes_the_rows(v3, storage):
    rb = import_dataset(v3, lambda rows: tr.TensorDictReplayBuffer(storage=storage(rows)))
    assert_same(rb[torch.arange(30)].contiguous(), lerobots(v3))
    assert rb.storage.about["fps"] == 10


@both_ways
def test_some_episodes_need_only_their_files(folder, video):
    for path in [*folder.rglob("episode_00000[01].*"), folder / DATA, folder / VIDEO]:
        path.unlink(missing_ok=True)
    rb, expected = import_dataset(folder, episodes=[3], video=video), lerobots(folder)
    assert_same(rb[:], expected, expected["episode_index"] == 3)
    with pytest.raises(DatasetError, match=r"000\.parquet is missing"):
        import_dataset(folder)
    with pytest.raises(DatasetError, match="no episode 4"):
        import_dataset(folder, episodes=range(5))


def test_what_is_excluded_is_not_read(folder):
    shutil.rmtree(folder / "videos")
    next(folder.glob("meta/tasks.*")).unlink()
    rb = import_dataset(folder, exclude=["observation.images", "task", "observation/state"])
    assert set(rb[0]["observation"].keys()) == {"depth", "state"}
    assert "task" not in rb[0] and TOP not in rb.storage.about["stats"]
    with pytest.raises(DatasetError, match="no feature 'obs' to exclude"):
        import_dataset(folder, exclude="obs")


@both_ways
def test_images_are_resized(v3, video):
    whole = import_dataset(v3)[:].flatten_keys(".")
    small = import_dataset(v3, image_size=(4, 10), video=video)[:].flatten_keys(".")
    for name in (TOP, WRIST):
        options = {"mode": "bilinear", "antialias": True}
        expected = torch.nn.functional.interpolate(whole[name].float(), (4, 10), **options)
        assert (small[name] - expected).abs().max() <= 1


@pytest.mark.parametrize(("mode", "dtype"), [("L", np.uint8), ("I;16", np.uint16)])
def test_images_of_one_channel(v3, mode, dtype):
    pixels = (np.arange(48).reshape(6, 8) * (np.iinfo(dtype).max // 48)).astype(dtype)
    image = pytest.importorskip("PIL.Image").fromarray(pixels)
    assert image.mode == mode
    image.save(v3 / "depth.png")
    edit_column(v3 / DATA, WRIST, lambda rows: [{"path": "depth.png"}] * len(rows))
    key = tuple(WRIST.split("."))
    assert np.array_equal(import_dataset(v3, episodes=[0])[0][key], pixels[None])
    small = import_dataset(v3, episodes=[0], image_size=(3, 4))[0][key].numpy()
    assert small.shape == (1, 3, 4)
    assert mode == "L" or np.array_equal(small[0], pixels[1::2, 1::2])


def test_long_episodes_of_many_tasks(tmp_path):
    lengths, tasks = [3000, 150, 2000, 1, 700], ["a", "b", "b", "c", "a"]
    episodes = [{"action": np.random.default_rng(n).random((n, 2))} for n in lengths]
    rb = import_dataset(write_lerobot(tmp_path, episodes, 50, tasks), episodes=np.arange(1, 5))
    assert list(rb["task"]) == np.repeat(tasks[1:], lengths[1:]).tolist()
    actions = np.concatenate([episode["action"] for episode in episodes[1:]])
    assert np.array_equal(rb["action"], actions.astype("f4"))
    assert import_dataset(tmp_path, dtype=torch.float64)["action"].dtype is torch.float64
    assert tr.Episodes(rb).lengths.tolist() == lengths[1:]


def test_a_second_import_keeps_apart(v3):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(100))
    import_dataset(v3, import_dataset(v3, rb, episodes=[0]), episodes=[0, 2])
    edit_json(v3 / "meta/info.json", robot_type="other")
    with pytest.warns(tr.DatasetWarning, match="robot_type"):
        import_dataset(v3, rb, episodes=[1])
    assert [len(episode) for episode in tr.Episodes(rb)] == [7, 7, 2, 12]
    assert "robot_type" not in rb.storage.about and rb.storage.about["fps"] == 10


def test_gaps_and_chunks_of_episodes(tmp_path):
    folder = shutil.copytree(FIXTURES / "v2.1", tmp_path / "v2.1")
    listed = folder / "meta/episodes.jsonl"
    listed.write_text(listed.read_text().replace('"episode_index": 3', '"episode_index": 2500'))
    edit_column(
        folder / "data/chunk-000/episode_000003.parquet", "episode_index", lambda _: [2500] * 9
    )
    for old in list(folder.rglob("episode_000003.*")):
        new = Path(str(old).replace("chunk-000", "chunk-002").replace("_000003", "_002500"))
        new.parent.mkdir(parents=True)
        old.rename(new)
    rb = import_dataset(folder)
    assert rb["episode"].unique().tolist() == [0, 1, 2, 2500]
    assert_same(rb[:], {TOP: lerobots(folder)[TOP]})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("action", lambda rows: [None, *rows[1:]], r"null values.*exclude=\['action'\]"),
        ("action", lambda rows: [[None, 1.0], *rows[1:]], "null values"),
        ("action", lambda rows: [[1.0], *rows[1:]], "from 1 to 2 values"),
        ("action", lambda rows: [[1.0]] * len(rows), "unlike the earlier rows"),
        ("note", lambda rows: [*rows[1:], None], "null values"),
        (WRIST, lambda rows: [*rows[1:], None], "null values"),
        (WRIST, lambda rows: [{"bytes": b"junk"}] * len(rows), "wrist' cannot be read"),
        (WRIST, lambda rows: [{"path": "../secret.png"}] * len(rows), "lies outside"),
        ("task_index", lambda rows: [7] * len(rows), "task 7, which has no text"),
        ("episode_index", lambda rows: [1, *rows[1:]], "6 frames of episode 0, which has 7"),
        ("timestamp", lambda rows: [time + 0.1 for time in rows], r"000\.mp4 is too short"),
        ("timestamp", lambda rows: [time + 0.05 for time in rows], r"000\.mp4 .* no frame at"),
    ],
)
def test_bad_values_are_refused(v3, name, change, message):
    edit_column(v3 / DATA, name, change)
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(30))
    with pytest.raises(DatasetError, match=message):
        import_dataset(v3, rb)
    assert not len(rb) and not rb.storage.about


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../file-{file_index:03d}.parquet"}, "lies outside"),
        ({"video_path": "/tmp/{video_key}.mp4"}, "lies outside"),
        ({"data_path": "{file_index.real}"}, "is missing"),
        ({"data_path": "{other}"}, r"info\.json is damaged"),
        ({"codebase_version": "v1.6"}, "of v1.6"),
        ({"fps": 0}, "fps is 0"),
        ({"total_episodes": 9}, "4 of the dataset's 9 episodes"),
    ],
)
def test_bad_descriptions_are_refused(v3, changes, message):
    edit_json(v3 / "meta/info.json", **changes)
    with pytest.raises(DatasetError, match=message):
        import_dataset(v3)


@both_ways
def test_a_bad_video_is_named(folder, video):
    paths = sorted(folder.rglob("*.mp4"), key=lambda path: path.stat().st_size)
    path, whole = paths[-1], paths[-1].read_bytes()
    contents = {
        "too short": paths[0].read_bytes(),
        "cannot be read|too short": whole[: len(whole) * 9 // 10],
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "cannot be read": f"ffconcat version 1.0\nfile {paths[0].name}\n".encode(),
    }
    for message, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(DatasetError, match=f"{path.name}.*({message})"):
            import_dataset(folder, video=video)
    path.unlink()
    with pytest.raises(DatasetError, match=f"{path.name} is missing"):
        import_dataset(folder, video=video)


def test_bad_options_are_refused(v3):
    for options in (
        {"video": "lazy"},
        {"image_size": (1, 2, 3)},
        {"image_size": 0},
        {"time_dim": 0},
    ):
        with pytest.raises(ValueError, match=r"video|image_size|only takes"):
            import_dataset(v3, **options)
    for episodes in (3, [1.0], [True]):
        with pytest.raises(TypeError, match="episodes must be"):
            import_dataset(v3, episodes=episodes)
    with pytest.raises(ValueError, match="only for LeRobot"):
        import_dataset({"observations": [1.0]}, episodes=[0])
    for rb in (import_dataset(v3), tr.ReplayBuffer(storage=tr.LazyTensorStorage(9, compress=True))):
        with pytest.raises(ValueError, match="needs a new LazyTensorStorage"):
            import_dataset(v3, rb, video="on_demand")


def test_only_wanted_frames_are_decoded(v3):
    rb = import_dataset(v3, video="on_demand")
    moved = v3.rename(v3.with_name("moved"))
    assert set(rb.sample(4, keys=["action", "task"]).keys()) >= {"action", "task"}
    assert len(rb["task"]) == len(rb["action"]) == len(rb["next"]) == len(rb["index"]) == 30
    assert len(tr.Episodes(rb)) == 4
    with pytest.raises(FileNotFoundError, match=r"file-00.\.mp4 is missing"):
        rb.sample(4)
    rb.storage.video_folder = moved
    frames = rb.storage.read_column(CAMERA, torch.tensor([20, 3, 20]))
    assert torch.equal(frames, rb[CAMERA][[20, 3, 20]])
    (moved / VIDEO).write_bytes(b"other")
    with pytest.raises(OSError, match=r"file-000\.mp4 cannot be read: it has changed"):
        rb[0]


def test_on_demand_rows_are_edited_but_not_written(v3):
    rb = import_dataset(v3, video="on_demand")
    for write in (lambda: rb.extend(rb[:2]), lambda: rb.set_at_(CAMERA, rb[:2][CAMERA], [0, 1])):
        with pytest.raises(tr.SchemaError, match="stays in video files"):
            write()
    with pytest.raises(NotImplementedError, match="refer to videos"):
        rb.resize(10)
    rb["value"] = torch.arange(30.0)
    assert_same(rb[:], lerobots(v3) | {"value": np.arange(30.0)})


def test_on_demand_is_saved_as_references(v3, tmp_path):
    rb, saved = import_dataset(v3, video="on_demand"), tmp_path / "saved"
    rb.dumps(saved)
    again, other = (
        import_dataset(v3, episodes=[0]),
        tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(30)),
    )
    other.load_state_dict(rb.state_dict())
    same = [tr.load(saved), tr.load(saved, mmap=True), pickle.loads(pickle.dumps(rb)), other]
    for each in (*same, copy.deepcopy(rb), rb.share()):
        assert each.storage.video_folder == str(v3) and each.storage.about["fps"] == 10
        assert_same(each[:], lerobots(v3))
    again.loads(saved)  # Another capacity takes the frames themselves.
    assert again.storage.video_folder is None
    assert_same(again[:], lerobots(v3), slice(-7, None))
    import_dataset(v3).dumps(tmp_path / "decoded")
    other.loads(tmp_path / "decoded")
    assert other.storage.video_folder is None
    assert_same(other[:], lerobots(v3))


@pytest.mark.parametrize("other", ["on_demand", "decode"])
def test_on_demand_member_in_workers(v3, other):
    members = [import_dataset(v3, video=video) for video in ("on_demand", other)]
    rb = tr.ReplayBufferEnsemble(*members, batch_size=16)
    rb.sample()  # The parent has open decoders as it forks.
    dataset = tr.ReplayBufferDataset(rb, num_batches=6)
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="fork"
    )
    for batch in loader:
        assert_same(batch, lerobots(v3), batch["lerobot_index"].numpy())
    assert members[0].storage.is_shared == (other == "decode")


@pytest.mark.parametrize(
    "options", [{"g": "2"}, {"g": "25", "bf": "3", "x264-params": "open-gop=1"}]
)
def test_any_order_gives_the_frames_of_one_pass(tmp_path, options):
    rng = np.random.default_rng(0)
    scene = rng.integers(256, size=(18, 40, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    clip = np.stack([scene[:, step : step + 192] for step in range(120)])
    write_lerobot(tmp_path, [{TOP: clip[:50]}, {TOP: clip[50:]}], 30, "look")
    with av.open(str(tmp_path / VIDEO), "w") as file:
        stream = file.add_stream("libx264", 30, options | {"preset": "veryfast"})
        stream.height, stream.width = clip.shape[1:3]
        for frame in [*map(av.VideoFrame.from_ndarray, clip), None]:
            file.mux(stream.encode(frame))
    with av.open(str(tmp_path / VIDEO)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    expected = torch.from_numpy(frames).permute(0, 3, 1, 2)
    assert torch.equal(import_dataset(tmp_path)[CAMERA], expected)

    def read(seed):
        rb = import_dataset(tmp_path, video="on_demand")
        for rows in (
            *np.random.default_rng(seed).integers(120, size=(8, 3)),
            [*range(30), 119] * 6,
        ):
            assert torch.equal(rb[torch.tensor(rows)][CAMERA], expected[rows])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(read, range(2)))


def test_commands(folder, tmp_path, capsys):
    assert main(["inspect", str(folder), "--plot", str(tmp_path / "strip.svg")]) == 0
    text = capsys.readouterr().out
    for part in (
        f"format {folder.name}",
        "10 frames a second",
        "task: stack the cubes",
        "[3, 64, 80]",
    ):
        assert part in text
    assert "4: 4 terminated" in text and "min 2, median 8, mean 7.5, max 12" in text
    assert (tmp_path / "strip.svg").read_text().count("<image") == 2
    assert main(["verify", str(folder)]) == 0
    for video in ("decode", "on_demand"):
        saved = str(tmp_path / video)
        options = ["--episodes", "0-1,3", "--image-size", "8x10", "--video", video]
        assert main(["convert", str(folder), saved, *options]) == main(["verify", saved]) == 0
        assert main(["inspect", saved]) == 0 and "3: 3 terminated" in capsys.readouterr().out
        rb = tr.load(saved)
        assert rb[CAMERA].shape == (28, 3, 8, 10) and rb.storage.about["fps"] == 10
        assert (rb.storage.video_folder is None) == (video == "decode")
    assert main(["inspect", str(folder), "--episodes", "3-1"]) == 2
