"""What follows a launcher's end: a new one at once, or if the trainer ended it, when needed."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from sturdyloader.engine import failures
from sturdyloader.engine.hangs import Alarm
from sturdyloader.engine.held_locks import HeldLocks
from sturdyloader.engine.mailbox import Mailbox
from sturdyloader.engine.processes import WorkerHandle, WorkerManager
from sturdyloader.engine.supervisor import Action, Supervisor
from sturdyloader.events import types as events
from sturdyloader.events.totals import Totals
from sturdyloader.launch.spawners import LockIsHeld
from sturdyloader.launch.start_method import StartMethodChooser
from sturdyloader.policy import Policy
from sturdyloader.protocol.status_page import Phase

_PATIENCE = 0.5  # seconds in which a trainer that carries on asks for a batch


@dataclass(eq=False, kw_only=True)
class Relauncher:
    """A part of the dispatcher, whose lock it needs."""

    workers: WorkerManager
    supervisor: Supervisor
    chooser: StartMethodChooser
    mailbox: Mailbox
    totals: Totals
    held_locks: HeldLocks
    policy: Policy
    runs_unasked: bool
    read_to_the_end: Callable[[WorkerHandle], None]
    is_suspended: bool = False  # the trainer has ended the processes, and needs no batch yet
    suspend_at: float = math.inf

    def on_lost(self, code: int | None, *, hung: bool = False) -> None:
        workers, launcher, chooser = self.workers, self.workers.launcher, self.chooser
        for_memory = workers.explain_memory_kill(code, 0)
        phases = self._end_all(grace=0)
        action = self.supervisor.on_launcher_lost(time.monotonic(), phases)
        obstacle, is_certain = "", True
        if action is Action.FAIL_GROUP:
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
        self.totals.events.emit(event)
        if is_final:
            raise failures.launcher_error(event, code, for_memory, obstacle or chooser.obstacle)
        try:
            workers.spawner = chooser.replacement_spawner()
        except LockIsHeld as held:
            obstacle = f"A new one would wait for ever for {held}, which the trainer holds."
            raise failures.launcher_error(event, code, for_memory, obstacle) from None
        self.held_locks.suspect(functools.partial(failures.after_launcher, event, code))
        if self.supervisor.has_produced:
            self.totals.restarts.update(phases.keys())

    def on_terminated(self) -> None:
        """The launcher has had SIGTERM. Wait to see whether the trainer still asks for batches."""
        self.mailbox.forget_demand()
        self.suspend_at = time.monotonic() + _PATIENCE

    @property
    def is_needed(self) -> bool:
        return self.mailbox.is_in_demand or (self.runs_unasked and any(self.supervisor.tasks()))

    def suspend_unless_needed(self) -> bool:
        self.suspend_at = math.inf
        if not self.is_needed:
            self.supervisor.on_all_ended(self._end_all(grace=1))
            self.is_suspended = True
        return self.is_suspended

    def resume(self) -> None:
        change = self.chooser.change_to_job()[0]
        try:
            if change is None:
                self.workers.spawner, self.is_suspended = self.chooser.replacement_spawner(), False
                return
        except LockIsHeld as held:
            change = str(held)
        raise failures.terminated(change)

    def _end_all(self, grace: float) -> dict[int, Phase]:
        ended = list(self.workers.running.values())
        for worker in ended:
            self.read_to_the_end(worker)
        self.workers.close(grace)
        return {worker.seat.index: worker.page.read().phase for worker in ended}
