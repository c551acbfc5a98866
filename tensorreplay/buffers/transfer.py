"""Feed an accelerator from rows on the host."""

from __future__ import annotations

from typing import Any

import torch

from tensorreplay.schema.batches import map_tensors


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

        map_tensors(gather, batch)
        moved: dict[int, torch.Tensor] = {}
        for group in groups.values():
            moved.update(zip(group, self._send(list(group.values())), strict=True))
        return map_tensors(
            lambda leaf: moved.get(id(leaf), leaf).to(self.device), batch, self.device
        )

    def _send(self, leaves: list[torch.Tensor]) -> list[torch.Tensor]:
        sizes = [leaf.numel() for leaf in leaves]
        # Torch keeps a page-locked block from being reused until the copy out of it has ended.
        block = leaves[0].new_empty(sum(sizes), pin_memory=self._pinned)
        torch.cat([leaf.reshape(-1) for leaf in leaves], out=block)
        parts = block.to(self.device, non_blocking=self._pinned).split(sizes)
        return [part.view(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.device)!r})"
