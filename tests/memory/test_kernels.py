"""The compiled kernels of deduplication agree with their NumPy twins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorreplay.kernels import frames as portable
from tensorreplay.kernels.cpu import frames as compiled


@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 12),
    depth=st.integers(1, 4),
    size=st.sampled_from([1, 7, 64, 133]),
    paired=st.booleans(),
)
def test_frames_are_matched_alike(seed, count, depth, size, paired):
    random = np.random.default_rng(seed)
    kinds = np.zeros((3, size), np.uint8)
    kinds[1, random.integers(size)], kinds[2, -1] = 1, 2

    def frames(*shape):
        return kinds[random.integers(3, size=shape)]

    carried = depth - (not paired)
    stacks, afters, tails = frames(count, depth), frames(count, depth * paired), frames(2, carried)
    previous = np.array([random.integers(-3, row) for row in range(count)])
    ids = np.arange(2 * carried, dtype=np.int32).reshape(2, carried)
    table, flaws = compiled.match(stacks, afters, previous, tails, ids)
    expected = portable.match(stacks, afters, previous, tails, ids)
    assert np.array_equal(table, expected[0]) and np.array_equal(flaws, expected[1])
    written = np.concatenate([stacks, afters], 1).reshape(-1, size)
    for entry, frame in zip(table.ravel(), written, strict=True):
        assert np.array_equal(
            frame, written[entry] if entry >= 0 else tails.reshape(-1, size)[~entry]
        )


@pytest.mark.parametrize("kernels", [compiled, portable])
@pytest.mark.parametrize("width", [3, 40_000])
def test_blocks_move_across_segments_and_never_past_them(kernels, width):
    random = np.random.default_rng(0)
    segments = [np.zeros((count, width), np.uint8) for count in (1, 7, 4)]
    blocks, ids = kernels.Blocks(segments, width), random.permutation(12).astype(np.int32)
    data = random.integers(256, size=(12, width), dtype=np.uint8)
    blocks.write(ids, data)
    assert np.array_equal(np.concatenate(segments)[ids], data)
    for outside in (-1, 12):
        bad = np.array([0, outside], np.int32)
        with pytest.raises(IndexError):
            blocks.read(bad)
        with pytest.raises(IndexError):
            blocks.write(bad, data[:2] * 0)
    assert np.array_equal(blocks.read(ids), data)
