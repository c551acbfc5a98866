"""Speed and memory targets, measured beside other replay buffers: `pytest benchmarks`."""
