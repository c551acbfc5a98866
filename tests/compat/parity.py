"""Compare our public interface with TorchRL's, and list the gaps that we accept.

`python -m tests.compat.parity` rewrites the tables in docs/migrating.md from the same list.
"""

import functools
import importlib
import inspect
import pkgutil
import re
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import torchrl.data.replay_buffers as theirs

import tensorreplay.replay_buffers as ours
from tensorreplay.compat.utilities import DOWNLOADERS, LEFT_OUT

PAGE = Path(__file__).resolve().parents[2] / "docs" / "migrating.md"
TABLES = re.compile(r"(?<=<!-- parity -->\n).*(?=<!-- end of parity -->)", re.DOTALL)

GAPS = {
    **{name: why for name, why in LEFT_OUT.items() if "SegmentTree" not in name},
    "*SegmentTreeFp*": LEFT_OUT["SumSegmentTreeFp32"],
    "*Buffer*.dim_extend = ...": "read-only: TorchRL's setter refuses any other value too",
    "PrioritizedReplayBuffer(delayed_init)": "defaults to None, which means False unless there "
    "is a transform_factory",
    "TensorDictPrioritizedReplayBuffer(compilable)": "defaults to None, which means False",
    **{
        f"ReplayBufferEnsemble({part})": f"it takes `{part}s`; TorchRL's fails on this one too"
        for part in ("storage", "sampler", "writer")
    },
    "LazyTensorStorage.get(indices)": "the argument is called index, as in every other storage",
    "issubclass(RayReplayBuffer, ReplayBuffer)": "it is a handle with the same methods, and no "
    "subclass: test service_backend instead",
    "RayReplayBuffer.as_remote": "it is in an actor already",
}
"""Patterns for the differences that `differences` finds, each with its reason."""

REFUSED = {
    "H5StorageCheckpointer(h5_kwargs=dict(chunks=True))": "a checkpoint has one format. Without "
    "HDF5 options it saves as FlatStorageCheckpointer does, with a warning",
    "TED2Flat()(data)": "the TED classes work as save and load hooks, and convert no TensorDict",
}
"""Calls that fit the signature and raise NotImplementedError, each with its reason."""

NEEDED = {
    "max_size": 4,
    "max_capacity": 4,
    "length": 2,
    "slice_len": 2,
    "num_groups": 1,
    "alpha": 1.0,
    "beta": 1.0,
    "reward_fn": torch.zeros_like,
    "samples_per_insert": 1.0,
}
"""Values for the arguments without which a class cannot be made."""


def modules():
    """Yield the path of each public module below `replay_buffers`, which itself is ""."""
    yield ""
    for found in pkgutil.walk_packages(theirs.__path__, theirs.__name__ + "."):
        path = found.name.removeprefix(theirs.__name__)
        if "._" not in path:
            yield path


def public_names(module):
    """Return what a module exports, and the classes and functions that it defines."""
    defined = (
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and callable(value)
    )
    return sorted({name for name in (*getattr(module, "__all__", ()), *defined) if name[0] != "_"})


def arguments(function):
    """Return the parameters by name. A class's include those that it hands on to its bases."""
    if not inspect.isclass(function):
        found = dict(inspect.signature(function).parameters)
        return {name: each for name, each in found.items() if name not in ("self", "cls")}
    found = {}
    if function.__name__ == "RayReplayBuffer":  # It hands the rest on to the class that it serves.
        return arguments(function.__init__)
    for base in function.__mro__[:-1]:
        if "__init__" in vars(base):
            found = {name: each for name, each in found.items() if each.kind != each.VAR_KEYWORD}
            found |= {k: v for k, v in arguments(base.__init__).items() if k not in found}
            if not any(each.kind == each.VAR_KEYWORD for each in found.values()):
                break
    return found


def compare_calls(label, expected, actual):
    """Yield each argument with which a call that TorchRL accepts would go differently."""
    expected, actual = arguments(expected), arguments(actual)
    kinds = inspect.Parameter
    variadic = (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)

    def places(parameters):
        return [name for name, p in parameters.items() if p.kind <= kinds.POSITIONAL_OR_KEYWORD]

    def shown(default):
        return getattr(default, "__name__", None) or repr(default)

    forwards = any(each.kind == kinds.VAR_KEYWORD for each in actual.values())
    renamed = dict(zip(places(expected), places(actual), strict=False))
    for name, wanted in expected.items():
        if wanted.kind in variadic or (forwards and name not in actual):
            continue
        moved = name in places(expected) and renamed.get(name) != name
        if name not in actual or moved:
            yield f"{label}({name})"
        elif wanted.default is not kinds.empty:
            yield from [f"{label}({name})"] * (shown(wanted.default) != shown(actual[name].default))
    if not any(each.kind in variadic for each in expected.values()):
        for name, extra in actual.items():
            required = extra.default is kinds.empty and extra.kind not in variadic
            if required and name not in expected and name not in renamed.values():
                yield f"{label}({name})"


@functools.cache
def example(kind):
    """Return an instance of a storage, sampler, writer, unit or local buffer, else the class."""
    library = ours if kind.__module__.startswith("tensorreplay") else theirs
    bases = ("ReplayBuffer", "Storage", "Sampler", "Writer", "SampleUnit")
    if not issubclass(kind, tuple(getattr(library, base) for base in bases)):
        return kind
    if inspect.isabstract(kind) or re.search("^Ray|^Offline|Ensemble|^Storage$", kind.__name__):
        return kind
    known = arguments(kind)
    given = {name: value for name, value in NEEDED.items() if name in known}
    if kind.__name__ == "TensorStorage":
        given["storage"] = torch.zeros(4)
    return kind(**given)


def members(kind):
    """Return the public attributes and the operators that TorchRL gives one of its classes."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("torchrl.")]
    names = {name for base in own for name in vars(base)} | set(vars(example(kind)))
    operators = {"__len__", "__iter__", "__getitem__", "__setitem__", "__contains__", "__call__"}
    return sorted(name for name in names if name[0] != "_" or name in operators)


def compare_classes(label, expected, actual):
    for base in expected.__mro__[1:]:
        twin = vars(ours).get(base.__name__)
        if twin and base.__module__.startswith("torchrl.") and not issubclass(actual, twin):
            yield f"issubclass({label}, {base.__name__})"
    for name in members(expected):
        wanted = inspect.getattr_static(expected, name, None)
        found = inspect.getattr_static(actual, name, None)
        if name not in dir(example(actual)):
            yield f"{label}.{name}"
        elif isinstance(wanted, property):
            if wanted.fset and isinstance(found, property) and not found.fset:
                yield f"{label}.{name} = ..."
        elif callable(getattr(expected, name, None)) and name[0] != "_":
            method = getattr(example(actual), name)
            yield from compare_calls(f"{label}.{name}", getattr(expected, name), method)


@functools.cache
def differences():
    """Return every name, member and argument of TorchRL's that is missing or different here."""
    found, compared = set(), set()
    for path in modules():
        their_module = importlib.import_module(theirs.__name__ + path)
        our_names = vars(importlib.import_module(ours.__name__ + path))
        for name in public_names(their_module):
            expected, actual = getattr(their_module, name), our_names.get(name)
            if actual is None:
                found.add(name)
            elif name not in compared:
                compared.add(name)
                if inspect.isclass(expected) or inspect.isfunction(expected):
                    found.update(compare_calls(name, expected, actual))
                if inspect.isclass(expected):
                    found.update(compare_classes(name, expected, actual))
    return sorted(found)


def matches(pattern):
    return [gap for gap in differences() if fnmatchcase(gap, pattern)]


def tables():
    """Return the Markdown tables of the names that we have, and of the gaps."""
    lines = ["| Module | Names |", "|---|---|"]
    for path in modules():
        if path.count(".") == 1:
            module = importlib.import_module(theirs.__name__ + path)
            names = [f"`{name}`" for name in public_names(module) if name not in differences()]
            lines.append(f"| `{path}` | {', '.join(names)} |")
    lines += ["", "| Gap | Reason |", "|---|---|"]
    for pattern, why in {"*ExperienceReplay": DOWNLOADERS, **GAPS}.items():
        lines.append(f"| `{pattern}` | {why} |")
    lines += ["", "| Refused with `NotImplementedError` | Reason |", "|---|---|"]
    lines += [f"| `{call}` | {why} |" for call, why in REFUSED.items()]
    return "\n" + "\n".join(lines) + "\n\n"


if __name__ == "__main__":
    PAGE.write_text(TABLES.sub(lambda _: tables(), PAGE.read_text()))
