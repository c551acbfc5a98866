"""Members whose rows say where they came from: 100 * member + slot."""

import torch

from tests.helpers import buffer, rows


def member(position, size=5, make=buffer, extra=None, **options):
    rb = make(8, **options)
    leaves = {key: torch.zeros(size, *shape) for key, shape in (extra or {}).items()}
    rb.extend(rows(100 * position, 100 * position + size, **leaves))
    return rb


def members(count):
    return [member(position) for position in range(count)]


def assert_traceable(sample):
    """Assert that the metadata of a sample names the rows in it."""
    ids, index = sample["index", "buffer_ids"], sample["index", "index"]
    assert ids.dtype == index.dtype == torch.int64
    assert ids.shape == index.shape == sample.batch_size
    assert (ids == ids[:, :1]).all()
    assert torch.equal(sample["serial"], 100 * ids + index)
