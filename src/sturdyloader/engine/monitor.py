"""The periodic checks of the workers and their launcher, for hangs and missed deadlines."""

import functools
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.engine import failures
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.failures import shows_crash, shows_debugger, tidy_stack
from sturdyloader.engine.hangs import Alarm, HangDetector, tick_length
from sturdyloader.engine.lifecycle import Lifecycle
from sturdyloader.engine.mailbox import StackRequest
from sturdyloader.engine.processes import WorkerHandle
from sturdyloader.engine.stalls import Stalls
from sturdyloader.events import types as events
from sturdyloader.events.types import indented
from sturdyloader.platform import procinfo
from sturdyloader.platform.job_memory import outrank_trainer
from sturdyloader.protocol.status_page import Phase, Status
from sturdyloader.text.private_text import formatted

_RSS_CHECK_SECONDS = 2.0
_STACK_SECONDS = 1.0  # the time that a worker gets to write its stack
_STACK_CHECK_SECONDS = 0.02  # a dump that has not grown for this long is complete
_SLOW = "{worker}, has made no progress {activity} for {seconds:.3g} s.{sequel}{stack}"
_LEFT_TO_WAIT = (
    " It may only be waiting, as for storage or a lock, so it is left to. The setting hang_timeout "
    "would limit that."
)
_OPENMP = (
    "a forked worker hung in OpenMP, whose threads this process had already started. New workers "
    "compute in one thread. For more, give the Pool a spawn context."
)


@dataclass(eq=False)
class StackDump:
    """A stack that has been asked for, and what is to be done with it."""

    worker: WorkerHandle
    then: Callable[[str], None]
    deadline: float
    text: str = ""


class Monitor:
    """It needs the dispatcher's lock."""

    def __init__(self, dispatcher: Dispatcher, lifecycle: Lifecycle) -> None:
        self._dispatcher, self._lifecycle = dispatcher, lifecycle
        self._workers, self._emit = dispatcher.workers, dispatcher.emit
        self._tick = tick_length(dispatcher.policy)
        self._last_check = time.monotonic()
        self._last_rss_check = -math.inf
        self._launcher_hangs = HangDetector(dispatcher.policy, may_wait_for_input=False)
        self._dumps: list[StackDump] = []
        monitor = weakref.proxy(self)  # a cycle would keep the workers' descriptors open
        self._stalls = Stalls(
            dispatcher,
            lifecycle.held_locks,
            on_stuck=lambda worker, status: monitor._replace(worker, Alarm.STALLED, status),
            on_waiting=lambda worker, status: monitor._log_stack(worker, status, is_left=True),
        )

    @property
    def next_check(self) -> float:
        return self._last_check + (_STACK_CHECK_SECONDS if self._dumps else self._tick)

    def check(self) -> None:
        now, workers = time.monotonic(), self._workers
        # After a long gap the job was suspended, or this thread starved: not the workers' fault.
        elapsed, self._last_check = min(now - self._last_check, 2 * self._tick), now
        self._follow_dumps(now)
        for worker in workers.running.values():
            self._check_worker(worker, elapsed)
        self._stalls.check(elapsed)
        self._lifecycle.held_locks.check(workers.running.values())
        self._check_launcher(elapsed)
        while unkillable := workers.enforce_deadlines():
            self._lifecycle.on_exit(unkillable, None, is_dead=False)
        if now - self._last_rss_check > _RSS_CHECK_SECONDS:
            self._last_rss_check = now
            workers.oom.age()
            outrank_trainer(workers.pids.values(), workers.oom.cgroup.limit())
            self._emit(events.Heartbeat())
            for seat, pid in workers.pids.items():
                worker = workers.running[seat]
                worker.memory = procinfo.resident_memory(pid) or worker.memory
            self._dispatcher.memory.check_growth()

    def collect_stacks(self, request: StackRequest) -> None:
        busy = [worker for worker in self._workers.running.values() if worker.seat.running]
        texts: list[str] = []

        def add(heading: str, stack: str) -> None:
            texts.append(f"\n{heading}{indented(stack)}")
            request.text = "".join(sorted(texts))
            if len(texts) == len(busy):
                request.answered.set()

        for worker in busy:
            heading = (
                f"{worker.process}, has made no progress {_activity(worker, worker.page.read())}"
            )
            self._request_stack(worker, functools.partial(add, heading))
        if not busy:
            request.answered.set()

    def _check_worker(self, worker: WorkerHandle, elapsed: float) -> None:
        pid = worker.process.pid
        is_awaited = worker.seat.running or (
            not worker.seat.is_ready and self._dispatcher.supervisor.lacks_ready_worker
        )
        if pid is None or not is_awaited or worker.channel.ended or worker.hang:
            worker.hangs.reset()
            return
        may_hang = worker.spec.workload.is_pool and worker.hangs.stuck_for and not worker.abandon_at
        if may_hang and procinfo.hangs_in_openmp(pid):
            worker.has_hung_in_openmp = self._workers.avoids_openmp = True
            self._emit(events.Notice(_OPENMP, once=True))
            self._workers.kill(worker, for_a_rerun=True)
            return
        status, measure = worker.page.read(), functools.partial(procinfo.activity, pid)
        alarm = worker.hangs.observe(elapsed, status, worker.seat.answered, measure)
        if alarm is Alarm.SLOW:
            self._log_stack(worker, status, is_left=False)
        elif alarm is Alarm.STALLED:
            if worker not in self._stalls and not any(
                dump.worker is worker for dump in self._dumps
            ):
                self._request_stack(worker, functools.partial(self._examine, worker, status))
        elif alarm is not None:
            self._replace(worker, alarm, status)

    def _log_stack(self, worker: WorkerHandle, status: Status, *, is_left: bool) -> None:
        facts = {
            "worker": worker.process,
            "activity": _activity(worker, status),
            "seconds": worker.hangs.slow_for,
            "sequel": _LEFT_TO_WAIT * is_left,
        }

        def log(stack: str) -> None:
            if not shows_debugger(stack):
                text = formatted(_SLOW, **facts, stack=indented(stack))
                self._emit(events.Notice(text, "slow", process=worker.process))

        self._request_stack(worker, log)

    def _examine(self, worker: WorkerHandle, status: Status, stack: str) -> None:
        if shows_debugger(stack):  # it waits for a person
            worker.hangs.reset()
        else:
            self._stalls.add(worker, status)

    def _replace(self, worker: WorkerHandle, alarm: Alarm, status: Status) -> None:
        self._workers.mark_hung(worker, alarm, status)
        self._request_stack(worker, functools.partial(self._end_hung, worker))

    def _end_hung(self, worker: WorkerHandle, stack: str) -> None:
        if shows_debugger(stack):  # it waits for a person
            worker.hang = None
        else:
            self._workers.kill(worker, for_a_rerun=True)

    def _check_launcher(self, elapsed: float) -> None:
        launcher, hangs = self._workers.launcher, self._launcher_hangs
        awaited = [each.key for each in self._workers.running.values() if not each.process.pid]
        if launcher.pid is None or not awaited:
            hangs.reset()
            return
        measure = functools.partial(procinfo.activity, launcher.pid)
        alarm = hangs.observe(elapsed, Status(Phase.START, None, 1, min(awaited)), 0, measure)
        if alarm is Alarm.SLOW:
            text = f"{launcher}, has not started a worker for {hangs.stuck_for:.3g} s."
            self._emit(events.Notice(text, "slow", process=launcher))
        elif alarm is not None:
            # A fork needs no storage before it is ready. Any other launcher may wait for that.
            is_new_fork = self._dispatcher.chooser.forks and not self._workers.spawner_is_ready
            if alarm is not Alarm.STALLED or is_new_fork or procinfo.is_deadlocked(launcher.pid):
                self._lifecycle.relauncher.on_lost(None, hung=True)

    def _request_stack(self, worker: WorkerHandle, then: Callable[[str], None]) -> None:
        if (
            worker.page.read().phase is Phase.BOOT
        ):  # it has no handler yet, so a signal would kill it
            then("")
            return
        if worker.hang or not any(dump.worker is worker for dump in self._dumps):
            worker.stacks.clear()
            send_signal = functools.partial(self._workers.spawner.signal, worker.key)
            worker.stacks.request(send_signal, last=worker.hang is not None)
        worker.hangs.disturb()
        self._dumps.append(StackDump(worker, then, time.monotonic() + _STACK_SECONDS))

    def _follow_dumps(self, now: float) -> None:
        for dump in list(self._dumps):
            worker = dump.worker
            worker.hangs.disturb()
            is_running = worker.channel in self._workers.channels
            text = worker.stacks.read() if is_running else dump.text
            if is_running and now < dump.deadline and (not text or text != dump.text):
                dump.text = text
                continue
            self._dumps.remove(dump)
            dump.then(tidy_stack(text))
            is_awaited = any(other.worker is worker for other in self._dumps)
            if is_running and not (is_awaited or worker.hang or shows_crash(text)):
                worker.stacks.clear()  # or a later death would be given this stack


def _activity(worker: WorkerHandle, status: Status) -> str:
    return failures.activity(status.phase, worker.current_sample(status), worker.spec.workload)
