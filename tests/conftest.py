"""Settings and fixtures for the whole suite."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.devices.accelerators import NAMES, accelerator_named
from tests.devices.child import OnTheStandIn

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


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        choices=NAMES,
        help="run the accelerator tests in this process on this device, not in a child on standin",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "accelerator: runs on the device that --accelerator names")
    config.addinivalue_line("markers", "slow: starts several programs, and runs with -m slow")


def pytest_itemcollected(item):
    if "accelerator" in getattr(item, "fixturenames", ()):
        item.add_marker("accelerator")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(session, config, items):
    """Without --accelerator, put one test in the place of all that need one."""
    chosen = [item for item in items if item.get_closest_marker("accelerator")]
    if chosen and not config.getoption("accelerator"):
        child = OnTheStandIn.from_parent(session, name="standin", nodeid="standin", tests=chosen)
        items[:] = [child, *(item for item in items if not item.get_closest_marker("accelerator"))]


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


@pytest.fixture(scope="session", autouse=True)
def _accelerator(pytestconfig):
    """Install the device before any test runs, as autograd counts devices only once."""
    name = pytestconfig.getoption("accelerator")
    return name and accelerator_named(name)


@pytest.fixture
def accelerator(_accelerator):
    """The device under test, with ways to count its work: see tests/devices/accelerators.py."""
    torch.manual_seed(0)
    return _accelerator


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.accelerator)])
def device(request):
    """The CPU, and then the accelerator."""
    if request.param == "accelerator":
        return request.getfixturevalue("accelerator").device
    return torch.device(request.param)
