"""Cut a failing program down to the steps that it needs."""

from tests.machine.world import play


def shorten(configuration, steps):
    """Drop runs of steps, ever shorter ones, as long as the same kind of error comes."""
    wanted, length = _error(configuration, steps), len(steps)
    while wanted is not None and (length := length // 2):
        for start in reversed(range(0, len(steps), length)):
            fewer = steps[:start] + steps[start + length :]
            if _error(configuration, fewer) == wanted:
                steps = fewer
    return steps


def _error(configuration, steps):
    try:
        play(configuration, steps)
    except Exception as error:
        return type(error)
    return None
