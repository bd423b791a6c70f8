"""Choosing how workers start, and again when that way fails. `processes/spawners` does it."""

import multiprocessing
import os
import weakref
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from sturdyloader.errors import LoaderError
from sturdyloader.events.bus import EventBus
from sturdyloader.events.types import StartMethodChanged
from sturdyloader.objects.digest import Digest
from sturdyloader.platform import CAN_FORK_AFTER_IMPORTS, shared_files
from sturdyloader.policy import Policy
from sturdyloader.pool import failures, refork
from sturdyloader.processes import hazards, script_settings, serialized_job
from sturdyloader.processes.protocol import JobPayload, LoadJob
from sturdyloader.processes.spawners import FreshSpawner, LauncherSpawner, Spawner
from sturdyloader.torch_private.profiler import unrecorded
from sturdyloader.worker import main as worker

_LAUNCHES = 3
_HAZARDOUS_LAUNCHES = 10


@dataclass
class StartHistory:
    """What a loader has learnt from its earlier sets of workers."""

    forks_fail: bool = False
    needs_fresh_workers: bool = False


class StartMethodChooser:
    def __init__(
        self,
        job: object,
        policy: Policy,
        context: BaseContext | None,
        history: StartHistory,
        events: EventBus,
        kept: LauncherSpawner | None,
        one_thread: bool,
    ) -> None:
        """`kept` is an earlier epoch's clean launcher."""
        self._emit, self._kept = events.emit, kept
        self._job = weakref.ref(job)  # the loop's thread must not keep a dropped loader alive
        self._history, self._one_thread = history, one_thread
        self._automatic = policy.start_method == "auto"
        self._fresh = policy.fresh_workers or history.needs_fresh_workers
        self._context: BaseContext | None = None  # None stands for a clean start
        if self._automatic:
            self._context = context or multiprocessing.get_context()
        elif policy.start_method in multiprocessing.get_all_start_methods():
            self._context = multiprocessing.get_context(policy.start_method)
        elif policy.start_method != "clean":
            raise LoaderError(
                f"Policy(start_method={policy.start_method!r}) is not available on this system. "
                'Use "auto", "spawn" or "clean".'
            )
        self._payload: JobPayload | None = None
        self._digest: Digest | None = None
        self._modes = refork.TorchModes()
        self._launches_left = _LAUNCHES
        self._fell_back = False
        self.files: shared_files.Record | None = None  # as the first launcher found them
        self.obstacle = ""  # why a clean start was not possible

    @property
    def forks(self) -> bool:
        return self._context is not None and self._context.get_start_method() == "fork"

    @property
    def is_clean(self) -> bool:
        return self._context is None

    def first_spawner(self) -> Spawner:
        """Start from the job as it is now."""
        kept, self._kept = self._kept, None
        try:
            if self.forks and self._automatic:
                if self._fresh or self._history.forks_fail:
                    self._context = None
                elif (hazard := hazards.in_trainer()) and not self._go_clean(hazard):
                    self._launches_left = _HAZARDOUS_LAUNCHES
            if not self.forks and self._payload is None:
                self._pack()
            if kept and kept.usable and self._payload and self.is_clean and not self._fresh:
                spawner, kept = kept, None
                spawner.load(self._payload)
                return spawner
        finally:
            if kept is not None:
                kept.close()
        return self.new_spawner()

    def keep_method(self) -> None:
        """The present way has produced a batch, so the serialised job need not be kept."""
        self._payload = None
        self._history.forks_fail |= self._fell_back

    def parts_of_job(self) -> dict[str, Any]:
        job: Any = self._job()
        return {} if job is None else dict(job.parts())

    def remember_job(self) -> None:
        with unrecorded():
            self._digest = Digest.of(self.parts_of_job())

    def change_to_job(self) -> tuple[str | None, bool]:
        """Name what has changed since the start, if anything has, and say if that is certain."""
        if self._digest is None:  # the trainer has not got its loader back yet
            return None, True
        return self._digest.difference(Digest.of(self.parts_of_job())), self._digest.is_complete

    def use_fresh_workers(self, reason: str) -> None:
        self._emit(StartMethodChanged("fresh", reason))
        self._fresh = self._history.needs_fresh_workers = True

    def may_launch_again(self, code: int | None) -> bool:
        """Whether that may help, after a launcher has ended with `code`."""
        self._launches_left -= 1
        if not self.forks and code is not None and 0 <= code < 255:
            return False  # an error, which would happen again
        return self._launches_left > 0 or self.fall_back_to_clean()

    def fall_back_to_clean(self) -> bool:
        """Switch to a clean start because forks keep dying, if that is allowed and possible."""
        self._fell_back = (
            self.forks
            and self._automatic
            and not self.obstacle
            and self._go_clean("forked workers keep dying before their first batch")
        )
        return self._fell_back

    def _go_clean(self, reason: str) -> bool:
        forking, self._context = self._context, None
        try:
            self._pack()
        except LoaderError as error:
            self._context, self.obstacle = forking, f"A clean start is not possible: {error}"
        self._emit(StartMethodChanged("clean" if self.is_clean else "fork", reason, self.obstacle))
        return self.is_clean

    def _pack(self) -> None:
        packed, handles = serialized_job.pack(self._live_job(), clean=self.is_clean)
        settings = script_settings.capture() if self.is_clean else ()
        load = LoadJob.here(worker.main, packed, self._one_thread, settings)
        self._payload = JobPayload(load, handles)

    def _live_job(self) -> object:
        if (job := self._job()) is None:
            raise LoaderError("the loader is gone")
        return job

    def replacement_spawner(self) -> Spawner:
        """In the pool's thread. It raises `LockIsHeld`."""
        parts = self.parts_of_job() if self.forks else {}
        with refork.locks_free_in_fork(parts), self._modes.applied():
            return self.new_spawner()

    def new_spawner(self) -> Spawner:
        if self._context is not None and self.forks:
            inherited = os.getpid(), worker.main, self._live_job(), self._one_thread, self.files
            return LauncherSpawner(self._context, *inherited)
        if self._payload is None:
            self._pack()
        assert self._payload is not None
        if self._fresh or not CAN_FORK_AFTER_IMPORTS:
            # Never the fork server: a fresh worker must be our own child to end with us.
            spawn = None if self.is_clean else multiprocessing.get_context("spawn")
            return FreshSpawner(spawn, self._payload)
        try:
            spawner = LauncherSpawner(self._context)
        except (ConnectionError, EOFError) as error:  # newer fork servers import the script first
            raise failures.fork_server_error() from error
        spawner.load(self._payload)
        return spawner
