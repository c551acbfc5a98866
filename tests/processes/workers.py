"""What the child processes of these tests run."""

import itertools
import multiprocessing
import os
import signal
import sys

from benchmarks.kills import count_torn, serial_rows

FORK = multiprocessing.get_context("fork")
SPAWN = multiprocessing.get_context("spawn")


def is_whole(rows):
    return not count_torn(rows)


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


def send_samples(rb, pipe, count):
    pipe.send([rb.sample(16)["serial"].tolist() for _ in range(count)])


def on_each_line(call):
    """Return a trace function that makes `call` before each line of the package's Python."""

    def trace(frame, event, argument):
        if "tensorreplay" not in frame.f_globals.get("__name__", ""):
            return None
        if event == "line":
            call()
        return trace

    return trace


def die_after(after, number=signal.SIGKILL):
    """Get a signal at the `after`-th line that the package runs from now on."""
    lines = itertools.count()
    sys.settrace(on_each_line(lambda: next(lines) == after and os.kill(os.getpid(), number)))


def die_inside_write(rb, rows, after, number=signal.SIGKILL):
    die_after(after, number)
    rb.extend(rows)
