"""Each stored row's score, under a tree that finds the lowest ones or draws from their softmax."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

from tensorreplay.arena import ArraySpec, Role
from tensorreplay.arena.dtypes import has_float64
from tensorreplay.indexes.drawable import Sifted
from tensorreplay.indexes.updates import check_reduction, reduce_masked, reduce_rows
from tensorreplay.kernels import score_kernels
from tensorreplay.kernels import scores as trees
from tensorreplay.kernels.scores import FAN_OUT, SHARE, TOP, WIDE, is_wide
from tensorreplay.schema import NestedKey, Path, as_path, show_key
from tensorreplay.schema.batches import take_rows
from tensorreplay.schema.private_api import get_entry
from tensorreplay.storages import ListStorage, Storage

_CHUNK = 1 << 16
_EXACT: dict[str, Callable[[list[int]], int | Fraction]] = {
    "max": max,
    "min": min,
    "mean": lambda values: Fraction(sum(values), len(values)),
    "median": statistics.median_low,
    "sum": sum,
}

Reader = Callable[[Path], torch.Tensor]
"""Returns one key of some rows that are alike, with the rows along the first dimension."""


def given_rows(data: Any, batched: bool) -> list[Reader]:
    """Return readers for the rows of a write: one for them all, or one each if they may differ."""
    if batched and type(data) is not TensorDict and isinstance(data, (list, LazyStackedTensorDict)):
        rows = data if isinstance(data, list) else data.unbind(0)
        return [reader for row in rows for reader in given_rows(row, False)]
    if type(data) is not TensorDict and not is_tensor_collection(data):
        raise RuntimeError(
            f"only TensorDicts and tensorclasses can be ranked, got {type(data).__name__}"
        )
    if batched and not data.batch_size:
        raise RuntimeError("extend() needs a batch dimension. Use add() for one row.")

    def read(path: Path) -> torch.Tensor:
        values = get_entry(data, path[0] if len(path) == 1 else path)
        if not isinstance(values, torch.Tensor):
            raise KeyError(f"the {show_key(path)} is missing from the data, or is not a tensor")
        return values if batched else values[None]

    return [read]


def rows_at(storage: Storage, slots: np.ndarray) -> list[Reader]:
    """Return readers for stored rows, as `given_rows` does."""
    if isinstance(storage, ListStorage):
        return [given_rows(storage.get(slot), False)[0] for slot in slots.tolist()]
    index = torch.from_numpy(slots)
    return [lambda path: storage.read_column(path, index)]


def all_rows(storage: Storage) -> list[Reader]:
    """Return readers for every stored row, without a copy where the storage has columns."""
    length = len(storage)
    if length and (columns := storage.current_columns()) is not None:
        return [lambda path: take_rows(columns.column(path), slice(length))]
    return rows_at(storage, np.arange(length)) if length else []


def as_numbers(values: torch.Tensor) -> np.ndarray:
    """Return a tensor as NumPy, widening a dtype that NumPy or Numba lacks."""
    if values.dtype.is_floating_point and values.itemsize < 4:
        values = values.float()
    return (
        values.numpy() if values.is_cpu and not values.requires_grad else values.numpy(force=True)
    )


def valid_steps(read: Reader, mask_key: Path, values: torch.Tensor) -> torch.Tensor:
    """Return the [rows, time] mask of padded `values`."""
    mask = read(mask_key)
    if values.ndim < 2 or mask.shape[:2] != values.shape[:2] or math.prod(mask.shape[2:]) != 1:
        raise ValueError(
            f"the mask {show_key(mask_key)} needs one flag for each step of values of shape "
            f"{list(values.shape[1:])}, got shape {list(mask.shape[1:])}"
        )
    return mask.reshape(mask.shape[:2]).to(values.device, torch.bool)


class ScoreIndex(Sifted):
    """A row's score is the `reduction` of its values under `key`, where `mask_key` is true.

    The tree holds float64, which rounds large integers but keeps their order. Where it finds
    such scores equal, the rows themselves decide.
    """

    _caches: ClassVar[tuple[str, ...]] = ("_tree", "_starts", "_slots")
    _tree_rows: tuple[int, ...] = ()

    def __init__(self, key: NestedKey, reduction: str, mask_key: NestedKey | None = None) -> None:
        self.key, self.reduction = as_path(key), check_reduction(reduction)
        self.mask_key = None if mask_key is None else as_path(mask_key)
        super().__init__()

    def _bind(self) -> None:
        super()._bind()
        self._slots = self._arena.notes.get("slots", 0) if "tree" in self._arena else 0
        self._tree = self._arena.array("tree") if self._slots else np.zeros(0)
        self._starts = trees.level_starts(self._slots)

    def _restored(self) -> None:
        self.seen[0] = -1

    def scores_of(self, readers: list[Reader]) -> np.ndarray:
        """Return the scores of some rows: float64, or Python numbers if that would round any.

        A row without a valid step scores -inf.
        """
        if len(readers) == 1:
            return self._reduced(readers[0])
        return np.concatenate([np.zeros(0), *map(self._reduced, readers)])

    def _reduced(self, read: Reader) -> np.ndarray:
        values = read(self.key)
        if values.is_nested:
            paths = (self.key,) if self.mask_key is None else (self.key, self.mask_key)
            each = zip(*((row[None] for row in read(path).unbind()) for path in paths), strict=True)
            return self.scores_of([dict(zip(paths, row, strict=True)).__getitem__ for row in each])
        rows = values.shape[0]
        if values.ndim == 1 and self.mask_key is None:
            numbers = as_numbers(values)
            return numbers.astype(object if is_wide(numbers) else np.float64)
        if not values.numel():
            return np.full(rows, -np.inf)
        mask, values = None, values if has_float64(values.device) else values.cpu()
        if self.mask_key is not None:
            mask = valid_steps(read, self.mask_key, values)
            mask = mask[..., None].expand_as(values.reshape(*mask.shape, -1)).reshape(rows, -1)
        values = values.reshape(rows, -1)
        if not values.is_floating_point() and is_wide(as_numbers(values), values.shape[1]):
            return self._reduced_exactly(as_numbers(values), mask)
        if mask is None:
            values = reduce_rows(values, rows, self.reduction)
        else:
            values = reduce_masked(values.double(), mask, self.reduction)
        return as_numbers(values).astype(np.float64)

    def _reduced_exactly(self, values: np.ndarray, mask: torch.Tensor | None) -> np.ndarray:
        valid = np.ones(values.shape, bool) if mask is None else as_numbers(mask)
        rows = (row[steps].tolist() for row, steps in zip(values, valid, strict=True))
        return np.array([_EXACT[self.reduction](row) if row else -np.inf for row in rows], object)

    def scores(self) -> np.ndarray:
        """Return the live scores of the stored rows, as the tree holds them."""
        self.catch_up()
        return self._tree.reshape(-1)[: len(self.storage)]

    def exact(self, slots: np.ndarray) -> np.ndarray:
        """Return the scores of some stored rows, as `scores_of` does."""
        scores = self.scores()[slots]
        if (rounded := (np.abs(scores) >= WIDE) & np.isfinite(scores)).any():
            scores = scores.astype(object)
            scores[rounded] = self.scores_of(rows_at(self.storage, slots[rounded]))
        return scores

    def lowest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `count` of the lowest scores and their slots, by score and then slot."""
        self.catch_up()
        if not self._slots:
            return np.zeros(0), np.zeros(0, np.int64)
        lowest = functools.partial(score_kernels().lowest, self._tree, self._starts)
        scores, slots = lowest(count)
        if not (len(scores) and max(-scores[0], scores[-1]) >= WIDE):
            return scores, slots
        last, wanted = scores[-1], count
        while WIDE <= abs(last) < np.inf and scores[-1] == last and len(scores) == wanted:
            scores, slots = lowest(wanted := 4 * wanted + 16)
        slots = np.sort(slots[scores <= last])
        scores = self.exact(slots)
        order = scores.argsort(kind="stable")[:count]
        return scores[order], slots[order]

    def admit(self, scores: np.ndarray) -> tuple[np.ndarray, int]:
        """Return where new scores would go to keep the highest, and how many would get in."""
        length, size = len(self.storage), self.storage.max_size
        if full := length + len(scores) > size:
            self.catch_up()
        if scores.dtype == object or (full and self._lowest_is_rounded()):
            worst = self.lowest(len(scores)) if full else (scores[:0], scores[:0])
            return trees.admit_over(*worst, scores, length, size)
        return score_kernels().admit(self._tree, self._starts, scores, length, size)

    def _lowest_is_rounded(self) -> bool:
        """Tell whether small new scores may have to choose among large negative integers."""
        return self._has_integers and bool(np.fmin.reduce(self._tree[-FAN_OUT:]) <= -WIDE)

    @property
    def _has_integers(self) -> bool:
        """Whether stored scores may come from 8-byte integers."""
        columns = self.storage.current_columns()
        if columns is None or not columns.holds(self.key):
            return bool(self._slots)
        return bool(self._slots) and columns.dtype_of(self.key) in (torch.int64, torch.uint64)

    def apply(self, entries: np.ndarray) -> bool:
        if self._slots < self.storage.journal.size:
            return False
        column, length = self._plain_column(), len(self.storage)
        if column is None:
            slots = np.maximum(entries, ~entries)
            self._read(slots[slots < length])
        else:
            self._write(*score_kernels().changed_scores(column, entries, length))
        return True

    def rebuild(self) -> None:
        size, length = self.storage.journal.size, len(self.storage)
        if not size:
            return
        if self._slots != size:
            shape = (*self._tree_rows, int(trees.level_starts(size)[-1]))
            self._arena.allocate({"tree": ArraySpec(shape, torch.float64, Role.DERIVED)})
            self._arena.note("slots", size)
            self._bind()
        self._tree.fill(np.nan)
        for start in range(0, length, _CHUNK):
            self._read(np.arange(start, min(length, start + _CHUNK)))

    def sift(self, slots: np.ndarray, allowed: np.ndarray) -> None:
        if len(barred := slots[~allowed]):
            self._write(barred, np.full(len(barred), -np.inf))

    def _read(self, slots: np.ndarray) -> None:
        if len(slots):
            self._write(slots, self._stored_scores(slots))

    def _write(self, slots: np.ndarray, scores: np.ndarray) -> None:
        score_kernels().set_minima(self._tree, self._starts, slots, scores)

    def _stored_scores(self, slots: np.ndarray) -> np.ndarray:
        """A NaN, which only a write that passed no ranking writer can bring, counts as -inf."""
        scores = self.scores_of(rows_at(self.storage, slots))
        if origin := self._arena.notes.get("origin"):
            scores = np.array([_whole(score) - origin for score in scores.tolist()], object)
        return np.fmax(scores.astype(np.float64, copy=False), -np.inf)

    def _plain_column(self) -> np.ndarray | None:
        """Return the live scores by slot, if they are stored as they are, one number a row."""
        plain = self.mask_key is None and not self._arena.notes.get("origin")
        columns = self.storage.current_columns() if plain else None
        numbers = None if columns is None else columns.live_numbers(self.key)
        return numbers if numbers is not None and numbers.itemsize >= 4 else None

    def check(self) -> None:
        scores = self.scores()
        if len(scores):
            expected, allowed = self._stored_scores(np.arange(len(scores))), self.allowed()
            if allowed is not None:
                expected[~allowed[: len(scores)]] = -np.inf
            assert (scores == expected).all()
            self._check_tree(scores)

    def _check_tree(self, scores: np.ndarray) -> None:
        order = self.exact(np.arange(len(scores))).argsort(kind="stable")
        assert self.lowest(len(scores))[1].tolist() == order.tolist()


def _whole(score: Any) -> Any:
    """Return a float without a fraction as an int, from which another can be taken exactly."""
    return int(score) if type(score) is float and score.is_integer() else score


class SoftmaxIndex(ScoreIndex):
    """Each node weighs its children against its own best score, so no scale is too large.

    Large integers are held as their distance from the note `origin`, which follows the best.
    """

    _caches = ("_heat",)
    _tree_rows = (3,)

    def __init__(
        self, key: NestedKey, reduction: str, mask_key: NestedKey | None, temperature: float
    ) -> None:
        super().__init__(key, reduction, mask_key)
        self.temperature = temperature

    def _bind(self) -> None:
        super()._bind()
        self._heat = self._arena.counters("temperature", 1, torch.float64)

    @property
    def temperature(self) -> float:
        """What scores are divided by. A change rebuilds the tree at its next use."""
        return self._heat[0]

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not 0 < float(value) < math.inf:
            raise ValueError(f"temperature must be finite and above 0, got {value!r}")
        if float(value) != self._heat[0]:
            self._heat[0], self.seen[0] = float(value), -1

    def has_mass(self) -> bool:
        """Tell whether any stored row scores above -inf."""
        self.catch_up()
        if not self._slots:
            return False
        tops = [each for each in self._tree[TOP, -FAN_OUT:].tolist() if each == each]
        top = max(tops, default=-math.inf)
        if WIDE <= abs(top) < math.inf and self._has_integers and self._moves_origin():
            self.seen[0] = -1
            self.catch_up()
        return top > -math.inf

    def _moves_origin(self) -> bool:
        best = self.scores_of(rows_at(self.storage, self.scores().argmax(0, keepdims=True))).item()
        origin = 0 if type(best) is float else int(best)
        if moves := origin != self._arena.notes.get("origin", 0):
            self._arena.note("origin", origin)
        return moves

    def draw(self, seed: int, count: int) -> np.ndarray:
        """Return `count` slots, once `has_mass` has said that there are any."""
        return score_kernels().draw_softmax(self._tree, self._starts, seed, count)

    def _write(self, slots: np.ndarray, scores: np.ndarray) -> None:
        score_kernels().set_softmax(self._tree, self._starts, slots, scores, self._heat[0])

    def probabilities(self) -> np.ndarray:
        """Return each stored row's chance, by following its path through the tree."""
        places = np.arange(len(self.storage))
        chances = np.full(len(places), float(self.has_mass()))
        for start in self._starts[:-1] if chances.any() else ():
            shares = self._tree[SHARE, start:]
            totals = shares.reshape(-1, FAN_OUT).sum(1)[places // FAN_OUT]
            chances *= shares[places] / np.where(totals > 0, totals, 1.0)
            places //= FAN_OUT
        return chances

    def _check_tree(self, scores: np.ndarray) -> None:
        if self.has_mass() and np.isfinite(scores.max()):
            masses = np.exp((scores - scores.max()) / self.temperature)
            assert np.allclose(self.probabilities(), masses / masses.sum(), rtol=1e-9, atol=1e-300)
