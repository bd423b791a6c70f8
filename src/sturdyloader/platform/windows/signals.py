"""Windows has console events in place of signals, and says with an exit code how a process died."""

import contextlib
import signal
from collections.abc import Callable, Sequence

from sturdyloader.platform.handles import Handle
from sturdyloader.platform.windows import api
from sturdyloader.platform.windows.memory import PAGING_FILE_ADVICE

# Only `ProcessTree.send_signal` knows these.
KILL = 9
TERMINATE = 15
CONTINUE = 18

KILLED = 1  # the exit code after `KILL`

_NO_CRASH_DIALOGS = 0x0001 | 0x0002
_OUT_OF_MEMORY = {0xC0000017: "out of memory", 0xC000012D: "paging file too small"}
_IN_PAGE_ERROR = 0xC0000006
_CRASHES = {
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    _IN_PAGE_ERROR: "in-page error",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "DLL not found",
    0xC000013A: "Ctrl-C",
    0xC0000142: "DLL initialisation failed",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack buffer overrun",
    0xE06D7363: "unhandled C++ exception",
    **_OUT_OF_MEMORY,
}

group_signals_blocked = contextlib.nullcontext


class Witness:
    """Not needed here: console events are for all, and `raise` is for one."""

    handles: Sequence[Handle] = ()

    def close(self) -> None:
        pass


def take_back_after_imports() -> None:
    signal.signal(signal.SIGBREAK, lambda *_: None)


def set_up_worker(witness: Sequence[Handle] = ()) -> None:
    """Leave Ctrl-C and Ctrl-Break to the trainer, and crash without waiting for a click."""
    # Not a Python handler: native libraries install their own, and Intel's ends the process.
    try:
        api.SetConsoleCtrlHandler(None, True)
    except OSError:
        outlive_console_events()
    take_back_after_imports()
    api.SetErrorMode(api.GetErrorMode() | _NO_CRASH_DIALOGS)


def outlive_console_events() -> None:
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)


def signal_name(exit_code: int | None) -> str | None:
    """Return the kind of crash that an exit code stands for, if any."""
    if exit_code is None or exit_code < 0x80000000:
        return None
    return _CRASHES.get(exit_code, f"status {exit_code:#010x}")


def explain_ending(
    exit_code: int | None, *, starting: bool, kills_are_counted: bool = False
) -> str:
    """Return what is known about a death, if anything."""
    if exit_code in _OUT_OF_MEMORY:
        return PAGING_FILE_ADVICE
    if exit_code == _IN_PAGE_ERROR:
        return "An in-page error usually means that a memory-mapped file is unreachable."
    if starting:  # it may have died importing torch, where no code of ours could catch the error
        return f"If it printed WinError 1455, the paging file is too small. {PAGING_FILE_ADVICE}"
    return ""


def report_sigterm_handlers(report: Callable[[bool], None]) -> None:
    """Windows ends a process without running any."""
