"""The usual work written for libraries whose API is not TorchRL's."""

LIBRARIES = ("TorchRL", "cpprb", "Stable-Baselines3", "RLlib", "torchgfn", "LeRobot")
"""How the names of peers begin that are other replay buffers, and not references."""
