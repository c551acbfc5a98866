"""The published results, kept in a file so that a few rows can be measured again."""

import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.results import Result, from_json, to_json


@dataclass
class Kept:
    machine: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    dates: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Kept":
        if not path.exists():
            return cls()
        saved = json.loads(path.read_text(encoding="utf-8"))
        dates = {name: row.pop("date") for name, row in saved["rows"].items()}
        results = {name: from_json(row) for name, row in saved["rows"].items()}
        return cls(saved["machine"], results, dates)

    def write(self, path: Path) -> None:
        rows = {
            name: {"date": self.dates[name], **to_json(result)}
            for name, result in sorted(self.results.items())
        }
        draft = path.with_suffix(".tmp")
        text = json.dumps({"machine": self.machine, "rows": rows}, indent=1)
        draft.write_text(f"{text}\n", encoding="utf-8")
        draft.replace(path)

    def continue_on(self, machine: dict[str, str]) -> None:
        """Refuse to mix figures from two machines. A peer may be installed in between."""
        for key, value in machine.items():
            if self.machine.get(key, value) != value:
                raise ValueError(
                    f"The kept results have {key} {self.machine[key]}, and this machine has "
                    f"{value}. Run all rows to replace them."
                )
        self.machine |= machine

    def record(self, name: str, result: Result) -> None:
        self.results[name], self.dates[name] = result, datetime.date.today().isoformat()
