"""Ties between processes: ending with a parent, reaping children, leaving no orphans."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

CAN_FORK_AFTER_IMPORTS = _LINUX


def _prctl(option: int, value: int) -> bool:
    arguments = [ctypes.c_ulong(number) for number in (value, 0, 0, 0)]
    return _LINUX and ctypes.CDLL(None).prctl(option, *arguments) == 0


def die_with_parent(parent: int) -> None:
    """End with `parent`, even while blocked. On Linux that means the thread that started us."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if not _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL):
        threading.Thread(target=watch, name="sturdyloader-parent-watch", daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def become_launcher() -> None:
    """Adopt what dead workers leave running, and wake up if stopped when the trainer ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def wake_without_preempting() -> None:
    """For a helper thread, which would only interrupt its waker to wait for the waker's GIL."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def reap(pid: int) -> tuple[int, int] | None:
    """Return the child's exit code and its peak resident bytes, or None if it still runs."""
    found, status, usage = os.wait4(pid, os.WNOHANG)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (os.waitstatus_to_exitcode(status), peak) if found else None


def children(pid: int) -> list[int]:
    """List the direct children of `pid`, without scanning every process where possible."""
    with contextlib.suppress(OSError):
        if lists := list(Path(f"/proc/{pid}/task").glob("*/children")):
            return [int(child) for path in lists for child in path.read_text().split()]
    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def descendants(pid: int) -> list[int]:
    return [found for child in children(pid) for found in (child, *descendants(child))]


def kill_family(pid: int) -> None:
    """Kill the unreaped child `pid` and what it started, unless that left our session."""
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError):
            if member == pid or os.getsid(member) == os.getsid(0):
                os.kill(member, signal.SIGKILL)


def reap_orphans(spared: Container[int]) -> None:
    for pid in children(os.getpid()):
        if pid not in spared:
            with contextlib.suppress(OSError):
                reap(pid)


def kill_orphans(spared: Container[int]) -> None:
    """Kill the adopted children that are still in our session."""
    for pid in children(os.getpid()):
        with contextlib.suppress(OSError):
            if pid not in spared and os.getsid(pid) == os.getsid(0):
                kill_family(pid)


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that signals and the exit status need no passing on."""
    # Python ignores these two at start-up, and an ignored signal would be inherited.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
