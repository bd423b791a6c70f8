"""The one owner of a pool's tasks, workers and slots.

It sends tasks and receives results. It tells the supervisor what has happened, and carries out what
that decides. Every method needs `lock`, under which no log handler or callback runs: other threads
write to the mailbox, and hear through it and through events. A fault that ends the pool is raised,
as a `LoaderError`.
"""

import errno
import time
import weakref
from dataclasses import dataclass, replace

from sturdyloader.contract.messages import (
    HUGE,
    CannotGoOn,
    ResultMessage,
    RetireRequest,
    WorkerWarning,
)
from sturdyloader.contract.task import JobSpec, Signal, Task
from sturdyloader.errors import LoaderError
from sturdyloader.events import types as events
from sturdyloader.platform import Channel, error_number, explain_shortage, locks
from sturdyloader.policy import Policy
from sturdyloader.pool import failures, supervisor
from sturdyloader.pool.failures import Death
from sturdyloader.pool.held_locks import HeldLocks
from sturdyloader.pool.mailbox import Mailbox, Result
from sturdyloader.pool.memory_watch import MemoryWatch
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.pinning import Pinner
from sturdyloader.pool.relaunching import Relauncher
from sturdyloader.pool.skip_budget import Skips
from sturdyloader.pool.start_method import StartMethodChooser
from sturdyloader.pool.supervisor import Action, Decision, Reason, Seat, Supervisor
from sturdyloader.pool.workers import WorkerHandle, WorkerManager
from sturdyloader.processes import protocol
from sturdyloader.processes.protocol import LauncherLost
from sturdyloader.transport import exceptions
from sturdyloader.transport.ring import Ring


@dataclass(eq=False)
class Dispatcher:
    spec: JobSpec
    policy: Policy
    metrics: Metrics
    ring: Ring
    chooser: StartMethodChooser

    def __post_init__(self) -> None:
        self.lock = locks.Lock()
        self.mailbox = Mailbox()
        self.emit = self.metrics.events.emit
        self._supervisor = Supervisor(self.spec, self.policy)
        self._last_deaths: dict[int, Death] = {}  # by seat
        self.held_locks = HeldLocks(self.chooser.parts_of_job, self.policy)
        self._has_warned_of_shortage = False
        self.workers = WorkerManager(self.chooser.first_spawner, self.spec, self.policy, self.ring)
        try:  # only now, as a fork cannot use a GPU that its parent has asked for
            pin = self.spec.pin if self.spec.pin and self.spec.has_device() else None
            self.pinner = Pinner(pin, self.mailbox) if pin else None
        except BaseException:
            self.workers.close(grace=0)
            raise
        self._post = (self.pinner or self.mailbox).post
        self.memory = MemoryWatch(
            self.policy.memory_limit, self.spec, self.workers, self.ring, self.metrics, self.pinner
        )
        self.calls = self.memory.calls
        dispatcher = weakref.proxy(self)  # a cycle would keep its descriptors open
        self.relauncher = Relauncher(
            *(self.workers, self._supervisor, self.chooser, self.mailbox, self.metrics),
            *(self.held_locks, self.policy, self.calls is not None),
            lambda worker: dispatcher._read(worker, to_the_end=True),
        )

    @property
    def needs_polling(self) -> bool:
        """Whether something is under way that only the passing of time will show."""
        is_refused = any(seat.refusals for seat in self._supervisor.seats)
        return is_refused or any(channel.ended for channel in self.workers.channels)

    @property
    def is_steady(self) -> bool:
        """Whether batches are flowing, and no worker is coming or going."""
        is_changing = self.needs_polling or self.workers.awaits_pids
        return self._supervisor.has_produced and not is_changing

    # Tasks and results.

    def dispatch(self) -> None:
        mailbox = self.mailbox
        while mailbox.inbox:
            self._supervisor.submit(mailbox.inbox.popleft())
        mailbox.wants_slots = True  # first, so that no slot comes free unnoticed
        self.ring.collect()
        batches = self.memory.batches
        admits = self.calls.admits if self.calls else batches.admits if batches.holds_back else None
        mailbox.wants_slots = self._supervisor.dispatch(self._send, admits)

    def receive(self, ready: list[Channel]) -> bool:
        """Read the channels that are `ready`. Return whether a worker has hung up."""
        has_ended = False
        for channel in ready:
            if worker := self.workers.channels.get(channel):
                self._read(worker)
                has_ended = has_ended or channel.ended
        if self._supervisor.has_produced:
            self.chooser.keep_method()
        return has_ended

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
        if (poison := self.metrics.skips.poison) and task.probe is None:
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
        for message, _ in worker.channel.take_arrived(to_the_end=to_the_end):
            if type(message) is tuple:
                self._on_result(worker, ResultMessage._make(message))
            elif isinstance(message, RetireRequest):
                self._on_retirement(worker, message)
            elif isinstance(message, WorkerWarning):
                sample = worker.sample(message.position).text if seat.running else None
                event = replace(message.event, process=process, sample=sample)
                self.metrics.note(event, seat.index, self.spec.workers)
            elif isinstance(message, CannotGoOn):
                raise failures.takeover_error(message, self._last_deaths.get(seat.index))

    def _on_retirement(self, worker: WorkerHandle, message: RetireRequest) -> None:
        worker.retirement = message.checkpoint
        if message.memory and (limit := self.policy.max_worker_memory):
            event = events.WorkerRetired(message.memory, limit)
        elif worker.retires_for is not None:
            event = events.WorkerRetired(worker.sizes.grown, worker.retires_for.limit, True)
        else:
            return
        self._last_deaths.pop(worker.seat.index, None)
        self.emit(replace(event, process=worker.process))
        self.metrics.restarts[worker.seat.index] += 1

    def _on_result(self, worker: WorkerHandle, message: ResultMessage) -> None:
        seat, slot = worker.seat, worker.lent.popleft()
        result = self._result_of(worker, message) if seat.running[0].wanted else None
        if self.calls is not None:
            self.calls.on_end(worker, seat.running[0], message.added_memory)
        ends_pass = message.outcome is Signal.END
        self._supervisor.on_result(seat, message.checkpoint, ends_pass=ends_pass)
        if message.load_time or seat.answered == 2:
            self.memory.note_size(worker)
        if result is None:
            return
        if self.spec.checkpoints:
            result.checkpoint = dict(seat.checkpoint)
        if slot is not None:
            try:
                result.lease = self.ring.publish(slot, message.slot_size or slot.size, message.used)
            except OSError as error:
                if error.errno is None:  # a signal handler's
                    raise
                result.encoded, result.error = None, failures.mapping_error(message.used, error)
            if self.calls is not None and slot.size > HUGE and slot.number in self.ring.slots:
                self.ring.give_away(slot, result.lease)
        shortage = message.shortage or (message.needed > message.used and self.ring.shortage)
        if shortage and not self._has_warned_of_shortage:
            self._has_warned_of_shortage = True
            self.emit(events.RingShort(message.needed, explain_shortage(shortage)))
        self._post(result)

    def _result_of(self, worker: WorkerHandle, message: ResultMessage) -> Result:
        seat, outcome, pace = worker.seat, message.outcome, self.metrics.pace
        result = Result(seat.running[0].id, seat.index)
        if message.load_time:
            pace.note_load_time(seat.index, message.load_time)
        if message.slowest[0] > pace.slow_enough:
            pace.note_slow(message.slowest[0], worker.sample(message.slowest[1]))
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
        if message.skips:
            shortens = self.spec.recovery.skip_shortens_epoch or outcome is Signal.NOTHING
            result.skips = Skips(message.skips, worker.process, shortens)
        return result

    # Starts and deaths.

    def start_missing(self) -> None:
        for seat in self._supervisor.seats:
            if not seat.occupied and seat.start_at <= time.monotonic():
                try:
                    self.workers.start(seat, may_dump_core=not self.metrics.has_dumped_core)
                    self._supervisor.on_start(seat)
                except OSError as error:
                    self._on_refused(seat, error_number(error))

    def poll_spawner(self) -> None:
        workers, spawner = self.workers, self.workers.spawner
        for message in spawner.messages():
            if workers.spawner is not spawner:
                return
            if isinstance(message, protocol.Ready):
                workers.spawner_is_ready, self.chooser.files = True, message.files
            elif isinstance(message, protocol.Unforkable):
                self.chooser.use_fresh_workers(message.reason)
                self._change_spawner()
            elif isinstance(message, LauncherLost):
                self.relauncher.on_lost(message.code)
            elif isinstance(message, protocol.Terminated):
                self.relauncher.on_terminated()
            elif (
                isinstance(message, protocol.LetGo) or (worker := workers.find(message.key)) is None
            ):
                continue
            elif isinstance(message, protocol.Started):
                workers.set_pid(worker, message.pid)
                self._supervisor.on_started(worker.seat)
                self.emit(events.WorkerStarted(process=worker.process))
            elif isinstance(message, protocol.Refused):
                workers.remove(worker, is_dead=True)
                self._on_refused(worker.seat, message.error_number)
            else:
                worker.memory = max(worker.memory, message.peak_memory)
                self.on_exit(worker, message.code, is_dead=True)

    def on_exit(self, worker: WorkerHandle, code: int | None, *, is_dead: bool) -> None:
        self._read(worker, to_the_end=True)  # what it finished counts
        seat = worker.seat
        if worker.retirement is not None:
            self.workers.remove(worker, is_dead=is_dead)
            self._supervisor.on_retire(seat, worker.retirement)
            return
        death = self.workers.handle_exit(worker, code, is_dead=is_dead)
        self._last_deaths[seat.index] = death
        if self.calls is not None and death.sample and death.event.out_of_memory:
            self.calls.on_end(worker, seat.running[0], worker.memory - worker.page.idle_memory)
        self.held_locks.suspect(death.leading_to)
        if death.may_have_dumped_core:  # the next would show the same, and may fill the disk
            self.metrics.has_dumped_core = True
            self.workers.forbid_core_files()
        causes = {"from_outside": death.from_outside, "out_of_memory": death.event.out_of_memory}
        if worker.is_blameless and death.event.out_of_memory:
            decision = self._supervisor.on_blameless_death(seat, death.status)
        else:
            decision = self._supervisor.on_death(seat, death.status, time.monotonic(), **causes)
        self.metrics.faults.append(death.fault)
        self.emit(replace(death.event, is_final=decision.action is not Action.RESTART))
        failed = None
        if decision.action is not Action.RESTART:
            failed = self._carry_out(decision, seat, death)
        self.metrics.restarts[seat.index] += 1
        if failed is not None:  # last, so that whoever gets it finds the totals right
            self._post(failed)

    def stop_workers(self) -> bool:
        """Return whether all have ended in good order. If so, the spawner is left running."""
        workers = self.workers
        if workers.spawner_is_ready:
            mailbox = self.mailbox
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
        error = failures.death_error(decision, death, self.policy, self.spec.recovery)
        if self.chooser.obstacle and not self._supervisor.has_produced:
            error.args = (f"{error}\n{self.chooser.obstacle}",)
        if decision.action is Action.FAIL_POOL:
            raise error
        assert decision.task is not None and death.sample is not None
        if decision.action is Action.EXCLUDE:
            reason = self.metrics.skips.poison[death.sample.key] = exceptions.pack(error)
            self._supervisor.exclude(seat, decision.task, reason)
            return None
        self._supervisor.fail_task(seat, decision.task)
        return Result(decision.task.id, seat.index, error=error, has_killed=True)

    def _change_spawner(self) -> None:
        self.workers.close(grace=1)
        self._supervisor.reset_deaths()
        self.workers.spawner = self.chooser.new_spawner()

    def _on_refused(self, seat: Seat, code: int | None) -> None:
        text = f"worker {seat.index} of {self.spec.workers} cannot be started. "
        text += explain_shortage(code or errno.EAGAIN)
        if self._supervisor.on_start_refused(seat, time.monotonic()) is Action.FAIL_POOL:
            raise LoaderError(text)
        if seat.refusals == len(supervisor.RETRY_DELAYS) + 1:
            self.emit(events.StartRefused(text))
