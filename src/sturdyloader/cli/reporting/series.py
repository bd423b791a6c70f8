"""Throughput, waiting and memory over time, in a bounded number of points for each rank."""

from collections import Counter

from sturdyloader.cli.reporting.reading import Figures, Process
from sturdyloader.events.records import Record

_POINTS = 240  # of a rank, over all jobs
_SHORTEST_STEP = 2.0


def by_rank(jobs: list[list[Process]]) -> list[Record]:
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
