"""The sink that keeps the run log: a loader's events and figures, and how the process ended."""

import contextlib
import importlib.metadata
import os
import re
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path

import psutil

from sturdyloader.events import bus
from sturdyloader.events import types as events
from sturdyloader.events.log_lines import uncaught_error
from sturdyloader.events.records import (
    FORMAT,
    VERSION,
    LogFile,
    Record,
    seconds_between_figures,
)
from sturdyloader.platform import exiting
from sturdyloader.platform.cgroups import MemoryCgroup
from sturdyloader.platform.handles import on_fork
from sturdyloader.platform.job_memory import JobMemory
from sturdyloader.platform.procinfo import resident_memory
from sturdyloader.platform.ranks import ranks_on_node, this_process
from sturdyloader.platform.scheduling import usable_cpus
from sturdyloader.policy import Policy
from sturdyloader.stats import Stats
from sturdyloader.text import causes
from sturdyloader.transport.exceptions import NOTE_FILE

# Figures out of turn: how many in a burst, and how often in the long run.
_MOST_EXTRAS, _EXTRA_SECONDS = 200, 60.0
_ROUTINE = (events.WorkersStarted, events.StatsDue)


class ProcessLog:
    """All loaders of a process that log to one folder. It is written from the sinks' thread."""

    def __init__(self, folder: str, policy: Policy) -> None:
        me, self.began = this_process(), time.time()
        host, stamp = re.sub(r"[^\w.-]", "_", me.host), time.strftime("%Y%m%d-%H%M%S")
        header = {
            "event": "start",
            "time": self.began,
            "format": FORMAT,
            "version": VERSION,
            "release": importlib.metadata.version("sturdyloader"),
            "host": me.host,
            "pid": me.pid,
            "rank": me.rank,
            "cpus": usable_cpus(),
            "created": psutil.Process().create_time(),
            "program": os.path.basename(sys.argv[0]) if sys.argv else "",
        }
        name = f"sturdyloader_{stamp}_{host}_{me.pid}.jsonl"
        self.file = LogFile(Path(folder, name).absolute(), header)  # the program may change folder
        self.loaders: weakref.WeakSet[RunLog] = weakref.WeakSet()
        limit = policy.memory_limit if isinstance(policy.memory_limit, int) else None
        self._memory, self._ranks = JobMemory(limit, MemoryCgroup.find()), ranks_on_node()
        self._extras, self._extras_at = float(_MOST_EXTRAS), self.began
        exiting.watch_for_exception()
        exiting.call_at_exit(self._at_exit, priority=99)  # after the workers have stopped

    def memory(self, pids: list[int]) -> Record:
        room = self._memory.rooms(pids, self._ranks, precisely=True).soft
        used = {"memory": room.limit - room.free, "limit": room.limit, "limit_from": room.origin}
        return used | {"trainer_memory": resident_memory(os.getpid())}

    def allows_extra(self, now: float) -> bool:
        earned = max(now - self._extras_at, 0) / _EXTRA_SECONDS
        self._extras, self._extras_at = min(self._extras + earned, _MOST_EXTRAS), now
        is_allowed = self._extras >= 1
        self._extras -= is_allowed
        return is_allowed

    def _at_exit(self) -> None:
        error = exiting.ending_exception() or uncaught_error()
        if isinstance(error, SystemExit) and error.code:
            error = error.__context__ or error
        record: Record = {"event": "end", "time": time.time(), "how": "exited"}
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            how = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            text = causes.public_text(error)
            # In Python 3.10 notes are shown as frames, and they may name the user's data.
            frames = [*traceback.extract_tb(error.__traceback__)]
            frames = [each for each in frames if each.filename != NOTE_FILE][-12:]
            stack = "\n".join(f'File "{f.filename}", line {f.lineno}, in {f.name}' for f in frames)
            record |= {"how": how, "error": type(error).__name__, "text": text, "stack": stack}
            batches = [line for loader in list(self.loaders)[:4] for line in loader.last_batches()]
            record["last_batches"] = "\n".join(batches)
        bus.call(lambda: self._end(record))
        bus.flush_at_exit()

    def _end(self, record: Record) -> None:
        for loader in list(self.loaders):
            loader.write_figures(is_due=True)
        self.file.write(record | self.memory([]))


_logs: dict[str, ProcessLog] = {}  # by folder
on_fork(after_in_child=_logs.clear)


class RunLog:
    """One loader's part."""

    def __init__(
        self,
        folder: str,
        policy: Policy,
        name: str,
        stats: Callable[[], Stats | None],
        extras: Callable[[], Record | None] = dict,
    ) -> None:
        self._extras: Callable[[], Record] = lambda: extras() or {}
        self._told: Record = {}
        self.folder, self._name, self._stats = folder, name, stats
        self._owner = os.getpid()
        self._log = _logs.get(folder) or _logs.setdefault(folder, ProcessLog(folder, policy))
        self._log.loaders.add(self)
        self._due = 0.0
        self._last: Record = {}
        self._at_close: Stats | None = None
        self._has_closed = False
        self._pool_size = 0

    def wants(self, event: events.Event) -> bool:
        if isinstance(event, events.WorkersStarted):
            self._pool_size = event.workers
        if isinstance(event, _ROUTINE) or os.getpid() != self._owner:
            return False
        if isinstance(event, events.WorkersStopped):  # the loader may be gone before `write`
            self._at_close = self._stats()
        return True

    def write(self, event: events.Event) -> None:
        if isinstance(event, events.Heartbeat):
            self.write_figures(is_due=time.time() >= self._due)
        elif isinstance(event, events.WorkersStopped):
            # Many loaders have one epoch only, and their totals would be missing.
            is_first, self._has_closed = not self._has_closed, True
            self.write_figures(is_due=is_first or time.time() >= self._due, is_last=True)
        elif event.line():
            self._log.file.write(_record_of(event.without_data()) | self._place())

    def _place(self) -> Record:
        epoch = self._extras().get("epoch")
        return {"loader": self._name} | ({} if epoch is None else {"epoch": epoch})

    def write_figures(self, *, is_due: bool, is_last: bool = False) -> None:
        """Out of turn only for the end of an epoch, or if memory has changed much."""
        now = time.time()
        if (stats := self._stats() or self._at_close) is None:
            return
        memory = self._log.memory([worker.pid for worker in stats.workers])
        has_changed = abs(memory["memory"] - self._last.get("memory", 0)) > memory["limit"] / 25
        if not is_due and not ((is_last or has_changed) and self._log.allows_extra(now)):
            return
        self._due = now + seconds_between_figures(now - self._log.began)
        self._last = {
            "event": "figures",
            "time": round(now, 3),
            **self._place(),
            **self._news(stats, is_due=is_due),
            **{
                name: getattr(stats, name) for name in ("batches", "restarts", "skipped", "inexact")
            },
            "waited": round(stats.wait_time, 3),
            "wait_share": round(stats.wait_share, 3),
            "rate": float(f"{stats.batches_per_second:.4g}"),
            "verdict": stats.verdict,
            "workers": len(stats.workers),
            "pool_size": self._pool_size,
            "worker_memory": sum(worker.memory for worker in stats.workers),
            **memory,
        }
        self._log.file.write(self._last)

    def _news(self, stats: Stats, *, is_due: bool) -> Record:
        """The long parts are written only when they have changed."""
        transforms = [[t.name, t.file, t.line, round(t.share, 2)] for t in stats.transforms[:12]]
        parts: Record = {
            "remark": self._extras().get("remark"),
            "transforms": is_due and transforms,
        }
        parts |= {"remedy": stats.remedy}
        news = {key: part for key, part in parts.items() if part and part != self._told.get(key)}
        self._told |= news
        return news

    @property
    def path(self) -> str:
        return str(self._log.file.path)

    def last_batches(self) -> list[str]:
        with contextlib.suppress(Exception):  # an index may be any object
            return [f"{self._name}: {each}" for each in self._extras().get("last_batches", ())]
        return []


def _record_of(event: events.Event) -> Record:
    record = event.facts() | {"time": event.time, "text": event.line()}
    if event.process is not None and isinstance(event.process.name, int):
        record |= {"worker": event.process.name, "pid": event.process.pid}
    return record
