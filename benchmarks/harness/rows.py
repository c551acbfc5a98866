"""What a benchmark row is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

USUAL_ROWS = 1_000_000
SMALL_ROWS = 1_000


@dataclass(frozen=True)
class Size:
    """Full size for a measurement, or small for a check that every row still runs."""

    full: bool

    def rows(self, count: int = USUAL_ROWS) -> int:
        return self.pick(count, small=min(count, SMALL_ROWS))

    def pick(self, full: int, *, small: int) -> int:
        return full if self.full else small


Call = Callable[[], object]
Setup = Callable[[Size], Call]
SharedSetup = Callable[[ModuleType, Size], Call]


@dataclass(frozen=True)
class Peer:
    """Something to compare with. Targets are its time over ours: 0.5 means "within 2x"."""

    name: str
    setup: Setup
    must_reach: float | None = None
    goal: float | None = None


@dataclass(frozen=True)
class Workload:
    """A call of tensorreplay's, timed in turns with the same work done by each peer."""

    name: str
    setup: Setup
    peers: Sequence[Peer]


@dataclass(frozen=True)
class Reading:
    """A measured figure and the most it may be."""

    value: float
    at_most: float
    unit: str

    @property
    def missed(self) -> bool:
        return self.value > self.at_most


@dataclass(frozen=True)
class Limit:
    """A figure with a ceiling. At full size `probe` runs in a process of its own."""

    name: str
    probe: Callable[[Size], Reading]


def on(module: str, setup: SharedSetup) -> Setup:
    """Bind user code to a library, which is imported only if the row runs."""
    return lambda size: setup(import_module(module), size)


on_tensorreplay = partial(on, "tensorreplay")
on_torchrl = partial(on, "torchrl.data")


def beside_torchrl(
    name: str,
    setup: SharedSetup,
    *,
    must_reach: float,
    goal: float | None = None,
    also: Sequence[Peer] = (),
) -> Workload:
    """A row that runs the same user code on tensorreplay and on TorchRL."""
    torchrl = Peer("TorchRL", on_torchrl(setup), must_reach, goal)
    return Workload(name, on_tensorreplay(setup), [torchrl, *also])
