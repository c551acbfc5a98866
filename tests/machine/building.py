"""From a configuration's text to its twin, and from a twin to real buffers.

A buffer is a few words, such as `zstd top_k softmax`. A composite is a word and its members, such
as `exact routed(dtypes, same prioritized)`, where `same` stands for the previous member's storage.
"""

import itertools
import re
import tempfile

import torch

from tests.machine.environments import Environments, JointEnvironments
from tests.machine.placing import PLACES
from tests.machine.storages import LISTS, OPTIONS, SIZES, build_storage
from tests.machine.twin.agents import Independent, Lockstep, Policy, SequencePolicy
from tests.machine.twin.buffer import Buffer
from tests.machine.twin.ensembles import ENSEMBLES
from tests.machine.twin.pair import Pair
from tests.machine.twin.samplers import SAMPLERS
from tests.machine.twin.slices import SLICE_SAMPLERS
from tests.machine.twin.store import Store
from tests.machine.twin.subsets import SUBSETS
from tests.machine.twin.views import UNITS, VIEWS
from tests.machine.twin.writers import WRITERS

COMPOSITES = {**ENSEMBLES, "pair": Pair, "independent": Independent, "lockstep": Lockstep}
STORAGES = {"plain", "memmap", "tensor", "same", *LISTS}
LAYOUTS = {"ndim2", "interleaved", "env_ids", "no_ids"}
"""How episodes lie: in lanes, taking turns under either kind of id, or told by flags alone."""
SETTINGS = {"shared", "prefetch", "limited", "transform", "global_seed", "sequence_rows", "counted"}
SCHEMAS = {"declared", "text", "ragged"}
ROUTES = {"routed", "routed_by_dim", "lazy"}
WORDS = {
    *(*COMPOSITES, *STORAGES, *OPTIONS, *SIZES, *LAYOUTS, *SETTINGS, *ROUTES, *SCHEMAS),
    *(*WRITERS, *SAMPLERS, *SLICE_SAMPLERS, *UNITS, *VIEWS, *SUBSETS, *PLACES),
}
_INHERITED = {*SIZES, "global_seed", "no_ids", "ragged", *PLACES}


def twin_of(configuration, dice):
    """Return the twin of a new buffer. Only a `TensorStorage` has rows."""
    twin = _parsed(re.findall(r"\w+|[(),]", configuration), frozenset(), None)
    for store in twin.stores():
        if "tensor" in store.words:
            store.first_rows = [row for _, row in store.buffers[0].draft(dice, store.capacity)]
            store.environments.advance(store.first_rows)
            for row in store.first_rows:
                store.append(row)
            for buffer in store.buffers:
                if "listed" in buffer.words and not (buffer.base and "pair" in twin.words):
                    buffer.choice.stays = {stay for stay in store.stays if stay % 5}
    return twin


def _parsed(tokens, outer, previous):
    words = set(outer & _INHERITED)
    while tokens and tokens[0] not in "(),":
        words.add(tokens.pop(0))
    assert words <= WORDS, f"unknown words: {words - WORDS}"
    words, children = frozenset(words), []
    for word in words & COMPOSITES.keys():
        while tokens.pop(0) != ")":
            children.append(_parsed(tokens, words, children[-1] if children else None))
        return COMPOSITES[word](words, children)
    environments = JointEnvironments if "lockstep" in outer else Environments
    store = previous.store if "same" in words else Store(words, environments)
    if outer & {"independent", "lockstep"}:
        return (SequencePolicy if "sequence_rows" in words else Policy)(words, store)
    return Buffer(words, store, previous)


class Workshop:
    """Hands out the parts of one real buffer or composite."""

    def __init__(self, folder):
        self.folder, self.storages, self.seeds = folder, {}, itertools.count(1)
        self.buffers = {}

    def storage(self, store):
        if store not in self.storages:
            self.storages[store] = build_storage(store, self)
        return self.storages[store]

    def generator(self):
        return torch.Generator().manual_seed(next(self.seeds))

    def scratch_dir(self):
        return tempfile.mkdtemp(prefix="scratch", dir=self.folder)
