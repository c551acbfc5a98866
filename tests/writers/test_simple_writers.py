"""The round-robin writers, and the one that refuses to write."""

import pytest
import torch

from tensorreplay import (
    ImmutableDatasetWriter,
    LazyTensorStorage,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    TensorStorage,
)
from tests.helpers import buffer, row, rows, serials


@pytest.mark.parametrize("writer", [RoundRobinWriter, TensorDictRoundRobinWriter])
def test_a_writer_can_be_called_directly(writer):
    rb = buffer(3, writer=writer())
    assert rb.writer.extend(rows(0, 2)).tolist() == [0, 1]
    assert rb.writer.add(row(2)) == 2
    assert rb.add(row(3)) == 0
    assert serials(rb) == [3, 1, 2]


def test_a_ring_of_one():
    rb = buffer(1, fill=3)
    assert rb.add(row(7)) == 0
    assert serials(rb.sample(2)) == [7, 7]


def test_a_plain_buffer_reports_generations_through_info():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), writer=RoundRobinWriter(track_generations=True))
    rb.extend(torch.arange(3))
    rb.extend(torch.arange(3, 6))
    sample, info = rb.sample(16, return_info=True)
    assert torch.equal(info["index_generation"], sample // 4)


def test_an_immutable_dataset_can_be_read_but_not_changed():
    rb = TensorDictReplayBuffer(storage=TensorStorage(rows(0, 3)), writer=ImmutableDatasetWriter())
    for change in (lambda: rb.add(row(9)), lambda: rb.extend(rows(9, 11)), rb.empty):
        with pytest.raises(RuntimeError):
            change()
    assert serials(rb) == [0, 1, 2]
    assert set(serials(rb.sample(64))) == {0, 1, 2}
