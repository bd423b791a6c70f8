"""The run log's format: what each event becomes. `docs/report.md` describes it."""

from typing import Any

from sturdyloader.events import types as events
from sturdyloader.events.wording import word

FORMAT = "sturdyloader run log"
VERSION = 1
PATTERN = "sturdyloader_*.jsonl"

Record = dict[str, Any]

_LONGEST_TEXT = 8000

_MEMORY_ACTIONS: dict[type, str] = {
    events.SlotsReleased: "prefetched less",
    events.WorkerRetired: "replaced a worker",
    events.ConcurrencyChanged: "changed the workers at once",
    events.TrainerGrowing: "saw the trainer grow",
    events.WorkerGrowing: "saw a worker grow",
}


def seconds_between_figures(age: float) -> float:
    """They thin out as the process gets older."""
    return min(max(age / 200, 2.0), 300.0)


def record_of(event: events.Event) -> Record | None:
    """Return None for what happens in every epoch."""
    event = events.without_data(event)
    if (worded := word(event)) is None:
        return None
    record = {"event": "warning", "time": event.time, **_facts(event), "text": worded[1]}
    if event.process is not None and isinstance(event.process.name, int):
        record |= {"worker": event.process.name, "pid": event.process.pid}
    return record


def shortened(record: Record) -> Record:
    return {
        key: value[:_LONGEST_TEXT] if isinstance(value, str) else value
        for key, value in record.items()
    }


def _facts(event: events.Event) -> Record:
    match event:
        case events.WorkerDied():
            names = "cause", "activity", "stack", "explanation", "hung", "out_of_memory", "is_final"
            return {"event": "death"} | {name: getattr(event, name) for name in names}
        case events.LauncherDied():
            facts = {"cause": event.cause, "hung": event.hung, "is_final": event.is_final}
            return {"event": "launcher_death"} | facts
        case events.SampleSkipped():
            return {"event": "left_out", "sample": event.sample, "cause": event.cause}
        case events.SampleReturned():
            return {"event": "returned", "sample": event.sample}
        case events.TaskFailed():
            return {"event": "task_failed", "sample": event.task, "cause": event.cause}
        case events.InexactRecovery():
            return {"event": "inexact", "cause": event.cause, "consequence": event.way.value}
    action = _MEMORY_ACTIONS.get(type(event))
    return {"event": "memory", "action": action} if action else {}
