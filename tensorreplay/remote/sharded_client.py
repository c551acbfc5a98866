"""What any process does with the shards: write, sample, write back, edit and save."""

from __future__ import annotations

import functools
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from tensorreplay.arena import RandomStream
from tensorreplay.buffers import ReplayBuffer, write_back
from tensorreplay.buffers.access import is_key
from tensorreplay.buffers.conditional import ConditionalUpdateResult
from tensorreplay.buffers.options import Int, StorageLike, WriterLike
from tensorreplay.buffers.parts import Collate
from tensorreplay.buffers.transforms import Transform
from tensorreplay.checks import positive_int
from tensorreplay.ensemble import ReplayBufferEnsemble
from tensorreplay.ensemble import labels as addresses
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.remote import addressing
from tensorreplay.remote.addressing import Places, Router
from tensorreplay.remote.client import Client, Location, absolute, attempts, check_save
from tensorreplay.remote.drawing import Drawer
from tensorreplay.remote.fleet import TRIES, Fleet, Requests
from tensorreplay.remote.host import Description
from tensorreplay.remote.link import ShardError
from tensorreplay.remote.runtime import Edits
from tensorreplay.remote.shard import check_sampler
from tensorreplay.remote.signatures import like
from tensorreplay.samplers import Sampler
from tensorreplay.schema.batches import Rows, join_rows, take_keyed, take_rows
from tensorreplay.schema.flatten import Reading, as_tensordict, flatten, leading_shape
from tensorreplay.schema.private_api import get_entry
from tensorreplay.schema.tree import ANY_RAGGED, Leaf, Path
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import GENERATION, INDEX, RESERVED
from tensorreplay.storages.ragged.room import require_room
from tensorreplay.views.units import VALID


class Settings(NamedTuple):
    """What all clients of a buffer have in common."""

    edits: Edits
    batch_size: int | None
    prefetch: int
    keep_episodes: bool
    checkpointed: bool


class ShardedClient(Client):
    """A handle on all shards. It is not thread-safe: give each thread its own."""

    def __init__(self, fleet: Fleet, settings: Settings, number: int, copy: bool = False) -> None:
        self._fleet, self._settings, self._number = fleet, settings, number
        # Ray unpickles a client anew for each task, and the copies must not all begin alike.
        self._first_turn = secrets.randbelow(len(fleet.links)) if copy else number
        self._stream = RandomStream()
        self._stream.salt = number * 0x2545F4914F6CDD1D % 2**63

    def __reduce__(self) -> Any:
        return ShardedClient, (self._fleet, self._settings, self._number, True)

    @functools.cached_property
    def _description(self) -> Description:
        return self._fleet.ask_one("describe")._replace(batch_size=self.batch_size)

    @functools.cached_property
    def _drawer(self) -> Drawer:
        return Drawer(self._fleet, self._stream, self._description.is_tensordict)

    @property
    def batch_size(self) -> int | None:
        """The batch size of iteration, and of `sample` without one."""
        return self._settings.batch_size

    @property
    def dim_extend(self) -> int:
        """The dimension of written data that counts rows."""
        return self._description.dim_extend

    @property
    def num_shards(self) -> int:
        """How many shards there are, dead ones included."""
        return len(self._fleet.links)

    @property
    def dead_shards(self) -> dict[int, str]:
        """The shards that do not answer now, each with the reason."""
        self._fleet.ask(self._fleet.each(self._fleet.alive(), "ready"))
        return dict(self._fleet.dead)

    @property
    def write_count(self) -> int:
        """How many rows have been written to the shards that are alive."""
        return self._sum("write_count")

    @property
    def dropped_updates(self) -> int:
        """How many priority updates came after their row was overwritten or its shard restarted."""
        return self._sum("dropped_updates")

    def _sum(self, name: str) -> int:
        return sum(value for _, value in self._fleet.ask_alive("get", name).values())

    def stats(self) -> dict[str, int | float | bool]:
        """Return the sums of the live shards' sizes and counters, and the count of dead shards."""
        found = list(self._fleet.ask_alive("call", "stats", (), {}).values())
        summed = {key: sum(stats[key] for stats in found) for key in found[0]}
        return summed | {
            "utilization": summed["storage_size"] / summed["capacity"],
            "prefetch_queue_size": len(self._drawer.ahead),
            "initialized": True,
            "dead_shards": self.num_shards - len(found),
        }

    def wait_for_shards(self, timeout: float | None = None) -> bool:
        """Wait until no shard is dead. Return False if `timeout` seconds pass first."""
        return any(not self.dead_shards for _ in attempts(timeout))

    def _size_of(self, batch_size: Int | None) -> int:
        if batch_size is None and self.batch_size is None:
            raise RuntimeError("batch_size not specified: give one here, or to the constructor")
        return positive_int("batch_size", self.batch_size if batch_size is None else batch_size)

    def _sample(self, batch_size: Int | None, return_info: bool, options: Any) -> Any:
        if others := sorted(options.keys() - {"keys"}):
            raise TypeError(f"a sharded buffer's sample() does not take {others}")
        size = self._size_of(batch_size)
        prefetch = self._settings.prefetch if size == self.batch_size and not options else 0
        drawn = self._drawer.draw(size, return_info, prefetch, options.get("keys"))
        return drawn if return_info else drawn[0]

    def sample_many(self, count: int, batch_size: Int | None = None) -> list[Any]:
        """Return `count` batches."""
        return [self.sample(batch_size) for _ in range(positive_int("count", count))]

    def latest(self, n: int) -> NoReturn:
        """Refuse, as shards have no clock in common."""
        raise NotImplementedError(
            "shards do not know which of their rows are the newest of all: use a RayReplayBuffer"
        )

    def can_sample(self, batch_size: Int | None = None) -> bool:
        return any(mass.total for mass in self._drawer.masses(self._size_of(batch_size)).values())

    def next(self) -> Any:
        return self.sample()

    def set_rng(self, generator: torch.Generator | None) -> None:
        """Draw this client's batches with `generator`, or with None from torch's global one."""
        self._stream.generator = generator

    def synchronize(self) -> None:
        """Wait until the shards have served this client's requests."""
        self._fleet.ask_alive("ready")

    def _get(self, name: str) -> Any:
        is_method, value = self._fleet.ask_one("get", name)
        if is_method:
            raise AttributeError(f"{name} belongs to each shard: use the buffer's methods")
        return value

    def _set(self, name: str, value: Any) -> None:
        fleet = self._fleet
        answered = fleet.ask(fleet.each(fleet.usable(), "set", name, value), changes=True)
        self._settings.edits.set_value(name, value)
        fleet.remind()
        if not answered:
            raise ShardError(f"no shard answered: each takes {name} when it is back")

    def _to_all(self, kind: str, name: str, arguments: Sequence[Any], options: Any) -> Requests:
        """Return the calls of a method with each shard's arguments. Batches drawn ahead go."""
        self._drawer.ahead.clear()
        return {shard: (kind, name, args, options) for shard, args in enumerate(arguments)}

    def _on_all(self, kind: str, name: str, arguments: Sequence[Any], options: Any) -> list[Any]:
        return list(self._fleet.demand(self._to_all(kind, name, arguments, options)).values())

    def _edit(self, name: str, *args: Any, **options: Any) -> Self:
        """Call a method of every shard. One that dies meanwhile makes the call when it is back."""
        fleet, edits, shards = self._fleet, self._settings.edits, range(self.num_shards)
        self._drawer.ahead.clear()
        fleet.check(shards)
        edit = edits.new_call(), (name, args, options)
        if not fleet.ask_patiently(fleet.each(shards, "edit", *edit)):
            raise ShardError(f"every shard died during {name}()")
        edits.add_call(*edit)
        fleet.remind()
        return self

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        """Add a last transform, which each shard runs on its part of a batch."""
        return self._edit("append_transform", transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        """Add a transform before position `index`."""
        return self._edit("insert_transform", index, transform, invert=invert)

    def register_save_hook(self, hook: Callable[..., Any]) -> None:
        """Have each shard call `hook` as a buffer would when it is saved."""
        self._edit("register_save_hook", hook)

    def register_load_hook(self, hook: Callable[..., Any]) -> None:
        """Have each shard call `hook` as a buffer would when it is loaded."""
        self._edit("register_load_hook", hook)

    def set_storage(self, storage: StorageLike, collate_fn: Collate | None = None) -> None:
        """Give every shard a copy of an empty storage. Make other clients anew afterwards."""
        if isinstance(storage, Storage) and len(storage):
            raise ValueError("every shard gets a copy of the storage, so it must start empty")
        self._swap("set_storage", storage, collate_fn)

    def set_sampler(self, sampler: Sampler | Callable[[], Sampler]) -> None:
        """Give every shard a copy of a sampler. Make other clients anew afterwards."""
        check_sampler(sampler if isinstance(sampler, Sampler) else sampler())
        self._swap("set_sampler", sampler)

    def set_writer(self, writer: WriterLike) -> None:
        """Give every shard a copy of a writer."""
        self._swap("set_writer", writer)

    def _swap(self, name: str, *args: Any) -> None:
        self._edit(name, *args)
        self._settings.edits.forget_values(name.removeprefix("set_"))
        for cached in ("_description", "_router"):
            vars(self).pop(cached, None)

    def _load(self, name: str, arguments: Sequence[Any], options: Any) -> None:
        """Load every shard, once none of them has refused a rehearsal."""
        self._on_all("rehearse", name, arguments, options)
        self._fleet.insist(self._to_all("replace", name, arguments, options))
        edits = self._settings.edits
        for setting, value in self._fleet.ask_one("settings", list(edits.values())).items():
            edits.set_value(setting, value)

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget every row, in the checkpoints too."""
        arguments = [(empty_write_count,)] * self.num_shards
        self._fleet.insist(self._to_all("replace", "empty", arguments, {}))

    def checkpoint(self) -> None:
        """Save every shard to `checkpoint_dir` now."""
        if not self._settings.checkpointed:
            raise RuntimeError("checkpoint() needs a checkpoint_dir, given to the constructor")
        self._fleet.demand(self._fleet.each(range(self.num_shards), "checkpoint"))

    @like(ReplayBuffer.dumps)
    def dumps(self, path: Location, **options: Any) -> None:
        """Save each shard to its own folder in `path`, which every node must see."""
        check_save(options)
        self._on_all("call", "dumps", list(zip(shard_folders(path, self.num_shards))), options)

    @like(ReplayBuffer.loads)
    def loads(self, path: Location, **options: Any) -> None:
        """Load what `dumps` saved from as many shards. If one refuses, none has changed."""
        self._load("loads", list(zip(shard_folders(path, self.num_shards))), options)

    dump = save = dumps
    load = loads

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of every shard."""
        return {"shards": self._on_all("call", "state_dict", [()] * self.num_shards, {})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from the `state_dict` of as many shards."""
        states = state_dict.get("shards", ())
        if len(states) != self.num_shards:
            raise ValueError(f"the state has {len(states)} shards, and not {self.num_shards}")
        self._load("load_state_dict", list(zip(states)), {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_shards={self.num_shards}, batch_size={self.batch_size})"

    # What goes to the shards of particular rows.

    @functools.cached_property
    def _router(self) -> Router:
        keys = self._fleet.ask_one("episode_keys")
        return Router(self.num_shards, self._first_turn, self._description.capacity, *keys)

    def add(self, data: Any) -> Any:
        """Write one row, and return its `buffer_ids` and `index`."""
        where = self._write("add", data, None, {})
        return where[0] if len(where) == 1 else where

    @like(ReplayBufferEnsemble.extend)
    def extend(self, data: Any, **options: Any) -> TensorDictBase:
        """Write a batch of rows, and return their `buffer_ids` and `index`."""
        return self._write("extend", data, self._count(data), options)

    def _count(self, data: Any) -> int:
        return leading_shape(data, 1, self._description.is_tensordict, self._ragged)[0]

    @property
    def _ragged(self) -> dict[Path, Leaf]:
        return dict.fromkeys(self._description.ragged, ANY_RAGGED)

    def _take(self, data: Any, rows: Rows) -> Any:
        return (take_keyed if self._description.is_tensordict else take_rows)(data, rows)

    def _write(
        self, method: str, data: Any, count: int | None, options: Any, tries: int = TRIES
    ) -> TensorDictBase:
        fleet, description = self._fleet, self._description
        alive, read = fleet.usable(), data
        if description.is_tensordict:
            read = as_tensordict(data, int(count is not None), self._ragged)
        if description.ndim > 1 or description.dim_extend:  # Its columns go on from write to write.
            routes: dict[int, Any] = {self._router.next_alive(self._number, alive): None}
        else:
            routes = self._router.route(read, count, alive, self._settings.keep_episodes)
        self._vet(read, data, count, routes, options)
        parts = {s: data if rows is None else self._take(data, rows) for s, rows in routes.items()}
        token = secrets.token_bytes(16)
        written = fleet.deliver({s: ("write", token, method, parts[s], options) for s in parts})
        if len(written) < len(parts):
            if tries == 1:
                raise fleet.given_up()
            fleet.ask(fleet.each(fleet.alive(), "ready"))  # Others may have died with them.
        found = []
        for shard, part in parts.items():
            if shard in written:
                index = torch.as_tensor(-1 if written[shard] is None else written[shard])
                index = index.reshape(-1) if description.ndim == 1 else index
                found.append(addressing.located(torch.full(index.shape[:1], shard), index))
            else:
                size = count if routes[shard] is None else self._count(part)
                found.append(self._write(method, part, size, options, tries - 1))
        where = join_rows(found, fill=True)
        if len(found) > 1 and len(where) == count:
            rows = np.concatenate([np.arange(count)[rows] for rows in routes.values()])
            where = take_rows(where, np.argsort(rows))
        return where

    def _vet(
        self, read: Any, data: Any, count: int | None, routes: Mapping[int, Any], options: Any
    ) -> None:
        """Refuse a write that one shard might take though another would not.

        `read` is `data` in a form whose keys can be looked up.
        """
        fleet, description = self._fleet, self._description
        if len(routes) > 1 and description.ragged:
            leaves = flatten(read, 1, RESERVED, Reading(self._ragged))[1]
            for path in description.ragged.keys() & leaves.keys():
                longest = int(leaves[path].lengths.max())
                require_room(path, "a row", longest, description.ragged[path])
        key = description.priority_key
        if len(routes) > 1 and description.prioritized and is_tensor_collection(read):
            priority = None if key is None else get_entry(read, key)
            if priority is not None and options.get("update_priority") is not False:
                addressing.checked(priority)
        if any(shard not in fleet.statuses or not fleet.statuses[shard].length for shard in routes):
            filled = [shard for shard, length in self._lengths().items() if length]
            if filled and count != 0 and any(shard not in filled for shard in routes):
                head = data if count is None else self._take(data, slice(1))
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
        if is_key(index):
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
                part.unlock_().set(INDEX, addressing.located(ids, part.get(INDEX), part.device))
        return places.gathered(list(parts.values()))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite rows, or one key of all rows."""
        places = self._places(slice(None) if is_key(index) else index)
        whole = is_key(index) and not getattr(value, "ndim", 0)
        if is_tensor_collection(value) and is_tensor_collection(get_entry(value, INDEX)):
            value = value.copy().set(INDEX, value.get((INDEX, INDEX)))
        value = value if whole else places.flat(value)
        if not whole and leading_shape(value, 1)[0] != len(places.ids):
            raise ValueError(f"expected {len(places.ids)} rows, got {leading_shape(value, 1)[0]}")
        requests: Requests = {}
        for shard, rows in places:
            part, slots = value if whole else take_rows(value, rows), self._slots(places, rows)
            call = (
                ("set_at_", (index, part, slots))
                if is_key(index)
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
            shard: ("write_back", "update_priority", take_rows((labels, values), rows), {})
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

    def end_episodes(self, env_ids: Any = None) -> None:
        """End the unfinished episodes in every shard."""
        arguments = [(env_ids,)] * self.num_shards
        self._fleet.demand(self._to_all("call", "end_episodes", arguments, {}), changes=True)

    def update(self, sample: Any, values: write_back.Values) -> ConditionalUpdateResult:
        """Write `values` to a sample's rows, which must have come with `index_generation`."""
        address = addresses.address_of(sample)
        whole = write_back.Returned.of(sample, address.slots, address.ids.shape, values)
        if whole.generations is None:  # A shard that restarts forgets what it drew.
            raise RuntimeError(write_back.NO_GENERATIONS)
        groups = {shard: rows for shard, rows in group_rows(address.ids.reshape(-1)) if shard >= 0}
        requests: Requests = {}
        for shard, rows in groups.items():
            own = whole.at(rows)
            said = {INDEX: own.places, GENERATION: own.generations, VALID: own.real}
            info = {key: torch.tensor(array) for key, array in said.items() if array is not None}
            given = {path: value.cpu() for path, value in own.values.items()}
            requests[shard] = ("write_back", "update", (info, given), {})
        updated = torch.zeros(len(whole.places), dtype=torch.bool)
        for shard, result in self._fleet.demand(requests, changes=True).items():
            updated[groups[shard]] = result.updated
        return write_back.result_of(updated.reshape(whole.shape))

    @like(ReplayBufferEnsemble.update_if_present)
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
            shard: ("write_back", "update_if_present", (), options | take_rows(per_row, rows))
            for shard, rows in groups.items()
        }
        results = list(self._fleet.demand(requests, changes=True).values())
        rejected = [result.version_rejected for result in results]
        return ConditionalUpdateResult(
            updated=places.gathered([result.updated for result in results]),
            batch_size=places.shape,
            version_rejected=None if rejected[0] is None else places.gathered(rejected),
        )


def shard_folders(path: Location, shards: int) -> list[str]:
    """Return each shard's folder, unless `path` holds those of another number of shards."""
    path = absolute(path)
    for name in os.listdir(path) if os.path.isdir(path) else ():
        if (found := re.fullmatch(r"shard-\d+-of-(\d+)", name)) and int(found[1]) != shards:
            raise ValueError(f"{path} holds the rows of {found[1]} shards, and not of {shards}")
    return [os.path.join(path, f"shard-{shard}-of-{shards}") for shard in range(shards)]
