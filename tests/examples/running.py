"""Run an example the way a user does: as a script, in its own process."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run_example(script, *arguments, exit_code=0, timeout=600):
    """Run `examples/<script>`, check its exit code if one is given, and return the process."""
    command = [sys.executable, str(EXAMPLES / script), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert exit_code in (None, process.returncode), (
        f"{script} exited with {process.returncode}:\n{process.stdout}\n{process.stderr}"
    )
    return process
