"""The slice sampler that serves new steps first."""

from __future__ import annotations

from typing import Any, SupportsInt, Unpack

import numpy as np
import torch

from tensorreplay.arena import ArraySpec
from tensorreplay.arena.signatures import takes_options
from tensorreplay.indexes.boundaries import holds
from tensorreplay.journal import APPENDED, CURSOR
from tensorreplay.kernels.episodes.table import ADJACENT, MODE
from tensorreplay.samplers.base import DrawTraits
from tensorreplay.samplers.slices import SliceSampler, StreamOptions
from tensorreplay.schema import as_path
from tensorreplay.schema.transfers import fetch_all
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import DONE


class StreamingSliceSampler(SliceSampler):
    """Cuts arriving episodes into slices that do not overlap, and serves each once, oldest first.

    What is missing from a batch is drawn as by `SliceSampler`, whose options these are. The
    storage must be flat, and hold one stream of steps or `("collector", "env_ids")`.

    >>> sampler = StreamingSliceSampler(slice_len=2)
    >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    >>> _ = rb.extend(TensorDict(episode=torch.tensor([0, 0, 0, 1, 1, 1, 1]), batch_size=[7]))
    >>> rb.sample(6)["index"].flatten()
    tensor([0, 1, 3, 4, 5, 6])
    """

    _caches = ("_next",)

    requires_shared_state = True
    _steady_kind = SliceSampler

    @takes_options(SliceSampler.__init__)
    def __init__(self, *, slice_len: SupportsInt, **options: Unpack[StreamOptions]) -> None:
        super().__init__(slice_len=slice_len, **options)
        self._bind()

    @property
    def draw_traits(self) -> DrawTraits:
        return super().draw_traits._replace(independent=False)

    def _bind(self) -> None:
        super()._bind()
        self._next = self._arena.counters("next", 1)
        """Where the next new slice may start, counted in all the rows ever appended."""

    def use_storage(self, storage: Storage) -> None:
        if storage.ndim != 1:
            raise RuntimeError("StreamingSliceSampler requires a one-dimensional storage")
        if storage.max_size < (self.slice_len or 0):
            raise ValueError(
                f"a capacity of {storage.max_size} cannot hold one slice_len={self.slice_len}"
            )
        if self._source is not None and self._source is not storage:
            self._next[0] = 0
            self._keep_served({})
        super().use_storage(storage)

    def _draw_runs(self, length: int, count: int) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
        interleaved = self.episode_index.current().head[MODE] != ADJACENT
        starts = (self._take_from_streams if interleaved else self._take_new)(length, count)
        runs = np.array([starts, [length] * len(starts)], np.int64)
        if len(starts) < count:
            runs = np.concatenate([runs, super()._draw_runs(length, count - len(starts))[0]], 1)
        return runs, {}

    def _take_new(self, length: int, count: int) -> list[int]:
        """Return the first slots of up to `count` slices that have not been served."""
        storage = self.episode_index.storage
        end, cursor, stored = (
            storage.journal.header[APPENDED],
            storage.journal.header[CURSOR],
            len(storage),
        )
        position, allowed = self._next[0], self.episode_index.allowed()
        starts: list[int] = []
        if position < end - stored:
            # Slices that the ring has cut into are dropped, and the others keep their places.
            lost = (end - stored - position) * (stored == storage.max_size)
            position = end - stored - lost % length
        while len(starts) < count and end - position >= length:
            reach = min(end - position, (count - len(starts) + 1) * length + 256)
            gone = max(0, end - stored - position)
            steps = np.arange(gone, reach)
            slots = (cursor - end + position + steps) % stored
            barred = np.zeros(len(slots), np.bool_) if allowed is None else ~allowed[slots]
            origins = np.maximum.accumulate(steps * (self._firsts(storage, slots) | barred))
            offsets = (steps - origins) % length
            lasts = np.flatnonzero((offsets == length - 1) & ~barred)
            lasts = lasts[lasts >= length - 1][: count - len(starts)]
            starts += slots[lasts - length + 1].tolist()
            if len(starts) == count:
                position += int(steps[lasts[-1]]) + 1
            else:
                position += reach - int(offsets[-1] + 1) % length
        self._next[0] = position
        return starts

    def _take_from_streams(self, length: int, count: int) -> list[int]:
        """Do the same for several environments, in the order in which their slices are complete.

        Here `_next` is the first row that has not been tried as the last of a slice.
        """
        table = self.episode_index
        header, stored = table.storage.journal.header, len(table.storage)
        end, cursor, allowed = header[APPENDED], header[CURSOR], table.allowed()
        position = max(self._next[0], end - stored)
        if position >= end:
            return []
        pairs = self._arena.array("served").tolist() if "served" in self._arena else []
        served = {env: last for env, last in pairs if last >= end - stored}
        starts: list[int] = []
        while len(starts) < count and position < end:
            lasts = np.arange(position, min(end, position + (count - len(starts)) * length + 256))
            position, slots = int(lasts[-1]) + 1, (cursor - end + lasts) % stored
            fits = table.locate(slots)[0] >= length - 1
            fits &= True if allowed is None else allowed[slots]
            lasts, slots = lasts[fits], slots[fits]
            heads = table.shift(slots, np.full(len(slots), 1 - length))
            columns = table.table.ids[slots], heads, lasts - (slots - heads) % stored, lasts
            for env, head, first, last in zip(*(each.tolist() for each in columns), strict=True):
                if first > served.get(env, -1):
                    served[env] = last
                    starts.append(head)
                    if len(starts) == count:
                        position = last + 1
                        break
        self._keep_served(served)
        self._next[0] = position
        return starts

    def _keep_served(self, served: dict[int, int]) -> None:
        """Store where each environment's last served row is, counted as `_next` is."""
        if len(served) > len(self._arena.arrays.get("served", ())):
            self._arena.allocate({"served": ArraySpec((2 * len(served), 2), torch.int64)})
            self._bind()
        if "served" in self._arena:
            pairs = self._arena.array("served")
            pairs[len(served) :] = -1
            pairs[: len(served)] = np.array([*served.items()], np.int64).reshape(-1, 2)

    def _firsts(self, storage: Storage, slots: np.ndarray) -> np.ndarray:
        """Tell which of some consecutive rows, apart from the first, begin an episode."""
        firsts: np.ndarray = self.episode_index.locate(slots)[0] == 0
        lags = [(self.init_key, 0), *((key, 1) for key in self.end_keys or (self.end_key or DONE,))]
        keys = [(as_path(key), lag) for key, lag in lags if key and holds(storage, as_path(key))]
        stored = fetch_all([storage.read_column(path, torch.from_numpy(slots)) for path, _ in keys])
        for (_, lag), flags in zip(keys, stored, strict=True):
            firsts[lag:] |= flags.reshape(len(slots), -1).bool().any(1).numpy()[: len(slots) - lag]
        firsts[0] = False
        return firsts

    def _empty(self) -> None:
        super()._empty()
        self._next[0] = 0 if self._source is None else self._source.journal.header[APPENDED]
