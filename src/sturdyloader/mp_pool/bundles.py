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
from sturdyloader.transport.codec import Encoded

_LARGEST = 32
_EVIDENCE = 4  # quick calls in a row, for each call in a bundle


@dataclass(eq=False)
class Pace:
    """How quick the recent calls of one submission have been."""

    kind: str
    quick: int = 0
    bundle_size: int = 1

    def note(self, *, was_quick: bool) -> None:
        self.quick = min(self.quick + 1, _LARGEST * _EVIDENCE) if was_quick else self.quick // 4
        self.bundle_size = self.quick // _EVIDENCE or 1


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
                pace, calls = waiting[0].pace, [waiting.popleft()]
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
        is_last = result.parts_left is None
        results = [result] if is_last else [_result_of(each, result) for each in result.batch]
        answered = [left.popleft() for _ in results]
        if is_last or len(left) > len(result.parts_left or ()):
            with self._lock:
                while len(left) > len(result.parts_left or ()):
                    self._waiting.appendleft(left.pop())
                self._room += is_last
            if result.worker >= 0:
                self.send()
        for call, each in zip(answered, results, strict=True):
            call.receive(each)


def _result_of(part: Encoded, whole: Result) -> Result:
    result = Result(whole.task_id, whole.worker, part, was_quick=True)
    result.decode()
    return result


def _name_part(calls: list[Call], part: int) -> SampleRef:
    return calls[part].name(0)
