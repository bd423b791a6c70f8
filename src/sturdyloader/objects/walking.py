"""Walking through a batch or a sample. Unlike `graph`, this runs its containers' own methods."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

ARRAYS = (torch.Tensor, np.ndarray)


def items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the keys and parts of a mapping, list or tuple, and None for anything else."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else None


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return its `items`, or else its attributes."""
    if (found := items(value)) is not None:
        return found
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return [] if is_code else list(getattr(value, "__dict__", {}).items())


def map_arrays(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Copy the containers in `value`, with each array converted. Other objects are shared."""
    if isinstance(value, ARRAYS):
        return convert(value)
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)([map_arrays(part, convert) for part in value])
    if not isinstance(value, dict | list | UserDict):
        return value
    clone = copy.copy(value)
    for key, part in members(value):
        clone[key] = map_arrays(part, convert)
    return clone


def snapshot(sample: Any, *, with_arrays: bool = True) -> Any:
    """Copy a sample's containers and the visible part of its arrays."""
    return map_arrays(sample, _copy_of if with_arrays else lambda array: array)


def unequal_sizes(first: Any, other: Any, path: str, depth: int = 8) -> str | None:
    """Say where two samples differ in size, which not every error from collation does."""
    if None not in (sizes := (_size(first), _size(other))) and sizes[0] != sizes[1]:
        return f"{path} has the size {sizes[0]} in one sample and {sizes[1]} in another"
    others = dict(items(other) or ()) if depth else {}
    inner = (
        unequal_sizes(part, others[key], f"{path}[{key!r}]", depth - 1)
        for key, part in items(first) or ()
        if key in others
    )
    return next(filter(None, inner), None)


def _copy_of(array: Any) -> Any:
    return array.clone() if isinstance(array, torch.Tensor) else array.copy("K")


def _size(part: Any) -> list[int] | None:
    if isinstance(part, list | tuple):
        return [len(part)]
    shape = None if getattr(part, "is_nested", False) else getattr(part, "shape", None)
    return list(shape) if isinstance(shape, tuple) else None
