"""Twins of the views. A unit says which slots an anchor stands for; the others change rows."""

import tensorreplay as tr
from tests.machine.environments import ENDS
from tests.machine.twin.slices import LENGTH, Slices
from tests.machine.user_code import reached


def _places(episodes):
    """Return each slot's episode, and its position there."""
    return {slot: (run, at) for run in episodes for at, slot in enumerate(run)}


class Transition:
    width = 1
    """The rows that an anchor stands for."""

    def build(self, store):
        return tr.Transition()

    def anchors(self, store, slots, arrays):
        """Return each window's anchor, having checked the window."""
        return slots


class Sequence(Transition):
    width = 4

    def build(self, store):
        return tr.Sequence(2, burn_in=1, bootstrap=1, fragmented=store.interleaved)

    def places(self, store):
        return _places(store.episodes(apart=store.interleaved, flags=ENDS))

    def anchors(self, store, slots, arrays):
        anchors, places = store.slots_of(arrays["anchor_index"]), self.places(store)
        for first in range(0, len(slots), self.width):
            window = slice(first, first + self.width)
            assert len(set(anchors[window])) == 1, f"a window has the anchors {anchors[window]}"
            shown = {
                key: array[window].tolist() for key, array in arrays.items() if array.ndim == 1
            }
            self.check_window(*places[anchors[first]], slots[window], shown)
        return anchors[:: self.width]

    def check_window(self, run, at, slots, shown):
        steps = range(at - 1, at + 3)
        assert slots == [run[min(max(k, 0), len(run) - 1)] for k in steps], f"{slots} of {run}"
        assert shown["validity_mask"] == [0 <= k < len(run) for k in steps], "another validity"
        assert shown["learning_mask"] == [False, True, True, False], "other steps are learned"


class Subgoals(Sequence):
    def build(self, store):
        return tr.SubgoalTriplet(goal_discount=0.5)

    def places(self, store):
        return _places(store.episodes(apart=False, flags=ENDS))

    def check_window(self, run, at, slots, shown):
        start = max(0, min(at, len(run) - 2))
        state, subgoal, goal, policy_goal = offsets = shown["step_offset"]
        assert slots == [run[start + offset] for offset in offsets], f"{slots} of {run}"
        assert shown["validity_mask"] == [len(run) > 1] * 4, "another validity"
        assert len(run) == 1 or (0 == state <= subgoal < goal and policy_goal > 0), offsets


def episodes_of(buffer, flags=None):
    """Readers follow ids through a flat storage, or else go by a slice sampler's episodes."""
    store, sliced = buffer.visible, isinstance(buffer.sampler, Slices)
    flags = flags or (buffer.sampler.flags(store) if sliced else ENDS)
    return store.episodes(apart=store.interleaved if sliced else store.lanes == 1, flags=flags)


def _with_goal(row, goal):
    return row | {"desired_goal": goal, "next.reward": float(row["next.achieved_goal"] == goal)}


class Hindsight:
    def __init__(self, strategy):
        self.strategy = strategy

    def build(self, store):
        return tr.Hindsight(reached, her_ratio=0.5, strategy=self.strategy, reward_inputs=[])

    def apply(self, buffer, slots, rows, arrays):
        """Return rows as this view shows them."""
        store, rows, sliced = buffer.store, list(rows), isinstance(buffer.sampler, Slices)
        places = _places(episodes_of(buffer))
        width = LENGTH if sliced else buffer.unit.width
        width = 1 if isinstance(buffer.unit, Subgoals) else width
        for first in range(0, len(rows) // width // 2 * width, width):
            run, at = places[slots[first + width - 1]]
            pool = {"future": run[at:], "final": run[-1:], "episode": run, "random": places}
            goals = [store.rows[slot]["next.achieved_goal"] for slot in pool[self.strategy]]
            goal = arrays["desired_goal"][first].item()
            assert goal in goals, f"slot {slots[first]} has the goal {goal}, not one of {goals}"
            rows[first : first + width] = [_with_goal(r, goal) for r in rows[first : first + width]]
        return rows


class NStep:
    n, gamma = 3, 0.5

    def build(self, store):
        return tr.NStep(self.n, self.gamma)

    def apply(self, buffer, slots, rows, arrays):
        places = _places(episodes_of(buffer, ENDS))
        pairs = zip(rows, slots, strict=True)
        return [self.transition(buffer.store, row, *places[slot]) for row, slot in pairs]

    def transition(self, store, row, run, at):
        steps = [store.rows[slot] for slot in run[at : at + self.n]]
        if row["desired_goal"] != steps[0]["desired_goal"]:
            steps = [_with_goal(step, row["desired_goal"]) for step in steps]
        after = {key: value for key, value in steps[-1].items() if key.startswith("next.")}
        after["next.reward"] = sum(self.gamma**k * s["next.reward"] for k, s in enumerate(steps))
        discount = self.gamma ** len(steps) * (not after["next.terminated"])
        return row | after | {"discount": discount, "steps_to_next_obs": len(steps)}


class Windows:
    offsets = (-1, 0, 2)

    def build(self, store):
        return tr.Windows({"pixels": self.offsets})

    def apply(self, buffer, slots, rows, arrays):
        places, shown = _places(episodes_of(buffer)), []
        for row, (run, at) in zip(rows, map(places.get, slots), strict=True):
            held = [min(max(at + offset, 0), len(run) - 1) for offset in self.offsets]
            pixels = tuple(buffer.store.rows[run[place]]["pixels"] for place in held)
            pads = tuple(k != at + offset for k, offset in zip(held, self.offsets, strict=True))
            shown.append(row | {"pixels": pixels, "pixels_is_pad": pads})
        return shown


class Normalize:
    """Scores lie from 0 to 4, and have so few bits that this is exact."""

    def build(self, store):
        return tr.Normalize({"score": "range"}, {"score": {"min": 0, "max": 4}})

    def apply(self, buffer, slots, rows, arrays):
        return [row | {"score": row["score"] / 2 - 1} for row in rows]


UNITS = {"transition": Transition, "sequence": Sequence, "subgoals": Subgoals}
VIEWS = {
    "hindsight": lambda: Hindsight("future"),
    "final_hindsight": lambda: Hindsight("final"),
    "episode_hindsight": lambda: Hindsight("episode"),
    "random_hindsight": lambda: Hindsight("random"),
    "n_step": NStep,
    "windows": Windows,
    "normalize": Normalize,
}
"""In the order in which they run."""
