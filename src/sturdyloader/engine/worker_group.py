"""One set of workers, as a front end sees it: submit tasks, and take their results."""

import functools
import itertools
import math
import os
import pickle
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sturdyloader.engine import delivery
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.loop import GRACE, SHORT_GRACE, Loop
from sturdyloader.engine.mailbox import StackRequest
from sturdyloader.errors import LoaderError, WorkerHung
from sturdyloader.events import bus
from sturdyloader.platform.ranks import this_process
from sturdyloader.protocol.tasks import Task
from sturdyloader.transport import codec

Callback = Callable[[Result], None]

_USUAL_FREE, _MOST_AHEAD = 2 << 30, 4 << 30  # bytes
_LONGEST_WAIT = 1.0  # so that nothing depends on a single wake-up


class WorkerGroup:
    """Any thread may submit and close, and one at a time may wait for results.

    Dropping it ends the workers.
    """

    def __init__(self, job: object, loop: Loop) -> None:
        self._job = job  # the loop holds it only weakly
        self._loop = loop
        self._mailbox = loop.mailbox
        self._fast_path = loop.fast_path
        self._policy = loop.dispatcher.policy
        self._totals = loop.dispatcher.totals
        self._owner = os.getpid()
        self._ids = itertools.count()
        weakref.finalize(self, _stop, loop, self._owner).atexit = False

    @property
    def is_open(self) -> bool:
        return self._mailbox.failure is None and os.getpid() == self._owner

    @property
    def busy_workers(self) -> int:
        workers = self._loop.dispatcher.workers.channels.values()
        return sum(bool(worker.seat.running) for worker in workers)

    def raise_unseen_failure(self) -> None:
        """Raise what has ended the workers while nobody was waiting for them."""
        is_news = self._mailbox.has_unseen_failure and not self._fast_path.is_interrupted
        if is_news and os.getpid() == self._owner:
            raise self._mailbox.copy_of_failure()

    def pid_of(self, worker: int) -> int | None:
        """Wait until a process has this worker's seat. Return None once the workers have ended."""
        while self.is_open and not self._loop.lifecycle.relauncher.is_suspended:
            if pid := self._loop.dispatcher.workers.pids.get(worker):
                return pid
            self._mailbox.run_errand()
            time.sleep(0.005)
        return None

    def submit(
        self, request: Any, worker: int | None, callback: Callback | None = None, **options: Any
    ) -> int:
        """Queue `request` for that worker, or for any, and return the id of its `Task`.

        With a `callback`, the decoded result goes to that, in a thread of its own.
        """
        try:
            data = codec.dumps(request)
        except Exception as error:
            raise codec.unsendable(request, "the sampler's index", error) from error
        task = Task(next(self._ids), data, worker, **options)
        task.callback = callback and functools.partial(_call_back, self._loop.dispatcher, callback)
        self._mailbox.submit(task)
        # On the fast path results are received only by a caller that waits for one.
        (self._mailbox.wake_loop if callback else self._fast_path.dispatch)()
        return task.id

    def peek(self, task_id: int | None, timeout: float = 0) -> Result:
        """Wait for that result, or for any, and return it decoded. It stays until `remove`.

        Results hold slots, so take those of one worker in the order of their tasks.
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
        _open(result, self._loop.dispatcher)
        bus.flush()
        return result

    def wait_for(self, task_id: int) -> Result:
        """Return a result that is not going to be delivered."""
        result = self._look(task_id) or self._wait(task_id, 0)
        result.encoded = result.lease = None
        self._mailbox.remove(result)
        self._fast_path.offer_slots()
        return result

    def remove(self, result: Result) -> None:
        self._mailbox.remove(result)
        self._fast_path.offer_slots()

    def count_delivery(self, began: float, in_sampler: float = 0) -> float:
        """The caller has its batch, for which it asked at `began`. Return how long that took."""
        self._totals.pace.note_wait(seconds := time.monotonic() - began, in_sampler)
        self._totals.count_batch(self._policy.stats_interval)
        return seconds

    def allow_in_flight(self, tasks: int) -> int:
        """Make room for up to that many, as far as memory is plentiful. Return for how many."""
        ring, least = self._loop.dispatcher.ring, self._loop.dispatcher.spec.in_flight
        free = self.free_memory
        spare = min(((_USUAL_FREE if free is None else free) + ring.memory) // 8, _MOST_AHEAD)
        tasks = max(min(tasks, spare // max(ring.largest_batch, 1), ring.budget), least)
        ring.set_in_flight(tasks)
        return tasks

    @property
    def ready(self) -> int:
        return len(self._mailbox.results)

    def abandon_results(self) -> None:
        """Discard the results of all tasks so far that have no callback. The tasks still run."""
        self._totals.pace.resume()
        self._mailbox.abandon()

    def finish(self) -> None:
        """The epoch is over. Wait for the workers, whose clean-up the caller may rely on."""
        if _stop(self._loop, self._owner):
            self._loop.join(launcher_too=False)

    def drain(self) -> None:
        """All tasks have settled. The workers end when they are done, however long that takes."""
        self._mailbox.is_draining = True
        self._mailbox.wake_loop()

    @property
    def free_memory(self) -> int | None:
        rooms = self._loop.dispatcher.memory.gauge.rooms
        return rooms.soft.free if rooms else None

    def name_of(self, worker: int) -> str:
        return self._loop.dispatcher.workers.name_of(worker) or f"sturdyloader-worker-{worker}"

    def wait_until_stopped(self, seconds: float) -> bool:
        """Return whether the workers have ended and cleaned up by then."""
        return os.getpid() != self._owner or self._loop.wait_until_stopped(seconds)

    def close(self, grace: float = GRACE, *, wait: bool = True) -> None:
        if _stop(self._loop, self._owner, grace) and wait:
            self._loop.join()

    def _look(self, task_id: int | None) -> Result | None:
        return self._mailbox.oldest() if task_id is None else self._mailbox.results.get(task_id)

    def _wait(self, task_id: int | None, timeout: float) -> Result:
        mailbox = self._mailbox
        last_arrival = time.monotonic()
        arrivals = mailbox.arrivals
        while True:
            failure = mailbox.failure  # first, so that results from before it are delivered
            bus.flush()
            if result := self._look(task_id):
                return result
            mailbox.is_in_demand = True
            if failure is not None:
                delivery.stop_trainer_if_unhandled(failure)
                raise mailbox.copy_of_failure()
            if mailbox.run_errand() or arrivals != mailbox.arrivals:
                arrivals, last_arrival = mailbox.arrivals, time.monotonic()
            left = last_arrival + timeout - time.monotonic() if timeout else _LONGEST_WAIT
            if left <= 0:
                raise self._timed_out(timeout)
            self._fast_path.wait(min(left, _LONGEST_WAIT))

    def _timed_out(self, timeout: float) -> WorkerHung:
        request, trainer = StackRequest(), this_process()
        self._mailbox.stack_requests.append(request)
        self._mailbox.wake_loop()
        request.answered.wait(2)
        text = f"DataLoader timed out after {timeout} seconds{request.text}"
        return WorkerHung(text, host=trainer.host, rank=trainer.rank, stack=request.text.strip())


def _open(result: Result, dispatcher: Dispatcher) -> None:
    result.decode()
    if result.request and (dispatcher.skips.samples or result.skips):
        request, result.request, recovery = result.request, b"", dispatcher.spec.recovery
        if recovery.skip_shortens_epoch:
            dispatcher.skips.note_step(result.worker, ends_pass=result.ends_pass)
        elif result.error is None:
            dispatcher.skips.note_loaded(pickle.loads(request), result.skips, recovery)
    if result.skips:
        refused = dispatcher.skips.charge(result.skips, dispatcher.policy, dispatcher.spec.recovery)
        if refused is not None and result.error is None:
            result.batch, result.error = None, refused
        result.skips = None


def _call_back(dispatcher: Dispatcher, callback: Callback, result: Result) -> None:
    had_slot = result.lease is not None
    _open(result, dispatcher)
    if had_slot or (
        dispatcher.mailbox.wants_slots and result.parts_left is None
    ):  # a task may be waiting for it
        dispatcher.mailbox.wake_loop()
    if result.error is None and result.parts_left is None:
        dispatcher.totals.count_batch(None)
    callback(result)


def _stop(loop: Loop, owner: int, grace: float = GRACE) -> bool:
    if os.getpid() != owner:
        return False
    loop.ask_to_stop(grace)
    return True


@dataclass(frozen=True)
class WorkerView:
    """Stands where the stock classes have a `Process`. Ending one worker through it ends all."""

    _group: WorkerGroup
    _worker: int
    daemon = True

    @property
    def name(self) -> str:
        return self._group.name_of(self._worker)

    @property
    def pid(self) -> int | None:
        return self._group.pid_of(self._worker)

    ident = pid

    @property
    def exitcode(self) -> int | None:
        return None if self.is_alive() else 0

    def is_alive(self) -> bool:
        return self._group.is_open

    def terminate(self) -> None:
        self._group.close(SHORT_GRACE, wait=False)

    def kill(self) -> None:
        self._group.close(0, wait=False)

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0 and self._group.is_open:
            self._group.wait_until_stopped(min(left, 1))
        if not self._group.is_open:
            self._group.close()

    def close(self) -> None:
        pass
