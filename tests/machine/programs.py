"""Programs from seeds. A program is a list of steps, and is known in full before it runs."""

from tests.machine.operations import OPERATIONS

WEIGHTS = [operation.weight for operation in OPERATIONS.values()]


def draw_program(random, configuration, selection, length):
    """Return steps at random. Most programs begin with rows, and some with a first call."""
    names = ["fill"] * (random.random() < 0.7) + random.choices(list(OPERATIONS), WEIGHTS, k=length)
    return steps_for(names, random, configuration, selection)


def steps_for(names, random, configuration, selection):
    """Give each operation a seed and a manner. Leaving one out changes no other's."""
    steps = []
    for name in names:
        manner = random.choice(["plain", *OPERATIONS[name].manners])
        steps.append(selection.step(configuration, name, random.randrange(1000), manner))
    return [step for step in steps if step is not None]
