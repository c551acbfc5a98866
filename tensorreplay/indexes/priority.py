"""Each stored row's priority, under a tree of their masses."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any, ClassVar, SupportsFloat

import numpy as np
import torch

from tensorreplay import kernels
from tensorreplay.arena import CPU, ArraySpec, RandomStream, Role
from tensorreplay.arena.dtypes import LOW_ADDRESS, has_float64
from tensorreplay.arena.part import Savepoint
from tensorreplay.checks import non_negative
from tensorreplay.errors import PriorityError
from tensorreplay.indexes.drawable import Sifted, is_restricted
from tensorreplay.indexes.episodes import EpisodeIndex
from tensorreplay.indexes.updates import extremes, on_host
from tensorreplay.journal import CLEARED, LENGTH
from tensorreplay.kernels import contract, episode_kernels
from tensorreplay.kernels.contract import ALPHA, BETA, EPS, MAX_MASS
from tensorreplay.schema.conform import with_memory
from tensorreplay.schema.transfers import send, send_all

_TREE = ("priorities", "masses", "nodes", "highest")
_INTEGERS, _FLOATS = (torch.int64,), (torch.float64, torch.float32)
_VALID, _TICK, _LEAST, _HEADS = range(4)
_CHUNK = 1 << 16
_ALL_SEEN = 1 << 60
"""The tick of priorities that were set before their storage came, which they are all for."""

_LOG_MAX_MASS = math.log(MAX_MASS)


class PriorityIndex(Sifted):
    """A new row gets the highest priority ever seen, or with `within_buffer` the highest stored."""

    _caches: ClassVar[tuple[str, ...]] = ("tree", "settings", "_dropped")
    carried: ClassVar[tuple[str, ...]] = ("priorities", "highest", "settings", "dropped")

    _renamed: ClassVar[dict[str, str]] = {"_within_buffer": "within_buffer"}

    def __init__(
        self,
        alpha: SupportsFloat,
        beta: SupportsFloat,
        eps: SupportsFloat,
        within_buffer: bool = False,
        device: torch.device | None = None,
    ) -> None:
        self.within_buffer, self._device = within_buffer, device
        super().__init__()
        self.settings[ALPHA] = non_negative("alpha", alpha)
        self.settings[BETA] = non_negative("beta", beta)
        self.settings[EPS] = non_negative("eps", eps)

    def _bind(self) -> None:
        super()._bind()
        arena = self._arena
        self.settings = arena.counters("settings", 3, torch.float64)
        self._dropped = arena.counters("dropped", 1)
        self.tree: kernels.PriorityTree | None = None
        if "priorities" in arena:
            device = arena.specs["priorities"].device
            self._tree_device = CPU if device == CPU else device
            self.tree = kernels.tree_for(device)(*map(arena.tensor, _TREE), self.settings)  # type: ignore[call-arg,arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        arena = state["_arena"]
        if "priorities" in arena and (device := arena.specs["priorities"].device) != CPU:
            # Earlier releases pickled a device's tree with the levels of the host's.
            priorities, masses, nodes, _ = map(arena.tensor, _TREE)
            specs = _specs(len(masses), len(nodes), device)
            if any(arena.specs[name] != spec for name, spec in specs.items()):
                used = np.flatnonzero(priorities.logical_or(masses).numpy(force=True))
                del specs["highest"]
                arena.allocate(specs)
                arena.tensor("priorities")[: len(priorities)] = priorities
                super().__setstate__(state)
                assert self.tree is not None
                return self.tree.rebuild(int(used.max(initial=-1)) + 1)
        return super().__setstate__(state)

    def _paused(self) -> contextlib.AbstractContextManager[object]:
        """Move the device's count of late updates to the host's, which loads anywhere."""
        if "late" in self._arena and self._tree_device.type != "meta":
            with contextlib.nullcontext() if self.storage is None else self.storage.mutex:
                self._dropped[0] = self.dropped
                self._arena.tensor("late").zero_()
        return super()._paused()

    def _check_loaded(self) -> None:
        """Refuse settings from a checkpoint that the constructor would have."""
        for name, place in (("alpha", ALPHA), ("beta", BETA), ("eps", EPS)):
            non_negative(name, self.settings[place])

    def _restored(self) -> None:
        if self.tree is not None:
            self.tree.highest.clamp_(min=1.0)
            self.tree.rebuild(self._length(self.tree))

    def _length(self, tree: kernels.PriorityTree) -> int:
        """Return how many slots count. Without a storage all do, and unused ones are barred."""
        size = len(tree.masses)
        return size if self.storage is None else min(size, self.storage.journal.header[LENGTH])

    def _after_load(self, exact: bool) -> None:
        super()._after_load(exact)
        tree = self.tree
        if self.storage is None:
            self._restored()
        elif not (tree is None or self.awaits_rows or is_restricted(self.storage, self.subset)):
            tree.renew((tree.priorities < 0).nonzero()[:, 0])

    def _meet_rows(self) -> None:
        known = 0 if self.tree is None else len(self.tree.masses)
        moves = bool(known) and self._chosen_device() != self._tree_device
        self.make_room(max(self.storage.journal.size, known + moves))
        self._arena.tensor("priorities")[known:] = contract.BARRED
        self._restored()
        self._after_load(True)

    @property
    def device(self) -> torch.device:
        """Where the tree lives: with the storage's rows, unless another device was asked for.

        The host stands in for a device that has no float64.
        """
        if self.tree is not None:
            return self._tree_device
        return self._chosen_device()

    def _chosen_device(self) -> torch.device:
        device = self._device or (CPU if self.storage is None else self.storage.grid.device)
        return device if device != CPU and has_float64(device) else CPU

    @property
    def dropped(self) -> int:
        """How many updates came too late, for a row that had been overwritten."""
        arena = self._arena
        return int(self._dropped[0] + (arena.tensor("late")[0] if "late" in arena else 0))

    def current(self) -> kernels.PriorityTree | None:
        """Return the tree, caught up, or None if the storage has never held a row."""
        if self.storage is None:
            return self.tree if self.seen[0] >= 0 else None
        self.catch_up()
        return self.tree

    def count_dropped(self, count: int) -> None:
        """Count late updates that the caller has left out itself."""
        self._dropped[0] += count

    def reserve(self) -> Savepoint | None:
        """Make the tree as large as the storage, so that no update has to. None if it is."""
        if self.tree is not None and len(self.tree.masses) >= self.storage.journal.size:
            return None
        savepoint = Savepoint(self)
        try:
            self.make_room(self.storage.journal.size)
        except BaseException:
            savepoint.roll_back()
            raise
        return savepoint

    def sums(self) -> tuple[float, float]:
        """Return the total mass, and the least that is not 0."""
        tree = self.current()
        return (0.0, 0.0) if tree is None else tree.sums()

    def raise_highest(self, priority: float) -> float:
        """Count `priority` as seen, if its mass fits. Return the highest, or 0 without rows."""
        tree = self.current()
        if tree is None and self.storage is not None and priority > 1 and self.fits(priority):
            self.make_room(1)  # To hold it until the first rows come.
            tree = self.tree
        highest = 0.0 if tree is None else float(tree.highest)
        if tree is not None and highest < priority and self.fits(priority):
            tree.highest.fill_(highest := priority)
        return highest

    def apply(self, entries: np.ndarray) -> bool:
        tree = self.tree
        if tree is None or len(tree.masses) < self.storage.journal.size:
            return False
        stored = entries[(entries >= 0) & (entries < self.storage.journal.header[LENGTH])]
        device = self._tree_device
        tree.renew(torch.from_numpy(stored) if device is CPU else send(stored, device))
        return True

    def rebuild(self) -> None:
        journal, seen = self.storage.journal, self.seen[0]
        self.make_room(journal.size)
        tree = self.tree
        if tree is None:
            return
        if seen < journal.header[CLEARED]:
            tree.highest.fill_(1.0)
            tree.rebuild(0)
        elif journal.header[LENGTH] < journal.size and tree.masses[journal.header[LENGTH] :].any():
            tree.rebuild(journal.header[LENGTH])  # The storage has shrunk.
        tree.renew(send(journal.written_since(seen), self._tree_device))

    def sift(self, slots: np.ndarray, allowed: np.ndarray) -> None:
        tree, device = self.tree, self._tree_device
        assert tree is not None
        if not allowed.all():
            tree.bar(send(slots[~allowed], device))
        tree.unbar(send(slots[allowed], device))  # By an edit or a load.

    def values(self) -> torch.Tensor:
        """Return a copy of each stored row's priority, which is `BARRED` if it may not be drawn."""
        tree = self.current()
        if tree is None:
            return torch.zeros(0, dtype=torch.float64)
        tree.settle()
        if self.storage is None:
            used = np.flatnonzero(tree.priorities.numpy(force=True) >= 0)
            return tree.priorities[: used.max(initial=-1) + 1].clone()
        return tree.priorities[: len(self.storage)].clone()

    def masses_of(self, priorities: np.ndarray) -> np.ndarray:
        """Return the masses of some of those."""
        masses = (priorities.clip(0) + self.settings[EPS]) ** self.settings[ALPHA]
        return np.where(priorities < 0, 0.0, masses)

    def make_room(self, slots: int) -> bool:
        old = self.tree
        if slots <= (0 if old is None else len(old.masses)):
            return True
        self._arena.allocate(_specs(slots, 3 if self.within_buffer else 2, self._chosen_device()))
        self._bind()
        assert self.tree is not None
        if self.storage is None:
            self.tree.priorities.fill_(contract.BARRED)
        if old is None:
            self.tree.highest.fill_(1.0)
        else:
            self.tree.highest.copy_(old.highest)
            self.tree.priorities[: len(old.priorities)] = old.priorities
            self.tree.rebuild(self._length(old))
        return True

    def validate(self, values: torch.Tensor) -> None:
        """Raise the error that `update` would for these priorities, and change nothing."""
        if values.numel():
            low, high = extremes(values)
            if not (low >= 0 and high < math.inf and self.fits(high)):
                raise contract.priority_error(high if low >= 0 else low)

    def fits(self, priority: float, alpha: float | None = None) -> bool:
        """Tell whether a priority's mass is small enough, under `alpha` or the present one."""
        alpha = self.settings[ALPHA] if alpha is None else alpha
        return alpha * math.log(max(priority + self.settings[EPS], 1.0)) <= _LOG_MAX_MASS

    def update(
        self, slots: torch.Tensor, values: torch.Tensor, generations: torch.Tensor | None = None
    ) -> None:
        """Set one priority per slot, all or none. Drop those whose generation is not current."""
        tree, storage = self.current(), self.storage
        # A sample from before a resize may name any slot.
        limit = storage.max_size if generations is None else sys.maxsize
        if tree is None:
            self.validate(values)
            _check_slots(slots, limit)
            if generations is not None:
                self._dropped[0] += int((slots >= 0).sum())
            return
        device, count = self._tree_device, slots.numel()
        if not (
            device is CPU
            and slots.is_cpu
            and values.is_cpu
            and (generations is None or generations.is_cpu)
        ):
            slots, values, generations = self._moved(slots, values, generations, limit)
        slots, pair = _dense(slots, count, device, _INTEGERS), None
        if generations is not None:
            pair = _dense(generations, count, device, _INTEGERS), storage.journal.writes_on(device)
        values = _dense(values, count, device, _FLOATS)
        stale = tree.update(slots, values, storage.journal.header[LENGTH], limit, pair)
        if isinstance(stale, int):
            self._dropped[0] += stale
        else:  # Counted where it is, as reading it would wait for the device.
            if "late" not in self._arena:
                self._arena.allocate({"late": ArraySpec((1,), torch.int64, Role.STATE, device)})
            self._arena.tensor("late").add_(stale)

    def update_early(self, slots: torch.Tensor, values: torch.Tensor, limit: int) -> None:
        """Do `update` before there is a storage, for the rows that it will come with."""
        slots, values = on_host(slots, values)
        self.validate(values)
        _check_slots(slots, limit)
        slots, values = slots[slots >= 0], values[slots >= 0]
        if not len(slots):
            return
        self.make_room(min(limit, 1 << int(slots.max()).bit_length()))
        tree = self.tree
        assert tree is not None
        if self.seen[0] < 0:
            tree.priorities.fill_(contract.BARRED)
            tree.highest.fill_(1.0)
            self._restored()
            self.await_rows(_ALL_SEEN)
        slots, values = send_all([slots, values.double()], self._tree_device)
        tree.unbar(slots)
        tree.update(slots, values, len(tree.masses), limit)

    def _moved(
        self, slots: torch.Tensor, values: torch.Tensor, generations: Any, limit: int
    ) -> list[Any]:
        """Bring an update to the tree in one copy. What is on the host is refused at once."""
        if self._tree_device is CPU:
            return on_host(slots, values, generations)
        if values.is_cpu:
            self.validate(values)
        if slots.is_cpu:
            _check_slots(slots, limit)
        if generations is None:
            return [*send_all([slots, values], self._tree_device, views=True), None]
        return send_all([slots, values, generations], self._tree_device, views=True)

    def draw(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `count` slots and their importance weights."""
        tree = self.current()
        assert tree is not None
        return tree.draw(stream, count, dtype)

    def default(self) -> float:
        """Return the priority that a new row would get."""
        tree = self.current()
        return 1.0 if tree is None else float(tree.default())

    def set_alpha(self, alpha: SupportsFloat) -> None:
        """Change alpha, which reweights every stored row."""
        alpha = non_negative("alpha", alpha)
        if alpha == self.settings[ALPHA]:
            return
        tree = self.current()
        if tree is not None and not self.fits(float(tree.highest), alpha):
            raise ValueError(f"with alpha={alpha}, the mass of a stored priority would overflow")
        self.settings[ALPHA] = alpha
        self._restored()

    def check(self) -> None:
        tree, length = self.current(), len(self.storage)
        if tree is None:
            assert not length
            return
        masses = (tree.priorities[:length] + self.settings[EPS]) ** self.settings[ALPHA]
        barred, allowed = tree.priorities[:length] < 0, self.allowed()
        assert barred.tolist() == ([False] * length if allowed is None else list(~allowed[:length]))
        masses[barred] = 0
        total, least = tree.sums()
        assert torch.allclose(tree.masses[:length], masses, rtol=1e-12, atol=0)
        assert not tree.masses[length:].any()
        assert math.isclose(total, masses.sum(), rel_tol=1e-12)
        positive = tree.masses[tree.masses > 0]
        assert least == (positive.min() if len(positive) else 0)


def pool_highest(indexes: list[PriorityIndex]) -> None:
    """Have each count as seen the highest priority that any has. One device needs no wait."""
    if indexes and indexes[0].device is not CPU:
        trees = [tree for index in indexes if (tree := index.current()) is not None]
        if len(trees) == len(indexes) and len({index.device for index in indexes}) == 1:
            highest = torch.cat([tree.highest for tree in trees]).max()
            for tree in trees:
                fits = highest <= contract.largest_priority(tree.settings)
                tree.highest.clamp_(min=highest * fits)
            return
    marks = [index.raise_highest(0.0) for index in indexes]
    top = max(marks, default=0.0)
    for index, mark in zip(indexes, marks, strict=True):
        if mark < top:
            index.raise_highest(top)


def _specs(slots: int, rows: int, device: torch.device) -> dict[str, ArraySpec]:
    """Return the arrays of a tree whose nodes have `rows` numbers."""
    size, levels = kernels.tree_for(device).layout(slots)
    return {
        "priorities": ArraySpec((size,), torch.float64, Role.ROWS, device),
        "masses": ArraySpec((size,), torch.float64, Role.DERIVED, device),
        "nodes": ArraySpec((rows, levels[-1]), torch.float64, Role.DERIVED, device),
        "highest": ArraySpec((1,), torch.float64, Role.STATE, device),
    }


def _dense(
    vector: torch.Tensor, count: int, device: torch.device, dtypes: tuple[torch.dtype, ...]
) -> torch.Tensor:
    """Return `vector`, which is on `device`, in the form that kernels read by address."""
    if vector.shape != (count,):
        raise PriorityError(f"expected {count} entries, got shape {list(vector.shape)}")
    if vector.dtype in dtypes and vector.is_contiguous():
        if device is CPU and vector.data_ptr() < LOW_ADDRESS:
            return with_memory(vector, "an index or a priority")
        return vector.resolve_neg() if vector.is_neg() else vector
    return vector.to(dtypes[0]).resolve_neg().contiguous()


class SliceStarts(PriorityIndex):
    """The second tree holds each start's mass and 0 elsewhere, so no draw is ever rejected.

    It lives on the host, with the episode table.
    """

    _caches = (
        "_starts_tree",
        "_synced",
        "_allowed",
        "_start_masses",
        "_start_nodes",
        "_masses",
        "_nodes",
    )

    def __init__(
        self, alpha: SupportsFloat, beta: SupportsFloat, eps: SupportsFloat, within_buffer: bool
    ) -> None:
        super().__init__(alpha, beta, eps, within_buffer, CPU)

    def _bind(self) -> None:
        super()._bind()
        arena = self._arena
        self._synced = arena.counters("synced", 4)
        self._starts_tree: Any = None
        if "allowed" in arena:
            self._allowed, self._start_masses, self._masses, self._nodes = map(
                arena.array, ("allowed", "start_masses", "masses", "nodes")
            )
            self._start_nodes = arena.array("start_nodes")
            masses, highest = arena.tensor("start_masses"), torch.from_numpy(np.ones(1))
            as_they_are = np.array([1.0, 0.0, 0.0]).data  # alpha, beta, eps
            self._starts_tree = kernels.backend_for(CPU).PriorityTree(
                masses, masses, arena.tensor("start_nodes"), highest, as_they_are
            )

    def _restored(self) -> None:
        self._synced[_VALID] = 0
        super()._restored()

    def _after_load(self, exact: bool) -> None:
        self._synced[_VALID] = 0
        super()._after_load(exact)

    def update(
        self, slots: torch.Tensor, values: torch.Tensor, generations: torch.Tensor | None = None
    ) -> None:
        if not slots.is_cpu:
            slots, values, generations = on_host(slots, values, generations)
        valid, self._synced[_VALID] = self._synced[_VALID], 0
        super().update(slots, values, generations)
        if valid:
            self._copy_masses(np.ascontiguousarray(slots.numpy(force=True), np.int64))
            self._synced[_VALID] = 1

    def _copy_masses(self, slots: np.ndarray) -> None:
        masses, size = np.empty(len(slots)), len(self._allowed)
        episode_kernels().weigh_starts(self._masses, self._allowed, slots, masses)
        self._starts_tree.update(torch.from_numpy(slots), torch.from_numpy(masses), size, 2**62)

    def total(self, episodes: EpisodeIndex, least: int, heads: bool) -> float:
        """Catch up, and return the mass of all starts. The storage must have rows.

        A start has `least` rows left in its episode or, with `heads`, is its episode's first row.
        """
        self.catch_up()
        synced, rows = self._synced, self.storage.journal.header[LENGTH]
        slots, tick = episodes.changes_since(synced[_TICK])
        alike = synced[_VALID] and (synced[_LEAST], synced[_HEADS]) == (least, heads)
        synced[_VALID] = 0
        alike = alike and len(self._allowed) == len(self._masses)
        if slots is None or not alike or len(slots) * least > 8 * rows + 1024:
            self._mark_all(episodes, least, heads)
        elif len(slots):
            changed = np.empty(min(rows, len(slots) * least) + len(slots), np.int64)
            changed[: len(slots)] = slots
            count = episode_kernels().mark_starts(
                episodes.table, slots, least - 1, least, heads, self._allowed, changed[len(slots) :]
            )
            self._copy_masses(changed[: len(slots) + count])
        synced[_TICK], synced[_LEAST], synced[_HEADS], synced[_VALID] = tick, least, heads, 1
        return float(self._start_nodes.item(0, self._starts_tree.levels[-2]))

    def _mark_all(self, episodes: EpisodeIndex, least: int, heads: bool) -> None:
        specs, rows = self._arena.specs, self.storage.journal.header[LENGTH]
        if specs.get("start_masses") != specs["masses"]:
            nodes = specs["nodes"]._replace(shape=(2, specs["nodes"].shape[1]))
            allowed = ArraySpec(specs["masses"].shape, torch.bool, Role.DERIVED)
            self._arena.allocate(
                {"allowed": allowed, "start_masses": specs["masses"], "start_nodes": nodes}
            )
            self._bind()
        for start in range(0, rows, _CHUNK):
            slots = np.arange(start, min(start + _CHUNK, rows))
            episode_kernels().mark_starts(
                episodes.table, slots, 0, least, heads, self._allowed, np.empty_like(slots)
            )
        np.multiply(self._masses[:rows], self._allowed[:rows], self._start_masses[:rows])
        self._starts_tree.rebuild(rows)

    def draw_starts(
        self, stream: RandomStream, count: int, dtype: torch.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return starts, as `total` last defined them, and their importance weights."""
        tree = self._starts_tree
        # Weights are relative to the lightest stored row, whether or not a slice can start there.
        root, lightest = (1, tree.levels[-2]), self.lightest_start()
        self._start_nodes[root], tree.settings[BETA] = self._nodes[root], self.settings[BETA]
        try:
            slots, weights = tree.draw(stream, count, dtype)
        finally:
            self._start_nodes[root] = lightest
        return slots.numpy(), weights.numpy()

    def lightest_start(self) -> float:
        """Return the least mass of a start, as `total` last defined them, that is not 0."""
        return float(self._start_nodes.item(1, self._starts_tree.levels[-2]))


def _check_slots(slots: torch.Tensor, limit: int) -> None:
    if slots.numel() and slots.max() >= limit:
        raise contract.slot_error(int(slots.max()), limit)
