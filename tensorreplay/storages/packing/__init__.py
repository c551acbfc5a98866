"""Rows in less memory: deduplicated, compressed, or in narrower dtypes.

A deduplicated or compressed leaf is cut into frames, which live in a pool and are counted by
reference. Its column holds their ids. So a row never depends on another row, and any row can
be overwritten or read at any time.
"""
