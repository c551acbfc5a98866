"""One actor, on the Ray that the buffer starts for itself."""

import gc
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import tensorreplay as tr
from tensorreplay.remote import link, runtime
from tests.helpers import assert_priorities, row, rows, serials
from tests.machine.on_ray import single
from tests.machine.world import Step, play
from tests.ragged import serials as ragged
from tests.remote.cluster import (
    OBJECT_STORE_BYTES,
    assert_loopback_only,
    descendants,
    in_actor,
    ray_folder,
)

ray = pytest.importorskip("ray")
EARLIER = set()


@pytest.fixture(scope="module")
def served():
    EARLIER.update(descendants())
    with ray_folder():
        config = {"num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES}
        with tr.TensorDictPrioritizedReplayBuffer(
            alpha=1.0,
            beta=1.0,
            storage=tr.LazyTensorStorage(8),
            batch_size=4,
            service_backend="ray",
            service_backend_options={"ray_init_config": config},
        ) as rb:
            client = rb.client()
            yield rb
        assert not ray.is_initialized()
    assert not rb.is_alive
    rb.close()
    for use in (rb.start, rb.client, rb.__len__, client.sample):
        with pytest.raises(RuntimeError, match="closed"):
            use()


@pytest.fixture
def rb(served):
    served.set_sampler(tr.PrioritizedSampler(8, 1.0, 1.0))
    served.set_storage(tr.LazyTensorStorage(8))
    served.empty()
    return served


def test_the_ray_that_we_start_serves_this_machine_only(rb):
    assert_loopback_only({psutil.Process(), *descendants()} - EARLIER)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] in (["127.0.0.1"], ["::1"])


def test_it_serves_ragged_rows_to_a_budget(rb):
    rb.set_storage(ragged.storage(8))
    rb.set_sampler(tr.TokenBudgetSampler(6, "ids", tr.FIFOSampler()))
    rb.extend(ragged.rows(range(6)))
    batch = rb.sample()
    assert (ragged.check(batch), ragged.check(rb.sample())) == ([0, 1, 2, 3], [4])
    rb.update(batch, {"ids": -batch["ids"]})
    assert torch.equal(rb[2]["ids"], -ragged.ids_of(2))


def test_it_behaves_like_the_buffer_that_it_holds(rb):
    assert (type(rb), rb.service_backend, rb.batch_size) == (tr.RayReplayBuffer, "ray", 4)
    assert rb.add(row(0)) == 0
    assert rb.extend(rows(1, 10)).tolist() == [1, 2, 3, 4, 5, 6, 7, 0, 1]
    assert (len(rb), rb.write_count, rb.stats()["capacity"]) == (8, 10, 8)
    rb[2] = row(20)
    assert serials(rb[:4]) == [8, 9, 20, 3]
    batch, info = rb.sample(return_info=True)
    assert serials(batch) == serials(rb[info["index"]])
    assert batch["priority_weight"].tolist() == [1] * 4


def test_it_takes_dicts_and_reads_some_keys_or_the_newest_rows(rb):
    rb.extend({"x": np.arange(18.0)[::2], "n": list(range(9)), "task": "lift"})
    rb.add({"x": 0.1, "n": np.uint8(9), "task": "push"})
    newest = rb.latest(2)
    assert (newest["x"].tolist(), list(newest["task"])) == ([16, 0.1], ["lift", "push"])
    assert {"x", "n", "priority_weight"} - set(rb.sample(keys=iter("n")).keys()) == {"x"}
    with pytest.raises(KeyError, match="stored keys"):
        rb.sample(keys=["y"])


def test_update_skips_overwritten_rows_without_generations(rb):
    rb.set_sampler(tr.SamplerWithoutReplacement(shuffle=False))
    rb.extend({"h": torch.zeros(8)})
    sample = rb.sample(4).reshape(2, 2)
    rb.add({"h": 5.0})
    assert rb.update(sample, {"h": torch.ones(2, 2, requires_grad=True) * 2}).updated_count == 3
    assert rb["h"].tolist() == [5, 2, 2, 2, 0, 0, 0, 0]
    rb.set_writer(tr.TensorDictRoundRobinWriter())


def test_write_back_drops_stale_rows(rb):
    rb.add(row(0))
    sample = rb.sample().set("td_error", torch.full((4,), 0.5))
    rb.update_tensordict_priority(sample)
    assert_priorities(rb, [0.5])
    rb.extend(rows(1, 9))
    rb.update_tensordict_priority(sample)
    assert_priorities(rb, [1] * 8)
    assert rb.dropped_updates == 4


def test_errors_and_warnings_reach_the_caller_as_they_are(rb):
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)
    rb.extend(rows(0, 2))
    with pytest.raises(ValueError, match="out="):
        rb.sample(out=rb.sample())
    with pytest.raises(tr.SchemaError, match="obs"):
        rb.extend(rows(0, 2).exclude("obs"))
    with pytest.raises(IndexError):
        rb[5]
    with pytest.warns(UserWarning, match="extra"):
        rb.add(row(2, extra=1.0))
    assert not hasattr(rb, "no_such_thing")
    assert len(rb) == 3


def test_iteration_ends_with_the_epoch(rb):
    rb.set_sampler(tr.SamplerWithoutReplacement())
    rb.extend(rows(0, 6))
    for _ in range(2):
        assert sorted(number for batch in rb for number in serials(batch)) == list(range(6))


def test_a_scheduler_anneals_the_remote_sampler(rb):
    tr.LinearScheduler(rb.sampler, "beta", final_value=0.0, num_steps=4).step()
    assert rb.sampler.beta == 0.75


def test_checkpoints_are_found_from_our_working_directory(rb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rb.extend(rows(0, 3))
    rb.dumps("saved")
    state = rb.state_dict()
    for restore in (lambda: rb.loads(tmp_path / "saved"), lambda: rb.load_state_dict(state)):
        rb.empty()
        restore()
        assert serials(rb[:]) == [0, 1, 2]


def test_a_client_is_small_and_cannot_close_the_buffer(rb):
    rb.extend(rows(0, 8))
    for handle in (rb, *rb.clients(2)):
        pickled = pickle.dumps(handle)
        client = pickle.loads(pickled)
        assert len(pickled) < 500
        assert len(client) == 8
        assert not any(hasattr(client, name) for name in ("close", "shutdown", "client"))


def write_from_a_process(client):
    client.extend(rows(0, 3))
    assert_loopback_only([psutil.Process(), *psutil.Process().parent().children()])


def test_a_spawned_process_joins_ray_through_its_client(rb):
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=write_from_a_process, args=(rb.client(),))
    process.start()
    process.join()
    assert (process.exitcode, serials(rb[:])) == (0, [0, 1, 2])


def test_it_has_every_public_member_of_a_buffer(rb):
    public = {name for name in dir(tr.ReplayBuffer) if not name.startswith("_")}
    assert public - set(dir(tr.RayReplayBuffer)) <= {"as_remote"}
    assert (rb.storage.max_size, rb.share() is rb, rb.shared, rb.views) == (8, True, True, ())
    rb.extend(rows(0, 3))
    rb.set_("serial", torch.tensor([0, 1, 2]))
    assert serials(rb.read_all_in_order(2)) == [0, 1]


def test_a_storage_keeps_its_kind_of_memory(rb, tmp_path, monkeypatch):
    for option, kind in (("consolidated", "ConsolidatedRam"), ("interleave", "InterleavedRam")):
        rb.set_storage(tr.LazyTensorStorage(8, **{option: True}))
        assert in_actor(rb._link, lambda h: type(h.buffer.storage._arena.memory).__name__) == kind
    monkeypatch.chdir(tmp_path)
    filled = tr.LazyMemmapStorage(8, scratch_dir="files")
    tr.TensorDictReplayBuffer(storage=filled).extend(rows(0, 3))
    rb.set_storage(filled)
    rb[0] = row(9)
    assert (serials(rb[:]), serials(filled[:])) == ([9, 1, 2], [0, 1, 2])
    assert len(list(tmp_path.glob("files/actor/*.memmap"))) >= len(rows(0, 1).keys())
    rb.set_storage(tr.LazyMemmapStorage(8, scratch_dir="files"))
    with pytest.raises(RuntimeError, match="already holds"):
        rb.add(row(0))


def test_an_actor_agrees_with_its_twin_outlives_its_variable_and_cleans_up(served):
    rb = single.Served()
    steps = "fill:1 sample:20 update_from_sample:3 remove_rows:4 save:5 extend:6 load_into_live:7"
    steps = list(map(Step.parse, f"{steps} extend_oversized:8 sample:9".split()))
    play("deduplicate zstd prioritized n_step", steps, kind=single.worlds(rb))
    rb.renew(storage=tr.LazyMemmapStorage(8)).extend(rows(0, 3))
    folder = in_actor(rb._link, lambda host: host.buffer.storage._arena.memory.folder)
    client = pickle.loads(pickle.dumps(rb.client()))
    del rb
    gc.collect()
    assert len(client) == 3 and os.listdir(folder)
    (owner,) = (each for each in link._OPEN if isinstance(each, single.Served))
    owner.close()
    assert not folder.parent.exists()


def test_waiting_for_a_rate_limiter_does_not_hold_up_the_actor(served):
    limiter = tr.RateLimiter(min_size=4, samples_per_insert=2, tolerance=8, timeout=120)
    with tr.RayReplayBuffer(storage=tr.LazyTensorStorage(64), rate_limiter=limiter) as rb:
        rb.extend(rows(0, 4))
        rb.sample(4)
        writer = rb.client()
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(lambda: [writer.extend(rows(0, 4)) for _ in range(10)])
            assert [len(rb.sample(4)) for _ in range(21)] == [4] * 21
            writing.result()
        assert (rb.write_count, rb.can_sample(1)) == (44, False)
        with pytest.raises(TimeoutError):
            rb.sample(4, wait=True, timeout=0.01)
    assert ray.is_initialized()  # Ray goes on for the buffer that started it.


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"transport": "distributed"}, ValueError, "no port"),
        ({"transport_options": {"backend": "gloo"}}, ValueError, "transport_options"),
        ({"replay_buffer_cls": dict}, TypeError, "buffer class"),
        ({"remote_config": {"max_task_retries": 1}}, ValueError, "twice"),
        ({"pin_memory": True}, ValueError, "pin"),
    ],
)
def test_what_cannot_run_in_an_actor_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tr.RayReplayBuffer(**arguments)


@pytest.mark.parametrize(
    "config",
    [{"include_dashboard": True}, {"_node_ip_address": "0.0.0.0"}, {"resources": {"TPU": 4}}],
)
def test_a_ray_that_would_serve_or_ask_other_machines_is_not_started(config):
    with pytest.raises(ValueError, match="this machine only"):
        runtime.local_config(config)


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"tensorreplay\[ray\]"):
        tr.RayReplayBuffer()


def test_forwarded_members_chain_and_can_be_set(rb):
    rb.extend(rows(0, 3))
    assert rb.set_("serial", torch.tensor([0, 1, 2])) is rb
    client = rb.client()
    client.count_draws = True
    assert rb.count_draws
    client.count_draws = False
    with pytest.raises(AttributeError, match="write_count"):
        client.write_count = 0
