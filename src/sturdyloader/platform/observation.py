"""What the system can tell about a process: its activity, size, threads and files."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from sturdyloader.platform.lifetime import descendants


class Activity(NamedTuple):
    """Running totals for a process and everything it started."""

    cpu_seconds: float
    io_bytes: int
    memory: int
    stopped: bool
    debugged: bool


def activity(pid: int) -> Activity | None:
    """Return None if the system will not say."""
    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return None
    cpu_seconds, io_bytes, memory = 0.0, 0, 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):
            process = psutil.Process(member)
            cpu_seconds += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
            io_bytes += sum(process.io_counters()[2:])
    stopped, debugged = status == psutil.STATUS_STOPPED, status == psutil.STATUS_TRACING_STOP
    return Activity(cpu_seconds, io_bytes, memory, stopped, debugged)


def resident_memory(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def named_threads() -> list[str]:
    """List this process's native threads that a library has given a name of their own."""
    names = {}
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names[path.parent.name] = path.read_text(errors="replace").strip()
    own = names.get(str(os.getpid()))
    return [name for name in names.values() if name != own]


def files_open_for_reading() -> set[str]:
    """List the regular files whose read position a fork would share."""
    try:
        files = psutil.Process().open_files()
    except psutil.Error:
        return set()
    return {
        file.path
        for file in files
        if file.fd > 2
        and getattr(file, "mode", "r") not in ("w", "a")
        and not file.path.startswith("/dev/shm/")  # shared tensors and values are only mapped
    }
