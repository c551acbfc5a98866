"""The Numba and torch back ends, against each other and against plain indexing."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from tensorreplay import kernels
from tensorreplay.arena import CPU, RandomStream
from tensorreplay.errors import PriorityError
from tensorreplay.kernels import contract, cpu, portable
from tensorreplay.kernels.cpu.nodes import power

BACK_ENDS = [cpu.BACKEND, portable.BACKEND]
both = pytest.mark.parametrize("backend", BACK_ENDS, ids=["numba", "torch"])
CAPACITY = 11


def leaves(count, seed):
    generator = torch.Generator().manual_seed(seed)
    forms = [
        ((), torch.bool),
        ((), torch.float32),
        ((1,), torch.int64),
        ((3,), torch.bfloat16),
        ((0,), torch.float32),
        ((17,), torch.uint8),
        ((2, 8), torch.float64),
        ((300,), torch.complex64),
    ]
    return [
        torch.randint(2 if dtype is torch.bool else 99, (count, *shape), generator=generator).to(
            dtype
        )
        for shape, dtype in forms
    ]


def same(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@both
@given(st.lists(st.integers(0, CAPACITY - 1), min_size=1, max_size=40))
@example([2, 3, 4, 5, 9, 10, 0, 0, *range(CAPACITY), *range(CAPACITY), 7])  # Slices.
def test_gather(backend, slots):
    columns, slots = leaves(CAPACITY, 0), torch.tensor(slots)
    columns[6] = torch.cat([columns[6]] * 2, 1)[:, :2]  # Rows with gaps between them.
    mover = backend.RowMover(columns)
    out = mover.allocate((2, len(slots)))
    mover.gather_into(out, len(slots), slots, CAPACITY)
    assert same([leaf[1] for leaf in out], [column[slots] for column in columns])


@both
@given(st.integers(0, CAPACITY - 1), st.integers(1, 30))
def test_ring_writes_keep_the_last_rows(backend, start, count):
    columns, expected, rows = leaves(CAPACITY, 0), leaves(CAPACITY, 0), leaves(count, 1)
    backend.RowMover(columns).write_ring(start, count, rows)
    for column, leaf in zip(expected, rows, strict=True):
        for row in range(count):
            column[(start + row) % CAPACITY] = leaf[row]
    assert same(columns, expected)


@both
@given(st.permutations(range(CAPACITY)))
def test_a_scatter_may_read_the_columns_themselves(backend, order):
    columns = [torch.arange(CAPACITY), -torch.arange(CAPACITY)]
    backend.RowMover(columns).scatter(np.array(order), columns[::-1])
    assert columns[1][order].tolist() == list(range(CAPACITY))
    assert torch.equal(columns[0], -columns[1])


@both
def test_a_scatter_may_pick_its_rows(backend):
    columns, expected, given = leaves(CAPACITY, 0), leaves(CAPACITY, 0), leaves(5, 1)
    backend.RowMover(columns).scatter(np.array([2, 0]), given, np.array([4, 1]))
    for column, leaf in zip(expected, given, strict=True):
        column[2], column[0] = leaf[4], leaf[1]
    assert same(columns, expected)


@both
@pytest.mark.parametrize("slot", [-1, CAPACITY, 2**62, -(2**63)])
def test_no_slot_reaches_outside_the_columns(backend, slot):
    columns, slots = leaves(CAPACITY, 0), torch.tensor([0, slot])
    mover = backend.RowMover(columns)
    with pytest.raises(IndexError):
        mover.gather_into(mover.allocate((2,)), 0, slots, CAPACITY)
    with pytest.raises(IndexError):
        mover.scatter(slots.numpy(), leaves(2, 1))
    assert same(columns, leaves(CAPACITY, 0))


def tree(backend, size, alpha=0.7, eps=0.0):
    size = contract.padded(size)
    shapes = (size, size, (3, contract.tree_levels(size)[-1]))
    arrays = [torch.zeros(shape, dtype=torch.float64) for shape in shapes]
    return backend.PriorityTree(*arrays, torch.ones(1).double(), np.array([alpha, 0.5, eps]).data)


@given(st.integers(1, 600), st.data())
def test_trees_agree(size, data):
    trees = [tree(backend, size) for backend in BACK_ENDS]
    writes, length = torch.ones(size, dtype=torch.int64), data.draw(st.integers(1, size))
    entry = st.tuples(
        st.integers(-2, size - 1), st.sampled_from([0, 1e-8, 0.5, 3, 1e8]), st.booleans()
    )
    for batch in data.draw(st.lists(st.lists(entry, min_size=1, max_size=30), max_size=4)):
        slots, values, late = map(torch.tensor, zip(*batch, strict=True))
        stale = [
            int(each.update(slots, values.double(), length, size, (late.long(), writes)))
            for each in trees
        ]
        assert stale == [int(((slots >= 0) & (late | (slots >= length))).sum())] * 2
        if data.draw(st.booleans()):
            for each in trees:
                each.renew(torch.tensor([0, length - 1]))
    for name in ("priorities", "masses", "nodes", "highest"):
        torch.testing.assert_close(*(getattr(each, name) for each in trees), rtol=1e-12, atol=0)


@both
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1.0, 1e200])
def test_a_bad_priority_changes_nothing(backend, value):
    subject = tree(backend, 4, alpha=2)
    with pytest.raises(PriorityError):
        subject.update(torch.arange(2), torch.tensor([5, value], dtype=torch.float64), 4, 4)
    assert not subject.nodes.any() and subject.highest == 1


@both
def test_draws_follow_the_masses(backend):
    torch.manual_seed(0)
    subject, values = tree(backend, 100), (torch.arange(100) % 7).double()
    subject.update(torch.arange(100), values, 100, 100)
    slots, weights = subject.draw(RandomStream(), 50_000, torch.float64)
    counts, masses = torch.bincount(slots, minlength=100), values**0.7
    assert not counts[values == 0].any()
    expected = masses / masses.sum() * 50_000
    assert stats.chisquare(counts[values > 0], expected[values > 0]).pvalue > 1e-3
    torch.testing.assert_close(weights, masses[slots] ** -0.5)


@given(st.integers(0, 2**63 - 1), st.integers(1, 3000))
def test_shuffles_agree_and_are_permutations(seed, size):
    ours, theirs = (backend.shuffled(seed, size, 0, size, CPU) for backend in BACK_ENDS)
    assert torch.equal(ours, theirs)
    assert torch.equal(ours.sort().values, torch.arange(size))
    assert torch.equal(cpu.BACKEND.shuffled(seed, size, size // 2, size, CPU), ours[size // 2 :])


@pytest.mark.parametrize("size", [4, 70])
def test_neighbours_in_a_shuffle_are_independent(size):
    seeds = np.random.default_rng(0).integers(2**63, size=30_000).tolist()
    pairs = torch.stack([cpu.BACKEND.shuffled(seed, size, 0, 2, CPU) for seed in seeds])
    counts = torch.bincount(pairs[:, 0] * size + pairs[:, 1], minlength=size * size)
    assert stats.chisquare(counts[~torch.eye(size, dtype=torch.bool).flatten()]).pvalue > 1e-3


@given(st.integers(0, 20), st.integers(1, 20), st.integers(0, 100))
def test_journal_runs_agree(start, count, clock):
    results = []
    for backend in BACK_ENDS:
        arrays = [np.zeros(size, np.int64) for size in (40, 40, 7)]
        backend.mark_run(*arrays, start, start + count, clock)
        results.append([array.tolist() for array in arrays])
    assert results[0] == results[1]
    assert sum(results[0][0]) == count


@given(st.lists(st.floats(0, 1e300), min_size=1, max_size=20), st.floats(-3, 3))
def test_the_vectorized_power_matches_libm(bases, exponent):
    bases = np.array([*bases, 1.0, 0.7071, 0.7072, 1.4142, 1e-29, 1e29])
    out = np.empty_like(bases)
    power(out, bases, len(bases), exponent)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, bases**exponent, rtol=1e-13, atol=1e-300)
    assert out[-6] == 1


def test_a_long_gather_is_shared_among_threads():
    column = torch.randint(256, (7, 3 << 20), dtype=torch.uint8)
    mover, slots = kernels.row_mover([column], CPU), torch.tensor([6, 0, 3, 3, 5, 1, 2])
    out = mover.allocate((7,))
    torch.set_num_threads(3)
    try:
        mover.gather_into(out, 0, slots, 7)
        assert torch.equal(out[0], column[slots])
        with pytest.raises(IndexError, match="index 6 "):
            mover.gather_into(out, 0, slots.flip(0), 6)
    finally:
        torch.set_num_threads(1)
