"""The naive twin: plain lists that say what a buffer must hold, and what it may draw."""
