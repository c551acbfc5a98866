"""Twins of multi-agent buffers, for a cat and a mouse."""

import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.machine.environments import ENDS
from tests.machine.rows import Row, as_tensordict
from tests.machine.twin.buffer import Buffer
from tests.machine.twin.node import Node

AGENTS = ("cat", "mouse")


class Policy(Buffer):
    kind = tr.PolicyReplayBuffer

    def take_steps(self, steps, real):
        self.take(steps, real)


class SequencePolicy(Policy):
    """A row is a step of burn-in and up to two to learn from. Steps wait until their row is due."""

    of_steps = False

    def __init__(self, words, store):
        super().__init__(words, store)
        self.waiting = [None]

    def build(self, workshop):
        return super().build(workshop, unit="sequences", length=3, burn_in=1)

    def take_steps(self, steps, real):
        for step in steps:
            self.waiting.append(step)
            if any(step[key] for key in ENDS):
                self.write_row()
                self.waiting = [None]
            elif len(self.waiting) == 3:
                self.write_row()
                self.waiting = [step]
        self.store.environments.advance(steps)

    def write_row(self):
        steps = [*self.waiting, None][:3]
        zeros = {k: (0, 0) if type(v) is tuple else type(v)() for k, v in steps[1].items()}
        row = Row({key: tuple((step or zeros)[key] for step in steps) for key in zeros})
        valid = tuple(step is not None for step in steps)
        masks = {"validity_mask": valid, "learning_mask": (False, *valid[1:])}
        self.store.append(row | masks | {"sequence_length": len(self.waiting)})
        self.writer.written += 1


class Independent(Node):
    """Each agent's steps go to a buffer of its own."""

    writes, sizes = True, Buffer.sizes

    def build(self, workshop):
        buffers = (child.build(workshop) for child in self.children)
        return tr.MultiAgentReplayBuffer(dict(zip(AGENTS, buffers, strict=True)))

    def child(self, real, place):
        return real[AGENTS[place]]

    def draft(self, dice, count):
        """Return an offer for both agents, or now and then for one alone."""
        present = [dice.choice(self.children)] if dice.chance(0.2) else self.children
        return [pair for child in present for pair in child.draft(dice, count)]

    def as_data(self, offer, single):
        agents = {
            AGENTS[child.place]: as_tensordict(rows, child.store.side)
            for child in self.children
            if (rows := [row for buffer, row in offer if buffer is child])
        }
        data = TensorDict(agents, batch_size=[len(offer) // len(agents)])
        return data[0] if single else data

    def key_in_data(self, buffer, key):
        return f"{AGENTS[buffer.place]}.{key}"

    def wrote(self, offer, receipt, real):
        for child in self.children:
            if steps := [row for buffer, row in offer if buffer is child]:
                child.take_steps(steps, self.child(real, child.place))

    def ready(self, size):
        return all(child.ready(size) for child in self.children)

    def check_batch(self, batch, asked):
        return [d for c in self.children for d in c.check_batch(batch[AGENTS[c.place]], asked)]

    def send_priorities(self, real, batch, values, keyed):
        """Errors are signed, so they are sent negated."""
        errors = dict(zip(AGENTS, (-values).split([len(batch[a]) for a in AGENTS]), strict=True))
        if not keyed:
            return real.update_priority(batch, errors)
        return real.update_priority(
            batch.clone().update({(a, "td_error"): errors[a] for a in AGENTS})
        )

    def empty(self):
        super().empty()
        for child in self.children:
            child.waiting = [None]


class Lockstep(Node):
    """Joint steps stay together, in one buffer."""

    writes, sizes = True, Buffer.sizes

    def __init__(self, words, children):
        super().__init__(words, children)
        (self.joint,) = children

    def build(self, workshop):
        policy_map = {agent: agent for agent in AGENTS}
        return tr.MultiAgentReplayBuffer(self.joint.build(workshop), policy_map=policy_map)

    def child(self, real, place):
        return real["joint"]

    def draft(self, dice, count):
        return self.joint.draft(dice, count)

    def as_data(self, offer, single):
        return self.joint.as_data(offer, single)

    def key_in_data(self, buffer, key):
        return key

    def wrote(self, offer, receipt, real):
        self.joint.take([row for _, row in offer], real["joint"])

    def ready(self, size):
        return self.joint.ready(size)

    def check_batch(self, batch, asked):
        return self.joint.check_batch(batch, asked)

    def send_priorities(self, real, batch, values, keyed):
        return real.update_priority(batch, torch.neg(values))
