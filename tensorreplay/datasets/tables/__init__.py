"""From named arrays, whatever file they lie in, to steps in TorchRL's layout."""
