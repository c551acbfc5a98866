"""Settings and fixtures for the whole suite."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

torch.set_num_threads(1)
os.environ.setdefault("TENSORREPLAY_PATIENCE", "0")  # Test the compiled kernels.

settings.register_profile(
    "quick",
    max_examples=50,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "slow: starts several programs, and runs with -m slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On Windows, skip the tests that share a buffer, fork or set an alarm."""
    try:
        return (yield)
    except (NotImplementedError, AttributeError) as error:
        posix = ("needs Linux or macOS", "module 'os' has no", "module 'signal' has no")
        if os.name != "posix" and any(words in str(error) for words in posix):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def _seed():
    """Give every test the same random stream, whatever ran before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
