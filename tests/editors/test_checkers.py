"""What pyright, in its standard mode, says of users' programs and of the examples."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.editors import correct

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"


def test_pyright_reports_each_mistake_and_nothing_else():
    # With --outputjson, the wrapper looks for no newer release, and runs the one that it holds.
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    files = [HERE / "correct.py", HERE / "mistaken.py", *EXAMPLES.glob("*.py")]
    result = subprocess.run(
        [*command, *files], capture_output=True, text=True, cwd=EXAMPLES.parent, timeout=600
    )
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert report["summary"]["filesAnalyzed"] == len(files)
    said = collections.defaultdict(str)
    for each in report["generalDiagnostics"]:
        said[Path(each["file"]).name, each["range"]["start"]["line"] + 1] += each["message"]
    missed = []
    for number, line in enumerate((HERE / "mistaken.py").read_text().splitlines(), 1):
        code, marked, word = line.partition("  # wrong: ")
        message = said.pop(("mistaken.py", number), "") if marked else ""
        if word not in message and not message.startswith("No overloads"):
            missed.append(f"{code.strip()} {message}")
    extra = [f"{file}:{line}: {message}" for (file, line), message in said.items()]
    if missed or extra:
        pytest.fail("\n".join(["Missed:", *missed, "Reported:", *extra]), pytrace=False)


@pytest.mark.parametrize("program", correct.PROGRAMS)
def test_the_correct_programs_run(program, tmp_path):
    program(tmp_path)
