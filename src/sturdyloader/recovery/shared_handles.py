"""In a replacement: the dataset's pipes, sockets and files, which another worker has used too.

That one may have left half an answer in a pipe, or taken data with it. Many handles are never read
in a worker, or are opened anew, so nothing happens until this worker reads one.
"""

import contextlib
import functools
import io
import multiprocessing.connection
import multiprocessing.queues
import os
import socket
from collections.abc import Callable, Iterator
from multiprocessing.managers import BaseProxy
from typing import Any, NoReturn

from sturdyloader.events.types import InexactRecovery
from sturdyloader.objects import graph
from sturdyloader.platform import shared_files
from sturdyloader.policy import spelt
from sturdyloader.protocol.messages import CannotGoOn, Ending, WorkerConfig
from sturdyloader.protocol.status_page import Phase
from sturdyloader.protocol.tasks import Reissue, Replay, Rerun
from sturdyloader.recovery import file_positions
from sturdyloader.recovery.file_positions import BUFFERED
from sturdyloader.text.private_text import joined, of_path
from sturdyloader.worker.job import Job

_QUEUES = (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_CONNECTION = multiprocessing.connection.Connection.__base__  # Windows has two kinds
_HANDLES: Any = (*_QUEUES, BaseProxy, _CONNECTION, *BUFFERED, io.FileIO, socket.socket)
_ADVICE = "Open it in each worker instead: in worker_init_fn, in __iter__ or on first use."


class InputNeeded(BaseException):
    """A replay was about to take an item that others would then miss."""

    def __init__(self, path: str, *, is_intact: bool) -> None:
        self.problem = f"it takes its items from {path}, which cannot give them again"
        self.is_intact = is_intact  # no worker has died with one in hand


class SharedHandles:
    """Without a `config`, the trainer itself loads, and only its queues matter."""

    def __init__(
        self,
        job: Job,
        config: WorkerConfig | None = None,
        give_up: Callable[[CannotGoOn], NoReturn] | None = None,
    ) -> None:
        self._job, self._give_up = job, give_up
        self._ending = config.earlier_ending if config else Ending.NONE
        self._workers = config.workers if config else 1
        self._recovery = config and config.recovery
        self._read: str | None = None  # the path of one that may be intact
        self._is_replaying = False
        self._needed: InputNeeded | None = None
        parts, is_first = job.parts(), self._ending is Ending.NONE
        if config is not None:
            is_stream = self._recovery is not Reissue
            file_positions.arrange(parts, config.workers, is_stream=is_stream, is_first=is_first)
            if is_first and not config.position.progress.steps:
                return
        for node in graph.find(parts, lambda value: issubclass(type(value), _HANDLES)):
            if issubclass(type(node.value), (*_QUEUES, BaseProxy)):
                self._watch_queue(node.value, node.path)
            elif config is not None:
                self._watch(node.value, node.path)

    @contextlib.contextmanager
    def keeping_input(self) -> Iterator[None]:
        """For a replay. It raises `InputNeeded`, even if the source has swallowed that."""
        self._is_replaying, self._needed = True, None
        try:
            yield
        finally:
            self._is_replaying = False
            if self._needed is not None:
                raise self._needed

    def refuse_if_read(self) -> None:
        """For a stream whose replay has come out differently."""
        if self._read is not None:
            self._refuse(self._read)

    def _keep_input(self, path: str) -> None:
        if self._is_replaying:
            self._needed = InputNeeded(path, is_intact=self._ending is not Ending.DIED_BUSY)
            raise self._needed

    def _watch_queue(self, queue: Any, path: str) -> None:
        is_proxy = issubclass(type(queue), BaseProxy)
        if is_proxy and not hasattr(type(queue), "get_nowait"):
            return
        if not is_proxy and self._give_up and not _is_inherited(vars(queue)["_reader"]):
            return

        @functools.cache
        def before_reading() -> None:
            self._keep_input(path)
            if self._ending is Ending.DIED_BUSY:
                self._go_on_with_queue(path)

        if not is_proxy:
            _intercept(vars(queue)["_reader"], before_reading)
        for name in ("get", "get_nowait") if is_proxy else ():
            setattr(queue, name, _guarded(getattr(queue, name), before_reading))

    def _watch(self, handle: Any, path: str) -> None:
        try:
            source = _source_of(handle)
            descriptor = source.fileno()
        except (OSError, ValueError, AttributeError):  # closed, in memory, or in an archive
            return
        if not _is_inherited(source):
            return
        # A handle is safe to reuse if the dead worker was between batches and had buffered nothing.
        harmless = Ending.RETIRED if isinstance(handle, BUFFERED) else Ending.DIED_IDLE
        is_file, start = isinstance(source, io.FileIO), shared_files.first_position(descriptor)
        # `file_positions` refuses a second reader of a buffered file.
        is_only_reader = self._workers == 1 or isinstance(handle, BUFFERED)
        can_rewind = start is not None and is_only_reader and self._recovery is Replay

        @functools.cache
        def before_seeking() -> None:
            if can_rewind or not shared_files.separate(descriptor):
                before_reading()

        @functools.cache
        def before_reading() -> None:
            if is_file and not shared_files.is_shared(descriptor):  # it has sought since
                return
            if can_rewind and start is not None:
                os.lseek(descriptor, start, os.SEEK_SET)
            elif self._ending > (Ending.DIED_IDLE if self._recovery is Replay else harmless):
                self._refuse(path)
            else:
                if is_file and self._recovery is Reissue:
                    self._keep_input(path)
                self._read = path

        _intercept(source, before_reading)
        for layer in file_positions.layers(handle) if is_file else ():
            layer.seek = _guarded(layer.seek, before_seeking)

    def _go_on_with_queue(self, path: str) -> None:
        assert self._give_up is not None
        cause = joined([of_path(path), " is a queue, from which another worker has taken items"])
        errors = self._job.errors
        # A pool's initializer takes what each worker needs, such as a device's number.
        is_set_up = self._recovery is Rerun and self._job.page.read().phase is Phase.START
        if errors.policy.on_replay_failure != "reseed" and not is_set_up:
            advice = f"{spelt('on_replay_failure', 'reseed')} goes on without those items."
            self._give_up(CannotGoOn(cause, advice))
        lost = "it reads on from there. The items that the other had taken are lost"
        errors.notify(InexactRecovery(cause, lost))

    def _refuse(self, path: str) -> NoReturn:
        assert self._give_up is not None
        problem = (
            f"{path} was opened before the workers started, so a replacement would read on from "
            "wherever that worker left it, and might get wrong data"
        )
        self._give_up(CannotGoOn(problem, _ADVICE))


def _is_inherited(source: Any) -> bool:
    was_passed = isinstance(source, _CONNECTION or ()) and not shared_files.has_launcher()
    with contextlib.suppress(OSError):  # it is closed
        return was_passed or shared_files.is_shared(source.fileno())
    return False


def _source_of(handle: Any) -> Any:
    """Return the object that makes the system calls."""
    source = file_positions.layers(handle)[-1]
    return vars(source)["_sock"] if isinstance(source, socket.SocketIO) else source


def _guarded(method: Callable[..., Any], before: Callable[[], None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        before()
        return method(*args, **kwargs)

    return call


def _intercept(source: Any, before: Callable[[], None]) -> None:
    guarded = functools.partial(_guarded, before=before)
    if isinstance(source, socket.socket):  # which takes no attributes
        kind, names = type(source), ("recv", "recv_into", "recvfrom", "recvmsg")
        methods = {name: guarded(getattr(kind, name)) for name in names if hasattr(kind, name)}
        source.__class__ = type(kind.__name__, (kind,), {"__slots__": (), **methods})
        return
    is_file = isinstance(source, io.FileIO)
    for name in file_positions.READS if is_file else ("_recv_bytes",):
        if hasattr(source, name):
            setattr(source, name, guarded(getattr(source, name)))
