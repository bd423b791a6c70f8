"""A run's events, with those that repeat counted together."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from sturdyloader.cli.reporting.reading import Process
from sturdyloader.events.records import Record

_SAMPLE = re.compile(r"while (?!replaying its stream)(?:returning the result of|\w+) (.+)", re.S)
_NUMBER = re.compile(r"\d+(\.\d+)?")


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
    keys = "time rank host loader worker pid is_launcher cause activity sample hung out_of_memory"
    samples = Counter(event["sample"] for event in events if event["sample"])
    return {
        "all": [{key: event[key] for key in (*keys.split(), "is_final")} for event in events],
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
