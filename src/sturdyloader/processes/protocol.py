"""What the trainer says to the processes that it starts, and what it hears of its workers."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sturdyloader.platform import Channel, shared_files
from sturdyloader.platform.handles import Handle
from sturdyloader.processes import script_settings
from sturdyloader.processes.serialized_job import SerializedJob

Entry = Callable[[Channel, Callable[[], Any]], None]
"""A worker's main function. It gets its channel, and a function that returns the job."""


@dataclass(frozen=True)
class LoadJob:
    """Trainer to a process that is not its fork: the job, and the trainer's surroundings now."""

    entry: Entry
    job: SerializedJob
    one_thread: bool
    settings: Sequence[script_settings.Setting]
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
        settings: Sequence[script_settings.Setting],
    ) -> "LoadJob":
        key = bytes(multiprocessing.current_process().authkey)
        surroundings = dict(os.environ), os.getcwd(), list(sys.path), list(sys.argv)
        return cls(entry, job, one_thread, settings, os.getpid(), *surroundings, key)

    def apply_environment(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        multiprocessing.current_process().authkey = self.authkey
        script_settings.apply(self.settings)


class Start(NamedTuple):
    key: int
    name: str


class SendSignal(NamedTuple):
    key: int
    number: int


class LetGo(NamedTuple):
    """No more workers are wanted, so the launcher is to close the trainer's files, and say so."""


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

    load: LoadJob
    handles: list[Handle]
