"""A list storage's samples belong to the caller, unless `copy=False`."""

import pickle

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay.schema.batches import walk_leaves

ODD = {
    "tokens": lambda n: torch.arange(n),
    "trailing": lambda n: torch.rand(n, 2),
    "unlike widths": lambda n: torch.rand(2, n),
    "unlike ranks": lambda n: torch.rand(n, 2) if n else torch.rand(0),
    "unlike dtypes": lambda n: torch.ones(n, dtype=torch.float32 if n % 2 else torch.int64),
    "scalar": lambda n: torch.tensor(n),
    "strided": lambda n: torch.rand(2 * n)[::2],
    "sparse": lambda n: torch.eye(3)[: 1 + n % 3].to_sparse(),
    "nested": lambda n: TensorDict(x=torch.rand(n), text=f"row {n}"),
}


def rows_of(make, count=40):
    return [TensorDict(serial=torch.tensor([n]), value=make(n)) for n in range(count)]


def filled(rows, kind=tr.TensorDictReplayBuffer, storage=tr.LazyStackStorage, **options):
    rb = kind(storage=storage(len(rows), copy=options.pop("copy", True)), **options)
    for row in rows:
        rb.add(row)
    return rb


def tensors(row):
    leaves = (leaf for _, leaf in walk_leaves(row["value"]) if isinstance(leaf, torch.Tensor))
    return [leaf.to_dense() for leaf in leaves]


@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
def test_each_row_of_a_large_sample_is_a_copy_of_its_own(make):
    rb = filled(rows := rows_of(make))
    for _ in range(2):
        for row in rb.sample(100).tensordicts:
            for found, given in zip(tensors(row), tensors(rows[row["serial"]]), strict=True):
                assert found.dtype is given.dtype and torch.equal(found, given)
                found.add_(1)


def test_editing_one_row_keeps_the_graph_of_another():
    first, second = filled(rows_of(lambda n: torch.rand(n + 1))).sample(32).tensordicts[:2]
    weight = torch.ones((), requires_grad=True)
    loss = (first["value"] * weight).sum()
    second["value"].zero_()
    loss.backward()
    assert weight.grad == first["value"].sum()


@pytest.mark.parametrize("kind", [tr.ReplayBuffer, tr.TensorDictReplayBuffer])
def test_without_copies_tensors_are_shared_and_keys_are_not(kind, tmp_path):
    rows = rows_of(ODD["trailing"])
    rb = filled(
        rows, kind, copy=False, transform=lambda batch: batch.set("serial", -batch["serial"])
    )
    for row in rb.sample(100).tensordicts:
        assert row["value"] is rows[-row["serial"]]["value"]
    rb.set_at_("serial", torch.tensor([[7]]), torch.tensor([3]))
    assert [(set(row.keys()), row["serial"]) for row in rows[3:5]] == [
        ({"serial", "value"}, n) for n in (3, 4)
    ]
    filled(rows, kind, copy=False).dumps(tmp_path)
    loaded = tr.load(tmp_path)
    assert not loaded.storage.copies and not pickle.loads(pickle.dumps(loaded)).storage.copies


def test_without_copies_a_collate_function_gets_the_very_rows():
    rows = [{"x": torch.ones(n)} for n in range(4)]
    rb = filled(rows, tr.ReplayBuffer, tr.ListStorage, copy=False, collate_fn=list)
    assert rb[2] is rows[2] and all(row is rows[len(row["x"])] for row in rb.sample(9))


def test_a_pickled_sample_holds_each_row_once():
    sample = filled(rows_of(lambda n: torch.rand(1000))).sample(64)
    assert len(pickle.dumps(sample)) < 2 * 64 * 4000
