"""Writing a file under another name and renaming it, so that a kill leaves no half of it.

Unfinished files lie in a hidden subfolder, where programs that list files do not see them.
"""

import contextlib
import os
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

UNFINISHED = ".sturdyloader-unfinished"
_ABANDONED = 3600.0  # seconds without a write, after which another machine's file counts as left


@contextlib.contextmanager
def written_aside(path: str) -> Iterator[str]:
    """Yield the path to write to. Other files that are made beside it are moved along.

    It is `path` itself where renaming would do something else than writing does.
    """
    final = Path(os.path.realpath(path))
    is_plain = not final.exists() or (final.is_file() and os.access(final, os.W_OK))
    if not is_plain or UNFINISHED in final.parts or (folder := _new_folder(final.parent)) is None:
        yield path
        return
    try:
        draft = folder / Path(path).name  # writers tell the format from the name
        yield str(draft)
        for file in sorted(folder.iterdir(), key=draft.__eq__):
            _move(file, os.path.realpath(Path(path).with_name(file.name)))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        remove_leftovers(final.parent)


def _new_folder(beside: Path) -> Path | None:
    folder = beside / UNFINISHED / f"{_machine()}-{os.getpid()}-{secrets.token_hex(3)}"
    for _ in range(5):  # another writer may just be removing the parent
        with contextlib.suppress(OSError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            return folder
    return None


def _move(file: Path, final: str) -> None:
    with contextlib.suppress(OSError):
        shutil.copymode(final, file)
    try:
        os.replace(file, final)
    except OSError:  # it is a mount point, or open on Windows
        shutil.copyfile(file, final)


def remove_leftovers(beside: Path) -> None:
    """Remove what writers that have died left in this folder."""
    with contextlib.suppress(OSError):
        for folder in (beside / UNFINISHED).iterdir():
            with contextlib.suppress(OSError, ValueError):
                if _is_left(folder):
                    shutil.rmtree(folder)
        (beside / UNFINISHED).rmdir()


def _is_left(folder: Path) -> bool:
    machine, pid, _ = folder.name.split("-")
    if machine == _machine():
        try:
            if psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)
    written = max(each.stat().st_mtime for each in (folder, *folder.iterdir()))
    return time.time() - written > _ABANDONED


def _machine() -> str:
    """Containers may share a host's name, and not its process ids."""
    name = socket.gethostname() + os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(os.fsencode(name)):x}"


def stamp(path: str | Path) -> list[int] | None:
    """Return what changes when a file is written, or None if there is no file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns]
