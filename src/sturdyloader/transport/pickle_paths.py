"""Finding the object that spoils a pickle, so that an error can give the path to it."""

import contextlib
import functools
import inspect
import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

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


def unloadable(data: bytes, buffers: Iterable[Any], name: str) -> str:
    """Return the path to the first object in this pickle that cannot be rebuilt."""
    try:
        unvisited = [(name, _LenientUnpickler(io.BytesIO(data), buffers=buffers).load())]
    except Exception:
        return name
    seen = {}
    while unvisited:
        path, value = unvisited.pop()
        if isinstance(value, _Unloadable):
            return path
        if type(value) not in _PLAIN and id(value) not in seen:
            seen[id(value)] = value
            unvisited += reversed([(path + step, part) for step, part in _parts(value)])
    return name


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(Exception):
        if isinstance(value, Mapping):
            yield from ((f"[{key!r}]", part) for key, part in value.items())
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            yield from zip((f".{field}" for field in value._fields), value, strict=True)
        elif isinstance(value, list | tuple):
            yield from ((f"[{index}]", part) for index, part in enumerate(value))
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


class _Unloadable:
    """Stands where an object could not be rebuilt."""


def _or_unloadable(opcode: bytes, operands: int) -> Callable[[Any], None]:
    step = pickle._Unpickler.dispatch[opcode[0]]

    def lenient_step(unpickler: Any) -> None:
        depth = len(unpickler.stack) - operands
        try:
            step(unpickler)
        except Exception:
            unpickler.stack[depth:] = [_Unloadable()]

    return lenient_step


class _LenientUnpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        **{
            opcode[0]: _or_unloadable(opcode, operands)
            for opcode, operands in (
                (pickle.STACK_GLOBAL, 2),
                (pickle.REDUCE, 2),
                (pickle.NEWOBJ, 2),
                (pickle.NEWOBJ_EX, 3),
                (pickle.BUILD, 2),
            )
        },
    }
