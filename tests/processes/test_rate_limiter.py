import contextlib
import threading
import time

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.buffers.writes import write_all
from tests.processes.workers import FORK, run, serial_rows, write


def limited(shared=False, **options):
    limiter = tr.RateLimiter(**options)
    storage = tr.LazyTensorStorage(64)
    return tr.TensorDictReplayBuffer(storage=storage, rate_limiter=limiter, shared=shared)


def test_nothing_is_sampled_below_the_minimum_size():
    rb = limited(min_size=5, timeout=0.01)
    write(rb, 0, 1)
    with pytest.raises(TimeoutError):
        rb.sample(1)
    write(rb, 4, 1)
    assert rb.sample(100).shape == (100,)


def test_both_sides_wait_at_the_edges_of_the_tolerance():
    rb = limited(min_size=4, samples_per_insert=2, tolerance=8, timeout=0)
    write(rb, 0, 2)
    with pytest.raises(TimeoutError):
        rb.add(serial_rows(8, 1)[0])
    assert len(rb) == 8
    for _ in range(4):
        rb.sample(4)
    assert not rb.can_sample(1)
    write(rb, 8, 1)
    assert rb.can_sample(8) and not rb.can_sample(9)


def test_refused_calls_use_no_budget():
    rb = limited(samples_per_insert=1, timeout=0)
    write(rb, 0, 1)
    with pytest.raises(tr.SchemaError):
        rb.extend(serial_rows(0, 4, width=3))
    rb.append_transform(lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rb.sample(4)
    assert rb.can_sample(4) and not rb.can_sample(5)


def test_sizes_that_could_deadlock_are_refused():
    rb = limited(samples_per_insert=4, tolerance=4)
    write(rb, 0, 1)
    with pytest.raises(ValueError, match="tolerance of at least"):
        write(rb, 4, 1)
    with pytest.raises(ValueError, match="tolerance of at least"):
        rb.sample(32)


def test_processes_keep_to_the_ratio():
    rb = limited(shared=True, min_size=8, samples_per_insert=2, tolerance=16, timeout=60)

    def learn():
        for _ in range(100):
            rb.sample(8)
            assert 0 <= rb.rate_limiter.sample_budget <= 32

    assert run(FORK, (write, rb, 0, 51), (write, rb, 1000, 51), (learn,)) == [0, 0, 0]
    assert rb.write_count == 408


def test_a_minimum_past_the_capacity_is_refused():
    with pytest.raises(ValueError, match="never reaches"):
        limited(min_size=65).sample(1)


def test_waiting_consumers_never_take_each_others_rows():
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(400), sampler=tr.ConsumingSampler(), shared=True
    )
    seen = FORK.RawArray("q", 2)

    def consume(number):
        for _ in range(100):
            seen[number] += int(rb.sample(1, wait=True, timeout=60)["serial"])

    assert run(FORK, (consume, 0), (consume, 1), (write, rb, 0, 200, 1)) == [0, 0, 0]
    assert sum(seen) == sum(range(200))


def test_shutdown_wakes_a_waiting_process():
    rb = limited(shared=True)

    def wait():
        with pytest.raises(RuntimeError, match="shut down"):
            rb.sample(1)

    threading.Timer(0.2, rb.shutdown).start()
    assert run(FORK, (wait,)) == [0]
    assert not rb.is_alive


def test_any_buffer_can_wait_for_rows():
    rb = tr.ReplayBuffer(batch_size=2)
    assert not rb.wait_until_sampleable(timeout=0.01)
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(RuntimeError, match="cancelled"):
        rb.sample(wait=True, cancel_event=cancelled)
    threading.Timer(0.05, rb.add, [torch.tensor(3)]).start()
    assert rb.sample(wait=True, timeout=60).tolist() == [3, 3]


def test_the_rate_limited_buffer_matches_torchrl():
    import torchrl.data

    def trace(library):
        rb = library.RateLimitedReplayBuffer(samples_per_insert=1.5, batch_size=2)
        seen = []
        for _ in range(6):
            rb.add(torch.zeros(1))
            try:
                seen.append((rb.can_sample(), rb.sample().shape))
            except RuntimeError:
                seen.append(None)
        return seen, rb.stats()

    assert trace(tr) == trace(torchrl.data)


@pytest.mark.parametrize(
    "options",
    [{"min_size": 0}, {"samples_per_insert": 0}, {"tolerance": 1}, {"timeout": -1}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tr.RateLimiter(**options)


SERVING = {
    "slices": lambda: tr.SliceSampler(slice_len=8),
    "epochs": lambda: tr.SamplerWithoutReplacement(drop_last=True),
    "queue": tr.FIFOSampler,
    "consuming": tr.ConsumingSampler,
    "mix-in": lambda: tr.MixInSampler(0.25),
    "groups": lambda: tr.PromptGroupSampler(num_groups=4, group_key="episode"),
    "staleness": lambda: tr.StalenessAwareSampler(max_staleness=0, version_key="version"),
    "removed": tr.RandomSampler,
    "subset": tr.RandomSampler,
}


def late(number):
    """Return an episode. The first 20 are short, stale and unwanted."""
    size = 1 if number < 20 else 8
    values = {"episode": number, "version": int(number >= 20)}
    return TensorDict({key: torch.full((size,), value) for key, value in values.items()}, [size])


@pytest.mark.parametrize("start", [threading.Thread, FORK.Process])
@pytest.mark.parametrize("kind", SERVING)
def test_a_writer_does_not_wait_for_a_sampler_that_cannot_serve(kind, start):
    rb = tr.TensorDictReplayBuffer(
        storage=tr.LazyTensorStorage(4000),
        sampler=SERVING[kind](),
        rate_limiter=tr.RateLimiter(samples_per_insert=3, tolerance=24, timeout=20),
        batch_size=24,
        shared=start is FORK.Process,
    )
    if kind == "staleness":
        rb.sampler.consumer_version = 1
    reader = rb.subset(lambda rows: rows["version"] > 0) if kind == "subset" else rb

    def act():
        with contextlib.suppress(RuntimeError):
            for number in range(400):
                with (
                    rb._replay_lock
                    if kind == "removed" and number < 20
                    else contextlib.nullcontext()
                ):
                    index = rb.extend(late(number))
                    if kind == "removed" and number < 20:
                        rb.remove(index)

    actor = start(target=act)
    actor.start()
    try:
        for _ in range(30):
            reader.sample()
    finally:
        rb.shutdown()
        actor.join()
    assert rb.write_count < 1000


def test_a_write_to_several_buffers_reaches_the_one_in_need():
    full, empty = limited(samples_per_insert=1, tolerance=4, timeout=0), limited(min_size=8)
    write(full, 0, 1)

    def to_both():
        write_all([each._own_port.offer(serial_rows(0, 4), True) for each in (full, empty)])

    to_both()
    to_both()
    with pytest.raises(TimeoutError):
        to_both()


def test_a_waiting_multi_agent_writer_lets_samplers_in():
    limiter = tr.RateLimiter(samples_per_insert=1, tolerance=4, timeout=20)
    rb = tr.MultiAgentReplayBuffer({"cat": tr.PolicyReplayBuffer(64, rate_limiter=limiter)})
    actor = threading.Thread(target=lambda: [rb.add(TensorDict(cat={"x": x})) for x in range(20)])
    actor.start()
    while limiter.sample_budget < 8:
        time.sleep(0.01)
    time.sleep(0.1)
    for _ in range(5):
        assert rb["cat"].wait_until_sampleable(4, timeout=20)
        rb.sample(4)
    actor.join()
    assert len(rb["cat"]) == 20


def test_a_subset_keeps_its_parents_limiter_through_a_checkpoint(tmp_path):
    rb = limited(samples_per_insert=1, tolerance=8, timeout=0)
    write(rb, 0, 1)
    some = rb.subset([0, 1])
    some.sample(4)
    some.dumps(tmp_path)
    assert tr.load(tmp_path).rate_limiter.sample_budget == rb.rate_limiter.sample_budget == 7
