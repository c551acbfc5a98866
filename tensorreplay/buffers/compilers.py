"""What `torch.compile` may see of a buffer."""

from types import FunctionType

from tensorreplay.schema.private_api import untraced

_OPERATORS = ("__len__", "__iter__", "__getitem__", "__setitem__")


def keep_from_compilers(kind: type) -> None:
    """Keep a class's public methods out of compiled graphs, as kernels cannot be traced."""
    for name, member in list(vars(kind).items()):
        if name in _OPERATORS or not name.startswith("_"):
            if isinstance(member, FunctionType):
                setattr(kind, name, untraced(member))
            elif isinstance(member, property) and member.fget is not None:
                setattr(kind, name, member.getter(untraced(member.fget)))
