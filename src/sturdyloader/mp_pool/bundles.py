"""Sending quick calls several at a time, as the parts of one task.

A call joins a bundle only while every worker has work. Each result still returns by itself, and the
calls behind a slow one come back to be sent again.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sturdyloader.engine.delivery import Result
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.platform import locks
from sturdyloader.protocol.samples import SampleRef

_LARGEST = 32
_EVIDENCE = 4  # quick calls in a row, for each call in a bundle


@dataclass(eq=False)
class Pace:
    """How quick the recent calls of one submission have been."""

    kind: str
    quick: int = 0

    def note(self, result: Result) -> None:
        is_quick = result.was_quick or result.parts_left is not None
        self.quick = min(self.quick + 1, _LARGEST * _EVIDENCE) if is_quick else self.quick // 4

    @property
    def bundle_size(self) -> int:
        return max(self.quick // _EVIDENCE, 1)


class Call(NamedTuple):
    request: Any
    receive: Callable[[Result], None]
    name: Callable[[int], SampleRef]
    pace: Pace


class Bundler:
    def __init__(self, workers: WorkerGroup, processes: int) -> None:
        self._workers = workers
        self._room = 2 * processes  # for more bundles
        self._waiting: deque[Call] = deque()
        self._lock = locks.RLock()

    def add(self, call: Call) -> None:
        self._waiting.append(call)
        if self._room > 0:
            self.send()

    def send(self, *, everything: bool = False) -> None:
        with self._lock:
            waiting = self._waiting
            while waiting and (everything or self._room > 0):
                calls, pace = list[Call](), waiting[0].pace
                while waiting and waiting[0].pace is pace and len(calls) < pace.bundle_size:
                    calls.append(waiting.popleft())
                self._room -= 1
                self._workers.submit(
                    [call.request for call in calls],
                    None,
                    functools.partial(self._on_result, deque(calls)),
                    name=functools.partial(_name_part, calls),
                    kind=pace.kind,
                    parts=range(len(calls)),
                )

    def forget(self) -> None:
        """The pool has failed."""
        with self._lock:
            self._waiting.clear()

    def _on_result(self, left: deque[Call], result: Result) -> None:
        is_recall = result.parts_left is not None and result.is_empty
        answered = left.popleft() if left and not is_recall else None
        if len(left) > len(result.parts_left or ()) or result.parts_left is None:
            with self._lock:
                while len(left) > len(result.parts_left or ()):
                    self._waiting.appendleft(left.pop())
                self._room += result.parts_left is None
            if result.worker >= 0:
                self.send()
        if answered is not None:
            answered.receive(result)


def _name_part(calls: list[Call], part: int) -> SampleRef:
    return calls[part].name(0)
