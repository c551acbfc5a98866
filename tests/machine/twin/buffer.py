"""The twin of one buffer."""

import copy
from collections import Counter

import numpy as np

import tensorreplay as tr
from tests.machine import placing
from tests.machine.placing import array_of
from tests.machine.rows import PRIORITY, Row, arrays_of, as_tensordict, assert_rows
from tests.machine.twin.node import Drawn, Node
from tests.machine.twin.priorities import Priorities
from tests.machine.twin.samplers import SAMPLERS
from tests.machine.twin.slices import SLICE_SAMPLERS
from tests.machine.twin.store import removed_in
from tests.machine.twin.subsets import SUBSETS
from tests.machine.twin.views import UNITS, VIEWS
from tests.machine.twin.writers import WRITERS
from tests.machine.user_code import Shift

SAMPLES_PER_INSERT = 3


def _chosen(table, words):
    """Make the part that the words name, or else the table's first."""
    (word,) = words & table.keys() or list(table)[:1]
    return table[word]()


class Buffer(Node):
    """An *offer* is a list of (buffer, row) pairs: what one write brings, and for whom."""

    kind, sizes = tr.TensorDictReplayBuffer, (6, 3, 12)
    of_steps = True
    """Whether a row is one step, which can be written to this buffer directly."""

    def __init__(self, words, store, previous=None):
        super().__init__(words)
        self.store, self.budget = store, 0
        self.choice = _chosen(SUBSETS, words) if words & SUBSETS.keys() else None
        self.base = previous if self.choice and "same" in words else None
        """The buffer that it is a subset of, unless that is made only for the purpose."""
        self.writer = self.base.writer if self.base else _chosen(WRITERS, words)
        self.unit = _chosen(UNITS, words)
        self.views = [make() for word, make in VIEWS.items() if word in words]
        self.labels = {}
        """Keys that all of its rows carry, so that an ensemble can route them."""
        self.start_afresh()
        store.buffers.append(self)

    def start_afresh(self):
        """Become a new buffer on the stored rows."""
        self.sampler = _chosen(SAMPLERS | SLICE_SAMPLERS, self.words)
        self.priorities = Priorities() if self.sampler.prioritized else None
        self.draws, self.held, self.earlier = Counter(), [], []
        for stay in self.store.stays:
            self.hear_of(stay)

    def inherit_priorities(self):
        if self.priorities and self.base.priorities:
            for stay in self.store.stays:
                self.priorities.update(self.visible, stay, self.base.priorities.by_stay[stay])

    def narrow(self, choice, real):
        """Become the twin of a new subset of itself. This is for a copy."""
        self.base, self.choice, self.words = copy.copy(self), choice, self.words - {"limited"}
        self.start_afresh()
        choice.learn(self, real)
        self.inherit_priorities()

    def holds(self, stay):
        """Tell whether a stored row is in this subset, if it is one."""
        own = not self.choice or self.choice.holds(stay, self.store.rows[self.store.slots[stay]])
        return own and (not self.base or self.base.holds(stay))

    @property
    def visible(self):
        """The store, with the rows outside this subset barred too."""
        store = copy.copy(self.store)
        if self.choice:
            store.barred |= {stay for stay in store.stays if not self.holds(stay)}
        return store

    @property
    def writes(self):
        return self.of_steps and self.writer.writes

    @property
    def steady(self):
        return self.sampler.steady and "text" not in self.store.words

    def build(self, workshop, where=None, **options):
        store = self.store
        options |= self.options(workshop)
        if "transform" in self.words:
            options["transform"] = Shift()
        if "to_device" in self.words:
            options["transform"] = tr.ToDevice(placing.device())
        if "limited" in self.words:
            options["rate_limiter"] = tr.RateLimiter(2, SAMPLES_PER_INSERT, timeout=0)
        if self.words & UNITS.keys():
            options["sample_unit"] = self.unit.build(store)
        options["sampler"] = self.sampler.build(store)
        options["views"] = [view.build(store) for view in self.views]
        options["count_draws"] = "counted" in self.words
        real = workshop.buffers.get(self.base)
        if real is None:
            given = options
            if self.choice:
                given = {"shared": options.pop("shared", False), "generator": options["generator"]}
            real = self.kind(storage=workshop.storage(store), writer=self.writer.build(), **given)
        if self.choice:
            options = dict.fromkeys(["prefetch", "batch_size", "transform"]) | options
            real = (
                self.choice.take(real, store, options)
                if where is None
                else real.subset(where, **options)
            )
        workshop.buffers[self] = real
        return real

    def stored(self, row):
        """Return a written row as the storage has it."""
        row = Row({key: value for key, value in row.items() if key != PRIORITY})
        return row | {"action": row["action"] + 1} if "transform" in self.words else row

    def shown(self, row):
        """Return a stored row as a read gives it."""
        return row | {"action": row["action"] - 1} if "transform" in self.words else row

    def draft(self, dice, count, after=()):
        """Return an offer of `count` steps of each lane."""
        rows = self.store.environments.draft(dice, count * self.store.lanes, after)
        return [(self, row | self.labels) for row in rows]

    def as_data(self, offer, single):
        """Return an offer as the argument of `extend`, or if `single` of `add`."""
        data = as_tensordict([row for _, row in offer], self.store.side)
        if self.store.lanes > 1:
            data = data.reshape(-1, self.store.lanes).transpose(0, 1)
        return data[..., 0] if single else data

    def key_in_data(self, buffer, key):
        """Return where `as_data` puts a key of one buffer's rows."""
        return key

    def wrote(self, offer, receipt, real):
        slots = self.take([row for _, row in offer], real)
        found = self.store.slots_of(
            array_of(-1 if receipt is None else receipt).reshape(len(slots), -1)
        )
        assert found == slots, f"rows were said to go to {found}, not {slots}"

    def take(self, rows, real):
        """Write rows as the writer does, and return their slots."""
        store = self.store
        slots, count = self.writer.write(self, [self.stored(row) for row in rows], real)
        self.writer.written += count
        self.budget += SAMPLES_PER_INSERT * len(rows)
        store.environments.advance(rows)
        self.make_room(real)
        if self.choice and PRIORITY in rows[0]:
            self.choice.learn(self, real)
        for slot, row in zip(slots, rows, strict=True):
            if self.priorities and PRIORITY in row and slot >= 0 and self.holds(store.stays[slot]):
                self.priorities.set(store.stays[slot], row[PRIORITY])
        return slots

    def make_room(self, real):
        if self.store.room and self.store.evict(real.storage):
            self.store.hear_of_removal()
            if "consuming" in self.words:  # Slots are refilled in the order that it hears of.
                len(real)

    def hear_of(self, stay):
        if self.priorities:
            self.priorities.by_stay[stay] = self.priorities.highest

    def take_priorities(self, updates):
        """Apply (stay, value) pairs. The rows of a window make one update, of its anchor."""
        store = self.visible
        for stay, value in dict(updates).items() if self.unit.width > 1 else updates:
            if self.priorities:
                self.priorities.update(store, stay, value)

    def empty(self):
        self.store.truncate(0)
        self.writer.written = self.budget = 0
        self.sampler.restart()
        for buffer in self.store.buffers:
            buffer.forget_prefetched()
            if buffer.priorities:
                buffer.priorities.highest = 1.0

    def move_rows(self, capacity, real):
        """Keep what a load into another capacity, or a resize, has kept."""
        self.store.move(self.writer.kept(self.store, capacity, real), capacity)
        for buffer in self.store.buffers:
            buffer.forget_prefetched()
            buffer.sampler.rows_moved(buffer.visible)
            if buffer.priorities and not self.store.rows:
                buffer.priorities.highest = 1.0

    def for_evaluation(self):
        self.sampler, self.words = self.sampler.for_evaluation(), self.words - {"limited"}

    def ready(self, size):
        """Tell whether there is a batch, or None where the twin cannot know."""
        allowed = "limited" not in self.words or (len(self.store.rows) > 1 and self.budget >= size)
        return allowed and self.sampler.ready(self.visible)

    def check_batch(self, batch, asked):
        if "on_device" in self.words and self.store.has_schema:
            astray = [key for key, leaf in batch.items(True, True) if leaf.is_cpu]
            assert not astray, f"{astray} are on the host"
        drawn = self.check_arrays(arrays_of(batch), asked)
        self.budget -= min(asked, len(drawn))
        return drawn

    def check_arrays(self, arrays, asked=None, scale=1.0):
        """Check drawn rows in full, and return what was drawn. An ensemble may `scale` weights."""
        store, width = self.visible, self.unit.width
        slots = store.slots_of(arrays["index"])
        assert set(slots) <= set(store.drawable()), f"{slots} may not all be drawn"
        self.draws.update(store.stays[slot] for slot in slots)
        anchors = self.unit.anchors(store, slots, arrays)
        of_anchors = {key: array[::width] for key, array in arrays.items()}
        self.sampler.check(store, anchors, of_anchors, asked)
        rows = [store.rows[slot] for slot in slots]
        for view in self.views:
            rows = view.apply(self, slots, rows, arrays)
        rows = self.sampler.marked([self.shown(row) for row in rows])
        assert_rows(arrays, rows, store.side, padded=asked is None)
        if self.priorities or "priority_weight" in arrays:
            weights = np.repeat(self.weights(anchors, of_anchors), width) * scale
            np.testing.assert_allclose(arrays["priority_weight"], weights, rtol=1e-4)
        valid = arrays["validity_mask"] if width > 1 else [True] * len(slots)
        name, stays = self.name, store.stays
        return [
            Drawn(name, stays[slot], stays[anchors[at // width]] if valid[at] else None)
            for at, slot in enumerate(slots)
        ]

    def weights(self, anchors, arrays):
        if not self.priorities:
            return [1.0] * len(anchors)
        weights = self.priorities.weights(self.visible)
        return [1.0 if s is None else weights[s] for s in self.sampler.weighed_by(anchors, arrays)]

    def check_rows(self, real):
        """Check what can be read without making an index catch up, as that would hide faults."""
        store = self.store
        found = len(real.storage), real.storage.max_size, real.write_count
        wanted = len(store.rows), store.capacity, self.writer.written
        assert found == wanted, f"length, capacity and write count are {found}, not {wanted}"
        if store.rows and self is store.buffers[0]:
            arrays, rows = arrays_of(real.storage[:]), list(store.rows)
            gone = store.barred_slots()
            assert not store.room or removed_in(real.storage) == gone, f"not just {gone} are gone"
            for slot in gone:  # They give up their room when it is needed.
                empty = {key: (0, 0) for key in store.room if not arrays[key][slot].any()}
                rows[slot] = rows[slot] | empty
            assert_rows(arrays, rows, store.side)
        if self.choice:
            self.choice.learn(self, real)
        if "limited" in self.words:
            assert real.rate_limiter.sample_budget == self.budget, (
                f"the budget is {real.rate_limiter.sample_budget}, not {self.budget}"
            )

    def audit(self, real):
        """Check the rest."""
        store = self.visible
        assert len(real) == self.sampler.length(store), f"the length is {len(real)}"
        found = store.slots_of(array_of(real.drawable_index()))
        assert found == store.drawable(), f"{found} may be drawn, not {store.drawable()}"
        if store.rows:
            self.sampler.audit(store, real.sampler)
        if "counted" in self.words:
            found, wanted = real.draw_counts().tolist(), [self.draws[s] for s in store.stays]
            assert found == wanted, f"rows were drawn {found} times, not {wanted}"
        if self.priorities:
            wanted = self.priorities
            found = array_of(real.sampler.priorities)
            np.testing.assert_allclose(found, wanted.of(store), rtol=1e-6)
            assert real.sampler.default_priority == wanted.highest, f"not {wanted.highest}"
            assert real.dropped_updates == wanted.dropped, f"{wanted.dropped} updates came late"
