"""Errors for the names in `torchrl.data` that we do not have."""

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
_CLIENT = "use RayReplayBuffer across machines, or shared=True across processes"
LEFT_OUT = {
    "StoreStorage": f"Redis storage is not included: {_CLIENT}",
    "RemoteTensorDictReplayBuffer": f"torch.rpc buffers are not included: {_CLIENT}",
}
"""TorchRL's replay names that we do not have, with what to use instead."""
_DOWNLOADERS = (
    "dataset downloaders are not included: import it from torchrl.data.datasets and make it a "
    "member of a ReplayBufferEnsemble, or import local files with tensorreplay.datasets"
)


def explain_missing(module: str, name: str) -> Exception:
    """Return the error for an attribute that `module` lacks."""
    # `from module import name` would replace an AttributeError's message with its own.
    if name in _SPECS or (name.endswith("Spec") and not name.startswith("_")):
        return ImportError(f"{name} is a spec and not a replay class: import it from torchrl.data")
    if name in LEFT_OUT:
        return ImportError(f"{name}: {LEFT_OUT[name]}")
    if name.endswith("ExperienceReplay"):
        return ImportError(f"{name}: {_DOWNLOADERS}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
