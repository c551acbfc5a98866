"""Let every part be made from a Hydra config, which has lists where code has tuples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorreplay.arena import Part


def accept_configs(public: Mapping[str, Any]) -> None:
    """Make the constructors of the parts in `public` take a config's values as plain ones."""
    parts = [kind for kind in public.values() if isinstance(kind, type) and issubclass(kind, Part)]
    for kind in {base for part in parts for base in part.__mro__ if issubclass(base, Part)}:
        if "__init__" in vars(kind):
            kind.__init__ = _with_plain_arguments(kind.__init__)  # type: ignore[method-assign]


def _with_plain_arguments(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init, (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"))
    def construct(self: Part, *args: Any, **kwargs: Any) -> None:
        self._arguments = _plain_arguments(*self._arguments)  # Checkpoints save these.
        args, kwargs = _plain_arguments(args, kwargs)
        init(self, *args, **kwargs)

    return construct


def _plain_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kwargs = {name: _plain(value) for name, value in kwargs.items()}
    for name, value in kwargs.items():
        if name.endswith("_key"):
            kwargs[name] = _key(value)
        elif name.endswith("_keys") and isinstance(value, list):
            kwargs[name] = list(map(_key, value))
    return tuple(map(_plain, args)), kwargs


def _plain(value: Any) -> Any:
    if type(value).__module__.startswith("omegaconf."):
        if isinstance(value, Mapping):
            return {name: _plain(entry) for name, entry in value.items()}
        if isinstance(value, Sequence):
            return list(map(_plain, value))
    return value


def _key(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
