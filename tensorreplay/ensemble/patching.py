"""Conditional updates of rows that belong to several members."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.arena.locks import Held
from tensorreplay.buffers.conditional import ConditionalUpdateResult, check_patch
from tensorreplay.ensemble import routing
from tensorreplay.ensemble.membership import Membership


class Patching(Membership):
    """Part of `ReplayBufferEnsemble`."""

    def update_if_present(
        self,
        *,
        index: TensorDictBase,
        generation: torch.Tensor,
        patch: Mapping[Any, torch.Tensor] | TensorDictBase,
        version_key: Any = None,
        version: int | torch.Tensor | None = None,
        require_newer: bool = False,
    ) -> ConditionalUpdateResult:
        """Patch the rows at a sample's `index`, or a routed write's, that are still stored.

        It works as a member's own method does. A patch that one member refuses changes none.
        """
        if not routing.is_container(index):
            raise TypeError(
                "index must be a sample's 'index' entry, or what a routed write returned"
            )
        if (version_key is None) != (version is None):
            raise ValueError("version_key and version must be provided together")
        if not self._needed().generations:
            raise RuntimeError(
                "Conditional updates need generations: give the members writers with "
                "track_generations=True"
            )
        address = routing.address_of(index)
        shape = address.ids.shape
        ids, slots, inner = routing.flat(address)

        def per_record(name: Any, value: Any) -> torch.Tensor:
            value = torch.as_tensor(value)
            if value.shape[: len(shape)] != shape and value.shape[:1] != ids.shape:
                raise ValueError(
                    f"{name!r} has shape {list(value.shape)}, but index has {list(shape)}"
                )
            lead = len(shape) if value.shape[: len(shape)] == shape else 1
            return value.reshape(len(ids), *value.shape[lead:])

        entries = patch.items(True, True) if isinstance(patch, TensorDictBase) else patch.items()
        values = {key: per_record(key, value) for key, value in entries}
        generation = per_record("generation", generation)
        versions = None
        if isinstance(version, torch.Tensor) and version.numel() > 1:
            versions = per_record("version", version)
        updated, rejected = (torch.zeros(len(ids), dtype=torch.bool) for _ in range(2))
        with self._storage._lock:
            routes = [(m, rows) for m, rows in routing.route(self, ids, inner) if m is not None]
            with Held([member.buffer._storage for member, _ in routes]):
                patches = []
                for member, rows in routes:
                    own = {key: value[rows] for key, value in values.items()}
                    offered = version if versions is None else versions[rows]
                    place = (member.buffer._storage, routing.own_index(member, slots[rows]))
                    with member.blamed():
                        checked = check_patch(
                            *place, generation[rows], own, version_key, offered, require_newer
                        )
                    patches.append((rows, checked))
                for rows, checked in patches:
                    result = checked.apply()
                    updated[rows] = result.updated
                    if result.version_rejected is not None:
                        rejected[rows] = result.version_rejected
        return ConditionalUpdateResult(
            updated=updated.reshape(shape),
            version_rejected=None if version_key is None else rejected.reshape(shape),
            batch_size=shape,
        )
