"""What a process that does nothing is waiting for. Only Linux tells."""

import contextlib
import platform
from pathlib import Path

from sturdyloader.platform import IS_LINUX
from sturdyloader.platform.procinfo import descendants

_CALLS = {
    "x86_64": {"202": "futex", "72": "fcntl", "73": "flock"},
    "aarch64": {"98": "futex", "25": "fcntl", "32": "flock"},
    "ppc64le": {"221": "futex", "55": "fcntl", "143": "flock"},
}.get(platform.machine(), {})
_PRIVATE_WAITS = (0x80, 0x89)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, with FUTEX_PRIVATE_FLAG


def is_deadlocked(pid: int) -> bool:
    """Whether each of its threads waits, without a time limit, for another of them."""

    def waits_for_thread(call: list[str]) -> bool:
        if not call or _CALLS.get(call[0]) != "futex":
            return False
        return int(call[2], 16) & 0xFF in _PRIVATE_WAITS and int(call[4], 16) == 0

    calls = [text.split() for text in _of_threads(pid, "syscall")]
    return bool(calls) and all(map(waits_for_thread, calls))


def waits_for_storage_or_file_lock(pid: int) -> bool:
    """Whether it does, or a process that it has started."""
    for member in (pid, *descendants(pid)):
        states = [text.rpartition(") ")[2][:1] for text in _of_threads(member, "stat")]
        calls = {_CALLS.get(text.partition(" ")[0]) for text in _of_threads(member, "syscall")}
        if "D" in states or calls & {"fcntl", "flock"}:
            return True
    return False


def _of_threads(pid: int, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        paths = Path(f"/proc/{pid}/task").glob(f"*/{name}") if IS_LINUX else ()
        return [path.read_text(errors="replace") for path in paths]
    return []
