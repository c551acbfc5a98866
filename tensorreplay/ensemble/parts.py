"""The storages and writers of an ensemble's members, each seen as one part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from tensorreplay.arena import Part
from tensorreplay.arena.part import Arguments
from tensorreplay.buffers.transforms import Transform
from tensorreplay.checkpoint.checkpointers import StorageEnsembleCheckpointer
from tensorreplay.ensemble import labels
from tensorreplay.ensemble.splitting import group_rows
from tensorreplay.schema.batches import copy_row
from tensorreplay.storages import Storage, indexing
from tensorreplay.storages.labels import INDEX
from tensorreplay.writers import Writer

UNROUTED = (
    "an ensemble's own writes are disabled: write through its members, as in rb[i].extend(data), "
    "or give it a routing_key or a routing_dim for add() and extend()"
)


def members_of(kind: type, parts: Sequence[Any]) -> tuple[Any, ...]:
    """Return `parts` if there are any and each is a `kind`."""
    if not parts:
        raise ValueError("an ensemble needs at least one member")
    for part in parts:
        if not isinstance(part, kind):
            raise TypeError(f"expected a tensorreplay {kind.__name__}, got {type(part).__name__}")
    return tuple(parts)


def select(index: Any, count: int) -> int | list[int] | None:
    """Return the member that `index` names, or a list of several, or None for `:` and `...`."""
    if isinstance(index, tuple):
        if len(index) != 1:
            raise IndexError(f"expected one index of members, got {len(index)}")
        index = index[0]
    if index is Ellipsis or (isinstance(index, slice) and index == slice(None)):
        return None
    chosen = indexing.positions(index, count, count)
    if chosen.ndim > 1:
        raise RuntimeError(f"an index of members has at most one dimension, got {chosen.ndim}")
    if not chosen.size:
        raise IndexError(f"{index!r} selects no member")
    return chosen.tolist()


def _width(storage: Storage) -> int:
    """Return the most coordinates that the index of a row has."""
    return max(map(_width, storage.member_storages), default=storage.ndim)


class StorageEnsemble(Storage):
    """Several storages, each with an optional transform for reads. Its length counts them.

    >>> storages = StorageEnsemble(TensorStorage(torch.zeros(3)), TensorStorage(torch.ones(5)))
    >>> len(storages), len(storages[1])
    (2, 5)
    """

    _default_checkpointer = StorageEnsembleCheckpointer

    def __init__(
        self, *storages: Storage, transforms: Sequence[Transform | None] | None = None
    ) -> None:
        self._storages: tuple[Storage, ...] = members_of(Storage, storages)
        if transforms is not None and len(transforms) != len(storages):
            raise TypeError(f"got {len(transforms)} transforms for {len(storages)} storages")
        self._transforms = transforms
        super().__init__(1)

    @property
    def max_size(self) -> int:  # type: ignore[override]
        """The members' capacities together."""
        return sum(storage.max_size for storage in self._storages)

    @property
    def member_storages(self) -> tuple[Storage, ...]:  # type: ignore[override]
        return self._storages

    @property
    def member_transforms(self) -> Sequence[Transform | None]:
        """The transform for each member's reads, or None."""
        return self._transforms or [None] * len(self)

    @property
    def keeps_rows_as(self) -> str:
        return "members"

    def reseat(self, storages: Sequence[Storage], transforms: Sequence[Transform]) -> None:
        """Be made of these storages from now on."""
        self._storages, self._transforms = tuple(storages), transforms
        vars(self).pop("grid", None)
        self._arguments = (self._storages, {})

    def _recipe(self) -> Arguments:
        return self._arguments

    def _parts(self) -> dict[str, Part]:
        return {str(number): storage for number, storage in enumerate(self._storages)}

    def __len__(self) -> int:
        return len(self._storages)

    def attach(self, buffer: Any) -> None:
        if not isinstance(buffer, Part):
            raise TypeError("attach to a member's storage: an ensemble has no rows of its own")

    def get(self, item: Any) -> list[tuple[int, Any]]:
        """Return (member, rows) for each line of `item["buffer_ids"]` and `item["index"]`."""
        found = []
        for member, rows in zip(item.get("buffer_ids").tolist(), item.get("index"), strict=True):
            storage = self._storages[member]
            data = storage.get(rows if storage.ndim == 1 else rows.unbind(-1))
            transform = self.member_transforms[member]
            found.append((member, transform(copy_row(data)) if transform else data))
        return found

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise RuntimeError(UNROUTED)

    def add(self, value: Any) -> None:
        """Refuse: rows are written through a member."""
        raise RuntimeError(UNROUTED)

    extend = add

    def as_dataset(self) -> NoReturn:
        """Refuse, as its rows have no order in common."""
        raise NotImplementedError("a StorageEnsemble is no flat dataset: read its member storages")

    def __getitem__(self, index: Any) -> Any:
        index, *rows = index if isinstance(index, tuple) else (index,)
        chosen = select(index, len(self))
        if isinstance(chosen, int):
            return self._storages[chosen][tuple(rows)] if rows else self._storages[chosen]
        if rows:
            return [self[(member, *rows)] for member in chosen or range(len(self))]
        if chosen is None:
            return self
        transforms = self._transforms and [self._transforms[member] for member in chosen]
        return StorageEnsemble(
            *(self._storages[member] for member in chosen), transforms=transforms
        )

    def _empty(self) -> None:
        for storage in self._storages:
            storage._empty()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._storages))})"


class WriterEnsemble(Writer):
    """The writers of an ensemble's members. It writes nothing itself.

    >>> writers = WriterEnsemble(RoundRobinWriter(), ImmutableDatasetWriter())
    >>> writers[1]
    ImmutableDatasetWriter()
    """

    member_ids: Sequence[int] = ()
    """What samples call the members, if not by their places."""

    def __init__(self, *writers: Writer) -> None:
        super().__init__()
        self._writers: tuple[Writer, ...] = members_of(Writer, writers)

    def _parts(self) -> dict[str, Part]:
        return {str(number): writer for number, writer in enumerate(self._writers)}

    @property
    def member_writers(self) -> tuple[Writer, ...]:
        """The members' writers, in order."""
        return self._writers

    def reseat(self, writers: Sequence[Writer]) -> None:
        """Be made of these writers from now on."""
        self._writers = tuple(writers)
        self._arguments = (self._writers, {})

    def register_storage(self, storage: Storage) -> None:
        """Give each writer that has no storage yet its own of a `StorageEnsemble`."""
        if not isinstance(storage, StorageEnsemble):
            raise TypeError(f"expected a StorageEnsemble, got {type(storage).__name__}")
        if len(storage) != len(self):
            raise ValueError(f"got {len(self)} writers for {len(storage)} storages")
        for writer, own in zip(self._writers, storage.member_storages, strict=True):
            if writer._slot_owner() is None:
                writer.register_storage(own)
        self._storage = storage

    def generations_of(self, index: Any) -> torch.Tensor:
        """Return the generations of the rows at a sample's `index`, or at a routed write's."""
        address = labels.address_of(index)
        ids, slots, inner = labels.flat(address)
        pairs = zip(self._writers, self._storage.member_storages, strict=True)
        members = dict(zip(self.member_ids or range(len(self)), pairs, strict=True))
        wide, found = _width(self._storage) > 1, np.empty_like(slots)
        found = found[..., 0] if wide else found
        for number, rows in group_rows(ids):
            if number not in members:
                raise ValueError(f"member ids must lie in {list(members)}, got {number}")
            writer, storage = members[number]
            own: Any = slots[rows]
            if isinstance(writer, WriterEnsemble) and inner is not None:
                own = own[..., 0] if wide and _width(storage) == 1 else own
                path = {labels.BUFFER_IDS: inner[rows, 0], labels.INNER_IDS: inner[rows, 1:]}
                own = {INDEX: own, **path}
            elif wide:
                own = torch.from_numpy(own).unbind(-1)[: storage.ndim]
            found[rows] = writer.generations_of(own).numpy(force=True)
        return torch.from_numpy(found.reshape((*address.ids.shape, *found.shape[1:])))

    def _empty(self, empty_write_count: bool = True) -> None:
        for writer in self._writers:
            writer._empty(empty_write_count)

    @property
    def tracks_generations(self) -> bool:  # type: ignore[override]
        """Whether every member's writer does."""
        return all(writer.tracks_generations for writer in self._writers)

    @property
    def _write_count(self) -> int:
        return sum(writer._write_count for writer in self._writers)

    @_write_count.setter
    def _write_count(self, value: int) -> None:
        raise RuntimeError(UNROUTED)

    def add(self, data: Any = None) -> Any:
        raise NotImplementedError(UNROUTED)

    def extend(self, data: Any = None) -> torch.Tensor:
        raise NotImplementedError(UNROUTED)

    def __len__(self) -> int:
        return len(self._writers)

    def __getitem__(self, index: Any) -> Any:
        chosen = select(index, len(self))
        if isinstance(chosen, int):
            return self._writers[chosen]
        return self if chosen is None else WriterEnsemble(*(self._writers[i] for i in chosen))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._writers))})"
