"""What the child processes of these tests run."""

import itertools
import multiprocessing
import os
import signal

import torch
from tensordict import TensorDict

FORK = multiprocessing.get_context("fork")
SPAWN = multiprocessing.get_context("spawn")


def serial_rows(start, count, width=8):
    """Rows in which every leaf holds the row's serial number."""
    serial = torch.arange(start, start + count)
    wide = serial[:, None].expand(count, width).contiguous()
    return TensorDict(serial=serial, a=wide, next={"b": wide.double()}, batch_size=[count])


def is_whole(rows):
    serial = rows["serial"][..., None]
    return bool((rows["a"] == serial).all() and (rows["next", "b"] == serial).all())


def run(context, *jobs):
    processes = [context.Process(target=job[0], args=job[1:]) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def write(rb, start, batches, size=4):
    for batch in range(batches):
        rb.extend(serial_rows(start + batch * size, size))


def write_and_acknowledge(rb, acknowledged, writer, end, size, width):
    """Write until `end`, noting after each write how far this writer has got."""
    while acknowledged[writer] < end:
        rb.extend(serial_rows(acknowledged[writer], size, width))
        acknowledged[writer] += size


def read_until(rb, stop, torn):
    rb.wait_until_sampleable(64)
    while not stop.value:
        sample = rb.sample(64)
        torn.value += not is_whole(sample)
        rb.update_priority(sample, torch.rand(64))


def send_samples(rb, pipe, count):
    pipe.send([rb.sample(16)["serial"].tolist() for _ in range(count)])


def die_inside_write(rb, rows, after):
    """Be killed at the `after`-th line of the package's Python that a write runs."""
    import sys

    lines = itertools.count()

    def trace(frame, event, argument):
        if "tensorreplay" not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line" and next(lines) == after:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)
    rb.extend(rows)
