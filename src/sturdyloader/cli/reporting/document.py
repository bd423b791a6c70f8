"""The report as plain data, which `--json` writes. `docs/report.md` describes it.

It says which processes ran together and how each ended, and counts events that repeat.
"""

import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

import psutil

from sturdyloader.cli.reporting import advice, figures
from sturdyloader.cli.reporting.reading import (
    DEPTH,
    HOW_TO_RECORD,
    Figures,
    NoLogs,
    Process,
    find,
    read,
)
from sturdyloader.events.records import PATTERN, Record, seconds_between_figures

FORMAT = "sturdyloader report"
VERSION = 1


# A job is described by the first of these that is true of one of its processes.
_PRECEDENCE = [
    "running",
    "probably running",
    "failed",
    "unknown",
    "terminated",
    "interrupted",
    "exited",
]
_SILENCE = 120.0  # seconds, besides the time between figures, for pauses and unequal clocks


_SAMPLE = re.compile(r"while (?!replaying its stream)(?:returning the result of|\w+) (.+)", re.S)
_NUMBER = re.compile(r"\d+(\.\d+)?")


def build(target: Path, now: float) -> Record:
    notes: list[str] = []
    files = find(target, notes)
    folders: dict[Path, list[Process]] = {}
    for process in read(files, notes):
        folders.setdefault(process.folder, []).append(process)
    if not folders:
        missing = f"{target} holds no run log ({PATTERN}), down to {DEPTH} levels of subfolders."
        problem = [] if files else [missing]
        raise NoLogs(" ".join([*problem, *notes[:3], HOW_TO_RECORD]))
    return {
        "format": FORMAT,
        "version": VERSION,
        "time": now,
        "target": str(target),
        "notes": notes,
        "runs": [_run(folder, target, folders[folder], now) for folder in sorted(folders)],
    }


def _run(folder: Path, target: Path, processes: list[Process], now: float) -> Record:
    jobs = jobs_of(processes)
    described = [describe_job(job, now) for job in jobs]
    readings = (each for process in processes for each in process.figures if each.limit)
    peak = max(readings, key=lambda each: each.memory / each.limit, default=None)
    run = {
        "name": str(folder.relative_to(target) if target in folder.parents else target),
        "path": os.path.abspath(folder),
        "how": described[-1]["how"],
        "jobs": described,
        "dropped_parts": sum(process.dropped_parts for process in processes),
        "totals": figures.totals(processes),
        "deaths": deaths(processes),
        "left_out": left_out(jobs),
        "failed_tasks": failed_tasks(processes),
        "inexact": inexact(processes),
        "memory": {
            "peak": peak and memory_of(peak),
            "actions": memory_actions(processes),
        },
        "warnings": warnings(processes),
        "waiting": figures.waiting(jobs),
    }
    return run | {"advice": advice.advise(run), "series": figures.series(jobs)}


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


def describe_job(job: list[Process], now: float) -> Record:
    processes = sorted((_ending(each, now) for each in job), key=lambda each: each["last_time"])
    return {
        "how": min((each["how"] for each in processes), key=_PRECEDENCE.index),
        "began": job[0].began,
        "last_time": processes[-1]["last_time"],
        "processes": processes,
    }


def memory_of(reading: Figures) -> Record:
    sizes = {name: int(getattr(reading, name)) for name in ("memory", "limit", "trainer_memory")}
    sizes["worker_memory"] = int(reading.extras.get("worker_memory") or 0)
    return {"time": reading.time, **sizes, "limit_from": reading.limit_from}


def _ending(process: Process, now: float) -> Record:
    end = process.end or {}
    signal = process.signal["signal"] if process.signal and process.end is None else ""
    if signal:
        how = "terminated" if signal == "SIGTERM" else "unknown"
    elif process.end is None:
        how = _without_end(process, now)
    else:
        how = end["how"] if end["how"] in ("failed", "interrupted", "exited") else "unknown"
    return {
        **{key: process.header[key] for key in ("rank", "host", "pid", "program")},
        "how": how,
        "began": process.began,
        "last_time": process.last_time,
        **{key: end.get(key, "") for key in ("error", "text", "stack")},
        "signal": signal,
        "last_batches": end.get("last_batches", "").splitlines(),
        "epoch": max((each.extras.get("epoch") or 0 for each in process.figures), default=0)
        or None,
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


def events_of(processes: Iterable[Process], *kinds: str) -> list[Record]:
    events = [
        event | {"rank": process.rank, "host": process.header["host"]}
        for process in processes
        for event in process.events
        if event["event"] in kinds
    ]
    return sorted(events, key=lambda event: event["time"])


def deaths(processes: list[Process]) -> Record:
    events = events_of(processes, "death", "launcher_death")
    for event in events:
        match = _SAMPLE.fullmatch(event["activity"])
        event["sample"] = match and match[1]
        event["is_launcher"] = event["event"] == "launcher_death"
    keys = "time rank host loader epoch worker pid is_launcher cause activity sample hung"
    samples = Counter(event["sample"] for event in events if event["sample"])
    return {
        "all": [
            {key: event[key] for key in (*keys.split(), "out_of_memory", "is_final")}
            for event in events
        ],
        # The causes of hangs differ in their seconds.
        "causes": _grouped(
            events,
            lambda e: (e["is_launcher"], _NUMBER.sub("", e["cause"]) if e["hung"] else e["cause"]),
            "cause is_launcher hung out_of_memory stack explanation",
        ),
        "repeated_samples": [
            {"sample": sample, "count": count}
            for sample, count in samples.most_common()
            if count > 1
        ],
    }


def left_out(jobs: list[list[Process]]) -> list[Record]:
    """A sample has come back if it did so everywhere in the latest job that left it out."""
    events = []
    for job in jobs:
        latest = {
            (process, event["loader"], event["sample"]): event["event"]
            for process in job
            for event in process.events
            if event["event"] in ("left_out", "returned")
        }
        still_out = {sample for (_, _, sample), kind in latest.items() if kind == "left_out"}
        events += [
            event | {"came_back": event["sample"] not in still_out}
            for event in events_of(job, "left_out")
        ]
    groups = _grouped(events, lambda event: event["sample"], "sample cause loader came_back")
    return sorted(groups, key=lambda group: group["came_back"])


def failed_tasks(processes: list[Process]) -> list[Record]:
    events = events_of(processes, "task_failed")
    return _grouped(events, lambda event: event["sample"], "sample cause loader")


def inexact(processes: list[Process]) -> list[Record]:
    events = events_of(processes, "inexact")
    return _grouped(events, lambda event: event["consequence"], "cause consequence loader")


def memory_actions(processes: list[Process]) -> list[Record]:
    return _grouped(events_of(processes, "memory"), lambda event: event["action"], "action text")


def warnings(processes: list[Process]) -> list[Record]:
    def kind(event: Record) -> str:
        text = event["text"].partition("\n")[0]
        return _NUMBER.sub("", text.replace(event["host"], ""))

    return _grouped(events_of(processes, "warning"), kind, "text")


def _grouped(events: list[Record], key: Callable[[Record], Hashable], names: str) -> list[Record]:
    """Return the most frequent first, each with the `names` of its latest event."""
    groups: dict[Hashable, list[Record]] = {}
    for event in events:
        groups.setdefault(key(event), []).append(event)
    return [
        {
            "count": len(group),
            "first_time": group[0]["time"],
            "last_time": group[-1]["time"],
            "ranks": sorted({event["rank"] for event in group} - {None}),
            **{name: group[-1][name] for name in names.split()},
        }
        for group in sorted(groups.values(), key=len, reverse=True)
    ]
