"""The conditions under which every row runs."""

import contextlib
import gc
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from importlib import import_module

import torch

from benchmarks.harness.rows import SMALL_ROWS
from benchmarks.usual import error_pool, prioritized_buffer, uniform_buffer


@contextlib.contextmanager
def level_ground() -> Iterator[None]:
    """Give a row one thread and no logging, and take back its memory and files afterwards."""
    threads, folder = torch.get_num_threads(), tempfile.tempdir
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.INFO)  # TorchRL would be charged for a log line per new storage.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tempfile.tempdir:
        try:
            yield
        finally:
            gc.collect()
            tempfile.tempdir = folder
            logging.disable(logging.NOTSET)
            torch.set_num_threads(threads)


def prepare_to_fork(modules: Sequence[str] = ()) -> None:
    """Pay once, for all the rows forked from here, for imports and for loading the kernels."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking for CUDA then does not start it.
    torch.set_num_threads(1)
    for module in modules:
        with contextlib.suppress(ImportError):
            import_module(module)
    with contextlib.suppress(Exception):  # The rows that this breaks will report it.
        lib = import_module("tensorreplay")
        uniform_buffer(lib, SMALL_ROWS).sample()
        buffer = prioritized_buffer(lib, SMALL_ROWS)
        buffer.update_tensordict_priority(buffer.sample().set("td_error", next(error_pool())))
    gc.collect()
    gc.freeze()
