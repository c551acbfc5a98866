"""MkDocs hook: give every name in `tensorreplay.__all__` its entry in docs/api.md."""

import inspect
import json
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
PLACEHOLDER = "<!-- public names -->"
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
ERRORS, OTHERS = "Errors and warnings", "Other names"
SECTIONS = {
    "Buffers": ("buffers", "rate_limiter"),
    "Storages": ("storages",),
    "Samplers": ("samplers", "schedulers"),
    "Writers": ("writers",),
    "Views": ("views",),
    "Ensembles": ("ensemble",),
    "Checkpoints and datasets": ("checkpoint", "datasets"),
    "Buffers on Ray": ("remote",),
    "Agents and rollouts": ("multi_agent", "rollouts"),
    OTHERS: (),
    ERRORS: (),
}


class FenceExamples(griffe.Extension):
    """Show the doctests in docstrings as code. Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


class RealArguments(griffe.Extension):
    """Show the arguments that `help` does, where a decorator spells out `**options`."""

    def on_function_instance(self, *, func: griffe.Function, **kwargs: Any) -> None:
        hands_on = any(each.kind is griffe.ParameterKind.var_keyword for each in func.parameters)
        if not (hands_on and func.decorators and func.runtime and is_named(func)):
            return
        real = inspect.signature(pkgutil.resolve_name(func.path)).parameters.values()
        written = {each.name: each for each in func.parameters}
        func.parameters = griffe.Parameters(*(written.get(p.name) or as_griffe(p) for p in real))


def is_named(func: griffe.Function) -> bool:
    """Tell whether a function's path leads to it. An overload's leads to the implementation."""
    other = {"overload", "classmethod", "contextmanager"}
    return not any(each.callable_path.rpartition(".")[2] in other for each in func.decorators)


def as_griffe(parameter: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        parameter.name,
        annotation=None if parameter.annotation is parameter.empty else str(parameter.annotation),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )


def on_page_markdown(markdown: str, **kwargs: Any) -> str:
    if PLACEHOLDER not in markdown:
        return markdown
    package = griffe.load("tensorreplay", search_paths=[ROOT], allow_inspection=False)
    public = {str(name): package[str(name)].final_target for name in package.exports}
    return markdown.replace(PLACEHOLDER, "\n\n".join(entries(public)))


def entries(public: dict[str, griffe.Object]) -> Iterator[str]:
    names_by_path = {target.path: name for name, target in public.items()}
    for title in SECTIONS:
        names = [name for name, target in public.items() if section(target) == title]
        if names:
            yield f"## {title}"
        for name in names:
            options, parent = members(public[name], names_by_path)
            yield f"::: tensorreplay.{name}\n    options: {json.dumps(options)}"
            if parent:
                yield f"`{name}` also has the members of [`{parent}`][tensorreplay.{parent}]."


def section(target: griffe.Object) -> str:
    if target.name.endswith(("Error", "Warning")):
        return ERRORS
    layer = target.path.split(".")[1]
    return next((title for title, layers in SECTIONS.items() if layer in layers), OTHERS)


def members(target: griffe.Object, public: dict[str, str]) -> tuple[dict[str, Any], str | None]:
    """Return the options that list a class's members, and its nearest public base.

    What it inherits from that base stands there, once. What it has from private bases stands here.
    """
    if not isinstance(target, griffe.Class):
        return {}, None
    parent = next((base for base in target.mro() if base.path in public), None)
    elsewhere = {parent.path, *(base.path for base in parent.mro())} if parent else set()
    shown = {
        name: member.is_alias
        for base in (target, *target.mro())
        if base.path not in elsewhere
        for name in base.members
        if not name.startswith("_") and is_shown(member := target.all_members[name])
    }
    options = {"members": list(shown), "inherited_members": [n for n in shown if shown[n]]}
    return options, public[parent.path] if parent else None


def is_shown(member: griffe.Object | griffe.Alias) -> bool:
    """Leave out the attributes that merely keep an argument."""
    return not member.is_attribute or member.has_docstring or "property" in member.labels
