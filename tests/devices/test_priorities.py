"""Priorities on a device: the same values as on the host, in few launches and without waits."""

import contextlib
import math
import pickle
import sys

import numpy as np
import pytest
import torch
from scipy import stats
from tensordict import TensorDict

import tensorreplay as tr
from tensorreplay import kernels
from tensorreplay.arena import CPU, ArraySpec, RandomStream, Role
from tensorreplay.kernels import contract, wide_tree


@pytest.fixture
def gpu(accelerator):
    """A device that can hold a tree."""
    if not accelerator.has_float64:
        pytest.skip("the tree is on the host")
    return accelerator.device


@pytest.fixture(params=["flat", "deep"])
def levels(request, monkeypatch):
    """With "deep", small trees take the ways of those with a hundred million rows."""
    if request.param == "deep":
        for name, value in {"TOP": 4, "WIDEST": 8, "WHOLE": 8, "PIECE": 1 << 12}.items():
            monkeypatch.setattr(wide_tree, name, value)


@pytest.fixture(params=["asked", "no float64"])
def host_tree(request, accelerator):
    """The sampler's arguments for a tree on the host, which serves rows on the device."""
    asked = request.param == "asked"
    with contextlib.nullcontext() if asked else accelerator.without_float64():
        yield {"device": "cpu"} if asked else {}


def tree_on(device, size, alpha=0.7):
    kind = kernels.tree_for(device)
    size, levels = kind.layout(size)
    shapes = (size, size, (3, levels[-1]), 1)
    arrays = [torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes]
    return kind(*arrays, np.array([alpha, 0.5, 0.0]).data)


def rows(count, device, leaves=1):
    return TensorDict({f"x{n}": torch.rand(count) for n in range(leaves)}, [count]).to(device)


def buffer(device, /, size=50, stored=None, leaves=1, **options):
    sampler = tr.PrioritizedSampler(size, **{"alpha": 0.7, "beta": 0.5, **options})
    storage = tr.LazyTensorStorage(size, device=device)
    rb = tr.TensorDictReplayBuffer(storage=storage, sampler=sampler)
    rb.extend(rows(stored or size, device, leaves))
    return rb


@pytest.mark.parametrize("size", [1, 9, 2500])
def test_the_tree_agrees_with_the_hosts_and_a_list(gpu, levels, size):
    ours, theirs = trees = tree_on(gpu, size), tree_on(CPU, size)
    rng, length = np.random.default_rng(size), size - size // 5
    writes, twin = torch.ones(size, dtype=torch.int64), [0.0] * size
    for count in (1, 700, 3, 40, 2, 40):
        slots = rng.integers(-2, size, count)
        slots[count // 2 :] = rng.choice(slots, count - count // 2)
        values, late = rng.choice([0, 1e-30, 0.5, 3, 1e30], count), rng.random(count) < 0.3
        marked, stale = rng.integers(length, size=(3, 2)), []
        for slot, value in zip(slots[~late], values[~late], strict=True):
            if 0 <= slot < length and twin[slot] >= 0:
                twin[slot] = value
        for tree in trees:
            given = (slots, values, late.astype(np.int64), writes, *marked)
            at, new, sampled, counts, barred, renewed, freed = (
                torch.as_tensor(each).to(tree.masses.device) for each in given
            )
            stale.append(int(tree.update(at, new, length, sys.maxsize, (sampled, counts))))
            assert tree.priorities[:size].tolist() == twin
            tree.bar(barred), tree.renew(renewed), tree.unbar(freed)
        twin = theirs.priorities[:size].tolist()
        assert stale == [((slots >= 0) & (late | (slots >= length))).sum()] * 2
        assert ours.priorities[:size].tolist() == twin
        assert ours.sums() == pytest.approx(theirs.sums(), rel=1e-12, abs=0)
        assert (ours.highest.item(), ours.default().item()) == (theirs.highest, theirs.default())
    sums = ours.nodes[0].clone()
    ours._repair(None)
    assert torch.equal(ours.nodes[0], sums)


@pytest.mark.parametrize("scale", [1e-300, 1.0, 1e280])
def test_draws_follow_the_masses(gpu, levels, scale):
    masses = (torch.arange(300) % 7).double() * scale
    masses[60:200], masses[5] = 0, scale * 1e-20
    tree = tree_on(gpu, 300, alpha=1)
    tree.update(torch.arange(300).to(gpu), masses.to(gpu), 300, 300)
    slots, weights = (each.cpu() for each in tree.draw(RandomStream(), 8000, torch.float64))
    counts, heavy = torch.bincount(slots, minlength=300), masses >= scale
    assert not counts[~heavy].any()
    assert stats.chisquare(counts[heavy], masses[heavy] / masses.sum() * 8000).pvalue > 1e-4
    torch.testing.assert_close(weights, (masses[slots] / masses[5]) ** -0.5)


def test_rounding_never_draws_a_row_without_mass(gpu, levels):
    """A fraction of the least float64 rounds to the whole of it, which is past the last child."""
    tree = tree_on(gpu, 300, alpha=1)
    least = torch.tensor([math.ulp(0)], dtype=torch.float64)
    tree.update(torch.tensor([77]).to(gpu), least.to(gpu), 300, 300)
    assert tree.draw(RandomStream(), 100, torch.float32)[0].tolist() == [77] * 100


@pytest.mark.parametrize(("size", "depth"), [(1, 1), (10**6, 1), (2**21 + 1, 2), (10**8, 2)])
def test_a_tree_has_few_levels_and_little_padding(size, depth):
    leaves, levels = wide_tree.WideTree.layout(size)
    assert size <= leaves < size + wide_tree.WIDEST and len(levels) == depth + 1
    assert wide_tree.WideTree.layout(leaves) == (leaves, levels)


@pytest.mark.parametrize("within", [False, True])
def test_a_step_takes_few_launches_and_no_wait(accelerator, gpu, within):
    rb = buffer(gpu, 10**6, 1000, leaves=11, max_priority_within_buffer=within)
    new, errors = rows(64, gpu, 11), torch.rand(256, device=gpu)
    for writes, most in [(True, math.inf), (False, 70), (True, 96)]:
        with accelerator.counting() as counts:
            if writes:
                rb.extend(new)
            rb.update_tensordict_priority(rb.sample(256).set("td_error", errors))
        assert most == math.inf or (counts.launches <= most and not counts.waits), counts
    rb.sampler.priority_index.check()


def test_removals_and_errors_from_the_host_do_not_wait(accelerator, gpu):
    rb = buffer(gpu)
    rb.remove(torch.arange(1, 50))
    rb.sample(4)
    with accelerator.counting() as counts:
        rb.extend(rows(1, "cpu").to(gpu, non_blocking=True))
        batch = rb.sample(4)
        rb.update_priority(batch, torch.ones(4))
        rb.update_priority([0, 1], [2.0, 3.0])
    assert not [wait for wait in counts.waited if "test_" not in wait], counts
    assert batch["index"].tolist() == [0] * 4 and rb.sampler.priorities[:2].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("slot", "value", "error"),
    [(1, bad, tr.PriorityError) for bad in (math.nan, math.inf, -1.0, 1e300)]
    + [(4, 1.0, IndexError)],
)
def test_a_refused_update_changes_nothing_and_is_raised_once(accelerator, gpu, slot, value, error):
    rb = buffer(gpu, 4, 3, alpha=1, eps=0)
    rb.update_priority([0, 1, 2], [1.0, 2.0, 3.0])
    slots, values = torch.tensor([0, slot]).to(gpu), torch.tensor([9, value], dtype=float).to(gpu)
    with accelerator.counting() as counts:
        rb.update_priority(slots, values)
    slots.zero_(), values.zero_()
    with pytest.raises(error, match="an earlier call failed"):
        rb.sampler.priorities.tolist()
    assert rb.sampler.priorities.tolist() == [1, 2, 3] and rb.sampler.default_priority == 3
    assert not counts.waits, counts


@pytest.mark.parametrize("options", [{"eps": 0}, {"alpha": 50}])
def test_a_draw_without_mass_is_reported(gpu, options):
    rb = buffer(gpu, 3, **options)
    rb.update_priority([0, 1, 2], 0.0)
    assert rb.sample(2)["index"].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="priority 0"):
        rb.sampler.priorities.tolist()


def trained(rb, device):
    drawn = []
    for _ in range(3):
        batch = rb.sample(16)
        rb.extend(rows(9, device))
        rb.update_priority(batch, (batch["index"] % 7).float())
        drawn += [batch["index"].tolist(), batch["priority_weight"].tolist()]
    return drawn, rb.sampler.priorities.tolist(), rb.dropped_updates


def test_a_run_resumes_exactly_and_loads_on_the_host(gpu, levels, tmp_path):
    rb = buffer(gpu, 70)
    trained(rb, gpu)
    rb.sampler.alpha = 0.9
    rb.dumps(tmp_path)
    again, on_host, copied = buffer(gpu, 70), buffer(CPU, 70), pickle.loads(pickle.dumps(rb))
    for other in (again, on_host):
        other.loads(tmp_path)
        assert other.sampler.priorities.tolist() == rb.sampler.priorities.tolist()
        assert other.dropped_updates == rb.dropped_updates > 0
    assert trained(again, gpu) == trained(rb, gpu) == trained(copied, gpu)


def test_a_pickle_with_the_hosts_levels_loads(gpu):
    rb = buffer(gpu, 100, 70)
    rb.update_priority(range(70), torch.arange(70.0).flip(0))
    index = rb.sampler.priority_index
    expected = index.sums()
    nodes = (2, contract.tree_levels(100)[-1])
    index._arena.allocate({"nodes": ArraySpec(nodes, torch.float64, Role.DERIVED, gpu)})
    loaded = pickle.loads(pickle.dumps(rb)).sampler.priority_index
    loaded.check()
    assert loaded.sums() == pytest.approx(expected)


ERRORS = {
    "float32": lambda errors: errors,
    "float16": lambda errors: errors.half(),
    "uint8": lambda errors: errors.byte(),
    "columns": lambda errors: torch.stack([errors, errors / 2], 1),
    "scalars": lambda errors: list(errors.bfloat16()),
}


@pytest.mark.parametrize("form", ERRORS)
def test_a_host_tree_takes_one_copy_each_way(accelerator, host_tree, form):
    rb = buffer(accelerator.device, **host_tree)
    rb.sample(8)
    rb.extend(rows(3, accelerator.device))
    with accelerator.counting() as there:
        batch = rb.sample(8)
    errors = ERRORS[form](batch["index"].float())
    with accelerator.counting() as back:
        rb.update_priority(batch, errors)
    assert (there.copies, there.waits, back.copies, back.waits) == (
        (1, int(accelerator.device.type == "mps"), 1, 1)
    ), (there, back)
    slots = batch["index"].cpu()
    assert rb.sampler.device == CPU and not there.pageable
    assert rb.sampler.priorities[slots].tolist() == slots.tolist()
    assert batch["index_generation"].tolist() == (slots < 3).tolist()


def test_a_device_tree_serves_rows_on_the_host(gpu):
    rb = buffer(CPU, eps=0, device=gpu)
    rb.update_priority(range(50), torch.arange(50) == 7)
    batch = rb.sample(3)
    rb.update_priority(batch, torch.full((3,), 5.0))
    assert batch["index"].is_cpu and batch["index"].tolist() == [7] * 3
    assert rb.sampler.priorities.device == gpu and rb.sampler.priorities.sum() == 5


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    "options", [{"mix": "priority"}, {"mix": "exact"}, {"sample_from_all": True}], ids=str
)
def test_an_ensemble_waits_once_to_write_back(accelerator, options, on_host):
    device, on_host = accelerator.device, on_host or not accelerator.has_float64
    with accelerator.without_float64() if on_host else contextlib.nullcontext():
        members = buffer(device), buffer(device)
        members[0].update_priority(0, 0.01)
        ensemble = tr.ReplayBufferEnsemble(*members, **options)
        ensemble.sample(8)
        members[1].update_priority(0, 1.0)
        with accelerator.counting() as drawing:
            batch = ensemble.sample(8)
        ids, slots = batch["index", "buffer_ids"], batch["index", "index"]
        errors = (ids * 100 + slots).float()
        batch["td_error"] = errors
        with accelerator.counting() as prioritizing:
            ensemble.update_tensordict_priority(batch)
        with accelerator.counting() as writing:
            ensemble.update(batch, {"x0": errors})
        if options.get("mix") == "priority":
            assert [member.sampler.default_priority for member in members] == [errors.max()] * 2
        for member, slot in zip(ids.flatten().tolist(), slots.flatten().tolist(), strict=True):
            found = members[member].sampler.priorities[slot], members[member][slot]["x0"]
            assert list(map(float, found)) == [member * 100 + slot] * 2
    if device.type != "mps":
        assert drawing.waits <= (not on_host), drawing
        assert prioritizing.waits == writing.waits == 1, (prioritizing, writing)


@pytest.mark.parametrize("reduction", ["median", 0.9])
@pytest.mark.parametrize("on_host", [False, True])
def test_agents_errors_are_reduced_as_on_the_host(accelerator, reduction, on_host):
    def priorities(device, errors):
        storage = tr.LazyTensorStorage(4, device=device)
        rb = tr.PolicyReplayBuffer(storage=storage, prioritized=True, reduction=reduction)
        rb.extend(rows(4, device))
        sample = TensorDict(index=torch.arange(4), td_error=errors, batch_size=[4])
        rb.update_tensordict_priority(sample.to(device))
        return rb.sampler.priorities.tolist()

    errors = torch.randn(4, 3)
    with accelerator.without_float64() if on_host else contextlib.nullcontext():
        assert priorities(accelerator.device, errors) == pytest.approx(priorities(CPU, errors))
        with pytest.raises(tr.PriorityError, match="inf"):
            priorities(accelerator.device, errors.index_fill(1, torch.tensor(0), math.inf))


def test_other_samplers_need_no_float64(accelerator):
    device = accelerator.device
    data = TensorDict(score=torch.rand(6), policy_version=torch.arange(6), batch_size=[6])
    staleness = tr.StalenessAwareSampler(staleness_weight_fn=lambda ages: ages.to(device).exp())
    with accelerator.without_float64():
        for sampler in (tr.SoftmaxSampler("score"), staleness):
            storage = tr.LazyTensorStorage(6, device=device)
            rb = tr.TensorDictReplayBuffer(storage=storage, sampler=sampler)
            rb.extend(data.to(device))
            batch = rb.sample(4)
            assert batch["policy_version"].tolist() == batch["index"].tolist()


def test_an_index_of_two_dimensions_reaches_a_host_tree_in_one_copy(accelerator, host_tree):
    storage = tr.LazyTensorStorage(20, device=accelerator.device, ndim=2)
    rb = tr.ReplayBuffer(storage=storage, sampler=tr.PrioritizedSampler(20, 1, 1, **host_tree))
    rb.extend(torch.full((2, 5), 3.0).to(accelerator.device))
    errors, info = rb.sample(1, return_info=True)
    with accelerator.counting() as counts:
        rb.update_priority(info, errors)
    assert counts.waits == 1 and rb.sampler.priorities.sum() == 12, counts
