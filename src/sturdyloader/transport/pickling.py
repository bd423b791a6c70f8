"""Helping pickle: classes that it cannot name, and finding the part that it refuses."""

import contextlib
import functools
import inspect
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import cloudpickle

from sturdyloader.objects import walking

REGISTERED: dict[type, Any] = cast(Any, ForkingPickler)._extra_reducers
"""The reducers that libraries have given multiprocessing, which the stock loaders honour."""

_HEAP_TYPE = 1 << 9

_trainer_ids: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()
_copies: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()
_found: "weakref.WeakValueDictionary[tuple[int, str], type]" = weakref.WeakValueDictionary()


_PLAIN = (str, bytes, int, float, bool, type(None))


def has_importable_name(thing: Any) -> bool:
    """Whether this class or function is found under its module and qualified name."""
    try:
        module = sys.modules[thing.__module__]
        return functools.reduce(getattr, thing.__qualname__.split("."), module) is thing
    except (AttributeError, KeyError):
        return False


def adopt(cls: type, trainer_id: int) -> None:
    """Note that `cls` is this worker's copy of a class in the trainer."""
    _trainer_ids[cls] = trainer_id
    _found[trainer_id, cls.__qualname__] = cls


def reduce_class(cls: type) -> Any:
    """A `reducer_override` for classes."""
    if not cls.__flags__ & _HEAP_TYPE or has_importable_name(cls):
        return NotImplemented
    if cls not in _copies:
        try:
            _copies[cls] = cloudpickle.dumps(cls)
        except Exception:
            _copies[cls] = None
    # A forked process has its parent's classes at the same addresses.
    return _find, (_trainer_ids.get(cls, id(cls)), cls.__qualname__, _copies[cls])


def _find(identity: int, name: str, copy: bytes | None) -> type:
    cls = _found.get((identity, name)) or _search(identity, name)
    if cls is None:  # the class was made in the other process
        if copy is None:
            raise pickle.UnpicklingError(f"the class {name} exists only in the worker")
        cls = pickle.loads(copy)
    _found[identity, name] = cls
    return cls


def _search(identity: int, name: str) -> type | None:
    unvisited: list[type] = [object]
    seen = set()
    while unvisited:
        cls = unvisited.pop()
        if id(cls) == identity and cls.__qualname__ == name:
            return cls
        if id(cls) not in seen:
            seen.add(id(cls))
            unvisited += type.__subclasses__(cls)
    return None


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
