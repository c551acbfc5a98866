"""What measuring a row yields."""

from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.harness.rows import Reading


@dataclass(frozen=True)
class Comparison:
    """A peer's median seconds per call, their ratio to ours, and the targets for that ratio."""

    peer: str
    seconds: float
    ratio: float
    must_reach: float | None = None
    goal: float | None = None

    @property
    def missed(self) -> bool:
        return self.must_reach is not None and self.ratio < self.must_reach


@dataclass(frozen=True)
class Timing:
    """Our median seconds per call, beside the peers'. `absent` says why a peer could not run."""

    seconds: float
    comparisons: list[Comparison]
    absent: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Unmeasured:
    """A row that failed, or that skipped itself for want of a device or a package."""

    reason: str
    failed: bool = True


Result = Timing | Reading | Unmeasured
KINDS = {kind.__name__: kind for kind in (Timing, Reading, Unmeasured)}


def shortfalls(result: Result) -> list[str]:
    """Describe each target that a row missed, or its failure."""
    if isinstance(result, Unmeasured):
        return [f"failed: {result.reason}"] if result.failed else []
    if isinstance(result, Reading):
        over = f"{result.value:,.4g} {result.unit}, at most {result.at_most:,.4g}"
        return [over] if result.missed else []
    return [
        f"{each.ratio:.2f}x the speed of {each.peer}, must reach {each.must_reach:g}x"
        for each in result.comparisons
        if each.missed
    ]


def to_json(result: Result) -> dict[str, Any]:
    return {"kind": type(result).__name__, **asdict(result)}


def from_json(saved: dict[str, Any]) -> Result:
    fields = dict(saved)
    kind = KINDS[fields.pop("kind")]
    if kind is Timing:
        fields["comparisons"] = [Comparison(**each) for each in fields["comparisons"]]
    return kind(**fields)
