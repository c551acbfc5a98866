"""Programs of either kind, on a Ray that is started for them."""

import contextlib
import itertools
import random

from tests.machine.on_ray import sharded, single
from tests.machine.selection import Selection
from tests.machine.world import play
from tests.remote.cluster import OBJECT_STORE_BYTES, ray_folder


@contextlib.contextmanager
def player():
    """Yield a function like `play`, for configurations on Ray."""
    config = {"address": "local", "num_cpus": 0, "object_store_memory": OBJECT_STORE_BYTES}
    with ray_folder(), single.Served(ray_init_config=config | {"log_to_driver": False}) as served:

        def play_on_ray(configuration, steps, tally=None):
            is_sharded = configuration.startswith("sharded ")
            kind = sharded.ShardedWorld if is_sharded else single.worlds(served)
            play(configuration, steps, tally, kind)

        yield play_on_ray


def programs(kinds, seed, without):
    """Yield configurations and their steps. Shards take long, so they get one turn in ten."""
    selection = Selection([*without, *single.WITHOUT])
    turns = [sharded] * ("sharded" in kinds) + [single] * 9 * ("single" in kinds)
    for number, kind in enumerate(itertools.cycle(turns)):
        configuration, steps = kind.draw(random.Random(f"{seed} {number}"), selection)
        if selection.allows(configuration):
            yield configuration, steps
