"""The sink that logs events, and summarises a flood of them."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable

from sturdyloader.events import types as events
from sturdyloader.text import log
from sturdyloader.text.units import counted

logging.getLogger("sturdyloader")  # so that a configuration which lists or disables loggers sees it

_BURST = 5  # warnings written in full before the rest are summarised
_SUMMARY_INTERVAL = 60.0
_QUIET_SPELL = 600.0  # after which warnings are written in full again
_ROUTINE = (events.WorkersStarted, events.WorkersStopped, events.Heartbeat)

_CONSEQUENCES = {
    "skip": "this loader skips bad samples. Its batches may be smaller or fewer, and metrics "
    "computed from it no longer cover the whole data set.",
    "replace": "this loader replaces bad samples. Metrics computed from it now cover other "
    "samples: some not at all, and some twice.",
}


class TextLog:
    """One loader's lines."""

    def __init__(self) -> None:
        self.echo: Callable[[str], None] | None = None  # gets each line too
        self.where_to_look = "stats().faults has the latest faults."
        self._is_in_use = False
        self._in_full = 0
        self._last_warning = self._last_written = 0.0
        self._withheld: Counter[str] = Counter()
        self._has_explained_a_cost = False

    def wants(self, event: events.Event) -> bool:
        """A run in which nothing goes wrong starts no thread."""
        self._is_in_use = self._is_in_use or not isinstance(event, _ROUTINE)
        return bool(self._withheld) if type(event) is events.Heartbeat else self._is_in_use

    def write(self, event: events.Event) -> None:
        match event:
            case events.WorkerDied(is_final=True) | events.LauncherDied(is_final=True):
                pass  # the error that follows has the same facts
            case events.StatsDue():
                self._write(f"{event.loader}: {event.stats}", log.say)
            case events.Heartbeat() if time.monotonic() - self._last_written > _SUMMARY_INTERVAL:
                self._summarise()
            case events.WorkersStopped(at_exit=False):
                self._summarise()
            case _ if text := event.line():
                self._warn(event, event.topic(), text)

    def _warn(self, event: events.Event, kind: str, text: str) -> None:
        if isinstance(event, events.InexactRecovery) and not self._has_explained_a_cost:
            self._has_explained_a_cost = True
            kind = ""  # a summary would not say what may be lost
        if isinstance(event, events.SampleSkipped) and event.is_first:
            self._write(_CONSEQUENCES[event.on_error])
        if isinstance(event, events.Notice) and event.once:
            log.warn_once(text)
        elif kind:
            self._throttle(kind, text)
        else:
            self._write(text)

    def _throttle(self, kind: str, text: str) -> None:
        """Log `text`, or in a flood count it under `kind` for the next summary."""
        now = time.monotonic()
        if now - self._last_warning > _QUIET_SPELL:
            self._in_full = 0
        self._last_warning = now
        if self._in_full >= _BURST:
            self._withheld[kind] += 1
            return
        self._in_full += 1
        self._last_written = now
        if self._in_full == _BURST:
            text += "\nFurther warnings will be summarised once a minute."
        self._write(text)

    def _summarise(self) -> None:
        if withheld := self._withheld:
            self._withheld, self._last_written = Counter(), time.monotonic()
            kinds = ", ".join(f"{kind}: {count}" for kind, count in withheld.most_common())
            total = counted(withheld.total(), "more warning")
            self._write(f"{total} about workers: {kinds}. {self.where_to_look}")

    def _write(self, text: str, to_logger: Callable[[str], None] = log.warn) -> None:
        if uncaught_error() is None:  # the trainer's traceback must stay the last output
            to_logger(text)
        if self.echo is not None:
            self.echo(text)


def uncaught_error() -> BaseException | None:
    """Return the exception that has ended the program, once Python has printed it."""
    frames = getattr(sys, "last_traceback", None)  # test runners and prompts set it too
    is_top = frames and frames.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return getattr(sys, "last_value", None) if is_top and not hasattr(sys, "ps1") else None
