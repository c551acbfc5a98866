"""The usual work written for libraries whose API is not TorchRL's."""
