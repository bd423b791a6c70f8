"""What a process that does nothing is waiting for. Only Linux tells."""

import contextlib
import enum
import platform
from pathlib import Path

from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.procinfo import descendants

_NUMBERS = {
    "x86_64": {"futex": "202", "lock": "72 73", "local": "34 35 61 128 130 230 247"},
    "aarch64": {"futex": "98", "lock": "25 32", "local": "95 101 115 133 137 260"},
}.get(platform.machine(), {})
"""System calls. Locks are fcntl and flock. The local ones wait for a time, a signal or a child."""

_CALLS = {number: kind for kind, numbers in _NUMBERS.items() for number in numbers.split()}
_PRIVATE_WAITS = (0x80, 0x89)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, with FUTEX_PRIVATE_FLAG


class Wait(enum.IntEnum):
    LOCAL = 0  # for a thread, a child, a signal or a time
    INPUT = 1  # from a socket or a pipe, or for something unknown
    STORAGE = 2  # or a file lock


def is_deadlocked(pid: int) -> bool:
    """Whether each of its threads waits, without a time limit, for another of them."""

    def waits_for_thread(call: list[str]) -> bool:
        if not call or _CALLS.get(call[0]) != "futex":
            return False
        return int(call[2], 16) & 0xFF in _PRIVATE_WAITS and int(call[4], 16) == 0

    calls = [text.split() for text in _of_threads(pid, "syscall")]
    return bool(calls) and all(map(waits_for_thread, calls))


def of_tree(pid: int) -> Wait:
    """Return the highest of any thread, in this process or in those that it has started."""
    members = pid, *descendants(pid)
    states = {
        text.rpartition(") ")[2][:1] for each in members for text in _of_threads(each, "stat")
    }
    numbers = [text.partition(" ")[0] for each in members for text in _of_threads(each, "syscall")]
    calls = set(map(_CALLS.get, numbers))
    if "D" in states or "lock" in calls:
        return Wait.STORAGE
    return Wait.LOCAL if calls and None not in calls else Wait.INPUT


def _of_threads(pid: int, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        paths = Path(f"/proc/{pid}/task").glob(f"*/{name}") if IS_LINUX else ()
        return [path.read_text(errors="replace") for path in paths]
    return []
