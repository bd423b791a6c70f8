"""What the system can tell about a process: its children, activity, size, threads and files."""

import contextlib
import mmap
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from sturdyloader.platform import IS_LINUX

if sys.platform != "win32":
    import resource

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
    if dirty := _proc(f"{pid}/smaps_rollup").partition("Private_Dirty:")[2]:
        return 1024 * int(dirty.split()[0])
    try:
        if sys.platform == "win32":
            return psutil.Process(pid).memory_info().private
        return psutil.Process(pid).memory_full_info().uss  # macOS tells only our own
    except _NO_ANSWER:
        return 0


def proportional_memory(pid: int) -> tuple[int, int]:
    """Return this process's part of what the kernel cannot drop, and how much is its alone.

    It is as slow as the above.
    """
    sizes = _sizes(f"{pid}/smaps_rollup")
    if "Pss" not in sizes:
        size = private_memory(pid) or resident_memory(pid)
        return size, size
    part = sizes["Pss_Anon"] + sizes["Pss_Shmem"] if "Pss_Anon" in sizes else sizes["Pss"]
    return part, min(sizes["Private_Dirty"], part)


def page_faults(pid: int) -> int:
    """Return how many the process has had. Where that is not known, as many as it has pages."""
    fields = _proc(f"{pid}/stat").rpartition(")")[2].split()
    return int(fields[7]) if fields else resident_memory(pid) // mmap.PAGESIZE


def unevictable_memory(pid: int) -> int:
    """Return the resident bytes that are not page cache, shared or not. It is quick."""
    sizes = _sizes(f"{pid}/status")
    return sizes["RssAnon"] + sizes["RssShmem"] if "RssAnon" in sizes else resident_memory(pid)


def allocated_memory(pid: int) -> int:
    """Return the resident bytes that are neither files nor shared memory. It is the quickest."""
    if pages := _proc(f"{pid}/statm").split():
        return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
    return private_memory(pid) if sys.platform == "win32" else resident_memory(pid)


def _sizes(name: str) -> dict[str, int]:
    return {key: 1024 * int(size) for key, size in _SIZE_LINE.findall(_proc(name))}


class OwnPeak:
    """How far this process has risen, where the system keeps track."""

    def __init__(self) -> None:
        self._resident = 0
        self.take()

    def take(self) -> int:
        """Return that, and begin again from the present size."""
        peak, rise = _sizes("self/status").get("VmHWM", 0), 0
        with contextlib.suppress(OSError):
            if peak:
                Path("/proc/self/clear_refs").write_text("5")
                rise = max(peak - self._resident, 0)
        self._resident = resident_memory(os.getpid())
        return rise


class OwnMemory:
    """This process's private memory, with a quick way to rule out that it has grown much."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.measure()

    def measure(self) -> int:
        self._reading = self._read()
        self._size = private_memory(self._process.pid)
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


class HiddenWork:
    """Time that a thread spends off the CPU although it is the CPU that it lacks."""

    def __init__(self) -> None:
        self._last = self._read()

    def since_last_time(self) -> tuple[float, float]:
        """Return the seconds that finished children computed, and that all queued for a core."""
        then, self._last = self._last, self._read()
        children, queued = self._last[0] - then[0], self._last[1] - then[1]
        # Their own queueing is not kept, so judge it by the crowd for the cores.
        if children and len(load := _proc("loadavg").split()) > 3:
            runnable = int(load[3].partition("/")[0])
            queued += children * (runnable - 1) / (os.cpu_count() or 1)
        return children, queued

    def _read(self) -> tuple[float, float]:
        times = _proc("thread-self/schedstat").split()
        return sum(os.times()[2:4]), int(times[1]) / 1e9 if len(times) > 1 else 0.0


def _proc(name: str) -> str:
    if IS_LINUX:
        with contextlib.suppress(OSError), open(f"/proc/{name}", "rb", 0) as file:
            return file.read(4096).decode(errors="replace")
    return ""


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
