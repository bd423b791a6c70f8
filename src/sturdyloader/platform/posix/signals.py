"""Which signals the launcher and workers outlive, and what the others mean."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.handles import Handle
from sturdyloader.platform.posix import signal_witness
from sturdyloader.platform.posix.channel import Waker
from sturdyloader.platform.posix.memory import Segment
from sturdyloader.platform.posix.signal_witness import Arrivals

# Terminals and schedulers send these to the whole group. Only the trainer should react.
_GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

STACK_REQUEST: int = signal.Signals["SIGRTMAX"] - 5 if IS_LINUX else signal.SIGURG
KILL: int = signal.SIGKILL
TERMINATE: int = signal.SIGTERM
KILLED = -KILL  # the exit code that follows
CONTINUE: int = signal.SIGCONT

_arrivals: list[Arrivals] = []  # one, in a launcher or a worker
_usual: dict[int, Any] = {}


@contextlib.contextmanager
def group_signals_blocked() -> Iterator[None]:
    """A process started in here receives them only once it has set its handlers."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class _SignalStack(ctypes.Structure):
    """Linux's stack_t."""

    _fields_ = (("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


def widen_signal_stack() -> None:
    """Signals that arrive together nest, at up to 12 KB each, and an overflow is a SIGSEGV.

    Python's handlers run on faulthandler's stack, which has about 16 KB in conda's builds.
    """
    if IS_LINUX:
        memory = _signal_stack_memory()
        stack = _SignalStack(ctypes.addressof(memory), 0, len(memory))
        ctypes.CDLL(None).sigaltstack(ctypes.byref(stack), None)


@functools.cache
def _signal_stack_memory() -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(1 << 18)


def _take(handler: Callable[[int, Any], None]) -> None:
    """Handle the group's signals, and remember what each would have done."""
    widen_signal_stack()
    signal.set_wakeup_fd(-1)
    _handle(STACK_REQUEST, _do_nothing)
    for number in _GROUP_SIGNALS:
        if (usual := signal.getsignal(number)) not in _OUR_HANDLERS:
            _usual[number] = usual
        if usual != signal.SIG_IGN:  # as under nohup, which is to reach a sample's programs too
            _handle(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_GROUP_SIGNALS, STACK_REQUEST))


def _do_nothing(*_: object) -> None:
    pass


def _note(number: int, _: object) -> None:
    _arrivals[0].note(number)


def _outlive_unless_alone(number: int, frame: Any) -> None:
    """A library that signals its own process may count on that ending it, as numba does."""
    usual = None if number == signal.SIGTERM else _usual.get(number)  # as in torch's workers
    # Running the user's own handler by mistake costs little, and the stock workers run it anyway.
    is_handled = callable(usual) and usual is not signal.default_int_handler
    if _arrivals[0].has_reached_witness(number, 0.1 if is_handled else signal_witness.DELAY):
        return
    if callable(usual):
        usual(number, frame)
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


_OUR_HANDLERS = _do_nothing, _note, _outlive_unless_alone


def set_up_launcher() -> None:
    _arrivals[:] = [Arrivals()]
    _take(_note)
    if IS_LINUX:  # only a signal that is waited for tells who sent it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def sender_of_sigterm() -> int | None:
    """In the launcher. Return None unless one has come since the last call."""
    if sys.platform != "linux" or not IS_LINUX:
        return None
    if (found := signal.sigtimedwait([signal.SIGTERM], 0)) is None:
        return None
    _note(signal.SIGTERM, None)
    return found.si_pid


class Witness:
    """For workers that have no launcher. Each gets the `handles`."""

    def __init__(self) -> None:
        self.handles: list[Handle] = []
        self._process: subprocess.Popen[bytes] | None = None
        # Without it, a signal for the group ends the workers, and they are replaced.
        with contextlib.suppress(OSError), group_signals_blocked():
            memory = Segment(size=signal_witness.SIZE).handle
            reader, self._alive = map(Handle, os.pipe())
            numbers = [str(int(each)) for each in (memory.fileno(), *_GROUP_SIGNALS)]
            command = [sys.executable, "-I", "-S", signal_witness.__file__, *numbers]
            self._process = subprocess.Popen(
                command, stdin=reader.fileno(), pass_fds=[memory.fileno()]
            )
            self.handles = [memory]

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._alive.close()
        self.handles = []


def wake_on_child_exit(waker: Waker) -> None:
    _handle(signal.SIGCHLD, _do_nothing)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    signal.set_wakeup_fd(waker.writer.fileno(), warn_on_full_buffer=False)


def fork_without_wakeups(waker: Waker) -> int:
    """Fork so that no signal makes the child write to the waker, which it has closed."""
    signal.set_wakeup_fd(-1)
    pid = -1
    try:
        pid = os.fork()
    finally:
        if pid != 0:
            signal.set_wakeup_fd(waker.writer.fileno(), warn_on_full_buffer=False)
            waker.wake()  # in case a child ended meanwhile
    return pid


def _handle(number: int, handler: Callable[[int, Any], None]) -> None:
    # Never SIG_IGN: that would pass on to every program that a sample runs.
    signal.signal(number, handler)
    signal.siginterrupt(number, False)


def take_back_after_imports() -> None:
    """A script that is imported in a worker may set handlers that are meant for the trainer."""
    _take(_outlive_unless_alone)


def set_up_worker(witness: Sequence[Handle] = ()) -> None:
    """Outlive group signals, but give the processes that a sample forks their defaults back."""
    if witness or not _arrivals:
        _arrivals[:] = [Arrivals(*(each.fileno() for each in witness))]
    _take(_do_nothing)  # what has arrived so far was not sent by the user's code
    _arrivals[0].begin()
    _take(_outlive_unless_alone)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore_defaults() -> None:
        stop_reporting_stacks()
        for number in _GROUP_SIGNALS:
            if signal.getsignal(number) is _outlive_unless_alone:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)


def report_sigterm_handlers(report: Callable[[bool], None]) -> None:
    """For the rest of this process, say whenever its code sets or removes one."""
    module, pid = cast(Any, signal)._signal, os.getpid()
    stock = module.signal

    def set_handler(number: int, handler: Any) -> Any:
        if number == signal.SIGTERM and os.getpid() == pid:
            report(callable(handler) and handler not in _OUR_HANDLERS)
        return stock(number, handler)

    module.signal = set_handler


def stop_reporting_stacks() -> None:
    faulthandler.disable()
    faulthandler.unregister(STACK_REQUEST)


def signal_name(exit_code: int | None) -> str | None:
    """Return the signal that an exit code from `multiprocessing` stands for, if any."""
    if exit_code is None or exit_code >= 0:
        return None
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"


def explain_ending(
    exit_code: int | None, *, starting: bool, kills_are_counted: bool = False
) -> str:
    """Return what is known about a death that was not put down to memory, if anything."""
    if exit_code == -signal.SIGBUS:
        return "SIGBUS usually means that a memory-mapped file is truncated or unreachable."
    if exit_code == -signal.SIGKILL and kills_are_counted:
        return "The kernel counted no kill for memory, so another process sent the signal."
    if exit_code == -signal.SIGKILL:
        return "The system sends SIGKILL when memory runs out, but so may another process."
    return ""
