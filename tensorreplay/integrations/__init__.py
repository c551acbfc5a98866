"""Ways in from other libraries. `gymnasium` and `sb3` are imported on use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tensorreplay.integrations.steps import add_steps

__all__ = ["add_steps"]

if TYPE_CHECKING:
    from tensorreplay.integrations import gymnasium as gymnasium
    from tensorreplay.integrations import sb3 as sb3
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("gymnasium", "sb3"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
