"""The one owner of a group's tasks, workers and slots.

It sends tasks and receives results. It tells the supervisor what has happened, and carries out what
that decides. Every method needs `lock`, under which no log handler or callback runs: other threads
write to the mailbox, and hear through it and through events. A fault that ends all workers is
raised as a `LoaderError`.
"""

import errno
import math
import time
import weakref
from dataclasses import dataclass, replace

from sturdyloader.bad_samples.budget import SkipBudget, Skips
from sturdyloader.engine import failures, supervisor
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.failures import Death
from sturdyloader.engine.held_locks import HeldLocks
from sturdyloader.engine.mailbox import Mailbox
from sturdyloader.engine.pinning import Pinner
from sturdyloader.engine.processes import WorkerHandle, WorkerManager
from sturdyloader.engine.relaunching import Relauncher
from sturdyloader.engine.supervisor import Action, Decision, Reason, Seat, Supervisor
from sturdyloader.errors import LoaderError
from sturdyloader.events import types as events
from sturdyloader.events.totals import Totals
from sturdyloader.launch import launcher_messages
from sturdyloader.launch.launcher_messages import LauncherLost
from sturdyloader.launch.start_method import StartMethodChooser
from sturdyloader.memory.watch import MemoryWatch
from sturdyloader.platform import Channel, error_number, explain_shortage, locks
from sturdyloader.policy import Policy
from sturdyloader.protocol.messages import (
    HUGE,
    QUICK_PART,
    CannotGoOn,
    Ending,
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
        self._supervisor = Supervisor(self.spec, self.policy)
        self._may_leave_out = self.policy.on_error != "raise" and self.spec.recovery.keeps_position
        self._last_deaths: dict[int, Death] = {}  # by seat
        self.held_locks = HeldLocks(self.chooser.parts_of_job, self.policy)
        self._has_warned_of_shortage = False
        self.is_steady = False  # batches are flowing, and no worker is coming or going
        self.workers = WorkerManager(self.chooser.first_spawner, self.spec, self.policy, self.ring)
        try:  # after the fork, because a fork cannot use a GPU that its parent has touched
            pin = self.spec.pin if self.spec.pin and self.spec.has_device() else None
            self.pinner = Pinner(pin, self.mailbox) if pin else None
        except BaseException:
            self.workers.close(grace=0)
            raise
        self._post = (self.pinner or self.mailbox).post
        self.memory = MemoryWatch(
            self.spec,
            self.policy,
            self.workers,
            self.ring,
            self.totals,
            pinned=self.pinner.undelivered if self.pinner else list,
            parts_of_job=self.chooser.parts_of_job,
        )
        dispatcher = weakref.proxy(self)  # a cycle would keep its descriptors open
        self.relauncher = Relauncher(
            workers=self.workers,
            supervisor=self._supervisor,
            chooser=self.chooser,
            mailbox=self.mailbox,
            totals=self.totals,
            held_locks=self.held_locks,
            policy=self.policy,
            runs_unasked=self.spec.workload.runs_unasked,
            read_to_the_end=lambda worker: dispatcher._read(worker, to_the_end=True),
        )

    def check_if_steady(self) -> None:
        is_changing = self.needs_polling or self.workers.awaits_pids
        self.is_steady = self._supervisor.has_produced and not is_changing

    @property
    def needs_polling(self) -> bool:
        """Whether a start or an exit is under way that no channel will announce."""
        is_refused = any(seat.refusals for seat in self._supervisor.seats)
        return is_refused or any(channel.ended for channel in self.workers.channels)

    # Tasks and results.

    def send_tasks(self) -> None:
        mailbox, supervisor = self.mailbox, self._supervisor
        while mailbox.inbox:
            supervisor.submit(mailbox.inbox.popleft())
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
                self._read(worker)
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

    def _read(self, worker: WorkerHandle, *, to_the_end: bool = False) -> None:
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
                self._supervisor.on_ready(seat)
            elif isinstance(message, RetireRequest):
                self._on_retirement(worker, message)
            elif isinstance(message, WorkerWarning):
                at = [", at ", worker.sample(message.position).text] if seat.running else []
                sender = joined([str(process), *at])
                event = replace(message.event, process=process, sent_from=sender)
                self.totals.note(event, seat.index, self.spec.workers)
            elif isinstance(message, CannotGoOn):
                raise failures.takeover_error(message, self._last_deaths.get(seat.index))
        if parts:
            self._on_parts(seat, parts)

    def _on_parts(self, seat: Seat, parts: list[Encoded], last: int | None = None) -> None:
        self._supervisor.on_parts(seat, len(parts), last)
        self.totals.batches += len(parts)
        self.mailbox.post_parts(seat.running[0], seat.index, parts)

    def _on_retirement(self, worker: WorkerHandle, message: RetireRequest) -> None:
        worker.retirement = message
        if notice := self.memory.explain_retirement(worker, message.memory):
            self._last_deaths.pop(worker.seat.index, None)
            self.emit(notice)
            self.totals.restarts[worker.seat.index] += 1

    def _on_result(self, worker: WorkerHandle, message: ResultMessage) -> None:
        seat, slot = worker.seat, worker.lent.popleft()
        result = self._result_of(worker, message) if seat.running[0].wanted else None
        if result is not None and not self._supervisor.has_produced:
            self.chooser.keep_method()
        if self.memory.of_calls:  # its result is in the worker and in the slot at once
            self.memory.on_call_end(worker, seat.running[0], 2 * message.needed)
            worker.recall_at = math.inf
            assert result is not None
            result.was_quick = message.slowest[0] < QUICK_PART / 2 and message.needed < COPY_LIMIT
        ends_pass = message.outcome is Signal.END
        update = None if message.during_start else message.update
        self._supervisor.on_result(seat, update, ends_pass=ends_pass)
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
        self._post(result)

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

    # Starts and deaths.

    def start_workers(self) -> None:
        """Fill the empty seats."""
        for seat in () if self.is_steady else self._supervisor.seats:
            is_over = self.mailbox.is_draining and seat.ending is not Ending.NONE
            if not (seat.occupied or is_over) and seat.start_at <= time.monotonic():
                try:
                    self.workers.start(seat, may_dump_core=not self.totals.has_dumped_core)
                    self._supervisor.on_start(seat)
                except OSError as error:
                    self._on_refused(seat, error_number(error))

    def drain(self) -> bool:
        """Have each worker end once it has nothing more to do. Return whether all have."""
        for worker in self.workers.running.values():
            if not worker.page.is_asked_to_retire:
                self.workers.retire(worker.seat.index, None)
        return not self.workers.running and not any(s.refusals for s in self._supervisor.seats)

    @property
    def lacks_ready_worker(self) -> bool:
        return self._supervisor.lacks_ready_worker

    def reap_workers(self) -> None:
        """Act on the spawner's news: which processes have started, and which have ended."""
        workers, spawner, self.is_steady = self.workers, self.workers.spawner, False
        for message in spawner.messages():
            if workers.spawner is not spawner:
                return
            if isinstance(message, launcher_messages.Ready):
                workers.spawner_is_ready, self.chooser.files = True, message.files
                if self.log_file and spawner.control is not None:
                    spawner.control.send(launcher_messages.LogEnding(self.log_file))
            elif isinstance(message, launcher_messages.Unforkable):
                self.chooser.use_fresh_workers(message.reason)
                self._change_spawner()
            elif isinstance(message, LauncherLost):
                self.relauncher.on_lost(message.code)
            elif isinstance(message, launcher_messages.Terminated):
                self.relauncher.on_terminated()
            elif (
                isinstance(message, launcher_messages.LetGo)
                or (worker := workers.find(message.key)) is None
            ):
                continue
            elif isinstance(message, launcher_messages.Started):
                workers.set_pid(worker, message.pid)
                self._supervisor.on_started(worker.seat)
            elif isinstance(message, launcher_messages.Refused):
                workers.remove(worker, is_dead=True)
                self._on_refused(worker.seat, message.error_number)
            else:
                worker.memory = max(worker.memory, message.peak_memory)
                self.on_exit(worker, message.code, is_dead=True)

    def on_exit(self, worker: WorkerHandle, code: int | None, *, is_dead: bool) -> None:
        self._read(worker, to_the_end=True)  # keep the results that it had finished
        seat = worker.seat
        if worker.retirement is not None:
            self.workers.remove(worker, is_dead=is_dead)
            self._supervisor.on_retire(seat, worker.retirement)
            return
        if worker.has_hung_in_openmp:
            self.workers.remove(worker, is_dead=is_dead)
            self._supervisor.on_retire(seat, RetireRequest())
            return
        death = self.workers.handle_exit(worker, code, is_dead=is_dead)
        self._last_deaths[seat.index] = death
        if self.memory.of_calls and death.sample and death.event.out_of_memory:
            added = worker.memory - worker.page.idle_memory
            self.memory.on_call_end(worker, seat.running[0], added)
            worker.is_blameless = self.memory.lacked_room(added)
        self.held_locks.suspect(death.leading_to)
        if death.may_have_dumped_core:  # more core files would add nothing, and may fill the disk
            self.totals.has_dumped_core = True
            self.workers.forbid_core_files()
        if worker.has_used_up_replay:
            self._supervisor.on_replay_overdue(seat)
        causes = {"from_outside": death.from_outside, "out_of_memory": death.event.out_of_memory}
        if worker.is_blameless and death.event.out_of_memory:
            decision = self._supervisor.on_blameless_death(seat, death.status)
        else:
            decision = self._supervisor.on_death(seat, death.status, time.monotonic(), **causes)
        self.totals.faults.append(death.fault)
        self.emit(replace(death.event, is_final=decision.action is not Action.RESTART))
        failed = None
        if decision.action is not Action.RESTART:
            failed = self._carry_out(decision, seat, death)
        self.totals.restarts[seat.index] += 1
        if failed is not None:  # last, so that `stats()` is right when the caller gets it
            self._post(failed)

    def stop_workers(self) -> bool:
        """Return whether all have ended in good order. If so, the spawner is left running."""
        workers = self.workers
        if workers.spawner_is_ready:
            mailbox = self.mailbox
            if self.spec.workload.is_pool:
                workers.run_sigterm_handlers()
            workers.stop_all(lambda: mailbox.stop_by or 0, lambda: mailbox.clean_up_by)
        if not (in_order := workers.spawner_is_ready and not workers.running):
            workers.close(grace=0)
        return in_order

    def _carry_out(self, decision: Decision, seat: Seat, death: Death) -> Result | None:
        """Return the result of a task that has failed."""
        if decision.action is Action.CHANGE_START_METHOD:
            starting = decision.reason is Reason.CANNOT_START and not death.lacks_main_guard
            if self.chooser.fall_back(self.mailbox.run_in_caller, while_starting=starting):
                self._change_spawner()
                return None
            decision = self._supervisor.on_start_method_kept(decision)
        error = failures.death_error(decision, death, self.policy, self.spec)
        if self.chooser.obstacle and not self._supervisor.has_produced:
            error.args = (f"{error}\n{self.chooser.obstacle}",)
        if decision.action is Action.FAIL_GROUP:
            raise error
        assert decision.task is not None and death.sample is not None
        if decision.action is Action.EXCLUDE:
            reason = exceptions.pack(error)
            if not decision.task.has_own_draws:  # or else it may well load next time
                self.skips.poison[death.sample.key] = reason
            self._supervisor.exclude(seat, decision.task, reason)
            return None
        before = seat.position().latest
        self._supervisor.fail_task(seat, decision.task)
        return Result(decision.task.id, seat.index, error=error, has_killed=True, before=before)

    def _change_spawner(self) -> None:
        self.workers.close(grace=1)
        self._supervisor.reset_deaths()
        self.workers.spawner = self.chooser.new_spawner()

    def _on_refused(self, seat: Seat, code: int | None) -> None:
        text = f"worker {seat.index} of {self.spec.workers} cannot be started. "
        text += explain_shortage(code or errno.EAGAIN)
        if self._supervisor.on_start_refused(seat, time.monotonic()) is Action.FAIL_GROUP:
            raise LoaderError(text)
        if seat.refusals == len(supervisor.RETRY_DELAYS) + 1:
            self.emit(events.Notice(f"{text} The others carry on meanwhile.", "start refused"))
