"""One test for each row of the table "What is different" in docs/migrating.md.

Each runs a scenario on both libraries and returns what can be seen of it, so it also tells when
a release of TorchRL has made a row untrue.
"""

import functools
import io
import math
import pickle

import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import tensorreplay
from tests.helpers import buffer, prioritized, row, rows, serials

FAILS = "an error"


def differs(*, ours, torchrl_gives):
    """Turn a scenario, a function of the library, into a test of both outcomes."""

    def make(scenario):
        @pytest.mark.filterwarnings("ignore")
        def test(tmp_path):
            needs_folder = scenario.__code__.co_argcount > 1
            run = functools.partial(scenario, folder=tmp_path) if needs_folder else scenario
            assert run(tensorreplay) == ours
            assert attempt(lambda: run(torchrl.data)) == torchrl_gives

        return test

    return make


def attempt(call):
    try:
        return call()
    except Exception:
        return FAILS


def masses(rb):
    return [round(float(rb.sampler._sum_tree[slot]), 4) for slot in range(len(rb))]


@differs(ours=(FAILS, 2, 2), torchrl_gives=(FAILS, 4, 4))
def test_a_failed_write_changes_nothing(lib):
    rb = buffer(fill=2, lib=lib)
    return attempt(lambda: rb.extend(rows(2, 4, obs=torch.zeros(2, 5)))), len(rb), rb.write_count


@differs(ours=[0, 1], torchrl_gives=[5, 1])
def test_a_missing_key_is_refused(lib):
    rb = buffer(2, fill=2, lib=lib)
    attempt(lambda: rb.extend(rows(5, 6).exclude("obs")))
    return rb["serial"].tolist()


@differs(ours=1, torchrl_gives=3)
def test_a_wrong_shape_does_not_broadcast(lib):
    rb = buffer(fill=1, lib=lib)
    attempt(lambda: rb.extend(rows(1, 3, obs=torch.ones(2, 1))))
    return len(rb)


def test_a_refusal_names_the_key_and_both_shapes():
    with pytest.raises(tensorreplay.SchemaError, match=r"'obs'.*3\].*1\]"):
        buffer(fill=1).extend(rows(1, 3, obs=torch.ones(2, 1)))
    with pytest.raises(tensorreplay.SchemaError, match="obs"):
        buffer(fill=1).extend(rows(1, 3).exclude("obs"))


def test_a_new_key_is_zero_in_older_rows_and_warns_once():
    rb = buffer(fill=2)
    with pytest.warns(UserWarning, match="late") as warned:
        for start in (2, 3):
            rb.extend(rows(start, start + 1, late=torch.ones(1)))
    assert len(warned) == 1 and rb["late"].tolist() == [0, 0, 1, 1]


@differs(ours=[0, 9], torchrl_gives=[0, 1])
def test_a_negative_index_writes_the_row_that_it_reads(lib):
    rb = buffer(fill=2, lib=lib)
    rb[-1] = row(9)
    return rb["serial"].tolist()


@differs(ours=False, torchrl_gives=True)
def test_rows_are_detached(lib):
    rb = buffer(lib=lib)
    rb.extend(TensorDict(x=torch.ones(2, requires_grad=True) * 2, batch_size=[2]))
    return rb.sample(1)["x"].requires_grad


@differs(ours=([FAILS] * 3, True), torchrl_gives=([None] * 3, False))
def test_bad_priorities_are_refused(lib):
    rb, index = prioritized(fill=2, lib=lib), torch.arange(2)
    updates = [torch.tensor([2.0, bad]) for bad in (math.nan, math.inf, -1.0)]
    outcomes = [attempt(functools.partial(rb.update_priority, index, each)) for each in updates]
    return outcomes, masses(rb) == [1, 1]


@differs(ours=([1, 0.5], 1), torchrl_gives=([0.5, 0.5], None))
def test_a_late_update_is_dropped(lib):
    rb = prioritized(2, fill=2, lib=lib)
    sample = rb.sample(64)
    sample = sample[[sample["index"].tolist().index(slot) for slot in range(2)]]
    rb.extend(rows(2, 3))
    rb.update_tensordict_priority(sample.set("td_error", torch.full((2,), 0.5)))
    return masses(rb), getattr(rb, "dropped_updates", None)


def test_which_samples_carry_generations_and_a_bare_index_is_not_checked():
    rb, writer = prioritized(1, fill=1), tensorreplay.RoundRobinWriter(track_generations=True)
    assert "index_generation" in buffer(fill=1, writer=writer).sample(1)
    assert "index_generation" not in buffer(fill=1).sample(1)
    sample = rb.sample(1)
    rb.extend(rows(1, 2))
    rb.update_priority(sample["index"], 0.5)
    assert sample["index_generation"].tolist() == [0] and masses(rb) == [0.5]


def ensemble(lib, *members):
    return lib.ReplayBufferEnsemble(*members, sample_from_all=True)


@differs(ours=[[0.5], [2.0]], torchrl_gives=FAILS)
def test_an_update_reaches_each_member(lib):
    members = [prioritized(fill=1, lib=lib) for _ in range(2)]
    rb = ensemble(lib, *members)
    rb.update_priority(rb.sample(2)["index"], torch.tensor([[0.5], [2.0]]))
    return list(map(masses, members))


@differs(ours=([[1.0] * 2] * 2, (2, 2)), torchrl_gives=FAILS)
def test_prioritized_and_uniform_members_mix(lib):
    sample = ensemble(lib, prioritized(fill=2, lib=lib), buffer(fill=2, lib=lib)).sample(4)
    return sample["priority_weight"].tolist(), sample["index_generation"].shape


@differs(ours=True, torchrl_gives=FAILS)
def test_an_ensemble_reads_a_samples_own_metadata(lib):
    first, second = buffer(fill=4, lib=lib), buffer(lib=lib)
    second.extend(rows(10, 14))
    rb = ensemble(lib, first, second)
    sample = rb.sample(6)
    return serials(rb[sample["index", "buffer_ids"], sample["index", "index"]]) == serials(sample)


@differs(ours=(2, 16), torchrl_gives=(2, 16, 1))
def test_slice_members_add_no_dimension(lib):
    members = [buffer(lib=lib, sampler=lib.SliceSampler(slice_len=4)) for _ in range(2)]
    for member in members:
        member.extend(rows(0, 8, episode=torch.zeros(8)))
    return ensemble(lib, *members).sample(32).shape


@differs(ours=True, torchrl_gives=False)
def test_priorities_follow_the_global_seed(lib):
    """That they work with collectors in other processes is in test_collectors.py."""
    rb, drawn = prioritized(50, fill=50, lib=lib), []
    for _ in range(2):
        torch.manual_seed(1)
        drawn.append(serials(rb.sample(20)))
    return drawn[0] == drawn[1]


@differs(ours=True, torchrl_gives=False)
def test_a_mistyped_key_lists_the_stored_ones(lib):
    rb = buffer(lib=lib, sampler=lib.SliceSampler(slice_len=2, traj_key="episod"))
    data = rows(0, 4, episode=torch.zeros(4))
    rb.extend(data.set(("next", "done"), torch.zeros(4, 1, dtype=torch.bool)))
    try:
        rb.sample(2)
    except KeyError as error:
        return "'episode'" in str(error)
    return False


@differs(ours=True, torchrl_gives=FAILS)
def test_a_transform_may_reshape(lib):
    sample = prioritized(fill=8, lib=lib, transform=lambda batch: batch.reshape(2, 3)).sample(6)
    weighted = sample["priority_weight"].shape == (2, 3)
    return weighted and torch.equal(sample["index"], sample["serial"])


@differs(ours=[0, 1], torchrl_gives=[2, 3])
def test_a_state_dict_is_a_snapshot(lib):
    rb, other = buffer(2, fill=2, lib=lib), buffer(2, lib=lib)
    state = rb.state_dict()
    rb.extend(rows(2, 4))
    other.load_state_dict(state)
    return other["serial"].tolist()


@differs(ours=[0, 1], torchrl_gives=FAILS)
def test_a_state_dict_with_priorities_loads_safely(lib):
    file, other = io.BytesIO(), prioritized(lib=lib)
    torch.save(prioritized(fill=2, lib=lib).state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other["serial"].tolist()


@differs(ours=[7, 8], torchrl_gives=[0, 1])
def test_assigning_a_key_writes_the_column(lib):
    rb = buffer(fill=2, lib=lib)
    rb["serial"] = torch.tensor([7, 8])
    return rb["serial"].tolist()


@differs(ours=[9], torchrl_gives=[0])
def test_prefetching_forgets_emptied_rows(lib):
    rb = buffer(fill=1, lib=lib, prefetch=2, batch_size=1, transform=lambda batch: batch)
    rb.sample()
    rb.synchronize()
    rb.empty()
    rb.extend(rows(9, 10))
    return serials(rb.sample())


@differs(ours=[0, 1, 2, 3], torchrl_gives=[2, 3])
def test_buffers_on_one_storage_share_its_cursor(lib):
    storage = lib.LazyTensorStorage(8)
    first, second = (lib.TensorDictReplayBuffer(storage=storage) for _ in range(2))
    first.extend(rows(0, 2))
    second.extend(rows(2, 4))
    return first["serial"].tolist()[:4] if lib is tensorreplay else first["serial"].tolist()[:2]


@differs(ours=False, torchrl_gives=True)
def test_a_save_holds_live_rows_only(lib, folder):
    folder = folder / lib.__name__
    buffer(100_000, fill=2, lib=lib).dumps(folder)
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) > 1_000_000


def test_a_failed_save_keeps_the_last_one_and_loading_never_unpickles(tmp_path, monkeypatch):
    rb, other = tensorreplay.ReplayBuffer(collate_fn=list), tensorreplay.ReplayBuffer()
    rb.extend(["kept"])
    rb.dumps(tmp_path)
    rb.extend([object()])
    with pytest.raises(Exception, match="allow_pickle"):
        rb.dumps(tmp_path)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    other.loads(tmp_path)
    assert list(other.storage) == ["kept"]
