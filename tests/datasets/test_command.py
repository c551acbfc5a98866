"""The `tensorreplay` command."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import minari
import minari.namespace
import numpy as np
import pytest
import torch
import torchrl.data as theirs
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.cli import main
from tensorreplay.cli.text import in_flags
from tensorreplay.datasets.stored_episodes import Numbering
from tests.datasets.tables import expected, found, table, without, write
from tests.helpers import assert_priorities, buffer, prioritized, serials

FORMATS = ["hdf5", "npz", "minari", "torchrl", "checkpoint"]
RETURNS = [1.5, 203.0, 200.5, 603.0]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command that must succeed, and return its output and its warnings."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == status, err
        return out, err

    return run


@pytest.fixture
def fails(run):
    """Run a command that must fail with one line, and return that line."""

    def fails(*words, status=1):
        out, err = run(*words, status=status)
        assert not out and err.startswith("tensorreplay: error: ") and err.count("\n") == 1
        return err

    return fails


def saved(folder, kind):
    """The usual table in one format. Buffers have room to spare, and priorities of 1 to 13."""
    if kind in ("hdf5", "npz"):
        return write(folder, kind, table())
    steps = tr.import_dataset(table())
    if kind == "minari":
        return tr.export_minari(steps, "saved-v0")
    rb = prioritized(20, lib=theirs if kind == "torchrl" else tr)
    rb.extend(steps[:].exclude("index"))
    rb.update_priority(torch.arange(13), torch.arange(13.0) + 1)
    rb.dumps(folder / "saved")
    return folder / "saved"


def storages(run, *words):
    return json.loads(run("inspect", *words, "--json")[0])["storages"]


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_reported_alike(tmp_path, run, kind):
    path = saved(tmp_path, kind)
    report = json.loads(run("inspect", path, "--json")[0])
    (facts,) = report["storages"]
    assert (report["format"], facts["rows"], facts["row_bytes"]) == (kind, 13, 42)
    assert report["bytes"] > 13 * 20
    assert facts["schema"]["next/observation"] == {"dtype": "float32", "shape": [2]}
    assert facts["episodes"] == {"count": 4, "terminated": 2, "truncated": 2, "unfinished": 0}
    assert (facts["lengths"]["min"], facts["lengths"]["mean"]) == (2, 3.25)
    for name in ("min", "median", "mean", "max", "std"):
        assert facts["returns"][name] == pytest.approx(getattr(np, name)(RETURNS))
    weighted = pytest.approx({"min": 1, "mean": 7, "max": 13, "zeros": 0})
    assert facts["priorities"] == (weighted if kind in ("torchrl", "checkpoint") else None)
    out, err = run("inspect", path)
    assert "4: 2 terminated, 2 truncated" in out and "mean 252," in out and not err
    assert ": OK: " in run("verify", path)[0]


@pytest.mark.parametrize("kind", FORMATS[:-1])
def test_convert_to_a_checkpoint(tmp_path, run, kind):
    out, err = run("convert", saved(tmp_path, kind), "new/buffer", "--progress")
    assert "13 rows" in out and "100%" in err
    rb = tr.load(tmp_path / "new/buffer")
    assert found(rb) == found(tr.load(tmp_path / "new/buffer", mmap=True)) == expected()
    assert type(rb.storage) is tr.LazyTensorStorage and not list(tmp_path.glob(".tensorreplay-*"))
    if kind == "torchrl":
        assert_priorities(rb, range(1, 14))
        assert rb.add(rb[0]) == 13


@pytest.mark.parametrize("kind", FORMATS)
def test_convert_to_minari(tmp_path, run, kind):
    path = saved(tmp_path, kind)
    run("convert", path, "mine/new-v0", "--to", "minari")
    assert [episode.rewards.sum() for episode in minari.load_dataset("mine/new-v0")] == RETURNS
    assert minari.namespace.list_local_namespaces() == ["mine"]
    run("convert", "mine/new-v0", "./here-v1", "--to=minari")
    assert found(tr.import_dataset(tmp_path / "here-v1")) == expected()


@pytest.mark.parametrize("lib", [tr, theirs])
@pytest.mark.parametrize("ndim", [1, 2])
def test_interleaved_episodes_after_wraparound(tmp_path, run, lib, ndim):
    time = torch.arange(8).expand(2, 8)
    done = torch.stack([time[0] % 3 == 2, time[1] == 6])
    steps = TensorDict(
        collector={"traj_ids": 2 * (done.cumsum(1) - done.long()) + torch.arange(2)[:, None]},
        next={"done": done[..., None], "agents": {"reward": torch.ones(2, 8, 3, 1)}},
        batch_size=[2, 8],
    )
    rb = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(12, ndim=ndim))
    for piece in steps.split(2, 1):
        rb.extend(piece if ndim == 2 else piece.reshape(-1))
    rb.dumps(tmp_path / "saved")
    (facts,) = storages(run, "saved")
    assert facts["episodes"] == {"count": 5, "terminated": 3, "truncated": 0, "unfinished": 2}
    assert [facts["returns"][name] for name in ("key", "min", "max")] == [
        "next/agents/reward",
        3,
        15,
    ]


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1), st.integers(1, 9))
def test_numbering_against_a_twin(steps, piece):
    under_way, wanted = {}, []
    for name, done in steps:
        wanted.append(under_way.setdefault(name, len(set(wanted))))
        if done:
            del under_way[name]
    numbering, numbers = Numbering(), []
    for start in range(0, len(steps), piece):
        rows = np.array(steps[start : start + piece])
        numbers += numbering({("episode",): rows[:, :1], ("next", "done"): rows[:, 1:]}.get)[
            0
        ].tolist()
    assert numbers == wanted


@pytest.mark.parametrize("lib", [tr, theirs])
def test_ensembles(tmp_path, run, fails, lib):
    members = [buffer(4, 3, lib=lib), buffer(20, lib=lib), buffer(4, lib=lib)]
    members[1].extend(tr.import_dataset(table())[:].exclude("index"))
    lib.ReplayBufferEnsemble(*members).dumps(tmp_path / "saved")
    every = {facts["name"]: facts for facts in storages(run, "saved", "--plot", "plot.png")}
    assert [every[f"member{n}/storage"]["rows"] for n in range(3)] == [3, 13, 0]
    assert every["member0/storage"]["episodes"] is None
    assert "--storage NAME" in fails("convert", "saved", "x-v0", "--to", "minari")
    run("convert", "saved", "x-v0", "--to", "minari", "--storage", "member1/storage")
    assert minari.load_dataset("x-v0").total_steps == 13
    if lib is theirs:
        assert "drawn evenly" in run("convert", "saved", "ours")[1]
        assert serials(tr.load(tmp_path / "ours")[0]) == [0, 1, 2]


@pytest.mark.parametrize(
    "storage",
    [
        lambda: tr.LazyTensorStorage(20, deduplicate="observation"),
        lambda: tr.CompressedListStorage(20),
        tr.ListStorage,
    ],
)
def test_storages_of_other_kinds(tmp_path, run, storage):
    tr.import_dataset(table(), tr.TensorDictReplayBuffer(storage=storage())).dumps("saved")
    (facts,) = storages(run, "saved")
    assert (facts["rows"], facts["row_bytes"], facts["returns"]["mean"]) == (13, 42, 252)
    run("convert", "saved", "./new-v0", "--to", "minari")
    assert found(tr.import_dataset(tmp_path / "new-v0")) == expected()


def test_rows_that_are_not_steps(tmp_path, run, fails):
    plain = tr.ReplayBuffer(storage=tr.LazyTensorStorage(4), transform=torch.neg)
    plain.extend(torch.zeros(3, 2))
    listed = tr.ReplayBuffer(storage=tr.ListStorage())
    listed.extend(["a", {"b": 1}])
    for name, rb in {"plain": plain, "listed": listed, "empty": tr.ReplayBuffer()}.items():
        rb.dumps(tmp_path / name)
        assert [facts["rows"] for facts in storages(run, name)] == [len(rb)]
        assert "nothing to plot" in fails("inspect", name, "--plot", "plot.png")
        assert "the buffer" in fails("convert", name, "x-v0", "--to", "minari")
    assert "load needs: transform=" in run("inspect", "plain")[0]


def test_returns_that_are_not_finite_and_other_keys(tmp_path, run, fails):
    arrays = table() | {"cost": np.ones(13)}
    arrays["rewards"][[0, 3]] = np.nan, np.inf
    path = write(tmp_path, "npz", arrays)
    returns = storages(run, path, "--plot", "plot.pdf")[0]["returns"]
    assert (returns["not_finite"], returns["min"]) == (2, 200.5)
    assert storages(run, path, "--reward-key", "cost")[0]["returns"]["mean"] == 3.25
    assert "'costs'" in fails("inspect", path, "--reward-key", "costs")


def test_keys_stay_text(tmp_path, run, fails):
    key = "\x1b[2J\n\u202e$\\frac{<b>&$"
    path = write(tmp_path, "hdf5", table() | {key: np.ones(13), f"{key}!": np.ones(2)})
    path = path.rename(tmp_path / "$\\bad\x1b$.h5")
    out, err = run("inspect", path, "--reward-key", key, "--plot", "plot.svg", "--progress")
    assert "\\x1b[2J\\n\\u202e$\\frac{<b>&$" in out and "Left out" in err
    texts = [out, err, run("verify", path)[0], fails("inspect", path, "--exclude", "x")]
    assert not any(char in text for char in "\x1b\u202e" for text in texts)
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert key in storages(run, path)[0]["schema"]


def test_messages_name_the_commands_options(tmp_path, run, fails):
    arrays = without(table([(4, False)] * 2), "next_observations", "timeouts")
    arrays["r"] = arrays.pop("rewards")
    path = write(tmp_path, "npz", arrays)
    assert "--key reward=NAME" in fails("convert", path, "new")
    assert "--max-episode-steps N" in fails("convert", path, "new", "--key", "reward=r")
    options = ["--key", "reward=r", "--max-episode-steps", 4, "--dtype", "float64"]
    assert "--final-step drop" in run("convert", path, "new", *options)[1]
    assert tr.load(tmp_path / "new")["observation"].dtype == torch.float64
    assert not run("verify", path, *options, "--final-step", "drop")[1]
    assert "--episodes is only for LeRobot" in fails("verify", path, "--episodes", 0)
    assert in_flags("Pass layout='plain'.") == "Pass --layout plain."


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_cut_short(tmp_path, fails, kind):
    path = saved(tmp_path, kind)
    pattern = {"minari": "*.hdf5", "torchrl": "action.memmap", "checkpoint": "*.npy"}.get(kind)
    file = max(path.rglob(pattern), key=lambda file: file.stat().st_size) if pattern else path
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    before = set(tmp_path.rglob("*"))
    for words in (["inspect"], ["verify"], ["convert", "./a/b/out-v0", "--to", "minari"]):
        assert file.name in fails(words[0], path, *words[1:])
    assert set(tmp_path.rglob("*")) == before


def test_a_flipped_byte_in_a_checkpoint(tmp_path, fails):
    file = max(saved(tmp_path, "checkpoint").rglob("*.npy"), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    assert file.name in fails("verify", "saved") and file.name in fails("inspect", "saved")


def test_a_sharded_buffers_folder(tmp_path, run, fails):
    for shard in range(2):
        buffer(4, shard + 1).dumps(tmp_path / f"saved/shard-{shard}-of-2")
    assert [(facts["name"], facts["rows"]) for facts in storages(run, "saved")] == [
        ("shard-0-of-2/storage", 1),
        ("shard-1-of-2/storage", 2),
    ]
    (tmp_path / "saved/shard-1-of-2").rename(tmp_path / "elsewhere")
    assert "shard-1-of-2" in fails("verify", "saved")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("look saved", 2, "invalid choice"),
        ("inspect saved --key reward", 2, "ROLE=NAME"),
        ("inspect absent", 1, "absent does not exist"),
        ("verify absent-v0", 1, "minari download"),
        ("verify .", 1, "is not a checkpoint"),
        ("inspect saved/manifest.json", 1, "not an HDF5 or .npz file"),
        ("inspect saved --time-dim 0", 1, "takes no options"),
        ("inspect saved --plot plot.txt", 1, ".png, .svg, .pdf"),
        ("inspect saved --plot absent/plot.png", 1, "no folder absent"),
        ("inspect dataset.bin --no-verify", 1, "for checkpoints"),
        ("inspect dataset.bin --max-episode-steps 0", 1, "max_episode_steps"),
        ("convert saved new", 1, "checkpoint already"),
        ("convert dataset.bin saved", 1, "already exists"),
        ("convert dataset.bin dataset.bin", 1, "already exists"),
        ("convert dataset.bin dataset.bin/new", 1, "Not a directory"),
        ("convert dataset.bin new --env CartPole-v1", 1, "--env needs --to minari"),
        ("convert saved new --to minari", 1, "name-v0"),
        ("convert saved new-v0 --to minari --env Absent-v0", 1, "Absent"),
        ("convert saved new-v0 --to minari --action-key move", 1, "--action-key NAME"),
    ],
)
def test_bad_input(tmp_path, fails, words, status, message):
    saved(tmp_path, "checkpoint"), saved(tmp_path, "npz")
    before = set(tmp_path.rglob("*"))
    assert message in fails(*words.split(), status=status)
    assert set(tmp_path.rglob("*")) == before


def test_a_real_process_reads_torchrls_folder_without_torchrl(tmp_path):
    path = saved(tmp_path, "torchrl")
    (path / "prefetch.pkl").write_bytes(b"never opened")
    command = [sys.executable, "-X", "importtime", "-m", "tensorreplay", "inspect", path, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert json.loads(result.stdout)["storages"][0]["rows"] == 13
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tensorreplay.cli" in imported and not imported & {"torchrl", "minari", "matplotlib"}


def test_a_checkpoint_that_refers_to_a_dataset(run, fails, tmp_path):
    tr.import_dataset(table()).dumps("demos")
    rb = tr.ReplayBufferEnsemble(tr.load("demos", mmap=True), buffer(8, 2), names=["old", "new"])
    episodes = tr.Episodes(rb["old"])
    removed = rb["old"].remove(slice(int(episodes.lengths[0])))
    rb.dumps("run")
    assert f"dataset {tmp_path / 'demos'}\n  {removed} of them removed" in run("inspect", "run")[0]
    (tmp_path / "demos").rename("moved")
    export = ["convert", "run", "./kept-v0", "--to", "minari", "--storage", "member0/storage"]
    for command in (["inspect", "run"], ["verify", "run"], export):
        message = fails(*command)
        assert "member 'old'" in message and "--dataset FOLDER" in message
        run(*command, "--dataset", "moved")
    assert minari.MinariDataset(tmp_path / "kept-v0/data").total_episodes == len(RETURNS) - 1
    stores = json.loads(run("inspect", "run", "--json", "--dataset", "moved")[0])["storages"]
    assert [(each["dataset"], each["removed"]) for each in stores] == [
        (str(tmp_path / "moved"), removed),
        (None, 0),
    ]
    assert "is for checkpoints" in fails("verify", saved(tmp_path, "npz"), "--dataset", "moved")
