"""The report's wording, for the terminal and the page."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from sturdyloader.cli.reporting.advice import is_nearly_full
from sturdyloader.events.records import Record
from sturdyloader.text.units import counted, duration_text, size_text

_Item = TypeVar("_Item")

_MOST_RUNS = 10  # that are shown in full
_LONGEST_LINE, _MOST_LINES = 600, 16

_ENDINGS = {
    "running": ("is still running", "plain"),
    "probably running": ("is probably still running", "plain"),
    "failed": ("failed", "bad"),
    "unknown": ("stopped without saying why", "bad"),
    "terminated": ("was ended by SIGTERM", "warning"),
    "interrupted": ("was interrupted", "warning"),
    "exited": ("ended without an exception", "good"),
}
_WAITS = {
    "keeping up": "Loading kept up.",
    "short of CPU": "Loading was short of CPU.",
    "waiting on storage": "Loading was waiting on storage: a disk, a network or a lock.",
    "starting epochs": "That was mostly at the start of epochs.",
    "slow sampler": "That was mostly for the sampler.",
    "slow samples": "That was mostly for a few slow samples.",
    "waiting now and then": "That was for workers to start or in short spells.",
}


class Row(NamedTuple):
    when: str
    text: str
    details: list[str]


@dataclass
class Section:
    """`mood` is "good", "plain", "warning" or "bad"."""

    title: str
    summary: str
    mood: str = "plain"
    rows: list[Row] = field(default_factory=list)
    bars: list[tuple[str, list[Record]]] = field(default_factory=list)  # transforms, by loader

    def __post_init__(self) -> None:
        self.title, self.summary = _shortened(self.title), _shortened(self.summary)

    def add(self, time: float | None, text: str, *details: str) -> None:
        first, *rest = text.split("\n")
        lines = [line for each in (*rest, *details) for line in each.split("\n") if line.strip()]
        if len(lines) > _MOST_LINES:  # a stack's first lines matter, and an error's last ones
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
        self.rows.append(
            Row(moment(time) if time else "", _shortened(first), [*map(_shortened, lines)])
        )

    def some(self, items: list[_Item], most: int) -> list[_Item]:
        if len(items) > most:
            self.summary += f" {most} of {len(items):,} are shown, and --json has all."
        return items[:most]


def _shortened(text: str) -> str:
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 2]} ... {text[-_LONGEST_LINE // 2 :]}"
    return text


def runs_in_full(report: Record) -> list[Record]:
    latest = sorted(report["runs"], key=lambda run: run["jobs"][-1]["last_time"])[-_MOST_RUNS:]
    return sorted(latest, key=lambda run: run["name"])


def headline(run: Record) -> Section:
    words, mood = _ENDINGS[run["how"]]
    return Section(run["name"], f"The run {words}.", mood)


def preface(report: Record, most: int) -> list[Section]:
    """What concerns all runs."""
    sections = []
    if len(runs := report["runs"]) > 1:
        text = f"{len(runs):,} folders have a log."
        if len(runs) > _MOST_RUNS:
            text += f" The latest {_MOST_RUNS} follow in full."
        sections.append(section := Section("Runs", text))
        latest = sorted(runs, key=lambda run: -run["jobs"][-1]["last_time"])
        for run in section.some(latest, 4 * most):
            counts = (
                f"{counted(len(run['deaths']['all']), 'death')}, {len(run['left_out']):,} left out"
            )
            text = f"{run['name']} {_ENDINGS[run['how']][0]}. {counts}."
            section.add(run["jobs"][-1]["last_time"], text)
    if notes := report["notes"]:
        sections.append(section := Section("Reading the log", f"{counted(len(notes), 'note')}."))
        for note in section.some(notes, most):
            section.add(None, note)
    return sections


def overview(run: Record, most: int) -> list[Section]:
    """Each list has up to `most` rows."""
    makers = _ending, _earlier, _dropped, _waiting, _memory, _advice
    return [section for make in makers if (section := make(run, most))]


def incidents(run: Record, most: int) -> list[Section]:
    makers = _deaths, _left_out, _failed_tasks, _inexact, _warnings
    return [section for make in makers if (section := make(run, most))]


def _ending(run: Record, most: int) -> Section:
    job = run["jobs"][-1]
    length, batches = duration_text(job["last_time"] - job["began"]), run["totals"]["batches"]
    text = f"It began on {moment(job['began'])}, and its log covers {length}. "
    if epoch := max(each["epoch"] or 0 for each in job["processes"]):
        text += f"It reached epoch {epoch:,}. "
    text += f"{counted(batches, 'batch', 'batches')} delivered"
    section = Section("Ending", text + (", with the earlier jobs." if run["jobs"][1:] else "."))
    alike: dict[object, list[Record]] = {}
    for process in job["processes"]:  # in the order of their ends, so a cause precedes its effects
        alike.setdefault((process["how"], process["error"]), []).append(process)
    for group in list(alike.values())[:most]:
        section.add(group[0]["last_time"], *_end_of(group))
        if batches := group[0]["last_batches"]:
            section.add(None, "The samples of its last batches, with the latest last:", *batches)
    return section


def _end_of(group: list[Record]) -> list[str]:
    first, how = group[0], group[0]["how"]
    who = first["program"] or "The process"
    if len(group) == 1:
        where = f"pid {first['pid']} on {first['host']}" if first["pid"] else ""
        place = ", ".join(filter(None, [ranks_text([first["rank"]]), where]))
    else:
        place = ranks_text(each["rank"] for each in group) or f"{len(group):,} processes"
    text = f"{who}{place and f' ({place})'} {_ENDINGS[how][0]}"
    if how == "failed":
        return [f"{text}: {first['text']}", first["stack"]]
    if how == "terminated":
        return [f"{text}, as from a time limit, `scancel`, a preemption or `kill`."]
    if how == "probably running":
        return [f"{text}: it is on another host, and wrote this recently."]
    if how != "unknown":
        return [f"{text}."]
    text += (
        f". It had {first['signal']}."
        if first["signal"]
        else ". This is the time of its last line."
    )
    uses = [each["last_memory"] for each in group if each["last_memory"]]
    use = max(uses, key=lambda each: each["memory"] / (each["limit"] or 1), default=None)
    if use:
        text += f" Memory in use was {memory_text(use)}"
        text += f", and the trainer had {size_text(use['trainer_memory'])}."
    if is_nearly_full(use):
        return [f"{text} So it was probably killed for lack of memory."]
    return [
        f"{text} A time limit, a kill, a crash in native code or a lost node ends a log like this. "
        "See the job's output, or `sacct` in Slurm."
    ]


def _earlier(run: Record, most: int) -> Section | None:
    if not (jobs := run["jobs"][-2::-1]):
        return None
    text = f"{counted(len(jobs), 'job')} ran here before. The lists below include earlier jobs."
    section = Section("Earlier jobs", text)
    for job in section.some(jobs, most):
        group = [each for each in job["processes"] if each["how"] == job["how"]]
        first = group[0]
        text = (
            f"After {duration_text(job['last_time'] - job['began'])} it {_ENDINGS[job['how']][0]}"
        )
        if job["how"] == "failed":
            text += ": " + first["text"].partition("\n")[0].rstrip(".")
        elif job["how"] == "unknown" and first["last_memory"]:
            text += f", with memory at {memory_text(first['last_memory'])}"
        section.add(job["last_time"], f"{text}.")
    return section


def _dropped(run: Record, most: int) -> Section | None:
    if not run["dropped_parts"]:
        return None
    totals = run["totals"]
    return Section(
        "Dropped parts",
        f"The log lacks {counted(run['dropped_parts'], 'earlier part')}, so the lists and plots "
        f"are incomplete. The loaders' own totals are {counted(totals['restarts'], 'restart')}, "
        f"{totals['skipped']:,} left out and {totals['inexact']:,} recovered inexactly.",
        "warning",
    )


def _none(run: Record, title: str) -> Section:
    if run["dropped_parts"]:
        return Section(title, "None in the parts that were kept.")
    return Section(title, "None.", "good")


def _deaths(run: Record, most: int) -> Section:
    deaths = run["deaths"]
    if not (every := deaths["all"]):
        return _none(run, "Deaths of workers")
    text = f"{counted(len(every), 'death')}."
    if final := sum(bool(each["is_final"]) for each in every):
        text += f" {final:,} ended a sample, a task or a loader."
    else:
        text += " A replacement was started each time."
    is_few = len(every) <= most
    if not is_few:
        text += f" Here are the main causes and the latest {most // 2}, and --json has all."
    section = Section("Deaths of workers", text, "warning")
    for cause in [] if is_few else deaths["causes"][: most // 2]:
        who = "launcher" if cause["is_launcher"] else "worker"
        text = f"{counted(cause['count'], who)} {_verb(cause)} ({cause['cause']}){_since(cause)}"
        section.add(cause["last_time"], f"{text}.", cause["stack"], cause["explanation"])
    # The latest death of each cause comes with its stack.
    stacks = {each["last_time"]: each for each in deaths["causes"] if is_few}
    for death in every if is_few else every[-(most // 2) :]:
        who = "The launcher" if death["is_launcher"] else f"Worker {death['worker']}"
        place = [death["loader"], death["pid"] and f"pid {death['pid']}"]
        place += [
            ranks_text([death["rank"]]),
            death["epoch"] is not None and f"epoch {death['epoch']}",
        ]
        text = f"{who} ({', '.join(filter(None, place))}) {_verb(death)} ({death['cause']})"
        cause = stacks.get(death["time"], {})
        details = cause.get("stack", ""), cause.get("explanation", "")
        section.add(death["time"], f"{text} {death['activity']}".strip() + ".", *details)
    if repeated := deaths["repeated_samples"][:3]:
        names = "; ".join(f"{each['sample']} ({each['count']:,} times)" for each in repeated)
        section.add(None, f"Several deaths were at {names}.")
    return section


def _verb(death: Record) -> str:
    return "hung" if death["hung"] else "died"


def _since(group: Record) -> str:
    where = ranks_text(group["ranks"])
    since = f" since {moment(group['first_time'])}" if group["count"] > 1 else ""
    return (where and f" on {where}") + since


def _repeats(group: Record) -> str:
    text = (f"{group['count']:,} times" if group["count"] > 1 else "") + _since(group)
    return text and f" ({text.strip()})"


def _left_out(run: Record, most: int) -> Section:
    if not (samples := run["left_out"]):
        return _none(run, "Samples left out")
    back = sum(each["came_back"] for each in samples)
    text = counted(len(samples), "sample") + (f", of which {back:,} came back." if back else ".")
    section = Section("Samples left out", text, "warning")
    for each in section.some(samples, most):
        text = f"{each['sample']}{_repeats(each)}: {each['cause']}."
        section.add(each["last_time"], text + " It came back." * each["came_back"])
    return section


def _failed_tasks(run: Record, most: int) -> Section | None:
    if not (tasks := run["failed_tasks"]):
        return None
    section = Section("Failed tasks", f"{counted(len(tasks), 'task')}.", "bad")
    for each in section.some(tasks, most):
        section.add(each["last_time"], f"{each['sample']}{_repeats(each)}: {each['cause']}.")
    return section


def _inexact(run: Record, most: int) -> Section:
    if not (groups := run["inexact"]):
        return _none(run, "Inexact recoveries")
    count = counted(sum(each["count"] for each in groups), "recovery", "recoveries")
    section = Section("Inexact recoveries", f"{count}.", "warning")
    for each in section.some(groups, most):
        text = f"{each['loader']}{_repeats(each)}: {each['cause']}, so {each['consequence']}."
        section.add(each["last_time"], text)
    return section


def _memory(run: Record, most: int) -> Section:
    peak, actions = run["memory"]["peak"], run["memory"]["actions"]
    text = f"The highest reading was {memory_text(peak)}." if peak else "There is no reading."
    if peak:
        text += f" This job's trainer then had {size_text(peak['trainer_memory'])} resident"
        text += f", and a loader's workers {size_text(peak['worker_memory'])}."
    if not actions:
        text += " No step to save memory was recorded."
    section = Section("Memory", text, "warning" if actions or is_nearly_full(peak) else "good")
    for each in section.some(actions, most):
        section.add(each["last_time"], f"A loader {each['action']}{_repeats(each)}: {each['text']}")
    return section


def _warnings(run: Record, most: int) -> Section | None:
    if not (groups := run["warnings"]):
        return None
    count = counted(sum(each["count"] for each in groups), "warning")
    section = Section("Other warnings", f"{count}.", "warning")
    for each in section.some(groups, most):
        first, _, rest = each["text"].partition("\n")
        section.add(each["last_time"], first + _repeats(each), rest)
    return section


def _waiting(run: Record, most: int) -> Section:
    verdict, processes = run["waiting"]["verdict"], run["waiting"]["processes"]
    if verdict == "too early to tell":
        return Section("Waiting", "Too few batches were recorded to tell.")
    if verdict == "not measured":
        return Section("Waiting", "No wait was recorded. Waiting for a Pool is not measured.")
    worst, who = processes[0], "The trainer"
    if len(processes) > 1:
        who = (ranks_text([worst["rank"]]) or f"pid {worst['pid']}").capitalize()
    text = f"{who} waited for data {worst['wait_share']:.0%} of the time "
    text += f"({duration_text(worst['waited'])} of {duration_text(worst['seconds'])})"
    if len(processes) > 1:
        least = processes[-1]["wait_share"]
        text += f", the most of {len(processes):,} processes (the least is {least:.0%})"
    if len(run["jobs"]) > 1:
        text += f", in the job that began on {moment(run['jobs'][run['waiting']['job']]['began'])}"
    mood = "good" if verdict == "keeping up" else "warning"
    section = Section("Waiting", f"{text}. {_WAITS[verdict]}", mood)
    for each in section.some([row for row in worst["loaders"] if row["waited"]], most):
        name = each["loader"] + (f" ({each['count']:,} loaders)" if each["count"] > 1 else "")
        batches = counted(each["batches"], "batch", "batches")
        work = f"{batches} from {counted(each['workers'], 'worker')}"
        section.add(
            None, f"{name}: {work}, {duration_text(each['waited'])} of waiting.", each["remark"]
        )
        if each["transforms"]:
            section.bars.append((each["loader"], each["transforms"][:most]))
    return section


def _advice(run: Record, most: int) -> Section | None:
    section = Section("What to change", "", "warning")
    for text in run["advice"]:
        section.add(None, text)
    return section if section.rows else None


def moment(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(pattern, time.localtime(seconds))


def ranks_text(numbers: Iterable[int | None]) -> str:
    """Such as "ranks 0-3, 7", or nothing for a job without ranks."""
    known = sorted({number for number in numbers if number is not None})
    spans: list[list[int]] = []
    for number in known:
        if spans and spans[-1][-1] == number - 1:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    text = ", ".join("-".join(map(str, span)) for span in spans)
    return text and f"rank{'s' * (len(known) > 1)} {text}"


def memory_text(use: Record) -> str:
    share = f"{use['memory'] / (use['limit'] or 1):.0%}"
    sizes = f"{size_text(use['memory'])} of {size_text(use['limit'])}"
    return f"{sizes} ({share}; the limit is from {use['limit_from']})"
