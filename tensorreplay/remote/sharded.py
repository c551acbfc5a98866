"""A buffer whose rows are spread over several Ray actors."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Sequence
from typing import Any, Unpack, overload

import torch

from tensorreplay.buffers import ReplayBuffer, TensorDictReplayBuffer
from tensorreplay.buffers.options import Int
from tensorreplay.checks import non_negative, positive_int
from tensorreplay.remote.client import Location
from tensorreplay.remote.fleet import Fleet
from tensorreplay.remote.link import Owner, check_arguments
from tensorreplay.remote.runtime import Edits
from tensorreplay.remote.shard import Shard, check_sampler
from tensorreplay.remote.sharded_client import Settings, ShardedClient, shard_folders
from tensorreplay.remote.signatures import RayOptions, with_buffer_options
from tensorreplay.samplers import Sampler


class ShardedOptions(RayOptions, total=False):
    """The arguments of a sharded buffer, unless it is given a `replay_buffer_cls`."""

    priority_key: Any
    keep_episodes: bool
    checkpoint_dir: Location | None
    checkpoint_interval: float | None
    timeout: float | None


class ShardedReplayBuffer(Owner[ShardedClient], ShardedClient):
    """An ensemble of buffers in Ray actors that is written and sampled like one buffer.

    A sample is flat, grouped by shard, and has `("index", "buffer_ids")` and `("index", "index")`.

    Args:
        num_shards: How many actors to start. Each gets a copy of the storage, of its full size.
        replay_buffer_cls: The class of each shard, to which all other arguments go.
        prefetch: How many batches each client keeps under way. Needs `batch_size`.
        keep_episodes: Sends all rows of an episode to one shard.
        checkpoint_dir: A folder that every node sees. Shards start and restart from it.
        checkpoint_interval: Seconds between the saves of a shard that has changed, or None.
        timeout: Seconds after which a silent shard is left out, or None.
        ray_init_config: As for `RayReplayBuffer`, and so are `transport` and its options.
        remote_config: Actor options for all shards, or a list with those of each.

    >>> with ShardedReplayBuffer(2, storage=LazyTensorStorage(8)) as rb:  # doctest: +SKIP
    ...     rb.extend(TensorDict(x=torch.arange(4), batch_size=[4]))["buffer_ids"], len(rb)
    (tensor([0, 0, 1, 1]), 4)
    """

    @overload
    def __init__(self, num_shards: Int, **options: Unpack[ShardedOptions]) -> None: ...

    @overload
    def __init__(
        self, num_shards: Int, *, replay_buffer_cls: type[ReplayBuffer], **kwargs: Any
    ) -> None: ...

    @with_buffer_options
    def __init__(
        self,
        num_shards: Int,
        *,
        replay_buffer_cls: type[ReplayBuffer] = TensorDictReplayBuffer,
        batch_size: Int | None = None,
        prefetch: Int | None = None,
        generator: torch.Generator | None = None,
        keep_episodes: bool = True,
        checkpoint_dir: Location | None = None,
        checkpoint_interval: float | None = 60.0,
        timeout: float | None = 60.0,
        ray_init_config: dict[str, Any] | None = None,
        remote_config: dict[str, Any] | Sequence[dict[str, Any]] | None = None,
        transport: str = "auto",
        transport_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        count = positive_int("num_shards", num_shards)
        check_arguments(self, replay_buffer_cls, transport, transport_options, kwargs)
        if isinstance(kwargs.get("sampler"), Sampler):
            check_sampler(kwargs["sampler"])
        if prefetch and batch_size is None:
            raise ValueError("prefetch needs a batch_size, given to the buffer's constructor")
        for name, value in (("checkpoint_interval", checkpoint_interval), ("timeout", timeout)):
            if value is not None and not non_negative(name, value):
                raise ValueError(f"{name} must be above 0, or None")
        configs = remote_config or {}
        configs = [configs] * count if isinstance(configs, dict) else list(configs)
        if len(configs) != count:
            raise ValueError(f"got {len(configs)} remote configs for {count} shards")
        settings = Settings(
            Edits(uuid.uuid4().hex),
            None if batch_size is None else positive_int("batch_size", batch_size),
            positive_int("prefetch", prefetch) if prefetch else 0,
            keep_episodes,
            checkpoint_dir is not None,
        )
        folders = [None] * count if checkpoint_dir is None else shard_folders(checkpoint_dir, count)
        links = self._launch(
            Shard,
            [
                (replay_buffer_cls, (), kwargs, settings.edits, f, checkpoint_interval)
                for f in folders
            ],
            [{"max_restarts": -1, "scheduling_strategy": "SPREAD", **given} for given in configs],
            ray_init_config,
            [f"shard-{shard}-of-{count}" for shard in range(count)],
        )
        super().__init__(Fleet(links, timeout), settings, 0)
        self._clients = 0
        self.set_rng(generator)
        try:
            self._check_folders(checkpoint_dir)
        except BaseException:
            self.close()
            raise

    def _check_folders(self, checkpoint_dir: Location | None) -> None:
        fleet, shards = self._fleet, range(self.num_shards)
        files = [found for found in fleet.demand(fleet.each(shards, "files")).values() if found]
        if len(set(files)) < len(files):
            raise ValueError(
                "shards on one machine cannot share a scratch_dir: pass the storage itself, or a "
                "function that makes a new folder"
            )
        resumed = fleet.demand(fleet.each(shards, "resumed"))
        if any(resumed.values()) and (lacking := [s for s in shards if not resumed[s]]):
            message = f"{checkpoint_dir} has no checkpoint of shards {lacking}, which start empty"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def client(self) -> ShardedClient:
        """Return a small, picklable handle with its own random stream and turn of shards."""
        self.start()
        self._clients += 1
        return ShardedClient(
            Fleet(self._fleet.links, self._fleet.timeout), self._settings, self._clients
        )

    def _forget(self) -> None:
        self._settings.edits.delete()
