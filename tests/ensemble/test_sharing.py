"""An ensemble that two processes use at once."""

import multiprocessing

import pytest

from tensorreplay import OfflineToOnlineReplayBuffer, ReplayBufferEnsemble
from tests.ensemble import workers
from tests.ensemble.members import counts_of
from tests.helpers import assert_priorities, buffer, prioritized

TIMEOUT = 300


def filled(member, count):
    rb = buffer(count)
    rb.extend(workers.rows_for(member, count))
    return rb


class Pair:
    """Shared ensembles, and another process that has them too."""

    def __init__(self, method):
        common = [filled(0, 50), filled(1, 50)]
        self.ensembles = {
            "routed": ReplayBufferEnsemble(
                prioritized(), prioritized(), mix="exact", routing_key="to", shared=True
            ),
            "epoch": ReplayBufferEnsemble(filled(0, 9), filled(1, 7), mix="epoch", shared=True),
            "forward": ReplayBufferEnsemble(*common, mix="exact", shared=True),
            "backward": ReplayBufferEnsemble(*common[::-1], sample_from_all=True, shared=True),
            "mixed": OfflineToOnlineReplayBuffer(filled(0, 4), online_capacity=4).share(),
            "watched": ReplayBufferEnsemble(
                filled(0, 3), filled(1, 3), mix="exact", count_draws=True, shared=True
            ),
        }
        self.ensembles["subset"] = self.ensembles["watched"].subset({0: [0, 1], 1: [0, 2]})
        context = multiprocessing.get_context(method)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=workers.serve, args=(self.ensembles, theirs))
        self._process.start()
        theirs.close()

    def start(self, name, job):
        self._connection.send((name, job))

    def result(self):
        assert self._connection.poll(TIMEOUT)
        return self._connection.recv()

    def there(self, name, job):
        self.start(name, job)
        return self.result()

    def close(self):
        self._process.kill()
        self._process.join()


@pytest.fixture(scope="module", params=["spawn", "fork"])
def pair(request):
    pair = Pair(request.param)
    yield pair
    pair.close()


def test_rows_priorities_weights_and_counters_cross_over(pair):
    rb = pair.ensembles["routed"]
    pair.there("routed", workers.write_and_update)
    assert_priorities(rb[0], [2, 3])
    assert_priorities(rb[1], [102, 103, 104])
    assert counts_of(rb.sample(8), 2) == [2, 6]
    rb.p = [1, 0]
    assert set(pair.there("routed", workers.draw)) <= {0, 1}
    assert [stats["rows_sampled"] for stats in rb.member_stats().values()] == [110, 106]


def test_both_draw_from_one_epoch(pair):
    drawn = pair.there("epoch", workers.draw) + workers.draw(pair.ensembles["epoch"])
    assert sorted(drawn) == [*range(9), *range(100, 107)]


def test_each_has_its_own_random_stream(pair):
    assert pair.there("forward", workers.draw) != workers.draw(pair.ensembles["forward"])


def test_ensembles_of_the_same_members_in_opposite_orders_do_not_deadlock(pair):
    pair.start("backward", workers.draw_often)
    assert workers.draw_often(pair.ensembles["forward"]) == pair.result() == 1600


def test_online_rows_and_annealing_reach_the_other_process(pair):
    rb = pair.ensembles["mixed"]
    assert max(pair.there("mixed", workers.draw)) < 100
    rb.extend(workers.rows_for(1, 2))
    rb.anneal(1, 2)
    assert [serial // 100 for serial in pair.there("mixed", workers.draw)] == [0] * 2 + [1] * 6


def test_removal_subsets_and_draw_counts_cross_over(pair):
    rb, subset = pair.ensembles["watched"], pair.ensembles["subset"]
    assert pair.there("watched", workers.remove_the_first_two_rows) == 2
    assert set(rb.sample(200)["serial"].tolist()) == {1, 2, 101, 102}
    assert pair.there("subset", workers.draw) == [1] * 4 + [102] * 4
    assert subset.shared
    assert subset[1].draw_counts().tolist() == [0, 0, 4]
    pair.there("watched", workers.draw)
    found = rb.diagnostics()
    assert (found["rows_sampled"], found["draws/mean"]) == (208, 52)
    assert rb[0].stats()["samples_returned"] == 104


def test_the_members_are_fixed(pair):
    with pytest.raises(RuntimeError, match="shared"):
        pair.ensembles["forward"].add_member(buffer())
