"""Where the page's lines, labels and marks go, in per cent of a plot's width and height."""

import math
from collections import Counter
from collections.abc import Callable

from sturdyloader.cli.reporting.sections import moment, ranks_text
from sturdyloader.events.records import Record
from sturdyloader.text.units import GIB, MIB

_TICKS = (0, 25, 50, 75, 100)
_MARK_WIDTH = 1.5  # incidents of a kind that are closer than this share a mark
_KINDS = {
    "death": "death",
    "launcher_death": "death",
    "left_out": "left out",
    "task_failed": "left out",
    "returned": "came back",
    "inexact": "inexact",
    "memory": "memory",
    "warning": "warning",
}


class _Axis:
    """The jobs side by side. The time between them would often leave no room for them."""

    def __init__(self, jobs: list[Record]) -> None:
        self._spans = [(job["began"], max(job["last_time"] - job["began"], 0.001)) for job in jobs]
        self._offsets = [0.0]
        for _, length in self._spans:
            self._offsets.append(self._offsets[-1] + length)
        self.length = self._offsets.pop()

    def place(self, job: int, time: float) -> float:
        began, length = self._spans[job]
        return round(
            100 * (self._offsets[job] + min(max(time - began, 0), length)) / self.length, 2
        )

    def restarts(self) -> list[float]:
        return sorted({round(100 * offset / self.length, 1) for offset in self._offsets[1:]})

    def ticks(self) -> list[Record]:
        ticks = []
        for place in _TICKS:
            offset = self.length * place / 100
            job = max(number for number, each in enumerate(self._offsets) if each <= offset)
            time = self._spans[job][0] + offset - self._offsets[job]
            clock = moment(time, "%H:%M:%S" if self.length < 1200 else "%H:%M")
            ticks.append({"day": moment(time, "%b %d"), "clock": clock})
        return ticks


def of_run(run: Record) -> list[Record]:
    """Return each rank's plots. The ranks share their scales, so that they can be compared."""
    axis, parts = _Axis(run["jobs"]), [job for rank in run["series"] for job in rank["jobs"]]

    def highest(series: str, *keys: str) -> float:
        values = (point[key] for part in parts for point in part[series] for key in keys)
        return float(max(values, default=0))

    used, limit = highest("memory", "memory", "trainer_memory"), highest("memory", "limit")
    memory_lines = {"memory": "in use", "trainer_memory": "trainer, resident"}
    if limit < 4 * used:  # a distant one would flatten the lines
        memory_lines["limit"], used = "limit", max(used, limit)
    unit, size = ("GiB", GIB) if used >= GIB else ("MiB", MIB)
    rate_top, memory_top = _round_up(highest("pace", "rate")), _round_up(used / size)
    return [
        {
            "title": ranks_text([rank["rank"]]).capitalize(),
            "ticks": axis.ticks(),
            "restarts": axis.restarts(),
            "marks": _marks(rank, axis),
            "plots": [
                plot("Batches per second", "pace", {"rate": ""}, rate_top, 1),
                plot("Waiting, % of the time", "pace", {"wait_share": ""}, 100, 0.01),
                plot(f"Memory, {unit}", "memory", memory_lines, memory_top, size),
            ],
        }
        for rank in run["series"]
        for plot in [_plotter(rank, axis)]
    ]


def _plotter(rank: Record, axis: _Axis) -> Callable[..., Record]:
    def plot(title: str, series: str, lines: dict[str, str], top: float, unit: float) -> Record:
        def path(key: str) -> str:
            pieces = []
            for job in rank["jobs"]:
                points = [
                    f"{axis.place(job['job'], p['time']):g},{100 - 100 * p[key] / unit / top:.1f}"
                    for p in job[series]
                ]
                # The first point comes twice, so that a single one shows as a dot.
                pieces += ["M" + " ".join([points[0], *points])] if points else []
            return "".join(pieces)

        return {
            "title": title,
            "labels": [f"{value:,g}" for value in (top, top / 2, 0)],
            "lines": [{"key": key, "name": name, "path": path(key)} for key, name in lines.items()],
        }

    return plot


def _marks(rank: Record, axis: _Axis) -> dict[str, list[Record]]:
    firsts: dict[tuple[str, int], Record] = {}
    counts: Counter[tuple[str, int]] = Counter()
    for job in rank["jobs"]:
        for incident in job["incidents"]:
            place = axis.place(job["job"], incident["time"])
            key = _KINDS[incident["event"]], int(place / _MARK_WIDTH)
            firsts.setdefault(key, {"place": place, "when": moment(incident["time"])})
            counts[key] += incident["count"]
    rows: dict[str, list[Record]] = {kind: [] for kind in _KINDS.values()}
    for key, mark in firsts.items():
        rows[key[0]].append(mark | {"count": counts[key]})
    return {kind: marks for kind, marks in rows.items() if marks}


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return next(
        step * power for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 12) if step * power >= value
    )
