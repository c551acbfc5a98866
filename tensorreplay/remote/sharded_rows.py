"""A sharded buffer's methods that go to the shards of particular rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from tensorreplay.buffers.access import _is_key
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.remote import addressing, batches
from tensorreplay.remote.addressing import Places
from tensorreplay.remote.client import Client
from tensorreplay.remote.fleet import Fleet, Requests
from tensorreplay.remote.routing import Router
from tensorreplay.schema.flatten import leading_shape
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages.labels import GENERATION, INDEX


class ShardedRows(Client):
    """Part of the sharded buffer's client."""

    _fleet: Fleet
    _number: int
    """Tells this client from the others."""
    _keep_episodes: bool

    @functools.cached_property
    def _router(self) -> Router:
        keys = self._fleet.ask_one("episode_keys")
        return Router(len(self._fleet.links), self._number, self._description.capacity, *keys)

    def add(self, data: Any) -> Any:
        """Write one row, and return its `buffer_ids` and `index`."""
        where = self._write("add", data, None, {})
        return where[0] if len(where) == 1 else where

    def extend(self, data: Any, **options: Any) -> TensorDictBase:
        """Write a batch of rows, and return their `buffer_ids` and `index`."""
        return self._write("extend", data, leading_shape(data, 1)[0], options)

    def _write(self, method: str, data: Any, count: int | None, options: Any) -> TensorDictBase:
        fleet, description = self._fleet, self._description
        alive = fleet.usable()
        if description.ndim > 1 or description.dim_extend:  # Its columns go on from write to write.
            routes: dict[int, Any] = {self._router.next_alive(self._number, alive): None}
        else:
            routes = self._router.route(data, count, alive, self._keep_episodes)
        self._vet(data, count, routes, options)
        parts = {
            s: data if rows is None else batches.take(data, rows) for s, rows in routes.items()
        }
        requests = {shard: ("write", method, part, options) for shard, part in parts.items()}
        written = fleet.ask(requests, changes=True)
        found = []
        for shard, part in parts.items():
            if shard in written:
                index = torch.as_tensor(-1 if written[shard] is None else written[shard])
                index = index.reshape(-1) if description.ndim == 1 else index
                found.append(batches.located(torch.full(index.shape[:1], shard), index))
            else:
                size = count if routes[shard] is None else leading_shape(part, 1)[0]
                found.append(self._write(method, part, size, options))
        where = batches.join(found)
        if len(found) > 1 and len(where) == count:
            rows = np.concatenate([np.arange(count)[rows] for rows in routes.values()])
            where = batches.take(where, np.argsort(rows))
        return where

    def _vet(self, data: Any, count: int | None, routes: Mapping[int, Any], options: Any) -> None:
        """Refuse a write that one shard might take though another would not."""
        fleet, description = self._fleet, self._description
        key = description.priority_key
        if len(routes) > 1 and description.prioritized and is_tensor_collection(data):
            priority = None if key is None else get_entry(data, key)
            if priority is not None and options.get("update_priority") is not False:
                addressing.checked(priority)
        if any(shard not in fleet.statuses or not fleet.statuses[shard].length for shard in routes):
            filled = [shard for shard, length in self._lengths().items() if length]
            if filled and count != 0 and any(shard not in filled for shard in routes):
                head = data if count is None else batches.take(data, slice(1))
                fleet.ask({filled[0]: ("vet", head, count is not None)})

    def _lengths(self) -> dict[int, int]:
        return {
            shard: self._fleet.statuses[shard].length for shard in self._fleet.ask_alive("ready")
        }

    def __len__(self) -> int:
        return sum(self._lengths().values())

    def _places(self, index: Any) -> Places:
        where, shards = addressing.location(index), len(self._fleet.links)
        if where is not None:
            return Places(where, shards, self._description.ndim)
        if self._description.ndim > 1 or isinstance(index, tuple):
            raise IndexError(
                "rows in shards have no coordinates in common: pass a sample's 'index', or what "
                "a write returned"
            )
        return Places.of_positions(index, self._lengths(), shards)

    def _slots(self, places: Places, rows: np.ndarray) -> Any:
        """Return an index for a shard's `[]`, which follows the layout of written data."""
        index, dim = places.index[rows], self._description.dim_extend
        if index.ndim == 1:
            return index
        coordinates = list(index.unbind(-1))
        coordinates[0], coordinates[dim] = coordinates[dim], coordinates[0]
        return tuple(coordinates)

    def __getitem__(self, index: Any) -> Any:
        """Return copies of rows, by a sample's `index` or by their position among all rows."""
        if _is_key(index):
            return self[:][index]
        places = self._places(index)
        groups = dict(places) or {self._fleet.usable()[0]: np.arange(0)}
        parts = self._fleet.demand(
            {
                shard: ("call", "__getitem__", (self._slots(places, rows),), {})
                for shard, rows in groups.items()
            }
        )
        for shard, part in parts.items():
            if self._description.is_tensordict and get_entry(part, INDEX) is not None:
                ids = torch.full(part.batch_size, shard)
                part.unlock_().set(INDEX, batches.located(ids, part.get(INDEX), part.device))
        return places.gathered(list(parts.values()))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite rows, or one key of all rows."""
        places = self._places(slice(None) if _is_key(index) else index)
        whole = _is_key(index) and not getattr(value, "ndim", 0)
        if is_tensor_collection(value) and is_tensor_collection(get_entry(value, INDEX)):
            value = value.copy().set(INDEX, value.get((INDEX, INDEX)))
        value = value if whole else places.flat(value)
        if not whole and leading_shape(value, 1)[0] != len(places.ids):
            raise ValueError(f"expected {len(places.ids)} rows, got {leading_shape(value, 1)[0]}")
        requests: Requests = {}
        for shard, rows in places:
            part, slots = value if whole else batches.take(value, rows), self._slots(places, rows)
            call = (
                ("set_at_", (index, part, slots))
                if _is_key(index)
                else ("__setitem__", (slots, part))
            )
            requests[shard] = ("write_back", *call, {})
        self._fleet.demand(requests, changes=True)

    def update_priority(self, index: Any, priority: Any = None) -> None:
        """Set priorities, from a sample or by its `index`. Those for a dead shard are dropped."""
        description = self._description
        if not description.prioritized:
            return
        where = addressing.location(index)
        sample = None if where is None or where is index else index
        if priority is None and (sample is None or description.priority_key is None):
            raise TypeError("update_priority needs priorities, unless it is given a sample")
        if priority is None:
            priority = get_entry(sample, description.priority_key)
        places = self._places(index)
        values = None if priority is None else places.priorities(priority)
        labels: Any = places.index
        if description.reads_samples and sample is not None and is_tensor_collection(sample):
            labels = places.flat(sample.copy().set(INDEX, where[INDEX]))
        elif sample is not None:
            labels = {INDEX: labels}
            if (generations := get_entry(sample, GENERATION)) is not None:
                labels[GENERATION] = places.flat(generations).reshape(len(places.ids), -1)[:, 0]
        alive = self._fleet.alive()
        requests: Requests = {
            shard: ("write_back", "update_priority", batches.take((labels, values), rows), {})
            for shard, rows in places
            if shard in alive
        }
        self._fleet.ask(requests, changes=True)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample's rows from its priority key."""
        self.update_priority(data)

    def mark_update(self, index: Any) -> None:
        """Give rows the default priority."""
        places = self._places(index)
        requests: Requests = {
            s: ("call", "mark_update", (places.index[rows],), {}) for s, rows in places
        }
        self._fleet.demand(requests, changes=True)

    def update_if_present(
        self, *, index: Any, generation: Any, patch: Any, version: Any = None, **options: Any
    ) -> ConditionalUpdateResult:
        """Write the keys in `patch` to those sampled rows that have not been overwritten since."""
        places = self._places(index)
        per_row = {"index": places.index, "generation": places.flat(generation)}
        per_row["patch"] = places.flat(patch)
        if getattr(version, "ndim", 0):
            per_row["version"] = places.flat(version)
        options["version"] = version
        groups = dict(places) or {self._fleet.usable()[0]: np.arange(0)}
        requests = {
            shard: ("write_back", "update_if_present", (), options | batches.take(per_row, rows))
            for shard, rows in groups.items()
        }
        results = list(self._fleet.demand(requests, changes=True).values())
        rejected = [result.version_rejected for result in results]
        return ConditionalUpdateResult(
            updated=places.gathered([result.updated for result in results]),
            batch_size=places.shape,
            version_rejected=None if rejected[0] is None else places.gathered(rejected),
        )
