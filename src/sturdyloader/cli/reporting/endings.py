"""Which processes were started together, and how each ended."""

import socket

import psutil

from sturdyloader.cli.reporting.reading import Figures, Process
from sturdyloader.events.records import Record, seconds_between_figures

# A job is described by the first of these that is true of one of its processes.
_PRECEDENCE = ["running", "probably running", "failed", "unknown", "interrupted", "exited"]
_SILENCE = 120.0  # seconds, besides the time between figures, for pauses and unequal clocks


def jobs_of(processes: list[Process]) -> list[list[Process]]:
    """Split a folder's processes, given in the order of their start, at each restart."""
    jobs: list[list[Process]] = []
    last_times: dict[int | None, float] = {}  # by rank, in the present job
    for process in processes:
        created = process.header["created"] or process.began
        follows_its_rank = last_times.get(process.rank, process.began) < process.began
        if not jobs or follows_its_rank or created > max(last_times.values()):
            jobs.append([])
            last_times = {}
        jobs[-1].append(process)
        last_times[process.rank] = max(last_times.get(process.rank, 0), process.last_time)
    return jobs


def describe(job: list[Process], now: float) -> Record:
    processes = sorted((_ending(each, now) for each in job), key=lambda each: each["last_time"])
    return {
        "how": min((each["how"] for each in processes), key=_PRECEDENCE.index),
        "began": job[0].began,
        "last_time": processes[-1]["last_time"],
        "processes": processes,
    }


def memory_of(figures: Figures) -> Record:
    sizes = {name: int(getattr(figures, name)) for name in ("memory", "limit", "trainer_memory")}
    return {"time": figures.time, **sizes, "limit_from": figures.limit_from}


def _ending(process: Process, now: float) -> Record:
    end = process.end or {}
    if process.end is None:
        how = _without_end(process, now)
    else:
        how = end["how"] if end["how"] in ("failed", "interrupted", "exited") else "unknown"
    return {
        **{key: process.header[key] for key in ("rank", "host", "pid", "program")},
        "how": how,
        "began": process.began,
        "last_time": process.last_time,
        **{key: end.get(key, "") for key in ("error", "text", "stack")},
        "last_memory": memory_of(process.figures[-1]) if process.figures else None,
    }


def _without_end(process: Process, now: float) -> str:
    header = process.header
    if header["host"] == socket.gethostname() and header["pid"] and header["created"]:
        return "running" if _exists(header["pid"], header["created"]) else "unknown"
    pause = 2 * seconds_between_figures(process.last_time - process.began) + _SILENCE
    return "probably running" if now - process.last_time < pause else "unknown"


def _exists(pid: int, created: float) -> bool:
    try:
        found = psutil.Process(pid)
        # Pids are used again. The time of creation moves a little when the clock is set.
        return abs(found.create_time() - created) < 5 and found.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False
