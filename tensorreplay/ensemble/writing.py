"""Writes that an ensemble passes on to its members."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.ensemble import streams
from tensorreplay.ensemble.labels import BUFFER_IDS, INNER_IDS
from tensorreplay.ensemble.members import Member
from tensorreplay.ensemble.membership import Membership
from tensorreplay.ensemble.parts import UNROUTED
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.ensemble.writes import Pending, prepare
from tensorreplay.storages.labels import GENERATION, INDEX
from tensorreplay.writers import ImmutableDatasetWriter


class Writing(Membership):
    """Part of `ReplayBufferEnsemble`."""

    routing_key: Any
    routing_dim: int | None

    def add(self, data: Any) -> Any:
        """Write one row to the member under its `routing_key`, and return its metadata."""
        if self.routing_dim is not None:
            raise RuntimeError("with a routing_dim, write with extend()")
        self._check_routed(data)
        if data.ndim:
            raise ValueError(f"add() takes one row, got the batch size {list(data.batch_size)}")
        written = self.extend(data.unsqueeze(0))
        return written[0] if len(written) else written

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        """Send each row to its member, and return the rows' `buffer_ids` and `index`.

        All members check their rows before any writes, so a refused write changes none.
        """
        self._check_routed(data)
        with self._storage._lock, self._all_held():
            return self._prepare(data, update_priority)()

    def _check_routed(self, data: Any) -> None:
        if self.routing_key is None and self.routing_dim is None:
            raise RuntimeError(UNROUTED)
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"a routed write takes a TensorDict, got {type(data).__name__}")

    def _prepare(self, data: TensorDictBase, update_priority: bool | None) -> Pending:
        self._check_routed(data)
        if self._transform.writes:
            data = self._transform.inv(data)
        ids, shares = (np.zeros(0, np.int64), []) if data is None else self._shares_of(data)
        pending = []
        for member, positions, rows in shares:
            with member.blamed():
                rows = member.transform.inv(rows) if member.transform.writes else rows
                if rows is None:
                    continue
                if isinstance(member.buffer, Writing):
                    write = member.buffer._prepare(rows, update_priority)
                else:
                    write = prepare(member.buffer, rows, update_priority)
            pending.append((positions, write))
        return lambda: self._receipt(ids, [(positions, write()) for positions, write in pending])

    def _shares_of(self, data: TensorDictBase) -> tuple[np.ndarray, list[tuple[Member, Any, Any]]]:
        """Return each flat row's member id, and each member with its positions and its rows."""
        if self.routing_dim is not None:
            if not -data.ndim <= self.routing_dim < data.ndim:
                raise ValueError(
                    f"routing_dim is {self.routing_dim}, but the batch size is {list(data.shape)}"
                )
            dim = self.routing_dim % data.ndim
            if data.shape[dim] != len(self._members):
                raise ValueError(
                    f"routing_dim {dim} has size {data.shape[dim]}, expected "
                    f"{len(self._members)} members"
                )
            numbers = [member.id for member in self._members]
            ids = np.reshape(numbers, (-1, *(1,) * (data.ndim - dim - 1)))
            ids = np.broadcast_to(ids, data.shape).flatten()
            parts = dict(zip(numbers, data.unbind(dim), strict=True))
            return ids, [
                (self._members[self._places[number]], rows, parts[number].reshape(-1))
                for number, rows in group_rows(ids)
            ]
        data = data if data.ndim == 1 else data.reshape(-1)
        ids = self._ids_in(data)
        return ids, [
            (self._members[self._places[number]], rows, data[rows])
            for number, rows in group_rows(ids)
        ]

    def _ids_in(self, data: TensorDictBase) -> np.ndarray:
        given = data[self.routing_key]
        if not isinstance(given, torch.Tensor):
            names = [given] * len(data) if isinstance(given, str) else list(given)
            unknown = [name for name in names if name not in self._places]
            if unknown:
                raise ValueError(f"the ensemble has no member {unknown[0]!r}")
            return np.array([self.id_of(name) for name in names], np.int64)
        if given.numel() != len(data):
            raise ValueError(
                f"routing_key {self.routing_key!r} must hold one member id per record, got shape "
                f"{list(given.shape)} for {len(data)} records"
            )
        if given.dtype is torch.bool or given.is_floating_point() or given.is_complex():
            raise TypeError(f"member ids must be integers, got {given.dtype}")
        ids = given.numpy(force=True).reshape(-1).astype(np.int64)
        unknown = [number for number in np.unique(ids).tolist() if number not in self._places]
        if unknown:
            known = [member.id for member in self._members]
            raise ValueError(f"member ids must lie in {known}, got {unknown[0]}")
        return ids

    def _receipt(self, ids: np.ndarray, written: list[tuple[Any, Any]]) -> TensorDict:
        """Return where each row went. One that a writer or a transform turned down has index -1."""
        needs, count = self._needed(), len(ids)
        found = {INDEX: np.full((count, needs.width), -1)}
        if needs.depth:
            found[INNER_IDS] = np.full((count, needs.depth), -1)
        if needs.generations:
            found[GENERATION] = np.full((count, 1), -1)
        for positions, receipt in written:
            if BUFFER_IDS in receipt:
                path = [
                    receipt[key].reshape(len(receipt), -1)
                    for key in (BUFFER_IDS, INNER_IDS)
                    if key in receipt
                ]
                receipt = {**receipt, INNER_IDS: torch.cat(path, 1)}
            for key, column in found.items():
                value = receipt.get(key)
                if value is not None and len(value) == len(ids[positions]):
                    value = value.numpy(force=True).reshape(len(value), -1)
                    column[positions, : value.shape[1]] = value
        for key in (GENERATION, INDEX):
            if key in found and found[key].shape[1] == 1:
                found[key] = found[key][:, 0]
        return TensorDict({BUFFER_IDS: ids, **found}, batch_size=[count])

    def end_streams(
        self,
        *,
        end_key: Any = ("next", "done"),
        terminated_key: Any = ("next", "terminated"),
        truncated_key: Any = ("next", "truncated"),
    ) -> None:
        """End the episode that each member is recording, so that no slice joins it to the next.

        Its last row gets `end_key`, and `truncated_key` unless it had ended already.
        """
        with self._storage._lock, self._all_held():
            streams.end_streams(self._leaves(), end_key, terminated_key, truncated_key)

    def empty(self, empty_write_count: bool = True) -> None:
        """Empty every member, or none if one holds a dataset that refuses."""
        with self._storage._lock, self._all_held():
            for leaf in self._leaves():
                if isinstance(leaf._writer, ImmutableDatasetWriter):
                    raise RuntimeError(leaf._writer.WRITING_ERR)
            for buffer in self._rbs:
                buffer.empty(empty_write_count)
            self._sampler._empty()
