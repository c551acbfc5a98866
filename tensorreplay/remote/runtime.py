"""Ray itself: joining one, starting one that serves this machine only, and its head's store."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import sys
import threading
import uuid
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tensorreplay.remote.wire import pack, unpack

_LOCAL_ENVIRONMENT = {
    # Despite its name, on every system this makes Ray's processes take the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # By default Ray's workers are nice, so busy processes would starve the actor they wait for.
    "RAY_worker_niceness": "0",
}
Call = tuple[str, tuple[Any, ...], dict[str, Any]]
_NAMESPACE = b"tensorreplay"
_lock = threading.RLock()
_owners = 0
_started = False
_forked = False


def import_ray() -> Any:
    """Return the `ray` module, or say how to get it."""
    try:
        import ray
    except ImportError as error:
        raise ImportError(
            "a buffer on Ray needs the ray package: pip install 'tensorreplay[ray]'"
        ) from error
    return ray


@contextlib.contextmanager
def local_only() -> Iterator[None]:
    """Make the Ray nodes that start inside listen on loopback and contact no other host.

    `ray.init` has no argument for either. It swaps a loopback `_node_ip_address` for a public
    one. And with the dashboard and usage statistics both off, it still starts the dashboard's
    process, which asks three cloud providers' metadata services where it is running.
    """
    import_ray()
    from ray._private import ray_constants
    from ray._private.node import Node

    with _lock:
        if not (hasattr(ray_constants, "ENABLE_RAY_CLUSTER") and hasattr(Node, "start_api_server")):
            raise RuntimeError(
                "this release of Ray cannot be kept to this machine: call ray.init() yourself first"
            )
        environment = {name: os.environ.get(name) for name in _LOCAL_ENVIRONMENT}
        before = ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server
        os.environ.update(_LOCAL_ENVIRONMENT)
        ray_constants.ENABLE_RAY_CLUSTER = False
        Node.start_api_server = _no_dashboard
        try:
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = before
            for name, value in environment.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _no_dashboard(node: Any, **options: Any) -> None:
    node._webui_url = None


def acquire(config: dict[str, Any] | None) -> None:
    """Make sure that Ray runs until the matching `release`. `config` is for `ray.init`."""
    global _owners, _started
    ray = import_ray()
    with _lock:
        refuse_forked()
        if not ray.is_initialized():
            _init(ray, dict(config or {}))
            _started = True
        _owners += 1


def release() -> None:
    """Leave a Ray that `acquire` joined or started, once no buffer needs it."""
    global _owners, _started
    with _lock:
        _owners -= 1
        if _started and not _owners:
            _started = False
            import_ray().shutdown()


def join(address: str) -> Any:
    """Return `ray`, connected to the cluster at `address` unless it is connected already."""
    ray = import_ray()
    refuse_forked()
    with _lock:
        if not ray.is_initialized():
            _init(ray, {"address": address, "log_to_driver": False, "logging_level": "warning"})
    return ray


def _init(ray: Any, config: dict[str, Any]) -> None:
    from ray._private.services import get_ray_address_from_environment

    address = config.get("address")
    if address in (None, "auto"):
        address = get_ray_address_from_environment(address, config.get("_temp_dir"))
    if address not in (None, "local"):
        with local_only() if _is_loopback(address.rpartition(":")[0]) else contextlib.nullcontext():
            ray.init(**{**config, "address": address})
        return
    config = local_config(config)
    with local_only():
        ray.init(**config)


def local_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `ray.init` for a new Ray, to be started inside `local_only`."""
    node = config.get("_node_ip_address")
    # Ray describes the TPUs that it has by asking Google's metadata service.
    resources = {"TPU": 0, **(config.get("resources") or {})}
    if config.get("include_dashboard") or resources["TPU"] or (node and not _is_loopback(node)):
        raise ValueError(
            "a Ray that tensorreplay starts serves this machine only, and has no dashboard: "
            "for include_dashboard, _node_ip_address or TPUs, call ray.init() yourself first"
        )
    return {**config, "address": "local", "include_dashboard": False, "resources": resources}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_forked() -> None:
    """Raise in the forked child of a process that was connected to Ray."""
    if _forked:
        raise RuntimeError("Ray does not survive a fork: start this process with 'spawn'")


def _note_fork() -> None:
    global _forked, _lock
    _lock = threading.RLock()
    worker = sys.modules.get("ray._private.worker")
    _forked = _forked or (worker is not None and worker.global_worker.connected)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def was_restarted() -> bool:
    """Tell whether this actor has taken the place of one that died."""
    with warnings.catch_warnings(action="ignore"):  # Ray warns of its own deprecated call.
        return bool(import_ray().get_runtime_context().was_current_actor_reconstructed)


class Edits(NamedTuple):
    """Method calls and attribute values, kept by Ray's head node under `key`.

    Each has an entry of its own, so that clients do not undo each other's.
    """

    key: str

    def new_call(self) -> str:
        """Return the name for a call, which sorts after those of all earlier ones."""
        return f"{len(self._names('calls')):09}-{uuid.uuid4().hex}"

    def calls(self, known: Collection[str]) -> Iterator[tuple[str, Call]]:
        """Yield in order the calls that are not `known`, with their names."""
        for name in self._names("calls"):
            if name not in known:
                yield name, unpack(self._get("calls", name))

    def add_call(self, name: str, call: Call) -> None:
        self._put("calls", name, call)

    def values(self) -> dict[str, Any]:
        """Return each attribute's last value."""
        blocks = {name: self._get("values", name) for name in self._names("values")}
        return {name: unpack(block) for name, block in blocks.items() if block is not None}

    def set_value(self, name: str, value: Any) -> None:
        self._put("values", name, value)

    def forget_values(self, prefix: str) -> None:
        self.delete(f"values/{prefix}")

    def delete(self, prefix: str = "") -> None:
        _store()._internal_kv_del(f"{self.key}/{prefix}", del_by_prefix=True, namespace=_NAMESPACE)

    def _names(self, kind: str) -> list[str]:
        prefix = f"{self.key}/{kind}/"
        keys = _store()._internal_kv_list(prefix, namespace=_NAMESPACE)
        return sorted(key.decode().removeprefix(prefix) for key in keys)

    def _get(self, kind: str, name: str) -> Any:
        return _store()._internal_kv_get(f"{self.key}/{kind}/{name}", namespace=_NAMESPACE)

    def _put(self, kind: str, name: str, value: Any) -> None:
        block = bytes(pack(value))
        _store()._internal_kv_put(f"{self.key}/{kind}/{name}", block, namespace=_NAMESPACE)


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv
