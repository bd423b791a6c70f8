"""The report as plain data, which `--json` writes. `docs/report.md` describes it."""

import os
from pathlib import Path

from sturdyloader.cli.reporting import advice, endings, incidents, series, waiting
from sturdyloader.cli.reporting.finding import HOW_TO_RECORD, NoLogs, find
from sturdyloader.cli.reporting.reading import Process, read
from sturdyloader.events.records import PATTERN, Record

FORMAT = "sturdyloader report"
VERSION = 1


def build(target: Path, now: float) -> Record:
    notes: list[str] = []
    files = find(target, notes)
    folders: dict[Path, list[Process]] = {}
    for process in read(files, notes):
        folders.setdefault(process.folder, []).append(process)
    if not folders:
        problem = [] if files else [f"{target} holds no run log ({PATTERN})."]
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
    jobs = endings.jobs_of(processes)
    described = [endings.describe(job, now) for job in jobs]
    figures = (each for process in processes for each in process.figures if each.limit)
    peak = max(figures, key=lambda each: each.memory / each.limit, default=None)
    run = {
        "name": str(folder.relative_to(target) if target in folder.parents else target),
        "path": os.path.abspath(folder),
        "how": described[-1]["how"],
        "jobs": described,
        "dropped_parts": sum(process.dropped_parts for process in processes),
        "totals": waiting.totals(processes),
        "deaths": incidents.deaths(processes),
        "left_out": incidents.left_out(jobs),
        "failed_tasks": incidents.failed_tasks(processes),
        "inexact": incidents.inexact(processes),
        "memory": {
            "peak": peak and endings.memory_of(peak),
            "actions": incidents.memory_actions(processes),
        },
        "warnings": incidents.warnings(processes),
        "waiting": waiting.describe(jobs),
    }
    return run | {"advice": advice.advise(run), "series": series.by_rank(jobs)}
