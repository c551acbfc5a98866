"""Ways in from other libraries. `gymnasium` and `sb3` are imported on use."""
