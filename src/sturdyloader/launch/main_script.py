"""What the user's script defines, and sets in other modules, which only its source can tell."""

import ast
import contextlib
import functools
import pkgutil
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

# What is usually set, also from a notebook or another module.
_USUAL = ("PIL.ImageFile:", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image:", "MAX_IMAGE_PIXELS")
_PLAIN = (str, bytes, int, float, bool, type(None))


def import_of_main_defines(qualified_name: str) -> bool:
    """Whether a spawned process will have this name once multiprocessing has imported main."""
    main = sys.modules["__main__"]
    spec_name = getattr(getattr(main, "__spec__", None), "name", "")
    path = getattr(main, "__file__", None)
    if path is None or spec_name.rpartition(".")[2] == "__main__":
        return False
    guarded = _names_under_main_guard(path)
    return guarded is not None and qualified_name.partition(".")[0] not in guarded


def syntax_of_main() -> ast.Module | None:
    path = getattr(sys.modules["__main__"], "__file__", None)
    return path and _parse(path)


@functools.cache
def _parse(path: str) -> ast.Module | None:
    try:
        return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


@functools.cache
def _names_under_main_guard(path: str) -> set[str] | None:
    if (module := _parse(path)) is None:
        return None
    names = set()
    for guard in module.body:
        if isinstance(guard, ast.If) and "__name__" in ast.unparse(guard.test):
            for node in (node for statement in guard.body for node in ast.walk(statement)):
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    names.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.add(node.id)
    return names


class Setting(NamedTuple):
    owner: str  # as `pkgutil.resolve_name` takes it
    name: str
    value: Any
    is_call: bool = False  # of `name`, with `value` as its keywords or its one argument


def capture_settings() -> list[Setting]:
    """Return their present values."""
    settings = [
        Setting("torch", "set_default_dtype", torch.get_default_dtype(), True),
        Setting("numpy", "seterr", np.geterr(), True),
        Setting("sys", "setrecursionlimit", sys.getrecursionlimit(), True),
    ]
    for owner, name in dict.fromkeys([*_USUAL, *_assigned_in_script()]):
        with contextlib.suppress(Exception):
            if owner.partition(":")[0] in sys.modules:
                value = getattr(pkgutil.resolve_name(owner), name)
                settings += [Setting(owner, name, value)] * _is_plain(value)
    return settings


def apply_settings(settings: Sequence[Setting]) -> None:
    for owner, name, value, is_call in settings:
        with contextlib.suppress(Exception):  # a worker that needs the module will say why
            target = pkgutil.resolve_name(owner)
            if not is_call:
                setattr(target, name, value)
            elif isinstance(value, dict):
                getattr(target, name)(**value)
            else:
                getattr(target, name)(value)


def _assigned_in_script() -> Iterator[tuple[str, str]]:
    """Yield the owner and name of each `module.name = ...`, and likewise for imported classes."""
    script, names = syntax_of_main(), vars(sys.modules["__main__"])
    for node in ast.walk(script) if script else ():
        if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
            continue
        first, *steps = ast.unparse(node.value).split(".")
        if not isinstance(names.get(first), types.ModuleType | type):
            continue
        with contextlib.suppress(Exception):
            owner = functools.reduce(getattr, steps, names[first])
            if isinstance(owner, types.ModuleType):
                yield f"{owner.__name__}:", node.attr
            elif isinstance(owner, type) and owner.__module__ != "__main__":
                yield f"{owner.__module__}:{owner.__qualname__}", node.attr


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= 100 and all(type(item) in _PLAIN for item in value)
    return type(value) in _PLAIN
