"""Compiles the stand-in's C++, once for each version of it and of torch."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("backend.cpp")
COMPILER = shutil.which(os.environ.get("CXX", "c++")) if os.name == "posix" else None


def library() -> Path:
    """Return the compiled library, from the user's cache if it is there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorreplay-tests"
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    built = cache / f"standin-{torch.__version__}-{digest}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            partial = built.with_suffix(".partial")
            _compile(partial)
            partial.replace(built)
    return built


def _compile(target: Path) -> None:
    # No path to torch is recorded: it is loaded already, from whichever environment is in use.
    root = Path(torch.__file__).parent
    command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", SOURCE, "-o", target]
    command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
