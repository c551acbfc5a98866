import copy
import pickle

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.helpers import assert_frequencies, assert_same, every_storage
from tests.trajectories.data import episodes, filled, interleaved, slices_of

pytestmark = pytest.mark.filterwarnings("ignore:.*short flat batch")


def prioritized(lib=tr, **options):
    return lib.PrioritizedSliceSampler(64, alpha=1.0, beta=1.0, **options)


SAMPLERS = {
    "uniform": lambda lib=tr, **options: lib.SliceSampler(**options),
    "epochs": lambda lib=tr, **options: lib.SliceSamplerWithoutReplacement(**options),
    "prioritized": prioritized,
}
every_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def seen(rb, batch_size, batches):
    return {piece for _ in range(batches) for piece in slices_of(rb.sample(batch_size))}


@every_sampler
@pytest.mark.parametrize("ids", [True, False])
def test_slices_cross_the_rings_end_but_never_the_cursor_or_an_episodes_end(make, ids):
    rb = filled(episodes(4, 4, 4, 4, ids=ids)[:14], 10, sampler=make(slice_len=2))
    assert seen(rb, 6, 60) == {(s, s + 1) for s in (4, 5, 6, 8, 9, 10, 12)}


@every_sampler
def test_an_episode_longer_than_the_capacity(make):
    rb = filled(episodes(25), 6, sampler=make(slice_len=5))
    assert seen(rb, 5, 40) == {tuple(range(19, 24)), tuple(range(20, 25))}


@every_sampler
@pytest.mark.parametrize("step_key", ["step_count", None])
def test_interleaved_writers_keep_their_episodes_apart(make, step_key):
    sampler = make(slice_len=3, fragmented=True, step_key=step_key)
    rb = filled(interleaved(4, 2, 5), 9, sampler=sampler)
    assert seen(rb, 6, 60) == {(1, 2, 3), (6, 7, 8), (7, 8, 9), (8, 9, 10)}


def test_numbered_steps_may_come_in_any_order_and_a_gap_ends_a_run():
    rb = filled(
        episodes(7)[[6, 2, 0, 5, 1, 4]], sampler=tr.SliceSampler(slice_len=3, fragmented=True)
    )
    assert seen(rb, 60, 1) == {(0, 1, 2), (4, 5, 6)}


@every_sampler
def test_environments_that_end_at_different_times(make):
    data = torch.stack([episodes(2, 5, ids=False), episodes(4, 3, first=10, ids=False)])
    rb = filled(data, 12, sampler=make(slice_len=3))
    assert seen(rb, 6, 80) == {(s, s + 1, s + 2) for s in (2, 3, 4, 11, 14)}
    batch = rb.sample(6)
    assert torch.equal(rb.storage[batch["index"].unbind(-1)]["serial"], batch["serial"])


@pytest.mark.parametrize("given", ["ends", "trajectories"])
def test_fixed_boundaries(given):
    marks = torch.tensor([0, 1, 0, 0, 1] if given == "ends" else [0, 0, 1, 1, 1])
    rb = filled(
        episodes(5), sampler=tr.SliceSampler(slice_len=2, cache_values=True, **{given: marks})
    )
    assert seen(rb, 80, 1) == {(0, 1), (2, 3), (3, 4)}
    rb.extend(episodes(1))
    with pytest.raises(RuntimeError, match="cover 5 rows, but 6 are stored"):
        rb.sample(2)


def test_collector_ids_come_before_episode_and_that_before_done():
    data = episodes(2, 2).set("episode", torch.tensor([0, 0, 0, 1]))
    assert seen(filled(data, sampler=tr.SliceSampler(slice_len=3)), 30, 1) == {(0, 1, 2)}
    data["collector", "traj_ids"] = torch.tensor([0, 1, 1, 1])
    assert seen(filled(data, sampler=tr.SliceSampler(slice_len=3)), 30, 1) == {(1, 2, 3)}


def test_episodes_are_drawn_uniformly_and_then_their_starts():
    rb = filled(episodes(3, 2, 6, *[1] * 150, 4), sampler=tr.SliceSampler(slice_len=3))
    weights = [4, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0, *[0] * 150, 2, 2]
    assert_frequencies(rb.sample(30_000)["serial"][::3], weights)


def test_epochs_serve_each_episode_once_in_a_uniform_order():
    sampler = tr.SliceSampler(slice_len=2, replacement=False)
    rb = filled(episodes(3, 1, 2, 2), sampler=sampler, batch_size=4)
    assert isinstance(sampler, tr.SamplerWithoutReplacement)
    firsts = []
    for _ in range(150):
        batches = list(rb)
        assert [len(batch) for batch in batches] == [4, 2]
        assert sorted(torch.cat(batches)["episode"][::2].tolist()) == [0, 2, 3]
        firsts.append(batches[0]["serial"][0])
    assert_frequencies(torch.stack(firsts), [1, 1, 0, 0, 2, 0, 2])


def test_drop_last_needs_enough_episodes():
    sampler = tr.SliceSamplerWithoutReplacement(slice_len=2, drop_last=True)
    rb = filled(episodes(2, 2, 2), sampler=sampler, batch_size=4)
    assert [len(batch) for batch in rb] == [4]
    assert (rb.can_sample(6), rb.can_sample(8)) == (True, False)


def test_prioritized_slices_go_by_their_first_row():
    rb = filled(episodes(4, 1, 3), sampler=prioritized(slice_len=2, eps=0))
    priorities = torch.tensor([1, 2, 3, 1e9, 1e9, 4, 5, 0.5])
    rb.update_priority(torch.arange(8), priorities)
    batch = rb.sample(20_000)
    firsts = batch["serial"][::2]
    assert_frequencies(firsts, [1, 2, 3, 0, 0, 4, 5])
    torch.testing.assert_close(
        batch["priority_weight"], 0.5 / priorities[firsts].repeat_interleave(2)
    )
    rb.sampler.alpha = 2.0
    assert_frequencies(rb.sample(20_000)["serial"][::2], [1, 4, 9, 0, 0, 16, 25])


def test_a_late_update_skips_the_rows_that_were_replaced():
    rb = filled(episodes(4), 4, sampler=prioritized(slice_len=4))
    batch = rb.sample(4)
    rb.extend(episodes(2, first=10))
    rb.update_tensordict_priority(batch.set("td_error", torch.full((4,), 0.5)))
    assert (rb.sampler.priorities.tolist(), rb.dropped_updates) == ([1, 1, 0.5, 0.5], 2)


@every_sampler
@every_storage
def test_every_storage_while_it_grows(make, kind):
    rb = filled(episodes(2), 1100, kind=kind, sampler=make(slice_len=2))
    assert seen(rb, 2, 1) == {(0, 1)}
    rb.extend(episodes(*[1] * 1098, 2, first=2))
    assert seen(rb, 2, 3) == {(1100, 1101)}


@every_sampler
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_a_copy_draws_the_same_batches(make, duplicate):
    rb = filled(episodes(3, 4), 12, sampler=make(slice_len=2))
    rb.sample(4)
    other, batches = duplicate(rb), []
    for each in (rb, other):
        torch.manual_seed(1)
        each.extend(episodes(5, 3, first=10))
        batches.append(each.sample(4))
    assert_same(*batches, ignore=())


@every_sampler
def test_a_sample_can_be_written_back_and_stored_flags_stay_required(make):
    data = episodes(4).select("serial", ("next", "done"))
    rb = filled(data, 32, sampler=make(slice_len=2))
    rb.extend(rb.sample(2))
    rb.extend(data)
    with pytest.raises(tr.SchemaError, match="done"):
        rb.extend(data.select("serial"))
    assert len(rb) == 10


def test_transforms_see_batch_and_time_and_may_reshape():
    def flatten(batch):
        assert (batch.shape, batch.names) == ((2, 3), [None, "time"])
        return batch.reshape(-1)

    sampler = tr.SliceSampler(slice_len=3, output_layout="batch_time")
    batch = filled(episodes(9), sampler=sampler, transform=flatten).sample(6)
    assert torch.equal(batch["index"][:, 0], batch["serial"])
    assert batch["collector", "slice_end"][:, 0].tolist() == [False, False, True] * 2


def test_slice_members_of_an_ensemble_have_no_stray_dimension():
    members = [filled(episodes(9, first=k), sampler=tr.SliceSampler(slice_len=4)) for k in (0, 10)]
    batch = tr.ReplayBufferEnsemble(*members, sample_from_all=True).sample(32)
    assert batch.shape == batch["index", "index"].shape == (2, 16)
    assert (batch["serial"].reshape(8, 4).diff() == 1).all()
    assert batch["next", "truncated"].flatten().tolist() == [False, False, False, True] * 8


def test_keys_may_be_lists_as_in_configuration_files():
    keys = {
        "traj_key": ["episode"],
        "truncated_key": ["next", "truncated"],
        "init_key": ["is_init"],
    }
    rb = filled(episodes(3, 1), sampler=tr.SliceSampler(slice_len=3, span=[0, 0], **keys))
    assert seen(rb, 3, 1) == {(0, 1, 2)}


def test_a_swapped_leaf_is_seen_by_the_next_draw():
    data = episodes(2, 2)
    rb = tr.TensorDictReplayBuffer(
        storage=tr.TensorStorage(data), sampler=tr.SliceSampler(slice_len=2)
    )
    assert seen(rb, 40, 1) == {(0, 1), (2, 3)}
    data["episode"] = torch.tensor([0, 1, 1, 2])
    assert seen(rb, 40, 1) == {(1, 2)}


@pytest.mark.parametrize("options", [{"interleave": True}, {"dtypes": {"episode": torch.int8}}])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_ids_and_flags_in_any_form(options, dtype):
    data = episodes(3, 2, 3)
    data["next", "done"] = data["next", "done"].flatten().to(dtype)
    for keys in ({}, {"end_key": ("next", "done")}):
        storage, sampler = tr.LazyTensorStorage(9, **options), tr.SliceSampler(slice_len=3, **keys)
        rb = tr.TensorDictReplayBuffer(storage=storage, sampler=sampler)
        rb.extend(data)
        assert seen(rb, 60, 1) == {(0, 1, 2), (5, 6, 7)}
        assert torch.equal(rb.sample(3)["next", "done"], torch.tensor([0, 0, 1], dtype=dtype))


@every_sampler
@pytest.mark.parametrize("key", ["traj_key", "end_key"])
def test_a_mistyped_key_lists_the_stored_ones(make, key):
    rb = filled(episodes(4), sampler=make(slice_len=2, **{key: "episdoe"}))
    assert not rb.can_sample(2)
    with pytest.raises(KeyError, match=r"episdoe.*stored keys.*\('next', 'done'\).*"):
        rb.sample(2)


@every_sampler
def test_what_cannot_be_sampled(make):
    rb = filled(episodes(2, 3), sampler=make(slice_len=4))
    assert not rb.can_sample(4)
    with pytest.raises(RuntimeError, match=r"sufficient length.*longest stored has 3"):
        rb.sample(4)
    with pytest.raises(RuntimeError, match="divisible by slice_len=4"):
        rb.sample(6)
    rb.empty()
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample(4)
    wide = filled(TensorDict(episode=torch.zeros(4, 5), batch_size=[4]), sampler=make(slice_len=2))
    with pytest.raises(RuntimeError, match="one value per row"):
        wide.sample(2)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"num_slices": 2}, TypeError),
        ({"slice_len": None}, TypeError),
        ({"slice_len": 0}, ValueError),
        ({"span": 3}, ValueError),
        ({"span": (1, 1, 1)}, ValueError),
        ({"pad_output": True}, ValueError),
        ({"output_layout": "time"}, ValueError),
        ({"end_key": "a", "end_keys": ["b"]}, RuntimeError),
        ({"end_keys": "done"}, TypeError),
        ({"ends": torch.ones(3), "traj_key": "a"}, RuntimeError),
        ({"ends": torch.ones(3), "fragmented": True}, ValueError),
    ],
    ids=str,
)
def test_refused_options(options, error):
    with pytest.raises(error):
        tr.SliceSampler(**{"slice_len": 3, **options})
