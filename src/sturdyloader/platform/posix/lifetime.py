"""Ending with a parent, reaping children, and leaving no orphans."""

import contextlib
import ctypes
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Container, Mapping, Sequence, Set
from multiprocessing.context import BaseContext
from typing import NoReturn

import psutil

from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.posix.signals import group_signals_blocked
from sturdyloader.platform.procinfo import children, descendants

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS, _MARK = 10, 1 << 50  # Linux has not enforced this limit since 2.4
_PIDS = 1 << 22
_DYING_SECONDS = 2.0  # one that waits for a dead file server may never end


class ProcessTree:
    """A child of this process, and what that child starts."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def exists(self) -> bool:
        return exists(self._pid)

    def send_signal(self, number: int) -> None:
        """To the child alone."""
        with contextlib.suppress(OSError):
            os.kill(self._pid, number)

    def kill_all(self) -> None:
        kill_tree(self._pid)

    def kill_survivors(self) -> None:
        kill_survivors_of({self._pid})

    def close(self) -> None:
        clean_up_after(self._pid)


def mark_descendants(launcher: int = 0) -> None:
    """In a worker. A limit is the one mark that outlasts a fork, an exec and a change of parent."""
    if IS_LINUX:
        with contextlib.suppress(OSError, ValueError):
            hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
            resource.setrlimit(_RLIMIT_LOCKS, (_MARK + launcher * _PIDS + os.getpid(), hard))


def kill_survivors_of(crashed: Set[int]) -> None:
    """Kill what is marked by these workers, or by those of these launchers, wherever it is.

    It returns when they have ended. Until then a killed process may still write, and holds its
    locks and ports.
    """
    deadline = time.monotonic() + _DYING_SECONDS
    while IS_LINUX and crashed and (survivors := _survivors_of(crashed)):
        for pid in survivors:
            kill_tree(pid)
            clean_up_after(pid)
        if time.monotonic() > deadline:
            return
        time.sleep(0.002)


def _survivors_of(crashed: Set[int]) -> list[int]:
    found = []
    with contextlib.suppress(OSError):
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0] - _MARK
                is_marked = mark > 0 and not crashed.isdisjoint(divmod(mark, _PIDS))
                if is_marked and os.getsid(pid) == os.getsid(0) and not _has_ended(pid):
                    found.append(pid)
    return found


def _has_ended(pid: int) -> bool:
    process = psutil.Process(pid)  # it counts as a zombie once its first thread has ended
    return bool(process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)


def forbid_core_file(pid: int) -> None:
    with contextlib.suppress(OSError):
        limits = 0, resource.getrlimit(resource.RLIMIT_CORE)[1]
        if pid == os.getpid():
            resource.setrlimit(resource.RLIMIT_CORE, limits)
        elif IS_LINUX:
            resource.prlimit(pid, resource.RLIMIT_CORE, limits)


def prepare_start(context: BaseContext) -> BaseContext:
    """Start multiprocessing's helper processes, and return the context to start a child with."""
    method = context.get_start_method()
    if method != "fork":
        with group_signals_blocked():  # starting the tracker unblocks some of them
            multiprocessing.resource_tracker.ensure_running()
    if method == "forkserver":
        try:  # outside the mask, which would reach the user's own processes
            multiprocessing.forkserver.ensure_running()
        except OSError:  # it needs a socket in TMPDIR; spawn gives the same result without
            return multiprocessing.get_context("spawn")
    return context


def _prctl(option: int, value: int) -> bool:
    arguments = [ctypes.c_ulong(number) for number in (value, 0, 0, 0)]
    return IS_LINUX and ctypes.CDLL(None).prctl(option, *arguments) == 0


def die_with_parent(parent: int) -> None:
    """End with `parent`, even while blocked. On Linux that means the thread that started us."""

    def watch() -> None:
        # Or this thread might answer a request for stacks, while the main one runs on.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while os.getppid() == parent:
            time.sleep(0.2)
        kill_orphans()
        os._exit(1)

    if not _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL):
        threading.Thread(target=watch, name="sturdyloader-parent-watch", daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def become_launcher() -> None:
    """Adopt what dead workers leave running, and wake up if stopped when the trainer ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def reap(pid: int) -> tuple[int, int] | None:
    """Return the child's exit code and its peak resident bytes, or None if it still runs."""
    found, status, usage = os.wait4(pid, os.WNOHANG)
    if not found:
        return None
    clean_up_after(pid)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return os.waitstatus_to_exitcode(status), peak


def clean_up_after(pid: int) -> None:
    """LLVM's and Intel's OpenMP make a file per process, which only a full exit() removes."""
    for folder in ("/dev/shm", "/tmp"):
        with contextlib.suppress(OSError):
            os.unlink(f"{folder}/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def kill_tree(pid: int) -> None:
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


def kill_orphans() -> None:
    """Kill the children, adopted ones too, that are still in our session."""
    for pid in children(os.getpid()):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == os.getsid(0):
                kill_tree(pid)


def exec_command(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that signals and the exit status need no passing on."""
    # Python ignores these two at start-up, and an ignored signal would be inherited.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
