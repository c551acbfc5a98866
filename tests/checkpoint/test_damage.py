"""A damaged or forged checkpoint gets a clear error, and changes nothing."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorreplay
import tensorreplay as tr
from tensorreplay import CapacityError, CheckpointError, checkpoint
from tests.checkpoint.folders import manifest_of, record_of, saved_files, sign
from tests.checkpoint.kinds import KINDS
from tests.helpers import buffer, prioritized, serials

NAMES = ["prioritized", "list", "memmap", "deduplicated", "ensemble", "rollout_pool", "prefetch"]


class Saved:
    """A checkpoint to damage, and a buffer that has moved on since."""

    def __init__(self, name, folder):
        self.kind, self.folder = KINDS[name], folder
        self.rb = self.kind.used()
        self.rb.dumps(folder)
        self.files = {path.name: path.read_bytes() for path in saved_files(folder)}
        self.move_on()

    def move_on(self):
        self.rb = self.kind.used(6)
        self.held = self.kind.held(self.rb)

    def mend(self):
        for name, content in self.files.items():
            path = self.folder / name
            if not path.exists() or path.read_bytes() != content:
                path.write_bytes(content)

    def load(self, **options):
        return tensorreplay.load(self.folder, **options, **self.kind.code)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return [Saved(name, tmp_path_factory.mktemp(name)) for name in NAMES]


@settings(max_examples=150)
@given(st.data())
def test_any_damage_to_any_file_is_named(saved, data):
    case = data.draw(st.sampled_from(saved))
    case.mend()
    name = list(case.files)[data.draw(st.integers(0, 999)) % len(case.files)]
    content, path = bytearray(case.files[name]), case.folder / name
    place = data.draw(st.integers(0, 2**20)) % len(content)
    harm = data.draw(st.sampled_from(["flip", "truncate", "lengthen", "remove"]))
    if harm == "flip":
        content[place] ^= data.draw(st.integers(1, 255))
    elif harm == "lengthen":
        content += b"x" * (1 + place)
    path.write_bytes(content[:place] if harm == "truncate" else content)
    if harm == "remove":
        path.unlink()
    if harm == "flip" and name == "manifest.json" and _same_json(content, case.files[name]):
        return
    for attempt in (case.load, lambda: case.load(mmap=True), lambda: case.rb.loads(case.folder)):
        with pytest.raises(CheckpointError, match=name):
            attempt()
    assert case.kind.held(case.rb) == case.held


def _same_json(first, second):
    try:
        return json.loads(first) == json.loads(second)
    except ValueError:
        return False


def places_in(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, (dict, list)):
            yield from places_in(child)


FORGED = st.sampled_from(
    [
        *(-1, 0, 1, 3, 17, 2**27, 2**31, 2**40, 2**63, 1e300, None, True, [], {}, [2**30], [[]]),
        *("", "../escape.npy", "/absent", "rows", "state", "float64", "object", "Undo", "meta"),
        *({"part": 0}, {"pickle": [0, 9]}, {"own_type": "Path"}, {"range": [0, 2**40, 1]}),
    ]
)


@settings(max_examples=200)
@given(st.integers().map(Random), FORGED)
def test_a_forged_manifest_is_refused_or_harmless(saved, random, value):
    """Its checksum is right, so some forgeries describe a sound buffer."""
    case = random.choice(saved)
    case.mend()
    manifest = manifest_of(case.folder)
    node, key = random.choice(list(places_in(manifest)))
    if random.random() < 0.15:
        del node[key]
    else:
        node[key] = value
    sign(case.folder, manifest)
    tracemalloc.start()
    try:
        for attempt in (case.load, lambda: checkpoint.contents(case.folder)):
            try:
                loaded = attempt()
            except (CheckpointError, CapacityError):
                continue
            except TypeError as error:  # The forgery took the place of the user's code.
                assert "was not saved with" in str(error)
                continue
            assert not hasattr(loaded, "storages") or all(map(repr, loaded.storages.values()))
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    try:
        case.rb.loads(case.folder)
    except (CheckpointError, CapacityError):
        assert case.kind.held(case.rb) == case.held
    else:
        case.move_on()


@pytest.fixture
def folder(tmp_path):
    prioritized(8, 5).dumps(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_newer_format(folder):
    sign(folder, {**manifest_of(folder), "version": 99})
    with pytest.raises(CheckpointError, match=r"manifest\.json has format version 99.*Upgrade"):
        tensorreplay.load(folder)
    with pytest.raises(CheckpointError, match="format version 99"):
        buffer().load_state_dict({**buffer().state_dict(), "version": 99})


def test_what_is_not_a_checkpoint(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(FileNotFoundError, match=str(path)):
            buffer().loads(path)
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(CheckpointError, match="not from tensorreplay"):
        tensorreplay.load(tmp_path)
    with pytest.raises(CheckpointError, match="another folder"):
        buffer().dumps(tmp_path)
    assert os.listdir(tmp_path) == ["manifest.json"]


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "pipe"])
def test_a_manifest_cannot_point_outside_its_folder(way, folder):
    manifest = manifest_of(folder)
    file = manifest["arrays"]["storage:rows['serial']"]["files"][0]
    inside, outside = folder / file["name"], folder.parent / file["name"]
    shutil.move(inside, outside)
    if way == "link":
        inside.symlink_to(outside)
    elif way == "pipe":
        os.mkfifo(inside)
    else:
        file["name"] = f"../{file['name']}" if way == "relative" else str(outside)
    sign(folder, manifest)
    with pytest.raises(CheckpointError, match=r"bad file name|not a regular file"):
        tensorreplay.load(folder)


def test_a_manifest_cannot_choose_a_scratch_dir(tmp_path):
    buffer(8, 5, kind="LazyMemmapStorage").dumps(tmp_path / "saved")
    manifest = manifest_of(tmp_path / "saved")
    record_of(manifest, "storage")["kwargs"]["scratch_dir"] = str(tmp_path / "elsewhere")
    sign(tmp_path / "saved", manifest)
    with pytest.raises(CheckpointError, match="where to make"):
        tensorreplay.load(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved"]


def test_a_capacity_past_all_memory_is_refused(folder):
    manifest = manifest_of(folder)
    storage = record_of(manifest, "storage")
    storage["max_size"] = storage["kwargs"]["max_size"] = 2**40
    dict(storage["notes"]["layout"]["record"][1])["grid"]["tuple"][0] = 2**40
    for entry in storage["arrays"].values():
        if entry["role"] == "rows":
            entry["shape"][0] = 2**40
    sign(folder, manifest)
    with pytest.raises(CapacityError, match="bytes are needed"):
        tensorreplay.load(folder)


@pytest.mark.parametrize("text", ["[" * 100_000, " " * (16 << 20) + "{}"], ids=["deep", "large"])
def test_a_manifest_past_the_limits(text, folder):
    (folder / "manifest.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"manifest\.json is (damaged|larger.*16 MB)"):
        tensorreplay.load(folder)


def test_a_damaged_checkpoint_is_saved_over_whole(folder):
    rb = tensorreplay.load(folder)
    path = next(folder.glob("*serial*"))
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    os.utime(path, ns=(1, 1))
    rb.dumps(folder)
    assert serials(tensorreplay.load(folder)) == [0, 1, 2, 3, 4]


def test_a_damaged_state_dict():
    rb, state = prioritized(8, 2), prioritized(8, 5).state_dict()
    for name in state["arrays"]:
        for broken in (state["arrays"][name][:-1], torch.zeros(3, 7), None):
            with pytest.raises(CheckpointError, match="state dict"):
                rb.load_state_dict({**state, "arrays": {**state["arrays"], name: broken}})
    assert serials(rb) == [0, 1]


def rot(path):
    """Change a byte as a bad disk would, which leaves the time stamp alone."""
    times = path.stat()
    with open(path, "r+b") as file:
        file.seek(5000)
        file.write(b"\xff")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("finder", ["load", "loads", "verify", "another process", "nobody"])
def test_a_save_never_builds_on_damage_that_was_found(finder, tmp_path):
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(100_000))
    rb.extend({"a": torch.arange(90_000), "b": torch.arange(90_000)})
    rb.dumps(tmp_path)
    for path in tmp_path.glob("*rows*.npy"):
        rot(path)
    if finder == "another process":
        command = [sys.executable, "-m", "tensorreplay", "verify", str(tmp_path)]
        assert "damaged" in subprocess.run(command, capture_output=True, text=True).stderr
    elif finder != "nobody":
        with pytest.raises(tr.CheckpointError, match="damaged"):
            {"load": tr.load, "loads": rb.loads, "verify": tr.checkpoint.verify}[finder](tmp_path)
    rb.dumps(tmp_path, full=finder == "nobody")
    assert torch.equal(tr.load(tmp_path)["b"], rb["b"])


def test_an_endless_grid_is_refused(tmp_path):
    Saved("prioritized", tmp_path)
    manifest = manifest_of(tmp_path)
    pair = next(node for node, key in places_in(manifest) if node[key] == "grid")
    pair[1] = {"range": [0, 2**40, 1]}
    sign(tmp_path, manifest)
    with pytest.raises(CheckpointError, match="range"):
        tr.load(tmp_path)
