"""Feed an accelerator from rows on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from tensorreplay.schema.private_api import entries, make_tensordict, one_level, pytree


class ToDevice:
    """A transform that moves a batch to `device`, without waiting for the device.

    Leaves of one dtype are packed into one page-locked block and sent in one copy, so they
    arrive as parts of one array. Transforms after this one run on the device, and the sample's
    metadata follows it there.

    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), transform=ToDevice("meta"))
    >>> _ = rb.extend(TensorDict(x=torch.zeros(8, 3), batch_size=[8]))
    >>> sample = rb.sample(4)
    >>> sample["x"].device, sample["index"].device
    (device(type='meta'), device(type='meta'))
    """

    def __init__(self, device: torch.device | str | int) -> None:
        self.device = torch.empty(0, device=device).device
        self._pinned = self.device.type not in ("cpu", "meta", "mps")

    def __call__(self, batch: Any) -> Any:
        groups: dict[torch.dtype, dict[int, torch.Tensor]] = {}

        def gather(leaf: torch.Tensor) -> torch.Tensor:
            plain = type(leaf) is torch.Tensor and leaf.layout is torch.strided
            if plain and leaf.is_cpu and not (leaf.requires_grad or leaf.is_nested):
                groups.setdefault(leaf.dtype, {})[id(leaf)] = leaf
            return leaf

        _mapped(batch, gather, None)
        moved: dict[int, torch.Tensor] = {}
        for group in groups.values():
            moved.update(zip(group, self._send(list(group.values())), strict=True))
        return _mapped(batch, lambda leaf: moved.get(id(leaf), leaf).to(self.device), self.device)

    def _send(self, leaves: list[torch.Tensor]) -> list[torch.Tensor]:
        sizes = [leaf.numel() for leaf in leaves]
        # Torch keeps a page-locked block from being reused until the copy out of it has ended.
        block = leaves[0].new_empty(sum(sizes), pin_memory=self._pinned)
        torch.cat([leaf.reshape(-1) for leaf in leaves], out=block)
        parts = block.to(self.device, non_blocking=self._pinned).split(sizes)
        return [part.view(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.device)!r})"


def _mapped(data: Any, move: Callable[[torch.Tensor], Any], device: torch.device | None) -> Any:
    """Return `data` with `move` applied to its tensors, in containers that say `device`."""
    if isinstance(data, torch.Tensor):
        return move(data)
    if type(data) is TensorDict:
        source = {key: _mapped(value, move, device) for key, value in entries(data).items()}
        names = data.names if data.batch_size and any(data.names) else None
        return make_tensordict(source, data.batch_size, device, names)
    if is_non_tensor(data):
        return data if device is None else data.to(device)
    if isinstance(data, LazyStackedTensorDict):
        members = (_mapped(member, move, device) for member in data.tensordicts)
        name = data.names[data.stack_dim]
        return LazyStackedTensorDict(*members, stack_dim=data.stack_dim, stack_dim_name=name)
    if is_tensor_collection(data):
        return data.apply(move) if device is None else data.apply(move, device=device)
    children, spec = one_level(data)
    if not children:
        return data
    return pytree.tree_unflatten([_mapped(child, move, device) for child in children], spec)
