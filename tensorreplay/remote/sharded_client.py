"""A handle on a sharded buffer: sampling, settings and saves."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from tensorreplay.arena import RandomStream
from tensorreplay.checks import positive_int
from tensorreplay.remote import masses
from tensorreplay.remote.client import Location, absolute, attempts, check_save
from tensorreplay.remote.drawing import Drawer
from tensorreplay.remote.edits import Edits
from tensorreplay.remote.fleet import Fleet
from tensorreplay.remote.host import Description
from tensorreplay.remote.sharded_rows import ShardedRows
from tensorreplay.samplers import Sampler
from tensorreplay.storages import Storage


class Settings(NamedTuple):
    """What all clients of a buffer have in common."""

    edits: Edits
    batch_size: int | None
    prefetch: int
    keep_episodes: bool
    checkpointed: bool


class ShardedClient(ShardedRows):
    """A handle on all shards. It is not thread-safe: give each thread its own."""

    def __init__(self, fleet: Fleet, settings: Settings, number: int) -> None:
        self._fleet, self._settings, self._number = fleet, settings, number
        self._keep_episodes = settings.keep_episodes
        self._stream = RandomStream()
        self._stream._salt = number * 0x2545F4914F6CDD1D % 2**63

    def __reduce__(self) -> Any:
        return ShardedClient, (self._fleet, self._settings, self._number)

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

    def _size_of(self, batch_size: int | None) -> int:
        if batch_size is None and self.batch_size is None:
            raise RuntimeError("batch_size not specified: give one here, or to the constructor")
        return positive_int("batch_size", self.batch_size if batch_size is None else batch_size)

    def _sample(self, batch_size: int | None, return_info: bool, options: Any) -> Any:
        if options:
            raise TypeError(f"a sharded buffer's sample() does not take {sorted(options)}")
        size = self._size_of(batch_size)
        prefetch = self._settings.prefetch if size == self.batch_size else 0
        drawn = self._drawer.draw(size, return_info, prefetch)
        return drawn if return_info else drawn[0]

    def sample_many(self, count: int, batch_size: int | None = None) -> list[Any]:
        """Return `count` batches."""
        return [self.sample(batch_size) for _ in range(positive_int("count", count))]

    def can_sample(self, batch_size: int | None = None) -> bool:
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
        self._fleet.ask_alive("set", name, value, changes=True)
        self._settings.edits.set_value(name, value)

    def _on_all(self, kind: str, name: str, arguments: Sequence[Any], options: Any) -> list[Any]:
        """Call a method of every shard with that shard's arguments. Batches drawn ahead go."""
        self._drawer.ahead.clear()
        requests = {shard: (kind, name, args, options) for shard, args in enumerate(arguments)}
        return list(self._fleet.demand(requests).values())

    def _edit(self, name: str, *args: Any, **options: Any) -> Self:
        self._on_all("call", name, [args] * self.num_shards, options)
        self._settings.edits.add_call((name, args, options))
        return self

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        """Add a last transform, which each shard runs on its part of a batch."""
        return self._edit("append_transform", transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        """Add a transform before position `index`."""
        return self._edit("insert_transform", index, transform, invert=invert)

    def register_save_hook(self, hook: Any) -> None:
        """Have each shard call `hook` as a buffer would when it is saved."""
        self._edit("register_save_hook", hook)

    def register_load_hook(self, hook: Any) -> None:
        """Have each shard call `hook` as a buffer would when it is loaded."""
        self._edit("register_load_hook", hook)

    def set_storage(self, storage: Any, collate_fn: Any = None) -> None:
        """Give every shard a copy of an empty storage. Make other clients anew afterwards."""
        if isinstance(storage, Storage) and len(storage):
            raise ValueError("every shard gets a copy of the storage, so it must start empty")
        self._swap("set_storage", storage, collate_fn)

    def set_sampler(self, sampler: Any) -> None:
        """Give every shard a copy of a sampler. Make other clients anew afterwards."""
        masses.check_sampler(sampler if isinstance(sampler, Sampler) else sampler())
        self._swap("set_sampler", sampler)

    def set_writer(self, writer: Any) -> None:
        """Give every shard a copy of a writer."""
        self._swap("set_writer", writer)

    def _swap(self, name: str, *args: Any) -> None:
        self._on_all("replace", name, [args] * self.num_shards, {})
        self._settings.edits.add_call((name, args, {}))
        self._settings.edits.forget_values(name.removeprefix("set_"))
        for cached in ("_description", "_router"):
            vars(self).pop(cached, None)

    def _replace(self, name: str, arguments: Sequence[Any], options: Any) -> None:
        self._on_all("replace", name, arguments, options)
        if name != "empty":
            self._settings.edits.forget_values()

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget every row, in the checkpoints too."""
        self._replace("empty", [(empty_write_count,)] * self.num_shards, {})

    def checkpoint(self) -> None:
        """Save every shard to `checkpoint_dir` now."""
        if not self._settings.checkpointed:
            raise RuntimeError("checkpoint() needs a checkpoint_dir, given to the constructor")
        self._fleet.demand(self._fleet.each(range(self.num_shards), "checkpoint"))

    def dumps(self, path: Location, **options: Any) -> None:
        """Save each shard to its own folder in `path`, which every node must see."""
        check_save(options)
        self._on_all("call", "dumps", list(zip(shard_folders(path, self.num_shards))), options)

    def loads(self, path: Location, **options: Any) -> None:
        """Load what `dumps` saved from as many shards."""
        self._replace("loads", list(zip(shard_folders(path, self.num_shards))), options)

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
        self._replace("load_state_dict", list(zip(states)), {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_shards={self.num_shards}, batch_size={self.batch_size})"


def shard_folders(path: Location, shards: int) -> list[str]:
    """Return each shard's folder, unless `path` holds those of another number of shards."""
    path = absolute(path)
    for name in os.listdir(path) if os.path.isdir(path) else ():
        if (found := re.fullmatch(r"shard-\d+-of-(\d+)", name)) and int(found[1]) != shards:
            raise ValueError(f"{path} holds the rows of {found[1]} shards, and not of {shards}")
    return [os.path.join(path, f"shard-{shard}-of-{shards}") for shard in range(shards)]
