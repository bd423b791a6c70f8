"""The loaders' totals, and how long the trainer waited for them and why."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sturdyloader.cli.reporting.reading import Figures, Process
from sturdyloader.events.records import Record

_TOLERABLE_WAIT = 0.1  # as for `stats()`
_CAUSES = ("short of CPU", "waiting on storage")
_MOST_OF_A_CLASS = 4  # loaders that are listed by name


@dataclass
class _Loader:
    last: Figures
    workers: float = 0
    waits: dict[str, float] = field(default_factory=dict)  # seconds, by verdict


def totals(processes: list[Process]) -> Record:
    last = [each for p in processes for each in {f.loader: f for f in p.figures}.values()]
    names = "batches", "restarts", "skipped", "inexact"
    return {name: int(sum(getattr(figures, name) for figures in last)) for name in names}


def describe(jobs: list[list[Process]]) -> Record:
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
            waits[verdict if verdict in _CAUSES else "waiting now and then"] += part
    if batches < 2:
        verdict = "too early to tell"
    elif not waited:
        verdict = "not measured"
    elif share < _TOLERABLE_WAIT:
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
    }
