"""A buffer's statistics, conditional updates, queries and exports."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase

from tensorreplay.buffers.access import Access
from tensorreplay.buffers.conditional import ConditionalUpdateResult, check_patch
from tensorreplay.buffers.consumption import connect_consumption, consuming_sampler
from tensorreplay.buffers.export import exported_rows
from tensorreplay.buffers.query import Predicate, query
from tensorreplay.buffers.trajectory import Trajectory
from tensorreplay.buffers.wiring import SAMPLE_CALLS, SAMPLED_ROWS
from tensorreplay.storages.labels import GENERATION, WEIGHT

SERVICES: dict[str, Callable[..., Any]] = {}
"""For each `service_backend`, what takes a buffer class and its arguments and serves it."""


class Extras(Access):
    """Part of `ReplayBuffer`."""

    _caches: ClassVar[tuple[str, ...]] = ("_failed_update",)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        serve = SERVICES.get(kwargs.get("service_backend", "direct"))
        if serve is not None:
            return serve(cls, *args, **kwargs)
        return super().__new__(cls, *args, **kwargs)

    def _assemble(
        self, storage: Any, sampler: Any, writer: Any, transform: Any, **rest: Any
    ) -> None:
        if "sample_unit" in self._arguments[1]:  # A checkpoint saves the converted one.
            self._arguments[1]["sample_unit"] = self._sample_unit
        limit = self._consume_after_n_samples
        if limit is not None:
            sampler = consuming_sampler(sampler, limit)
        super()._assemble(storage, sampler, writer, transform, **rest)

    def _connect(self) -> None:
        connect_consumption(self._sampler, self._writer, bool(self._prefetch))
        super()._connect()

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        self._storage._rng = generator

    def __len__(self) -> int:
        return self._sampler._length(self._storage)

    def _without_info(self, batch: Any, info: Any) -> tuple[Any, Any]:
        if self._is_tensordict and isinstance(batch, TensorDictBase):
            added = (key for part in (self._sampler, *self._views) for key in part._metadata_keys)
            batch = batch.exclude(WEIGHT, GENERATION, *added, inplace=True)
        return batch, info

    @property
    def service_backend(self) -> str:
        """Where the rows are: "direct", for in this process."""
        return "direct"

    def client(self) -> Self:
        """Return what a worker should be handed, which for a local buffer is the buffer."""
        return self

    def stats(self) -> dict[str, int | float | bool]:
        """Return sizes and counters for logging. A delayed buffer is not built for this."""
        pending = self._pending
        size = stored = written = calls = rows = queued = 0
        if pending is not None:
            capacity = getattr(pending["storage"], "max_size", None)
        else:
            queued = len(self._prefetcher or ())
            with self._storage._lock:
                size, stored, capacity = len(self), len(self._storage), self._storage.max_size
                written = self._writer._write_count
                calls, rows = self._counts[SAMPLE_CALLS], self._counts[SAMPLED_ROWS]
        found: dict[str, int | float | bool] = {
            "size": size,
            "storage_size": stored,
            "sampleable_size": size,
            "write_count": written,
            "sample_calls": calls,
            "samples_returned": rows,
            "prefetch_queue_size": queued,
            "initialized": pending is None,
        }
        if capacity is not None:
            found.update(capacity=capacity, utilization=stored / capacity)
        return found

    def update_if_present(
        self,
        *,
        index: torch.Tensor,
        generation: torch.Tensor,
        patch: Mapping[Any, torch.Tensor] | TensorDictBase,
        version_key: Any = None,
        version: int | torch.Tensor | None = None,
        require_newer: bool = False,
    ) -> ConditionalUpdateResult:
        """Write the keys in `patch` to those sampled rows that have not been overwritten since.

        `index` and `generation` are a sample's `index` and `index_generation`. With a
        `version_key`, a row is only patched if `version` is at least the stored one, or with
        `require_newer` above it, and the version is stored too. A refused patch changes nothing.

        >>> writer = TensorDictRoundRobinWriter(track_generations=True)
        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(2), writer=writer)
        >>> index = rb.extend(TensorDict(value=torch.zeros(2), batch_size=[2]))
        >>> generation = rb.writer.generations_of(index)
        >>> _ = rb.add(TensorDict(value=5.0))
        >>> patch = {"value": torch.ones(2)}
        >>> rb.update_if_present(index=index, generation=generation, patch=patch).updated
        tensor([False,  True])
        >>> rb["value"]
        tensor([5., 1.])
        """
        if not (self._writer.tracks_generations or self._sampler._needs_generations):
            raise RuntimeError(
                "Conditional updates are not supported by this buffer, as its samples carry no "
                "generation: give it a writer with track_generations=True"
            )
        storage = self._storage
        with storage._lock:
            return check_patch(
                storage, index, generation, patch, version_key, version, require_newer
            ).apply()

    def submit_update_if_present(
        self,
        *,
        index: torch.Tensor,
        generation: torch.Tensor,
        patch: Mapping[Any, torch.Tensor] | TensorDictBase,
        version_key: Any = None,
        version: int | torch.Tensor | None = None,
        require_newer: bool = False,
    ) -> Future[ConditionalUpdateResult]:
        """Like `update_if_present`, with the result or the error in a future.

        The update runs at once, so the future is done on return.
        """
        if self._closed[0]:
            raise RuntimeError("A shut down replay buffer cannot accept updates.")
        future: Future[ConditionalUpdateResult] = Future()
        try:
            result = self.update_if_present(
                index=index,
                generation=generation,
                patch=patch,
                version_key=version_key,
                version=version,
                require_newer=require_newer,
            )
        except Exception as error:
            vars(self).setdefault("_failed_update", error)
            future.set_exception(error)
        else:
            future.set_result(result)
        return future

    def synchronize(self) -> None:
        """Wait for prefetched batches, and raise any error from them or a submitted update."""
        if self.initialized and self._prefetcher is not None:
            self._prefetcher.ready()
        error = vars(self).pop("_failed_update", None)
        if error is not None:
            raise error

    def query(
        self, predicate: Predicate | None = None, *, trajectory_key: Any = None
    ) -> list[Trajectory]:
        """Return copies of the stored episodes, transformed, that pass `predicate`, oldest first.

        >>> rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
        >>> steps = {"episode": torch.tensor([0, 0, 1]), "reward": torch.tensor([1.0, 2.0, 2.0])}
        >>> _ = rb.extend(TensorDict(steps, batch_size=[3]))
        >>> [found.reward for found in rb.query(traj.reward.sum() > 2)]
        [tensor([1., 2.])]
        """
        with self._storage._lock:
            return query(self._storage, self._transform, predicate, trajectory_key)

    def export(self, exporter: Any, /, *, trajectory_key: Any = None, step_key: Any = None) -> Any:
        """Return `exporter.to_external(dataset)` of the stored rows, while no write can happen.

        Rows are not transformed. With the two keys, they come by episode and then by step.
        """
        with self._storage._lock:
            return exporter.to_external(exported_rows(self._storage, trajectory_key, step_key))
