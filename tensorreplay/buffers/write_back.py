"""The way back from a sample to its rows: `update`, which ends in a conditional `Patch`."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase

from tensorreplay.buffers.conditional import ConditionalUpdateResult, Patch, slots_at
from tensorreplay.buffers.metadata import MASKS
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.selection import has_keys
from tensorreplay.errors import SchemaError
from tensorreplay.indexes.updates import entries_on_host
from tensorreplay.schema import Path, as_path, jagged, show_key
from tensorreplay.schema.batches import take_rows
from tensorreplay.schema.private_api import get_entry
from tensorreplay.schema.transfers import send
from tensorreplay.storages import LazyTensorStorage, ListStorage, Storage, indexing
from tensorreplay.storages.labels import GENERATION, INDEX, RESERVED
from tensorreplay.transaction import Pending

Values: TypeAlias = Mapping[Any, Any] | TensorDictBase
Shape = tuple[int, ...]
NO_GENERATIONS = (
    f"update() cannot tell whether this sample's rows were overwritten, as it has no {GENERATION!r}"
    ". Give the buffer a writer with track_generations=True, and keep that key in the sample."
)


class Returned(NamedTuple):
    """A sample and the values for it. Each array has a line for each element of `shape`."""

    shape: Shape
    places: np.ndarray
    """The sample's index."""
    generations: np.ndarray | None
    real: np.ndarray | None
    """False on padding, or None if the sample has no mask."""
    values: dict[Path, torch.Tensor]
    origin: np.ndarray
    """The index in the memory that the sample has it in."""

    @classmethod
    def of(cls, sample: Any, index: np.ndarray, shape: Shape, values: Values) -> Returned:
        """Flatten a sample whose `index` begins with `shape`."""
        count, real = math.prod(shape), None
        generations = get_entry(sample, GENERATION)
        if generations is not None:
            generations = indexing.as_array(generations).reshape(-1)
            if len(generations) != count:
                raise ValueError(f"{GENERATION!r} and {INDEX!r} differ in size")
        for key in MASKS:
            mask = get_entry(sample, key)
            if mask is not None and math.prod(mask.shape) == count:
                flags = torch.as_tensor(mask).numpy(force=True).reshape(-1).astype(bool)
                real = flags if real is None else real & flags
        lines = {path: in_lines(path, value, shape) for path, value in tensors_in(values)}
        flat = index.reshape(count, *index.shape[len(shape) :])
        return cls(shape, flat, generations, real, lines, index)

    def at(self, rows: Any) -> Returned:
        """Return some of the lines."""
        return self._replace(
            places=self.places[rows],
            generations=None if self.generations is None else self.generations[rows],
            real=None if self.real is None else self.real[rows],
            values={path: take_rows(value, rows) for path, value in self.values.items()},
        )


def tensors_in(values: Values, under: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Yield the leaves of a dict or a TensorDict, detached."""
    if not has_keys(values):
        raise TypeError(f"values must be a dict or a TensorDict, got {type(values).__name__}")
    for key, value in values.items():
        path = (*under, *as_path(key))
        if isinstance(value, torch.Tensor):
            yield path, value.detach()
        elif isinstance(value, Mapping | TensorDictBase):
            yield from tensors_in(value, path)
        else:
            try:
                tensor = torch.from_numpy(np.array(value))
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(
                    f"{show_key(path)}: update() writes tensors, got {type(value).__name__}"
                ) from None
            yield path, tensor


def in_lines(path: Path, value: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Merge the dimensions of `value` that stand for `shape`. One of the two may be flat."""
    count, own = math.prod(shape), tuple(value.shape)
    if value.is_nested:
        if own[0] == count:
            return value
    elif own[: len(shape)] == shape:
        return value.reshape(count, *own[len(shape) :])
    for dims in () if value.is_nested else range(1, len(own) + 1):
        if math.prod(own[:dims]) == count:
            lead, wanted = _squeezed(own[:dims]), _squeezed(shape)
            if lead == wanted or len(lead) == 1 or len(wanted) == 1:
                return value.reshape(count, *own[dims:])
    raise SchemaError(
        f"{show_key(path)} has shape {list(own)}, which does not begin with the sample's "
        f"{list(shape)}"
    )


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def returned_to(storage: Storage, sample: Any, values: Values) -> Returned:
    """Read a sample of one buffer, or its info."""
    index = get_entry(sample, INDEX) if has_keys(sample) else None
    if index is None or has_keys(index):
        raise KeyError(
            f"update() needs a sample, or its info, with an {INDEX!r} of this buffer's. "
            "An ensemble's sample goes to the ensemble."
        )
    if isinstance(index, tuple):
        parts = [indexing.as_array(part) for part in index]
        array = parts[0][..., None] if len(parts) == 1 else np.stack(parts, -1)
        return Returned.of(sample, array, parts[0].shape, values)
    if not getattr(index, "is_cpu", True):
        (sample,), (index,) = entries_on_host([sample], (GENERATION, *MASKS), index)
    array = indexing.as_array(index)
    coordinates = storage.ndim > 1 or (array.ndim > 1 and array.shape[-1] == 1)
    return Returned.of(sample, array, array.shape[:-1] if coordinates else array.shape, values)


def update(parts: BufferParts, sample: Any, values: Values) -> ConditionalUpdateResult:
    """Do a buffer's method of this name."""
    returned = returned_to(parts.storage, sample, values)
    with parts.storage.mutex:
        updated = prepare(parts, returned).commit()
    track_generations([parts])
    return result_of(updated.reshape(returned.shape))


def result_of(updated: torch.Tensor) -> ConditionalUpdateResult:
    """Return what `update` does."""
    return ConditionalUpdateResult(updated=updated, batch_size=updated.shape)


def track_generations(buffers: Iterable[BufferParts]) -> None:
    """Have the later samples of buffers that are written back to carry their generations."""
    for parts in buffers:
        if not (parts.writer.tracks_generations or parts.sampler.draw_traits.generations):
            parts.writer.tracks_generations = True
            for listener in list(parts.storage.listeners):
                listener.buffer._bind()


def prepare(
    parts: BufferParts,
    returned: Returned,
    added_keys: Iterable[Any] = (),
    drawn: Sequence[np.ndarray] = (),
) -> Pending[torch.Tensor]:
    """Check an update, which gives the lines that found their row. The caller holds the lock.

    An ensemble gives the `added_keys` of its views, and all that it has `drawn` from this buffer.
    """
    storage = parts.storage
    if not (storage.supports_conditional_update or isinstance(storage, ListStorage)):
        raise RuntimeError(f"update() cannot write single keys of a {type(storage).__name__}")
    slots = slots_at(storage, returned.places)
    live = (slots >= 0) & (slots < len(storage))
    if not live.any():
        return Pending(lambda: torch.from_numpy(live))
    generations = returned.generations
    if returned.real is not None:
        live &= returned.real
    elif generations is None and (masks := {*parts.added_keys, *added_keys} & {*MASKS}):
        raise KeyError(f"the sample has no {masks.pop()!r}, so its padding cannot be told")
    if storage.journal.removed is not None:
        live[live] = storage.journal.removed[slots[live]] == 0
    if generations is None:
        together = slots_at(storage, np.concatenate(drawn)) if drawn else slots
        watches = (each.parts.watch for each in storage.listeners)
        known_by = together[together >= 0], returned.origin
        ticks = [tick for watch in watches if watch for tick in watch.ticks_of(*known_by)]
        generations = _deduced_generations(storage, slots, live, ticks)
    live[live] = storage.journal.writes[slots[live]] - 1 == generations[live]
    first = torch.from_numpy(slots[live][:1] if live.any() else np.zeros(1, np.int64))
    ragged = [path for path in returned.values if path in storage.ragged]  # Stored yet or not.
    columns = {p: _column(storage, p, first) for p in returned.values if p not in ragged}
    returned = returned._replace(values=_as_stored(returned.values, ragged))
    width = _width(storage, returned, columns, slots)
    steps = live.reshape(-1, width)
    kept = np.flatnonzero(steps.any(1))
    rows = torch.from_numpy(slots[::width][kept])
    values = {path: take_rows(returned.values[path], kept) for path in ragged}
    for path, column in columns.items():
        value = returned.values[path].reshape(len(steps), *column.shape[1:])
        value = value if len(kept) == len(steps) else take_rows(value, kept)
        masks_of_key = [] if steps[kept].all() else [torch.from_numpy(steps[kept])]
        if parts.rules is not None and len(kept):
            masks_of_key += parts.rules.real_parts(storage, path, rows)
        values[path] = _merged(storage, path, rows, value, masks_of_key)
    current = storage.journal.writes[rows.numpy()] - 1
    patch = Patch(storage, rows.numpy(), current, values, None, False)
    return patch.prepare().then(lambda _: torch.from_numpy(live))


def _as_stored(
    values: dict[Path, torch.Tensor], ragged: Container[Path]
) -> dict[Path, torch.Tensor]:
    """Refuse padding for a ragged key. Make a member's rows of one width plain again."""
    found = dict(values)
    for path, value in values.items():
        if path in ragged and not value.is_nested:
            raise SchemaError(
                f"{show_key(path)} is ragged, so padding would be stored as values. Pass a jagged "
                "tensor, such as torch.nested.masked_select(values, mask)."
            )
        if value.is_nested and path not in ragged:
            flat, offsets = jagged.parts_of(value)
            if len(lengths := offsets.diff().unique()) > 1:
                raise SchemaError(f"{show_key(path)} is not ragged, but its rows differ")
            found[path] = flat.unflatten(0, (len(offsets) - 1, int(lengths[0])))
    return found


def _deduced_generations(
    storage: Storage, slots: np.ndarray, live: np.ndarray, ticks: list[int]
) -> np.ndarray:
    """Work out the generations of a sample that has none, from when it was drawn, or refuse."""
    journal = storage.journal
    first = int(isinstance(storage, LazyTensorStorage | ListStorage))  # Else rows came unwritten.
    now, stamps = (each.take(slots, mode="clip") for each in (journal.writes, journal.stamps))
    same = (now == first) | (stamps <= min(ticks, default=-1))
    if (live & ~same & (stamps <= max(ticks, default=math.inf))).any():
        raise RuntimeError(NO_GENERATIONS)
    return np.where(same, now - 1, -1)


def _column(storage: Storage, path: Path, slot: torch.Tensor) -> torch.Tensor:
    if path[0] in RESERVED:
        raise KeyError(f"{show_key(path)} describes a sample: pass only the keys to write")
    try:
        column = storage.read_column(path, slot)
    except KeyError:
        raise KeyError(
            f"the rows have no {show_key(path)}, and update() adds no key. Write it with the rows, "
            "as zeros if need be."
        ) from None
    if not isinstance(column, torch.Tensor):
        raise SchemaError(f"{show_key(path)} is not stored as a tensor")
    return column


def row_shape(storage: Storage) -> Shape:
    """Return the batch dimensions that a row has of its own, as a whole trajectory does."""
    if (columns := storage.current_columns()) is not None:
        return columns.layout.root.shape
    if isinstance(storage, ListStorage) and len(storage):
        return tuple(getattr(storage.get(0), "batch_size", ()))
    return ()


def _width(
    storage: Storage, returned: Returned, columns: dict[Path, torch.Tensor], slots: np.ndarray
) -> int:
    """Check the values against the columns, and return how many lines make one row."""
    own, dims = row_shape(storage), 0
    for number, (path, column) in enumerate(columns.items()):
        value = returned.values[path]
        if not number and _squeezed(value.shape[1:]) != _squeezed(column.shape[1:]):
            dims = len(own)
        if _squeezed(value.shape[1:]) != _squeezed(column.shape[1 + dims :]):
            raise SchemaError(
                f"{show_key(path)}: expected shape {list(column.shape[1 + dims :])} for each "
                f"element of the sample, got {list(value.shape[1:])}"
            )
        if not torch.can_cast(value.dtype, column.dtype):
            raise SchemaError(f"{show_key(path)}: expected {column.dtype}, got {value.dtype}")
    width, shape = math.prod(own[:dims]), returned.shape
    if width > 1:
        whole = not len(slots) % width and (len(shape) == 1 or math.prod(shape[1:]) >= width)
        if not whole or (slots.reshape(-1, width) != slots[::width, None]).any():
            raise SchemaError(
                f"rows have the batch size {list(own)}, and the sample does not say which of "
                "their steps it has kept: update them whole"
            )
    return width


def _merged(
    storage: Storage, path: Path, rows: torch.Tensor, value: torch.Tensor, masks: list[torch.Tensor]
) -> torch.Tensor:
    """Return `value`, with what is stored wherever a mask over its first dimensions is off."""
    if all(mask.all() for mask in masks):
        return value
    stored = storage.read_column(path, rows)
    dtype = stored.dtype if stored.is_floating_point() else value.dtype  # Writes check integers.
    value = value.to(dtype) if value.is_cpu else value  # A device may lack the host's dtype.
    stored, merged = stored.to(dtype), send(value, stored.device).to(dtype)
    for mask in masks:
        flags = send(mask, stored.device).reshape(-1, 1)
        merged = merged.reshape(len(flags), -1).where(flags, stored.reshape(len(flags), -1))
    return merged.reshape(stored.shape)
