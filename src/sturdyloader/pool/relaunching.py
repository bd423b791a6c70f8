"""What follows a launcher's end: a new one at once, or if the trainer ended it, when needed."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.events import types as events
from sturdyloader.policy import Policy
from sturdyloader.pool import failures
from sturdyloader.pool.hangs import Alarm
from sturdyloader.pool.held_locks import HeldLocks
from sturdyloader.pool.mailbox import Mailbox
from sturdyloader.pool.metrics import Metrics
from sturdyloader.pool.refork import LockIsHeld
from sturdyloader.pool.start_method import StartMethodChooser
from sturdyloader.pool.supervisor import Action, Supervisor
from sturdyloader.pool.workers import WorkerHandle, WorkerManager
from sturdyloader.processes.status import Phase

_PATIENCE = 0.5  # seconds in which a trainer that carries on asks for a batch


@dataclass(eq=False)
class Relauncher:
    """A part of the dispatcher, whose lock it needs."""

    workers: WorkerManager
    supervisor: Supervisor
    chooser: StartMethodChooser
    mailbox: Mailbox
    metrics: Metrics
    held_locks: HeldLocks
    policy: Policy
    runs_calls: bool
    read_to_the_end: Callable[[WorkerHandle], None]
    is_suspended: bool = False  # the trainer has ended the processes, and needs no batch yet
    _suspend_at: float | None = None

    def on_lost(self, code: int | None, *, hung: bool = False) -> None:
        workers, launcher, chooser = self.workers, self.workers.launcher, self.chooser
        for_memory = workers.explain_memory_kill(code, 0)
        phases = self._end_all(grace=0)
        action = self.supervisor.on_launcher_lost(time.monotonic(), phases)
        obstacle, is_certain = "", True
        if action is Action.FAIL_POOL:
            obstacle = failures.too_many_launchers(self.policy)
        elif self.supervisor.has_produced:
            change, is_certain = chooser.change_to_job()
            obstacle = failures.changed_job(change) if change else ""
        is_final = bool(obstacle) or not (
            self.supervisor.has_produced
            or chooser.may_launch_again(code, self.mailbox.run_in_caller)
        )
        cause = Alarm.STALLED.cause(self.policy) if hung else failures.exit_text(code)
        event = events.LauncherDied(cause, hung, is_final, is_certain, process=launcher)
        self.metrics.events.emit(event)
        if is_final:
            raise failures.launcher_error(event, code, for_memory, obstacle or chooser.obstacle)
        try:
            workers.spawner = chooser.replacement_spawner()
        except LockIsHeld as held:
            obstacle = f"A new one would wait for ever for {held}, which the trainer holds."
            raise failures.launcher_error(event, code, for_memory, obstacle) from None
        self.held_locks.suspect(functools.partial(failures.after_launcher, event, code))
        if self.supervisor.has_produced:
            self.metrics.restarts.update(phases.keys())

    def on_terminated(self) -> None:
        """The trainer wants its children to end, or has signalled its group. Time will tell."""
        self.mailbox.forget_demand()
        self._suspend_at = time.monotonic() + _PATIENCE

    def check(self) -> None:
        if self._suspend_at is not None and time.monotonic() > self._suspend_at:
            self._suspend_at = None
            if not self._is_needed():
                self.supervisor.on_all_ended(self._end_all(grace=1))
                self.is_suspended = True

    def resume(self) -> None:
        if not self._is_needed():
            return
        change = self.chooser.change_to_job()[0]
        try:
            if change is None:
                self.workers.spawner, self.is_suspended = self.chooser.replacement_spawner(), False
                return
        except LockIsHeld as held:
            change = str(held)
        raise failures.terminated(change)

    def _is_needed(self) -> bool:
        return self.mailbox.is_in_demand or (self.runs_calls and any(self.supervisor.tasks()))

    def _end_all(self, grace: float) -> dict[int, Phase]:
        ended = list(self.workers.running.values())
        for worker in ended:
            self.read_to_the_end(worker)
        self.workers.close(grace)
        return {worker.seat.index: worker.page.read().phase for worker in ended}
