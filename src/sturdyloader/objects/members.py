"""What one object refers to, read without running any of its code."""

import functools
import itertools
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

Step = tuple[str, Callable[[Any, Any], Any], Any]
"""How to show the way to a member, the function that reads it from its owner, and its key."""

_WRAPPERS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
}
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "sturdyloader"}
_INSTALLED = (sysconfig.get_path("purelib"), "site-packages", "dist-packages")
SEQUENCES = (list, tuple, deque)


def attributes(value: Any) -> dict[str, Any] | None:
    """Unlike `vars`, this does not fall back on a proxy's `__getattr__`."""
    try:
        is_local = issubclass(type(value), threading.local)
        found = vars(value) if is_local else object.__getattribute__(value, "__dict__")
    except Exception:
        return None
    return found if type(found) is dict else None


def is_container(value: Any) -> bool:
    return issubclass(type(value), (dict, *SEQUENCES))


def is_code(value: Any) -> bool:
    return issubclass(type(value), type | types.FunctionType | types.ModuleType)


def size(container: Any) -> int:
    return int(_base(type(container)).__len__(container))


def contents(container: Any, count: int) -> tuple[Any, ...]:
    """Return up to `count` items, spread out where that is cheap, and a dict's keys too."""
    base = _base(type(container))
    if base in (list, tuple):
        step = -(-size(container) // count) or 1
        return tuple(base.__getitem__(container, slice(None, None, step)))
    views = (
        (dict.keys(container), dict.values(container))
        if base is dict
        else [base.__iter__(container)]
    )
    return tuple(item for view in views for item in itertools.islice(view, count))


def is_opaque(kind: type) -> bool:
    """Whether its instances may hold what is not an attribute, because it is written in C."""
    if kind in _WRAPPERS or kind is types.SimpleNamespace:
        return False
    makers = (vars(each).get("__new__") for each in kind.__mro__[:-1])
    return any(type(maker) is types.BuiltinFunctionType for maker in makers)


def items(container: Any) -> Iterator[Step]:
    base = _base(type(container))
    if base is not dict:
        return (("[{}]", base.__getitem__, place) for place in range(size(container)))
    return (("[{!r}]", _item, key) for key in dict.__iter__(container))


def of_object(value: Any, is_own: Callable[[Any], bool]) -> Iterator[Step]:
    """Globals and methods are followed only in the modules for which `is_own` holds."""
    kind = type(value)
    if issubclass(kind, type):
        yield from _of_class(value, is_own)
        return
    if kind is types.FunctionType:
        yield from _of_function(value, is_own)
    yield from ((".{}", getattr, name) for name in _WRAPPERS.get(kind, ()))
    yield from ((".{}", _attribute, name) for name in list(attributes(value) or ()))
    if not is_library(kind.__module__):
        yield from ((".{}", object.__getattribute__, name) for name in _slots(kind))
        yield "", _class, None


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.cache
def is_installed(module: Any) -> bool:
    path = str((attributes(sys.modules.get(module)) or {}).get("__file__"))
    return any(folder in path for folder in _INSTALLED)


def _of_class(cls: type, is_own: Callable[[Any], bool]) -> Iterator[Step]:
    if is_library(cls.__module__):
        return
    follows_code = is_own(cls.__module__)
    for name, member in list(vars(cls).items()):
        is_code = type(member) is types.FunctionType or type(member) in _WRAPPERS
        if follows_code if is_code else not name.startswith(("__", "_abc_")):
            yield ".{}", _class_attribute, name
    yield from (("", _parent, place) for place in range(len(cls.__bases__)))


def _of_function(function: types.FunctionType, is_own: Callable[[Any], bool]) -> Iterator[Step]:
    yield from ((" -> {}", _captured, name) for name in function.__code__.co_freevars)
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield ".{}", getattr, name
    if not is_own(function.__globals__.get("__name__")):
        return
    names = dict.fromkeys(_names_in(function.__code__))
    for name in [name for name in names if name in function.__globals__]:
        value = function.__globals__[name]
        if not issubclass(type(value), types.ModuleType):
            yield " -> {}", _global, name
        elif is_own((inner := attributes(value) or {}).get("__name__")):
            shown = " -> {0[0]}.{0[1]}"
            yield from ((shown, _in_module, (name, each)) for each in names if each in inner)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _slots(cls: type) -> Collection[str]:
    owners = (vars(each) for each in cls.__mro__ if "__slots__" in vars(each))
    slot = types.MemberDescriptorType
    return [name for owner in owners for name, member in owner.items() if type(member) is slot]


def _base(kind: type) -> Any:
    return next(base for base in (dict, *SEQUENCES) if issubclass(kind, base))


def _attribute(owner: Any, name: str) -> Any:
    return (attributes(owner) or {})[name]


def _item(owner: dict[Any, Any], key: Any) -> Any:
    if not dict.__contains__(owner, key):  # or `__missing__` would put it back
        raise KeyError(key)
    return dict.__getitem__(owner, key)


def _class(owner: Any, _: None) -> type:
    return type(owner)


def _class_attribute(cls: type, name: str) -> Any:
    return vars(cls)[name]


def _parent(cls: type, place: int) -> type:
    return cls.__bases__[place]


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _global(function: Any, name: str) -> Any:
    return function.__globals__[name]


def _in_module(function: Any, names: tuple[str, str]) -> Any:
    return vars(function.__globals__[names[0]])[names[1]]


# Each writer returns whether the owner is of its kind.


def _write_attribute(owner: Any, name: str, value: Any) -> bool:
    return _write_item(attributes(owner), name, value)


def _write_item(owner: Any, key: Any, value: Any) -> bool:
    if is_dict := issubclass(type(owner), dict):
        owner[key] = value
    return is_dict


def _write_class_attribute(owner: Any, name: str, value: Any) -> bool:
    if is_home := issubclass(type(owner), type) and name in vars(owner):
        setattr(owner, name, value)
    return is_home


def _write_global(owner: Any, name: str, value: Any) -> bool:
    return type(owner) is types.FunctionType and _write_item(owner.__globals__, name, value)


def _write_captured(owner: Any, name: str, value: Any) -> bool:
    names = owner.__code__.co_freevars if type(owner) is types.FunctionType else ()
    if name in names:
        owner.__closure__[names.index(name)].cell_contents = value
    return name in names


WRITERS: dict[str, Callable[[Any, Any, Any], bool]] = {
    "attribute": _write_attribute,
    "item": _write_item,
    "class": _write_class_attribute,
    "global": _write_global,
    "captured": _write_captured,
}
"""Stored states hold these names."""

KINDS: dict[Any, str] = dict(
    zip((_attribute, _item, _class_attribute, _global, _captured), WRITERS, strict=True)
)
