"""What follows a launcher's end: a new one at once, or if the trainer ended it, when needed."""

import functools
import math
import time

from sturdyloader.engine import failures
from sturdyloader.engine.dispatcher import Dispatcher
from sturdyloader.engine.hangs import Alarm
from sturdyloader.engine.held_locks import HeldLocks
from sturdyloader.engine.supervisor import Action
from sturdyloader.events import types as events
from sturdyloader.launch.spawners import LockIsHeld
from sturdyloader.protocol.status_page import Phase

_PATIENCE = 0.5  # seconds in which a trainer that carries on asks for a batch


class Relauncher:
    """It needs the dispatcher's lock."""

    def __init__(self, dispatcher: Dispatcher, held_locks: HeldLocks) -> None:
        self._dispatcher, self._held_locks = dispatcher, held_locks
        self._workers, self._supervisor = dispatcher.workers, dispatcher.supervisor
        self._chooser, self._mailbox = dispatcher.chooser, dispatcher.mailbox
        self._totals, self._policy = dispatcher.totals, dispatcher.policy
        self.is_suspended = False  # the trainer has ended the processes, and needs no batch yet
        self.suspend_at = math.inf

    def on_lost(self, code: int | None, *, hung: bool = False) -> None:
        workers, launcher, chooser = self._workers, self._workers.launcher, self._chooser
        for_memory = workers.explain_memory_kill(code, 0)
        phases = self._end_all(grace=0)
        action = self._supervisor.on_launcher_lost(time.monotonic(), phases)
        obstacle, is_certain = "", True
        if action is Action.FAIL_GROUP:
            obstacle = failures.too_many_launchers(self._policy)
        elif self._supervisor.has_produced:
            change, is_certain = chooser.change_to_job()
            obstacle = failures.changed_job(change) if change else ""
        is_final = bool(obstacle) or not (
            self._supervisor.has_produced
            or chooser.may_launch_again(code, self._mailbox.run_in_caller)
        )
        cause = Alarm.STALLED.cause(self._policy) if hung else failures.exit_text(code)
        event = events.LauncherDied(cause, hung, is_final, is_certain, process=launcher)
        self._totals.events.emit(event)
        if is_final:
            raise failures.launcher_error(event, code, for_memory, obstacle or chooser.obstacle)
        try:
            workers.spawner = chooser.replacement_spawner()
        except LockIsHeld as held:
            obstacle = f"A new one would wait for ever for {held}, which the trainer holds."
            raise failures.launcher_error(event, code, for_memory, obstacle) from None
        self._held_locks.suspect(functools.partial(failures.after_launcher, event, code))
        if self._supervisor.has_produced:
            self._totals.restarts.update(phases.keys())

    def on_terminated(self) -> None:
        """The launcher has had SIGTERM. Wait to see whether the trainer still asks for batches."""
        self._mailbox.forget_demand()
        self.suspend_at = time.monotonic() + _PATIENCE

    @property
    def is_needed(self) -> bool:
        runs_unasked = self._dispatcher.spec.workload.runs_unasked
        return self._mailbox.is_in_demand or (runs_unasked and any(self._supervisor.tasks()))

    def suspend_unless_needed(self) -> bool:
        self.suspend_at = math.inf
        if not self.is_needed:
            self._supervisor.on_all_ended(self._end_all(grace=1))
            self.is_suspended = True
        return self.is_suspended

    def resume(self) -> None:
        change = self._chooser.change_to_job()[0]
        try:
            if change is None:
                self._workers.spawner = self._chooser.replacement_spawner()
                self.is_suspended = False
                return
        except LockIsHeld as held:
            change = str(held)
        raise failures.terminated(change)

    def _end_all(self, grace: float) -> dict[int, Phase]:
        ended = list(self._workers.running.values())
        for worker in ended:
            self._dispatcher.read(worker, to_the_end=True)
        self._workers.close(grace)
        return {worker.seat.index: worker.page.read().phase for worker in ended}
