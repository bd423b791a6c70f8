"""The periodic checks of a pool's processes: for hangs, missed deadlines and growing memory."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader import private_text
from sturdyloader.events import types as events
from sturdyloader.events.wording import indented
from sturdyloader.objects import graph
from sturdyloader.platform import procinfo, waits
from sturdyloader.pool import failures
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.growth import Growth
from sturdyloader.pool.hangs import Alarm, HangDetector, tick_length
from sturdyloader.pool.mailbox import StackRequest
from sturdyloader.pool.stacks import shows_crash, shows_debugger, tidy_stack
from sturdyloader.pool.stalls import Stalls
from sturdyloader.pool.workers import WorkerHandle
from sturdyloader.processes.status import Phase, Status

_RSS_CHECK_SECONDS = 2.0
_GROWTH_CHECK_SHARE = 0.005  # of the loop's time
_STACK_SECONDS = 1.0  # that a worker gets to write its stack
_STACK_CHECK_SECONDS = 0.02  # without growth, after which a dump counts as complete


@dataclass(eq=False)
class StackDump:
    """A stack that has been asked for, and what is to be done with it."""

    worker: WorkerHandle
    then: Callable[[str], None]
    deadline: float
    text: str = ""


class Monitor:
    """It needs the dispatcher's lock."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._workers, self._emit = dispatcher.workers, dispatcher.emit
        self._tick = tick_length(dispatcher.policy)
        self._last_check = self._last_rss_check = time.monotonic()
        self._next_growth_check = self._last_check + _RSS_CHECK_SECONDS
        self._launcher_hangs = HangDetector(dispatcher.policy, may_wait_for_input=False)
        self._dumps: list[StackDump] = []
        monitor = weakref.proxy(self)  # a cycle would keep the pool's descriptors open
        self._stalls = Stalls(
            dispatcher,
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
        self._dispatcher.held_locks.check(workers.running.values())
        self._check_launcher(elapsed)
        while unkillable := workers.enforce_deadlines():
            self._dispatcher.on_exit(unkillable, None, is_dead=False)
        if now - self._last_rss_check > _RSS_CHECK_SECONDS:
            self._last_rss_check = now
            workers.oom.age()
            self._emit(events.Heartbeat())
            for seat, pid in workers.pids.items():
                worker = workers.running[seat]
                worker.memory = procinfo.resident_memory(pid) or worker.memory
            if now >= self._next_growth_check:
                with contextlib.suppress(OSError):  # no descriptor is free just now
                    self._check_growth()
                self._next_growth_check = now + (time.monotonic() - now) / _GROWTH_CHECK_SHARE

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
        if pid is None or not worker.seat.running or worker.channel.ended or worker.hang:
            worker.hangs.reset()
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
        facts = _activity(worker, status), worker.hangs.slow_for
        slow = functools.partial(events.WorkerSlow, *facts, is_left=is_left, process=worker.process)
        self._request_stack(
            worker, lambda stack: None if shows_debugger(stack) else self._emit(slow(stack))
        )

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
            self._emit(events.LauncherSlow(hangs.stuck_for, process=launcher))
        elif alarm is not None:
            # A fork needs no storage before it is ready. Any other launcher may wait for that.
            is_new_fork = self._dispatcher.chooser.forks and not self._workers.spawner_is_ready
            if alarm is not Alarm.STALLED or is_new_fork or waits.is_deadlocked(launcher.pid):
                self._dispatcher.relauncher.on_lost(None, hung=True)

    def _check_growth(self) -> None:
        metrics = self._dispatcher.metrics
        if self._dispatcher.spec.recovery.runs_calls:  # whose memory comes and goes
            return
        if self._dispatcher.policy.max_worker_memory or metrics.has_warned_of_growth:
            return
        workers = [worker for worker in self._workers.running.values() if worker.seat.answered]
        for worker in workers:
            if private := worker.process.pid and procinfo.private_memory(worker.process.pid):
                worker.growth = worker.growth or Growth(private, worker.memory)
                worker.growth.observe(private, worker.memory)
        grown = sum(worker.growth.grown for worker in workers if worker.growth)
        headroom = self._workers.oom.cgroup.headroom()
        if (gauge := self._dispatcher.memory.gauge) and gauge.latest:
            headroom = min(headroom, max(gauge.latest.free, 0))
        for worker in workers:
            if (growth := worker.growth) and growth.is_alarming(grown, headroom):
                metrics.has_warned_of_growth = True
                largest = graph.longest_container(self._dispatcher.chooser.parts_of_job())
                facts = growth.grown, headroom, growth.allocates, private_text.of_path(largest)
                self._emit(events.WorkerGrowing(*facts, process=worker.process))
                return

    def _request_stack(self, worker: WorkerHandle, then: Callable[[str], None]) -> None:
        if worker.page.read().phase is Phase.BOOT:  # the request would kill it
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
    return failures.activity(status.phase, worker.current_sample(status), worker.recovery)
