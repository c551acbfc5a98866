"""What `help` shows of the buffers on Ray, and how they refuse a typo. No Ray is started."""

import inspect

import pytest

import tensorreplay as tr


def test_each_method_has_the_arguments_of_a_buffers():
    for name, method in inspect.getmembers(tr.ReplayBuffer, inspect.isfunction):
        if name[0] != "_" and name not in ("as_remote", "split_episodes"):
            remote = inspect.signature(getattr(tr.RayReplayBuffer, name))
            assert list(remote.parameters) == list(inspect.signature(method).parameters), name


@pytest.mark.parametrize(
    ("kind", "args"), [(tr.RayReplayBuffer, ()), (tr.ShardedReplayBuffer, (2,))]
)
def test_a_mistyped_argument_is_named_at_once(kind, args):
    assert {"storage", "batch_size", "remote_config"} <= inspect.signature(kind).parameters.keys()
    with pytest.raises(TypeError, match=rf"{kind.__name__}\(\).*'batchsize'.*'batch_size'"):
        kind(*args, batchsize=4)
