"""Speed and memory targets, measured beside other replay buffers: `pytest benchmarks`."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
os.environ.setdefault("TENSORREPLAY_PATIENCE", "0")  # Time compiled kernels from the first call.
