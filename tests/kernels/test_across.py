"""The kernel that reads from several sets of columns at once."""

import numpy as np
import pytest
import torch

from tensorreplay.kernels.cpu.across import Source, read_across

COLUMNS = [torch.arange(12.0).view(4, 3), 100 + torch.arange(9.0).view(3, 3)]


def read(choice, lengths=(4, 3)):
    out = torch.zeros(3, 3)
    sources = [Source([column]) for column in COLUMNS]
    ids, slots = read_across(choice, [7, 9], sources, [1, 2], lengths, [out], apart=False)
    return ids.tolist(), slots.tolist(), out


@pytest.mark.parametrize("choice", [np.array([3, 2, 0]), 0, 2**63 - 1], ids=str)
def test_rows_are_those_of_the_slots(choice):
    ids, slots, out = read(choice)
    assert ids == [7, 9, 9]
    assert torch.equal(out, torch.cat([COLUMNS[0][slots[:1]], COLUMNS[1][slots[1:]]]))


@pytest.mark.parametrize(
    ("choice", "lengths"),
    [(np.array([0, 0, 3]), (4, 3)), (np.array([-1, 0, 0]), (4, 3)), (5, (4, 0))],
    ids=str,
)
def test_nothing_is_read_out_of_bounds(choice, lengths):
    with pytest.raises(IndexError):
        read(choice, lengths)
