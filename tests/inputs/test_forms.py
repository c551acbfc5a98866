"""Every form of input stores the same rows, on its first write and on its planned later ones."""

import collections
import gc
import signal
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

import tensorreplay as tr
from benchmarks.forms import BATCH_FORMS, ROW_FORMS
from tests.helpers import assert_same, steps

STORAGES = {
    "tensor": tr.LazyTensorStorage,
    "memmap": tr.LazyMemmapStorage,
    "interleaved": lambda size, **more: tr.LazyTensorStorage(size, interleave=True, **more),
    "packed": lambda size, **more: tr.LazyTensorStorage(size, compress=["pixels"], **more),
    "shared": lambda size, **more: tr.LazyTensorStorage(size, shared_init=True, **more),
}
Pair = collections.namedtuple("Pair", ["left", "right"])


@tensorclass
class Step:
    x: torch.Tensor
    y: torch.Tensor


def twins(storage, size, *first, **options):
    """A buffer under test and a plain one, which a tidy write has given their schema."""
    made = [
        tr.TensorDictReplayBuffer(storage=kind(size, **options))
        for kind in (STORAGES[storage], tr.LazyTensorStorage)
    ]
    data = steps(*first)
    return [rb for rb in made if rb.extend(data) is not None]


def alike(data):
    """Steps for which one tensor can stand under two keys."""
    data["next", "done"] = data["next", "terminated"].clone()
    return data


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("form", ROW_FORMS)
def test_rows(form, storage):
    rb, plain = twins(storage, 5, 1)
    for row in alike(steps(12)).unbind(0):
        assert rb.add(ROW_FORMS[form](row.clone())) == plain.add(row)
        assert_same(rb[:], plain[:])
    assert rb.write_count == 13


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("form", BATCH_FORMS)
def test_batches_of_any_length(form, storage):
    rb, plain = twins(storage, 11, 1)
    for length in (1, 3, 3, 2, 7, 1, 30, 11, 4):
        data = alike(steps(length))
        assert torch.equal(rb.extend(BATCH_FORMS[form](data.clone())), plain.extend(data))
        assert_same(rb[:], plain[:])


@pytest.mark.parametrize("storage", ["tensor", "interleaved", "shared"])
@pytest.mark.parametrize(
    "form", ["tidy", "arrays", "float64", "float64_arrays", "strided", "lists"]
)
@pytest.mark.parametrize("lanes", [1, 3])
def test_lanes(form, storage, lanes):
    rb, written = twins(storage, 7 * lanes, lanes, 7, ndim=2)[0], []
    for length in (2, 2, 1, 5, 0, 3, 0, 9, 6):
        data = alike(steps(lanes, length or 1))
        written.append(data)
        given = BATCH_FORMS[form](data.clone() if length else data[:, 0].clone())
        (rb.extend if length else rb.add)(given)
    assert_same(rb[:], torch.cat(written, 1)[:, [28, 29, 23, 24, 25, 26, 27]])


def planned(row, **options):
    """A buffer that has seen the form of `row` often enough to have a plan for it."""
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3, **options))
    for _ in range(3):
        rb.add(row)
    return rb


@pytest.mark.parametrize(
    "dtype, good, bad",
    [
        (torch.float32, 0.5, 1e39),
        (torch.float32, 1, 2**24 + 1),
        (torch.float32, np.float64(2), np.float64(-1e300)),
        (torch.float32, np.ones(2), np.array([1, 1e39])),
        (torch.float32, np.ones(2), np.ones(3)),
        (torch.float32, np.ones(2), np.ones(1)),
        (torch.float32, np.ones(2), np.ones(2, complex)),
        (torch.float32, torch.ones(2).double(), torch.tensor([1, 1e39], dtype=torch.float64)),
        (torch.float32, np.ones(2, np.int64), np.array([1, 2**24 + 1])),
        (torch.uint8, 255, 256),
        (torch.uint8, np.int64(3), np.int64(-1)),
        (torch.uint8, np.ones(2, np.int64), np.array([1, 300])),
        (torch.int64, 1, 0.5),
        (torch.int64, 1, 2**63),
        (torch.int64, 1, 2**70),
        (torch.int64, 1, "1"),
        (torch.int64, 1, None),
        (torch.int64, 1, {"y": 1}),
        (torch.bool, True, 2),
    ],
    ids=str,
)
def test_a_plan_lets_nothing_through_that_the_full_check_refuses(dtype, good, bad):
    schema = {"first": 0, "x": torch.zeros(np.shape(good), dtype=dtype)}
    rb = planned({"first": 1, "x": good}, schema=schema)
    before = rb[:].clone()
    with pytest.raises(tr.SchemaError, match="'x'"):
        rb.add({"first": 2, "x": bad})
    assert_same(rb[:], before)
    assert rb.write_count == 3


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_leaves_of_unlike_lengths_are_refused(make):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(64))
    for _ in range(3):
        rb.extend({"x": make((4, 2)), "y": make(4)})
    for length in (1, 3, 5):
        with pytest.raises(tr.SchemaError, match="'y'"):
            rb.extend({"x": make((4, 2)), "y": make(length)})
    assert len(rb) == 12


@pytest.mark.parametrize(
    "value", [0.1, 1 / 3, float("inf"), float("nan"), 5, True, np.float32(0.1)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_number_is_rounded_only_by_its_column(value, dtype):
    rb = planned({"x": value}, schema={"x": dtype(0)})
    np.testing.assert_array_equal(rb["x"].numpy(), np.full(3, value, dtype), strict=True)


@pytest.mark.parametrize("code", [*"?bhilqBHILQefdFD", ">i4", ">f8"])
def test_every_dtype_that_torch_has(code):
    kind = np.dtype(code)
    top = np.iinfo(kind).max if kind.kind in "iu" else 1
    array = np.array([top, 0], kind)
    rb = planned({"array": array, "scalar": array[0]})
    assert rb["array"].tolist() == [[top, 0]] * 3 and rb["scalar"].tolist() == [top] * 3
    assert rb["array"].numpy().dtype == kind.newbyteorder("=")


@pytest.mark.parametrize("wrap", [dict, TensorDict])
def test_none_and_later_a_number(wrap):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(8))
    for value in (None, 3, 3, 2**60, 0.5, None):
        rb.add(wrap(x=0, info={"last": value}))
    assert [row["info", "last"] for row in rb[:]] == [None, 3, 3, 2**60, 0.5, None]


@pytest.mark.parametrize("view", [lambda leaf: leaf, torch.Tensor.numpy])
def test_a_row_may_be_a_live_view_of_the_slot_that_it_replaces(view):
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(1))
    rb.add({"a": torch.zeros(2), "b": torch.ones(2)})
    for turn in range(1, 6):
        rb.add({"a": view(rb[0]["b"]), "b": view(rb[0]["a"])})
        assert (rb["a"].sum(), rb["b"].sum()) == (2 * (turn % 2), 2 - 2 * (turn % 2))


def test_lists_tuples_and_nested_keys_in_a_tensordict_buffer():
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(9))
    for _ in range(3):
        rb.add({"o": (1, np.ones(2)), "v": [0.5, 1], ("next", "r"): 1.0, "task": "lift"})
        batch = {"v": [np.zeros(2), np.ones(2)], "next": {"r": [2, 3.5]}, "task": ["a", "b"]}
        rb.extend({"o": ([2, 3], np.zeros((2, 2))), **batch})
    rows = rb[6:]
    assert rows["o", "0"].tolist() == [1, 2, 3] and rows["next", "r"].tolist() == [1, 2, 3.5]
    assert rows["v"].tolist() == [[0.5, 1], [0, 0], [1, 1]] and rows["v"].dtype is torch.float32
    assert list(rows["task"]) == ["lift", "a", "b"]
    with pytest.raises(tr.SchemaError, match="strings"):
        rb.add({1: 2})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x, [y]),
        lambda x, y: {0: x, ("a", "b"): y},
        lambda x, y: collections.OrderedDict(x=x, y=y),
        Pair,
        lambda x, y: Step(torch.as_tensor(x), torch.as_tensor(y)),
    ],
)
def test_a_plain_buffer_keeps_its_containers(wrap):
    rb = tr.ReplayBuffer(storage=tr.LazyTensorStorage(4))
    for number in range(4):
        rb.add(wrap(np.full(2, number), -number))
    expected = wrap(torch.tensor([3, 3]), torch.tensor(-3))
    assert repr(rb[3]).replace("device=cpu, ", "") == repr(expected)
    assert torch.utils._pytree.tree_leaves(rb[:])[1].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"storage": tr.ListStorage(8)},
        lambda: {"storage": tr.LazyStackStorage(8)},
        lambda: {"writer": tr.TensorDictMaxValueWriter("rank")},
        lambda: {"transform": lambda batch: batch},
        lambda: {"rate_limiter": tr.RateLimiter(1)},
        lambda: {"views": [tr.NStep(1, 1.0)]},
        lambda: {"shared": True},
    ],
)
def test_dicts_with_other_parts_and_with_priorities(options):
    parts = {"storage": tr.LazyTensorStorage(8), **options()}
    rb = tr.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, **parts)
    for rank in range(3):
        rb.add({"rank": rank, "td_error": rank + 1.0, "next": {"reward": 0.0, "done": True}})
    after = {"reward": np.zeros(2), "done": np.ones(2, bool)}
    rb.extend({"rank": np.array([3, 4]), "td_error": np.array([4.0, 5]), "next": after})
    assert rb.sampler.priorities.tolist() == [1, 2, 3, 4, 5]
    sample = rb.sample(5)
    assert torch.equal(sample["rank"], sample["index"])


def test_plans_keep_no_storage_alive():
    gc.disable()
    try:
        rb = planned({"x": np.ones(2), "y": torch.ones(2).half(), "z": [1.0]})
        gone = weakref.ref(rb.storage.current_columns())
        del rb
        assert gone() is None
    finally:
        gc.enable()


def test_a_users_handler_of_ctrl_c_sees_no_half_written_row():
    rb, seen = planned({"x": 1}), []
    append = rb.storage.journal.append
    rb.storage.journal.append = lambda *given: (signal.raise_signal(signal.SIGINT), append(*given))
    old = signal.signal(signal.SIGINT, lambda *_: seen.append(rb.write_count))
    try:
        rb.add({"x": 2})
    finally:
        signal.signal(signal.SIGINT, old)
    assert seen == [4]


@pytest.mark.parametrize("dtype, base", [(torch.int64, 2**60), (torch.uint64, 2**63)])
def test_large_versions_are_compared_exactly(dtype, base):
    writer = tr.TensorDictRoundRobinWriter(track_generations=True)
    rb = tr.TensorDictReplayBuffer(storage=tr.LazyTensorStorage(3), writer=writer)
    index = rb.extend({"v": torch.tensor([base, base + 1, base + 2], dtype=dtype)})
    given = {"index": index, "generation": torch.zeros(3).long(), "patch": {}}
    result = rb.update_if_present(**given, version_key="v", version=base + 1)
    assert result.updated.tolist() == [True, True, False]


def test_lanes_without_a_key_that_others_had():
    storage = tr.LazyTensorStorage(18, ndim=2, schema={"x": 0, "y": [0, 0]}, defaults={"y": [1, 2]})
    rb, x = tr.TensorDictReplayBuffer(storage=storage), torch.arange(18).reshape(3, 6)
    indices = [rb.extend({"x": piece}) for piece in x.split(2, 1)]
    assert torch.equal(rb["x"], x) and rb["y"].tolist() == [[[1, 2]] * 6] * 3
    assert indices[-1].tolist() == [[time, lane] for time in (4, 5) for lane in range(3)]
    with pytest.raises(tr.SchemaError, match="'x' is missing"):
        rb.extend({"y": torch.zeros(3, 2, 2).long()})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("odd", ["to_sparse", "to_sparse_csr", "to_mkldnn", "nested"])
def test_a_plan_survives_a_tensor_without_strides(odd):
    rb, eye = planned({"x": torch.eye(2)}), torch.eye(2)
    value = torch.nested.nested_tensor(list(eye)) if odd == "nested" else getattr(eye, odd)()
    with pytest.raises(tr.SchemaError, match="dense tensors"):
        rb.add({"x": value})
