"""Find the slots with the lowest of some number, without a scan of all for each write."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

OUT = -1
"""The number of a slot that is not in line."""
Numbers = Callable[[np.ndarray | slice], np.ndarray]
"""Returns the present numbers of some slots."""
_WINDOW = 64


class Queue:
    """Slots as they were last sorted. A new number must be higher than any before it.

    An entry counts while its slot still has its number, so no change has to be reported, and
    each process can keep a queue of its own.
    """

    def __init__(self) -> None:
        self._slots = self._numbers = np.zeros(0, np.int64)

    @property
    def bound(self) -> int:
        """No slot has a lower number."""
        return self._numbers.item(0) if len(self._numbers) else 0

    def first(self, count: int, numbers: Numbers) -> np.ndarray:
        """Return the first slots in line: at least `count`, or else all."""
        found = self._front(count, numbers)
        if len(found) < count:
            present = numbers(slice(None))
            slots = np.flatnonzero(present != OUT)
            self._slots = slots[present[slots].argsort(kind="stable")]
            self._numbers = present[self._slots]
            found = self._front(count, numbers)
        return found

    def _front(self, count: int, numbers: Numbers) -> np.ndarray:
        """Return the entries at the front that still count, and drop the others there."""
        end = count + _WINDOW
        while True:
            end = min(end, len(self._slots))
            valid = (numbers(self._slots[:end]) == self._numbers[:end]).nonzero()[0]
            if len(valid) >= count or end == len(self._slots):
                break
            end *= 4
        found, start = self._slots[valid], end - len(valid)
        self._slots[start:end], self._numbers[start:end] = found, self._numbers[valid]
        self._slots, self._numbers = self._slots[start:], self._numbers[start:]
        return found
