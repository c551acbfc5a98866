"""Runs a session's accelerator tests on the stand-in, in a process that it may change."""

import subprocess
import sys

import pytest

from tests.devices.standin.building import COMPILER


class OnTheStandIn(pytest.Item):
    """One test that stands for many, and fails with their report."""

    def __init__(self, *, tests: list[pytest.Item], **kwargs):
        super().__init__(**kwargs)
        self.tests = [test.nodeid for test in tests]

    def runtest(self):
        if COMPILER is None:
            pytest.skip("the stand-in accelerator needs a C++ compiler, on Linux or macOS")
        command = [sys.executable, "-m", "pytest", "--accelerator=standin", "-q", "--tb=short"]
        command += ["-m", "accelerator", "-p", "no:cacheprovider", *self.tests]
        child = subprocess.run(
            command,
            cwd=self.config.rootpath,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
            check=False,
        )
        if child.returncode:
            advice = "Repeat a test with: pytest --accelerator standin <test>"
            pytest.fail(f"{child.stdout}\nExit status {child.returncode}. {advice}", pytrace=False)

    def reportinfo(self):
        return self.path, 0, f"{len(self.tests)} tests on the stand-in accelerator"
