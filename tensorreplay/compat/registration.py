"""Make TorchRL's `isinstance` checks accept our samplers, writers and sample units.

Its trainers ask, for one, whether a sampler is a `SamplerWithoutReplacement`. We never import
TorchRL: the classes are registered now if it is loaded, or else right after someone loads it.
"""

from __future__ import annotations

import abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_THEIRS = "torchrl.data.replay_buffers"


def register_with_torchrl(ours: Mapping[str, Any]) -> None:
    """Register each class in `ours` with TorchRL's class of the same name, now or later."""
    if _THEIRS in sys.modules:
        _register(ours, sys.modules[_THEIRS])
    else:
        sys.meta_path.insert(0, _Watcher(ours))


def _register(ours: Mapping[str, Any], module: ModuleType) -> None:
    for name, theirs in list(vars(module).items()):
        if isinstance(theirs, abc.ABCMeta) and isinstance(ours.get(name), type):
            abc.ABCMeta.register(theirs, ours[name])


class _Watcher:
    """An import finder that lets the usual ones find TorchRL's module, and waits for it to run."""

    def __init__(self, ours: Mapping[str, Any]) -> None:
        self._ours, self._searching = ours, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _THEIRS or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._ours)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, ours: Mapping[str, Any]) -> None:
        self._loader, self._ours = loader, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(self._ours, module)
