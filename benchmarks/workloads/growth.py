"""At ten times the rows, a call costs at most twice as much."""

from benchmarks.harness.rows import USUAL_ROWS, Peer, SharedSetup, Size, Workload, on_tensorreplay
from benchmarks.workloads import flat


class TenTimes(Size):
    def rows(self, count: int = USUAL_ROWS) -> int:
        return 10 * super().rows(count)


def growth_row(name: str, shared_setup: SharedSetup) -> Workload:
    """Time tensorreplay at ten times a row's size, with itself at the usual size as the peer."""
    setup = on_tensorreplay(shared_setup)
    usual = Peer("1/10 the rows", setup, must_reach=0.5)
    return Workload(name, lambda size: setup(TenTimes(size.full)), [usual])


ROWS = [
    growth_row(setup.__name__, setup)
    for setup in (
        flat.add,
        flat.add_prioritized,
        flat.extend_64,
        flat.sample,
        flat.sample_and_update,
    )
]
