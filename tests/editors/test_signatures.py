"""What `help` and `inspect` show of every public callable, and who is blamed for a typo."""

import enum
import inspect

import pytest
from tensordict import is_tensorclass

import tensorreplay
from tensorreplay.checks import is_ours
from tensorreplay.integrations import add_steps, gymnasium, sb3
from tests.helpers import buffer, rows

ROOT = tensorreplay.__path__[0]
PUBLIC = {
    name: found
    for module in (tensorreplay, gymnasium, sb3)
    for each in module.__all__
    if inspect.isclass(found := getattr(module, each)) or inspect.isfunction(found)
    for name in [each if module is tensorreplay else f"{module.__name__.split('.')[-1]}.{each}"]
} | {"add_steps": add_steps}
CALLED = {
    name: found
    for name, found in PUBLIC.items()
    if not is_tensorclass(found)
    and not (inspect.isclass(found) and issubclass(found, (BaseException, enum.Enum, tuple)))
}
"""Those whose constructor is ours, and not made by Python or tensordict."""
OPEN_ENDED = {
    "RayReplayBuffer": "the arguments of a `replay_buffer_cls`",
    "ShardedReplayBuffer": "the arguments of a `replay_buffer_cls`",
    "OfflineToOnlineReplayBuffer": "the options of a named dataset",
    "load": "the code that a checkpoint lacks",
    "schema_from_spaces": "more keys",
}
"""The callables that end in keywords which the user names, and what those are."""


def is_written_here(member):
    """A lambda takes no annotations, and tensordict adds methods of its own to tensorclasses."""
    named = inspect.isfunction(member) and member.__name__ != "<lambda>"
    return named and ROOT in inspect.getfile(inspect.unwrap(member))


def members():
    """Yield the functions behind our public methods and properties, each once."""
    classes = {base for found in PUBLIC.values() for base in getattr(found, "__mro__", ())}
    for owner in sorted(filter(is_ours, classes), key=lambda owner: owner.__qualname__):
        for name, member in vars(owner).items():
            if not name.startswith("_") or name in ("__call__", "__getitem__", "__iter__"):
                for part in ("fget", "func", "__func__"):
                    member = getattr(member, part, member)
                if is_written_here(member):
                    yield f"{owner.__qualname__}.{name}", member


def test_no_arguments_are_hidden():
    hiding = {
        name
        for name, found in (*CALLED.items(), *members())
        if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(found).parameters.values())
    }
    assert hiding == OPEN_ENDED.keys(), " ".join(sorted(hiding ^ OPEN_ENDED.keys()))


def test_every_parameter_and_result_is_annotated():
    bare = []
    for name, found in (*CALLED.items(), *members()):
        signature = inspect.signature(found)
        parameters = (p for p in signature.parameters.values() if p.name not in ("self", "cls"))
        bare += [f"{name}({p.name})" for p in parameters if p.annotation is p.empty]
        if signature.return_annotation is signature.empty and not inspect.isclass(found):
            bare.append(name)
    assert not bare, " ".join(bare)


@pytest.mark.parametrize("name", [name for name in CALLED if name not in OPEN_ENDED])
def test_a_mistyped_keyword_blames_what_was_called(name):
    found = CALLED[name]
    if inspect.isabstract(found):
        found = type(name, (found,), dict.fromkeys(found.__abstractmethods__))
    parameters = inspect.signature(found).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    keywords = {p.name: 1 for p in required if p.kind is p.KEYWORD_ONLY}
    with pytest.raises(TypeError, match=rf"^{found.__name__}\b.*(mistyped|no arguments)"):
        found(*[1] * (len(required) - len(keywords)), **keywords, mistyped=1)


def test_those_that_take_more_keywords_still_refuse_a_mistyped_one(tmp_path):
    rb = buffer()
    rb.extend(rows(0, 2))
    rb.dumps(tmp_path)
    for called, given in (
        (tensorreplay.RayReplayBuffer, ()),
        (tensorreplay.ShardedReplayBuffer, (2,)),
        (tensorreplay.OfflineToOnlineReplayBuffer, (rb,)),
        (tensorreplay.load, (tmp_path,)),
    ):
        with pytest.raises(TypeError, match=rf"^{called.__name__}\b.*mistyped"):
            called(*given, mistyped=1)
