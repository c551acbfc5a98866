"""A small Ray for tests, which serves this machine only and is found by no other program."""

import contextlib
import ipaddress
import os
import pickle
import tempfile
import threading

import psutil
import pytest

ray = pytest.importorskip("ray")
OBJECT_STORE_BYTES = 80 * 2**20


@contextlib.contextmanager
def ray_folder():
    """Keep Ray's files, which include the address of the last cluster, in a folder of our own."""
    # Not under tmp_path: the paths of Ray's sockets may only be 107 bytes long.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield folder


def descendants():
    return set(psutil.Process().children(recursive=True))


def assert_loopback_only(processes):
    """Assert that these processes listen on, and are connected to, loopback addresses alone."""
    sockets = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline())
            sockets += process.net_connections("inet")
    assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) >= 3
    for socket in sockets:
        for end in filter(None, (socket.laddr, socket.raddr)):
            address = ipaddress.ip_address(end.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, socket


def in_actor(link, function):
    """Return what `function` makes of an actor's host."""
    return ray.get(link.actor.__ray_call__.remote(function), timeout=120)


def local_copy(link):
    """Return a copy of the buffer in an actor."""
    return pickle.loads(in_actor(link, lambda host: pickle.dumps(host.buffer)))


def process_of(link):
    return psutil.Process(in_actor(link, lambda host: os.getpid()))


@contextlib.contextmanager
def paused(process, seconds=None):
    """Stop an actor's process for a block, or for its first `seconds`."""
    timer = threading.Timer(seconds, process.resume)
    process.suspend()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        process.resume()


@contextlib.contextmanager
def impatient(rb, seconds):
    """Give a sharded buffer a timeout that would be too short for its start."""
    before, rb._fleet.timeout = rb._fleet.timeout, seconds
    try:
        yield
    finally:
        rb._fleet.timeout = before
