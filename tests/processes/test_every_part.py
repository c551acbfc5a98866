"""Every public part, shared before its first write, behaves as it does in one process."""

import functools
import inspect
import itertools
import sys
import traceback

import pytest

import tensorreplay as tr
from tensorreplay.indexes.base import Index
from tests.processes import parts, workers
from tests.processes.parts import BUFFERS, REFUSED, SCRIPT, perform
from tests.processes.workers import FORK, SPAWN, is_whole, run

pytestmark = pytest.mark.filterwarnings("ignore:.*short flat batch")


def serve(buffers, pipe):
    for name, place in iter(pipe.recv, None):
        try:
            pipe.send(perform(buffers[name], place))
        except Exception:
            pipe.send(traceback.format_exc())


@functools.cache
def expected(name):
    """What the script gives on a private buffer."""
    rb = BUFFERS[name]()
    return [perform(rb, place) for place in range(len(SCRIPT))]


@pytest.fixture(scope="module", params=[FORK, SPAWN], ids=["fork", "spawn"])
def handed_over(request):
    buffers = {name: make().share() for name, make in BUFFERS.items()}
    ours, theirs = request.param.Pipe()
    child = request.param.Process(target=serve, args=(buffers, theirs), daemon=True)
    child.start()
    theirs.close()
    yield buffers, ours
    child.kill()
    child.join()


@pytest.mark.parametrize("name", BUFFERS)
def test_two_processes_in_turn_give_the_results_of_one(name, handed_over):
    buffers, child = handed_over
    for place, result in enumerate(expected(name)):
        if place % 2:
            found = perform(buffers[name], place)
        else:
            child.send((name, place))
            found = child.recv()
        assert found == result, f"call {place}, {SCRIPT[place].__name__}"


def lines_of_a_write(rb, rows):
    lines = itertools.count()
    sys.settrace(workers.on_each_line(lambda: next(lines)))
    try:
        rb.extend(rows)
    finally:
        sys.settrace(None)
    return next(lines)


@pytest.mark.parametrize("name", sorted(BUFFERS.keys() - {"ImmutableDatasetWriter"}))
def test_a_killed_writer_leaves_the_part_sound(name):
    rb = BUFFERS[name]().share()
    for place in range(12):
        perform(rb, place)
    shape = (2, 5) if rb.storage.ndim == 2 else (10,)
    lines = lines_of_a_write(rb, parts.steps(40, 10).reshape(shape))
    for turn, share in enumerate((0.6, 0.85), 5):
        rows = parts.steps(10 * turn, 10).reshape(shape)
        run(FORK, (workers.die_inside_write, rb, rows, int(lines * share)))
        for leaf in parts.leaves(rb):
            with leaf.storage.mutex:
                assert is_whole(leaf[:])
                assert len(leaf["serial"].unique()) == len(leaf.storage)
                for _, part in leaf._walk():
                    if isinstance(part, Index):
                        part.check()
    parts.write(rb, 7)
    assert parts.read(rb, 7).numel()


@pytest.mark.parametrize("name", REFUSED)
def test_a_storage_that_cannot_be_shared_says_so_and_stays_usable(name):
    member = parts.plain(REFUSED[name]())
    for rb in (member, parts.ensemble(parts.plain(), member)):
        with pytest.raises((TypeError, ValueError), match=r"cannot be shared.*RayReplayBuffer"):
            rb.share()
        assert not any(each.shared for each in (rb, *parts.leaves(rb)))
    assert member.can_sample(1) is False


def test_no_public_part_is_left_out():
    kinds = (tr.Sampler, tr.Writer, tr.Storage, tr.ReplayBufferEnsemble)
    public = {
        name
        for name in tr.__all__
        if inspect.isclass(cls := getattr(tr, name)) and issubclass(cls, kinds)
        if not inspect.isabstract(cls)
    }
    assert public <= {word for name in (*BUFFERS, *REFUSED) for word in name.split()}
