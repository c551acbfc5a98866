"""Errors for the names in `torchrl.data` that we do not have."""

from __future__ import annotations

_CLIENT = "use RayReplayBuffer across machines, or shared=True across processes"
_TREES = {
    f"{device}{kind}SegmentTreeFp{bits}"
    for device in ("", "Cuda")
    for kind in ("Sum", "Min")
    for bits in (32, 64)
}
LEFT_OUT = {
    "StoreStorage": f"Redis storage is not included: {_CLIENT}",
    "RemoteTensorDictReplayBuffer": f"torch.rpc buffers are not included: {_CLIENT}",
    "InPlaceSampler": "TorchRL's only raises, as it was withdrawn: use RandomSampler",
    "pin_memory_output": "it is a decorator for TorchRL's own methods: pass pin_memory=True",
    **dict.fromkeys(
        sorted(_TREES), "it is part of TorchRL's C++ extension: read PrioritizedSampler.priorities"
    ),
}
"""The names in TorchRL's replay package that we do not have, with why and what to use instead."""
DOWNLOADERS = (
    "dataset downloaders are not included: import it from torchrl.data.datasets and make it a "
    "member of a ReplayBufferEnsemble, or read local files with import_dataset"
)
_NOT_REPLAY = frozenset(
    """
    Binary Bounded BoundedContinuous BoundedDiscrete Categorical Choice Composite MultiCategorical
    MultiOneHot NonTensor OneHot Stacked StackedComposite Unbounded UnboundedContinuous
    UnboundedDiscrete check_no_exclusive_keys consolidate_spec contains_lazy_spec DEVICE_TYPING

    DensifyReward MultiStep

    BinaryToDecimal HashToInt MCTSForest QueryModule RandomProjectionHash SipHash TensorDictMap
    TensorMap Tree

    AdaptiveKLController ConstantKLController ContentBase History PairwiseDataset PromptData
    PromptTensorDictTokenizer RewardData RolloutFromModel TensorDictTokenizer
    TokenizedDatasetLoader TopKRewardSelector create_infinite_iterator get_dataloader

    ActionTokenizerBase RobotDatasetMetadata UniformActionTokenizer VideoClipRef
    VocabTailActionTokenizer clear_video_decoder_cache set_video_decoder_cache_size
    validate_vla_tensordict
    """.split()  # noqa: SIM905
)


def explain_missing(module: str, name: str) -> Exception:
    """Return the error for an attribute that `module` lacks."""
    # `from module import name` would replace an AttributeError's message with its own.
    if name in _NOT_REPLAY or (name.endswith("Spec") and not name.startswith("_")):
        return ImportError(f"{name} is not part of replay: go on importing it from torchrl.data")
    if name in LEFT_OUT:
        return ImportError(f"{name}: {LEFT_OUT[name]}")
    if name.endswith("ExperienceReplay"):
        return ImportError(f"{name}: {DOWNLOADERS}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
