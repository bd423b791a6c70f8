"""Stand-ins that are put into nnU-Net's objects and modules."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def substituted(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute and put it back, since without workers `owner` is the trainer's own."""
    attributes = vars(owner)
    had, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:
            if had:
                attributes[name] = before
            else:
                del attributes[name]


class StandIn:
    """Like `inner`, except for the given attributes."""

    def __init__(self, inner: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_inner"], name)


class Library(StandIn):
    """For a module, with functions that have the results of its own. It is no edit."""


def can_hook(inner: Any) -> bool:
    """`Hooked` cannot stand for a collection."""
    return callable(inner) and not any(hasattr(inner, name) for name in ("__iter__", "__getitem__"))


class Hooked:
    """A callable whose calls go through `hook`. An edited loader can use it as it would `inner`."""

    def __init__(self, inner: Any, hook: Callable[..., Any]) -> None:
        vars(self).update(_inner=inner, _hook=hook)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self._inner, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._inner.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._inner.__class__


class Entries(Mapping[Any, Any]):
    """nnU-Net v1's dictionary of cases, which its loaders look into for every file."""

    def __init__(self, entries: Mapping[Any, Any], enter: Callable[[Any], None]) -> None:
        self._entries = entries
        self._enter = enter

    def __getitem__(self, key: Any) -> Any:
        self._enter(key)
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def rebind(stock: object, replacement: object, modules: list[ModuleType] | None = None) -> None:
    """Replace it in every module: some have imported it, and pickle finds functions by name."""
    for module in modules or list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            for name in [name for name, value in names.copy().items() if value is stock]:
                names[name] = replacement
