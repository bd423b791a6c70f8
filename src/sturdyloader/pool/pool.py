"""One set of workers, as a front end sees it: submit requests, and take their results."""

import copy
import os
import time
import weakref
from typing import Any

from sturdyloader.errors import LoaderError, WorkerHung
from sturdyloader.policy import Policy
from sturdyloader.pool.failures import Site
from sturdyloader.pool.loop import GRACE, Loop
from sturdyloader.pool.mailbox import Result, StackRequest
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.supervisor import Task
from sturdyloader.transport import codec
from sturdyloader.worker.job import Job

_NAP = 1.0  # a wait ends at least this often, so that nothing depends on one wake-up


class WorkerPool:
    """Use it from one thread at a time; `close` may come from any. Dropping it ends the workers."""

    def __init__(self, job: Job, loop: Loop, policy: Policy, metrics: Metrics) -> None:
        self._job = job  # the loop holds it only weakly
        self._loop = loop
        self._mailbox = loop.mailbox
        self._routine = loop.routine
        self._policy = policy
        self._metrics = metrics
        self._owner = os.getpid()
        self._next_ticket = 0
        weakref.finalize(self, _abandon, loop, self._owner).atexit = False

    @property
    def is_open(self) -> bool:
        return self._mailbox.failure is None and os.getpid() == self._owner

    def pid_of(self, worker: int) -> int | None:
        """Wait until a process has this worker's seat. Return None once the pool has closed."""
        while self.is_open:
            if (link := self._loop.staff.links.get(worker)) and link.pid:
                return link.pid
            time.sleep(0.005)
        return None

    def submit(
        self, request: Any, worker: int | None, *, samples: int = 0, wanted: bool = True
    ) -> int:
        """Queue `request` for that worker, or for any, and return its ticket."""
        try:
            data = codec.dumps(request)
        except Exception as error:
            raise codec.unsendable(request, "the sampler's index", error) from error
        task_id, self._next_ticket = self._next_ticket, self._next_ticket + 1
        self._routine.submit(Task(task_id, data, worker, samples, wanted))
        return task_id

    def peek(self, task_id: int | None, timeout: float = 0) -> Result:
        """Wait for that result, or for any, and return it decoded. It stays until `remove`.

        As in torch, `timeout` limits the time between arrivals, and 0 means no limit.
        """
        if os.getpid() != self._owner:
            raise LoaderError(
                f"these workers belong to process {self._owner}, which this one was forked from. "
                "Start a new iteration here."
            )
        if len(self._mailbox.inbox) > 1 and self._mailbox.results:
            self._mailbox.yield_to_loop()
        result = self._look(task_id) or self._wait(task_id, timeout)
        result.decode()
        if result.skips:
            self._admit_omissions(result)
        return result

    def wait_for(self, task_id: int) -> Result:
        """Return a result that is not going to be delivered."""
        result = self._look(task_id) or self._wait(task_id, 0)
        result.encoded = result.lease = None
        self._mailbox.remove(result)
        self._routine.offer_slots()
        return result

    def remove(self, result: Result) -> None:
        self._mailbox.remove(result)
        self._routine.offer_slots()
        if result.error is None and not result.is_empty:
            self._metrics.count_batch(self._policy.stats_interval)

    def abandon_results(self) -> None:
        """Discard the results of all requests so far. Those that are under way still run."""
        self._metrics.pace.resume()
        self._mailbox.abandon_before(self._next_ticket)

    def finish(self) -> None:
        """The epoch is over. Wait for the workers, whose clean-up the caller may rely on."""
        if _abandon(self._loop, self._owner):
            self._loop.join(launcher_too=False)

    def close(self, grace: float = GRACE, *, wait: bool = True) -> None:
        if _abandon(self._loop, self._owner, grace) and wait:
            self._loop.join()

    def _admit_omissions(self, result: Result) -> None:
        refused = self._metrics.skips.charge(
            result.skips, self._policy, result.where, shortens_epoch=result.shortens_epoch
        )
        if refused is not None and result.error is None:
            result.batch, result.error = None, refused
        result.skips = ()

    def _look(self, task_id: int | None) -> Result | None:
        return self._mailbox.oldest() if task_id is None else self._mailbox.results.get(task_id)

    def _wait(self, task_id: int | None, timeout: float) -> Result:
        mailbox = self._mailbox
        began = last_arrival = time.monotonic()
        arrivals = mailbox.arrivals
        try:
            while True:
                failure = mailbox.failure  # read first: results are posted before it
                if result := self._look(task_id):
                    return result
                if failure is not None:
                    raise _fresh_copy(failure)
                if arrivals != mailbox.arrivals:
                    arrivals, last_arrival = mailbox.arrivals, time.monotonic()
                left = last_arrival + timeout - time.monotonic() if timeout else _NAP
                if left <= 0:
                    raise self._timed_out(timeout)
                self._routine.wait(min(left, _NAP))
        finally:
            self._metrics.count_wait(time.monotonic() - began)

    def _timed_out(self, timeout: float) -> WorkerHung:
        request, site = StackRequest(), Site.here()
        self._mailbox.stack_requests.append(request)
        self._mailbox.wake_loop()
        request.answered.wait(2)
        return WorkerHung(
            f"DataLoader timed out after {timeout} seconds{request.text}",
            host=site.host,
            rank=site.rank,
            stack=request.text.strip(),
        )


def _abandon(loop: Loop, owner: int, grace: float = GRACE) -> bool:
    if os.getpid() != owner:
        return False
    loop.ask_to_stop(grace)
    return True


def _fresh_copy(error: LoaderError) -> LoaderError:
    # Raising the stored error would let its traceback keep the caller's frames alive.
    clone = copy.copy(error)
    if error.__cause__ is not None:
        clone.__cause__ = error.__cause__
    return clone
