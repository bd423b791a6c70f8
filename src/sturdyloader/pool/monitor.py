"""The loop's rounds: look for stuck processes, fetch their stacks, and have them replaced."""

import functools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.platform import procinfo
from sturdyloader.policy import Policy
from sturdyloader.pool import failures
from sturdyloader.pool.dispatcher import Dispatcher
from sturdyloader.pool.growth import Growth
from sturdyloader.pool.hangs import Alarm, HangDetector, tick_length
from sturdyloader.pool.link import WorkerHandle
from sturdyloader.pool.mailbox import StackRequest
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.workers import WorkerManager
from sturdyloader.processes.status import Phase, Status

_STACK_SECONDS = 1.0  # that a worker gets to write its stack
_SETTLE_SECONDS = 0.02  # without growth, after which a dump counts as complete
_RSS_CHECK_SECONDS = 2.0
_GROWTH_CHECK_SHARE = 0.005  # of the loop's time
_CRASH = re.compile("^(Fatal Python error|Windows fatal exception)", re.MULTILINE)


@dataclass(eq=False)
class StackDump:
    link: WorkerHandle
    then: Callable[[str], None]
    deadline: float
    dump: str = ""


class Monitor:
    def __init__(
        self, policy: Policy, staff: WorkerManager, traffic: Dispatcher, metrics: Metrics
    ) -> None:
        self._policy = policy
        self._staff = staff
        self._traffic = traffic
        self._metrics = metrics
        self._tick = tick_length(policy)
        self._last_round = self._last_census = time.monotonic()
        self._launcher_vigil = HangDetector(policy, may_wait_for_input=False)
        self._inquiries: list[StackDump] = []
        self._next_weighing = self._last_round + _RSS_CHECK_SECONDS

    def next_round(self) -> float:
        return self._last_round + (_SETTLE_SECONDS if self._inquiries else self._tick)

    def make_round(self) -> None:
        now = time.monotonic()
        # After a long gap the job was suspended, or this thread starved: not the workers' fault.
        elapsed, self._last_round = min(now - self._last_round, 2 * self._tick), now
        self._follow_inquiries(now)
        for link in list(self._staff.links.values()):
            self._look_at(link, elapsed)
        self._look_at_launcher(elapsed)
        if now - self._last_census > _RSS_CHECK_SECONDS:
            self._last_census = now
            self._staff.oom.age()
            self._metrics.summarise()
            for link in self._staff.links.values():
                link.memory = (link.pid and procinfo.resident_memory(link.pid)) or link.memory
            is_settled = self._policy.max_worker_memory or self._metrics.has_warned_of_growth
            if now >= self._next_weighing and not is_settled:
                self._look_for_growth()
                self._next_weighing = now + (time.monotonic() - now) / _GROWTH_CHECK_SHARE

    def _look_for_growth(self) -> None:
        links = [link for link in self._staff.links.values() if link.pid and link.seat.answered]
        for link in links:
            assert link.pid is not None
            if private := procinfo.private_memory(link.pid):
                link.growth = link.growth or Growth(private, link.memory)
                link.growth.observe(private, link.memory)
        grown = sum(link.growth.grown for link in links if link.growth)
        headroom = self._staff.oom.cgroup.headroom()
        for link in links:
            if link.growth and (text := link.growth.warning(grown, headroom)):
                self._metrics.has_warned_of_growth = True
                self._metrics.write(f"{self._traffic.site.of(link.seat.index, link.pid)}, {text}")
                return

    def collect_stacks(self, request: StackRequest) -> None:
        busy = [link for link in self._staff.links.values() if link.seat.running]
        texts: list[str] = []

        def add(heading: str, stack: str) -> None:
            texts.append(f"\n{heading}{_indented(stack)}")
            request.text = "".join(sorted(texts))
            if len(texts) == len(busy):
                request.answered.set()

        for link in busy:
            self._inquire(link, functools.partial(add, self._describe(link, link.page.read())))
        if not busy:
            request.answered.set()

    def _look_at(self, link: WorkerHandle, elapsed: float) -> None:
        if link.pid is None or not link.seat.running or link.channel.ended or link.hang:
            link.vigil.rest()
            return
        place = link.page.read()
        sample = functools.partial(procinfo.activity, link.pid)
        alarm = link.vigil.observe(elapsed, place, link.seat.answered, sample)
        if alarm is Alarm.SLOW:
            text = f"{self._describe(link, place)} for {link.vigil.stuck_for:.3g} s."
            self._inquire(link, lambda stack: self._metrics.warn("slow", text + _indented(stack)))
        elif alarm is not None:
            link.hang = self._cause(alarm), place
            if alarm is Alarm.REPLAY_OVERDUE:
                self._staff.hung_replays.add(link.seat.index)
            self._inquire(link, lambda _: self._staff.kill(link))

    def _cause(self, alarm: Alarm) -> str:
        if alarm is Alarm.OVERDUE:
            return f"over hang_timeout={self._policy.hang_timeout:g} s"
        if alarm is Alarm.REPLAY_OVERDUE:
            return f"over replay_timeout={self._policy.replay_timeout:g} s"
        return "stopped by a signal" if alarm is Alarm.STOPPED else "no CPU use or I/O"

    def _look_at_launcher(self, elapsed: float) -> None:
        pid = self._staff.spawner.launcher_pid
        unborn = [link.key for link in self._staff.links.values() if link.pid is None]
        if pid is None or not unborn:
            self._launcher_vigil.rest()
            return
        place = Status(Phase.START, None, 1, min(unborn))
        sample = functools.partial(procinfo.activity, pid)
        alarm = self._launcher_vigil.observe(elapsed, place, 0, sample)
        if alarm is Alarm.SLOW:
            seconds = self._launcher_vigil.stuck_for
            where = self._traffic.site.of("the launcher of the workers", pid)
            self._metrics.warn("slow", f"{where}, has not started a worker for {seconds:.3g} s.")
        elif alarm is not None:
            self._staff.launcher_lost(None, hung=True)

    def _describe(self, link: WorkerHandle, place: Status) -> str:
        seat, ref = link.seat, None
        if place.phase >= Phase.LOAD and seat.running:
            task = seat.running[0]
            position = place.position if task.probe is None else task.probe
            ref = self._traffic.ref(seat, task, position, link.page.suspects())
        where = self._traffic.site.of(seat.index, link.pid)
        return f"{where}, has made no progress {failures.activity(place.phase, ref)}"

    def _inquire(self, link: WorkerHandle, then: Callable[[str], None]) -> None:
        if link.page.read().phase is Phase.BOOT:  # the request would kill it
            then("")
            return
        if link.hang or not any(inquiry.link is link for inquiry in self._inquiries):
            link.stacks.clear()
            send_signal = functools.partial(self._staff.spawner.signal, link.key)
            link.stacks.request(send_signal, last=link.hang is not None)
        self._inquiries.append(StackDump(link, then, time.monotonic() + _STACK_SECONDS))

    def _follow_inquiries(self, now: float) -> None:
        for inquiry in list(self._inquiries):
            link = inquiry.link
            present = self._staff.links.get(link.seat.index) is link
            dump = link.stacks.read() if present else inquiry.dump
            if present and now < inquiry.deadline and (not dump or dump != inquiry.dump):
                inquiry.dump = dump
                continue
            self._inquiries.remove(inquiry)
            inquiry.then(failures.tidy_stack(dump))
            awaited = any(other.link is link for other in self._inquiries)
            if present and not (awaited or link.hang or _CRASH.search(dump)):
                link.stacks.clear()  # or a later death would be given this stack


def _indented(stack: str) -> str:
    return "".join(f"\n  {line}" for line in stack.splitlines())
