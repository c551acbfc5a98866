"""Each private route of torch and tensordict, against its public fallback."""

import pytest
import tensordict
import torch
from packaging.version import Version
from tensordict import TensorDict

from tensorreplay.schema import private_api as api


def test_tensordicts_are_the_same_either_way():
    made = [
        make({"x": torch.ones(2, 3)}, torch.Size([2, 3]), torch.device("cpu"), [None, "time"])
        for make in (api.make_tensordict, api.public_tensordict)
    ]
    assert vars(made[0]).keys() == vars(made[1]).keys()
    assert made[0].names == made[1].names and (made[0] == made[1]).all()
    assert api.entries(made[0]) == api.public_entries(made[0])


def test_lazy_stacks_are_the_same_either_way():
    parts = [TensorDict(x=torch.ones(2, width), batch_size=[2]) for width in (1, 3)]
    for stack in api.lazy_stack(parts), api.public_lazy_stack(parts):
        assert stack.batch_size == (2, 2) and stack[1] is parts[1]


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_non_tensor_stacks_are_the_same_either_way(device):
    is_recent = Version(tensordict.__version__) >= Version("0.15")
    assert api.non_tensor_stack is api.private_non_tensor_stack or not is_recent
    values = ["a", None, [1, 2]]
    for make in (api.non_tensor_stack, api.public_non_tensor_stack):
        stack = make(values, device)
        assert (stack.tolist(), stack.batch_size, stack.device) == (values, (3,), device)
        assert torch.cat([stack[1:], stack.clone()]).tolist() == values[1:] + values
        for read in (api.non_tensor_values, api.public_non_tensor_values):
            assert read(stack.tensordicts) == values


@pytest.mark.filterwarnings("ignore:.*(prototype|beta) sta")
@pytest.mark.parametrize("make", [api.make_guard, api.public_guard])
def test_guards_pass_only_leaves_that_lie_the_same_in_memory(make):
    leaf = torch.ones(2, 2, dtype=torch.complex64)
    guard = make([leaf])
    assert guard([leaf * 2])
    others = [
        leaf.T,
        leaf[:1],
        leaf.conj(),
        leaf.real,
        leaf.to("meta"),
        leaf.to_sparse(),
        leaf.to_sparse_csr(),
        torch.nested.nested_tensor(list(leaf)),
        TensorDict(batch_size=[2, 2]),
        "text",
    ]
    assert not any(guard([other]) for other in others)
