"""A DataLoader's iterators. They advance the sampler and pick workers exactly when torch does."""

import threading
import time
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from sturdyloader import policy as policies
from sturdyloader import torch_private
from sturdyloader.engine.engine import engine_of
from sturdyloader.engine.inline import Inline
from sturdyloader.engine.job import NewPass, Recovery, Signal, Traits
from sturdyloader.engine.mailbox import Result
from sturdyloader.engine.pool import Pool
from sturdyloader.engine.subjects import Draw
from sturdyloader.frontends.handover import Handover
from sturdyloader.frontends.inspection import Check
from sturdyloader.frontends.iterable_job import IterableJob
from sturdyloader.frontends.map_job import MapJob
from sturdyloader.frontends.spares import Spares
from sturdyloader.policy import Policy
from sturdyloader.torch_private import AnyLoader


def iterator_for(loader: AnyLoader, policy: Policy | None, checks: Sequence[Check] = ()) -> Any:
    if loader.num_workers == 0:
        return InProcessIterator(loader, policies.resolve(policy), checks)
    loader.check_worker_number_rationality()
    if uses_threads(loader):
        if checks:
            raise ValueError(
                "checks do not run in thread workers. Use processes, or num_workers=0."
            )
        return torch_private.stock_worker_iterator(loader)
    return WorkerIterator(loader, policies.resolve(policy), checks)


def uses_threads(loader: AnyLoader) -> bool:
    process = getattr(loader.multiprocessing_context, "Process", None)
    return isinstance(process, type) and issubclass(process, threading.Thread)


class InProcessIterator(torch_private.InProcessIterator):
    """torch's own, with a job in place of its fetcher if there is anything to check or mend."""

    def __init__(self, loader: AnyLoader, policy: Policy, checks: Sequence[Check]) -> None:
        super().__init__(loader)
        self._ledger = engine_of(loader).ledger
        if not (checks or policy.retries or policy.on_error != "raise"):
            return
        batched, iterable = self.batched, self.iterable
        job = (IterableJob if iterable else MapJob)(
            loader.dataset, loader.collate_fn, checks, batched, loader.drop_last
        )
        traits = Traits(0, 0, Recovery.REPLAY if iterable else Recovery.REISSUE, batched)
        inline = Inline(job, traits, policy, self._ledger)

        def fetch(index: Any) -> Any:
            if not iterable:
                return inline.load([*index] if batched and isinstance(index, Iterator) else index)
            if (batch := inline.load(len(index) if batched else 1)) is Signal.END:
                raise StopIteration
            return batch

        stock = self.replace_fetcher(fetch)
        if isinstance(job, IterableJob):
            job.adopt(stock)
        elif policy.on_error == "replace":
            self.wrap_sampler(lambda sampler: Spares(sampler, batched, self.base_seed))

    def __next__(self) -> Any:
        began, batch = time.monotonic(), Signal.NOTHING
        while batch is Signal.NOTHING:
            batch = super().__next__()
        self._ledger.batches += 1
        self._ledger.wait_time += time.monotonic() - began
        return batch


class WorkerIterator(torch_private.BaseIterator):
    def __init__(self, loader: AnyLoader, policy: Policy, checks: Sequence[Check]) -> None:
        super().__init__(loader)
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        self._policy = policy
        self._checks = checks
        self._worker_count = loader.num_workers
        self._window = loader.prefetch_factor * loader.num_workers
        self._ordered: bool = getattr(loader, "in_order", True)
        self._persistent = loader.persistent_workers
        self._time_limit = loader.timeout
        self._pool = self._open_pool(loader)
        try:
            self.first_epoch(loader)
        except BaseException:
            self._pool.close()
            raise

    def __next__(self) -> Any:
        batch = super().__next__()
        self._handover.result = None
        return batch

    def begin_epoch(self, loader: AnyLoader, *, first: bool) -> None:
        if not first and not self._pool.is_open:
            self._pool, first = self._open_pool(loader), True
        self._pool.abandon_results()
        self._handover = Handover()
        self._open_tickets: dict[int, None] = {}  # in the order of submission
        self._active = [True] * self._worker_count
        self._loads = [0] * self._worker_count
        self._turn = 0
        if self.iterable:
            for worker in range(self._worker_count):
                # A new worker has given its data pipe this epoch's seed already.
                self._pool.submit(
                    NewPass(None if first else self.shared_seed), worker, wanted=False
                )
        elif self._policy.on_error == "replace":
            self.wrap_sampler(lambda sampler: Spares(sampler, self.batched, self.base_seed))
        for _ in range(self._window):
            self._submit_next()

    def next_batch(self) -> Any:
        handover = self._handover
        handover.check()
        while handover.result is None:
            if not self._open_tickets:
                if not self._persistent:
                    self._pool.close()
                raise StopIteration
            due = next(iter(self._open_tickets)) if self._ordered else None
            handover.take(self._pool.peek(due, self._time_limit), self._advance)
        return handover.value()

    def close(self) -> None:
        self._open_tickets.clear()
        self._pool.close()

    def _open_pool(self, loader: AnyLoader) -> Pool:
        job = (IterableJob if self.iterable else MapJob)(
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
        traits = Traits(
            workers=self._worker_count,
            in_flight=self._window,
            recovery=Recovery.REPLAY if self.iterable else Recovery.REISSUE,
            batched=self.batched,
            may_wait_for_input=self.iterable,
            pin=self.pin_function() if self.pins else None,
        )
        context = loader.multiprocessing_context
        return engine_of(loader).open_pool(job, traits, self._policy, context)

    def _advance(self, result: Result) -> Exception | None:
        self._pool.remove(result)
        del self._open_tickets[result.ticket]
        self._loads[result.worker] -= 1
        if result.ends_pass:
            if not self._active[result.worker]:
                return None  # only a worker's first end marker is replaced with a new task
            self._active[result.worker] = False
        try:
            self._submit_next()
        except Exception as error:  # the sampler's own
            return error
        return None

    def _submit_next(self) -> None:
        try:
            index = self.next_index()
        except StopIteration:
            return
        worker = self._pick_worker()
        if worker is None:
            return
        drawn = index.index if isinstance(index, Draw) else index
        size = 1 if not self.batched else len(drawn) if isinstance(drawn, Sized) else 0
        if self.iterable:
            ticket = self._pool.submit(size, worker)
        else:
            ticket = self._pool.submit(index, worker, samples=size)
        self._open_tickets[ticket] = None
        self._loads[worker] += 1

    def _pick_worker(self) -> int | None:
        for _ in range(self._worker_count):
            worker, self._turn = self._turn, (self._turn + 1) % self._worker_count
            if self._active[worker] and (
                self._ordered or self._loads[worker] < self._window // sum(self._active)
            ):
                return worker
        return None
