"""The schema of an environment's steps, from its Gymnasium spaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tensorreplay.errors import SchemaError
from tensorreplay.schema.tree import Path, show_key


class Space(Protocol):
    """One of Gymnasium's spaces, which need not be installed for this."""

    def sample(self) -> Any: ...


def schema_from_spaces(
    observation_space: Space, action_space: Space, **extra: Any
) -> dict[str, Any]:
    """Return an example step in the layout of TorchRL's collectors, for a storage's `schema`.

    Of a vector environment, pass the `single_` spaces. `extra` are examples of further keys.

    >>> import gymnasium
    >>> env = gymnasium.make("CartPole-v1")
    >>> schema = schema_from_spaces(env.observation_space, env.action_space, task="")
    >>> list(schema), schema["next"]["observation"].shape
    (['observation', 'action', 'next', 'task'], (4,))
    """
    flags = {name: np.zeros(1, np.bool_) for name in ("done", "terminated", "truncated")}
    return {
        "observation": example_of(observation_space, ("observation",)),
        "action": example_of(action_space, ("action",)),
        "next": {
            "observation": example_of(observation_space, ("next", "observation")),
            "reward": np.zeros(1, np.float32),
            **flags,
        },
        **extra,
    }


def example_of(space: Any, path: Path) -> Any:
    """Return zeros in the form of a space's values."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Text" in kinds:
        return ""
    if isinstance(getattr(space, "spaces", None), Mapping):
        return {key: example_of(each, (*path, key)) for key, each in space.spaces.items()}
    if "Tuple" in kinds:
        return tuple(example_of(each, (*path, str(at))) for at, each in enumerate(space.spaces))
    if getattr(space, "shape", None) is None or getattr(space, "dtype", None) is None:
        raise SchemaError(
            f"{show_key(path)}: {space!r} is no space of one fixed shape. Use a ListStorage."
        )
    return np.zeros(space.shape, space.dtype)
