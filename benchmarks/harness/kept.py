"""The published results, kept in a file so that a few rows can be measured again."""

import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.results import Result, from_json, to_json


@dataclass
class Kept:
    machines: dict[str, dict[str, str]] = field(default_factory=dict)
    """What each module of rows was measured on."""
    results: dict[str, Result] = field(default_factory=dict)
    dates: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Kept":
        if not path.exists():
            return cls()
        saved = json.loads(path.read_text(encoding="utf-8"))
        dates = {name: row.pop("date") for name, row in saved["rows"].items()}
        results = {name: from_json(row) for name, row in saved["rows"].items()}
        return cls({m: e["facts"] for e in saved["machines"] for m in e["modules"]}, results, dates)

    def write(self, path: Path) -> None:
        rows = {
            name: {"date": self.dates[name], **to_json(result)}
            for name, result in sorted(self.results.items())
        }
        draft = path.with_suffix(".tmp")
        machines = [{"facts": facts, "modules": modules} for facts, modules in self.by_machine()]
        text = json.dumps({"machines": machines, "rows": rows}, indent=1)
        draft.write_text(f"{text}\n", encoding="utf-8")
        draft.replace(path)

    def by_machine(self) -> list[tuple[dict[str, str], list[str]]]:
        found: dict[str, list[str]] = {}
        for module, facts in sorted(self.machines.items()):
            found.setdefault(json.dumps(facts), []).append(module)
        return [(json.loads(facts), modules) for facts, modules in found.items()]

    def continue_on(self, machine: dict[str, str], names: list[str]) -> None:
        """Refuse to mix two machines' figures in one module. A peer may be installed in between."""
        modules = {name.partition(".")[0] for name in names}
        for name in self.results.keys() - names:
            if (module := name.partition(".")[0]) in modules:
                for key, value in self.machines[module].items():
                    if machine.get(key, value) != value:
                        raise ValueError(
                            f"The kept results have {key} {value}, and this machine has "
                            f"{machine[key]}. Run all rows of {module} to replace them."
                        )
        self.machines |= dict.fromkeys(modules, machine)

    def record(self, name: str, result: Result) -> None:
        self.results[name], self.dates[name] = result, datetime.date.today().isoformat()
