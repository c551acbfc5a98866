"""The free functions of TorchRL's replay package, and errors for the names that we lack."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from tensorreplay.schema.private_api import pytree
from tensorreplay.storages.indexing import INTEGERS

INT_CLASSES, tree_iter, unravel_index = INTEGERS, pytree.tree_iter, torch.unravel_index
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


def find_start_stop_traj(
    *,
    trajectory: torch.Tensor | None = None,
    end: torch.Tensor | None = None,
    at_capacity: bool,
    cursor: int | torch.Tensor | range | None = None,
    device: torch.device | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the first index, the last index and the length of each episode in a ring.

    Give either ids as `trajectory` or flags as `end`, shaped [time, *lanes]. With `at_capacity`,
    an episode may run on from the last row to the first, but ends at `cursor`, the newest row.
    Indices are [episodes, 1 + lanes]. The search runs on `device`, by default the input's.

    >>> ids = torch.tensor([3, 1, 1, 3, 3])
    >>> [part.flatten() for part in find_start_stop_traj(trajectory=ids, at_capacity=True)]
    [tensor([3, 1]), tensor([0, 2]), tensor([3, 2])]
    """
    signal = end if trajectory is None else trajectory
    if signal is None or (end is not None and trajectory is not None):
        raise TypeError("Exactly one of trajectory and end must be given")
    if not signal.ndim or not len(signal):
        raise RuntimeError(f"expected at least one time step, got shape {list(signal.shape)}")
    home, steps, signal = signal.device, len(signal), signal.to(device)
    flags = signal != (0 if trajectory is None else signal.roll(-1, 0))
    if at_capacity and cursor is not None:
        flags[_newest(cursor)] = True
    flags[-1] |= ~flags.any(0) if at_capacity else True

    # Time goes last, so that each lane's episodes are found together and in order.
    by_lane = flags.transpose(0, -1)
    lanes, lasts = by_lane.reshape(-1, steps).nonzero(as_tuple=True)
    first_of_lane, past_lane = (torch.searchsorted(lanes, lanes + shift) for shift in (0, 1))
    number = torch.arange(len(lanes), device=lanes.device)
    firsts = (lasts[torch.where(number == first_of_lane, past_lane, number) - 1] + 1) % steps

    columns = list(by_lane.nonzero().unbind(-1))
    columns[0], columns[-1] = columns[-1], columns[0]
    start, stop = (torch.stack([time, *columns[1:]], -1).to(home) for time in (firsts, lasts))
    return start, stop, ((lasts - firsts) % steps + 1).to(home)


def _newest(cursor: Any) -> int:
    written = torch.as_tensor(cursor[-1:] if isinstance(cursor, range) else cursor).reshape(-1)
    if not len(written) or written.is_floating_point():
        raise RuntimeError(f"cursor must be an integer or hold some, got {cursor!r}")
    return int(written[-1])


def stack_tensors(
    list_of_tensor_iterators: Iterable[Iterable[torch.Tensor]],
) -> tuple[torch.Tensor, ...]:
    """A `collate_fn` for rows that are lists of tensors: it stacks them place by place.

    >>> stack_tensors([[torch.tensor(1), torch.tensor(2)], [torch.tensor(3), torch.tensor(4)]])
    (tensor([1, 3]), tensor([2, 4]))
    """
    return tuple(map(torch.stack, zip(*list_of_tensor_iterators, strict=True)))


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
