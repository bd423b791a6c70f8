"""Choosing how workers start, and again when that way fails. `spawners` does it.

Workers first start as the stock ones would. Another way is tried only once that has failed, and a
clean start only if its workers would see the trainer's module state.
"""

import dataclasses
import multiprocessing
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from sturdyloader.errors import LoaderError, WorkerCrashed
from sturdyloader.events.bus import EventBus
from sturdyloader.events.types import Notice
from sturdyloader.launch import main_script, module_state, serialized_job, spawners
from sturdyloader.launch.launcher_messages import JobPayload, LoadJob
from sturdyloader.launch.spawners import FreshSpawner, LauncherSpawner, Spawner
from sturdyloader.launch.user_code import UserCode
from sturdyloader.platform import (
    CAN_FORK_AFTER_IMPORTS,
    shared_files,
    signals,
    wait,
)
from sturdyloader.platform.ranks import this_process
from sturdyloader.policy import Policy, spelt
from sturdyloader.recovery.digest import Digest
from sturdyloader.text.private_text import PrivateText, formatted
from sturdyloader.torch_private.base_iterators import unrecorded
from sturdyloader.worker import main as worker

_LAUNCHES = 3
_CRASHED_FORKS = 20  # while gRPC is in use, about one in three crashes
_NOW_CLEAN = (
    "forks of this process have crashed, so workers start in a clean interpreter. Its modules were "
    "compared with the trainer's, and are the same. {fork} turns this off."
)
_STILL_FORKED = "forks of this process have crashed, but workers have to be forked. {obstacle}"

InCaller = Callable[[Callable[[], None]], None]
"""Has a function called in the caller's thread, and waits for that."""


_TRIAL_SECONDS = 300.0

_latest_trial: tuple[object, module_state.State] = None, {}  # with all that it depends on

MAIN_GUARD = (
    "Under spawn and forkserver a script needs `if __name__ == '__main__':` around the code that "
    "loads data."
)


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
        *,
        history: StartHistory,
        events: EventBus,
        kept: LauncherSpawner | None,
        one_thread: bool,
    ) -> None:
        """`kept` is an earlier epoch's launcher."""
        self._emit, self._kept = events.emit, kept
        self._job = weakref.ref(job)  # the loop's thread must not keep a dropped loader alive
        self._history, self._one_thread = history, one_thread
        self._automatic = policy.start_method == "auto"
        self._fresh = policy.fresh_workers or history.needs_fresh_workers
        self._is_clean = policy.start_method == "clean"
        if self._automatic:
            self._context = context or multiprocessing.get_context()
        elif self._is_clean or policy.start_method in multiprocessing.get_all_start_methods():
            method = "spawn" if self._is_clean else policy.start_method
            self._context = multiprocessing.get_context(method)
        else:
            raise LoaderError(
                f"Policy(start_method={policy.start_method!r}) is not available on this system. "
                'Use "auto", "spawn" or "clean".'
            )
        self._wants_fresh = policy.fresh_workers
        self._payload: JobPayload | None = None
        self._digest: Digest | None = None
        self._globals: Digest | None = None
        self._modes = spawners.TorchModes()
        self._lost_launchers = 0
        self._fell_back = False
        self.files: shared_files.Record | None = None  # as the first launcher found them
        self.obstacle = ""  # why a clean start was not possible

    @property
    def forks(self) -> bool:
        return not self._is_clean and self._context.get_start_method() == "fork"

    @property
    def _uses_launcher(self) -> bool:
        return self.forks or (CAN_FORK_AFTER_IMPORTS and not self._fresh)

    def first_spawner(self) -> Spawner:
        """In the caller's thread. Start from the job as it is now."""
        kept, self._kept = self._kept, None
        try:
            if self.forks and self._automatic:
                if self._wants_fresh:
                    self._context = multiprocessing.get_context("spawn")
                    self._is_clean = True
                elif self._history.forks_fail:
                    self._try_clean()
            if not self.forks and self._payload is None:
                self._payload = self._pack(clean=self._is_clean)
            if kept and self._payload and self._may_reuse(kept, self._payload):
                spawner, kept = kept, None
                spawner.load(self._payload)
                return spawner
        finally:
            if kept is not None:
                kept.close()
        return self.new_spawner()

    def _may_reuse(self, kept: LauncherSpawner, payload: JobPayload) -> bool:
        """Libraries read variables as they are imported, and a spawned worker sees new ones."""
        is_alike = kept.start_method == self._context.get_start_method() and self._uses_launcher
        is_spawn = kept.start_method == "spawn" and not self._is_clean
        is_outdated = is_spawn and kept.environment != payload.load.environment
        return is_alike and not is_outdated and kept.usable

    def keep_method(self) -> None:
        """The present way has produced a batch."""
        self._history.forks_fail |= self._fell_back

    def forget_job(self) -> None:
        self._payload = None

    def parts_of_job(self) -> dict[str, Any]:
        job: Any = self._job()
        return {} if job is None else dict(job.parts())

    def remember_job(self) -> None:
        """A new fork would get the job as it is by then. Other launchers get the same payload."""
        if self.forks:
            with unrecorded():
                self._digest = Digest.of(self.parts_of_job())
                if getattr(self._job(), "functions", None) is not None:  # none is known yet
                    self._globals = Digest.of(module_state.users_globals())

    def change_to_job(self) -> tuple[str | None, bool]:
        """Name what has changed since the start, if anything has, and say if that is certain."""
        if self._digest is None or not self.forks:
            return None, True
        changes = self._digest.differences(Digest.of(self.parts_of_job()))
        if self._globals is not None:
            changed = self._globals.differences(Digest.of(module_state.users_globals()))
            changes += module_state.read_by(dict(getattr(self._job(), "functions", {})), changed)
        return min(changes, key=len, default=None), self._digest.is_complete

    def use_fresh_workers(self, reason: str) -> None:
        text = f"each worker starts in a new interpreter, which is slower, because {reason}."
        self._emit(Notice(text, once=True))
        self._fresh = self._history.needs_fresh_workers = True

    def may_launch_again(self, code: int | None, in_caller: InCaller) -> bool:
        """Whether that may help, after a launcher has ended with `code` before any batch."""
        self._lost_launchers += 1
        if self._lost_launchers < _LAUNCHES:
            return self.forks or code is None or not 0 <= code < 255  # an error would come again
        has_crashed = signals.signal_name(code) is not None and code != signals.KILLED
        is_by_chance = has_crashed and self._lost_launchers < _CRASHED_FORKS
        return self.forks and (self._fall_back_to_clean(in_caller) or is_by_chance)

    def fall_back(self, in_caller: InCaller, *, while_starting: bool) -> bool:
        """Workers keep dying before any batch. Return whether they now start in another way."""
        if self.forks:
            return self._fall_back_to_clean(in_caller)
        if not (while_starting and self._uses_launcher):
            return False
        self.use_fresh_workers("those that the launcher forks die while starting")
        return True

    def _fall_back_to_clean(self, in_caller: InCaller) -> bool:
        if self._automatic and not self.obstacle:
            in_caller(self._try_clean)  # which pickles the dataset, and so runs its code
            self._fell_back = self._is_clean
        return self._is_clean

    def _try_clean(self) -> None:
        try:
            payload = self._pack(clean=True)
            _require_same_state(payload, self.parts_of_job())
        except LoaderError as error:
            refusal = "A clean start is not possible"
            self.obstacle = PrivateText(f"{refusal}: {error}", f"{refusal}.")
        else:
            self._context = multiprocessing.get_context("spawn")
            self._payload, self._is_clean, self._lost_launchers = payload, True, 0
        template = _NOW_CLEAN if self._is_clean else _STILL_FORKED
        text = formatted(template, fork=spelt("start_method", "fork"), obstacle=self.obstacle)
        self._emit(Notice(text, once=True))

    def _pack(self, *, clean: bool) -> JobPayload:
        user_code = UserCode.capture(with_main=not clean)
        packed, handles, storages = serialized_job.pack(self._live_job(), clean=clean)
        settings = main_script.capture_settings() if clean else ()
        is_spawn = not clean and self._context.get_start_method() == "spawn"
        load = LoadJob.here(worker.main, packed, self._one_thread, is_spawn, settings)
        return JobPayload(user_code, load, handles, storages)

    def _live_job(self) -> object:
        if (job := self._job()) is None:
            raise LoaderError("the loader is gone")
        return job

    def replacement_spawner(self) -> Spawner:
        """In the engine's thread. It raises `LockIsHeld`."""
        parts = self.parts_of_job() if self.forks else {}
        with spawners.locks_free_in_fork(parts), self._modes.applied():
            return self.new_spawner()

    def new_spawner(self) -> Spawner:
        if self.forks:
            inherited = os.getpid(), worker.main, self._live_job(), self._one_thread, self.files
            return LauncherSpawner(self._context, *inherited)
        assert self._payload is not None
        if not self._uses_launcher:
            return FreshSpawner(self._payload)
        try:
            spawner = LauncherSpawner(self._context)
        except (ConnectionError, EOFError) as error:  # newer fork servers import the script first
            raise _fork_server_error() from error
        spawner.load(self._payload)
        return spawner


def _require_same_state(payload: JobPayload, parts: dict[str, Any]) -> None:
    global _latest_trial
    load, later = payload.load, module_state.imported_later(parts)
    conditions = payload.user_code, later, load.job.modules, load.settings, load.environment
    if (known := _latest_trial)[0] != conditions:
        _latest_trial = known = conditions, _clean_state(payload, later)
    if name := module_state.difference(known[1], parts):
        raise LoaderError(
            f"{name} has changed since it was imported, and its workers would not see that. Keep "
            "such settings in the dataset, or make them in worker_init_fn. If this one does not "
            f"concern the samples, set {spelt('start_method', 'clean')}."
        )


def _clean_state(payload: JobPayload, imported_later: list[str]) -> module_state.State:
    load = dataclasses.replace(payload.load, entry=module_state.report)
    spawner, deadline = FreshSpawner(payload._replace(load=load)), time.monotonic() + _TRIAL_SECONDS
    answers: list[Any] = []
    try:
        channel = spawner.start(0, "sturdyloader-trial")
        channel.send((load.job.modules, imported_later))
        while not (answers or channel.ended) and time.monotonic() < deadline:
            wait([channel], None, 0.1)
            channel.flush()
            answers = [message for message, _ in channel.take_arrived()]
        channel.close()
    except OSError as error:
        answers = [str(error)]
    finally:
        spawner.close()
    if not answers or isinstance(answers[0], str):
        raise LoaderError(f"it fails there too ({answers[0] if answers else 'no answer'}).")
    state: module_state.State = answers[0]
    return state


def _fork_server_error() -> LoaderError:
    server = this_process()._replace(name="the fork server of multiprocessing", pid=None)
    text = f"{server}, died before it started a worker.\nIts own error is printed above. "
    return WorkerCrashed(text + MAIN_GUARD, host=server.host, rank=server.rank)
