"""Classes that pickle cannot name: local ones, and those whose module was dropped.

An instance made in a worker must come back as an instance of the trainer's own class, or `except`
and `isinstance` would fail. So such a class travels as its identity in the trainer.
"""

import functools
import pickle
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import cloudpickle

REGISTERED: dict[type, Any] = cast(Any, ForkingPickler)._extra_reducers
"""The reducers that libraries have given multiprocessing, which the stock loaders honour."""

_HEAP_TYPE = 1 << 9

_trainer_ids: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()
_copies: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()
_found: "weakref.WeakValueDictionary[tuple[int, str], type]" = weakref.WeakValueDictionary()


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
