"""The files that a task has begun to write, so that only those are removed if it does not finish.

A file that has merely changed may be another job's. So the worker notes each file in a journal
just before it opens it. Python reports its own opens, and nnU-Net has two writers outside Python.
"""

import contextlib
import functools
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sturdyloader.integrations.nnunet.substitution import Hooked, substituted

_WRITERS = ("SimpleITK", "WriteImage"), ("blosc2", "asarray")
_running: "list[Outputs]" = []


@dataclass(frozen=True)
class Outputs:
    """Their paths begin with `stem`. `journal` is in a folder of the pool's own."""

    stem: str
    journal: Path
    input: str | None = None  # that the task overwrites, and that is therefore put back

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In the worker. What an earlier attempt wrote goes: nnU-Net would skip or refuse it."""
        self._undo(self._read()["begun"])
        self.forget()
        _watch_opens()
        with contextlib.ExitStack() as stack:
            for module, name in _WRITERS:
                if writer := getattr(sys.modules.get(module), name, None):
                    hooked = Hooked(writer, self._before_writer)
                    stack.enter_context(substituted(sys.modules[module], name, hooked))
            _running.append(self)
            stack.callback(_running.pop)
            yield
        with contextlib.suppress(OSError):
            self._write(self._read() | {"is_finished": True})

    def discard(self) -> None:
        """Remove what the task has begun, unless it has finished. It must not be running."""
        if not (journal := self._read())["is_finished"]:
            self._undo(journal["begun"])
        self.forget()

    def forget(self) -> None:
        for path in self.journal, self._backup:
            with contextlib.suppress(OSError):
                path.unlink()

    def note(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(path))
        is_output = path.startswith(self.stem) and Path(path).parent != self.journal.parent
        if is_output and path not in (journal := self._read())["begun"]:
            with contextlib.suppress(OSError):  # the task goes on, and this file is left alone
                if path == self.input:
                    shutil.copyfile(path, self._backup)
                journal["begun"][path] = stamp(path)
                self._write(journal)

    def _before_writer(self, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for value in *args, *kwargs.values():
            self.note(value)
        return write(*args, **kwargs)

    def _undo(self, begun: dict[str, Any]) -> None:
        for path, before in begun.items():
            with contextlib.suppress(OSError):
                if stamp(path) == before:  # it was not opened after all
                    continue
                if path == self.input:
                    shutil.copyfile(self._backup, path)
                else:
                    os.unlink(os.path.realpath(path))

    @property
    def _backup(self) -> Path:
        return self.journal.with_suffix(".input")

    def _read(self) -> Any:
        try:
            return json.loads(self.journal.read_bytes())
        except OSError:
            return {"begun": {}, "is_finished": False}

    def _write(self, journal: Any) -> None:
        draft = self.journal.with_suffix(".draft")
        draft.write_text(json.dumps(journal))
        draft.replace(self.journal)


def stamp(path: str | Path) -> list[int] | None:
    """Return what changes when a file is written, or None if there is no file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns]


@functools.cache
def _watch_opens() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and _running and args[2] & os.O_TRUNC:
            _running[-1].note(args[0])

    sys.addaudithook(hook)
