"""Twins of the samplers that draw single rows. None predicts a draw: each says if it may be.

`check` gets the drawn slots, and the batch's arrays with one entry for each. `asked` is the batch
size, or None in an ensemble, which may draw several times to fill a member's share.
"""

import math

import numpy as np

import tensorreplay as tr
from tests.machine.twin.priorities import ALPHA, BETA


class Uniform:
    prioritized = False
    steady = True
    """Whether every batch has the size that was asked for, and leaves no trace in the twin."""

    def build(self, store):
        return tr.RandomSampler()

    def ready(self, store):
        return bool(store.drawable())

    def length(self, store):
        """Return the buffer's `len`."""
        return len(store.drawable())

    def spent(self, store):
        """Return the slots that a write fills before those at the cursor."""
        return []

    def restart(self):
        """Hear that the rows are gone."""

    def rows_moved(self, store):
        """Hear that the rows are in other slots."""

    def for_evaluation(self):
        """Return the twin of the draws that change nothing."""
        return self if self.steady else Prioritized() if self.prioritized else Uniform()

    def check(self, store, slots, arrays, asked):
        assert asked in (None, len(slots)), f"{len(slots)} rows came"

    def weighed_by(self, slots, arrays):
        """Return the slot whose weight each row carries, or None for a weight of 1."""
        return slots

    def marked(self, rows):
        """Return drawn rows as the batch shows them."""
        return rows

    def audit(self, store, real):
        """Check what the real sampler shows of its state."""


class Prioritized(Uniform):
    prioritized = True

    def build(self, store):
        return tr.PrioritizedSampler(store.capacity, ALPHA, BETA)


class Epoch:
    """The choices that have been served since their number last changed.

    A choice that was barred for a while may have been passed over, so there can be several
    `passes` that fit: each the served choices, and those in doubt.
    """

    def __init__(self):
        self.passes, self.total = [], None

    def may_end(self, served, doubted):
        return len(served) + len(doubted.difference(served)) >= self.total

    def may_begin(self, total):
        return total != self.total or any(self.may_end(*each) for each in self.passes)

    def serve(self, choices, total, asked, *, distinct=True, barred=frozenset()):
        kept = self.passes if total == self.total else [((), barred)]
        self.passes, self.total = [(served, doubted | barred) for served, doubted in kept], total
        for at, choice in enumerate(choices):
            if (asked is None or not at) and self.may_begin(total):
                self.passes.append(((), barred))
            self.passes = [
                ((*served, choice), doubted)
                for served, doubted in self.passes
                if len(served) < total and not (distinct and choice in served)
            ]
            assert self.passes, f"{choice} came twice in an epoch, or after its end"
        if asked not in (None, len(choices)):
            self.passes = [each for each in self.passes if self.may_end(*each)]
            assert self.passes and len(choices) < asked, f"{len(choices)} came in mid-epoch"


class WithoutReplacement(Uniform):
    steady = False

    def __init__(self):
        self.restart()

    def build(self, store):
        return tr.SamplerWithoutReplacement()

    def restart(self):
        self.epoch = Epoch()

    def check(self, store, slots, arrays, asked):
        self.epoch.serve(slots, len(store.rows), asked, barred=store.barred_slots())


class Consuming(Uniform):
    steady, limit = False, 2

    def __init__(self):
        self.restart()

    def build(self, store):
        return tr.ConsumingSampler(self.limit)

    def restart(self):
        self.uses, self.retired = {}, []

    def rows_moved(self, store):
        self.retired = [stay for stay in store.stays if self.uses.get(stay) == self.limit]
        self.retire(store)

    def retire(self, store):
        self.retired += [s for s in store.stays if s in store.barred and s not in self.retired]

    def spent(self, store):
        return [store.slots[stay] for stay in self.retired if stay in store.slots]

    def length(self, store):
        return sum(self.uses.get(store.stays[slot]) != self.limit for slot in store.drawable())

    def ready(self, store):
        return self.length(store) > 0

    def check(self, store, slots, arrays, asked):
        if asked is not None:
            assert len(set(slots)) == len(slots) == min(asked, self.length(store)), slots
        for slot in slots:
            stay = store.stays[slot]
            self.uses[stay] = self.uses.get(stay, 0) + 1
            assert self.uses[stay] <= self.limit, f"slot {slot} was used up"
            self.retired += [stay] * (self.uses[stay] == self.limit)


class FIFO(Uniform):
    steady = False

    def __init__(self):
        self.seen = set()

    def build(self, store):
        return tr.FIFOSampler()

    def unseen(self, store):
        return [slot for slot in store.by_age() if store.stays[slot] not in self.seen]

    def ready(self, store):
        return bool(self.unseen(store))

    def check(self, store, slots, arrays, asked):
        self.serve(store, slots, self.unseen(store)[: asked or len(slots)])

    def serve(self, store, slots, wanted):
        store.assert_as_old(slots, wanted)
        stays = {store.stays[slot] for slot in slots}
        assert not stays & self.seen, f"one of {slots} has been served"
        self.seen |= stays


class TokenBudget(Uniform):
    steady, budget = False, 9

    def build(self, store):
        return tr.TokenBudgetSampler(self.budget, "tokens", super().build(store))

    def cost(self, store, slots):
        return sum(store.rows[slot]["tokens"][0] for slot in slots)

    def for_evaluation(self):
        return TokenBudget()

    def check(self, store, slots, arrays, asked):
        assert self.cost(store, slots) <= self.budget and len(slots) <= asked, f"{slots} are many"
        full = any(self.cost(store, [*slots, slot]) > self.budget for slot in store.drawable())
        assert full or len(slots) == min(asked, self.budget), f"any row would fit after {slots}"


class BudgetedFIFO(TokenBudget, FIFO):
    def check(self, store, slots, arrays, asked):
        wanted = self.unseen(store)[: min(asked, self.budget)]
        while self.cost(store, wanted) > self.budget:
            wanted.pop()
        self.serve(store, slots, wanted)


class MixIn(FIFO):
    def build(self, store):
        return tr.MixInSampler(2 / 3)

    def check(self, store, slots, arrays, asked):
        new = [slot for slot, is_new in zip(slots, arrays["is_new"], strict=True) if is_new]
        newest = self.unseen(store)[::-1][: len(new) if asked is None else asked // 3]
        self.serve(store, new, newest)
        assert asked is None or len(slots) == 3 * len(new), "another ratio"


class PrioritizedMixIn(MixIn):
    prioritized = True

    def build(self, store):
        return tr.PrioritizedMixInSampler(2 / 3, store.capacity, ALPHA, BETA)

    def weighed_by(self, slots, arrays):
        return [None if new else slot for slot, new in zip(slots, arrays["is_new"], strict=True)]


class Softmax(Uniform):
    def build(self, store):
        return tr.SoftmaxSampler("score")

    def audit(self, store, real):
        odds = np.array([math.exp(row["score"]) for row in store.rows])
        odds[list(store.barred_slots())] = 0
        if odds.any():
            np.testing.assert_allclose(real.probabilities, odds / odds.sum(), rtol=1e-9)


class Staleness(Uniform):
    """Versions count back from the learner's, which stays 0."""

    def build(self, store):
        return tr.StalenessAwareSampler(max_staleness=2, version_key="version")

    def fresh(self, store):
        return {slot for slot in store.drawable() if store.rows[slot]["version"] >= -2}

    def ready(self, store):
        return bool(self.fresh(store))

    def check(self, store, slots, arrays, asked):
        super().check(store, slots, arrays, asked)
        fresh = self.fresh(store)
        assert fresh.issuperset(slots), f"{slots} has a stale row"
        assert asked is None or asked > len(fresh) or len(set(slots)) == asked, "a row came twice"
        assert arrays["staleness"].tolist() == [-store.rows[slot]["version"] for slot in slots]


class PromptGroups(Uniform):
    def build(self, store):
        return tr.PromptGroupSampler(num_groups=1, group_key="prompt", strategy="recency")

    def check(self, store, slots, arrays, asked):
        super().check(store, slots, arrays, asked)
        if asked is not None:
            prompt = store.rows[slots[0]]["prompt"]
            group = [slot for slot in store.by_age() if store.rows[slot]["prompt"] == prompt]
            assert set(slots) <= set(group), f"{slots} are not all of the group {group}"
            store.assert_as_old(sorted(set(slots), key=store.times.__getitem__), group[-asked:])


SAMPLERS = {
    "uniform": Uniform,
    "prioritized": Prioritized,
    "without_replacement": WithoutReplacement,
    "consuming": Consuming,
    "fifo": FIFO,
    "token_budget": TokenBudget,
    "budgeted_fifo": BudgetedFIFO,
    "mix_in": MixIn,
    "prioritized_mix_in": PrioritizedMixIn,
    "softmax": Softmax,
    "staleness": Staleness,
    "prompt_groups": PromptGroups,
}
