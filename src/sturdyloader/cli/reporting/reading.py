"""Finding the log files, and reading what each process recorded.

Every value is checked here, so the other modules can trust what they get.
"""

import fnmatch
import json
import math
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sturdyloader.events.records import FORMAT, PATTERN, VERSION, Record
from sturdyloader.text.units import counted

DEPTH = 3
"""Levels of subfolders. From the root of nnU-Net's results they are data set, model and fold."""

HOW_TO_RECORD = (
    "A run writes one with `sturdyloader run --log-dir FOLDER` or Policy(log_dir=FOLDER). "
    "nnU-Net's is in the results folder of the fold."
)


_LATEST_TIME = 2**34  # later ones cannot be shown as dates everywhere


class NoLogs(Exception):
    """There is nothing to report on."""


def find(target: Path, notes: list[str]) -> list[Path]:
    """Search `target` and its subfolders. Add to `notes` what could not be searched."""
    try:
        if target.is_file():
            return _with_other_part(target)
        files, folders = _list(target)
    except OSError as error:
        raise NoLogs(
            f"cannot read {target} ({error.strerror}). Give the folder of a run log. "
            + HOW_TO_RECORD
        ) from None
    seen = {os.path.realpath(target)}  # links may lead to a folder twice
    for _ in range(DEPTH):
        level, folders = sorted(folders), []
        for folder in level:
            if (real := os.path.realpath(folder)) in seen or not os.path.isdir(real):
                continue
            seen.add(real)
            try:
                logs, subfolders = _list(folder)
            except OSError as error:
                notes.append(f"{folder} cannot be searched ({error.strerror}).")
            else:
                files += logs
                folders += subfolders
    return sorted(files)


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return its logs, and the entries that may be folders."""
    logs, others = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if fnmatch.fnmatch(entry.name, PATTERN):
                logs.append(Path(entry.path))
            elif not entry.name.startswith(".") and not entry.is_file(follow_symlinks=False):
                others.append(Path(entry.path))
    return logs, others


def _with_other_part(file: Path) -> list[Path]:
    stem = file.name.removesuffix(".jsonl").removesuffix(".earlier")
    parts = (file.with_name(stem + ending) for ending in (".earlier.jsonl", ".jsonl"))
    return sorted({file, *filter(Path.is_file, parts)})


class Figures(NamedTuple):
    loader: str
    verdict: str
    limit_from: str
    time: float
    batches: float
    restarts: float
    skipped: float
    inexact: float
    waited: float
    workers: float
    memory: float
    limit: float
    trainer_memory: float
    extras: Record  # what not every line has


_texts_of = operator.itemgetter(*Figures._fields[:3])
_numbers_of = operator.itemgetter(*Figures._fields[3:-1])
_EXTRAS: dict[str, type] = {"epoch": int, "remark": str, "remedy": str, "worker_memory": float}

# The keys of each event. One that is absent becomes None, or for a text "".
_COMMON: dict[str, type] = {"loader": str, "text": str, "worker": int, "pid": int, "epoch": int}
_DEATH: dict[str, type] = _COMMON | {"cause": str, "hung": bool, "is_final": bool}
_DEATH |= {"activity": str, "stack": str, "explanation": str, "out_of_memory": bool}
_SAMPLE: dict[str, type] = _COMMON | {"sample": str, "cause": str}
_KEYS: dict[str, dict[str, type]] = {
    "start": dict.fromkeys(("format", "host", "program"), str)
    | dict.fromkeys(("version", "pid", "rank", "cpus", "part"), int)
    | {"created": float},
    "death": _DEATH,
    "launcher_death": _DEATH,
    "left_out": _SAMPLE,
    "task_failed": _SAMPLE,
    "returned": _SAMPLE,
    "inexact": _COMMON | {"cause": str, "consequence": str},
    "memory": _COMMON | {"action": str},
    "warning": _COMMON,
    "end": dict.fromkeys(("how", "error", "text", "stack", "last_batches"), str),
    "signal": {"signal": str},
}


@dataclass(eq=False)
class Process:
    """`header` is its `start` line. `events` are all but that, `figures` and `end`."""

    folder: Path
    header: Record
    parts: set[int] = field(default_factory=set)
    figures: list[Figures] = field(default_factory=list)
    events: list[Record] = field(default_factory=list)
    end: Record | None = None
    signal: Record | None = None  # that ended it, as its launcher saw

    @property
    def rank(self) -> int | None:
        rank: int | None = self.header["rank"]
        return rank

    @property
    def began(self) -> float:
        return float(self.header["time"])

    @property
    def last_time(self) -> float:
        records = [self.header, *self.events[-1:], *filter(None, [self.end, self.signal])]
        times = [each["time"] for each in records] + [each.time for each in self.figures[-1:]]
        return float(max(times))

    @property
    def dropped_parts(self) -> int:
        return max(self.parts) + 1 - len(self.parts)


def read(files: Iterable[Path], notes: list[str]) -> list[Process]:
    """Return the processes in the order of their start. Add to `notes` what was passed over."""
    processes: dict[object, Process] = {}
    for path in files:
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as lines:
                notes += _read_file(path, lines, processes)
        except OSError as error:
            notes.append(f"{path} cannot be read ({error.strerror}).")
    for process in processes.values():
        process.figures.sort(key=operator.attrgetter("time"))
        process.events.sort(key=operator.itemgetter("time"))
    if (
        version := max((p.header["version"] or 0 for p in processes.values()), default=0)
    ) > VERSION:
        notes.insert(
            0,
            f"The log has format version {version}, and this release knows version {VERSION}, so "
            "the report may be incomplete. Upgrade sturdyloader.",
        )
    return sorted(processes.values(), key=lambda process: process.began)


def _read_file(path: Path, lines: Iterable[str], processes: dict[object, Process]) -> list[str]:
    notes, process, unreadable = [], None, []
    for number, line in enumerate(lines, 1):
        try:
            record = _parse(line)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            # The last line may be half written just now.
            if line.strip() and line.endswith("\n"):
                unreadable.append(number)
            elif line.strip() and process is not None:
                notes.append(f"The last line of {path} is incomplete, and was passed over.")
            continue
        if record is None:
            continue
        if isinstance(record, dict) and record["event"] == "start":
            process = _process_of(path, record, processes)
            continue
        if process is None:
            time = record.time if isinstance(record, Figures) else record["time"]
            header = _checked({"event": "start", "time": time})
            process = _process_of(path, header, processes)
            notes.append(f"{path} lacks its first line, so its host and rank are unknown.")
        if isinstance(record, Figures):
            process.figures.append(record)
        elif record["event"] == "end":
            process.end = record
        elif record["event"] == "signal":
            process.signal = record
        else:
            process.events.append(record)
    if process is None:
        return [f"{path} is {'not a run log' if path.stat().st_size else 'empty'}."]
    if unreadable:
        count = counted(len(unreadable), "line")
        notes.append(f"{count} of {path} could not be read, from line {unreadable[0]} on.")
    return notes


def _process_of(path: Path, header: Record, processes: dict[object, Process]) -> Process:
    key = header["host"], header["pid"], header["time"]
    process = processes.setdefault(key, Process(path.parent, header))
    part = max(header["part"] or 0, 0)
    if part in process.parts:  # a copy, whose lines must not count twice
        return Process(path.parent, header)
    process.parts.add(part)
    return process


def _parse(line: str) -> Figures | Record | None:
    """Return None for an event of a later release, and raise for a foreign line."""
    record = json.loads(line)
    if not 0 < record["time"] < _LATEST_TIME:
        raise ValueError("no time")
    if record["event"] == "figures":
        # In short epochs the workers have often gone by the time of the figures.
        record["workers"] = record.get("pool_size") or record["workers"]
        numbers = tuple(map(float, _numbers_of(record)))
        if not (sum(numbers) < 2**70 and min(numbers) >= 0):
            raise ValueError("no quantity")
        extras = {key: _value(record[key], kind) for key, kind in _EXTRAS.items() if key in record}
        if "transforms" in record:
            extras["transforms"] = [
                {
                    "name": str(name),
                    "file": str(file),
                    "line": int(line),
                    "share": min(max(_value(share, float), 0), 1),
                }
                for name, file, line, share in record["transforms"]
            ]
        return Figures._make((*map(str, _texts_of(record)), *numbers, extras))
    if record["event"] == "start" and record["format"] != FORMAT:
        raise ValueError("another program's")
    return _checked(record) if record["event"] in _KEYS else None


def _checked(record: Record) -> Record:
    checked = {"event": record["event"], "time": record["time"]}
    for key, kind in _KEYS[record["event"]].items():
        checked[key] = _value(record.get(key), kind)
    return checked


def _value(value: Any, kind: type) -> Any:
    if value is None:
        return "" if kind is str else None
    if kind is float and not math.isfinite(value):
        raise ValueError("no quantity")
    return kind(value)
