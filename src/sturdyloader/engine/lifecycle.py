"""The starts and ends of a group's workers.

It tells the supervisor of each, and carries out what that decides.
"""

import errno
import time
from dataclasses import replace

from sturdyloader.engine import failures, supervisor
from sturdyloader.engine.delivery import Result
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.failures import Death
from sturdyloader.engine.held_locks import HeldLocks
from sturdyloader.engine.processes import WorkerHandle
from sturdyloader.engine.relaunching import Relauncher
from sturdyloader.engine.supervisor import Action, Decision, Reason, Seat
from sturdyloader.errors import LoaderError
from sturdyloader.events import types as events
from sturdyloader.launch import launcher_messages
from sturdyloader.launch.launcher_messages import LauncherLost
from sturdyloader.platform import error_number, explain_shortage
from sturdyloader.protocol.messages import Ending, RetireRequest
from sturdyloader.transport import exceptions


class Lifecycle:
    """It needs the dispatcher's lock."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._supervisor = dispatcher, dispatcher.supervisor
        self._workers, self._chooser = dispatcher.workers, dispatcher.chooser
        self._mailbox, self._memory = dispatcher.mailbox, dispatcher.memory
        self._spec, self._totals, self._emit = dispatcher.spec, dispatcher.totals, dispatcher.emit
        self.held_locks = HeldLocks(self._chooser.parts_of_job, dispatcher.policy)
        self.relauncher = Relauncher(dispatcher, self.held_locks)

    def check_if_steady(self) -> None:
        is_changing = self.needs_polling or self._workers.awaits_pids
        self._dispatcher.is_steady = self._supervisor.has_produced and not is_changing

    @property
    def needs_polling(self) -> bool:
        """Whether a start or an exit is under way that no channel will announce."""
        is_refused = any(seat.refusals for seat in self._supervisor.seats)
        return is_refused or any(channel.ended for channel in self._workers.channels)

    def start_workers(self) -> None:
        """Fill the empty seats."""
        for seat in () if self._dispatcher.is_steady else self._supervisor.seats:
            is_over = self._mailbox.is_draining and seat.ending is not Ending.NONE
            if not (seat.occupied or is_over) and seat.start_at <= time.monotonic():
                try:
                    self._workers.start(seat, may_dump_core=not self._totals.has_dumped_core)
                    self._supervisor.on_start(seat)
                except OSError as error:
                    self._on_refused(seat, error_number(error))

    def drain(self) -> bool:
        """Have each worker end once it has nothing more to do. Return whether all have."""
        for worker in self._workers.running.values():
            if not worker.page.is_asked_to_retire:
                self._workers.retire(worker.seat.index, None)
        return not self._workers.running and not any(s.refusals for s in self._supervisor.seats)

    def reap_workers(self) -> None:
        """Act on the spawner's news: which processes have started, and which have ended."""
        workers, spawner = self._workers, self._workers.spawner
        self._dispatcher.is_steady = False
        for message in spawner.messages():
            if workers.spawner is not spawner:
                return
            if isinstance(message, launcher_messages.Ready):
                workers.spawner_is_ready, self._chooser.files = True, message.files
                if self._dispatcher.log_file and spawner.control is not None:
                    spawner.control.send(launcher_messages.LogEnding(self._dispatcher.log_file))
            elif isinstance(message, launcher_messages.Unforkable):
                self._chooser.use_fresh_workers(message.reason)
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
        self._dispatcher.read(worker, to_the_end=True)  # keep the results that it had finished
        seat = worker.seat
        if worker.retirement is not None:
            self._workers.remove(worker, is_dead=is_dead)
            self._supervisor.on_retire(seat, worker.retirement)
            return
        if worker.has_hung_in_openmp:
            self._workers.remove(worker, is_dead=is_dead)
            self._supervisor.on_retire(seat, RetireRequest())
            return
        death = self._workers.handle_exit(worker, code, is_dead=is_dead)
        self._dispatcher.last_deaths[seat.index] = death
        if self._memory.of_calls and death.sample and death.event.out_of_memory:
            added = worker.memory - worker.page.idle_memory
            self._memory.on_call_end(worker, seat.running[0], added)
            worker.is_blameless = self._memory.lacked_room(added)
        self.held_locks.suspect(death.leading_to)
        if death.may_have_dumped_core:  # more core files would add nothing, and may fill the disk
            self._totals.has_dumped_core = True
            self._workers.forbid_core_files()
        if worker.has_used_up_replay:
            self._supervisor.on_replay_overdue(seat)
        causes = {"from_outside": death.from_outside, "out_of_memory": death.event.out_of_memory}
        if worker.is_blameless and death.event.out_of_memory:
            decision = self._supervisor.on_blameless_death(seat, death.status)
        else:
            decision = self._supervisor.on_death(seat, death.status, time.monotonic(), **causes)
        self._totals.faults.append(death.fault)
        self._emit(replace(death.event, is_final=decision.action is not Action.RESTART))
        failed = None
        if decision.action is not Action.RESTART:
            failed = self._carry_out(decision, seat, death)
        self._totals.restarts[seat.index] += 1
        if failed is not None:  # last, so that `stats()` is right when the caller gets it
            self._dispatcher.post(failed)

    def stop_workers(self) -> bool:
        """Return whether all have ended in good order. If so, the spawner is left running."""
        workers = self._workers
        if workers.spawner_is_ready:
            mailbox = self._mailbox
            if self._spec.workload.is_pool:
                workers.run_sigterm_handlers()
            workers.stop_all(lambda: mailbox.stop_by or 0, lambda: mailbox.clean_up_by)
        if not (in_order := workers.spawner_is_ready and not workers.running):
            workers.close(grace=0)
        return in_order

    def _carry_out(self, decision: Decision, seat: Seat, death: Death) -> Result | None:
        """Return the result of a task that has failed."""
        if decision.action is Action.CHANGE_START_METHOD:
            starting = decision.reason is Reason.CANNOT_START and not death.lacks_main_guard
            if self._chooser.fall_back(self._mailbox.run_in_caller, while_starting=starting):
                self._change_spawner()
                return None
            decision = self._supervisor.on_start_method_kept(decision)
        error = failures.death_error(decision, death, self._dispatcher.policy, self._spec)
        if self._chooser.obstacle and not self._supervisor.has_produced:
            error.args = (f"{error}\n{self._chooser.obstacle}",)
        if decision.action is Action.FAIL_GROUP:
            raise error
        assert decision.task is not None and death.sample is not None
        if decision.action is Action.EXCLUDE:
            reason = exceptions.pack(error)
            if not decision.task.has_own_draws:  # or else it may well load next time
                self._dispatcher.skips.poison[death.sample.key] = reason
            self._supervisor.exclude(seat, decision.task, reason)
            return None
        before = seat.position().latest
        self._supervisor.fail_task(seat, decision.task)
        return Result(decision.task.id, seat.index, error=error, has_killed=True, before=before)

    def _change_spawner(self) -> None:
        self._workers.close(grace=1)
        self._supervisor.reset_deaths()
        self._workers.spawner = self._chooser.new_spawner()

    def _on_refused(self, seat: Seat, code: int | None) -> None:
        text = f"worker {seat.index} of {self._spec.workers} cannot be started. "
        text += explain_shortage(code or errno.EAGAIN)
        if self._supervisor.on_start_refused(seat, time.monotonic()) is Action.FAIL_GROUP:
            raise LoaderError(text)
        if seat.refusals == len(supervisor.RETRY_DELAYS) + 1:
            self._emit(events.Notice(f"{text} The others carry on meanwhile.", "start refused"))
