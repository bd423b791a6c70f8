"""A DataLoader's iterator. It advances the sampler and picks workers exactly when torch does."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

from sturdyloader import policy as policies
from sturdyloader.bad_samples.checking import Check
from sturdyloader.dataloader import prefetching, reproducing
from sturdyloader.dataloader.in_process import (
    InProcessIterator,
    recovery_of,
    sampler_of,
    with_replacements,
)
from sturdyloader.dataloader.iterable_job import IterableJob
from sturdyloader.dataloader.map_job import MapJob
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.interrupts import Handover
from sturdyloader.engine.runtime import runtime_of
from sturdyloader.engine.worker_group import WorkerGroup, WorkerView
from sturdyloader.errors import LoaderError
from sturdyloader.policy import Policy
from sturdyloader.protocol.samples import Indices
from sturdyloader.protocol.tasks import JobSpec, NewPass
from sturdyloader.randomness import rng
from sturdyloader.torch_private import base_iterators as torch_iterators
from sturdyloader.torch_private.base_iterators import AnyLoader

_LEAVING_SECONDS = 1.0  # short, as the collector may drop an iterator under any lock


class RoundRobin:
    """Which worker gets the next task: the one that torch would pick."""

    def __init__(self, workers: int, window: int, *, ordered: bool) -> None:
        self.active = [True] * workers  # those whose stream has not ended
        self.loads = [0] * workers
        self.turn = 0
        self._window = window
        self._ordered = ordered

    def next_in_turn(self) -> int:
        worker, self.turn = self.turn, (self.turn + 1) % len(self.active)
        return worker

    def pick(self) -> int | None:
        for _ in self.active:
            worker = self.next_in_turn()
            if self.active[worker] and (
                self._ordered or self.loads[worker] < self._window // sum(self.active)
            ):
                return worker
        return None


def iterator_for(loader: AnyLoader, policy: Policy | None, checks: Sequence[Check] = ()) -> Any:
    torch_iterators.require_known_behaviour()
    if loader.num_workers == 0:
        return InProcessIterator(loader, policies.resolve(policy), checks)
    loader.check_worker_number_rationality()
    if uses_threads(loader):
        if checks:
            raise ValueError(
                "checks do not run in thread workers. Use processes, or num_workers=0."
            )
        return torch_iterators.stock_worker_iterator(loader)
    return WorkerIterator(loader, policies.resolve(policy), checks)


def uses_threads(loader: AnyLoader) -> bool:
    process = getattr(loader.multiprocessing_context, "Process", None)
    return isinstance(process, type) and issubclass(process, threading.Thread)


class WorkerIterator(torch_iterators.BaseIterator):
    _depth: prefetching.Depth | None
    _has_ended: bool
    _is_finalizing = staticmethod(sys.is_finalizing)  # at exit, `sys` itself may be gone

    def __init__(self, loader: AnyLoader, policy: Policy, checks: Sequence[Check]) -> None:
        self._asked_at, self._in_sampler = time.monotonic(), 0.0
        super().__init__(loader)
        self._runtime = runtime_of(loader)
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self.policy = policy
        self._checks = checks
        self._worker_count = loader.num_workers
        self._window = loader.prefetch_factor * loader.num_workers
        self._ordered: bool = getattr(loader, "in_order", True)
        self._persistent = loader.persistent_workers
        self._time_limit = loader.timeout
        self._group = self._start_workers(loader)
        try:
            self.first_epoch(loader)
        except BaseException:
            self._group.close()
            raise

    def __next__(self) -> Any:
        began, self._in_sampler = time.monotonic(), 0.0
        try:
            batch = super().__next__()
            waited = self._group.count_delivery(began, self._in_sampler)
            if self._depth is not None:
                self._depth.note(waited - self._in_sampler)
        except KeyboardInterrupt as interrupt:
            # A notebook keeps the traceback, whose frames would keep the workers running.
            # In Python 3.10 a bare `raise` would bring it back.
            del self
            raise interrupt.with_traceback(None)  # noqa: B904
        self._handover.result = None
        return batch

    def __del__(self) -> None:
        """As with torch, the workers' files are closed once a loop has been left."""
        if (group := vars(self).get("_group")) is not None and not self._is_finalizing():
            group.close(wait=False)
            group.wait_until_stopped(_LEAVING_SECONDS)

    @property
    def _workers(self) -> list[WorkerView]:
        return [WorkerView(self._group, worker) for worker in range(self._worker_count)]

    def before_epoch(self, *, first: bool) -> None:
        if not first:
            self._asked_at, self._in_sampler = time.monotonic(), 0.0
        self._needs_workers = not first and not self._group.is_open
        if self._needs_workers:
            self._group.raise_unseen_failure()  # or new ones would silently lack their state
            self.base_seed = rng.derive(self.base_seed)  # they must not repeat the old ones' draws

    def begin_epoch(self, loader: AnyLoader, *, first: bool) -> None:
        if self._needs_workers:
            self._group, first = self._start_workers(loader), True
        self._group.abandon_results()
        self._handover = Handover()
        self._open_tasks: dict[int, Any] = {}  # their indices, in the order of submission
        self._round_robin = RoundRobin(self._worker_count, self._window, ordered=self._ordered)
        self._sampler, self._depth = sampler_of(loader), None
        runtime, self._has_ended = self._runtime, False
        runtime.totals.repeats.begin_epoch()
        self._start_epoch(loader, first=first)
        is_free = type(self) is WorkerIterator and loader.prefetch_factor == 2
        if (
            is_free
            and not runtime.has_chosen_depth
            and prefetching.may_deepen(loader, is_stream=self.iterable)
        ):
            self._depth = prefetching.Depth(runtime, self._group, self.dataset, self._window)
        runtime.totals.pace.note_start(time.monotonic() - self._asked_at, self._in_sampler)

    def next_batch(self) -> Any:
        handover = self._handover
        handover.check()
        while handover.result is None:
            if not self._open_tasks:
                self._end_epoch()
                raise StopIteration
            due = next(iter(self._open_tasks)) if self._ordered else None
            handover.take(self._group.peek(due, self._time_limit), self._advance)
        return handover.value()

    def next_index(self) -> Any:
        began = time.monotonic()
        try:
            return super().next_index()
        finally:
            self._in_sampler += time.monotonic() - began

    def _end_epoch(self) -> None:
        began, totals = time.monotonic(), self._runtime.totals
        if not self._persistent:
            self._group.finish()
        if not self._has_ended:
            totals.pace.note_end(time.monotonic() - began)
            totals.repeats.end_epoch(self._sampler)
        self._has_ended = True

    def close(self) -> None:
        self._open_tasks.clear()
        self._group.close()

    def _start_workers(self, loader: AnyLoader) -> WorkerGroup:
        job = self._job = (IterableJob if self.iterable else MapJob)(
            dataset=self.dataset,
            collate_fn=loader.collate_fn,
            checks=self._checks,
            worker_init_fn=self.init_function(loader),
            batched=self.batched,
            drop_last=loader.drop_last,
            workers=self._worker_count,
            base_seed=self.base_seed,
            shared_seed=self.shared_seed,
        )
        context = loader.multiprocessing_context
        return runtime_of(loader).start_workers(job, self._spec(), self.policy, context)

    def _spec(self) -> JobSpec:
        pin, recovery = self.pin_function() if self.pins else None, recovery_of(self)
        return JobSpec(self._worker_count, self._window, recovery, caller_may_help=True, pin=pin)

    def _start_epoch(self, loader: AnyLoader, *, first: bool) -> None:
        if self.iterable:  # a new worker has given its data pipe this epoch's seed already
            self._begin_passes(range(self._worker_count), None if first else self.shared_seed)
        self.wrap_sampler(self._wrap)
        for _ in range(self._window):
            self._submit_next()

    def _begin_passes(self, workers: Iterable[int], seed: int | None) -> None:
        for worker in workers:
            self._group.submit(NewPass(seed), worker, wanted=False)

    def _wrap(self, sampler: Iterator[Any]) -> Iterator[Any]:
        return with_replacements(sampler, self, self.base_seed)

    def _advance(self, result: Result) -> Exception | None:
        self._group.remove(result)
        index = self._open_tasks.pop(result.task_id)
        if isinstance(result.error, BaseException):
            self._remember(result.error, result, index)
        elif not self.iterable:
            self._runtime.totals.last_batches.append(index)
        self._round_robin.loads[result.worker] -= 1
        if result.ends_pass:
            if not self._round_robin.active[result.worker]:
                return None  # only a worker's first end marker is replaced with a new task
            self._round_robin.active[result.worker] = False
        if self._depth is None:
            return self._submit_one()
        return self._depth.refill(self._submit_one, self._has_more_than_one_left)

    def _has_more_than_one_left(self) -> bool:
        """A sampler that runs out may draw once more from a generator of the user's."""
        if self.iterable or getattr(self._sampler, "generator", None) is None:
            return True
        return self._num_yielded + len(self._open_tasks) + 2 < len(self)

    def _remember(self, error: BaseException, result: Result, index: Any) -> None:
        reproducing.remember(
            error, self._job, result.worker, index, result.before and result.before.random
        )
        if result.has_killed and (run_log := self._runtime.run_log):
            reproducing.save(error, run_log.folder)

    def _submit_one(self) -> Exception | None:
        try:
            index = self.next_index()
        except StopIteration:
            return None
        except Exception as error:  # raised by the sampler
            return error
        try:
            self._assign(index)
        except LoaderError as error:  # the index cannot be pickled
            return error
        return None

    def _submit_next(self) -> None:
        try:
            index = self.next_index()
        except StopIteration:
            return
        self._assign(index)

    def _assign(self, index: Any) -> None:
        if (worker := self._round_robin.pick()) is not None:
            self._submit(index, worker)

    def _submit(self, index: Any, worker: int) -> int:
        drawn = index.index if isinstance(index, Indices) else index
        size = 1 if not self.batched else len(drawn) if isinstance(drawn, Sized) else 0
        if self.iterable:
            task_id = self._group.submit(size, worker)
        else:
            task_id = self._group.submit(index, worker, samples=size)
        self._open_tasks[task_id] = index
        self._round_robin.loads[worker] += 1
        return task_id
