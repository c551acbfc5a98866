"""A pool of a simulator's own predictions, for training it one step at a time."""
