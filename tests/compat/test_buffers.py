"""The buffer's own behaviour, as one program run on TorchRL and on tensorreplay."""

import inspect
import multiprocessing
import pickle
import warnings

import pytest
import torch
import torchrl.data
from tensordict import TensorDict
from torchrl.envs.transforms import Compose, ObservationNorm, Transform

import tensorreplay as tr

both = pytest.mark.parametrize("lib", [torchrl.data, tr], ids=["torchrl", "tensorreplay"])


class Tally(Transform):
    def __init__(self):
        super().__init__()
        self.count = torch.zeros(())

    def share_memory_(self):
        self.count.share_memory_()
        return self

    def _inv_call(self, rows):
        self.count += len(rows)
        return rows


class Hoarder(Transform):
    requires_shared_write_state = True


class Centre(Transform):
    def __init__(self, keys=None):
        super().__init__(in_keys=keys, out_keys=keys)
        self.sizes = []

    def forward(self, rows):
        self.sizes.append(len(rows))
        return rows.set("score", rows["score"] - rows["score"].mean())


WAYS = {
    "append": lambda rb, step: rb.append_transform(step),
    "insert": lambda rb, step: rb.insert_transform(0, step),
    "nested": lambda rb, step: rb.append_transform(Compose(Compose(step))),
}


@both
@pytest.mark.parametrize("way", WAYS)
def test_a_transform_added_to_a_shared_buffer_is_shared(lib, way):
    rb, tally = lib.ReplayBuffer(storage=lib.LazyMemmapStorage(9), shared=True), Tally()
    WAYS[way](rb, tally)
    assert tally.count.is_shared()


def test_a_late_transform_counts_the_writes_of_workers():
    rb, tally = tr.ReplayBuffer(storage=tr.LazyTensorStorage(9), shared=True), Tally()
    rb.transform.append(tally)
    rows = TensorDict(x=torch.ones(3), batch_size=[3])
    rb.extend(rows)
    worker = multiprocessing.get_context("fork").Process(target=rb.extend, args=(rows,))
    worker.start()
    worker.join()
    assert len(rb) == tally.count == 6


@both
@pytest.mark.parametrize("way", WAYS)
def test_write_state_that_cannot_be_shared_is_refused(lib, way):
    rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(4), shared=True)
    with pytest.raises(RuntimeError, match="write state"):
        WAYS[way](rb, Hoarder())
    assert not len(rb.transform)
    rb = WAYS[way](lib.ReplayBuffer(storage=lib.LazyTensorStorage(4)), Hoarder())
    with pytest.raises(RuntimeError, match="write state"):
        rb.share()
    with pytest.raises(RuntimeError, match="write state"):
        lib.ReplayBuffer(storage=lib.LazyTensorStorage(4), transform=Hoarder(), shared=True)


def test_a_neighbours_write_state_stops_the_sharing_before_it_starts():
    storage = tr.LazyTensorStorage(4)
    rb, other = tr.ReplayBuffer(storage=storage), tr.ReplayBuffer(storage=storage)
    other.append_transform(Hoarder(), invert=True)
    with pytest.raises(RuntimeError, match="write state"):
        rb.share()
    assert not (rb.shared or other.shared or storage.is_shared)


def scored(lib, transform):
    rb = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(8), transform=transform)
    episode, score = torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0.0, 0.0, 4.0, 5.0, 6.0])
    rb.extend(TensorDict(episode=episode, score=score, batch_size=[5]))
    return rb


@both
def test_a_predicate_sees_all_rows_transformed_together(lib):
    rb = scored(lib, Centre())
    for predicate in (lambda each: each.score.sum() > 1, lib.traj.score.sum() > 1):
        assert [each.score.tolist() for each in rb.query(predicate)] == [[1, 2, 3]]
    assert [each.score.tolist() for each in rb.query()] == [[0, 0], [-1, 0, 1]]
    assert rb.storage[:]["score"].tolist() == [0, 0, 4, 5, 6]
    assert len(scored(lib, Centre(["score"])).query(lib.traj.score.sum() > 1)) == 1


@both
def test_transforms_that_a_predicate_does_not_need_only_see_its_matches(lib):
    centre = Centre(["score"])
    (found,) = scored(lib, centre).query(lib.traj.episode.first() == 1)
    assert (found.score.tolist(), centre.sizes) == ([-1, 0, 1], [3])


def test_a_query_takes_a_transform_that_drops_rows():
    found = scored(tr, lambda rows: rows[1:]).query(lambda each: each.length > 1)
    assert [each.score.tolist() for each in found] == [[5, 6]]


@both
def test_a_trajectory_names_its_keys(lib):
    flags = {"next": {"done": torch.tensor([False, True, True])}, "x": torch.zeros(3)}
    with pytest.warns(UserWarning, match="end-of-episode"):
        first, _ = lib.iter_trajectories(TensorDict(flags, batch_size=[3]))
    assert repr(first) == "Trajectory(length=2, keys=['next', 'x'])"
    assert set(first.keys(True, leaves_only=True)) == {("next", "done"), "x"}
    with pytest.raises(AttributeError, match="no entry 'pixels'"):
        _ = first.pixels


@both
def test_only_a_plain_buffer_warns_of_adding_a_batch(lib):
    with pytest.warns(UserWarning, match=r"Using `add\(\)` with a TensorDict that has batch_size"):
        lib.ReplayBuffer().add(TensorDict(batch_size=[2]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lib.ReplayBuffer().add(TensorDict())
        lib.TensorDictReplayBuffer().add(TensorDict(batch_size=[2]))


@both
def test_refusals_have_the_same_classes_and_words(lib):
    with pytest.raises(RuntimeError, match="Cannot iterate over the replay buffer"):
        next(iter(lib.ReplayBuffer()))
    with pytest.raises(ValueError, match="Samplers with drop_last=True"):
        lib.ReplayBuffer(sampler=lib.SamplerWithoutReplacement(drop_last=True))
    with pytest.raises(TypeError, match="sample_unit"):
        lib.ReplayBuffer(sample_unit=object())
    with pytest.raises(ValueError, match="Cannot share prefetched"):
        lib.ReplayBuffer(batch_size=1, prefetch=1, shared=True)


@both
def test_a_pickle_has_the_same_attributes(lib):
    rb = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(4), generator=torch.Generator())
    assert vars(pickle.loads(pickle.dumps(rb))).keys() == vars(rb).keys()


def test_handed_on_options_show_and_are_checked_in_the_callers_name():
    class Mine(tr.TensorDictReplayBuffer):
        def __init__(self, colour=None, **kwargs):
            super().__init__(**kwargs)

    shown = inspect.signature(tr.HERReplayBuffer).parameters
    assert (shown["service_backend"].default, shown["her_ratio"].default) == ("direct", 0.8)
    assert Mine(colour=1, batch_size=3).batch_size == 3
    for kind in (Mine, tr.ReplayBuffer, tr.TensorDictReplayBuffer):
        with pytest.raises(TypeError, match=rf"^{kind.__name__}\(\) .* mean 'batch_size'"):
            kind(batchsize=3)
    with pytest.raises(TypeError, match=r"^ReplayBuffer.subset\(\) .* mean 'sampler'"):
        tr.ReplayBuffer().subset([], smapler=None)


@both
def test_a_load_gives_a_buffer_without_a_batch_size_the_saved_one(lib, tmp_path):
    saved, first, second = (
        lib.ReplayBuffer(storage=lib.LazyTensorStorage(4), batch_size=size)
        for size in (3, None, None)
    )
    saved.extend(TensorDict(x=torch.arange(4), batch_size=[4]))
    saved.dumps(tmp_path)
    first.loads(tmp_path)
    second.load_state_dict(first.state_dict())
    assert first.sample().shape == second.sample().shape == (3,)


@both
def test_the_transforms_act_as_one_module(lib):
    first, second = (
        lib.ReplayBuffer(transform=ObservationNorm(loc, 1.0, ["x"], standard_normal=False))
        for loc in (2.0, 5.0)
    )
    state = first.transform.state_dict()
    assert state["transforms.0.loc"] == 2
    second.transform.load_state_dict(state)
    assert second.transform.forward(TensorDict(x=torch.zeros(1), batch_size=[1]))["x"] == 2
    assert second.transform.to(torch.float64)[0].loc.dtype is torch.float64


@both
def test_shutdown_raises_a_submitted_updates_error_once(lib):
    writer = lib.RoundRobinWriter(track_generations=True)
    rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(2), writer=writer)
    index = rb.extend(TensorDict(x=torch.zeros(1), batch_size=[1]))
    rb.submit_update_if_present(index=index, generation=index, patch={"y": torch.ones(1)})
    with pytest.raises(KeyError):
        rb.shutdown()
    rb.shutdown()
    with pytest.raises(RuntimeError, match="shut down replay buffer cannot be restarted"):
        rb.start()


@both
def test_a_uniform_buffer_warns_of_priorities_by_index_only(lib):
    rb = scored(lib, None)
    with pytest.warns(UserWarning, match="not prioritized"):
        rb.update_priority(torch.tensor([0]), torch.ones(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rb.update_tensordict_priority(rb.sample(1).set("td_error", torch.ones(1)))
