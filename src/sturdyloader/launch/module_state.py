"""Whether a clean interpreter would see the modules as the trainer has them.

A fork inherits what was changed after import: a configuration that was loaded, a function that was
patched, a plugin that was registered. A clean start is safe only if nothing of that kind differs.
"""

import contextlib
import dis
import enum
import importlib
import logging
import os
import pickle
import re
import sys
import types
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from sturdyloader.launch.user_code import is_users
from sturdyloader.objects import graph, members
from sturdyloader.platform import Channel
from sturdyloader.randomness import rng


class Scope(enum.Enum):
    """How much of a module is compared. Libraries are full of caches and process ids."""

    ALL = enum.auto()  # the user's own, and those that define the job's objects
    PUBLIC = enum.auto()  # those that these import
    FLAGS = enum.auto()  # of the rest: switches, plain constants, and which functions it has


State = dict[str, tuple[Scope, dict[str, int]]]
"""A checksum for each global and class attribute, by module."""

_DEEPEST = 20
_CONSTANTS = (*graph.CONSTANTS, re.Pattern)
_UNREAD = (logging.Logger, logging.Handler, types.ModuleType, type(os.environ))
# These change by merely being used. `main_script` carries their usual settings over.
_BUSY = {*sys.stdlib_module_names, "__main__", "__mp_main__", "sturdyloader", "torch", "numpy"}
_BUSY |= {"pytest", "_pytest", "cython_runtime"}
_USED_BY_US = "psutil"  # which fills its caches, so that only its functions are compared
_REGISTRIES = ("torch.utils.data._utils.collate",)


def report(channel: Channel, open_job: Callable[[], Any]) -> None:
    """The main function of a trial worker. It answers with its `State`, or with an error's text."""
    if (received := channel.receive()) is None:
        return
    (named, later), _ = received
    try:
        open_job()
        state = _state_of(_scopes([*named, *later]))
        for name in later:  # which may change the others, and may never be imported
            importlib.import_module(name)
        added = {name: scope for name, scope in _scopes(later).items() if name not in state}
        channel.send(state | _state_of(added))
    except Exception as error:
        channel.send(f"{type(error).__name__}: {error}")


def imported_later(parts: dict[str, Any]) -> list[str]:
    """List the loaded modules that the job's functions import only when they run."""
    words = {
        step.argval
        for code in _code_of(parts)
        for step in dis.get_instructions(code)
        if step.opname in ("IMPORT_NAME", "IMPORT_FROM")
    }
    return [
        name
        for name in filter(_is_compared, list(sys.modules))
        if name in words or (is_users(name) and name.rpartition(".")[2] in words)
    ]


def difference(clean: State, parts: dict[str, Any]) -> str | None:
    """Name something that is otherwise in this process, and in the user's own modules if any is."""
    state = _state_of({module: scope for module, (scope, _) in clean.items()})
    own = {module: dict(_globals(module)) for module in state if is_users(module)}
    mentioned = {name for code in _code_of(parts, own.values()) for name in code.co_names}

    def is_unused(module: str, name: str) -> bool:
        """Such as a command line's or a test runner's object, which no function refers to."""
        home = type(own.get(module, {}).get(name)).__module__
        is_tool = members.is_installed(home) and not members.is_library(home)
        return is_tool and name.rpartition(".")[2] not in mentioned

    found = [
        (scope.value, f"{module}.{name}")
        for module, (scope, ours) in state.items()
        for name in ours.keys() | clean[module][1].keys()
        if ours.get(name) != clean[module][1].get(name) and not is_unused(module, name)
    ]
    return min(found)[1] if found else None


def users_globals() -> dict[str, Any]:
    """Return those of the script and the user's modules. Code stands for itself by its id."""
    modules = ["__main__", *filter(is_users, list(sys.modules))]
    return {
        f"{module}:{name}": id(value) if members.is_code(value) else value
        for module in modules
        for name, value in _globals(module)
    }


def read_by(functions: dict[str, Any], paths: list[str]) -> list[str]:
    """Return the paths into `users_globals` that begin with a name in those functions."""
    names = {name for code in _code_of(functions) for name in code.co_names}
    begin = re.compile(r"[^:]*:(\w+)")
    return [p.replace(":", ".", 1) for p in paths if (m := begin.match(p)) and m[1] in names]


def _code_of(parts: dict[str, Any], modules: Iterable[dict[str, Any]] = ()) -> list[types.CodeType]:
    """List the code that the job refers to, and that of the functions in `modules`."""
    values = [node.value for node in graph.Walk(parts, lambda _: False)]
    values += [value for names in modules for value in names.values()]
    codes = [value.__code__ for value in values if type(value) is types.FunctionType]
    for code in codes:  # which grows by the nested functions
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return codes


def _is_compared(module: str) -> bool:
    return module in _REGISTRIES or module.partition(".")[0] not in _BUSY


def _scopes(named: list[str]) -> dict[str, Scope]:
    scopes = dict.fromkeys(filter(_is_compared, list(sys.modules)), Scope.FLAGS)
    packages = {name.partition(".")[0] for name in named}
    own = [name for name in scopes if is_users(name) or name in {*named, *packages, *_REGISTRIES}]
    for name in own:
        for value in list((members.attributes(sys.modules[name]) or {}).values()):
            if type(value) is types.ModuleType and value.__name__ in scopes:
                scopes[value.__name__] = Scope.PUBLIC
    return scopes | dict.fromkeys(own, Scope.ALL)


def _state_of(scopes: dict[str, Scope]) -> State:
    def is_in(scope: Scope, name: str, value: Any) -> bool:
        name, kind = name.rpartition(".")[2], type(value)
        if scope is Scope.ALL or kind in (types.FunctionType, bool):
            return True
        is_flag = kind in (graph.SCALARS if name.isupper() else (int, float))
        return not name.startswith("_") and (scope is Scope.PUBLIC or is_flag)

    def checksums(module: str, scope: Scope) -> dict[str, int]:
        depth = 0 if scope is Scope.FLAGS else _DEEPEST
        found = _globals(module)
        if module.partition(".")[0] == _USED_BY_US:
            return {n: _checksum(each, 0) for n, each in found if type(each) is types.FunctionType}
        return {n: _checksum(value, depth) for n, value in found if is_in(scope, n, value)}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {m: (scope, checksums(m, scope)) for m, scope in scopes.items() if m in sys.modules}


def _globals(module: str) -> Iterator[tuple[str, Any]]:
    for name, value in _named(members.attributes(sys.modules[module]) or {}):
        if not issubclass(type(value), types.ModuleType):  # a submodule appears when it is imported
            yield name, value
        if issubclass(type(value), type) and vars(value).get("__module__") == module:
            yield from ((f"{name}.{key}", member) for key, member in _named(vars(value)))


def _named(attributes: Any) -> list[tuple[str, Any]]:
    """Leave out what Python and import hooks keep there for themselves."""
    return [
        (name, value)
        for name, value in list(attributes.items())
        if str(name).isidentifier()
        and (not name.endswith(("__", "_abc_impl")) or type(value) is types.FunctionType)
    ]


def _checksum(root: Any, depth: int) -> int:
    """It is the same in any process for an equal value."""
    seen: set[int] = set()

    def of(value: Any, depth: int) -> int:
        kind = type(value)
        if kind in graph.SCALARS or issubclass(kind, _CONSTANTS):
            content: Any = hex(value) if kind is int else value
        elif issubclass(kind, type):
            content = value.__module__, value.__qualname__
        elif kind in (set, frozenset):
            content = sorted(_checksum(each, depth - 1) for each in list(value))
        elif id(value) in seen or depth < 0 or issubclass(kind, _UNREAD):
            content = None
        else:
            if kind is not tuple:  # whether equal tuples are one object depends on the compiler
                seen.add(id(value))
            parts = _parts(value) if depth else ()
            content = _own_content(value), [of(part, depth - 1) for part in parts]
        return zlib.crc32(ascii((kind.__qualname__, content)).encode())

    try:
        return of(root, depth)
    except Exception:
        return 0


def _parts(value: Any) -> Iterator[Any]:
    if members.is_container(value):
        yield from members.contents(value, members.size(value))
    for _, read, key in members.of_object(value, lambda _: False):
        with contextlib.suppress(AttributeError, LookupError, ValueError):  # an empty slot or cell
            yield read(value, key)


def _own_content(value: Any) -> Any:
    kind = type(value)
    if kind is types.FunctionType:
        return (
            value.__globals__.get("__name__"),
            value.__code__.co_name,
            value.__code__.co_firstlineno,
        )
    if kind is types.BuiltinFunctionType:
        return value.__qualname__
    if rng.is_generator(value):
        return None if rng.is_global(value) else zlib.crc32(pickle.dumps(rng.get_state(value)))
    if issubclass(kind, torch.Tensor | np.ndarray):
        array = value.detach().cpu().double().numpy() if torch.is_tensor(value) else value
        return array.shape, array.tolist() if array.dtype.hasobject else zlib.crc32(array.tobytes())
    if members.is_opaque(kind) and not members.is_container(value):
        with contextlib.suppress(Exception):  # a lock or a file, which has no content to compare
            return zlib.crc32(pickle.dumps(value))
    return None
