"""Whether a faster function may run in the place of one of nnU-Net's."""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from sturdyloader.text.causes import summary
from sturdyloader.text.log import say_once

Function = Callable[..., Any]


def may_replace(stock: Function, edit: str | None, trial: Callable[[Function], Any]) -> Any:
    """Return the outcome of `trial`, which is run once. If that is false, say why in one line."""
    if outcome := not edit and _outcome(trial, stock):
        return outcome
    reason = edit or "the installed release gives other results"
    say_once(f"leaving nnU-Net's {stock.__name__} alone, as {reason}.")
    return None


@functools.cache
def _outcome(trial: Callable[[Function], Any], stock: Function) -> Any:
    try:
        return trial(stock)
    except Exception:  # this release works in another way
        return None


def are_equal(first: Any, second: Any) -> bool:
    """Also in their types, and in the order of their keys."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return repr([*first]) == repr([*second]) and all(
            are_equal(value, second[key]) for key, value in first.items()
        )
    if isinstance(first, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second)
    return repr(first) == repr(second)


@functools.cache
def resizing_kernels() -> ModuleType | None:
    """Import them, which compiles them unless numba has them on disk."""
    if importlib.util.find_spec("numba") is None:
        return None
    try:
        from sturdyloader.nnunet.kernels import resizing
    except Exception as error:
        say_once(f"fast resampling is off, as numba does not work here ({summary(error)}).")
        return None
    return resizing
