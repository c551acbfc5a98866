"""Build the wheel and the sdist, and try them as a user would, outside the checkout.

Each environment is new and has no extras. In it the README's quick start and the `tensorreplay`
command run, installed from a git URL (the last commit) and then from the wheel. `newest` takes
the dependencies that pip chooses. `lowest` takes the lowest that we declare, and also runs the
core tests on the installed wheel.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "tensorreplay"
ENVIRONMENTS = ("newest", "lowest")
CORE_TESTS = ("buffers", "indexes", "kernels", "samplers", "storages", "writers")
TEST_TOOLS = ("pytest", "hypothesis", "scipy")
SDIST_MUST_HOLD = ("pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE", "tests/conftest.py")
MAKE_A_CHECKPOINT = """
import sys, torch, tensorreplay
assert tensorreplay.__file__.startswith(sys.prefix), tensorreplay.__file__
buffer = tensorreplay.ReplayBuffer(storage=tensorreplay.LazyTensorStorage(10))
buffer.extend(torch.arange(7))
buffer.dumps(sys.argv[1])
"""


class Failure(Exception):
    """The release is not ready."""


class Environment:
    """A new virtual environment, whose commands run in `folder` and cannot see the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, program: str, *arguments: object, within: str = ".") -> None:
        shown = shlex.join([program, *map(str, arguments)])
        print(f"[{self.folder.name}] {shown.splitlines()[0]}", flush=True)
        done = subprocess.run(
            [self.folder / "venv" / "bin" / program, *map(str, arguments)],
            cwd=self.folder / within,
            env={key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise Failure(f"{done.stdout}\n`{shown}` ended with status {done.returncode}.")
        print(f"    {done.stdout.strip().rpartition(os.linesep)[2] or 'ok'}", flush=True)

    def install(self, *requirements: object) -> None:
        self.run("pip", "install", "--no-compile", *requirements)


def tracked_files() -> set[str]:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    return set(filter(None, listing.split("\0")))


def faults_in_contents(wheel: Path, sdist: Path, tracked: set[str]) -> list[str]:
    """Both must hold the whole package with `py.typed`, and no file that git does not track."""
    package = {name for name in tracked if name.startswith(f"{PACKAGE}/")} | {f"{PACKAGE}/py.typed"}
    with zipfile.ZipFile(wheel) as archive:
        in_wheel = {name for name in archive.namelist() if ".dist-info/" not in name}
    with tarfile.open(sdist) as archive:
        in_sdist = {entry.name.partition("/")[2] for entry in archive if entry.isfile()}
    faults = {
        "the wheel lacks": package - in_wheel,
        "the wheel has a stray": in_wheel - package,
        "the sdist lacks": {*package, *SDIST_MUST_HOLD} - in_sdist,
        "the sdist has a stray": in_sdist - tracked - {"PKG-INFO"},
    }
    return [f"{fault} {name}" for fault, names in faults.items() for name in sorted(names)]


def lowest_versions(pyproject: str) -> dict[str, str]:
    versions = {}
    for requirement in tomllib.loads(pyproject)["project"]["dependencies"]:
        if not (bound := re.match(r"([\w.-]+)\s*>=\s*([\w.]+)", requirement)):
            raise Failure(f"The dependency {requirement!r} declares no lowest version.")
        if ";" not in requirement:  # Else it is for another platform.
            versions[bound[1]] = bound[2]
    return versions


def quick_start(readme: str) -> str:
    block = re.search(r"^```pycon\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    if not block or ">>> " not in block[1]:
        raise Failure("The README has no quick start: a pycon block with examples.")
    return block[1]


def build(folder: Path) -> tuple[Path, Path]:
    """Build the sdist, and the wheel from that sdist, and check what they hold."""
    builder = Environment(folder)
    builder.install("build")
    builder.run("python", "-m", "build", "--outdir", "dist", ROOT)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    if faults := faults_in_contents(wheel, sdist, tracked_files()):
        raise Failure("\n".join(faults))
    version = wheel.name.split("-")[1]
    if version not in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"):
        raise Failure(f"CHANGELOG.md does not mention version {version}.")
    return wheel, sdist


def use(environment: Environment, source: object, pins: list[str], example: str) -> None:
    """Install from `source`, then run the quick start and the command in an empty folder."""
    environment.run("pip", "uninstall", "--yes", PACKAGE)
    environment.install(source, *pins)
    with tempfile.TemporaryDirectory(dir=environment.folder) as empty:
        Path(empty, "quick_start.txt").write_text(example, encoding="utf-8")
        flags = ("-o", "ELLIPSIS", "-o", "NORMALIZE_WHITESPACE")
        environment.run("python", "-m", "doctest", *flags, "quick_start.txt", within=empty)
        environment.run("python", "-c", MAKE_A_CHECKPOINT, "saved", within=empty)
        environment.run(PACKAGE, "inspect", "saved", within=empty)


def run_core_tests(environment: Environment, sdist: Path, pins: list[str]) -> None:
    """Run the sdist's tests without its source, so that they import the installed package."""
    with tarfile.open(sdist) as archive:
        archive.extractall(environment.folder, filter="data")
    source = sdist.name.removesuffix(".tar.gz")
    shutil.rmtree(environment.folder / source / PACKAGE)
    environment.install(*TEST_TOOLS, *pins)
    tests = [f"tests/{name}" for name in (*CORE_TESTS, "test_private_api.py")]
    environment.run("pytest", "--quiet", *tests, within=source)


def check(folder: Path, names: list[str], torch: str | None, keep: Path | None) -> None:
    example = quick_start((ROOT / "README.md").read_text(encoding="utf-8"))
    lowest = lowest_versions((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    wheel, sdist = build(folder / "build")
    for name in names:
        versions = (lowest if name == "lowest" else {}) | ({"torch": torch} if torch else {})
        pins = [f"{dependency}=={version}" for dependency, version in versions.items()]
        environment = Environment(folder / name)
        for source in (f"git+{ROOT.as_uri()}", wheel):
            use(environment, source, pins, example)
        if name == "lowest":
            run_core_tests(environment, sdist, pins)
        shutil.rmtree(environment.folder)
    if keep:
        shutil.copytree(wheel.parent, keep, dirs_exist_ok=True)
    print(f"{wheel.name} and {sdist.name} pass with: {', '.join(names)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ENVIRONMENTS, help="try one environment")
    parser.add_argument("--torch", metavar="VERSION", help="install this torch in either one")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="put passing files here")
    options = parser.parse_args()
    names = [options.only] if options.only else list(ENVIRONMENTS)
    with tempfile.TemporaryDirectory(prefix="release-") as folder:
        try:
            check(Path(folder).resolve(), names, options.torch, options.keep)
        except Failure as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()
