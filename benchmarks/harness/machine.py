"""Describe the hardware and the software that figures come from."""

import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

PACKAGES = (
    "torch",
    "tensordict",
    "numpy",
    "numba",
    "torchrl",
    "cpprb",
    "stable-baselines3",
    "ray",
    "torchgfn",
)


def machine() -> dict[str, str]:
    return {
        "Processor": processor(),
        "Cores": str(psutil.cpu_count()),
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        **{name: found.version for name in PACKAGES for found in metadata.distributions(name=name)},
    }


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
