"""Which operations a run makes, and in which manners."""

import re

from tests.machine.building import WORDS
from tests.machine.drawing import SELECTIVE
from tests.machine.manners import MANNERS
from tests.machine.operations import OPERATIONS
from tests.machine.twin.ensembles import ENSEMBLES
from tests.machine.twin.slices import SLICE_SAMPLERS
from tests.machine.twin.views import VIEWS
from tests.machine.world import Step

FAMILIES = sorted({operation.family for operation in OPERATIONS.values()})
GROUPS = {
    "ensemble": set(ENSEMBLES),
    "multi_agent": {"independent", "lockstep"},
    "any_slices": set(SLICE_SAMPLERS),
    "any_hindsight": {word for word in VIEWS if "hindsight" in word},
    "selective": SELECTIVE,
    "runs_dry": {"fifo", "mix_in", "prioritized_mix_in", "consuming"},
}
"""Names for any of several words."""
FEATURES = {
    "manners": MANNERS.keys() - {"plain"},
    "families": FAMILIES,
    "operations": OPERATIONS,
    "groups": GROUPS,
    "words": WORDS,
}


class Selection:
    """All but what `without` names: families, operations, manners or words of configurations.

    Names that are joined by `+` are only left out where they meet, as in `ctrl_c+shared`.
    """

    def __init__(self, without=()):
        self.left_out = [set(each.split("+")) for each in without]
        unknown = set().union(*self.left_out) - set().union(*FEATURES.values())
        if unknown:
            raise ValueError(f"no feature is called {min(unknown)!r}; --help lists them")

    def allows(self, configuration, *names):
        present = {*re.findall(r"\w+", configuration), *names}
        present |= {name for name, words in GROUPS.items() if words & present}
        return not any(each <= present for each in self.left_out)

    def step(self, configuration, name, seed, manner):
        """Return this step, made plain if its manner is left out, or None."""
        names = name, OPERATIONS[name].family
        for each in (manner, "plain"):
            if self.allows(configuration, *names, *{each} - {"plain"}):
                return Step(name, seed, each)
        return None
