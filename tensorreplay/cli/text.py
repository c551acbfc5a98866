"""Text for a terminal, on which a key or a file name must never act as a command."""

from __future__ import annotations

import re

from tensorreplay.errors import plain

_FLAGS = [
    (r"keys=\{'(\w+)': None\}", r"--key \1="),
    (r"keys=\{'(\w+)': (NAME|'[^']*')\}", r"--key \1=\2"),
    (r"(?:import_dataset and )?exclude=\[(NAME|'[^']*')\]", r"--exclude \1"),
    (r"datasets=\[its folder\]", "--dataset FOLDER"),
    (r"\b(episodes|video|exclude|dtype)=(?=[ .]|$)", r"--\1"),
    (r"\bimage_size=(?=[ .]|$)", "--image-size"),
]
_OPTION = re.compile(
    r"\b(max_episode_steps|ends|final_step|time_dim|layout|observation_key|action_key)='?(\w+)'?"
)


def one_line(message: str) -> str:
    """Return a message as a single line of plain text."""
    return plain(re.sub(r"\s*\n\s*", " ", message.strip()))


def in_flags(message: str) -> str:
    """Spell the keyword arguments that a message names as the command's options."""
    for pattern, flag in _FLAGS:
        message = re.sub(pattern, flag, message)
    return _OPTION.sub(lambda match: f"--{match[1].replace('_', '-')} {match[2]}", message)


def size(nbytes: float) -> str:
    """Return a number of bytes in the largest unit that fits.

    >>> size(999), size(1_260_000)
    ('999 B', '1.3 MB')
    """
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if nbytes >= 1000**power:
            return f"{nbytes / 1000**power:.1f} {unit}"
    return f"{nbytes:.0f} B"
