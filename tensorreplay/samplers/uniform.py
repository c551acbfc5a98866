"""Samplers that give every stored row the same chance."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, Part, RandomStream
from tensorreplay.samplers.base import WITHOUT_REPLACEMENT, DrawTraits, Info, Sampler, refuse_epochs
from tensorreplay.storages import Storage
from tensorreplay.storages.foreign import as_storage
from tensorreplay.storages.lookup import on_device

_SIZE, _POSITION, _SEED, _RAN_OUT = range(4)
_UNSEEDED = -1
_MOST_AT_ONCE = 1 << 18
_FLAT = DrawTraits(trusted=True, exact_info=True, flat_info=True)
_UNIFORM = _FLAT._replace(independent=True, uniform=True, shuffles=True)


class Among(NamedTuple):
    """The numbers that a pass serves, if not all."""

    has: Callable[[np.ndarray], np.ndarray]
    total: int


class Epoch(Part):
    """Serves 0 to size - 1 in batches. The order follows from a seed, so a restart is free."""

    _caches = ("_state",)

    def __init__(self) -> None:
        self._bind()
        self.restart()

    def _bind(self) -> None:
        self._state = self._arena.counters("state", 4)

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended a pass."""
        return bool(self._state[_RAN_OUT])

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._state[_RAN_OUT] = bool(value)

    @property
    def progress(self) -> float:
        """The share of this pass that has been served."""
        return float(self._state[_POSITION] / max(1, self._state[_SIZE]))

    @property
    def size(self) -> int:
        """How many numbers this pass serves."""
        return self._state[_SIZE]

    @property
    def left(self) -> int:
        """How many numbers this pass has yet to serve."""
        return self._state[_SIZE] - self._state[_POSITION]

    def rest(self, stream: RandomStream, shuffle: bool) -> torch.Tensor | None:
        """Return those numbers in order, or None if the pass has not begun."""
        start = self._state[_POSITION]
        return self._stretch(stream, start, self.size, CPU, shuffle) if start else None

    def restart(self, size: int = 0) -> None:
        """Begin a new pass."""
        state = self._state
        state[_SIZE], state[_POSITION], state[_SEED], state[_RAN_OUT] = size, 0, _UNSEEDED, 0

    def take(
        self,
        stream: RandomStream,
        size: int,
        count: int,
        device: torch.device,
        *,
        shuffle: bool,
        drop_last: bool,
        among: Among | None = None,
    ) -> torch.Tensor:
        """Return up to `count` numbers. A `size` other than the last one begins a new pass."""
        state = self._state
        if among is not None:
            return on_device(
                self._take_among(stream, size, count, shuffle, drop_last, among), device
            )
        if drop_last and size < count:
            raise _too_few(count, size)
        if size != state[_SIZE] or (drop_last and size - state[_POSITION] < count):
            self.restart(size)
        start = state[_POSITION]
        end = min(size, start + count)
        batch = self._stretch(stream, start, end, device, shuffle)
        if size - end < (count if drop_last else 1):
            self.restart(size)
            state[_RAN_OUT] = 1
        else:
            state[_POSITION], state[_RAN_OUT] = end, 0
        return batch

    def _stretch(
        self, stream: RandomStream, start: int, end: int, device: torch.device, shuffle: bool
    ) -> torch.Tensor:
        state = self._state
        if not shuffle:
            return torch.arange(start, end, device=device)
        if state[_SEED] == _UNSEEDED:
            state[_SEED] = stream.seed()
        return kernels.backend_for(device).shuffled(state[_SEED], state[_SIZE], start, end, device)

    def _take_among(
        self,
        stream: RandomStream,
        size: int,
        count: int,
        shuffle: bool,
        drop_last: bool,
        among: Among,
    ) -> np.ndarray:
        """Go through the same pass, skipping numbers. So barring one begins no new pass."""
        state, least = self._state, count if drop_last else 1
        if among.total < least:
            raise _too_few(count, among.total)
        if size != state[_SIZE]:
            self.restart(size)
        found, places, at = [], [], state[_POSITION]
        wanted = missing = count + least  # Those after the batch tell whether it is the last.
        while missing > 0 and at < size:
            end = min(size, at + min(_MOST_AT_ONCE, (missing + 8) * size // among.total))
            numbers = self._stretch(stream, at, end, CPU, shuffle).numpy()
            kept = np.flatnonzero(among.has(numbers))
            found.append(numbers[kept])
            places.append(at + kept)
            missing, at = missing - len(kept), end
        if wanted - missing < least:  # The rest of the pass has been barred meanwhile.
            self.restart(size)
            return self._take_among(stream, size, count, shuffle, drop_last, among)
        if missing > 0:
            self.restart(size)
        else:
            state[_POSITION] = int(np.concatenate(places)[count])
        state[_RAN_OUT] = missing > 0
        return np.concatenate(found)[:count]


def _too_few(count: int, available: int) -> ValueError:
    return ValueError(
        f"The batch size ({count}) is greater than the storage capacity in use ({available}), and "
        "drop_last forbids a shorter batch"
    )


class RandomSampler(Sampler):
    """Draws uniformly, with replacement. This is the default sampler.

    `replacement=False` makes a `SamplerWithoutReplacement`, whose arguments the others are.

    >>> rb = ReplayBuffer(sampler=RandomSampler())
    >>> _ = rb.add(torch.tensor(7))
    >>> rb.sample(3)
    tensor([7, 7, 7])
    """

    requires_shared_state = False

    def __init__(
        self, *, replacement: bool = True, drop_last: bool = False, shuffle: bool = True
    ) -> None:
        refuse_epochs(self, replacement, drop_last, shuffle)

    @property
    def draw_traits(self) -> DrawTraits:
        return _UNIFORM

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        storage = as_storage(self, storage)
        grid, stream, length = storage.grid, self.random_stream, len(storage)
        if self.subset_index is not None or storage.journal.removed is not None or not length:
            with storage.mutex:
                self._require_rows(storage)
                if (drawable := self.drawable(storage)) is not None:
                    slots = on_device(drawable.draw(stream.seed(), batch_size), grid.device)
                    return grid.index_of(slots), {}
                length = len(storage)
        slots = kernels.backend_for(grid.device).uniform(stream, batch_size, length, grid.device)
        return grid.index_of(slots), {}


class SamplerWithoutReplacement(Sampler):
    """Serves every row once per epoch. A change of length begins a new epoch.

    >>> rb = ReplayBuffer(sampler=SamplerWithoutReplacement(shuffle=False), batch_size=2)
    >>> _ = rb.extend(torch.arange(5))
    >>> list(rb)
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    _last_batch_size = 0
    _steady_kind: ClassVar[type[Sampler] | None] = RandomSampler

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._epoch = Epoch()

    def _parts(self) -> dict[str, Part]:
        return {**super()._parts(), "epoch": self._epoch}

    @property
    def draw_traits(self) -> DrawTraits:
        return _FLAT._replace(epochs=True, shuffles=self.shuffle and not self.drop_last)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Info]:
        storage, self._last_batch_size = as_storage(self, storage), batch_size
        with storage.mutex:
            rows, drawable = self._require_rows(storage), self.drawable(storage)
            slots = self._epoch.take(
                self.random_stream,
                len(storage),
                batch_size,
                storage.grid.device,
                shuffle=self.shuffle,
                drop_last=self.drop_last,
                among=None if drawable is None else Among(drawable.flags.take, rows),
            )
        return storage.grid.index_of(slots), {}

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        rows = self.drawable_count(as_storage(self, storage))
        return rows >= (batch_size if self.drop_last else 1)

    @property
    def ran_out(self) -> bool:
        return self._epoch.ran_out

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._epoch.ran_out = value

    def _empty(self) -> None:
        super()._empty()
        self._epoch.restart()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._epoch.progress:.1%} sampled)"

    @property
    def len_storage(self) -> int:
        """How many rows, or episodes, the current epoch goes over."""
        return self._epoch.size

    @property
    def _sample_list(self) -> torch.Tensor | None:
        """TorchRL's name for what is left of the epoch."""
        return self._epoch.rest(self.random_stream, self.shuffle)

    @property
    def _remaining_batches(self) -> int:  # type: ignore[override]
        """The batches left in this epoch, past which TorchRL's buffer must not prefetch."""
        if not self._last_batch_size:
            return sys.maxsize
        whole, rest = divmod(self._epoch.left, self.split_batch(self._last_batch_size)[1])
        return 0 if self.ran_out else whole + bool(rest and not self.drop_last)


WITHOUT_REPLACEMENT.update(
    dict.fromkeys((RandomSampler, SamplerWithoutReplacement), SamplerWithoutReplacement)
)
