"""What the trainer says to the processes that it starts, and what it hears of its workers."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import threadpoolctl
import torch

from sturdyloader.launch import main_script
from sturdyloader.launch.serialized_job import SerializedJob
from sturdyloader.launch.user_code import UserCode
from sturdyloader.platform import Channel, exiting, shared_files, signals
from sturdyloader.platform.handles import Handle

Entry = Callable[[Channel, Callable[[], Any]], None]
"""A worker's main function. It gets its channel, and a function that returns the job."""

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)


@dataclass(frozen=True)
class LoadJob:
    """Trainer to a process that is not its fork: the job, and the trainer's surroundings now."""

    entry: Entry
    job: SerializedJob
    one_thread: bool
    is_spawn: bool  # the stock worker would be spawned, and so run its imports' exit hooks
    settings: Sequence[main_script.Setting]
    trainer: int
    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    authkey: bytes

    @classmethod
    def here(
        cls,
        entry: Entry,
        job: SerializedJob,
        one_thread: bool,
        is_spawn: bool,
        settings: Sequence[main_script.Setting],
    ) -> "LoadJob":
        key = bytes(multiprocessing.current_process().authkey)
        surroundings = dict(os.environ), os.getcwd(), list(sys.path), list(sys.argv)
        return cls(entry, job, one_thread, is_spawn, settings, os.getpid(), *surroundings, key)

    def apply_environment(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        multiprocessing.current_process().authkey = self.authkey
        if self.one_thread:
            use_one_thread()

    def open_job(self, descriptors: list[int]) -> Any:
        """In a worker, where this imports the user's modules."""
        main_script.apply_settings(self.settings)
        job = self.job.open(descriptors)
        signals.take_back_after_imports()
        if not self.is_spawn:
            exiting.forget_exit_hooks()
        if self.one_thread:
            use_one_thread()
        return job


def use_one_thread() -> None:
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # for libraries loaded later
    torch.set_num_threads(1)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if library.num_threads != 1:  # in a fork, OpenBLAS starts all its threads when it is set
            library.set_num_threads(1)


class LogEnding(NamedTuple):
    """If a signal ends the trainer, say so in this run log."""

    path: str


class Start(NamedTuple):
    key: int
    name: str
    ends_helpers: bool


class SendSignal(NamedTuple):
    key: int
    number: int


class KillTree(NamedTuple):
    """Kill a worker whose task will run again, with the processes that it has started."""

    key: int


class LetGo(NamedTuple):
    """No more workers are wanted, so the launcher is to close the trainer's files, and say so."""


class Close(NamedTuple):
    """The trainer ends the launcher on purpose, so what samples have started may run on."""


class Terminated(NamedTuple):
    """The trainer itself has sent SIGTERM to the launcher, or to its whole group."""


class Ready(NamedTuple):
    """The launcher has the job and will fork."""

    files: shared_files.Record | None = None


class Unforkable(NamedTuple):
    reason: str


class Started(NamedTuple):
    key: int
    pid: int


class Refused(NamedTuple):
    key: int
    error_number: int | None


class Exited(NamedTuple):
    key: int
    code: int | None
    peak_memory: int = 0


class LauncherLost(NamedTuple):
    pid: int
    code: int | None


SpawnerMessage = Ready | Unforkable | Started | Refused | Exited | LauncherLost | LetGo | Terminated


class JobPayload(NamedTuple):
    """A serialised job and the descriptors that travel with it."""

    user_code: UserCode
    load: LoadJob
    handles: list[Handle]
    storages: list[torch.UntypedStorage]  # kept, so that workers can open them by name
