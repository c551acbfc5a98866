"""What release 0.1.0 stored still opens, or is reported as lost."""

import importlib
import json
import pickle
import zipfile

import pytest
import torch

import tensorreplay as tr
from tensorreplay import checkpoint, registry
from tensorreplay.arena import Part
from tests.checkpoint.folders import manifest_of, record_of
from tests.checkpoint.kinds import KINDS, plain, steps
from tests.checkpoint.test_format1 import rounded
from tests.checkpoint.write_format1 import PLAYED_TO, SAVED_AFTER
from tests.checkpoint.write_released import FOLDER, PICKLES

with zipfile.ZipFile(PICKLES) as archive:
    FILES = {name: archive.read(name) for name in archive.namelist()}
PICKLED = [name for name in KINDS if f"{name}.pickle" in FILES]


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_buffer_goes_on(name, tmp_path):
    kind, expected = KINDS[name], json.loads(FILES[f"{name}.json"])
    rb = pickle.loads(FILES[f"{name}.pickle"])
    torch.manual_seed(1)
    assert kind.held(rb) == expected["held"]
    assert kind.play(rb, SAVED_AFTER, PLAYED_TO) == rounded(expected["batches"])
    rb.dumps(tmp_path)
    assert kind.held(tr.load(tmp_path, **kind.code)) == kind.held(rb)


def test_buffers_that_were_pickled_before_their_first_write():
    for name, rb in pickle.loads(FILES["others.pickle"])["unused"].items():
        kind, fresh = KINDS[name], KINDS[name].make()
        assert len(kind.play(rb, 0, 2)) == len(kind.play(fresh, 0, 2))
        if name not in ("reservoir", "rollout_pool"):  # These write at random.
            assert len(rb) == len(fresh), name


def test_other_pickled_objects():
    found = pickle.loads(FILES["others.pickle"])
    rb = found["buffer"]
    rb.extend(steps(10, 12))
    assert torch.equal(rb["obs"], steps(0, 12)["obs"] * 2)
    found["scheduler"].step()
    assert rb.sampler.beta == pytest.approx(0.6)
    assert found["episodes"].lengths.tolist() == [5, 5, 2]
    assert [each.length for each in found["trajectories"]] == [4, 3]
    assert found["rows"][2] == 2
    assert list(map(str, found["errors"])) == ["a", "b", "c"]
    for name in ("delayed", "delayed_prioritized", "moving"):
        found[name].extend(steps(0, 5))
        assert found[name].sample(4).shape == (4,)
    early = tr.ReplayBuffer(storage=tr.TensorStorage(torch.zeros(2)), sampler=found["early"])
    assert early.sampler.priorities.tolist() == [1, 3]


def test_a_checkpoint_whose_clock_had_doubled_past_its_bound(tmp_path):
    kind, folder = KINDS["prioritized_mix_in"], FOLDER / "far_clock"
    expected = json.loads((folder / "expected.json").read_text())
    checkpoint.verify(folder)
    fresh, used = kind.make(), kind.used(7)
    fresh.loads(folder)
    used.loads(folder)
    for rb in (tr.load(folder), fresh, used):
        assert kind.held(rb) == expected["held"]
        assert kind.play(rb, SAVED_AFTER, PLAYED_TO) == rounded(expected["batches"])
        rb.dumps(tmp_path)
        assert clock_of(tmp_path) < 1000


def clock_of(folder):
    return record_of(manifest_of(folder), "storage")["arrays"]["header"]["values"][2]


def test_the_clock_does_not_compound_over_loads(tmp_path):
    rb = KINDS["prioritized"].used()
    rb.dumps(tmp_path)
    held, first = KINDS["prioritized"].held(rb), clock_of(tmp_path)
    for _ in range(70):
        rb.loads(tmp_path)
        rb.dumps(tmp_path)
    assert clock_of(tmp_path) <= 71 * (first + 1)
    assert KINDS["prioritized"].held(tr.load(tmp_path)) == held


def test_another_buffer_on_the_storage_sees_loaded_rows_that_were_never_written():
    storage = tr.TensorStorage(torch.arange(4))
    first, second = (tr.PrioritizedReplayBuffer(alpha=1, beta=1, storage=storage) for _ in "ab")
    state = first.state_dict()
    second.add(torch.tensor(9))
    second.sample(1)
    first.load_state_dict(state)
    assert set(second.sample(200).tolist()) == {0, 1, 2, 3}


def test_a_checkpoint_that_is_beyond_repair_is_reported_and_replaces_nothing():
    kind = KINDS["noisy_zstd"]
    rb = kind.used(2)
    held = kind.held(rb)
    for attempt in (checkpoint.verify, tr.load, rb.loads):
        with pytest.raises(tr.CheckpointError, match=r"rows of 'storage' cannot be decoded"):
            attempt(FOLDER / "spoiled")
    assert plain(kind.held(rb)) == held


@pytest.mark.parametrize("name", KINDS)
def test_verify_passes_a_whole_checkpoint(name):
    assert checkpoint.verify(FOLDER.with_name("format1") / name) is None


def test_each_public_name_is_still_in_the_module_that_defined_it():
    for module, names in json.loads((FOLDER / "modules.json").read_text()).items():
        for name in names:
            assert getattr(importlib.import_module(module), name) is getattr(tr, name)


def test_a_manifest_can_name_every_public_part():
    public = [getattr(tr, name) for name in tr.__all__]
    parts = {each for each in public if isinstance(each, type) and issubclass(each, Part)}
    assert parts <= set(registry.SAVED_CLASSES.values())
