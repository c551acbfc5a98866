"""A pass over a range of numbers, each served once."""

from __future__ import annotations

import torch

from tensorreplay import kernels
from tensorreplay.arena import Part, RandomStream

_SIZE, _POSITION, _SEED, _RAN_OUT = range(4)
_UNSEEDED = -1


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
    ) -> torch.Tensor:
        """Return up to `count` numbers. A `size` other than the last one begins a new pass."""
        state = self._state
        if drop_last and size < count:
            raise ValueError(
                f"the batch size ({count}) is greater than the {size} available, and drop_last "
                "forbids a shorter batch"
            )
        if size != state[_SIZE] or (drop_last and size - state[_POSITION] < count):
            self.restart(size)
        start = state[_POSITION]
        end = min(size, start + count)
        if not shuffle:
            batch = torch.arange(start, end, device=device)
        else:
            if state[_SEED] == _UNSEEDED:
                state[_SEED] = stream.seed()
            batch = kernels.backend_for(device).shuffled(state[_SEED], size, start, end, device)
        if size - end < (count if drop_last else 1):
            self.restart(size)
            state[_RAN_OUT] = 1
        else:
            state[_POSITION], state[_RAN_OUT] = end, 0
        return batch
