"""Parts of one library inside the other's buffers, as when only some imports are changed."""

import copy

import pytest
import torch
import torchrl.data as theirs
from torchrl.data.datasets.common import BaseDatasetExperienceReplay

import tensorreplay as ours
from tests.helpers import buffer, numbered, row, rows, serials

pytestmark = pytest.mark.filterwarnings("ignore:TorchRL's .* was replaced")
PRIORITIES = {"max_capacity": 8, "alpha": 0.5, "beta": 0.25, "eps": 0.125, "reduction": "mean"}
PARTS = [
    ("storage", "LazyTensorStorage", {"max_size": 12}),
    ("storage", "LazyMemmapStorage", {"max_size": 12}),
    ("storage", "ListStorage", {"max_size": 12}),
    ("storage", "LazyStackStorage", {"max_size": 12}),
    ("sampler", "RandomSampler", {}),
    ("sampler", "SamplerWithoutReplacement", {"drop_last": True, "shuffle": False}),
    ("sampler", "ConsumingSampler", {"max_sample_count": 3}),
    ("sampler", "PrioritizedSampler", PRIORITIES),
    ("sampler", "SliceSampler", {"num_slices": 2, "traj_key": "episode", "strict_length": False}),
    ("sampler", "SliceSampler", {"slice_len": 2, "end_key": "last", "truncated_key": None}),
    ("sampler", "SliceSamplerWithoutReplacement", {"slice_len": 2, "shuffle": False}),
    ("sampler", "PrioritizedSliceSampler", {"slice_len": 2, **PRIORITIES}),
    ("sampler", "StreamingSliceSampler", {"slice_len": 2}),
    ("sampler", "PromptGroupSampler", {"num_groups": 2, "group_key": "episode"}),
    ("sampler", "StalenessAwareSampler", {"max_staleness": 5}),
    ("writer", "RoundRobinWriter", {}),
    ("writer", "TensorDictRoundRobinWriter", {"track_generations": True}),
    ("writer", "TensorDictMaxValueWriter", {"rank_key": "serial", "reduction": "max"}),
    ("sample_unit", "Sequence", {"length": 2, "burn_in": 1}),
    ("sample_unit", "SubgoalTriplet", {"goal_discount": 0.5}),
]


def episodes(start, stop):
    serial = torch.arange(start, stop)
    data = rows(start, stop, episode=serial // 4, last=serial % 4 == 3, policy_version=serial * 0)
    return data.set(("next", "done"), data["last"][:, None])


@pytest.mark.parametrize(("role", "name", "options"), PARTS, ids=[part[1] for part in PARTS])
def test_their_part_acts_as_ours_would(role, name, options, tmp_path):
    def run(lib):
        torch.manual_seed(0)
        parts = {"storage": ours.LazyTensorStorage(8), role: getattr(lib, name)(**options)}
        rb = ours.TensorDictReplayBuffer(batch_size=4, **parts)
        rb.extend(episodes(0, 8))
        sample = rb.sample()
        rb.dumps(tmp_path / lib.__name__)
        part = getattr(ours.load(tmp_path / lib.__name__), f"_{role}")
        return type(part), repr(part), sample.to_dict()

    with pytest.warns(UserWarning, match=f"TorchRL's {name} was replaced"):
        converted = run(theirs)
    expected = run(ours)
    assert converted[:2] == expected[:2]
    torch.testing.assert_close(converted[2], expected[2])


@pytest.mark.parametrize("kind", ["LazyTensorStorage", "LazyMemmapStorage", "ListStorage"])
@pytest.mark.parametrize("fill", [0, 3, 6])
def test_their_storage_brings_its_rows_and_stays_shared(kind, fill):
    original = buffer(4, lib=theirs, kind=kind)
    for number in range(fill):
        original.add(row(number))
    first, second = (ours.TensorDictReplayBuffer(storage=original.storage) for _ in range(2))
    first.extend(rows(fill, fill + 1))
    expected = {0: [0], 3: [0, 1, 2, 3], 6: [6, 5, 2, 3] if "List" in kind else [4, 5, 6, 3]}
    assert serials(second) == expected[fill]


def test_what_cannot_be_converted_is_refused():
    class Custom(theirs.RandomSampler):
        pass

    with pytest.raises(TypeError, match="derive it from tensorreplay's"):
        ours.ReplayBuffer(sampler=Custom())
    fixed = theirs.SliceSampler(slice_len=2, ends=torch.ones(4).bool(), cache_values=True)
    with pytest.raises(TypeError, match="import the sampler from tensorreplay"):
        ours.ReplayBuffer(sampler=fixed)


class Dataset(BaseDatasetExperienceReplay):
    """Stands where a downloaded dataset would."""

    data_path = data_path_root = None

    def _is_downloaded(self):
        return True


def dataset(sampler, **options):
    storage = theirs.TensorStorage(episodes(0, 12))
    return Dataset(
        storage=storage, sampler=sampler, writer=ours.ImmutableDatasetWriter(), **options
    )


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_our_epochs_in_their_dataset(prefetch, drop_last):
    sampler = ours.SamplerWithoutReplacement(drop_last=drop_last)
    rb = dataset(sampler, batch_size=5, prefetch=prefetch)
    for _ in range(2):
        seen = [number for batch in rb for number in serials(batch)]
        assert len(seen) == len(set(seen)) == (10 if drop_last else 12)
    with pytest.raises(RuntimeError, match="allow writing"):
        rb.extend(episodes(0, 4))


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_our_slices_in_their_dataset(layout):
    sample = dataset(ours.SliceSampler(slice_len=3, output_layout=layout)).sample(30)
    assert sample.names == ([None] if layout == "flat" else [None, "time"])
    slices = sample.reshape(10, 3)
    assert (slices["serial"].diff() == 1).all() and (slices["episode"].diff() == 0).all()


@pytest.mark.parametrize("writer", [theirs.RoundRobinWriter, ours.RoundRobinWriter])
def test_our_slices_follow_their_ring(writer):
    rb = buffer(6, lib=theirs, sampler=ours.SliceSampler(slice_len=2), writer=writer())
    for start in range(0, 20, 4):
        rb.extend(rows(start, start + 4, episode=torch.zeros(4)))
        pairs = rb.sample(200)["serial"].reshape(100, 2)
        assert (pairs.diff() == 1).all()
        assert set(pairs[:, 0].tolist()) == set(range(max(0, start - 2), start + 3))
    rb.empty()
    rb.extend(rows(50, 52, episode=torch.zeros(2)))
    assert serials(rb.sample(2)) == [50, 51]


def test_our_priorities_in_their_buffer(tmp_path):
    def make():
        return buffer(4, lib=theirs, sampler=ours.PrioritizedSampler(4, 1.0, 1.0, eps=0.0))

    rb = make()
    rb.extend(rows(0, 4, td_error=torch.tensor([0.0, 0.0, 4.0, 0.0])))
    assert set(serials(rb.sample(20))) == {2}
    rb.extend(rows(4, 5))
    assert rb.sampler.priorities.tolist() == [4, 0, 4, 0]
    rb.dumps(tmp_path)
    loaded = make()
    loaded.loads(tmp_path)
    for other in (loaded, copy.deepcopy(rb)):
        assert set(serials(other.sample(50))) == {2, 4}


def test_our_parts_with_their_lanes():
    rb = theirs.ReplayBuffer(
        storage=theirs.LazyTensorStorage(8, ndim=2),
        sampler=ours.RandomSampler(),
        writer=ours.RoundRobinWriter(),
    )
    for start in (0, 6):
        rb.extend(numbered(torch.arange(start, start + 6).reshape(2, 3)))
    assert set(serials(rb.sample(200))) == {2, 5, *range(6, 12)}


def test_our_consuming_sampler_needs_our_buffer():
    with pytest.raises(TypeError, match="needs one of tensorreplay's buffers"):
        buffer(fill=2, lib=theirs, sampler=ours.ConsumingSampler())


def test_their_checks_accept_our_buffers():
    assert isinstance(buffer(), theirs.TensorDictReplayBuffer)
    assert isinstance(buffer(), theirs.ReplayBuffer)
    assert not isinstance(ours.ReplayBuffer(), theirs.TensorDictReplayBuffer)
