"""The twin of a storage."""

import torch

from tests.machine.environments import ENV_IDS, Environments
from tests.machine.storages import LISTS, SIZES


def removed_in(storage):
    marks = storage.journal.removed
    return set() if marks is None else set(marks[: len(storage)].nonzero()[0].tolist())


class Store:
    """Rows by slot. Each write begins a new *stay*, whose number tells late updates apart."""

    def __init__(self, words, environments=Environments):
        self.words = words
        self.side, self.capacity = SIZES[min(words & SIZES.keys(), default="small")]
        self.first_capacity = self.capacity
        self.lanes = 3 if "ndim2" in words else 1
        self.interleaved, self.ids = "interleaved" in words, "no_ids" not in words
        self.streams = "env_ids" in words
        self.has_schema = not words & LISTS.keys()
        self.environments = environments(
            3 if self.interleaved or self.streams else self.lanes,
            lanes=self.lanes > 1,
            ids=self.ids,
            text="text" in words,
            named=self.streams,
            ragged="ragged" in words,
        )
        room = {"tokens": 2 * self.capacity + 3, "next.marks": self.capacity + 2}
        self.room = room if "ragged" in words else {}
        """In elements. It runs out a little before the slots do."""
        self.rows, self.stays, self.first_rows, self.buffers = [], [], [], []
        self.slots = {}
        """The slot of each stored stay, in the order of writing."""
        self.times = []
        """When each slot was written. The rows of one selective write are equally old."""
        self.barred = frozenset()
        """The stays that may not be drawn: the removed ones, and for a subset those outside it."""
        self.ended, self.fences = frozenset(), frozenset()
        """The stays at which `end_episodes` ended one environment's episode, or a lane's all."""
        self.cursor = self.clock = 0

    def drawable(self):
        return [slot for slot, stay in enumerate(self.stays) if stay not in self.barred]

    def barred_slots(self):
        return {self.slots[stay] for stay in self.barred if stay in self.slots}

    def by_age(self):
        """Return the slots that may be drawn, in the order of writing."""
        return [slot for stay, slot in self.slots.items() if stay not in self.barred]

    def put(self, slot, row, time=None):
        """Begin a stay. The caller fills any slots that it passes over."""
        self.clock += 1
        while slot >= len(self.rows):
            for each in (self.rows, self.stays, self.times):
                each.append(None)
            self.cursor = len(self.rows) % self.capacity
        self.slots.pop(self.stays[slot], None)
        self.rows[slot], self.stays[slot] = row, self.clock
        self.times[slot] = time or self.clock
        self.slots[self.clock] = slot
        for buffer in self.buffers:
            buffer.hear_of(self.clock)

    def append(self, row):
        slot = self.cursor
        self.put(slot, row)
        self.cursor = (slot + 1) % self.capacity
        return slot

    def edit(self, slot, changes):
        stay = self.stays[slot]
        outside = [buffer for buffer in self.buffers if not buffer.holds(stay)]
        self.rows[slot] = self.rows[slot] | changes
        for buffer in outside:
            buffer.hear_of(stay)

    def fits(self, slots):
        return all(sum(self.rows[s][key][0] for s in slots) <= n for key, n in self.room.items())

    def evict(self, real):
        """Bar the oldest rows until the others fit, and tell whether any went.

        The real storage says which of equally old rows those are.
        """
        removed, times, gone = removed_in(real), self.times, []
        kept = sorted(self.drawable(), key=lambda slot: (times[slot], slot not in removed))
        while not self.fits(kept):
            gone.append(kept.pop(0))
        gone += [s for s in kept if gone and s in removed and times[s] == times[gone[-1]]]
        self.barred |= {self.stays[slot] for slot in gone}
        return bool(gone)

    def hear_of_removal(self):
        for buffer in self.buffers:
            if buffer.views or buffer.unit.width > 1:
                buffer.forget_prefetched()
            if "consuming" in buffer.words:
                buffer.sampler.retire(buffer.visible)

    def truncate(self, length):
        for stay in self.stays[length:]:
            del self.slots[stay]
            self.cursor = length
        del self.rows[length:], self.stays[length:], self.times[length:]

    def move(self, slots, capacity):
        """Keep the rows in `slots`, in that order, in another capacity."""
        self.rows, self.stays = ([each[s] for s in slots] for each in (self.rows, self.stays))
        self.slots = {stay: slot for slot, stay in enumerate(self.stays)}
        self.times = list(range(-len(slots), 0))
        self.capacity, self.cursor = capacity, len(slots) % capacity

    def assert_as_old(self, slots, wanted):
        """Assert that distinct slots are the `wanted` ones, or others written with them."""
        times = [[self.times[slot] for slot in each] for each in (slots, wanted)]
        assert len(set(slots)) == len(slots) and times[0] == times[1], f"{slots} are not {wanted}"

    def around_the_ring(self):
        """Return the stored slots from the cursor on."""
        return [*range(self.cursor, len(self.rows)), *range(self.cursor)]

    def episodes(self, *, apart, flags, whole=False):
        """Return lists of slots. Ids are followed through other rows only if `apart`.

        Environment ids always are. A barred row ends the run before it, unless they are `whole`.
        """
        found, latest = [], {}
        for slot in self.around_the_ring():
            episode = self.rows[slot].get("episode")
            lane, stay = slot % self.lanes, self.stays[slot]
            stream = lane, self.rows[slot].get(ENV_IDS, episode if apart else None)
            run = latest.pop(stream, None)
            if whole or stay not in self.barred:
                before = run and self.rows[run[-1]]
                if not run or before.get("episode") != episode or any(map(before.get, flags)):
                    found.append(run := [])
                run.append(slot)
                if stay not in self.ended:
                    latest[stream] = run
            if stay in self.fences:
                latest = {stream: run for stream, run in latest.items() if stream[0] != lane}
        return found

    def end_episodes(self, env):
        """End those of one lane or environment id, or with None all."""
        newest = self.around_the_ring()[::-1]
        if self.streams and env is not None:
            own = [self.stays[slot] for slot in newest if self.rows[slot][ENV_IDS] == env]
            self.ended |= set(own[:1])
        else:
            last = newest[: self.lanes]
            self.fences |= {self.stays[slot] for slot in last if env in (None, slot % self.lanes)}

    def index_of(self, slots):
        """Return slots as a sample's `index` has them."""
        slots = torch.tensor(slots, dtype=torch.int64)
        return (
            slots if self.lanes == 1 else torch.stack([slots // self.lanes, slots % self.lanes], -1)
        )

    def slots_of(self, index):
        """Return the slots that an array of indices names. Others' coordinates may follow."""
        index = index.reshape(len(index), -1 if len(index) else 2)
        return (index[:, 0] * self.lanes + (index[:, 1] if self.lanes > 1 else 0)).tolist()
