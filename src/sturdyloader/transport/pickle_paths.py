"""Finding the object that spoils a pickle, so that an error can give the path to it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from sturdyloader.objects import walking

_PLAIN = (str, bytes, int, float, bool, type(None))


def unpicklable(root: Any, name: str, dump: Callable[[Any], object]) -> tuple[str, Any]:
    """Return the path to the innermost part of `root` that `dump` refuses, and that part."""
    seen = {id(root): root}
    while len(seen) < 1_000_000:
        for step, part in _parts(root):
            if type(part) in _PLAIN or id(part) in seen:
                continue
            seen[id(part)] = part
            try:
                dump(part)
            except Exception:
                root, name = part, name + step
                break
        else:
            break
    return name, root


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(Exception):
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            yield from zip((f".{field}" for field in value._fields), value, strict=True)
        elif (items := walking.items(value)) is not None:
            yield from ((f"[{key!r}]", part) for key, part in items)
        elif isinstance(value, functools.partial):
            yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
        elif inspect.ismethod(value):
            yield ".__self__", value.__self__
        elif inspect.isfunction(value):
            captured = inspect.getclosurevars(value)
            for variable, part in {**captured.nonlocals, **captured.globals}.items():
                yield f" -> {variable}", part
        elif not isinstance(value, type) and not inspect.ismodule(value):
            state = value.__getstate__() if hasattr(value, "__getstate__") else vars(value)
            for attributes in state if isinstance(state, tuple) else (state,):
                if isinstance(attributes, dict):
                    yield from ((f".{key}", part) for key, part in attributes.items())
