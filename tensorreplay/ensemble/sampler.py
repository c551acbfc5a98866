"""Choose which members fill a batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay import kernels
from tensorreplay.arena import CPU, Part
from tensorreplay.checks import positive_int
from tensorreplay.ensemble.parts import StorageEnsemble, members_of
from tensorreplay.ensemble.selection import select
from tensorreplay.samplers import Sampler
from tensorreplay.storages import Storage

_TICKETS = 2**52


class SamplerEnsemble(Sampler):
    """Splits a batch into `num_buffer_sampled` equal parts, and picks a member for each.

    Members are picked by the weights `p`, uniformly without it, or with "sampleable" by how
    many rows each can serve. `sample_from_all` takes each member once.

    >>> SamplerEnsemble(RandomSampler(), RandomSampler(), p=[1, 3]).p
    tensor([0.2500, 0.7500])
    """

    def __init__(
        self,
        *samplers: Sampler,
        p: Any = None,
        sample_from_all: bool = False,
        num_buffer_sampled: int | None = None,
    ) -> None:
        self._samplers: tuple[Sampler, ...] = members_of(Sampler, samplers)
        if sample_from_all and p is not None:
            raise RuntimeError("p cannot be given along with sample_from_all=True")
        if sample_from_all and num_buffer_sampled not in (None, len(samplers)):
            raise ValueError(
                f"sample_from_all takes all {len(samplers)} members, "
                f"but num_buffer_sampled is {num_buffer_sampled}"
            )
        self.sample_from_all = sample_from_all
        self.p = p
        count = len(samplers) if num_buffer_sampled is None else num_buffer_sampled
        self.num_buffer_sampled = positive_int("num_buffer_sampled", count)

    def _parts(self) -> dict[str, Part]:
        members = {str(number): sampler for number, sampler in enumerate(self._samplers)}
        return {**super()._parts(), **members}

    @property
    def p(self) -> Any:
        """Each member's chance, or None, or "sampleable"."""
        return self._p.float() if isinstance(self._p, torch.Tensor) else self._p

    @p.setter
    def p(self, value: Any) -> None:
        self._bounds = None
        if isinstance(value, str) and value != "sampleable":
            raise ValueError(f"p must be weights or 'sampleable', got {value!r}")
        if value is not None and not isinstance(value, str):
            weights = torch.as_tensor(value, dtype=torch.float64).detach().cpu()
            if weights.shape != (len(self),):
                raise ValueError(f"p has shape {list(weights.shape)}, for {len(self)} members")
            if not (weights.isfinite() & (weights >= 0)).all() or not weights.any():
                raise ValueError(f"p must be finite, not negative and not all zero, got {value}")
            value = weights / weights.sum()
            self._bounds = value.cumsum(0).numpy()
        self._p = value

    def _share(self, batch_size: int) -> int:
        """Return the rows in each part of a batch."""
        if batch_size % self.num_buffer_sampled:
            raise ValueError(
                f"the batch size ({batch_size}) must be divisible by num_buffer_sampled "
                f"({self.num_buffer_sampled})"
            )
        return batch_size // self.num_buffer_sampled

    def _choose(self, storage: StorageEnsemble, share: int) -> list[int]:
        """Return the member of each part."""
        if self.sample_from_all:
            return list(range(len(self)))
        uniform, count = kernels.backend_for(CPU).uniform, self.num_buffer_sampled
        if self._p is None:
            return uniform(self._stream, count, len(self), CPU).tolist()
        bounds = self._bounds
        if bounds is None:
            bounds = np.cumsum(self._sampleable(storage, share), dtype=np.float64)
            if not bounds[-1]:
                raise RuntimeError("no member of the ensemble can be sampled")
        points = uniform(self._stream, count, _TICKETS, CPU).numpy() * (bounds[-1] / _TICKETS)
        return bounds.searchsorted(points, side="right").tolist()  # type: ignore[no-any-return]

    def _sampleable(self, storage: StorageEnsemble, share: int) -> list[int]:
        counts = []
        for sampler, rows in zip(self._samplers, storage._storages, strict=True):
            with rows._lock:
                ready = sampler.can_sample(rows, share)
                counts.append(int(sampler._sampleable_count(rows, share)) if ready else 0)
        return counts

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Any]:
        if not isinstance(storage, StorageEnsemble):
            raise TypeError(f"expected a StorageEnsemble, got {type(storage).__name__}")
        share = self._share(batch_size)
        members = self._choose(storage, share)
        drawn = [self._samplers[i].sample(storage._storages[i], share) for i in members]
        rows = [torch.stack(index, -1) if isinstance(index, tuple) else index for index, _ in drawn]
        index = TensorDict(
            index=torch.stack(rows), buffer_ids=torch.tensor(members), batch_size=[len(rows)]
        )
        return index, TensorDict.maybe_dense_stack([TensorDict(info) for _, info in drawn])

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        if batch_size % self.num_buffer_sampled:
            return False
        ready = np.array(self._sampleable(storage, self._share(batch_size))) > 0
        if isinstance(self._p, str):
            return bool(ready.any())
        return bool(ready.all() if self._p is None else ready[self._p.numpy() > 0].all())

    def __len__(self) -> int:
        return len(self._samplers)

    def __getitem__(self, index: Any) -> Any:
        chosen = select(index, len(self))
        if isinstance(chosen, int):
            return self._samplers[chosen]
        if chosen is None:
            return self
        return SamplerEnsemble(*(self._samplers[i] for i in chosen), **self._options(chosen))

    def _options(self, chosen: list[int]) -> dict[str, Any]:
        """Return the arguments that mix the `chosen` members as they are mixed here."""
        return {
            "p": self._p[chosen] if isinstance(self._p, torch.Tensor) else self._p,
            "sample_from_all": self.sample_from_all,
            "num_buffer_sampled": None if self.sample_from_all else self.num_buffer_sampled,
        }

    def __repr__(self) -> str:
        mix = "sample_from_all=True" if self.sample_from_all else f"p={self.p}"
        parts = f"num_buffer_sampled={self.num_buffer_sampled}"
        return f"{type(self).__name__}({len(self)} members, {mix}, {parts})"
