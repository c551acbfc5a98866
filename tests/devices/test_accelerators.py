"""The counts that other tests rely on are right, on the stand-in and on real hardware."""

import copy
import pickle

import pytest
import torch

from tests.devices.accelerators import Hardware

WAITING = {
    "item": lambda x, i: x[0].item(),
    "truth": lambda x, i: bool(x.any()),
    "list": lambda x, i: x.tolist(),
    "download": lambda x, i: x.cpu(),
    "upload": lambda x, i: torch.ones(3).to(x.device),
    "literal": lambda x, i: torch.tensor([1, 2], device=x.device),
    "nonzero": lambda x, i: x.nonzero(),
    "mask": lambda x, i: x[x > 2],
    "masked write": lambda x, i: x.index_put_((x > -1,), x + 1),
    "host index": lambda x, i: x[torch.tensor([1, 2])],
    "scalar index": lambda x, i: x[i[0]],
    "assigned number": lambda x, i: x.__setitem__(i, 1.0),
    "filled from a tensor": lambda x, i: x.masked_fill(x > 2, x[0]),
    "repeats": lambda x, i: i.repeat_interleave(i),
    "unique": lambda x, i: i.unique(),
    "stream": lambda x, i: torch.accelerator.current_stream().synchronize(),
}
FLOWING = {
    "arithmetic": lambda x, i: (2 - x * 3) % 4 // 2 + torch.tensor(2.0),
    "bits": lambda x, i: (i << 2 ^ 5) & 6 | i >> 1,
    "index": lambda x, i: x[i],
    "write": lambda x, i: x.index_put_((i,), x[:3].clone()),
    "filled slice": lambda x, i: x.__setitem__(slice(2), 1.0),
    "where": lambda x, i: torch.where(x > 2, x, 0.0),
    "search": lambda x, i: torch.searchsorted(x.cumsum(0), x),
    "sort": lambda x, i: (-x).sort().indices,
    "joined": lambda x, i: torch.cat([x, torch.arange(3, device=x.device)]),
    "scatter": lambda x, i: x.scatter_reduce(0, i, x[3:], "amax"),
    "sized repeats": lambda x, i: i.repeat_interleave(i, output_size=6),
}


@pytest.mark.parametrize("name", [*WAITING, *FLOWING])
def test_operations_give_the_hosts_values_and_wait_as_on_cuda(accelerator, name):
    operation = (WAITING | FLOWING)[name]
    host = torch.arange(6.0), torch.tensor([1, 3, 2])
    there = [tensor.to(accelerator.device) for tensor in host]
    with accelerator.counting() as counts:
        result = operation(*there)
    if name != "stream":
        torch.testing.assert_close((result, there), (operation(*host), host), check_device=False)
    if accelerator.device.type != "mps":
        assert bool(counts.waits) == (name in WAITING), counts
        assert all("test_accelerators.py" in place for place in counts.waited)


def test_views_are_free_and_copies_are_not_launches(accelerator):
    x = torch.zeros(4, 3, device=accelerator.device)
    with accelerator.counting() as counts:
        (x[1:].T.unsqueeze(0) + 1).exp().cpu()
    assert (counts.launches, counts.copies, counts.waits) == (2, 1, 1)


def test_dense_tensors_of_one_dtype_are_copied_in_one_launch(accelerator):
    sources = [torch.ones(size, device=accelerator.device) for size in (2, 3)]
    targets = list(map(torch.zeros_like, sources))
    with accelerator.counting() as counts:
        torch._foreach_copy_(targets, sources)
    assert counts.launches == 1 and torch.cat(targets).all()


def test_devices_do_not_mix(accelerator):
    x = torch.zeros(3, device=accelerator.device)
    for mixed in (
        lambda: x + torch.ones(3),
        lambda: torch.ones(3)[x.long()],
        lambda: torch.rand(3, device=x.device, generator=torch.Generator()),
        x.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mixed()


def test_tensors_are_pickled_copied_and_differentiated(accelerator):
    x = torch.arange(3.0, device=accelerator.device)
    for other in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert other.device == x.device and other.tolist() == [0, 1, 2]
    x.requires_grad_().square().sum().backward()
    assert x.grad.tolist() == [0, 2, 4]


def test_float64_can_be_refused(accelerator):
    x = torch.zeros(3, device=accelerator.device)
    with accelerator.without_float64():
        for wide in (x.double, lambda: torch.ones(1).double().to(x.device)):
            with pytest.raises(TypeError, match="float64"):
                wide()


@pytest.fixture
def standin(accelerator):
    if accelerator.real:
        pytest.skip("only the stand-in sees this")
    return accelerator


def test_uploads_that_are_not_safe_everywhere_are_noted(standin):
    pinned = torch.ones(3).pin_memory()
    with standin.counting() as counts:
        pinned.to(standin.device, non_blocking=True)
        torch.accelerator.current_stream().record_event().synchronize()
        pinned += 1
    assert not counts.pageable and not counts.races and counts.waits == 1
    with standin.counting() as counts:
        torch.ones(3).to(standin.device, non_blocking=True)
        pinned.to(standin.device, non_blocking=True)
        pinned += 1
    assert len(counts.pageable) == len(counts.races) == 1 and not counts.waits


@pytest.mark.parametrize("ordered", [False, True])
def test_streams_race_unless_one_waits_for_the_other(standin, ordered):
    side = torch.Stream(standin.device)
    with standin.counting() as counts:
        with side:
            x = torch.ones(3, device=standin.device)
        if ordered:
            torch.accelerator.current_stream().wait_stream(side)
        x + 1
    assert counts.streams == {side.stream_id: 1, 0: 1}
    assert bool(counts.races) != ordered and not counts.waits


def test_a_download_is_wrong_until_it_is_waited_for(standin):
    x = torch.arange(3, device=standin.device)
    with standin.counting():
        arriving = x.to("cpu", non_blocking=True)
        assert arriving.tolist() != [0, 1, 2]
        torch.accelerator.synchronize()
        assert arriving.tolist() == [0, 1, 2]


def test_the_stand_in_takes_a_gpus_liberties(standin):
    values = torch.tensor([1.0, 2.0], device=standin.device)
    twice = values.new_zeros(2, dtype=torch.int64)
    for write in (values.index_copy, values.scatter, lambda _, i, v: values.index_put((i,), v)):
        assert write(0, twice, values)[0] == 1
    masses = torch.rand(500) * (torch.rand(500) < 0.5)
    sums = masses.to(standin.device).cumsum(0).cpu()
    torch.testing.assert_close(sums, masses.cumsum(0))
    assert sums.diff()[masses[1:] == 0].any()
    with pytest.raises(SystemError, match="device-side assert"):
        values[twice + 2]


@pytest.mark.parametrize("name", ["arithmetic", "index", "search", "sort", "download", "upload"])
def test_hardware_is_counted_as_the_stand_in_is(standin, name):
    x, i = torch.arange(6.0, device=standin.device), torch.arange(3, device=standin.device)
    with standin.counting() as ours, Hardware(standin.device.type).counting() as its:
        (WAITING | FLOWING)[name](x, i)
    assert (its.launches, its.copies, its.waits) == (ours.launches, ours.copies, ours.waits)
