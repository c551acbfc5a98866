"""What the other process of the sharing tests runs."""

import torch
from tensordict import TensorDict


def rows_for(member, count):
    serial = 100 * member + torch.arange(count)
    return TensorDict(serial=serial, to=torch.full((count,), member), batch_size=[count])


def serve(ensembles, connection):
    """Call each (name of an ensemble, function) that arrives, and send back the result."""
    for name, job in iter(connection.recv, None):
        connection.send(job(ensembles[name]))


def write_and_update(rb):
    rb.extend(torch.cat([rows_for(0, 2), rows_for(1, 3)]))
    sample = rb.sample(200)
    rb.update_priority(sample, sample["serial"] + 2.0)
    rb.sampler.set_schedule([(0, [1, 3]), (100, [1, 3])])


def draw(rb):
    return rb.sample(8)["serial"].flatten().tolist()


def remove_the_first_two_rows(rb):
    return rb.remove(([0, 1], [0, 0]))


def draw_often(rb):
    return sum(rb.sample(8).numel() for _ in range(200))
