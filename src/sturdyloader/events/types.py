"""The events, each with its line in the log and its facts for the run log.

An event has a class only if some code reads its fields. Anything else is a `Notice`. None comes
with every batch. A field that may show arguments or values of samples holds a `PrivateText`.
"""

import textwrap
import time
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sturdyloader.events.records import Record
from sturdyloader.platform.ranks import ProcessRef
from sturdyloader.stats import Stats
from sturdyloader.text.private_text import PrivateText

_Event = TypeVar("_Event", bound="Event")


@dataclass(frozen=True, kw_only=True)
class Event:
    process: ProcessRef | None = None  # that it is about, if any
    time: float = field(default_factory=time.time)
    sent_from: str = ""  # the worker and its sample, if the event was made in a worker

    def line(self) -> str:
        """Return nothing for what happens in every epoch."""
        return ""

    def topic(self) -> str:
        """Return what a flood of such lines is counted under, or nothing to log each."""
        return ""

    def facts(self) -> Record:
        return {"event": "warning"}

    def without_data(self: _Event) -> _Event:
        values = vars(self).items()
        texts: Any = {name: each.public for name, each in values if isinstance(each, PrivateText)}
        return replace(self, **texts)

    def _with_sender(self, text: str) -> str:
        return f"{self.sent_from}: {text}." if self.sent_from else text


@dataclass(frozen=True)
class Notice(Event):
    """A warning that only people read."""

    text: str
    counts_as: str = ""
    once: bool = False  # in this process, however many loaders have it
    memory_action: str = ""  # what the run log calls it, if it is about memory

    def line(self) -> str:
        return self._with_sender(self.text)

    def topic(self) -> str:
        return self.counts_as

    def facts(self) -> Record:
        if self.memory_action:
            return {"event": "memory", "action": self.memory_action}
        return super().facts()


@dataclass(frozen=True)
class WorkersStarted(Event):
    workers: int


@dataclass(frozen=True)
class WorkersStopped(Event):
    at_exit: bool


class Heartbeat(Event):
    """Comes every few seconds while workers run, for sinks that do something periodically."""


@dataclass(frozen=True)
class StatsDue(Event):
    loader: str
    stats: Stats


@dataclass(frozen=True)
class WorkerDied(Event):
    cause: str
    activity: str  # such as "while loading sample 7"
    stack: str
    explanation: str
    hung: bool  # and was killed for that
    out_of_memory: bool
    is_final: bool = False  # it ends a sample, a task, a start method or all workers

    @property
    def summary(self) -> str:
        return f"{'hung' if self.hung else 'died'} ({self.cause}) {self.activity}"

    @property
    def details(self) -> str:
        return indented(self.stack) + (self.explanation and f"\n{self.explanation}")

    def line(self) -> str:
        sequel = "" if self.is_final else " It is being replaced."
        return f"{self.process}, {self.summary}.{sequel}{self.details}"

    def topic(self) -> str:
        return self.cause

    def facts(self) -> Record:
        names = "cause", "activity", "stack", "explanation", "hung", "out_of_memory", "is_final"
        return {"event": "death"} | {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class LauncherDied(Event):
    cause: str
    hung: bool
    is_final: bool
    is_certain: bool = True  # that a new one has the same dataset

    @property
    def summary(self) -> str:
        return f"{self.process}, {'hung' if self.hung else 'died'} ({self.cause})."

    def line(self) -> str:
        if self.is_final:
            return self.summary
        if self.is_certain:
            return f"{self.summary} Starting it again."
        return (
            f"{self.summary} Starting it again, with the dataset as it is now. No change to that "
            "was found, but not all of it can be compared."
        )

    def topic(self) -> str:
        return "launcher lost"

    def facts(self) -> Record:
        names = "cause", "hung", "is_final"
        return {"event": "launcher_death"} | {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class SampleSkipped(Event):
    sample: str
    cause: str
    on_error: str
    is_first: bool
    is_routine: bool = False  # many before it have come back

    def line(self) -> str:
        return f"leaving out {self.sample} in {self.process}: {self.cause}."

    def topic(self) -> str:
        return "sample left out" * self.is_routine

    def facts(self) -> Record:
        return {"event": "left_out", "sample": self.sample, "cause": self.cause}


@dataclass(frozen=True)
class SampleReturned(Event):
    sample: str

    def line(self) -> str:
        return f"{self.sample} can be read again, and is no longer left out."

    def topic(self) -> str:
        return "sample back"

    def facts(self) -> Record:
        return {"event": "returned", "sample": self.sample}


@dataclass(frozen=True)
class TaskFailed(Event):
    task: str
    cause: str

    def line(self) -> str:
        return f"{self.task} failed: {self.cause}. The others go on."

    def facts(self) -> Record:
        return {"event": "task_failed", "sample": self.task, "cause": self.cause}


@dataclass(frozen=True)
class InexactRecovery(Event):
    cause: str
    consequence: str  # how the worker goes on, and what that costs

    def line(self) -> str:
        return self._with_sender(f"{self.cause}, so {self.consequence}")

    def topic(self) -> str:
        return "inexact recovery"

    def facts(self) -> Record:
        return {"event": "inexact", "cause": self.cause, "consequence": self.consequence}


@dataclass(frozen=True)
class GeneratorUsed(Event):
    """Workers that send equal checksums have drawn the same numbers. No sink gets this."""

    path: str
    checksum: int


@dataclass(frozen=True)
class StreamBegan(Event):
    """The checksum of a worker's first two batches. No sink gets this."""

    checksum: int


@dataclass(frozen=True)
class FirstDraws(Event):
    """A checksum of what a worker's first batch drew from each generator. No sink gets this."""

    checksums: dict[str | int, int]  # by path, or by the number of a global one


def indented(stack: str) -> str:
    return stack and "\n" + textwrap.indent(stack, "  ")
