"""The Ray actor that holds one shard, saves it from time to time, and restores it."""

from __future__ import annotations

import os
import secrets
import threading
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from tensorreplay.buffers import ReplayBuffer
from tensorreplay.checkpoint.reading import MANIFEST
from tensorreplay.checkpoint.restore import rehearsal
from tensorreplay.ensemble.labels import is_container
from tensorreplay.remote import runtime
from tensorreplay.remote.host import SWAPS, Host
from tensorreplay.remote.runtime import Call, Edits
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.slices import SliceSampler
from tensorreplay.storages import TensorStorage
from tensorreplay.storages.labels import GENERATION
from tensorreplay.storages.packing.group import OverlapError
from tensorreplay.storages.picking import Keys

_GENERATION_BITS = 40
_REMEMBERED_WRITES = 256


class Standing(NamedTuple):
    """A shard's standing in the draw of one batch."""

    draws: int
    """The rows or slices in a whole batch."""
    total: float
    """The shard gets each draw in proportion to this."""
    least: float = 0.0
    """The mass that has weight 1 within the shard, or 0 if there is none."""
    beta: float = 0.0


def check_sampler(sampler: Sampler) -> None:
    """Refuse a sampler whose distribution cannot be put together from shards."""
    traits = sampler.draw_traits
    if not (traits.independent and (traits.uniform or traits.slices or sampler.draws_by_priority)):
        raise TypeError(
            f"{type(sampler).__name__} cannot be sharded: shards draw independently, so rows or "
            "slices must be drawn with replacement, uniformly or by priority. Use RayReplayBuffer."
        )


def standing_of(buffer: ReplayBuffer, batch_size: int) -> Standing:
    """Return the standing of `buffer` in a batch of `batch_size` from all shards."""
    sampler, storage = buffer.sampler, buffer.storage
    length, draws = sampler.split_batch(batch_size)
    with storage.mutex:
        ready = sampler.can_sample(storage, batch_size)
        mass = sampler.priority_mass(storage, length if ready else None)
        if mass is None:
            return Standing(draws, sampler.population(storage, length) if ready else 0.0)
    return Standing(draws, mass.total if ready else 0.0, mass.least, mass.beta)


def draw_share(buffer: ReplayBuffer, batch_size: int, draws: int, **some: Any) -> tuple[Any, Any]:
    """Return a sample of `draws` of a batch's rows or slices, and its info."""
    sampler = buffer.sampler
    if not isinstance(sampler, SliceSampler):
        return buffer.sample(draws, True, **some)
    length, whole = sampler.split_batch(batch_size)[0], sampler.num_slices
    sampler.num_slices = whole and draws
    try:
        return buffer.sample(draws * length, True, **some)
    finally:
        sampler.num_slices = whole


class Status(NamedTuple):
    """What comes with each of a shard's replies."""

    life: int
    """0 until the actor is restarted, and another number after each restart."""
    length: int
    highest: float
    """The highest priority that the shard has heard of."""


class Shard(Host):
    """Generations go back with a restart, so a shard's samples carry its `life` in theirs."""

    def _build(self, cls: type, args: Any, kwargs: Any, seed: int, *options: Any) -> None:
        self._edits: Edits
        self._edits, self._folder, self._interval = options
        self._life = 1 + secrets.randbelow(2**22) if self._restarted else 0
        self._generator, self._behind = torch.Generator(), self._restarted
        self._calls: set[str] = set()
        self._receipts: dict[bytes, Any] = {}
        super()._build(cls, args, kwargs, seed)
        check_sampler(self.buffer.sampler)
        if self.buffer.rate_limiter is not None:
            raise ValueError("a rate limiter cannot count across shards: use RayReplayBuffer")
        if len(self.buffer) and not self._restarted:
            raise ValueError("every shard gets a copy of the storage, so it must start empty")
        for name, call in self._edits.calls(()):
            self.do_call(*call)
            self._calls.add(name)
        self.buffer.set_rng(self._generator)
        self._resumed = bool(self._folder) and os.path.exists(os.path.join(self._folder, MANIFEST))
        self._unsaved = not self._resumed
        if self._resumed:
            self.buffer.loads(self._folder)
        if self._folder is not None and self._interval is not None:
            threading.Thread(target=self._keep_saving, daemon=True).start()

    def do_catch_up(self) -> None:
        """Take on the edits that were made while this shard was away."""
        for name, call in self._edits.calls(self._calls):
            self.do_edit(name, call)
        for name, value in self._edits.values().items():
            with suppress(Exception):  # The shards that got it in time have refused it too.
                self.do_set(name, value)
        self._behind = False

    def do_edit(self, name: str, call: Call) -> None:
        """Make a call that restarts repeat, unless it has been made."""
        if name not in self._calls:
            (self.do_replace if call[0] in SWAPS else self.do_call)(*call)
            self._calls.add(name)

    def do_settings(self, names: list[str]) -> dict[str, Any]:
        """Return the values of these attributes, and of the sampler's that a load restores."""
        found = {}
        for name in (*names, *(f"sampler.{name}" for name in self.buffer.sampler._given_settings)):
            with suppress(AttributeError):
                found[name] = self.do_get(name)[1]
        return found

    def _keep_saving(self) -> None:
        while True:
            time.sleep(self._interval)
            with self._lock:
                if self._unsaved and self._failure is None:
                    self._save_or_warn()

    def _save_or_warn(self) -> None:
        try:
            self.do_checkpoint()
        except Exception as error:
            message = f"a shard could not save its checkpoint in {self._folder}: {error!r}"
            self._unsaved, self._warnings[:] = True, [(message, RuntimeWarning)]

    def do_checkpoint(self) -> None:
        if self._folder is not None:
            self.buffer.dumps(self._folder)
        self._unsaved = False

    def do_tracked(self, highest: float, changes: bool, name: str, *args: Any) -> Any:
        """Serve a request, having heard of the `highest` priority in any shard."""
        if self._behind:
            self.do_catch_up()
        self._heard = highest
        self._highest(highest)
        self._unsaved |= changes
        result = getattr(self, "do_" + name)(*args)
        return (self._life, len(self.buffer), self._highest(0.0)), result

    def _highest(self, at_least: float) -> float:
        index = self.buffer.sampler.priority_index
        return 0.0 if index is None else index.raise_highest(at_least)

    def do_files(self) -> tuple[str, str] | None:
        """Return the node and the folder that the user chose for the storage's files."""
        folder = getattr(self.buffer.storage, "scratch_dir", None)
        node = runtime.import_ray().util.get_node_ip_address()
        return None if folder is None else (node, os.path.realpath(folder))

    def do_resumed(self) -> bool:
        """Tell whether the shard started from a checkpoint."""
        return self._resumed

    def do_episode_keys(self) -> tuple[Any, list[Any]]:
        """Return the keys of episode ids and ends that the sampler was given."""
        sampler = self.buffer.sampler
        ends = getattr(sampler, "end_keys", None) or [getattr(sampler, "end_key", None)]
        return getattr(sampler, "given_traj_key", None), [key for key in ends if key is not None]

    def do_vet(self, data: Any, batched: bool) -> None:
        """Refuse rows that this shard would refuse, on behalf of one that has no schema yet."""
        buffer, storage = self.buffer, self.buffer.storage
        plain = isinstance(storage, TensorStorage) and storage.ndim == 1 and not buffer.dim_extend
        if plain and len(storage) and not buffer.transform.writes:
            with storage.mutex, warnings.catch_warnings(action="ignore"), suppress(OverlapError):
                storage.prepare_append(data, batched).abandon()

    def do_write(self, token: bytes, method: str, data: Any, options: dict[str, Any]) -> Any:
        """Write rows, unless the write with this token has been made."""
        if token not in self._receipts:
            self._receipts[token] = self._write(method, data, options)
            if len(self._receipts) > _REMEMBERED_WRITES:
                del self._receipts[next(iter(self._receipts))]
        return self._receipts[token]

    def _write(self, method: str, data: Any, options: dict[str, Any]) -> Any:
        buffer = self.buffer
        first = not len(buffer) and self._heard > 1
        index = getattr(buffer, method)(data, **options)
        if first and index is not None:  # There was no tree yet to hold what we heard.
            priorities = buffer._own_port.priorities
            own = options.get("update_priority") is not False and priorities.are_in(data)
            if not (own or priorities.index is None or priorities.index.within_buffer):
                buffer.update_priority(index, self._heard)
        return index

    def do_draw(
        self, batch_size: int, draws: int, seed: int, with_info: bool, keys: Keys | None = None
    ) -> Any:
        """Return the shard's mass, and unless it has none or `draws` is 0, (batch, info)."""
        mass = standing_of(self.buffer, batch_size)
        if not (draws and mass.total):
            return tuple(mass), None
        self.buffer.set_rng(self._generator.manual_seed(seed))
        some = {} if keys is None else {"keys": keys}
        batch, info = draw_share(self.buffer, batch_size, draws, **some)
        if self.buffer._own_port.parts.labelled:
            self._shift(batch, 1)
        return tuple(mass), (batch, self._shift(dict(info), 1) if with_info else None)

    def do_write_back(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a method whose arguments may hold the generations of a sample."""
        self._shift(kwargs, -1, "generation")
        return self.do_call(name, [self._shift(arg, -1) for arg in args], kwargs)

    def _shift(self, sample: Any, sign: int, key: str = GENERATION) -> Any:
        if self._life and is_container(sample) and sample.get(key, None) is not None:
            if isinstance(sample, TensorDictBase):
                sample.unlock_()
            sample[key] = sample[key] + sign * (self._life << _GENERATION_BITS)
        return sample

    def do_rehearse(self, name: str, args: Any, kwargs: Any) -> None:
        """Refuse a load that would be refused, and change nothing."""
        with rehearsal(), warnings.catch_warnings(action="ignore"):
            self.do_call(name, args, kwargs)

    def do_replace(self, name: str, args: Any, kwargs: Any) -> None:
        """Call a method that replaces the rows, so that no restart brings the old ones back."""
        self.do_call(name, args, kwargs)
        self._save_or_warn()
