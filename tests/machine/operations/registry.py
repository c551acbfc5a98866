"""How a function becomes a rule of the machine."""

from collections.abc import Callable
from typing import NamedTuple

ANY_MANNER = ("plain", "inference", "ctrl_c", "full_disk")
NO_DISK = ("plain", "inference", "ctrl_c")
UNDISTURBED = ("plain", "inference")


class Operation(NamedTuple):
    function: Callable
    family: str
    manners: tuple
    weight: int


OPERATIONS = {}


def operation(family, manners=NO_DISK, weight=1):
    """Register `function(world, dice)`.

    It makes its choices with the dice, its call with `world.attempt`, and then tells the twin.
    """

    def register(function):
        OPERATIONS[function.__name__] = Operation(function, family, manners, weight)
        return function

    return register
