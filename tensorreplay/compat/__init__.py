"""What exists only for TorchRL's sake."""
