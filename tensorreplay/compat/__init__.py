"""What exists only for the sake of TorchRL, and of earlier releases. No layer below needs it."""
