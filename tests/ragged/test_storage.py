"""Ragged keys in tensor storages, against plain lists of rows."""

import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tensorreplay as tr
from tensorreplay import SchemaError
from tensorreplay.kernels import run_gather, runs

ROWS = [[1, 2, 3], [], [4], [5, 6]]


def jag(rows, dtype=torch.int64):
    values = torch.tensor([value for row in rows for value in row], dtype=dtype)
    offsets = torch.tensor(np.cumsum([0, *map(len, rows)]))
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def listed(leaf):
    values, ends = leaf.values().tolist(), leaf.offsets().tolist()
    return [values[start:stop] for start, stop in itertools.pairwise(ends)]


def batch(rows, **others):
    return TensorDict(ids=jag(rows), batch_size=[len(rows)], **others)


def buffer(slots=8, room=100, kind=tr.TensorDictReplayBuffer, writer=None, sampler=None, **options):
    ragged = room if isinstance(room, dict) else {"ids": room}
    storage = tr.LazyTensorStorage(slots, ragged=ragged, **options)
    return kind(storage=storage, writer=writer, sampler=sampler)


def live(rb):
    """Return the rows that are not removed, by slot."""
    removed = rb.storage.journal.removed
    rows = enumerate(listed(rb.storage[:]["ids"]))
    return {slot: row for slot, row in rows if removed is None or not removed[slot]}


def tensors():
    return [torch.tensor(row, dtype=torch.int64) for row in ROWS]


def with_holes():
    values = torch.tensor([0, 1, 2, 3, 0, 0, 4, 0, 5, 6, 0])
    starts, lengths = torch.tensor([1, 5, 6, 8, 11]), torch.tensor([3, 0, 1, 2])
    return torch.nested.nested_tensor_from_jagged(values, starts, lengths)


FORMS = {
    "jagged": lambda: batch(ROWS),
    "holes": lambda: TensorDict(ids=with_holes(), batch_size=[4]),
    "dict of jagged": lambda: {"ids": jag(ROWS)},
    "dict of lists": lambda: {"ids": ROWS},
    "dict of tensors": lambda: {"ids": tensors()},
    "dict of arrays": lambda: {"ids": [np.array(row, np.int64) for row in ROWS]},
    "dicts": lambda: [{"ids": row} for row in ROWS],
    "tensordicts": lambda: [TensorDict(ids=row) for row in tensors()],
    "lazy stack": lambda: lazy_stack([TensorDict(ids=row) for row in tensors()]),
    "episodes": lambda: [TensorDict(ids=row, batch_size=[len(row)]) for row in tensors()],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("writer", [None, tr.ReservoirWriter])
def test_every_form_of_batch(form, writer):
    for kind in (tr.ReplayBuffer, tr.TensorDictReplayBuffer)[: 2 - (type(FORMS[form]()) is list)]:
        check_form(buffer(16, kind=kind, writer=writer and writer()), form)


def check_form(rb, form):
    for _ in range(3):  # The first makes the schema, and the second a plan.
        rb.extend(FORMS[form]())
    assert listed(rb[:]["ids"]) == ROWS * 3
    assert rb[:]["ids"].dtype is torch.int64
    assert rb[4]["ids"].tolist() == ROWS[0]
    assert listed(rb[torch.tensor([3, 1, 3])]["ids"]) == [ROWS[3], [], ROWS[3]]
    assert all(row in ROWS for row in listed(rb.sample(5)["ids"]))


def test_single_rows_dense_batches_and_casts():
    rb = buffer(16, {"ids": 100, ("a", "x"): 100})
    x = torch.ones(2, 3)
    for ids in (torch.tensor([1]), np.array([2, 3], np.int16), [4], [], torch.tensor([])):
        rb.add({"ids": ids, "a": {"x": x.double() if len(rb) else x}, "text": "t"})
    rb.extend({"ids": torch.tensor([[5, 6], [7, 8]]), "a": {"x": [[], []]}, "text": ["u", "v"]})
    assert listed(rb[:]["ids"]) == [[1], [2, 3], [4], [], [], [5, 6], [7, 8]]
    assert rb[:]["a", "x"].values().shape == (10, 3)
    assert rb[6]["a", "x"].shape == (0, 3)
    assert list(rb[5:]["text"]) == ["u", "v"]
    assert rb.storage.ragged == {("ids",): 100, ("a", "x"): 100}
    assert rb.storage.read_lengths(("ids",), np.array([1, 3])).tolist() == [2, 0]
    assert listed(rb.storage.read_column(("ids",), torch.tensor([1]))) == [[2, 3]]
    assert listed(rb["ids"]) == listed(rb[:]["ids"])


def test_bare_rows():
    rb = buffer(room={(): 20}, kind=tr.ReplayBuffer)
    rb.extend(jag(ROWS))
    rb.extend(tensors()[:2])
    rb.add([9])
    assert listed(rb[:]) == [*ROWS, *ROWS[:2], [9]]


def test_keys_of_like_lengths_combine_and_pad_to_the_longest():
    rb = buffer(room={"ids": 100, "mask": 100})
    rb.extend(batch(ROWS, mask=jag(ROWS, torch.bool)))
    with torch.inference_mode():
        assert listed(rb[:]["ids"] * 1) == ROWS
    for sample in (rb.sample(6), rb.sample(6, keys=["ids", "mask"]), rb[:]):
        assert listed(sample["ids"] * sample["mask"]) == listed(sample["ids"])
    assert torch.nested.to_padded_tensor(rb[:]["ids"], 0).shape == (4, 3)
    rb[:]["ids"].values().zero_()
    assert listed(rb[:]["ids"]) == ROWS
    assert listed(rb[2:2]["ids"]) == []


def test_beside_other_options(tmp_path):
    storage = tr.LazyMemmapStorage(
        4,
        scratch_dir=tmp_path,
        ragged={"ids": 9, "late": 9},
        dtypes={"ids": torch.int16, "late": torch.float16},
        compress="image",
        deduplicate="x",
    )
    rb = tr.TensorDictReplayBuffer(storage=storage)
    for start in (0, 4):
        x = torch.arange(start, start + 5.0)[:, None]
        rb.extend(batch(ROWS, image=torch.ones(4, 99), x=x[:-1], next={"x": x[1:]}))
    rb.set_at_("late", [[0.5], []], torch.tensor([1, 2]))
    assert listed(rb[:]["ids"]) == ROWS and rb[:]["ids"].dtype is torch.int64
    assert listed(rb[:]["late"]) == [[], [0.5], [], []] and rb[1]["late"].dtype is torch.float32
    assert rb[:]["next", "x"].flatten().tolist() == [5, 6, 7, 8]
    with pytest.raises(SchemaError, match="cannot hold"):
        rb.set_at_("ids", [2**20], 0)


def test_schema():
    schema = {"ids": torch.zeros(3, dtype=torch.int32), "ref": torch.zeros(0), "r": 0.0}
    rb = buffer(room={"ids": 20, "ref": 20}, schema=schema, defaults={"ref": []})
    rb.add({"ids": [], "r": 1})
    rb.extend({"ids": [[1], [2, 3]], "r": [1, 2]})
    rb.add({"ids": [4], "ref": [0.5], "r": 1})
    assert listed(rb[:]["ids"]) == [[], [1], [2, 3], [4]] and rb[0]["ids"].dtype is torch.int32
    assert listed(rb[:]["ref"]) == [[], [], [], [0.5]]


def test_a_key_that_comes_later():
    rb = buffer(room={"ids": 100, "ref": 5}, sampler=tr.PrioritizedSampler(8, 1, 1))
    rb.extend(batch(ROWS))
    rb.set_at_("ref", jag([[1], [2, 3]], torch.float32), torch.tensor([2, 0]))
    rb.extend(batch([[7]]))
    assert listed(rb[:]["ref"]) == [[2, 3], [], [1], [], []]
    rb.set_at_("ref", [4.0, 5.0, 6.0], 0)
    assert listed(rb[:]["ref"]) == [[4, 5, 6], [], [1], [], []]
    with pytest.raises(SchemaError, match="this update has 6 elements"):
        rb.set_at_("ref", torch.ones(2, 3), torch.tensor([3, 4]))
    rb.set_at_("ref", [7.0, 8.0, 9.0], 2)
    assert live(rb) == {1: [], 2: [4], 3: [5, 6], 4: [7]}
    rb.set_at_("ref", [1.0] * 5, 0)  # A removed row takes nobody's room.
    assert listed(rb.storage[:]["ref"]) == [[], [], [7, 8, 9], [], []]
    assert 0 not in rb.sample(100)["index"]


def test_update_brings_a_key():
    rb = buffer(room={"ids": 9, "ref": 9}, sampler=tr.SamplerWithoutReplacement())
    rb.extend(batch(ROWS))
    sample = rb.sample(4)
    assert rb.update(sample, {"ref": sample["ids"] * 2.0}).updated.all()
    rb.add({"ids": [7]})
    assert listed(rb[:]["ref"]) == [[2, 4, 6], [], [8], [10, 12], []]


def test_a_sample_written_back():
    rb = buffer(4, 6, sampler=tr.SamplerWithoutReplacement())
    rb.extend(batch(ROWS))
    sample = rb.sample(4)
    sample["ids"] = sample["ids"] * 2
    rb[sample["index"]] = sample
    assert live(rb) == {0: [2, 4, 6], 1: [], 2: [8], 3: [10, 12]}


def test_a_batch_larger_than_the_room_keeps_its_last_rows():
    rb = buffer(8, 5)
    rb.add({"ids": [9]})
    assert rb.extend(batch(ROWS)).tolist() == [1, 2, 3, 4]
    assert live(rb) == {2: [], 3: [4], 4: [5, 6]}
    assert listed(rb.storage[:2]["ids"]) == [[], []]
    assert set(rb.sample(100)["index"].tolist()) == {2, 3, 4}


def test_ranking_by_a_ragged_key():
    rb = buffer(2, writer=tr.TensorDictMaxValueWriter("ids"))
    rb.extend(batch(ROWS))
    rb.add(TensorDict(ids=torch.tensor([7])))
    assert sorted(live(rb).values()) == [[5, 6], [7]]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1] * 11], "a row has 11 elements"),
        ([[0.5]], "lose information"),
        ([[[1, 2]]], "expected shape"),
        ([[[1], [2, 3]]], "first dimension only"),
        (torch.tensor([1]), "needs a dimension"),
        ([["a"]], "list of numbers"),
        (jag([[1], [2]]), "expected"),
        (torch.nested.nested_tensor_from_jagged(torch.ones(1), torch.tensor([0, 5])), "offsets"),
    ],
    ids=range(8),
)
def test_a_refused_write_changes_nothing(ids, message):
    rb = buffer(4, 10)
    rb.extend(batch(ROWS, r=torch.zeros(4)))
    with pytest.raises(SchemaError, match=message):
        rb.extend({"r": torch.ones(1), "ids": ids})
    with pytest.raises(SchemaError, match="'ids' is missing"):
        rb.add({"r": 1.0})
    assert live(rb) == dict(enumerate(ROWS)) and not rb["r"].any() and rb.write_count == 4


def test_other_refusals():
    for options, message in [
        ({"ndim": 2}, "ndim=1"),
        ({"compress": "ids"}, "cannot be compressed"),
        ({"room": 0}, "room of key 'ids'"),
        ({"schema": {"x": 0}}, "not in the schema"),
    ]:
        with pytest.raises((ValueError, SchemaError), match=message):
            buffer(**options)
    rb = buffer()
    for ids, message in [([], "does not tell the dtype"), ([1] * 101, "room for only 100")]:
        with pytest.raises(SchemaError, match=message):
            rb.add({"ids": ids})
        assert not rb.storage.initialized
    with pytest.raises(SchemaError, match="ragged="):
        rb.extend(batch(ROWS, other=jag(ROWS)))
    rb.extend(batch(ROWS))
    with pytest.raises(SchemaError, match="one batch dimension"):
        rb[torch.zeros(2, 2, dtype=torch.int64)]


class Twin:
    """Rows by slot, oldest first."""

    def __init__(self, room, ring):
        self.room, self.ring, self.rows, self.length = room, ring, {}, 0

    def make_room(self, spared=()):
        while sum(map(len, self.rows.values())) > self.room:
            del self.rows[next(slot for slot in self.rows if slot not in spared)]

    def write(self, slots, rows):
        for slot, row in zip(slots, rows, strict=True):
            if slot >= 0:
                self.rows.pop(slot, None)
                self.rows[slot] = row
        self.make_room()
        for slot in range(self.length, max(slots) + 1):  # Of one batch, these count as the newest.
            self.length += 1
            if slot in self.rows and not self.ring:
                self.rows[slot] = self.rows.pop(slot)


@pytest.mark.parametrize("writer", ["ring", "top", "reservoir"])
@pytest.mark.parametrize(("room", "longest"), [(40, 8), (1500, 300), (900, 899)])
def test_against_a_twin(writer, room, longest):
    random, twin = np.random.default_rng(room), Twin(room, writer == "ring")
    writers = {"top": tr.TensorDictMaxValueWriter("r"), "reservoir": tr.ReservoirWriter()}
    rb = buffer(10, room, writer=writers.get(writer))

    def row():
        length = random.integers(longest + 1) * (random.random() < 0.9)
        return random.integers(1 << 40, size=length).tolist()

    for step in range(120):
        choice, slot = random.random(), int(random.choice([*twin.rows] or [-1]))
        if choice < 0.7 or slot < 0:
            rows = [row() for _ in range(random.choice([1, 1, 2, 3, 12]))]
            ranks = torch.tensor(random.random(len(rows)) + step / 50)
            twin.write(rb.extend(batch(rows, r=ranks)).tolist(), rows)
        elif choice < 0.9:
            twin.rows[slot] = row()
            rb.set_at_("ids", twin.rows[slot], slot)
            twin.make_room([slot])
        elif choice < 0.98:
            rb.remove(torch.tensor([slot]))
            del twin.rows[slot]
        else:
            rb.empty()
            twin.rows, twin.length = {}, 0
        assert live(rb) == twin.rows
        rb.storage.check_rows()
        if twin.rows and step % 10 == 0:
            assert set(rb.sample(20)["index"].tolist()) <= twin.rows.keys()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.uint32, torch.complex64])
def test_both_kernels_copy_the_same_runs(dtype):
    values = torch.arange(30).reshape(10, 3).remainder(7).to(dtype)
    spans = np.array([[28, 5], [3, 0], [0, 10], [9, 1]])
    expected = [values[(start + n) % 10].tolist() for start, count in spans for n in range(count)]
    for gather in (runs.gather, run_gather(values.device)):
        assert gather(values, spans).tolist() == expected
        assert gather(values[:0], spans[1:2]).shape == (0, 3)
