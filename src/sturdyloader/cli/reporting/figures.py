"""What the logged figures say: totals, how long the trainer waited and why, and time series."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sturdyloader.cli.reporting.reading import Figures, Process
from sturdyloader.events.records import Record
from sturdyloader.events.waits import CAUSES, TOLERABLE

_MOST_OF_A_CLASS = 4  # loaders that are listed by name


_POINTS = 240  # of a rank, over all jobs
_SHORTEST_STEP = 2.0


@dataclass
class _Loader:
    last: Figures
    workers: float = 0
    waits: dict[str, float] = field(default_factory=dict)  # seconds, by verdict
    extras: Record = field(default_factory=dict)  # the latest of each
    remedies: dict[str, str] = field(default_factory=dict)  # by verdict


def totals(processes: list[Process]) -> Record:
    last = [each for p in processes for each in {f.loader: f for f in p.figures}.values()]
    names = "batches", "restarts", "skipped", "inexact"
    return {name: int(sum(getattr(figures, name) for figures in last)) for name in names}


def waiting(jobs: list[list[Process]]) -> Record:
    """Of the latest job that tells: earlier ones may have had other settings."""
    for number in reversed(range(len(jobs))):
        described = _of_job(jobs[number])
        if described["verdict"] not in ("too early to tell", "not measured"):
            return {"job": number} | described
    return {"job": len(jobs) - 1} | _of_job(jobs[-1])


def _of_job(job: list[Process]) -> Record:
    """The rank that waited most decides, as the others wait for it."""
    ranks = [_of_process(process) for process in job if process.figures]
    worst = max(ranks, key=lambda each: each["wait_share"], default=None)
    return {
        "verdict": worst["verdict"] if worst else "too early to tell",
        "processes": sorted(ranks, key=lambda each: -each["wait_share"]),
    }


def _of_process(process: Process) -> Record:
    loaders: dict[str, _Loader] = {}
    seconds = 0.0  # up to the last batch, as what a program does afterwards would hide the waiting
    for figures in process.figures:
        before = loaders[figures.loader].last.waited if figures.loader in loaders else 0.0
        loader = loaders.setdefault(figures.loader, _Loader(figures))
        waited = max(figures.waited - before, 0)
        # What the first figures after a dropped part add cannot be put down to their verdict.
        if before or not process.dropped_parts:
            loader.waits[figures.verdict] = loader.waits.get(figures.verdict, 0) + waited
        if figures.waited and (waited or figures.batches > loader.last.batches):
            seconds = figures.time - process.began
        loader.extras |= figures.extras
        if "remedy" in figures.extras:
            loader.remedies[figures.verdict] = figures.extras["remedy"]
        loader.last, loader.workers = figures, max(loader.workers, figures.workers)
    rows = [_row(name, group, seconds) for name, group in _listed(loaders)]
    rows.sort(key=lambda row: -row["waited"])
    whole = _row("", list(loaders.values()), seconds)
    return {
        **{key: process.header[key] for key in ("rank", "host", "pid", "program", "cpus")},
        **{key: whole[key] for key in ("verdict", "waited", "wait_share")},
        "seconds": seconds,
        "loaders": rows,
    }


def _listed(loaders: dict[str, _Loader]) -> Iterator[tuple[str, list[_Loader]]]:
    """Of a class with many loaders, those that delivered little are counted together."""
    classes: dict[str, list[_Loader]] = {}
    for name, loader in loaders.items():
        classes.setdefault(re.sub(r" \d+$", "", name), []).append(loader)
    for name, group in classes.items():
        is_few = len(group) <= _MOST_OF_A_CLASS
        least = sum(each.last.batches for each in group) / (_MOST_OF_A_CLASS + 1)
        small = []
        for loader in group:
            if is_few or loader.last.batches > least:
                yield loader.last.loader, [loader]
            else:
                small.append(loader)
        if small:
            yield name, small


def _row(name: str, group: list[_Loader], seconds: float) -> Record:
    waited, batches = (sum(getattr(x.last, key) for x in group) for key in ("waited", "batches"))
    share = min(waited / seconds, 1.0) if seconds > 0 else 0.0
    waits: dict[str, float] = defaultdict(float)
    for loader in group:
        for verdict, part in loader.waits.items():
            waits[verdict if verdict in CAUSES else "waiting now and then"] += part
    if batches < 2:
        verdict = "too early to tell"
    elif not waited:
        verdict = "not measured"
    elif share < TOLERABLE:
        verdict = "keeping up"
    else:
        verdict = max(waits, key=waits.__getitem__, default="waiting now and then")
    return {
        "loader": name,
        "count": len(group),
        "batches": int(batches),
        "workers": int(max(each.workers for each in group)),
        "waited": round(waited, 3),
        "wait_share": round(share, 4),
        "verdict": verdict,
        "epoch": group[-1].extras.get("epoch"),
        "remark": group[-1].extras.get("remark", ""),
        "remedy": group[-1].remedies.get(verdict, ""),
        "transforms": group[-1].extras.get("transforms", []),
    }


def series(jobs: list[list[Process]]) -> list[Record]:
    spans = [(job[0].began, max(process.last_time for process in job)) for job in jobs]
    step = max(sum(end - start for start, end in spans) / _POINTS, _SHORTEST_STEP)
    ranks: dict[int | None, list[Record]] = {}
    for number, job in enumerate(jobs):
        for rank in {process.rank for process in job}:
            processes = [process for process in job if process.rank == rank]
            ranks.setdefault(rank, []).append({"job": number} | _of_rank(processes, step))
    order = sorted(ranks, key=lambda rank: -1 if rank is None else rank)
    return [{"rank": rank, "jobs": ranks[rank]} for rank in order]


class _Steps:
    def __init__(self, start: float, end: float, step: float) -> None:
        self.start, self.count = start, min(max(round((end - start) / step), 1), _POINTS)
        self.width = max(end - start, 0.001) / self.count

    def index(self, time: float) -> int:
        return min(max(int((time - self.start) / self.width), 0), self.count - 1)

    def middle(self, index: int) -> float:
        return round(self.start + (index + 0.5) * self.width, 3)

    def spread(self, sums: list[float], amount: float, since: float, until: float) -> None:
        first, last = self.index(since), self.index(until)
        if first == last:
            sums[last] += amount
            return
        for index in range(first, last + 1):
            left = self.start + index * self.width
            sums[index] += (
                amount * (min(until, left + self.width) - max(since, left)) / (until - since)
            )


def _of_rank(processes: list[Process], step: float) -> Record:
    """Differences of the totals are used, as the logged rates stand still during a stall."""
    start = min(_first_kept(process) for process in processes)
    steps = _Steps(start, max(process.last_time for process in processes), step)
    batches, waited = [0.0] * steps.count, [0.0] * steps.count
    fullest: dict[int, Figures] = {}
    marks: Counter[tuple[int, str]] = Counter()
    times: dict[tuple[int, str], float] = {}
    for process in processes:
        previous: dict[str, Figures] = {}
        for now in process.figures:
            index = steps.index(now.time)
            if index not in fullest or now.memory >= fullest[index].memory:
                fullest[index] = now
            before, previous[now.loader] = previous.get(now.loader), now
            if before is None:
                if process.dropped_parts:
                    continue
                before = now._replace(batches=0, waited=0)
            steps.spread(batches, max(now.batches - before.batches, 0), before.time, now.time)
            wait = max(now.waited - before.waited, 0)  # a long one is counted when it ends
            steps.spread(waited, wait, min(before.time, now.time - wait), now.time)
        for event in process.events:
            key = steps.index(event["time"]), event["event"]
            marks[key] += 1
            times.setdefault(key, event["time"])
    return {
        "pace": [
            {
                "time": steps.middle(index),
                "rate": round(batches[index] / steps.width, 3),
                "wait_share": round(min(waited[index] / steps.width, 1), 3),
            }
            for index in range(steps.count)
        ],
        "memory": [
            {key: getattr(figures, key) for key in ("time", "memory", "trainer_memory", "limit")}
            for _, figures in sorted(fullest.items())
        ],
        "incidents": [
            {"time": times[key], "event": key[1], "count": count}
            for key, count in sorted(marks.items())
        ],
    }


def _first_kept(process: Process) -> float:
    if not process.dropped_parts:
        return process.began
    times = [each.time for each in process.figures] + [each["time"] for each in process.events]
    # Lines that are dated before the start come from a clock that was set back.
    return min((time for time in times if time >= process.began), default=process.began)
