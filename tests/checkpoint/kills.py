"""Kill a process at random moments of its saves, and load what it leaves each time.

python -m tests.checkpoint.kills --kills 200
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch
from tensordict import TensorDict

import tensorreplay

WIDTH = 512


def rows(start, stop):
    serial = torch.arange(start, stop)
    wide = serial[:, None].expand(-1, WIDTH).double()
    return TensorDict(serial=serial, wide=wide, td_error=serial + 1.0, batch_size=[len(serial)])


def new_buffer(capacity):
    storage = tensorreplay.LazyTensorStorage(capacity)
    rb = tensorreplay.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage)
    rb.extend(rows(0, capacity // 2))
    return rb


def write(rb, count):
    rb.extend(rows(rb.write_count, rb.write_count + count))


def load_whole(folder):
    """Load a checkpoint, and check that all of it is of one moment."""
    rb = tensorreplay.load(folder)
    written, capacity = rb.write_count, rb.storage.max_size
    serial = torch.arange(max(0, written - capacity), written).roll(written % capacity)
    serial = serial if written >= capacity else torch.arange(written)
    assert torch.equal(rb[:]["serial"], serial)
    assert (rb[:]["wide"] == serial[:, None]).all()
    assert torch.equal(rb.sampler.priorities, (serial + 1.0).double())
    assert rb.writer._cursor == written % capacity
    return rb


def keep_saving(rb, folder, seed, pipe):
    """Save after small and large changes, in both ways. Say when each save begins and ends."""
    choose, capacity = random.Random(seed), rb.storage.max_size
    while True:
        write(rb, choose.choice([1, capacity // 50, capacity // 3, capacity]))
        written = rb.write_count
        pipe.send(("began", written))
        if choose.random() < 0.5:
            rb.dumps(folder)
        else:
            saving = rb.dumps(folder, background=True)
            write(rb, capacity // 10)
            saving.result()
        pipe.send(("ended", written))


def run(folder, kills, capacity, seed):
    """Return how many kills left the earlier checkpoint, and how many the interrupted one."""
    choose, context = random.Random(seed), multiprocessing.get_context("fork")
    rb = new_buffer(capacity)
    rb.dumps(folder)
    outcomes = {"earlier": 0, "interrupted": 0}
    while sum(outcomes.values()) < kills:
        ours, theirs = context.Pipe(duplex=False)
        saver = context.Process(target=keep_saving, args=(rb, folder, choose.random(), theirs))
        saver.start()
        theirs.close()
        heard = [ours.recv()]
        start = time.perf_counter()
        heard.append(ours.recv())
        duration = time.perf_counter() - start
        heard.append(ours.recv())
        time.sleep(choose.uniform(0, 1.2 * duration))
        saver.kill()
        saver.join()
        with ours:
            heard += _rest(ours)
        rb = load_whole(folder)
        earlier = max(written for event, written in heard if event == "ended")
        assert rb.write_count in (earlier, heard[-1][1])
        if heard[-1][0] == "began":  # A kill between two saves does not count.
            outcomes["earlier" if rb.write_count == earlier else "interrupted"] += 1
    return outcomes


def _rest(pipe):
    while True:
        try:
            yield pipe.recv()
        except EOFError:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--capacity", type=int, default=4000, help="rows of 4 kB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to save; by default in the temporary folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        outcomes = run(Path(folder), options.kills, options.capacity, options.seed)
    print(
        f"{options.kills} kills during a save, and a whole checkpoint loaded after each: "
        f"{outcomes['earlier']} times the earlier one, {outcomes['interrupted']} times the new one"
    )


if __name__ == "__main__":
    main()
