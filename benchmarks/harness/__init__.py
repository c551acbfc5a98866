"""Declares, finds, measures and reports the rows. Adding a row needs no change here."""
