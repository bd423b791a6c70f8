"""The files that a task has begun to write, so that only those are removed if it does not finish.

A file that has merely changed may be another job's. So the worker notes each file in a journal
just before it opens it. Python reports its own opens, and nnU-Net has two writers outside Python.
"""

import contextlib
import functools
import json
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sturdyloader.nnunet.substitution import Hooked, substituted

_WRITERS = ("SimpleITK", "WriteImage"), ("blosc2", "asarray")
_JOURNAL, _BACKUP = "journal.json", "input"
_running: "list[Outputs]" = []


@dataclass(frozen=True)
class Outputs:
    """Their paths begin with `stem`. The journal's `folder` exists only while they are written."""

    stem: str
    input: str | None = None  # that the task overwrites, and that is therefore put back
    folder: Path = field(
        default_factory=lambda: Path(tempfile.gettempdir(), f"sturdyloader-{secrets.token_hex(8)}")
    )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In the worker. What an earlier attempt wrote goes: nnU-Net would skip or refuse it."""
        self.discard()
        _watch_opens()
        with contextlib.ExitStack() as stack:
            for module, name in _WRITERS:
                if writer := getattr(sys.modules.get(module), name, None):
                    hooked = Hooked(writer, self._before_writer)
                    stack.enter_context(substituted(sys.modules[module], name, hooked))
            _running.append(self)
            stack.callback(_running.pop)
            yield
        self.forget()

    def discard(self) -> None:
        """Remove what the task has begun, unless it has finished. It must not be running."""
        self._undo(self._read())
        self.forget()

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def note(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(path))
        is_output = path.startswith(self.stem) and Path(path).parent != self.folder
        if is_output and path not in (begun := self._read()):
            with contextlib.suppress(OSError):  # the task goes on, and this file is left alone
                self.folder.mkdir(0o700, exist_ok=True)
                if path == self.input:
                    shutil.copyfile(path, self.folder / _BACKUP)
                self._write(begun | {path: stamp(path)})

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
                    shutil.copyfile(self.folder / _BACKUP, path)
                else:
                    os.unlink(os.path.realpath(path))

    def _read(self) -> Any:
        """Return each file that was begun, with its `stamp` from before."""
        try:
            return json.loads((self.folder / _JOURNAL).read_bytes())
        except OSError:
            return {}

    def _write(self, begun: Any) -> None:
        draft = self.folder / "draft.json"
        draft.write_text(json.dumps(begun))
        draft.replace(self.folder / _JOURNAL)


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
