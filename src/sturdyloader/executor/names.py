"""Naming a call in a message."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sturdyloader.contract.brief import brief
from sturdyloader.private_text import PrivateText

_MOST_ARGUMENTS = 12


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def call_text(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> PrivateText:
    shown = [brief(each) for each in args[: _MOST_ARGUMENTS + 1]]
    shown += [f"{name}={brief(each)}" for name, each in keywords.items()]
    shown[_MOST_ARGUMENTS:] = ["..."] * (len(shown) > _MOST_ARGUMENTS)
    call = f"the call {function_name(function)}"
    return PrivateText(f"{call}({', '.join(shown)})", f"{call}(...)")
