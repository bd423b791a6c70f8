"""The user's script and modules, for workers that are not forks of the trainer.

Each such worker imports them for itself, as the stock ones do. A file that has been edited since
the first workers started is imported as it was then, so that a replacement runs the same code.
This imports nothing heavy, since the script may depend on the order of its own imports.
"""

import atexit
import contextlib
import gc
import importlib.machinery
import importlib.util
import io
import multiprocessing
import multiprocessing.spawn
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from sturdyloader.objects import members

_BY_PATH, _BY_NAME = MAIN_KEYS = "init_main_from_path", "init_main_from_name"
"""In multiprocessing's description of a parent process."""

_SCRIPT = "__mp_main__"


@dataclass(frozen=True)
class UserCode:
    main: dict[str, str]  # empty for a clean start
    sources: dict[str, tuple[str, bytes]]  # the path and content, by the name of the module

    @classmethod
    def capture(cls, *, with_main: bool) -> "UserCode":
        parent = multiprocessing.spawn.get_preparation_data("") if with_main else {}
        main = {key: parent[key] for key in MAIN_KEYS if key in parent}
        paths = {name: _path_of(name) for name in list(sys.modules) if is_users(name)}
        paths[_SCRIPT] = main.get(_BY_PATH)
        if _BY_NAME in main:
            paths[main[_BY_NAME]] = _path_of("__main__")
        found = {name: (path, _read(path)) for name, path in paths.items() if path}
        return cls(main, {name: (path, text) for name, (path, text) in found.items() if text})

    def import_main(self) -> None:
        sys.meta_path.insert(0, self)
        atexit.register(_flush_files)  # first, so that it runs last
        process = cast(Any, multiprocessing.current_process())
        process._inheriting = True  # so that a script without a main guard gets Python's error
        try:
            is_preloaded = _path_of("__main__") == self.main.get(_BY_PATH)  # by the fork server
            if not is_preloaded and (spec := self.find_spec(_SCRIPT)) and spec.loader:
                module = importlib.util.module_from_spec(spec)
                sys.modules["__main__"] = sys.modules[_SCRIPT] = module
                spec.loader.exec_module(module)
            else:
                multiprocessing.spawn.prepare(self.main)
        finally:
            del process._inheriting

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """As an import hook. It leaves unedited files to the usual one."""
        path, content = self.sources.get(name, ("", b""))
        if not path or _read(path) == content:
            return None
        loader = _EarlierSource(name, path)
        loader.content = content
        return importlib.util.spec_from_file_location(name, path, loader=loader)


class _EarlierSource(importlib.machinery.SourceFileLoader):
    content: bytes

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self.content, self.path, "exec", dont_inherit=True)


def is_users(module: str) -> bool:
    """Whether it is neither installed, nor Python's or ours, nor the script."""
    is_others = members.is_library(module) or members.is_installed(module)
    return not is_others and module not in ("__main__", _SCRIPT) and _path_of(module) is not None


def _flush_files() -> None:
    """As the interpreter's teardown would, which workers skip."""
    for value in gc.get_objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                value.flush()


def _path_of(module: str) -> str | None:
    path = (members.attributes(sys.modules.get(module)) or {}).get("__file__")
    return path if isinstance(path, str) and path.endswith(".py") else None


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None
