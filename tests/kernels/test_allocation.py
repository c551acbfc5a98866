"""Both ways to allocate a batch's leaves give ordinary tensors."""

import io

import pytest
import torch

from tensorreplay.kernels.cpu.rows import allocator, numpy_allocator

SHAPES = [(), (4,), (4, 0), (2, 3, 5), (4, 1)]
DTYPES = [torch.int64, torch.bool, torch.float32, torch.bfloat16, torch.complex64]


@pytest.mark.parametrize(
    "allocate",
    [allocator((), tuple(zip(SHAPES, DTYPES, strict=True))), numpy_allocator(SHAPES, DTYPES)],
)
def test_leaves_are_new_contiguous_and_of_the_right_form(allocate):
    with torch.device("meta"):
        first, second = allocate(), allocate()
    assert [(leaf.shape, leaf.dtype) for leaf in first] == list(zip(SHAPES, DTYPES, strict=True))
    assert all(leaf.is_cpu and leaf.is_contiguous() for leaf in first)
    assert len({leaf.data_ptr() for leaf in first + second if leaf.numel()}) == 8
    torch.save(first, io.BytesIO())
