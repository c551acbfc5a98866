"""Draw one batch from all shards, as one buffer that held all their rows would."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import torch

from tensorreplay.arena import RandomStream
from tensorreplay.ensemble.splitting import split_by_mass
from tensorreplay.remote import addressing
from tensorreplay.remote.fleet import TRIES, Fleet
from tensorreplay.remote.shard import Standing
from tensorreplay.schema.batches import join_rows
from tensorreplay.schema.private_api import get_entry, set_entry
from tensorreplay.storages.labels import INDEX, WEIGHT
from tensorreplay.storages.picking import Keys


class _Order(NamedTuple):
    """Requests under way: how many draws each shard owes, and the references of the replies."""

    shares: dict[int, int]
    sent: dict[int, Any]


class Drawer:
    """Splits a batch over the shards by their masses, and corrects the weights.

    A draw asks for the masses and then for the rows. One that is ordered ahead takes a single
    round trip, as it goes by the masses that came with the last batch.
    """

    def __init__(self, fleet: Fleet, stream: RandomStream, is_tensordict: bool) -> None:
        self._fleet, self._stream, self._is_tensordict = fleet, stream, is_tensordict
        self.ahead: collections.deque[_Order] = collections.deque()

    def masses(self, size: int) -> dict[int, Standing]:
        """Ask the shards for their masses."""
        replies = self._fleet.ask_alive("draw", size, 0, 0, False)
        return {shard: Standing(*mass) for shard, (mass, _) in replies.items()}

    def draw(
        self, size: int, with_info: bool, prefetch: int, keys: Keys | None = None
    ) -> tuple[Any, Any]:
        """Return a batch and its info, and leave `prefetch` more orders under way."""
        with_info = with_info or bool(prefetch) or not self._is_tensordict
        order = self.ahead.popleft() if prefetch and self.ahead else None
        parts: list[tuple[int, Standing, Any, Any]] = []
        masses: dict[int, Standing] = {}
        missing, failures = None, 0
        while missing != 0:  # Other shards make up for one that has died or been emptied.
            if failures == TRIES:
                raise self._fleet.given_up()
            if order is None:
                masses = self.masses(size)
                order = self._order(masses, size, missing, with_info, False, keys)
            missing = sum(order.shares.values())
            replies = self._fleet.receive(order.sent)
            failures += len(replies) < len(order.sent)
            for shard, (mass, part) in replies.items():
                masses[shard] = Standing(*mass)
                if part is not None:
                    batch, info = part
                    parts.append((shard, masses[shard], batch, info))
                    missing -= order.shares[shard]
            order = None
        if prefetch:
            self._order_ahead(masses, size, prefetch)
        return self._assemble(parts, masses, with_info)

    def _order_ahead(self, masses: dict[int, Standing], size: int, prefetch: int) -> None:
        unknown = Standing(next(iter(masses.values())).draws, 0.0)
        masses = {shard: masses.get(shard, unknown) for shard in self._fleet.alive()}
        while len(self.ahead) < prefetch and any(mass.total for mass in masses.values()):
            self.ahead.append(self._order(masses, size, None, True, True))

    def _order(
        self,
        masses: dict[int, Standing],
        size: int,
        draws: int | None,
        with_info: bool,
        ask_all: bool,
        keys: Keys | None = None,
    ) -> _Order:
        totals = [mass.total for mass in masses.values()]
        if not any(totals):
            raise self._why_not(size)
        draws = next(iter(masses.values())).draws if draws is None else draws
        counts = split_by_mass(self._stream, totals, draws)
        seeds = [self._stream.seed() for _ in totals]
        shares = dict(zip(masses, counts, strict=True))
        requests = {
            shard: ("draw", size, share, seed, with_info, keys)
            for (shard, share), seed in zip(shares.items(), seeds, strict=True)
            if share or ask_all
        }
        return _Order(shares, self._fleet.send(requests))

    def _why_not(self, size: int) -> Exception:
        """Return the error that the fullest shard gives for a sample."""
        fleet = self._fleet
        fullest = max(fleet.usable(), key=lambda shard: fleet.statuses[shard].length)
        try:
            fleet.ask({fullest: ("call", "sample", (size,), {})})
        except Exception as error:
            return error
        return RuntimeError("Cannot sample from an empty storage.")

    def _assemble(
        self,
        parts: list[tuple[int, Standing, Any, Any]],
        masses: dict[int, Standing],
        with_info: bool,
    ) -> tuple[Any, Any]:
        shards, own, rows, infos = zip(*parts, strict=True)
        least = min((mass.least for mass in (*own, *masses.values()) if mass.least), default=0.0)
        scales = [(mass.least / least) ** -mass.beta if mass.least else 1.0 for mass in own]
        batch, info = join_rows(rows, fill=True), None
        if self._is_tensordict:
            _relabel(batch, shards, scales, [len(part) for part in rows], batch.batch_size)
        if with_info:
            for part in infos:
                if isinstance(part[INDEX], tuple):
                    part[INDEX] = torch.stack(part[INDEX], -1)
                    part[_COORDINATES] = True
            info = join_rows(infos, fill=True)
            shape = info[INDEX].shape[: -1 if info.pop(_COORDINATES, False) else None]
            _relabel(info, shards, scales, [len(part[INDEX]) for part in infos], shape)
        return batch, info


_COORDINATES = "index_has_coordinates"


def _relabel(target: Any, shards: Any, scales: Any, counts: list[int], shape: Any) -> None:
    """Turn the shards' own indices and weights into those of the whole buffer."""
    put = dict.__setitem__ if isinstance(target, dict) else set_entry
    ids = addressing.per_row(shards, counts, shape)
    device = getattr(target, "device", None)
    put(target, INDEX, addressing.located(ids, get_entry(target, INDEX), device))
    weights = get_entry(target, WEIGHT)
    if weights is not None and any(scale != 1 for scale in scales):
        put(target, WEIGHT, weights * addressing.per_row(scales, counts, weights.shape).to(weights))
