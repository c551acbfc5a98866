"""Readers of whole episodes: as a list, by a query, or out of a flat batch."""
