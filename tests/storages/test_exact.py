"""Large integers, rare dtypes, sparse tensors and objects stay exact and the caller's own."""

import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tensorreplay as tr
from tensorreplay.checkpoint.decoding import Decoder, Trust
from tensorreplay.checkpoint.encoding import Encoder
from tensorreplay.ensemble import dense
from tensorreplay.episodes.predicates import filter_trajectories, traj

BASES = [(2**60, torch.int64), (-(2**62), torch.int64), (2**64 - 4096, torch.uint64)]
every_base = pytest.mark.parametrize(("base", "dtype"), BASES)
DTYPES = ["?", "i1", "u1", "i2", "u2", "u4", "u8", "f2", "f8", "complex64", "complex128"]


def buffer(size=8, storage=tr.LazyTensorStorage, **parts):
    return tr.TensorDictReplayBuffer(storage=storage(size), **parts)


def rows(dtype=torch.int64, **columns):
    tensors = {key: torch.tensor(values, dtype=dtype) for key, values in columns.items()}
    return TensorDict(tensors, batch_size=[len(next(iter(columns.values())))])


@every_base
@pytest.mark.parametrize("storage", [tr.LazyTensorStorage, tr.LazyStackStorage])
@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "median"])
def test_top_k_ranks_large_integers(base, dtype, storage, reduction):
    rb = buffer(40, storage, writer=tr.TensorDictMaxValueWriter("rank", reduction))
    ranks = random.Random(0).sample(range(base, base + 600), 120)
    for start in range(0, 120, 6):
        rb.extend(rows(dtype, rank=[[rank, rank + 1] for rank in ranks[start : start + 6]]))
    assert sorted(rb[:]["rank"][:, 0].tolist()) == sorted(ranks)[-40:]
    rb.writer._scores.check()
    rb.resize(3)
    assert sorted(rb[:]["rank"][:, 0].tolist()) == sorted(ranks)[-3:]


def test_a_small_rank_evicts_the_lowest_of_large_negative_ones():
    rb = buffer(2, writer=tr.TensorDictMaxValueWriter("rank"))
    rb.extend(rows(rank=[-(2**60), -(2**60) - 1]))
    assert rb.extend(rows(rank=[0])).tolist() == [1]


def test_masked_steps_do_not_count_in_a_large_rank():
    rb = buffer(1, writer=tr.TensorDictMaxValueWriter("rank", mask_key="mask"))
    rb.extend(rows(rank=[[2**60, 9], [2**60, 1], [2**61, 0]], mask=[[1, 0], [1, 1], [0, 0]]))
    assert rb[0]["rank"].tolist() == [2**60, 1]


@every_base
def test_diversity_tells_large_states_and_ranks_apart(base, dtype):
    rb = buffer(writer=tr.DiversityWriter("rank", "state", replace_neighbours=True))
    rb.extend(rows(dtype, rank=[base, base], state=[base, base + 1]))
    assert rb.extend(rows(dtype, rank=[base + 1, base], state=[base, base + 1])).tolist() == [0, -1]


@every_base
def test_softmax_of_large_integers(base, dtype):
    rb = buffer(3, sampler=tr.SoftmaxSampler("score"))
    for first in (base, 5, base + 1000):
        rb.extend(rows(dtype, score=[first, first + 1, first + 2]))
        assert torch.allclose(rb.sampler.probabilities, torch.arange(3.0).double().softmax(0))
        rb.sampler._scores.check()


def test_staleness_groups_and_episodes_of_large_integers():
    base = 2**60
    rb = buffer(sampler=tr.StalenessAwareSampler(max_staleness=1))
    rb.extend(rows(policy_version=[base, base + 1, base + 2]))
    rb.sampler.consumer_version = base + 2
    assert sorted(rb.sample(2)["staleness"].tolist()) == [0, 1]
    for strategy, wanted in (("reward", {0, 2}), ("variance", {0, 1})):
        options = {"group_key": "id", "reward_key": "r", "strategy": strategy}
        rb = buffer(sampler=tr.PromptGroupSampler(num_groups=1, **options))
        rb.extend(rows(id=[base] * 4, r=[base + 3, base, base + 2, base + 1]))
        assert set(rb.sample(2)["index"].tolist()) == wanted


@every_base
def test_episode_ids_and_predicates(base, dtype):
    steps = rows(dtype, episode=[base, base, base + 1, base + 1], t=[base + n for n in range(4)])
    rb = buffer(sampler=tr.SliceSampler(slice_len=2, traj_key="episode"))
    rb.extend(steps)
    assert set(rb.sample(64)["index"][::2].flatten().tolist()) == {0, 2}
    tests = [traj.t.max() > base + 1, traj.t.min() == base + 2, traj.t.mean() > base + 2]
    tests += [traj.t.sum() == 2 * base + 5, (traj.t > base + 2).any(), traj.t.last() != base + 1]
    for test in (*tests, (traj.t > float(base)).all()):
        for found in (rb.query(test), filter_trajectories(steps, test)):
            assert [each.episode.tolist() for each in found] == [[base + 1] * 2], test


def test_padding_is_exact():
    assert dense.fitted(("x",), 2**64 - 1, torch.uint64, (1,)).tolist() == [2**64 - 1]
    for fill, dtype in ((-1, torch.uint64), (2**63, torch.int64)):
        with pytest.raises(tr.SchemaError):
            dense.fitted(("x",), fill, dtype, ())
    joined = dense.join([rows(torch.uint64, x=[2**64 - 1]), rows(torch.uint8, x=[1])], "union")
    assert joined["x"].tolist() == [2**64 - 1, 1]


def test_a_list_storage_does_not_round_integers_to_stack_them():
    for numbers in ([2**63 + 1, -1], [0.5, 2**53 + 1], [2**63, 2**63 + 1]):
        rb = tr.ReplayBuffer(storage=tr.ListStorage(2))
        rb.extend(numbers)
        found = rb[:]
        assert (found.tolist() if torch.is_tensor(found) else found) == numbers


def extreme(name):
    if np.dtype(name).kind in "iu":
        return np.array([np.iinfo(name).max - n for n in range(8)], name)
    return (np.arange(8) * (1 + 2j if "complex" in name else 0.25)).astype(name)


def stepped(values):
    done = torch.arange(8)[:, None] % 4 == 3
    after = {"x": values, "reward": torch.ones(8, 1), "done": done, "terminated": done}
    return TensorDict(x=values, n=torch.arange(8), next=after, batch_size=[8])


def assert_exact(batch, values):
    assert batch["x"].dtype is values.dtype
    assert batch["x"].flatten().tolist() == [values[n].item() for n in batch["n"].flatten()]


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_by_every_route(name, tmp_path):
    values = torch.from_numpy(extreme(name))
    buffers = [
        buffer(storage=tr.LazyMemmapStorage),
        buffer(storage=tr.ListStorage),
        buffer(storage=tr.LazyStackStorage),
        buffer(storage=tr.CompressedListStorage),
        buffer(storage=lambda size: tr.LazyTensorStorage(size, compress="x")),
        buffer(shared=True),
        buffer(sampler=tr.SliceSampler(slice_len=2)),
        buffer(sampler=tr.SliceSampler(slice_len=6, strict_length=False, pad_output=True)),
        buffer(writer=tr.TensorDictMaxValueWriter("n")),
        buffer(views=[tr.NStep(2, 0.5)]),
        buffer(sample_unit=tr.Sequence(2)),
        buffer(),
    ]
    for rb in buffers:
        rb.extend(stepped(values))
        rb.dumps(tmp_path)
        for each in (rb, tr.load(tmp_path)):
            batch = each.sample(12)
            assert_exact(
                batch[batch["collector", "mask"]] if "collector" in batch else batch, values
            )
            assert_exact(each[torch.tensor([3, 1])], values)
    rb["x"] = values
    rb.resize(9)
    other = buffer()
    other.extend(stepped(values).set("extra", values))
    for members in ((rb, buffers[0]), (rb, other)):
        assert_exact(tr.ReplayBufferEnsemble(*members, sample_from_all=True).sample(8), values)


def sparse_tensors():
    dense = torch.eye(4).roll(1, 0)
    yield torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (3,), check_invariants=True)
    yield from (dense.to_sparse(), dense.to_sparse(1), torch.zeros(2, 2).to_sparse())
    yield from (dense.to_sparse_csr(), dense.to_sparse_csc(), dense.expand(2, 4, 4).to_sparse_csr())
    yield from (dense.to_sparse_bsr((2, 2)), dense.bfloat16().to_sparse_bsc((2, 2)))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("storage", [tr.ListStorage, tr.LazyStackStorage, tr.CompressedListStorage])
def test_sparse_tensors_save_without_pickle(storage, tmp_path):
    rb, given = buffer(16, storage), list(sparse_tensors())
    for tensor in given:
        rb.add(TensorDict(edges=tensor))
    rb.dumps(tmp_path)
    loaded = tr.load(tmp_path)
    assert loaded.storage.nbytes > 0
    for slot, tensor in enumerate(given):
        found = loaded[slot]["edges"]
        assert found.layout is tensor.layout and torch.equal(found.to_dense(), tensor.to_dense())
        assert not tensor.is_sparse or found.is_coalesced() == tensor.is_coalesced()
    assert len(loaded.sample(20)) == 20


def test_sparse_indices_out_of_range_are_refused():
    encode = Encoder()
    node = encode(torch.eye(3).to_sparse())
    node["sparse"][1] = [2, 2]
    with pytest.raises(RuntimeError, match="size"):
        Decoder(np.frombuffer(encode.heap, np.uint8), Trust({}))(node)


@pytest.mark.parametrize("storage", [tr.ListStorage, tr.LazyStackStorage, tr.CompressedListStorage])
@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_objects_in_list_rows_are_copied_in_and_out(storage, lazily, ragged):
    rb, infos = buffer(storage=storage), [{"seen": [0]}, {"seen": [0]}]
    given = [
        TensorDict(x=torch.zeros(1 + n * ragged)).set_non_tensor(("env", "info"), info)
        for n, info in enumerate(infos)
    ]
    if lazily:
        rb.extend(lazy_stack(given))
    else:
        list(map(rb.add, given))
    infos[0]["seen"].append(1)
    for row in rb.sample(16).unbind(0):
        assert row["env", "info"] == {"seen": [0]}
        row["env", "info"]["seen"].append(2)
    assert [rb[slot]["env", "info"] for slot in range(2)] == [{"seen": [0]}] * 2
