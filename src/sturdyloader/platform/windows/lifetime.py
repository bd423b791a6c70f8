"""Job objects, which end their processes when the last handle to them closes."""

import _winapi
import contextlib
import ctypes
import errno
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.context import BaseContext
from typing import NoReturn

from sturdyloader.platform.handles import Handle
from sturdyloader.platform.windows import api, signals

_ACCOUNTING, _EXTENDED_LIMITS = 1, 9
_DYING_SECONDS = 2.0  # one that waits for a driver may never end
_NO_CRASH_DIALOGS = 0x400
_MAY_BREAK_AWAY = 0x800  # for a process that asks to, like one that starts a session on POSIX
_KILL_ON_CLOSE = 0x2000
_ACCESS = 0x0001 | 0x0100 | _winapi.SYNCHRONIZE  # to end it, put it in a job, and wait for it


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits, which is all that torch is built for."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("rest", ctypes.c_byte * 124),
    )


class _Counts(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("faults", ctypes.c_uint32),
        ("total", ctypes.c_uint32),
        ("active", ctypes.c_uint32),
        ("terminated", ctypes.c_uint32),
    )


class ProcessTree:
    """A child of this process, and what that child starts. All end when this process does."""

    def __init__(self, pid: int) -> None:
        self._process = Handle(_winapi.OpenProcess(_ACCESS, False, pid))
        self._job = Handle(api.CreateJobObject(None, None))
        self.set_limits(_KILL_ON_CLOSE | _NO_CRASH_DIALOGS)
        with contextlib.suppress(PermissionError):  # it has ended, or its own job forbids others
            api.AssignProcessToJobObject(self._job.fileno(), self._process.fileno())

    def set_limits(self, flags: int) -> None:
        limits = _Limits(flags=flags | _MAY_BREAK_AWAY)
        api.SetInformationJobObject(
            self._job.fileno(), _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        )

    def exists(self) -> bool:
        return _winapi.WaitForSingleObject(self._process.fileno(), 0) == _winapi.WAIT_TIMEOUT

    def send_signal(self, number: int) -> None:
        """To the child alone."""
        if number == signals.KILL:
            with contextlib.suppress(PermissionError):  # it is ending already
                _winapi.TerminateProcess(self._process.fileno(), signals.KILLED)

    def kill_all(self) -> None:
        api.TerminateJobObject(self._job.fileno(), signals.KILLED)
        self.send_signal(signals.KILL)

    def kill_survivors(self) -> None:
        """It returns when they have ended, as they hold their files until then."""
        self.kill_all()
        deadline, counts = time.monotonic() + _DYING_SECONDS, _Counts()
        while time.monotonic() < deadline:
            api.QueryInformationJobObject(
                self._job.fileno(), _ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts), None
            )
            if not counts.active:
                return
            time.sleep(0.002)

    def close(self) -> None:
        """What the child has left running goes on."""
        if self._job.fileno() >= 0:
            self.set_limits(0)
        self._job.close()
        self._process.close()


def mark_descendants() -> None:
    """They are in the parent's job."""


def forbid_core_file(pid: int) -> None:
    """Windows writes none."""


def prepare_start(context: BaseContext) -> BaseContext:
    return context


def die_with_parent(parent: int) -> None:
    """The parent's `ProcessTree` sees to that."""


def exec_command(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """There is no exec. So wait for the command, take it along if killed, and end as it did."""
    program = shutil.which(command[0])  # unlike Windows itself, this finds .bat and .cmd files
    if program is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    signals.outlive_console_events()
    process = subprocess.Popen([program, *command[1:]], env=environment)
    tree = ProcessTree(process.pid)
    tree.set_limits(_KILL_ON_CLOSE)
    code = process.wait()
    tree.set_limits(0)  # what it has left running on purpose stays
    sys.exit(ctypes.c_int32(code).value)
