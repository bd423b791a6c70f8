"""A few lines at the end of a run that has waited much for its data."""

import os
import time

import psutil

from sturdyloader.events import waits
from sturdyloader.events.log_lines import uncaught_error
from sturdyloader.events.pace import Pace
from sturdyloader.platform import exiting
from sturdyloader.platform.ranks import this_process
from sturdyloader.text import log
from sturdyloader.text.units import duration_text

LEAST_WAIT = 10.0  # seconds, below which nobody cares
_MOST_KEPT = 16

_kept: dict[Pace, str] = {}  # with each loader's name. They outlast their loaders
_dropped = {"seconds": 0.0}
_owners: set[int] = set()


def include(name: str, pace: Pace) -> None:
    if os.getpid() not in _owners:
        _owners.add(os.getpid())
        _kept.clear()
        _dropped["seconds"] = 0
        exiting.watch_for_exception()
        exiting.call_at_exit(_at_exit, priority=98)
    if pace not in _kept and len(_kept) >= _MOST_KEPT:
        least = min(_kept.copy(), key=lambda each: each.waited_later)
        _dropped["seconds"] += least.waited_later
        _kept.pop(least, None)
    _kept[pace] = name


def _at_exit() -> None:
    error = exiting.ending_exception() or uncaught_error()
    is_good = error is None or (isinstance(error, SystemExit) and not error.code)
    if is_good and not this_process().rank and (lines := text()):
        log.say(lines)


def text() -> str:
    waited = _dropped["seconds"] + sum(each.waited_later for each in _kept)
    if waited < LEAST_WAIT or waited < waits.TOLERABLE * (
        seconds := time.time() - psutil.Process().create_time()
    ):
        return ""
    pace = max(_kept, key=lambda each: each.waited_later)
    cause = max(pace.later_waits.items(), key=lambda each: each[1])[0]
    lines = [
        f"this run waited for data {min(waited / seconds, 1):.0%} of the time "
        f"({duration_text(waited)} of {duration_text(seconds)}), most of all for {_kept[pace]}.",
        f"{cause[0].upper()}{cause[1:]}. {pace.recent.remedy(cause, pace.workers, pace.setting)}",
    ]
    if pace.transforms:
        lines.append(f"Loading goes to: {'; '.join(map(str, pace.transforms[:3]))}.")
    return "\n  ".join(lines)
