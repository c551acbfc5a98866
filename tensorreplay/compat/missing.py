"""Errors for the names in `torchrl.data` that are not replay buffers."""

from __future__ import annotations

_SPECS = frozenset(
    {
        "Binary",
        "Bounded",
        "BoundedContinuous",
        "BoundedDiscrete",
        "Categorical",
        "Choice",
        "Composite",
        "MultiCategorical",
        "MultiOneHot",
        "NonTensor",
        "OneHot",
        "Stacked",
        "StackedComposite",
        "Unbounded",
        "UnboundedContinuous",
        "UnboundedDiscrete",
    }
)


def explain_missing(module: str, name: str) -> Exception:
    """Return the error for an attribute that `module` lacks."""
    if name in _SPECS or (name.endswith("Spec") and not name.startswith("_")):
        # `from module import name` would replace an AttributeError's message with its own.
        return ImportError(f"{name} is a spec and not a replay class: import it from torchrl.data")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
