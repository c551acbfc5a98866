"""The `tensorreplay` command and its options."""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tensorreplay
from tensorreplay.cli import converting, inspecting, warmup
from tensorreplay.cli.text import in_flags, one_line
from tensorreplay.datasets import DatasetWarning
from tensorreplay.datasets.tables.roles import CHOICES, ROLES

Run = Callable[[argparse.Namespace], str]
FAILED, MISUSED, INTERRUPTED = 1, 2, 130
_EXPECTED = (OSError, ValueError, RuntimeError, ImportError, MemoryError)
_SOURCE = (
    "a checkpoint, a TorchRL or LeRobot folder, a Minari dataset or its id, a zarr store, an HDF5 "
    "or .npz file, or a folder of those"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure prints one line, and nothing else."""
    try:
        options = parser().parse_args(argv)
    except UsageError as error:
        return _fail(str(error), MISUSED)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DatasetWarning)
            output = options.run(options)
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            print(f"tensorreplay: warning: {one_line(in_flags(message))}", file=sys.stderr)
        encoding = sys.stdout.encoding or "utf-8"
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:  # Keeps Python from complaining as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if options.traceback:
            raise
        named = isinstance(error, _EXPECTED) and str(error)
        return _fail(in_flags(named or f"{type(error).__name__}: {error}"), FAILED)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"tensorreplay: error: {one_line(message)}", file=sys.stderr)
    return status


class UsageError(Exception):
    """The command line itself is wrong."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parser() -> argparse.ArgumentParser:
    """Return the parser. What it parses has `run`, which takes it and returns the output."""
    root = _Parser(prog="tensorreplay", description="Look into, check and convert replay data.")
    root.add_argument("--version", action="version", version=f"%(prog)s {tensorreplay.__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    inspect = _command(
        commands,
        "inspect",
        inspecting.inspect,
        "show schema, size, episodes, returns and priorities",
    )
    inspect.add_argument("--json", action="store_true", help="print JSON in place of text")
    inspect.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw returns, lengths, priorities and frames to a .png, .svg or .pdf file",
    )
    inspect.add_argument(
        "--reward-key", metavar="KEY", help="what returns add up (default: next/reward)"
    )
    inspect.add_argument(
        "--no-verify", action="store_true", help="skip the checksums of a checkpoint's large arrays"
    )

    _command(commands, "verify", inspecting.verify, "read every byte, and fail if one is damaged")

    convert = _command(
        commands, "convert", converting.run, "write a checkpoint or a Minari dataset"
    )
    convert.add_argument("destination", help="a new folder; with --to minari, an id or a folder")
    convert.add_argument(
        "--to", choices=("checkpoint", "minari"), default="checkpoint", help="default: checkpoint"
    )
    convert.add_argument(
        "--video",
        choices=("decode", "on_demand"),
        default="decode",
        help="whether a checkpoint holds a LeRobot folder's frames, or refers to its videos",
    )
    minari = convert.add_argument_group("writing Minari datasets")
    minari.add_argument("--storage", metavar="NAME", help="which of several, as inspect names it")
    minari.add_argument("--env", metavar="ID", help="the Gymnasium environment, for its spaces")
    minari.add_argument(
        "--observation-key",
        action="append",
        metavar="KEY",
        help="repeat it for a dict (default: observation)",
    )
    minari.add_argument("--action-key", metavar="KEY", help="default: action")

    _bare_command(commands, "warmup", warmup.run, "compile the kernels ahead of their first use")
    return root


def _bare_command(commands: Any, name: str, run: Run, summary: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    command.set_defaults(run=run)
    command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return command


def _command(commands: Any, name: str, run: Run, summary: str) -> argparse.ArgumentParser:
    """Add a command that reads a source."""
    command = _bare_command(commands, name, run, summary)
    command.add_argument("source", help=_SOURCE)
    command.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="default: only in a terminal"
    )
    command.add_argument(
        "--dataset",
        action="append",
        default=[],
        type=Path,
        metavar="FOLDER",
        help="where a dataset that a checkpoint refers to is now; may be repeated",
    )
    add = command.add_argument_group("reading datasets").add_argument
    add(
        "--key",
        action="append",
        default=[],
        type=_role_and_name,
        metavar="ROLE=NAME",
        help=f"the array for a role, or with ROLE= none. The roles: {', '.join(ROLES)}",
    )
    add("--exclude", action="append", default=[], metavar="NAME", help="an array or group to skip")
    add("--max-episode-steps", type=int, metavar="N", help="the time limit, if it is not recorded")
    add(
        "--ends",
        choices=CHOICES["ends"],
        default="auto",
        help="whether a jump between observations ends an episode",
    )
    add(
        "--final-step",
        choices=CHOICES["final_step"][1:],
        help="for a last step without a next observation",
    )
    add("--time-dim", type=int, choices=(0, 1), help="0 for [time, envs], 1 for [episodes, time]")
    add("--dtype", choices=("float16", "bfloat16", "float32", "float64"), help="for all floats")
    add("--layout", choices=CHOICES["layout"][1:], help="how rows line up, if a file does not show")
    add = command.add_argument_group("reading LeRobot folders").add_argument
    add("--episodes", type=_numbers, metavar="LIST", help="some episodes, such as 0-9,15")
    add("--image-size", type=_sides, metavar="HxW", help="resize images, such as to 96 or 120x160")
    return command


def _role_and_name(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals or role not in ROLES:
        raise argparse.ArgumentTypeError(f"expected ROLE=NAME with a role of {', '.join(ROLES)}")
    return role, name or None


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"(\d{1,7}(-\d{1,7})?(,|$))+", text):
        raise argparse.ArgumentTypeError("expected numbers and ranges, such as 0-9,15")
    ranges = [part.split("-") for part in text.split(",") if part]
    if any(int(ends[0]) > int(ends[-1]) for ends in ranges):
        raise argparse.ArgumentTypeError("a range goes from its first number up to its last")
    return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]


def _sides(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"\d+(x\d+)?", text):
        raise argparse.ArgumentTypeError("expected a side such as 96, or HxW such as 120x160")
    sides = text.split("x")
    return int(sides[0]), int(sides[-1])
