"""Prefetching deeper while single slow batches make the trainer wait and workers are idle."""

import math
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.sharedctypes
import socket
import time
from collections.abc import Callable
from typing import Any

from torch.utils import data

from sturdyloader.engine.runtime import Runtime
from sturdyloader.engine.worker_group import WorkerGroup
from sturdyloader.objects import graph

_MOST_EXTRA = 128  # tasks. Each slot of the ring takes a descriptor
_LEAST_STALL = 0.02  # seconds. Shorter ones are the scheduler's
_LEAST_SHARE = 0.02  # of the time, that stalls must take
_BUSY = 0.85  # of the workers' time, above which depth cannot help
_CALM = 500  # batches after which unused depth is given up

# They draw all that they draw at once, or from a generator of their own.
_DRAWING_AT_ONCE = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    range,
)
_LIVE = (  # what a worker reads from these depends on when it does
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.connection.Connection,
    multiprocessing.managers.BaseProxy,
    multiprocessing.sharedctypes.SynchronizedBase,
    socket.socket,
)


def may_deepen(loader: Any, *, is_stream: bool) -> bool:
    """Whether depth leaves the bytes alone. A persistent worker would keep what it drew ahead."""
    if loader.persistent_workers or not getattr(loader, "in_order", True):
        return False
    batches, sampler = loader.batch_sampler, loader.sampler
    if batches is not None:
        if type(batches) is not data.BatchSampler:
            return False
        sampler = batches.sampler
    if type(sampler) is data.RandomSampler and sampler.generator is not None:
        return not sampler.replacement and sampler._num_samples is None
    return is_stream or type(sampler) in (*_DRAWING_AT_ONCE, data.RandomSampler)


class Depth:
    """One epoch's. `extra` is the number of tasks to have out beyond torch's own."""

    def __init__(self, runtime: Runtime, group: WorkerGroup, dataset: Any, usual: int) -> None:
        self._runtime, self._group, self._dataset, self._usual = runtime, group, dataset, usual
        self._pace = runtime.totals.pace
        self._warming_up = self._pace.workers
        self._is_live: bool | None = None
        self.extra = self._out = 0
        self._fewest_ready = math.inf
        self._restart()
        if runtime.extra_tasks:
            self._set(runtime.extra_tasks)

    def refill(
        self, submit: Callable[[], Exception | None], may_lead: Callable[[], bool]
    ) -> Exception | None:
        """For a task that is done, submit as many as bring those that are out towards `extra`."""
        if self._out > self.extra or (self._out and not may_lead()):
            self._out -= 1
            return None
        error = submit()
        while error is None and self._out < self.extra and may_lead():
            self._out, error = self._out + 1, submit()
        return error

    def note(self, waited: float) -> None:
        """After each batch."""
        if self._warming_up:  # a worker's first batch waits for its start
            self._warming_up -= 1
            self._restart()
            return
        self._batches += 1
        ready = self._group.ready
        if waited > _LEAST_STALL:
            self._on_stall(waited)
        self._was_ahead |= ready >= self._usual - 1
        self._fewest_ready = min(self._fewest_ready, ready)
        if self._batches >= _CALM:
            if self.extra and (self._fewest_ready > self.extra / 2 or self._are_workers_busy()):
                self._set(self.extra // 2)
            self._restart()

    def _restart(self) -> None:
        self._began, self._busy = time.monotonic(), self._pace.busy
        self._batches, self._stalled, self._fewest_ready = 0, 0.0, math.inf
        self._stalls, self._was_ahead, self._pace.longest_load = 0, False, 0

    def _on_stall(self, waited: float) -> None:
        """It counts if one batch was far slower than most, and the workers had been ahead."""
        elapsed, pace = time.monotonic() - self._began, self._pace
        self._stalled += waited
        longest, others = pace.longest_load, pace.busy - self._busy - pace.longest_load
        is_uneven = longest > waited / 2 and longest * self._batches > 4 * others
        counts, self._was_ahead, pace.longest_load = is_uneven and self._was_ahead, False, 0
        if not (counts or (is_uneven and self.extra)) or self._are_workers_busy():
            return
        self._stalls += 1
        step = max(elapsed - self._stalled, 1e-4) / self._batches
        if (self._stalls > 1 or self.extra) and self._stalled > _LEAST_SHARE * elapsed:
            # Twice, since the next may come before the workers have caught up.
            self._set(self.extra + math.ceil(2 * waited / step))

    def _are_workers_busy(self) -> bool:
        offered = self._pace.workers * (time.monotonic() - self._began)
        return self._pace.busy - self._busy > _BUSY * offered

    def _set(self, extra: int) -> None:
        if self._is_live is None:
            parts = graph.Walk(
                {"dataset": self._dataset}, lambda part: issubclass(type(part), _LIVE)
            )
            self._is_live = any(issubclass(type(node.value), _LIVE) for node in parts)
        if not self._is_live:
            allowed = self._group.allow_in_flight(self._usual + min(extra, _MOST_EXTRA))
            self.extra = self._runtime.extra_tasks = allowed - self._usual
