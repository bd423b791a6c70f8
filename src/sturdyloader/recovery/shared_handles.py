"""In a replacement: the dataset's pipes, sockets and files, which another worker has used too.

That one may have left half an answer in a pipe, or taken data with it. Many handles are never read
in a worker, or are opened anew, so nothing happens until this worker reads one.
"""

import functools
import io
import multiprocessing.connection
import multiprocessing.queues
import os
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from sturdyloader.events.types import Event, Inexact, InexactRecovery
from sturdyloader.objects import graph
from sturdyloader.platform import shared_files
from sturdyloader.policy import spelt
from sturdyloader.protocol.messages import CannotGoOn, Ending, WorkerConfig
from sturdyloader.protocol.tasks import Reissue, Replay
from sturdyloader.recovery import file_positions
from sturdyloader.recovery.file_positions import BUFFERED
from sturdyloader.text.private_text import joined, of_path

_QUEUES = (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_CONNECTION = multiprocessing.connection.Connection.__base__  # Windows has two kinds
_HANDLES: Any = (*_QUEUES, _CONNECTION, *BUFFERED, io.FileIO, socket.socket)
_ADVICE = "Open it in each worker instead: in worker_init_fn, in __iter__ or on first use."


class SharedHandles:
    def __init__(
        self,
        config: WorkerConfig,
        notify: Callable[[Event], None],
        give_up: Callable[[CannotGoOn], NoReturn],
    ) -> None:
        self._config, self._notify, self._give_up = config, notify, give_up
        self._is_stream = config.recovery is not Reissue
        self._read: str | None = None  # the path of one that may be intact

    def watch(self, parts: dict[str, Any]) -> None:
        config = self._config
        is_first = config.earlier_ending is Ending.NONE
        file_positions.arrange(parts, config.workers, is_stream=self._is_stream, is_first=is_first)
        if not is_first:
            for node in graph.find(parts, lambda value: issubclass(type(value), _HANDLES)):
                self._watch(node.value, node.path)

    def refuse_if_read(self) -> None:
        """For a stream whose replay has come out differently."""
        if self._read is not None:
            self._refuse(self._read)

    def _watch(self, handle: Any, path: str) -> None:
        try:
            source = _source_of(handle)
            descriptor = source.fileno()
        except (OSError, ValueError, AttributeError):  # closed, in memory, or in an archive
            return
        was_passed = isinstance(source, _CONNECTION or ()) and not shared_files.has_launcher()
        if not (was_passed or shared_files.is_shared(descriptor)):
            return
        # A handle is safe to reuse if the dead worker was between batches and had buffered nothing.
        harmless = Ending.RETIRED if isinstance(handle, BUFFERED) else Ending.DIED_IDLE
        may_be_intact = self._config.earlier_ending <= harmless

        is_file, start = isinstance(source, io.FileIO), shared_files.first_position(descriptor)
        # `file_positions` refuses a second reader of a buffered file.
        is_only_reader = self._config.workers == 1 or isinstance(handle, BUFFERED)
        can_rewind = start is not None and is_only_reader and self._config.recovery is Replay

        @functools.cache
        def before_seeking() -> None:
            if can_rewind or not shared_files.separate(descriptor):
                before_reading()

        @functools.cache
        def before_reading() -> None:
            if isinstance(handle, _QUEUES):
                if self._is_stream or not may_be_intact:
                    self._go_on_with_queue(path)
            elif is_file and not shared_files.is_shared(descriptor):  # it has sought since
                return
            elif can_rewind and start is not None:
                os.lseek(descriptor, start, os.SEEK_SET)
            elif self._config.earlier_ending is Ending.DIED_BUSY:
                self._refuse(path)
            elif may_be_intact or self._config.recovery is Replay:
                self._read = path
            else:
                self._refuse(path)

        _intercept(source, before_reading)
        for layer in file_positions.layers(handle) if is_file else ():
            layer.seek = _guarded(layer.seek, before_seeking)

    def _go_on_with_queue(self, path: str) -> None:
        cause = joined([of_path(path), " is a queue, from which another worker has taken items"])
        if self._config.policy.on_replay_failure == "raise":
            advice = f"{spelt('on_replay_failure', 'auto')} goes on without those items."
            self._give_up(CannotGoOn(cause, advice))
        self._notify(InexactRecovery(cause, Inexact.QUEUE))

    def _refuse(self, path: str) -> NoReturn:
        problem = (
            f"{path} was opened before the workers started, so a replacement would read on from "
            "wherever that worker left it, and might get wrong data"
        )
        self._give_up(CannotGoOn(problem, _ADVICE))


def _source_of(handle: Any) -> Any:
    """Return the object that makes the system calls."""
    if isinstance(handle, _QUEUES):
        return vars(handle)["_reader"]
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
