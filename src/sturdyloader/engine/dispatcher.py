"""The one owner of a group's tasks, workers and slots.

It sends the tasks that the supervisor picks, and receives their results. Every method needs `lock`,
under which no log handler or callback runs: other threads write to the mailbox, and hear through it
and through events. A fault that ends all workers is raised as a `LoaderError`.
"""

import errno
import math
import time
from dataclasses import dataclass, replace

from sturdyloader.bad_samples.budget import SkipBudget, Skips
from sturdyloader.engine import failures
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.failures import Death
from sturdyloader.engine.mailbox import Mailbox
from sturdyloader.engine.pinning import Pinner
from sturdyloader.engine.processes import WorkerHandle, WorkerManager
from sturdyloader.engine.supervisor import Seat, Supervisor
from sturdyloader.events import types as events
from sturdyloader.events.totals import Totals
from sturdyloader.launch.start_method import StartMethodChooser
from sturdyloader.memory.watch import MemoryWatch
from sturdyloader.platform import Channel, allocator, explain_shortage, locks
from sturdyloader.policy import Policy
from sturdyloader.protocol.messages import (
    HUGE,
    QUICK_PART,
    CannotGoOn,
    ResultMessage,
    RetireRequest,
    WorkerReady,
    WorkerWarning,
)
from sturdyloader.protocol.tasks import JobSpec, Signal, Task
from sturdyloader.text.private_text import joined
from sturdyloader.text.units import size_text
from sturdyloader.transport import exceptions
from sturdyloader.transport.codec import COPY_LIMIT, Encoded
from sturdyloader.transport.ring import Ring, Slot


@dataclass(eq=False)
class Dispatcher:
    spec: JobSpec
    policy: Policy
    totals: Totals
    skips: SkipBudget
    ring: Ring
    chooser: StartMethodChooser
    log_file: str | None = None

    def __post_init__(self) -> None:
        self.lock = locks.Lock()
        self.mailbox = Mailbox()
        self.emit = self.totals.events.emit
        self.supervisor = Supervisor(self.spec, self.policy)
        self._may_leave_out = self.policy.on_error != "raise" and self.spec.recovery.keeps_position
        self.last_deaths: dict[int, Death] = {}  # by seat
        self._has_warned_of_shortage = False
        self.is_steady = False  # batches are flowing, and no worker is coming or going
        if isinstance(self.policy.memory_limit, int):
            # A fork that reuses freed memory copies its pages, which no quick reading shows.
            allocator.release_free_memory()
        self.workers = WorkerManager(self.chooser.first_spawner, self.spec, self.policy, self.ring)
        try:  # after the fork, because a fork cannot use a GPU that its parent has touched
            pin = self.spec.pin if self.spec.pin and self.spec.has_device() else None
            self.pinner = Pinner(pin, self.mailbox) if pin else None
        except BaseException:
            self.workers.close(grace=0)
            raise
        self.post = (self.pinner or self.mailbox).post
        self.memory = MemoryWatch(
            self.spec,
            self.policy,
            self.workers,
            self.ring,
            self.totals,
            pinned=self.pinner.undelivered if self.pinner else list,
            parts_of_job=self.chooser.parts_of_job,
        )

    def send_tasks(self) -> None:
        mailbox, supervisor = self.mailbox, self.supervisor
        while mailbox.inbox:
            supervisor.submit(mailbox.inbox.popleft())
            self.memory.on_submit()
        mailbox.wants_slots = True  # set first, so that a slot freed meanwhile wakes the loop
        self.ring.collect()
        admits, lacks_slots = self.memory.admits if self.memory.holds_back else None, False
        passed_over: list[Seat] = []
        if self.spec.workload.is_pool:
            supervisor.reassign()
        while (seat := supervisor.next_seat(passed_over)) is not None:
            task = supervisor.next_task(seat)
            if admits and not admits(task, is_alone := supervisor.is_any_waiting_to_be_alone()):
                if not (is_alone and seat.waiting):
                    break
                passed_over.append(seat)  # the task that has to run alone may be another seat's
            elif self._send(seat, task):
                supervisor.on_sent(seat)
            else:
                passed_over.append(seat)
                lacks_slots = True
        mailbox.wants_slots = lacks_slots

    def recall_parts(self) -> float:
        """Take back the parts that wait behind a slow one. Return when to look again."""
        now, due = time.monotonic(), math.inf
        for worker in self.workers.running.values():
            if now > worker.recall_at:
                # By the second look, a claim that was made just before the first has arrived.
                last = worker.page.recall_parts()
                worker.recall_at = now + QUICK_PART if last is None else math.inf
                if last is not None:
                    self._on_parts(worker.seat, [], last)
            due = min(due, worker.recall_at)
        return due

    def receive_results(self, ready: list[Channel]) -> bool:
        """Read the channels that are `ready`. Return whether there is more to do than send."""
        for channel in ready:
            if worker := self.workers.channels.get(channel):
                self.read(worker)
                self.is_steady &= not channel.ended
        return not self.is_steady

    def _send(self, seat: Seat, task: Task) -> bool:
        """Send `task` unless it had better wait for a slot."""
        ring, worker, slot = self.ring, self.workers.running[seat.index], None
        if task.wanted:
            if self.pinner and self._are_too_many_pinned(self.pinner.undelivered(), seat, task):
                return False
            idle = not seat.running
            # The caller may be waiting for this very task. Then it goes, with or without a slot.
            urgent = idle and (task.seat is None or not ring.awaits(seat.index))
            slot = ring.lend(seat.index, idle=idle, urgent=urgent)
            if slot is None and not urgent:
                return False
        if (poison := self.skips.poison) and task.probe is None:
            for position, ref in enumerate(self.spec.recovery.candidates(task.request)):
                if ref.key in poison:
                    task.excluded[position] = poison[ref.key]
        try:
            worker.send(task, slot, ring)
        except OSError as error:
            if slot is None or error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            ring.reclaim(slot)  # no descriptor is left to pass it with
            worker.send(task, None, ring)
        return True

    def _are_too_many_pinned(self, pinned: list[int], seat: Seat, task: Task) -> bool:
        """Pinned batches have left their slots, but still count towards the ring's limits."""
        may_be_due = task.seat is not None and not seat.running and seat.index not in pinned
        is_full = len(pinned) + len(self.ring.slots) > self.ring.budget
        return bool(pinned) and is_full and not may_be_due

    def read(self, worker: WorkerHandle, *, to_the_end: bool = False) -> None:
        seat, process = worker.seat, worker.process
        if worker.channel.has_unsent:
            worker.channel.flush()
        parts: list[Encoded] = []
        for message, _ in worker.channel.take_arrived(to_the_end=to_the_end):
            if parts and type(message) is not list:
                self._on_parts(seat, parts)
                parts = []
            if type(message) is tuple:
                self._on_result(worker, ResultMessage._make(message))
            elif type(message) is list:
                parts += message
            elif isinstance(message, WorkerReady):
                self.supervisor.on_ready(seat)
            elif isinstance(message, RetireRequest):
                self._on_retirement(worker, message)
            elif isinstance(message, WorkerWarning):
                at = [", at ", worker.sample(message.position).text] if seat.running else []
                sender = joined([str(process), *at])
                event = replace(message.event, process=process, sent_from=sender)
                self.totals.note(event, seat.index, self.spec.workers)
            elif isinstance(message, CannotGoOn):
                raise failures.takeover_error(message, self.last_deaths.get(seat.index))
        if parts:
            self._on_parts(seat, parts)

    def _on_parts(self, seat: Seat, parts: list[Encoded], last: int | None = None) -> None:
        self.supervisor.on_parts(seat, len(parts), last)
        self.totals.batches += len(parts)
        self.mailbox.post_parts(seat.running[0], seat.index, parts)

    def _on_retirement(self, worker: WorkerHandle, message: RetireRequest) -> None:
        worker.retirement = message
        if notice := self.memory.explain_retirement(worker, message.memory):
            self.last_deaths.pop(worker.seat.index, None)
            self.emit(notice)
            self.totals.restarts[worker.seat.index] += 1

    def _on_result(self, worker: WorkerHandle, message: ResultMessage) -> None:
        seat, slot = worker.seat, worker.lent.popleft()
        result = self._result_of(worker, message) if seat.running[0].wanted else None
        if result is not None and not self.supervisor.has_produced:
            self.chooser.keep_method()
        if self.memory.of_calls:  # its result is in the worker and in the slot at once
            self.memory.on_call_end(worker, seat.running[0], 2 * message.needed)
            worker.recall_at = math.inf
            assert result is not None
            result.was_quick = message.slowest[0] < QUICK_PART / 2 and message.needed < COPY_LIMIT
        ends_pass = message.outcome is Signal.END
        update = None if message.during_start else message.update
        self.supervisor.on_result(seat, update, ends_pass=ends_pass)
        if message.load_time or seat.answered == 2:  # the worker has just measured itself
            self.memory.gauge.note_size(worker)
        if result is None:
            return
        if self.spec.positions:
            result.position = seat.position()
        if slot is not None:
            self._publish(slot, message, result)
        if shortage := message.shortage or (message.needed > message.used and self.ring.shortage):
            self._warn_of_shortage(message.needed, shortage)
        self.post(result)

    def _publish(self, slot: Slot, message: ResultMessage, result: Result) -> None:
        try:
            result.lease = self.ring.publish(slot, message.slot_size or slot.size, message.used)
        except OSError as error:
            if error.errno is None:  # raised by a signal handler
                raise
            result.encoded, result.error = None, failures.mapping_error(message.used, error)
        if self.spec.workload.memory_is_per_task and slot.number in self.ring.slots:
            if result.lease is not None:  # a part that is kept must not keep the whole result
                result.lease.must_copy = True
            if slot.size > HUGE:
                self.ring.give_away(slot, result.lease)

    def _warn_of_shortage(self, needed: int, code: int) -> None:
        if not self._has_warned_of_shortage:
            self._has_warned_of_shortage = True
            text = (
                f"the ring cannot grow to hold a batch of {size_text(needed)}, so batches take a "
                f"slower path. {explain_shortage(code)}"
            )
            self.emit(events.Notice(text, "no room in the ring"))

    def _result_of(self, worker: WorkerHandle, message: ResultMessage) -> Result:
        seat, outcome, pace = worker.seat, message.outcome, self.totals.pace
        result = Result(seat.running[0].id, seat.index)
        if self._may_leave_out:
            result.request = seat.running[0].request
        if message.load_time:
            pace.note_load_time(seat.index, message.load_time)
            if not self.spec.workload.is_pool:
                worker.page.profile_rate = pace.profile_rate(self.policy.profile)
        if message.profile:
            pace.note_profile(message.profile)
        if message.slowest[0] > pace.slow_enough:
            slow = worker.sample(message.slowest[1])
            pace.note_slow(slow.sample, slow.text, message.slowest[0])
        if isinstance(outcome, tuple):
            result.encoded = outcome
            self.ring.record_need(message.needed)
        elif not isinstance(outcome, exceptions.PackedException):
            result.batch = outcome
        elif message.during_start:
            result.error = outcome
            result.note = f"sturdyloader: raised while starting {worker.process}."
        else:
            result.error = outcome
            result.note = worker.sample(message.position, message.suspects).note(worker.process)
            result.before = seat.position().latest
        if message.skips:
            shortens = self.spec.recovery.skip_shortens_epoch or outcome is Signal.NOTHING
            result.skips = Skips(message.skips, worker.process, shortens)
        return result
