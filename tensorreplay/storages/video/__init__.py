"""Frames that stay in their video files until they are read."""
