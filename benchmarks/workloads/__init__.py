"""The rows. Every module here is found automatically and lists its own in `ROWS`.

A timed row is one function that takes a library and a size, and returns the call to time:

    from benchmarks.harness.rows import beside_torchrl
    from benchmarks.usual import uniform_buffer

    def read_one(lib, size):
        buffer = uniform_buffer(lib, size.rows())
        return lambda: buffer[7]

    ROWS = [beside_torchrl("read_one", read_one, must_reach=2, goal=5)]

Pass `also=[Peer(...)]` for further libraries. Use `Workload` for a row without TorchRL, and
`Limit` for a figure that is not a ratio of times.
"""
