"""The terminal that a process belongs to, whatever its standard input is."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import TextIO

_PATH = "CONIN$" if sys.platform == "win32" else "/dev/tty"


@functools.cache
def keyboard() -> TextIO:
    """Raises `OSError` if there is none."""
    return open(os.open(_PATH, os.O_RDWR))


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """Wait until no other process is in here. The system frees the lock of one that dies."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.lockf(keyboard().fileno(), os.F_LOCK, 0)
                stack.callback(os.lockf, keyboard().fileno(), os.F_ULOCK, 0)
        yield
