"""What exists only for TorchRL's sake. No layer below this one relies on any of it."""

from tensorreplay.compat import grafts, hosted  # noqa: F401
