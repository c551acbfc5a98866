"""The changes of settings that a restarted shard has to make again."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorreplay.remote.wire import pack, unpack

Call = tuple[str, tuple[Any, ...], dict[str, Any]]
_NAMESPACE = b"tensorreplay"


class Edits(NamedTuple):
    """Method calls and attribute values, kept by Ray's head node under `key`."""

    key: str

    def read(self) -> tuple[list[Call], dict[str, Any]]:
        """Return the calls in order, and each attribute's last value."""
        return self._get("calls", []), self._get("values", {})

    def add_call(self, call: Call) -> None:
        self._put("calls", [*self._get("calls", []), call])

    def set_value(self, name: str, value: Any) -> None:
        self._put("values", {**self._get("values", {}), name: value})

    def forget_values(self, prefix: str = "") -> None:
        values = self._get("values", {})
        self._put("values", {name: values[name] for name in values if not name.startswith(prefix)})

    def delete(self) -> None:
        _store()._internal_kv_del(self.key, del_by_prefix=True, namespace=_NAMESPACE)

    def _get(self, kind: str, default: Any) -> Any:
        block = _store()._internal_kv_get(f"{self.key}/{kind}", namespace=_NAMESPACE)
        return default if block is None else unpack(block)

    def _put(self, kind: str, value: Any) -> None:
        _store()._internal_kv_put(f"{self.key}/{kind}", bytes(pack(value)), namespace=_NAMESPACE)


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv
