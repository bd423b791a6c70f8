"""Getting events to their sinks, which run in a thread of their own and may block."""

import atexit
import functools
import os
from typing import Protocol

from sturdyloader.events.types import Event
from sturdyloader.platform.threads import CallQueue

_queue = CallQueue("sturdyloader-events")  # one for all loaders, which keeps their lines in order

flush = _queue.flush
"""Call it before returning to the user, so that a log line precedes its batch or error."""

call = _queue.put
"""Has a function called in the sinks' thread, after the events so far."""

flush_at_exit = functools.partial(flush, patience=5)
atexit.register(flush_at_exit)

if hasattr(os, "register_at_fork"):  # a child must not inherit a stream's lock in mid-write
    os.register_at_fork(before=_queue.wait, after_in_child=_queue.reset)


class Sink(Protocol):
    def wants(self, event: Event) -> bool:
        """Asked in the emitting thread, so it must not block."""

    def write(self, event: Event) -> None: ...


class EventBus:
    def __init__(self, *sinks: Sink) -> None:
        self.sinks = list(sinks)

    def emit(self, event: Event) -> None:
        """Safe under a lock: it only queues."""
        for sink in self.sinks:
            if sink.wants(event):
                _queue.put(functools.partial(sink.write, event))
