"""Speed and memory targets, measured beside other replay buffers: `pytest benchmarks`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
