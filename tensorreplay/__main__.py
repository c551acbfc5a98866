"""Runs the `tensorreplay` command as `python -m tensorreplay`."""

import sys

from tensorreplay.cli import main

if __name__ == "__main__":
    sys.exit(main())
