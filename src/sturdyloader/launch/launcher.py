"""The launcher: a process that holds the untouched job, and forks, signals and reaps workers.

A restart therefore never forks a trainer that has since grown threads or a device context. Under
any other start method than fork it imports none of the user's code. Windows has no launcher.
"""

import contextlib
import functools
import gc
import json
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from sturdyloader.launch import launcher_messages, preloading
from sturdyloader.launch.user_code import UserCode
from sturdyloader.platform import exiting, shared_files
from sturdyloader.platform.ending import Ending
from sturdyloader.platform.handles import Handle
from sturdyloader.platform.posix import lifetime, signals
from sturdyloader.platform.posix.channel import Channel, Waker, wait
from sturdyloader.randomness import rng

SPARE_DELAY = 1.0
"""Seconds after which a launcher keeps one fork ready for the next restart."""

_SPARE = -1  # its key, which the trainer never uses
_SCHEDULERS_GRACE = 600.0  # seconds between its SIGTERM and its SIGKILL, at most


def run_forked(
    descriptor: int,
    trainer: int,
    entry: launcher_messages.Entry,
    job: Any,
    one_thread: bool,
    earlier_files: shared_files.Record | None,
) -> None:
    """The main function of a launcher that inherited the job."""
    exiting.forget_exit_hooks()
    launcher = _Launcher(descriptor)
    if one_thread:
        launcher_messages.use_one_thread()
    launcher.hold(entry, lambda _: job, [], trainer, earlier_files)
    launcher.serve()
    exiting.exit_quickly(run_exit_hooks=False)


def run_unforked(descriptor: int, is_from_fork_server: bool) -> None:
    """The main function of a launcher that is sent its jobs."""
    if is_from_fork_server:  # which may have imported the script
        exiting.forget_exit_hooks()
    _Launcher(descriptor).serve()
    exiting.exit_quickly(run_exit_hooks=True)


def _import_and_open(
    user_code: UserCode, load: launcher_messages.LoadJob, descriptors: list[int]
) -> Any:
    """In a worker. An import that fails ends it, and may then succeed in a fresh interpreter."""
    if os.getppid() == rng.IMPORTED_BY:  # and not by a fork server, whose script may have seeded it
        rng.seed_all(secrets.randbits(62))  # as in a new interpreter
    try:
        user_code.import_main()
    except Exception as error:
        raise SystemExit(1) from error
    try:
        return load.open_job(descriptors)
    except ImportError as error:
        raise SystemExit(1) from error


class _Launcher:
    def __init__(self, descriptor: int) -> None:
        gc.freeze()  # the trainer's garbage is not ours to finalise, and a sweep would copy pages
        signals.set_up_launcher()
        lifetime.become_launcher()
        self._control = Channel(Handle.inherited(descriptor), blocking=False)
        self._waker = Waker()
        signals.wake_on_child_exit(self._waker)
        self._sentinel, alive = os.pipe()  # what a worker's parent_process() waits on
        self._alive = Handle(alive)
        self._trainer: int | None = None
        self._workers: dict[int, int] = {}  # key to pid
        self._stopped: set[int] = set()  # the pids of those that we have killed on their own
        self._crashed: set[int] = set()
        self._is_closed = self._ends_helpers = False
        self._ending: tuple[str, Ending] | None = None  # with the path of the run log
        self._terminated_at = -math.inf

    def hold(
        self,
        entry: launcher_messages.Entry,
        open_job: Callable[[list[int]], Any],
        handles: list[Handle],
        trainer: int,
        earlier_files: shared_files.Record | None = None,
    ) -> None:
        self._entry, self._open_job, self._trainer = entry, open_job, trainer
        self._job_handles = handles
        self._spare_due = time.monotonic() + SPARE_DELAY
        files = shared_files.record(earlier_files)
        gc.freeze()
        self._control.send(launcher_messages.Ready(files))

    def serve(self) -> None:
        try:
            while not self._control.ended and self._trainer_lives():
                wait([self._control], self._waker, 0.25)
                if (sender := signals.sender_of_sigterm()) is not None:
                    self._on_sigterm(sender)
                self._control.flush()
                self._reap()
                for message, handles in self._control.take_arrived():
                    self._handle(message, handles)
                if not self._control.ended:
                    self._keep_a_spare()
        finally:
            for key, pid in self._workers.items():
                if self._is_closed:
                    self._send_signal(key, signals.KILL)
                else:
                    lifetime.kill_tree(pid)
            for _ in range(100):
                self._reap()
                if not self._workers:
                    break
                wait([], self._waker, 0.005)
            self._end_what_crashes_left()
            if not self._is_closed:  # the trainer was killed, and nothing is to be left behind
                lifetime.kill_orphans()
                self._log_ending()
            lifetime.clean_up_after(os.getpid())  # the trainer may be gone

    def _on_sigterm(self, sender: int) -> None:
        if sender == self._trainer:
            self._control.send(launcher_messages.Terminated())
        else:  # a scheduler signals all processes of a job
            self._terminated_at = time.monotonic()

    def _log_ending(self) -> None:
        if self._ending is None:
            return
        is_recent = time.monotonic() - self._terminated_at < _SCHEDULERS_GRACE
        was_terminated = is_recent or signals.sender_of_sigterm() not in (None, self._trainer)
        if name := "SIGTERM" if was_terminated else self._ending[1].signal():
            record = {"event": "signal", "time": time.time(), "signal": name}
            with contextlib.suppress(OSError):  # without its first line, a new file would be no log
                if os.path.exists(self._ending[0]):
                    with open(self._ending[0], "a") as log:
                        log.write(json.dumps(record) + "\n")

    def _trainer_lives(self) -> bool:
        # The channel alone is not proof: a fork made outside Python may hold its other end.
        return self._trainer is None or lifetime.exists(self._trainer)

    def _handle(self, message: Any, handles: list[Handle]) -> None:
        if type(message) is tuple:
            self._load(*message, handles=handles)
        elif isinstance(message, launcher_messages.Start) and not self._control.ended:
            self._start(message, handles[0])
        elif isinstance(message, launcher_messages.LetGo):
            self._let_go()
        elif isinstance(message, launcher_messages.SendSignal) and message.key in self._workers:
            self._send_signal(message.key, message.number)
        elif isinstance(message, launcher_messages.KillTree) and message.key in self._workers:
            lifetime.kill_tree(self._workers[message.key])
        elif isinstance(message, launcher_messages.LogEnding) and self._trainer is not None:
            self._ending = message.path, Ending(self._trainer)
        elif isinstance(message, launcher_messages.Close):
            self._is_closed = True

    def _send_signal(self, key: int, number: int) -> None:
        if number == signals.KILL:
            self._stopped.add(self._workers[key])
        lifetime.ProcessTree(self._workers[key]).send_signal(number)

    def _end_what_crashes_left(self) -> None:
        """Not sooner, so that a copy which an earlier sample has started can finish."""
        lifetime.kill_survivors_of(self._crashed)
        self._crashed.clear()

    def _let_go(self) -> None:
        self._spare_due = math.inf
        shared_files.let_go()
        if _SPARE in self._workers:
            lifetime.kill_tree(self._workers[_SPARE])  # `_reap` answers
        else:
            self._control.send(launcher_messages.LetGo())

    def _load(
        self, user_code: UserCode, load: launcher_messages.LoadJob, *, handles: list[Handle]
    ) -> None:
        if _SPARE in self._workers:  # it holds the previous job; it will be reaped as an orphan
            lifetime.kill_tree(self._workers.pop(_SPARE))
        self._end_what_crashes_left()
        self._trainer = load.trainer
        with self._ending_with_trainer():
            load.apply_environment()
            hazard = preloading.preload(load.job.libraries)
        if hazard:
            self._control.send(launcher_messages.Unforkable(hazard))
            self._control.ended = self._is_closed = True
        else:
            open_job = functools.partial(_import_and_open, user_code, load)
            self.hold(load.entry, open_job, handles, load.trainer)

    @contextlib.contextmanager
    def _ending_with_trainer(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.1):
                if self._control.peer_has_gone() or not self._trainer_lives():
                    os._exit(1)

        thread = threading.Thread(target=watch, name="sturdyloader-watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _start(self, request: launcher_messages.Start, end: Handle) -> None:
        self._ends_helpers = request.ends_helpers
        try:
            if _SPARE not in self._workers:
                self._fork_spare()
            self._spare_line.send(request.name, [end])
        except OSError as error:
            self._control.send(launcher_messages.Refused(request.key, error.errno))
        else:
            self._spare_line.close()
            self._workers[request.key] = pid = self._workers.pop(_SPARE)
            self._control.send(launcher_messages.Started(request.key, pid))
        end.close()

    def _keep_a_spare(self) -> None:
        """Forking is half the time of a restart, so do it beforehand, unless the epoch is short."""
        if self._workers and _SPARE not in self._workers and time.monotonic() > self._spare_due:
            try:
                self._fork_spare()
            except OSError:
                self._spare_due = time.monotonic() + SPARE_DELAY

    def _fork_spare(self) -> None:
        """Fork a process that runs none of the job's code until it is given a worker's channel."""
        launcher = os.getpid()
        exiting.flush_output()
        self._spare_line, end = Channel.pair()
        descriptors = [handle.detach() for handle in (end, *self._job_handles)]
        try:
            pid = signals.fork_without_wakeups(self._waker)
            if pid == 0:
                self._wait_as_spare(launcher, descriptors)
            self._workers[_SPARE] = pid
        finally:
            os.close(descriptors[0])
            self._job_handles = list(map(Handle, descriptors[1:]))

    def _wait_as_spare(self, launcher: int, descriptors: list[int]) -> NoReturn:
        try:
            signals.set_up_worker()
            lifetime.die_with_parent(launcher)
            lifetime.mark_descendants(launcher)
            if received := Channel(Handle(descriptors[0]), blocking=True).receive():
                name, (end,) = received
                open_job = functools.partial(self._open_job, descriptors[1:])
                main = functools.partial(self._entry, Channel(end, blocking=True), open_job)
                exiting.become_process(main, name, self._sentinel)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for key, pid in list(self._workers.items()):
            if (ending := lifetime.reap(pid)) is not None:
                del self._workers[key]
                if ending[0] != 0 and key != _SPARE and pid not in self._stopped:
                    self._crashed.add(pid)
                    if self._ends_helpers:  # before its task can run again
                        self._end_what_crashes_left()
                self._stopped.discard(pid)
                has_let_go = key == _SPARE and self._spare_due == math.inf
                self._control.send(
                    launcher_messages.LetGo()
                    if has_let_go
                    else launcher_messages.Exited(key, *ending)
                )
        lifetime.reap_orphans(spared=self._workers.values())
