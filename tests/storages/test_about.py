"""A storage's facts go wherever its rows do."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
import torch

import tensorreplay as tr

FACTS = {"fps": 30, "stats": {"action": {"mean": [0.5, 1.0]}}}
STORAGES = [
    tr.LazyTensorStorage,
    tr.LazyMemmapStorage,
    tr.ListStorage,
    lambda size: tr.LazyTensorStorage(size, dtypes={"x": torch.float16}),
]


def filled(storage, facts=FACTS):
    rb = tr.TensorDictReplayBuffer(storage=storage)
    rb.storage.about = facts
    rb.extend({"x": torch.arange(4.0)})
    return rb


@pytest.mark.parametrize("storage", STORAGES)
def test_facts_follow_the_rows(storage, tmp_path):
    rb = filled(storage(4))
    rb.dumps(tmp_path)
    copies = [tr.load(tmp_path), tr.load(tmp_path, max_size=2), tr.load(tmp_path, mmap=True)]
    copies += [copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))]
    for size in (4, 9):
        copies += [filled(storage(size), {"old": 1}) for _ in range(2)]
        copies[-1].loads(tmp_path)
        copies[-2].load_state_dict(rb.state_dict())
    rb.resize(8)
    assert [each.storage.about for each in (rb, *copies)] == [FACTS] * 10


def test_facts_are_copies_of_plain_values():
    storage = filled(tr.LazyTensorStorage(4), {"a": np.float32(1), "b": torch.ones(2)}).storage
    storage.about["b"].clear()
    for bad in ({"a": object()}, [("a", 1)]):
        with pytest.raises(TypeError, match="about"):
            storage.about = bad
    assert storage.about == {"a": 1.0, "b": [1.0, 1.0]}


def test_facts_are_shared():
    rb = filled(tr.LazyTensorStorage(4)).share()

    def change():
        rb.storage.about |= {"fps": 5}

    process = multiprocessing.get_context("fork").Process(target=change)
    process.start()
    process.join()
    assert rb.storage.about == FACTS | {"fps": 5}
