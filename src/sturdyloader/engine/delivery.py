"""A finished task on its way to the caller, and an error that ends a thread which reads for it."""

import copy
import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sturdyloader.bad_samples.budget import Skips
from sturdyloader.errors import BadBatch, WorkerCrashed, WorkerHung
from sturdyloader.protocol.position import Anchor, Position
from sturdyloader.protocol.tasks import Signal
from sturdyloader.transport import codec, exceptions
from sturdyloader.transport.ring import Lease

_FATAL = (WorkerCrashed, WorkerHung, BadBatch)
_PATIENCE = 2.0  # seconds, after which the main thread counts as blocked


@dataclass(eq=False)
class Result:
    """A finished task. Dropping it, and all that was decoded from it, frees its slot."""

    task_id: int
    worker: int  # -1 if all workers have ended
    encoded: codec.Encoded | None = None
    lease: Lease | None = None
    batch: Any = None
    error: BaseException | exceptions.PackedException | None = None
    note: str = ""
    request: bytes = b""
    position: Position | None = None  # of its worker, just after it
    before: Anchor | None = None  # of an error: where its worker stood, if that is known
    skips: Skips | None = None
    has_killed: bool = False  # the error is about workers that died on this task
    parts_left: range | None = None  # if set, the task goes on, and `batch` lists encoded parts
    was_quick: bool = False  # and small, so that tasks like it may travel as parts of one

    @property
    def is_empty(self) -> bool:
        return isinstance(self.batch, Signal)

    @property
    def ends_pass(self) -> bool:
        return self.batch is Signal.END

    def decode(self, then: Callable[[Any], Any] | None = None) -> None:
        """Rebuild the batch or the exception. If this is interrupted it can be called again."""
        if self.encoded is not None:
            try:
                batch = codec.decode(self.encoded, self.lease)
                self.batch = then(batch) if then else batch
            except Exception as error:
                self.error = error
            self.encoded, self.lease = None, None
        elif isinstance(self.error, exceptions.PackedException):
            rebuilt = self.error.rebuild()
            exceptions.add_note(rebuilt, self.note)
            self.error = rebuilt

    def unwrap(self) -> Any:
        """Return the decoded batch, or raise what took its place."""
        if self.error is not None:
            raise self._take_error()
        return self.batch

    def _take_error(self) -> BaseException:
        # Its traceback will refer to this object. A cycle would keep the workers running.
        error, self.error = self.error, None
        assert isinstance(error, BaseException)
        stop_trainer_if_unhandled(error)
        return exceptions.with_notes_shown(error)


def stop_trainer_if_unhandled(error: BaseException) -> None:
    """Call it before raising `error` to the caller, which may not be the main thread.

    Buffer threads, such as MONAI's, take their reader's death for the end of the epoch. torch stops
    the main thread from its SIGCHLD handler. We have no handler, so we act on the thread's death.
    """
    is_watched = getattr(threading.excepthook, "func", None) is _on_thread_death
    in_main = threading.current_thread() is threading.main_thread()
    if isinstance(error, _FATAL) and not (is_watched or in_main):
        threading.excepthook = functools.partial(_on_thread_death, threading.excepthook)


def _on_thread_death(previous_hook: Callable[[Any], object], death: Any) -> None:
    previous_hook(death)
    if isinstance(death.exc_value, _FATAL) and threading.main_thread().is_alive():
        _raise_in_main_thread(copy.copy(death.exc_value))


def _raise_in_main_thread(error: BaseException) -> None:
    raised, main = threading.Event(), threading.main_thread().ident or 0

    def instance(*_: object) -> BaseException:
        raised.set()
        return error

    # Python takes only a class here, and calls it in that thread.
    factory = type(type(error).__name__, (type(error),), {"__new__": instance})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main), ctypes.py_object(factory))
    can_wake = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not raised.wait(_PATIENCE) and can_wake and hasattr(signal, "pthread_kill"):
        signal.pthread_kill(main, signal.SIGINT)  # only a signal ends a wait for an empty queue
