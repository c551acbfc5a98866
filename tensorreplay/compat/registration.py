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

THEIRS = "torchrl.data.replay_buffers"
_ours: dict[str, type] = {}


def register_with_torchrl(ours: Mapping[str, Any]) -> None:
    """Register each class in `ours` with TorchRL's class of the same name, now or later."""
    _ours.update({name: kind for name, kind in ours.items() if isinstance(kind, type)})
    if THEIRS in sys.modules:
        _register(sys.modules[THEIRS])
    else:
        sys.meta_path.insert(0, _Watcher())


def twin_of(theirs: type) -> type | None:
    """Return our class for one of TorchRL's replay classes, or None for any other."""
    return _ours.get(theirs.__name__) if theirs.__module__.startswith(THEIRS) else None


def _register(module: ModuleType) -> None:
    for theirs in list(vars(module).values()):
        ours = twin_of(theirs) if isinstance(theirs, abc.ABCMeta) else None
        if ours is not None:
            abc.ABCMeta.register(theirs, ours)
    # Its trainer anneals only an instance of this plain class, all of whose methods ours replaces.
    plain = getattr(module, "OfflineToOnlineReplayBuffer", None)
    if plain is not None and not issubclass(twin := _ours[plain.__name__], plain):
        twin.__bases__ += (plain,)


class _Watcher:
    """An import finder that lets the usual ones find TorchRL's module, and waits for it to run."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != THEIRS or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
