"""Real signatures for functions that hand options on, and errors for mistyped arguments."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_signature = functools.cache(inspect.signature)


def takes_options(*receivers: Callable[..., Any]) -> Callable[[F], F]:
    """Spell out a function's `**options: Unpack[SomeTypedDict]` for `help`, and refuse others.

    Each option shows the default that it has in the first of `receivers`, the functions that it
    is handed to. The TypedDict must be a global of the function's module.
    """

    def decorate(function: F) -> F:
        whole = inspect.signature(function)
        *own, rest = whole.parameters.values()
        declared = function.__globals__[rest.annotation.removeprefix("Unpack[")[:-1]]
        known = {n: p for each in receivers[::-1] for n, p in _signature(each).parameters.items()}
        for name, kind in declared.__annotations__.items():
            shown = known.get(name) or Parameter(
                name, Parameter.KEYWORD_ONLY, default=None, annotation=kind.__forward_arg__
            )
            by_name = shown.kind is Parameter.KEYWORD_ONLY
            own.append(shown if by_name else shown.replace(kind=Parameter.KEYWORD_ONLY))
        names, is_method = frozenset(each.name for each in own), own[0].name == "self"

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if not names.issuperset(kwargs):
                called = f"{type(args[0]).__name__}." * is_method + function.__name__
                refuse_unknown(called.removesuffix(".__init__"), kwargs, names)
            return function(*args, **kwargs)

        vars(checked)["__signature__"] = whole.replace(parameters=own)
        return cast(F, checked)

    return decorate


def refuse_unknown(called: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first of the keywords that is not known, and suggest the nearest that is."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f". Did you mean {near[0]!r}?" if near else ""
            raise TypeError(f"{called}() got an unexpected keyword argument {name!r}{hint}")


def check_keywords(kind: type[Any], given: Iterable[str]) -> None:
    """Refuse a constructor's unknown keywords in the name of `kind`, whichever base defines it."""
    code = getattr(kind.__init__, "__code__", None)
    if kind.__init__ is object.__init__:  # Which would ignore them, as `__new__` is overridden.
        refuse_unknown(kind.__name__, given, ())
    elif code is not None and not code.co_flags & inspect.CO_VARKEYWORDS:
        known = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        refuse_unknown(kind.__name__, given, known)


class _Signature:
    """Shows `help` and `inspect` a constructor's arguments, which `__new__` would hide."""

    def __get__(self, instance: object, kind: type[Any]) -> inspect.Signature | None:
        if instance is not None:
            return None
        whole = inspect.signature(kind.__init__)
        own = kind.__init__ is not object.__init__
        return whole.replace(parameters=list(whole.parameters.values())[1:] * own)


class Checked:
    """An object whose constructor refuses a mistyped keyword in the name of the called class."""

    __signature__ = _Signature()

    if not TYPE_CHECKING:

        def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
            if kwargs:
                check_keywords(cls, kwargs)
            return super().__new__(cls)
