"""Twins of the samplers that draw runs of steps."""

import tensorreplay as tr
from tests.machine.environments import ENDS
from tests.machine.twin.priorities import ALPHA, BETA
from tests.machine.twin.samplers import Epoch, Uniform

LENGTH = 3


class Slices(Uniform):
    def build(self, store):
        return tr.SliceSampler(slice_len=LENGTH, fragmented=store.interleaved)

    def flags(self, store):
        """End flags do not count where adjacent rows have ids."""
        if store.interleaved or store.streams:
            return ENDS
        return () if store.ids else ["next.done"]

    def episodes(self, store):
        """Return those that are long enough."""
        found = store.episodes(apart=store.interleaved, flags=self.flags(store))
        return [run for run in found if len(run) >= LENGTH]

    def ready(self, store):
        return bool(self.episodes(store))

    def check(self, store, slots, arrays, asked):
        super().check(store, slots, arrays, asked)
        self.locate(store, slots)

    def locate(self, store, slots):
        """Return the episode of each slice, having checked that it is a run of that episode."""
        runs = {
            tuple(run[at : at + LENGTH]): run
            for run in self.episodes(store)
            for at in range(len(run) - LENGTH + 1)
        }
        slices = [tuple(slots[at : at + LENGTH]) for at in range(0, len(slots), LENGTH)]
        assert runs.keys() >= set(slices), f"{set(slices) - runs.keys()} lie in no episode"
        return [runs[each] for each in slices]

    def marked(self, rows):
        """A stored `truncated` is hidden, unless an n-step return ends there."""
        marked = []
        for at, row in enumerate(rows):
            last, cut = at % LENGTH == LENGTH - 1, row["next.truncated"] and "discount" in row
            marked.append(
                row | {"next.truncated": last or cut, "next.done": last or row["next.done"]}
            )
        return marked


class PrioritizedSlices(Slices):
    prioritized = True

    def build(self, store):
        options = {"slice_len": LENGTH, "fragmented": store.interleaved}
        return tr.PrioritizedSliceSampler(store.capacity, ALPHA, BETA, **options)

    def weighed_by(self, slots, arrays):
        return [slots[at - at % LENGTH] for at in range(len(slots))]


class SliceEpochs(Slices):
    steady = False

    def __init__(self):
        self.restart()

    def build(self, store):
        return tr.SliceSamplerWithoutReplacement(slice_len=LENGTH, fragmented=store.interleaved)

    def for_evaluation(self):
        return Slices()

    def restart(self):
        self.epoch, self.begun_with = Epoch(), None

    def check(self, store, slots, arrays, asked):
        """An epoch goes on while as many episodes come as go, and may then meet one twice."""
        episodes = self.episodes(store)
        if self.epoch.may_begin(len(episodes)):
            self.begun_with = episodes
        self.epoch.serve(
            list(map(tuple, self.locate(store, slots))),
            len(episodes),
            asked and asked // LENGTH,
            distinct=episodes == self.begun_with,
        )


class StreamingSlices(Slices):
    """Any slice may fill up a batch, so any may come."""

    def build(self, store):
        return tr.StreamingSliceSampler(slice_len=LENGTH)


SLICE_SAMPLERS = {
    "slices": Slices,
    "prioritized_slices": PrioritizedSlices,
    "slice_epochs": SliceEpochs,
    "streaming_slices": StreamingSlices,
}
