"""What the system can tell about a process: its children, activity, size and what it waits for."""

import contextlib
import enum
import io
import mmap
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from sturdyloader.platform import IS_LINUX

if sys.platform != "win32":
    import resource

_CALL_NUMBERS = {
    "x86_64": {"futex": "202", "lock": "72 73", "local": "34 35 61 128 130 230 247"},
    "aarch64": {"futex": "98", "lock": "25 32", "local": "95 101 115 133 137 260"},
}.get(platform.machine(), {})
"""System calls. Locks are fcntl and flock. The local ones wait for a time, a signal or a child."""

_CALLS = {number: kind for kind, numbers in _CALL_NUMBERS.items() for number in numbers.split()}
_PRIVATE_WAITS = (0x80, 0x89)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, with FUTEX_PRIVATE_FLAG


_NO_ANSWER = (psutil.Error, OSError)  # the second if no descriptor is free to ask with
_SIZE_LINE = re.compile(r"^(\w+):\s+(\d+) kB", re.MULTILINE)


def children(pid: int) -> list[int]:
    """List the direct children of `pid`, without scanning every process where possible."""
    with contextlib.suppress(OSError):
        if IS_LINUX and (lists := list(Path(f"/proc/{pid}/task").glob("*/children"))):
            return [int(child) for path in lists for child in path.read_text().split()]
    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except _NO_ANSWER:
        return []


def descendants(pid: int) -> list[int]:
    return [found for child in children(pid) for found in (child, *descendants(child))]


def parent(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except _NO_ANSWER:
        return None


def has_terminal(pid: int) -> bool:
    """Whether it has a controlling terminal. Only Linux tells."""
    fields = stat_fields(read_proc(f"{pid}/stat"))
    return bool(fields) and fields[4] != "0"


class Activity(NamedTuple):
    """Running totals for a process and everything it started."""

    cpu_seconds: float
    io_bytes: int
    memory: int
    stopped: bool
    debugged: bool
    wakeups: int = 0  # of the main threads


def activity(pid: int) -> Activity | None:
    """Return None if the system will not say."""
    try:
        status = psutil.Process(pid).status()
    except _NO_ANSWER:
        return None
    cpu_seconds, io_bytes, memory, wakeups = 0.0, 0, 0, 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(*_NO_ANSWER, AttributeError, ValueError):
            process = psutil.Process(member)
            cpu_seconds += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
            wakeups += process.num_ctx_switches().voluntary if IS_LINUX else 0
            io_bytes += sum(process.io_counters()[2:])
    stopped, debugged = status == psutil.STATUS_STOPPED, status == psutil.STATUS_TRACING_STOP
    return Activity(cpu_seconds, io_bytes, memory, stopped, debugged, wakeups)


def resident_memory(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except _NO_ANSWER:
        return 0


def private_memory(pid: int) -> int:
    """Return the bytes that only this process holds. It takes about 10 ms for each GiB."""
    # Clean pages of mapped files are left out, as the kernel can drop them.
    if "Private_Dirty" in (sizes := _sizes(f"{pid}/smaps_rollup")):
        return min(sizes["Private_Dirty"], sizes.get("Pss_Anon", sys.maxsize))
    try:
        if sys.platform == "win32":
            return psutil.Process(pid).memory_info().private
        return psutil.Process(pid).memory_full_info().uss  # macOS tells only our own
    except _NO_ANSWER:
        return 0


class Proportions(NamedTuple):
    """Of the memory that the kernel cannot drop, all from one look at a process's pages."""

    part: int  # with each shared page divided between those that have it
    own: int  # what no other process has
    allocated: int  # neither files nor shared memory


def proportional_memory(pid: int) -> Proportions:
    """It is as slow as `private_memory`."""
    sizes = _sizes(f"{pid}/smaps_rollup")
    if "Pss" not in sizes:
        size = private_memory(pid) or resident_memory(pid)
        resident, mapped = unevictable_memory(pid)
        return Proportions(size, size, resident - mapped)
    part = sizes["Pss_Anon"] + sizes["Pss_Shmem"] if "Pss_Anon" in sizes else sizes["Pss"]
    return Proportions(part, min(sizes["Private_Dirty"], part), sizes["Anonymous"])


def page_faults(pid: int) -> int:
    """Return how many the process has had. Where that is not known, as many as it has pages."""
    fields = stat_fields(read_proc(f"{pid}/stat"))
    return int(fields[7]) if fields else resident_memory(pid) // mmap.PAGESIZE


def unevictable_memory(pid: int) -> tuple[int, int]:
    """Return the resident bytes that are not page cache, and the shared memory among them."""
    if "RssAnon" not in (sizes := _sizes(f"{pid}/status")):
        return resident_memory(pid), 0
    return sizes["RssAnon"] + sizes["RssShmem"], sizes["RssShmem"]


def allocated_memory(pid: int) -> int:
    """Return the resident bytes that are neither files nor shared memory. It is the quickest."""
    if pages := read_proc(f"{pid}/statm").split():
        return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
    return private_memory(pid) if sys.platform == "win32" else resident_memory(pid)


def _sizes(name: str) -> dict[str, int]:
    return {key: 1024 * int(size) for key, size in _SIZE_LINE.findall(read_proc(name))}


class OwnMemory:
    """This process's private memory, with a quick way to rule out that it has grown much."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.measure()

    def measure(self) -> int:
        self._reading = self._read()
        self._size = private_memory(self._process.pid)
        return self._size

    def measure_exactly(self) -> int:
        """Slower, but without a mapped file's pages that have yet to be written back."""
        with contextlib.suppress(OSError):
            text = Path("/proc/self/smaps").read_text(errors="replace") if IS_LINUX else ""
            dirty, anonymous = (
                map(int, re.findall(rf"^{name}: +(\d+)", text, re.MULTILINE))
                for name in ("Private_Dirty", "Anonymous")
            )
            self._size = 1024 * sum(map(min, dirty, anonymous)) or self._size
        return self._size

    def upper_bound(self) -> int:
        # Copying a shared page shows only as a fault, and a huge page hardly shows as one.
        return self._size + sum(
            max(a - b, 0) for a, b in zip(self._read(), self._reading, strict=True)
        )

    def _read(self) -> tuple[int, int]:
        memory = self._process.memory_info()
        if sys.platform == "win32":
            reading = 0, memory.private
        else:
            reading = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE, memory.rss
        return reading


def read_proc(name: str) -> str:
    """Return the start of a file in /proc, or "" if it cannot be read."""
    if IS_LINUX:
        with contextlib.suppress(OSError), io.FileIO(f"/proc/{name}") as file:
            return file.read(4096).decode(errors="replace")
    return ""


class Wait(enum.IntEnum):
    LOCAL = 0  # for a thread, a child, a signal or a time
    INPUT = 1  # from a socket or a pipe, or for something unknown
    STORAGE = 2  # or a file lock
    CPU = 3  # a main thread has been woken, and runs or queues for a core


def is_deadlocked(pid: int) -> bool:
    """Whether each of its threads waits, without a time limit, for another of them."""

    def waits_for_thread(call: list[str]) -> bool:
        if not call or _CALLS.get(call[0]) != "futex":
            return False
        return int(call[2], 16) & 0xFF in _PRIVATE_WAITS and int(call[4], 16) == 0

    calls = [text.split() for text in _of_threads(pid, "syscall")]
    return bool(calls) and all(map(waits_for_thread, calls))


def hangs_in_openmp(pid: int) -> bool:
    """Whether it waits for ever in GNU's OpenMP, for threads that a fork has left behind."""
    if not is_deadlocked(pid):
        return False
    with contextlib.suppress(OSError, ValueError, IndexError):
        place = int(read_proc(f"{pid}/syscall").split()[-1], 16)
        for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= place < end:
                return "libgomp" in line
    return False


def wait_of_tree(pid: int) -> Wait:
    """Return the highest `Wait` of any thread, in this process or in those that it has started.

    Only Linux tells. Elsewhere it is `INPUT`.
    """
    members = pid, *descendants(pid)
    if any(_state(read_proc(f"{each}/stat")) == "R" for each in members):
        return Wait.CPU
    states = {_state(text) for each in members for text in _of_threads(each, "stat")}
    numbers = [text.partition(" ")[0] for each in members for text in _of_threads(each, "syscall")]
    calls = set(map(_CALLS.get, numbers))
    if "D" in states or "lock" in calls:
        return Wait.STORAGE
    return Wait.LOCAL if calls and None not in calls else Wait.INPUT


def _state(stat: str) -> str:
    return next(iter(stat_fields(stat)), "")


def stat_fields(stat: str) -> list[str]:
    """Those after the name, which may itself hold spaces and brackets."""
    return stat.rpartition(")")[2].split()


def _of_threads(pid: int, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        paths = Path(f"/proc/{pid}/task").glob(f"*/{name}") if IS_LINUX else ()
        return [path.read_text(errors="replace") for path in paths]
    return []
