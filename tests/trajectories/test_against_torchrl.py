"""The same program on both libraries. Random draws are compared as sets of possible rows."""

import pytest
import torch
import torchrl.data
from torchrl.envs.transforms import MultiStepTransform

import tensorreplay as tr
from tests.helpers import assert_same
from tests.trajectories.data import episodes, filled, in_order, interleaved

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(short flat batch|Left spanning)"),
    pytest.mark.filterwarnings("ignore:__array__ implementation"),
]
LIBRARIES = (tr, torchrl.data)
SAMPLERS = {
    "uniform": lambda lib, **options: lib.SliceSampler(**options),
    "epochs": lambda lib, **options: lib.SliceSampler(replacement=False, **options),
    "prioritized": lambda lib, **options: lib.PrioritizedSliceSampler(64, 1.0, 1.0, **options),
}
LOOSE, BATCH_TIME = {"strict_length": False}, {"output_layout": "batch_time"}
FOR_EVERY_SAMPLER = [
    {},
    {"slice_len": None, "num_slices": 120},
    {"end_key": ("next", "done")},
    {"end_keys": [("next", "terminated"), ("next", "absent")]},
    {"traj_key": "owner", **LOOSE},
    {"truncated_key": None, "init_key": None},
    {"truncated_key": "cut", "init_key": ("next", "terminated")},
]
OPTIONS = [
    *((name, options) for name in SAMPLERS for options in FOR_EVERY_SAMPLER),
    ("uniform", {"cache_values": True, "use_gpu": torch.device("cpu")}),
    ("uniform", {"pad_output": True, **LOOSE}),
    ("uniform", {"span": True}),
    ("uniform", {"span": (1, False)}),
    ("uniform", {"slice_len": 4, "span": (False, 1)}),
    ("uniform", {"span": True, **LOOSE}),
    ("uniform", {"span": True, **BATCH_TIME}),
    ("uniform", {"time_dim_name": None, **BATCH_TIME, **LOOSE}),
    ("uniform", {"slice_end_key": "last", "time_dim_name": "step", **BATCH_TIME}),
    ("epochs", {"shuffle": False, **BATCH_TIME, **LOOSE}),
    ("prioritized", {"span": True}),
    ("prioritized", {"slice_len": 4, "span": (False, 1)}),
    ("prioritized", {"reduction": "mean", "eps": 0.5}),
]


def possible_rows(rb, batches):
    """The form of a buffer's batches, and every row that they hold, with its metadata."""
    drawn = [rb.sample(360).exclude("index_generation") for _ in range(batches)]
    first, rows = drawn[0], torch.cat(drawn)
    keys = sorted(first.keys(True, True), key=str)
    form = [(key, first[key].dtype, first[key].shape[1:]) for key in keys]
    table = torch.cat([rows[key].reshape(len(rows), -1).double() for key in keys], 1)
    return form, first.names, set(map(tuple, table.round(decimals=4).tolist()))


def assert_same_slices(name, options, data, capacity):
    found = []
    for lib in LIBRARIES:
        sampler = SAMPLERS[name](lib, **{"slice_len": 3, **options})
        rb = filled(data[..., :8], capacity, lib=lib, sampler=sampler)
        rb.extend(data[..., 8:])
        found.append(possible_rows(rb, 20 if name == "epochs" else 4))
    assert found[0] == found[1]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_slices_through_the_seam(name, options):
    assert_same_slices(name, options, episodes(3, 5, 2, 4), 12)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("options", [{}, LOOSE, {"end_key": ("next", "done")}], ids=str)
def test_slices_of_vectorized_environments(name, options):
    data = torch.stack([episodes(3, 4, 2, 3), episodes(5, 3, 4, first=20)])
    assert_same_slices(name, options, data, 20)


@pytest.mark.parametrize(
    "options",
    [{}, LOOSE, {"pad_output": True, **LOOSE}, {"step_key": "serial", **BATCH_TIME}],
    ids=str,
)
def test_fragmented_slices(options):
    assert_same_slices("uniform", {"fragmented": True, **options}, interleaved(5, 2, 6), 11)


@pytest.mark.parametrize("given", ["ends", "trajectories"])
def test_fixed_boundaries(given):
    marks = episodes(4, 2, 4)[("next", "done") if given == "ends" else "episode"].flatten()
    found = []
    for lib in LIBRARIES:  # TorchRL forgets them at a write, so the rows are there from the start.
        sampler = lib.SliceSampler(slice_len=3, cache_values=True, **{given: marks})
        rb = lib.TensorDictReplayBuffer(storage=lib.TensorStorage(episodes(10)), sampler=sampler)
        found.append(possible_rows(rb, 1))
    assert found[0] == found[1]


@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs_in_order(drop_last):
    epochs = []
    for lib in LIBRARIES:
        sampler = SAMPLERS["epochs"](lib, slice_len=2, shuffle=False, drop_last=drop_last)
        rb = filled(episodes(*[2] * 5), lib=lib, sampler=sampler, batch_size=4)
        epochs.append([*rb, *rb])
    for ours, theirs in zip(*epochs, strict=True):
        assert_same(ours, theirs, ignore=())


def test_a_plain_buffer_keeps_the_marks_in_its_info():
    drawn = []
    for lib in LIBRARIES:
        storage, sampler = lib.LazyTensorStorage(8, ndim=2), lib.SliceSampler(num_slices=1)
        rb = lib.ReplayBuffer(storage=storage, sampler=sampler, dim_extend=0)
        rb.extend(torch.stack([episodes(2, 2), episodes(1, 3, first=10)], 1))
        batch, info = rb.sample(3, return_info=True)
        drawn.append((batch, {key: [*map(torch.Tensor.tolist, v)] for key, v in info.items()}))
    assert_same(drawn[0][0], drawn[1][0], ignore=())
    assert drawn[0][1] == drawn[1][1]


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("boundary", ["pad", "stop", "include_reset"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"burn_in": 2, "bootstrap": 1},
        {"burn_in": 1, "bootstrap": 1, "dilation": 2},
        {"done_key": None},
        {"done_key": ("next", "terminated")},
    ],
    ids=str,
)
def test_every_window_of_a_sequence(boundary, options, lanes):
    data = episodes(3, 7, 1, 5)[:15]
    data = torch.stack([data, episodes(9, 6, first=20)]) if lanes else data
    batches = []
    for lib in LIBRARIES:
        unit = lib.Sequence(3, boundary, **options)
        rb = filled(data[..., :8], 13 * data.ndim, lib=lib, sampler=in_order(lib), sample_unit=unit)
        rb.extend(data[..., 8:])
        batches.append(rb.sample(len(rb)))
    assert_same(*batches, ignore=())


@pytest.mark.parametrize("unit", ["Transition", "Sequence"])
def test_priorities_of_sample_units(unit):
    weights = []
    for lib in LIBRARIES:
        made = lib.Transition() if unit == "Transition" else lib.Sequence(2, burn_in=1)
        sampler = lib.PrioritizedSampler(7, 1.0, 1.0)
        rb = filled(episodes(3, 4), 7, lib=lib, sampler=sampler, sample_unit=made)
        batch = rb.sample(300)
        rb.update_tensordict_priority(batch.set("td_error", batch["serial"] + 1.0))
        batch = rb.sample(600)
        anchors = batch.get("anchor_index", batch["index"]).tolist()
        weights.append(dict(zip(anchors, batch["priority_weight"].tolist(), strict=True)))
    assert weights[0] == pytest.approx(weights[1])


@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
@pytest.mark.parametrize(("chunk", "lanes"), [(1, False), (5, False), (5, True)])
def test_the_multi_step_transform_stores_the_same_rows(chunk, kind, lanes):
    data, stored = episodes(4, 7, 4, truncated=lanes), []
    data = torch.stack([data, episodes(9, 6, first=20)]) if lanes else data
    for lib in LIBRARIES:
        storage = lib.LazyTensorStorage(10 * data.ndim, ndim=data.ndim)
        rb = getattr(lib, kind)(storage=storage, transform=MultiStepTransform(3, 0.5))
        for part in data.split(chunk, -1):
            if chunk == 1 and kind == "ReplayBuffer":
                rb.add(part[0])
            else:
                rb.extend(part)
        stored.append(rb[:])
    assert_same(*stored)


def test_n_step_reads_what_the_multi_step_transform_stores():
    data = episodes(4, 7, 5)
    data["next", "reward"] = torch.randn(16, 1)
    theirs = filled(data, lib=torchrl.data, transform=MultiStepTransform(3, 0.9))[:]
    ours = filled(data, sampler=in_order(), views=[tr.NStep(3, 0.9)]).sample(len(theirs))
    for key in (("next", "reward"), ("next", "serial"), "steps_to_next_obs"):
        torch.testing.assert_close(ours[key].flatten(), theirs[key].flatten())
