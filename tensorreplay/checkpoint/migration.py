"""The one place where a later release translates the checkpoints of earlier ones.

A manifest holds no module path and no attribute name. It does hold these names: the public
classes and their arguments, the records in notes and their fields, the keys of `_parts`, and the
names and contents of arrays that are not derived. To change any of them, raise `VERSION` and add
the step that turns the last version's records into the new ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensorreplay.checkpoint.errors import CheckpointError

FORMAT, VERSION = "tensorreplay", 1
STEPS: dict[int, Callable[[list[dict[str, Any]], dict[str, Any]], None]] = {}
"""Under a version, what edits its records and its arrays' sources into the next version's."""


def version_of(content: Any, origin: Any) -> int:
    """Return the format version of a manifest or a state dict, if this release reads it."""
    if not isinstance(content, Mapping) or content.get("format") != FORMAT:
        raise CheckpointError(f"{origin} is not from tensorreplay, or is damaged")
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{origin} is damaged: it has no format version")
    if version > VERSION:
        raise CheckpointError(
            f"{origin} has format version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade tensorreplay."
        )
    return version


def upgrade(version: int, parts: list[dict[str, Any]], arrays: dict[str, Any]) -> None:
    """Bring what was read from a checkpoint of `version` up to this release's."""
    for step in range(version, VERSION):
        STEPS[step](parts, arrays)
