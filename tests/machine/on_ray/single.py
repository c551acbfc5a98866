"""The usual operations and twin, with the buffer in one actor."""

import contextlib
import functools

import tensorreplay as tr
from tensorreplay.remote.wire import pack
from tests.machine.drawing import ALWAYS, draw_buffer
from tests.machine.programs import draw_program
from tests.machine.twin.subsets import SUBSETS
from tests.machine.world import World
from tests.remote.cluster import in_actor, local_copy, paused, process_of

WITHOUT = [
    *("ctrl_c", "full_disk", "copies", "subsets", "resumes"),
    *("sample_into", "save_on_a_thread", "save_while_writing", "remove_episode"),
    *("load", "load_resized", "load_into_fresh", "state_dict_into_fresh"),
]
"""What acts on this process only, makes a local buffer, or is refused by a buffer on Ray."""


class Served(tr.RayReplayBuffer):
    """Shows the twin's checks a copy of what the actor holds. All calls go to the actor."""

    def __deepcopy__(self, memo):
        return local_copy(self._link)

    @property
    def storage(self):
        return local_copy(self._link).storage

    def renew(self, **arguments):
        """Hold another buffer, which is quicker than a new actor."""
        recipe = pack((tr.TensorDictReplayBuffer, (), arguments, 0))
        in_actor(self._link, lambda host: (host.do_close(), host.__init__(recipe, "")))
        vars(self).pop("_description", None)
        self._link.call("ready")
        return self


class SingleWorld(World):
    """The actor is paused at the start of some steps."""

    flags = " --ray"

    def __init__(self, served, configuration, tally=None):
        self.served, self.process = served, process_of(served._link)
        super().__init__(configuration, tally)

    def new_twin(self):
        twin = super().new_twin()
        if not hasattr(self, "bench"):  # The other buffers that operations make are local.
            twin.kind = lambda **arguments: self.served.renew(**arguments)
        return twin

    def run(self, step):
        pauses = step.seed % 20 == 0
        self.tally["pauses"] += pauses
        with paused(self.process, 0.05) if pauses else contextlib.nullcontext():
            super().run(step)


def worlds(served):
    return functools.partial(SingleWorld, served)


def draw(dice, selection, length=40):
    """Return a configuration and a program for it."""
    given = {
        word for word in ("tiny", "no_ids", "declared", "text", "ragged") if dice.random() < 0.2
    }
    configuration = draw_buffer(dice, given, {*ALWAYS, *SUBSETS, "prefetch"})
    return configuration, draw_program(dice, configuration, selection, length)
