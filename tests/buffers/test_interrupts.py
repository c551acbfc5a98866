"""Ctrl-C leaves a buffer as before or as after a call, and ends any wait.

A brief run tries an even spread of each call's delivery points, and bisects for the one where
"as before" turns into "as after": a torn state lies there. TENSORREPLAY_LONG=1 tries them all.
A save or a load has tens of thousands, which take hours: TENSORREPLAY_POINTS=N spreads N a call.
"""

import bisect
import contextlib
import functools
import itertools
import os
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.machine import interrupting, user_code
from tests.machine.building import Workshop, twin_of
from tests.machine.environments import Dice
from tests.machine.pictures import differences, matches, picture

LONG = os.environ.get("TENSORREPLAY_LONG") == "1"
POINTS = int(os.environ.get("TENSORREPLAY_POINTS", 0))
BUFFERS = {
    "plain": "plain",
    "prioritized": "prioritized n_step",
    "packed": "deduplicate zstd prioritized",
    "shared": "shared prioritized",
    "prefetching": "prefetch prioritized",
    "ensemble": "exact routed(prioritized, dtypes prioritized)",
    "multi_agent": "independent(prioritized, dtypes prioritized)",
}
BRIEF_POINTS = {"add": 16, "extend": 16, "sample": 16, "update": 16, "dumps": 2, "loads": 2}
CASES = [case for case in itertools.product(BUFFERS, BRIEF_POINTS) if case != ("plain", "update")]


class Trial:
    """One call on a buffer that has wrapped around, which is built anew for each attempt."""

    def __init__(self, kind, name, folder):
        dice = Dice(0, itertools.count(1))
        self.twin, self.name, self.folder = twin_of(BUFFERS[kind], dice), name, folder
        self.earlier = [self.data(dice, count) for count in (20, 7)]
        self.rows = self.data(dice, 1 if name == "add" else 9)
        self.size, self.on_disk = self.twin.sizes[0], name in ("dumps", "loads")
        self.interrupts = 0
        _, self.before = self.attempt(lambda call: None)
        _, self.after = self.attempt(lambda call: call())
        assert not matches(self.after, self.before, self.after), "the call has no effect to see"

    def data(self, dice, count):
        """Return the next steps, with some for each buffer unless there is only one step."""
        while True:
            offer = self.twin.draft(dice, count)
            if len({buffer for buffer, _ in offer}) >= min(count, len(self.twin.buffers())):
                break
        for buffer, row in offer:
            buffer.store.environments.advance([row])
        return self.twin.as_data(offer, single=count == 1)

    def prepare(self, path):
        """Return a buffer whose indexes have been read, and the call."""
        rb, rows = self.twin.build(Workshop(path.parent)), self.rows.clone()
        rb.extend(self.earlier[0].clone())
        if self.on_disk:
            rb.dumps(path)
        rb.extend(self.earlier[1].clone())
        batch = rb.sample(self.size)
        values = torch.arange(2.0, 2 + self.size * (2 if "cat" in batch else 1))
        calls = {
            "add": lambda: rb.add(rows),
            "extend": lambda: rb.extend(rows),
            "sample": lambda: rb.sample(self.size),
            "update": lambda: self.twin.send_priorities(rb, batch, values, keyed=False),
            "dumps": lambda: rb.dumps(path),
            "loads": lambda: rb.loads(path),
        }
        return rb, calls[self.name]

    def look(self, rb, path):
        """Return all that shows of the buffer and its checkpoint, where a save must still work."""
        found = {}
        if self.name == "dumps":
            found["disk", "checkpoint"] = picture(self.twin, user_code.load(path), use_up=True)
        found |= picture(self.twin, rb, use_up=True)
        if self.name == "dumps":
            rb.dumps(path)
            tr.checkpoint.verify(path)
        return found

    def attempt(self, make_call):
        """Return what `make_call` gives for the call, and what another thread then sees."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder, interrupting.hang_guard():
            path = Path(folder, "checkpoint")
            rb, call = self.prepare(path)
            outcome = make_call(call)
            try:
                return outcome, interrupting.on_another_thread(lambda: self.look(rb, path))
            except Exception as error:
                error.add_note(f"After Ctrl-C at {getattr(outcome, 'where', None)}")
                raise

    def check(self, press, when):
        """Make the call through `press(call, when)`, and tell whether it left no trace."""
        outcome, found = self.attempt(lambda call: press(call, when))
        undone = outcome.interrupted and matches(found, self.before, self.after)
        is_whole = undone or matches(found, self.after, self.before)
        assert is_whole, (
            f"after Ctrl-C at {outcome.where} ({when}), {differences(found, self.before)} are not "
            f"as before the call, and {differences(found, self.after)} not as after it"
        )
        self.interrupts += outcome.interrupted
        return undone


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_each_delivery_point(kind, name, tmp_path):
    trial = Trial(kind, name, tmp_path)
    total = trial.attempt(interrupting.count_points)[0].points
    stride = 1 if LONG and not POINTS else -(-total // (POINTS or BRIEF_POINTS[name]))
    is_done = functools.cache(lambda point: not trial.check(interrupting.at_point, point))
    spread = range(stride // 2, total, stride)
    first_done = min([point for point in spread if is_done(point)], default=total)
    if name != "dumps" or kind == "plain":  # Saves are slow, and all commit in the same way.
        bisect.bisect(range(total), False, max(0, first_done - stride), first_done, key=is_done)
    assert trial.interrupts > len(spread) / 2, "most points were not reached"


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_real_timer(kind, name, tmp_path):
    trial = Trial(kind, name, tmp_path)
    seconds, count = trial.attempt(seconds_of)[0], 200 if LONG else BRIEF_POINTS[name] // 2
    for _ in range(10):
        for at in range(count):
            trial.check(interrupting.after_seconds, max(1e-6, seconds * (at + 0.5) / count))
        if trial.interrupts:
            break
        seconds /= 2  # The call that was timed was slower than the others.
    assert trial.interrupts


def steps(count, value=0, width=1):
    return TensorDict(x=torch.full((count, width), value, dtype=torch.uint8), batch_size=[count])


def buffer(capacity=8, **options):
    return tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(capacity), **options)


def test_a_write_in_pieces_keeps_whole_rows_in_order():
    rows = steps(12, width=1 << 20)
    rows["x"] += torch.arange(1, 13, dtype=torch.uint8)[:, None]

    def write(press):
        rb = buffer(12, shared=True)
        rb.extend(steps(12, width=1 << 20))
        outcome = press(lambda: rb.extend(rows))
        kept, found = interrupting.on_another_thread(lambda: (rb.write_count - 12, rb[:]["x"]))
        assert len(found) == 12, outcome.where
        assert torch.equal(found[:kept], rows["x"][:kept]), outcome.where
        assert not found[kept:].any(), outcome.where
        assert rb.add(rows[0]) == kept % 12, outcome.where
        return outcome.points

    write(lambda call: interrupting.Outcome(result=call()))
    total = write(interrupting.count_points)
    for point in range(0, total, 1 if LONG else -(-total // 20)):
        write(lambda call, point=point: interrupting.at_point(call, point))


PATIENCE = 20
"""Seconds after which each wait below ends by itself."""


def assert_interruptible(wait):
    start = time.monotonic()
    assert interrupting.after_seconds(wait, 0.1).interrupted
    assert time.monotonic() - start < PATIENCE / 2, "Ctrl-C was put off until the wait was over"


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("wait", ["sample", "wait_until_sampleable"])
def test_a_wait_for_rows(wait, shared):
    rb = buffer(rate_limiter=tr.RateLimiter(2, 1, timeout=PATIENCE), shared=shared)
    rb.extend(steps(1))
    options = {} if wait == "sample" else {"timeout": PATIENCE}
    assert_interruptible(lambda: getattr(rb, wait)(2, **options))
    interrupting.on_another_thread(lambda: rb.extend(steps(1)))
    assert rb.rate_limiter.sample_budget == 2
    assert len(rb.sample(2)) == 2


@pytest.mark.parametrize("shared", [False, True])
def test_a_wait_for_samples(shared):
    rb = buffer(rate_limiter=tr.RateLimiter(1, 1, tolerance=2, timeout=PATIENCE), shared=shared)
    rb.extend(steps(3))
    assert_interruptible(lambda: rb.extend(steps(2)))
    assert len(rb) == rb.write_count == 3
    interrupting.on_another_thread(lambda: rb.sample(2))
    rb.extend(steps(2))
    assert len(rb) == 5


class Gate:
    """A transform that waits while it is shut."""

    def __init__(self):
        self.open, self.reached = threading.Event(), threading.Event()
        self.open.set()

    def __call__(self, rows):
        if not self.open.is_set():
            self.reached.set()
            self.open.wait(PATIENCE)
        return rows

    inv = __call__

    @contextlib.contextmanager
    def shut(self):
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", ["sample", "extend"])
def test_a_slow_transform(name, shared):
    gate = Gate()
    rb = buffer(transform=gate, shared=shared)
    rb.extend(steps(2))
    with gate.shut():
        assert_interruptible(lambda: rb.sample(2) if name == "sample" else rb.extend(steps(2)))
    assert len(interrupting.on_another_thread(lambda: rb.sample(2))) == len(rb) == 2


@pytest.mark.parametrize("name", ["sample", "dumps"])
def test_a_wait_for_a_prefetched_batch(name, tmp_path):
    gate = Gate()

    def slow_in_the_background(rows):
        return rows if threading.current_thread() is threading.main_thread() else gate(rows)

    rb = buffer(transform=slow_in_the_background, prefetch=2, batch_size=2)
    rb.extend(steps(2))
    with gate.shut():
        rb.sample()
        assert gate.reached.wait(PATIENCE)
        assert_interruptible(rb.sample if name == "sample" else lambda: rb.dumps(tmp_path))
    sizes = interrupting.on_another_thread(lambda: [len(rb.sample()) for _ in range(4)])
    assert sizes == [2] * 4


class GatedSampler(tr.RandomSampler):
    """Waits where samplers run, which is under the storage's lock."""

    gate = Gate()

    def sample(self, storage, batch_size):
        return self.gate(super().sample(storage, batch_size))


def test_a_wait_for_a_lock_that_another_thread_holds():
    rb, gate = buffer(sampler=GatedSampler()), GatedSampler.gate
    rb.extend(steps(2))
    holder = threading.Thread(target=rb.sample, args=(2,))
    gate.reached.clear()
    with gate.shut():
        holder.start()
        assert gate.reached.wait(PATIENCE)
        assert_interruptible(lambda: rb.extend(steps(2)))
    holder.join()
    assert interrupting.on_another_thread(lambda: len(rb[:])) == 2


@pytest.mark.parametrize("name", ["dumps", "loads"])
def test_a_long_save_or_load_stops_short(name, tmp_path):
    """Ctrl-C that was put off for the whole call would always find it done."""
    rb, path = buffer(64), tmp_path / "checkpoint"

    def stops_short(share):
        rb.extend(steps(64, 1, width=1 << 20))
        seconds = seconds_of(lambda: rb.dumps(path))
        if name == "loads":
            seconds = seconds_of(lambda: rb.loads(path))
        rb.extend(steps(64, 2, width=1 << 20))
        outcome = interrupting.after_seconds(lambda: getattr(rb, name)(path), share * seconds)
        values = [each.storage[:]["x"].numpy() for each in (tr.load(path), rb)]
        assert all(each.min() == each.max() for each in values), f"a mix after {outcome.where}"
        return [each[0, 0] for each in values] == [1, 2]

    assert any(map(stops_short, [0.4, 0.3, 0.2, 0.15, 0.1]))
