"""Two shards on a real cluster of two nodes. The last test kills one of the nodes."""

import pickle
import shutil
import time

import numpy as np
import psutil
import pytest
import torch

import tensorreplay as tr
from tensorreplay.remote import runtime
from tests.helpers import assert_frequencies, numbered, row, rows, serials
from tests.machine.on_ray.sharded import ShardedWorld
from tests.machine.world import Step, play
from tests.ragged import serials as ragged
from tests.remote.cluster import (
    OBJECT_STORE_BYTES,
    assert_loopback_only,
    descendants,
    impatient,
    paused,
    process_of,
    ray_folder,
)

ray = pytest.importorskip("ray")
CAPACITY = 32
EARLIER = set()


def add_node(cluster, name, **options):
    with runtime.local_only():
        return cluster.add_node(
            num_cpus=0,
            resources={name: 1, "TPU": 0},
            object_store_memory=OBJECT_STORE_BYTES,
            **options,
        )


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    EARLIER.update(descendants())
    with ray_folder():
        cluster = Cluster()
        try:
            quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
            add_node(cluster, "head", include_dashboard=False, _system_config=quick)
            add_node(cluster, "worker")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(scope="module")
def sharded(cluster, tmp_path_factory):
    ballast = torch.zeros(100_000)  # Ray passes an argument of this size by reference.
    with tr.ShardedReplayBuffer(
        2,
        storage=lambda: tr.LazyTensorStorage(CAPACITY + int(ballast[0])),
        sampler=tr.PrioritizedSampler(CAPACITY, 1.0, 0.5),
        batch_size=16,
        prefetch=2,
        checkpoint_dir=(folder := tmp_path_factory.mktemp("shards")),
        checkpoint_interval=0.5,
        ray_init_config={"address": cluster.address},
        remote_config=[{"resources": {"head": 1}}, {"resources": {"worker": 1}}],
    ) as rb:
        rb.folder = folder
        yield rb


@pytest.fixture
def using(sharded):
    """Return a new client of empty shards with these parts, which is quicker than new actors."""

    def client(sampler=None, storage=None):
        sharded.set_sampler(tr.RandomSampler())
        sharded.set_storage(tr.LazyTensorStorage(CAPACITY) if storage is None else storage)
        sharded.set_sampler(sampler or tr.PrioritizedSampler(CAPACITY, 1.0, 0.5, eps=0))
        sharded.empty()
        return pickle.loads(pickle.dumps(sharded.client()))

    return client


def episodes(*lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return rows(0, len(ids), episode=ids)


def test_the_cluster_serves_this_machine_only(sharded):
    assert len(ray.nodes()) == 2
    assert_loopback_only({psutil.Process(), *descendants()} - EARLIER)


def test_dicts_are_spread_as_they_are_and_some_keys_are_read(using):
    rb, tenths = using(), [number / 10 for number in range(8)]
    for x in (np.array(tenths), tenths):
        data = {"x": x, "episode": list(range(8)), "pair": ([np.ones(2)] * 8, tenths), "task": "a"}
        where = rb.extend(data)
        assert where["buffer_ids"].bincount().tolist() == [4, 4]
        assert rb[where]["x"].tolist() == tenths
    where = rb.add({"x": 0.3, "episode": 9, "pair": (np.ones(2), 0.5), "task": "b"})
    assert rb[where]["x"] == 0.3
    assert {"x", "task", "priority_weight"} - set(rb.sample(keys=["x"]).keys()) == {"task"}
    with pytest.raises(KeyError, match="stored keys"):
        rb.sample(keys=["y"])
    with pytest.raises(NotImplementedError, match="newest"):
        rb.latest(1)


def test_ragged_rows_are_spread_and_joined(using):
    rb = using(storage=ragged.storage(CAPACITY))
    where = rb.extend(ragged.rows(range(9)))
    assert ragged.check(rb[where]) == list(range(9))
    assert torch.equal(rb[rb.add(ragged.rows([12])[0])]["ids"], ragged.ids_of(12))
    more = {"points": [torch.ones(1, 2), torch.full((2, 2), 2.0)]}
    with pytest.raises(tr.SchemaError, match="room"):
        rb.extend({"ids": [[100], [0] * 5000], "serial": [1, 2], "more": more})
    assert len(rb) == 10
    rb.extend({"ids": [[100], [200, 201]], "serial": [1, 2], "more": more})
    batch = rb.sample(40)
    ragged.check(batch)
    rb.update_priority(batch, torch.ones(40))
    where = {"index": batch["index"], "generation": batch["index_generation"]}
    rb.update_if_present(**where, patch={"ids": -batch["ids"]})
    assert torch.equal(rb[batch["index"]]["ids"].values(), -batch["ids"].values())


def test_writes_are_spread_and_read_back(using):
    rb = using()
    where = rb.extend(rows(0, 60))
    assert where["buffer_ids"].bincount().tolist() == [30, 30]
    assert serials(rb[where]) == list(range(60))
    assert serials(rb[rb.add(row(60))]) == 60
    assert (len(rb), rb.write_count, rb.stats()["capacity"]) == (61, 61, 64)
    assert sorted(serials(rb[:])) == sorted(rb["serial"].tolist()) == list(range(61))
    assert serials(rb[-1]) == serials(rb[:])[-1]
    rb[where[[40, 3]]] = numbered([400, 300])
    assert serials(rb[where[[3, 40]]]) == [300, 400]
    assert (len(rb.extend(rows(0, 0))), len(rb[:0])) == (0, 0)
    with pytest.raises(IndexError):
        rb[61]


def test_episodes_are_ended_in_every_shard(using):
    rb = using(sampler=tr.SliceSampler(slice_len=2, traj_key="episode"))
    for first in (0, 10):
        where = rb.extend({"x": first + torch.arange(4) % 2, "episode": torch.arange(4) // 2})
        assert where["buffer_ids"].bincount().tolist() == [2, 2]
        rb.end_episodes()
    assert (rb.sample(400)["x"].view(-1, 2).diff() == 1).all()


def test_a_refused_write_changes_no_shard(using):
    rb = using()
    rb.add(row(0))
    with pytest.raises(tr.SchemaError, match="obs"):  # The other shard has no schema yet.
        rb.add(row(1).exclude("obs"))
    with pytest.raises(tr.PriorityError):
        rb.extend(rows(1, 9, td_error=torch.tensor([1.0] * 7 + [torch.nan])))
    assert serials(rb[:]) == [0]


def test_uniform_draws_are_even_over_uneven_shards(using):
    rb = using(tr.RandomSampler())
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample()
    assert not rb.can_sample()
    assert sorted(rb.extend(episodes(20, 3))["buffer_ids"].bincount().tolist()) == [3, 20]
    assert_frequencies(serials(rb.sample(10_000)), [1] * 23)
    assert_frequencies([serials(rb.sample()) for _ in range(100)], [1] * 23)  # Drawn ahead.


def test_prioritized_draws_and_weights_are_those_of_one_buffer(using):
    rb, priorities = using(), torch.arange(2.0, 22.0) ** 2
    rb.update_priority(rb.extend(rows(0, 20)), priorities)
    batch, info = rb.sample(20_000, return_info=True)
    assert_frequencies(serials(batch), priorities)
    for sample in (batch, rb.sample(1), rb.sample(), rb.sample()):
        expected = (priorities[sample["serial"]] / 4) ** -0.5
        torch.testing.assert_close(sample["priority_weight"], expected)
        assert serials(rb[sample["index"]]) == serials(sample)
    assert torch.equal(info["priority_weight"], batch["priority_weight"])
    assert (info["index"] == batch["index"]).all()


def test_new_rows_get_the_highest_priority_of_any_shard(using):
    rb = using()
    rb.update_priority(rb.add(row(0)), 9.0)
    for number in (1, 2, 3):
        rb.add(row(number))
    assert rb.sample(100)["priority_weight"].tolist() == [1] * 100


def test_write_back_reaches_each_shard_and_drops_stale_rows(using):
    rb = using()
    rb.extend(rows(0, 8))
    sample = rb.sample(400).reshape(20, 20)
    rb.update_tensordict_priority(sample.set("td_error", sample["serial"][..., None].float()))
    assert_frequencies(serials(rb.sample(5_000)), range(8))
    with pytest.raises(tr.PriorityError):
        rb.update_priority(sample, -sample["td_error"])
    patched = rb.update_if_present(
        index=sample["index"][0],
        generation=sample["index_generation"][0],
        patch={"obs": sample["obs"][0]},
    )
    assert patched.updated_count == 20
    sample["validity_mask"] = sample["serial"] < 6
    assert torch.equal(rb.update(sample, {"obs": -sample["obs"]}).updated, sample["validity_mask"])
    sign = torch.where(rb["serial"] < 6, -1, 1)[:, None]
    assert torch.equal(rb["obs"], rows(0, 8)["obs"][rb["serial"]] * sign)
    rb.extend(rows(0, 2 * CAPACITY))
    assert not rb.update(sample, {"obs": sample["obs"]}).updated_count
    rb.update_tensordict_priority(sample)
    assert rb.dropped_updates == 400


@pytest.mark.parametrize("size", [{"slice_len": 3}, {"num_slices": 1_000}])
def test_slices_come_from_whole_episodes_drawn_evenly(using, size):
    rb, data = using(tr.SliceSampler(**size)), episodes(12, 2, 3, 5, 2, 7)
    for piece in data.split(4):
        rb.extend(piece)
    sample = rb.sample(3_000).reshape(-1, 3)
    assert (sample["serial"].diff() == 1).all()
    assert (sample["episode"].diff() == 0).all()
    assert_frequencies(sample["episode"][:, 0], [1, 0, 1, 1, 0, 1])


def test_prioritized_slices_go_by_their_first_row(using):
    rb = using(tr.PrioritizedSliceSampler(CAPACITY, 1.0, 1.0, eps=0, slice_len=2))
    rb.update_priority(rb.extend(episodes(3, 4)), torch.arange(1.0, 8.0))
    sample = rb.sample(6_000)
    firsts = sample[::2]
    assert_frequencies(firsts["serial"], [1, 2, 0, 4, 5, 6, 0])
    torch.testing.assert_close(firsts["priority_weight"], 1 / (firsts["serial"] + 1.0))
    rb.update_priority(sample, torch.ones(6_000))
    assert_frequencies(rb.sample(6_000)["serial"][::2], [1, 1, 0, 1, 1, 1, 0])


def test_environment_columns_stay_on_their_writers_shard(using, sharded):
    using(storage=tr.LazyTensorStorage(CAPACITY, ndim=2))
    sharded._fleet.ask_alive("set", "_dim_extend", 1)
    try:
        clients = sharded.clients(2)
        for start, client in zip((0, 6), clients, strict=True):
            client.extend(rows(start, start + 6).reshape(2, 3))
        sample, info = clients[0].sample(300, return_info=True)
        assert set(serials(sample)) == set(range(12))
        assert serials(clients[1][sample["index"]]) == serials(sample)
        clients[1].update_priority(info, sample["serial"])
        assert_frequencies(serials(clients[0].sample(3_000)), range(12))
    finally:
        sharded._fleet.ask_alive("set", "_dim_extend", 0)


def test_a_seed_repeats_batches_and_clients_differ(using, sharded):
    rb = using()
    rb.extend(rows(0, 40))

    def draw(client):
        torch.manual_seed(1)
        return serials(client.sample(30))

    assert draw(rb) == draw(rb) != draw(sharded.client())


def test_batches_drawn_ahead_do_not_outlive_empty(using):
    rb = using()
    rb.extend(rows(0, 8))
    rb.sample()
    assert rb.stats()["prefetch_queue_size"] == 2
    rb.empty()
    rb.add(row(99))
    assert list(map(serials, rb.sample_many(3))) == [[99] * 16] * 3


def test_saves_and_snapshots_cover_all_shards(using, tmp_path):
    rb = using()
    rb.extend(rows(0, 10))
    rb.dumps(tmp_path)
    state = rb.state_dict()
    for restore in (lambda: rb.loads(tmp_path), lambda: rb.load_state_dict(state)):
        rb.empty()
        restore()
        assert sorted(serials(rb[:])) == list(range(10))


def test_the_saves_of_another_number_of_shards_are_refused(sharded):
    sharded.checkpoint()
    with pytest.raises(ValueError, match="2 shards, and not of 3"):
        tr.ShardedReplayBuffer(3, checkpoint_dir=sharded.folder)


@pytest.mark.parametrize(
    "sampler",
    [tr.SamplerWithoutReplacement(), tr.FIFOSampler(), tr.StreamingSliceSampler(slice_len=2)],
)
def test_a_sampler_whose_draws_depend_on_each_other_is_refused(sampler):
    with pytest.raises(TypeError, match="cannot be sharded"):
        tr.ShardedReplayBuffer(2, sampler=sampler)


def test_a_load_that_one_shard_refuses_changes_none(using, sharded, tmp_path):
    rb = using()
    rb.extend(rows(0, 10))
    rb.dumps(tmp_path)
    state = rb.state_dict()
    rb.extend(rows(10, 20))
    rb.checkpoint()
    shutil.rmtree(tmp_path / "shard-1-of-2")
    state["shards"][1] = {}
    for load in (lambda: rb.loads(tmp_path), lambda: rb.load_state_dict(state)):
        with pytest.raises((tr.CheckpointError, FileNotFoundError)):
            load()
        assert sorted(serials(rb[:])) == list(range(20))
    assert [len(tr.load(folder)) for folder in sharded.folder.glob("shard-*")] == [10, 10]
    with pytest.warns(RuntimeWarning, match=r"no checkpoint of shards \[1\]"):
        parts = {"storage": tr.LazyTensorStorage(CAPACITY)}
        parts["sampler"] = tr.PrioritizedSampler(CAPACITY, 1.0, 0.5, eps=0)
        tr.ShardedReplayBuffer(2, checkpoint_dir=tmp_path, **parts).close()


@pytest.mark.filterwarnings("ignore:shard . is left out")
def test_a_write_to_a_silent_shard_gives_up_and_is_stored_once(using, sharded):
    rb = using()
    rb.extend(rows(0, 8))
    process, giving_up = process_of(sharded._fleet.links[1]), "after 3 tries"
    with paused(process), impatient(rb, 0.3), pytest.raises(tr.ShardError, match=giving_up):
        rb.extend(rows(8, 16))
    assert rb.wait_for_shards(60)
    assert sorted(serials(rb[:])) == list(range(16))
    repeated = {0: ("write", b"token", "add", row(16), {})}
    assert rb._fleet.deliver(repeated) == rb._fleet.deliver(repeated)
    assert len(rb) == 17


def test_copies_of_one_client_write_to_all_shards(using):
    pickled = pickle.dumps(using())
    assert {int(pickle.loads(pickled).add(row(0))["buffer_ids"]) for _ in range(30)} == {0, 1}


def test_each_shard_has_its_part_of_a_scratch_dir(using, tmp_path):
    using(storage=tr.LazyMemmapStorage(CAPACITY, scratch_dir=tmp_path)).extend(rows(0, 8))
    assert {f.parent.name for f in tmp_path.rglob("*.memmap")} == {"shard-0-of-2", "shard-1-of-2"}


def test_shards_agree_with_their_twins_through_a_pause_and_a_restart(sharded):
    steps = "write write write sample save pause set_beta write sample update_from_sample"
    steps += " checkpoint write refuse_load kill set_beta update_from_sample sample load sample"
    steps = [Step(name, seed) for seed, name in enumerate(steps.split())]
    play("sharded memmap prioritized", steps, kind=ShardedWorld)


def doubling():
    return lambda batch: batch.set("twice", 2 * batch["serial"])


def saved_rows(rb, shard):
    try:
        return len(tr.load(rb.folder / f"shard-{shard}-of-2", transform=doubling()))
    except tr.CheckpointError:  # A save replaced the files as we read them.
        return None


@pytest.mark.slow
def test_a_killed_node_is_reported_left_out_and_restored(using, sharded, cluster):
    rb = using(tr.PrioritizedSampler(CAPACITY, 1.0, 0.5))
    rb.append_transform(doubling())
    rb.checkpoint()
    ids = rb.extend(rows(0, 20))["buffer_ids"]
    kept, lost = (np.flatnonzero(ids == shard).tolist() for shard in (0, 1))
    deadline = time.monotonic() + 60
    while saved_rows(sharded, 1) != 10:  # Saved by the shard itself.
        assert time.monotonic() < deadline
        time.sleep(0.1)
    rb.sampler.beta = 0.9
    before = rb.sample(200)
    rb.sample()

    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    with pytest.warns(RuntimeWarning, match="shard 1 is left out"):
        while not rb.dead_shards:
            time.sleep(0.1)
    assert list(rb.dead_shards) == [1]
    assert [len(rb.sample()) for _ in range(4)] == [16] * 4
    assert set(serials(rb.sample(500))) == set(kept)
    assert rb.extend(rows(20, 26))["buffer_ids"].tolist() == [0] * 6
    with pytest.warns(RuntimeWarning, match="shard 1 is left out"):  # News to another client.
        assert sharded.extend(rows(26, 30))["buffer_ids"].tolist() == [0] * 4
    rb.update_priority(before, 1.0)
    with pytest.raises(tr.ShardError, match="shard 1"):
        rb.checkpoint()

    add_node(cluster, "worker")
    with pytest.warns(RuntimeWarning, match="shard 1 was restarted"):
        assert rb.wait_for_shards(timeout=300)
    after = rb.sample(2_000)
    assert set(serials(after)) == set(range(30))
    assert torch.equal(after["twice"], 2 * after["serial"])
    rb.update_priority(before, 1.0)
    assert rb.dropped_updates == before["index", "buffer_ids"].sum()
    rb.update_priority(after, torch.isin(after["serial"], torch.tensor(lost)) * 1.0 + 1)
    last = rb.sample(500)
    expected = 2.0 ** (-0.9 * last["index", "buffer_ids"])
    torch.testing.assert_close(last["priority_weight"], expected)
