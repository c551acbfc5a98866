"""Twins of ensembles, whose members may be ensembles too."""

import functools

import numpy as np

import tensorreplay as tr
from tests.machine.rows import arrays_of, as_tensordict
from tests.machine.twin.node import Node
from tests.machine.twin.priorities import BETA
from tests.machine.twin.samplers import Epoch, Prioritized, Uniform
from tests.machine.twin.views import NStep

STAND_INS = {
    "n_step": {
        "steps_to_next_obs": lambda arrays: 1,
        "discount": lambda arrays: NStep.gamma * ~arrays["next.terminated"],
    },
    "sequence|subgoals": {"validity_mask": lambda arrays: True},
    "sequence": {"learning_mask": lambda arrays: True, "step_in_sequence": lambda arrays: 0},
    "mix_in|prioritized_mix_in": {"is_new": lambda arrays: False},
}
"""What the keys that these words add must be in the rows of other members."""
FILLED = {"staleness": "staleness", "subgoals": "step_offset"}
"""The added keys that have no such value, and are refused unless the user gives one."""


class Ensemble(Node):
    """Draws parts from members at random. Members that are not ready are skipped."""

    stacked = True

    def __init__(self, words, children):
        super().__init__(words, children)
        self.writes = bool(words & {"routed", "routed_by_dim"})
        self.depth = 1 + max(getattr(child, "depth", 0) for child in children)
        """The levels of ensembles from here down."""
        for child in children if "routed" in words else ():
            for buffer in child.buffers():
                buffer.labels = {"to1": 0, "to2": 0} | buffer.labels | {self.key: child.place}

    @property
    def key(self):
        return f"to{self.depth}"

    @property
    def steady(self):
        """Unlike members give unlike batches, depending on who is drawn."""
        return super().steady and len({buffer.words for buffer in self.buffers()}) == 1

    def mixing(self):
        return {"num_buffer_sampled": 3, "lazy": "lazy" in self.words}

    def build(self, workshop):
        options = self.mixing() | self.options(workshop)
        if "routed" in self.words:
            options["routing_key"] = self.key
        if "routed_by_dim" in self.words:
            options["routing_dim"] = 0
        words = {word for buffer in self.buffers() for word in buffer.words}
        if "lazy" not in self.words and words & FILLED.keys():
            options |= {"fill": {FILLED[word]: 0 for word in sorted(words & FILLED.keys())}}
            options |= {"dense": True} if self.stacked else {}
        members = [child.build(workshop) for child in self.children]
        return tr.ReplayBufferEnsemble(*members, on_short="skip", **options)

    def child(self, real, place):
        return real[place]

    def draft(self, dice, count):
        """Return an offer whose rows go to members at random, or to each in equal numbers."""
        buffers = self.buffers()
        if "routed" in self.words:
            order = dice.choices([buffer for buffer in buffers if buffer.writes], k=count)
        else:
            order = [buffer for buffer in buffers for _ in range(count)]
        if len(self.stores()) < len(buffers):  # Which of them writes first is left open.
            order.sort(key=buffers.index)
        drafts = {}
        for buffer in buffers:
            earlier = [pair[1] for b in drafts if b.store is buffer.store for pair in drafts[b]]
            drafts[buffer] = buffer.draft(dice, order.count(buffer), earlier)
        return [drafts[buffer].pop(0) for buffer in order]

    def as_data(self, offer, single):
        data = as_tensordict([row for _, row in offer], offer[0][0].store.side)
        if "routed_by_dim" in self.words:
            return data.reshape(len(self.children), -1)
        return data[0] if single else data

    def key_in_data(self, buffer, key):
        return key

    def wrote(self, offer, receipt, real):
        arrays = arrays_of(receipt)
        names = [buffer.name for buffer in self.owners(arrays, "")]
        found = list(zip(names, arrays["index"].tolist(), strict=True))
        slots = {
            node: iter(node.take([row for buffer, row in offer if buffer is node], member))
            for node, member in self.beside(real)
            if any(buffer is node for buffer, _ in offer)
        }
        wanted = [(buffer.name, next(slots[buffer])) for buffer, _ in offer]
        assert found == wanted, f"rows were said to go to {found}, not {wanted}"

    def owners(self, arrays, prefix="index."):
        """Return the buffer that each row is said to belong to."""
        found = []
        for at, number in enumerate(arrays[prefix + "buffer_ids"]):
            node = self.children[number]
            for number in arrays[prefix + "inner_ids"][at] if node.children else ():
                node = node.children[number] if node.children else node
            found.append(node)
        return found

    def ready(self, size):
        sure = all(type(b.sampler) in (Uniform, Prioritized) for b in self.buffers())
        return any(buffer.visible.drawable() for buffer in self.buffers()) if sure else None

    def check_batch(self, batch, asked):
        drawn, counts = [], [0] * len(self.children)
        for part in batch.unbind(0) if self.stacked else [batch]:
            arrays = arrays_of(part)
            owners = np.array(self.owners(arrays))
            for at in np.split(
                np.arange(len(owners)), np.flatnonzero(owners[1:] != owners[:-1]) + 1
            ):
                own = {key: array[at] for key, array in arrays.items()}
                buffer, own["index"] = owners[at[0]], own["index.index"]
                for words, keys in STAND_INS.items():
                    for key in () if buffer.words & {*words.split("|")} else keys & own.keys():
                        assert (own[key] == keys[key](own)).all(), f"{key} is {own[key]}"
                drawn += self.check_member(buffer, own)
                counts[own["index.buffer_ids"][0]] += len(at) // buffer.unit.width
        self.check_counts(counts, drawn, asked)
        return drawn

    def check_member(self, buffer, arrays):
        return buffer.check_arrays(arrays)

    def check_counts(self, counts, drawn, asked):
        assert sum(counts) == asked and not any(count % (asked // 3) for count in counts), counts


class FromAll(Ensemble):
    def mixing(self):
        return {"sample_from_all": True, "dense": "lazy" not in self.words}

    def check_counts(self, counts, drawn, asked):
        assert sum(counts) == asked, counts
        if all(child.steady and child.ready(asked) for child in self.children):
            assert len(set(counts)) == 1, f"members gave {counts}"


class Exact(Ensemble):
    stacked = False

    @functools.cached_property
    def comparable(self):
        plain = all(type(b.sampler) in (Uniform, Prioritized) for b in self.buffers())
        return plain and self.depth == 1 and self.parent is None

    def mixing(self):
        weights = list(range(1, len(self.children) + 1))
        return {"mix": "exact", "p": weights, "comparable_weights": self.comparable}

    def ceiling(self, buffer):
        """Return the largest (rows * chance) ** -beta among a member's rows."""
        if not (buffer.priorities and buffer.ready(1)):
            return float(buffer.ready(1))
        masses = buffer.priorities.masses(buffer.visible).values()
        return (len(masses) * min(masses) / sum(masses)) ** -BETA

    def check_member(self, buffer, arrays):
        if not self.comparable:
            return buffer.check_arrays(arrays)
        scale = self.ceiling(buffer) / max(map(self.ceiling, self.children))
        return buffer.check_arrays(arrays, scale=scale)

    def check_counts(self, counts, drawn, asked):
        assert sum(counts) == asked, counts
        if self.comparable:
            weights = [(child.place + 1) * child.ready(1) for child in self.children]
            shares = np.array(weights) * asked / sum(weights)
            assert (abs(counts - shares) < 1).all(), f"members gave {counts}, not {shares}"


class ByPriority(Exact):
    comparable = True

    def mixing(self):
        return {"mix": "priority"}

    def ceiling(self, buffer):
        return min(buffer.priorities.masses(buffer.visible).values(), default=np.inf) ** -BETA

    def check_counts(self, counts, drawn, asked):
        assert sum(counts) == asked, counts

    def reprioritize(self, drawn, values):
        super().reprioritize(drawn, values)
        highest = max(child.priorities.highest for child in self.children)
        for child in self.children:
            child.priorities.highest = highest


class Epochs(Exact):
    comparable = steady = False

    def __init__(self, words, children):
        super().__init__(words, children)
        self.epoch, self.lengths = Epoch(), None

    def mixing(self):
        return {"mix": "epoch"}

    def check_counts(self, counts, drawn, asked):
        lengths = [len(child.store.rows) for child in self.children]
        if lengths != self.lengths:
            self.epoch, self.lengths = Epoch(), lengths
        slots = {child.name: child.store.slots for child in self.children}
        barred = {(c.name, slot) for c in self.children for slot in c.visible.barred_slots()}
        served = [(d.buffer, slots[d.buffer][d.stay]) for d in drawn]
        self.epoch.serve(served, sum(lengths), asked, barred=barred)

    def for_evaluation(self):
        self.check_counts = super().check_counts

    def empty(self):
        super().empty()
        self.lengths = None


class OfflineToOnline(Exact):
    comparable = True

    def __init__(self, words, children):
        super().__init__(words, children)
        self.writes, self.online = True, children[1]

    def build(self, workshop):
        offline, online = (child.build(workshop) for child in self.children)
        real = tr.OfflineToOnlineReplayBuffer(offline, online_buffer=online, offline_fraction=1 / 3)
        real.set_rng(self.options(workshop)["generator"])
        return real

    def draft(self, dice, count):
        return self.online.draft(dice, count)

    def as_data(self, offer, single):
        return self.online.as_data(offer, single)

    def wrote(self, offer, receipt, real):
        self.online.wrote(offer, receipt, real.online_buffer)

    def check_counts(self, counts, drawn, asked):
        offline = asked // 3 if self.online.ready(1) else asked
        offline *= self.children[0].ready(1)
        assert counts == [offline, asked - offline], f"members gave {counts}"

    def empty(self):
        self.online.empty()


ENSEMBLES = {
    "parts": Ensemble,
    "from_all": FromAll,
    "exact": Exact,
    "by_priority": ByPriority,
    "epochs": Epochs,
    "offline_to_online": OfflineToOnline,
}
