"""Channels as named pipes with overlapped I/O.

A pipe has one instance and we open both ends, so no other process can get in. A handle is copied
straight into the peer's process, and ends with it.
"""

import _winapi
import math
import secrets
import time
from collections import deque
from collections.abc import Iterable, Sequence
from multiprocessing.reduction import duplicate
from typing import Any

from sturdyloader.platform import framing
from sturdyloader.platform.handles import Handle
from sturdyloader.platform.windows import api

_BUFFER = 1 << 18  # the most that one write takes, too: large ones run out of kernel memory
_REJECT_REMOTE_CLIENTS = 8
_INCOMPLETE = 996
_MOST_EVENTS = 63  # that Python waits for at once


class Channel(framing.Reader):
    """One end. If non-blocking it queues what it cannot send; `flush` when `wait` reports it."""

    SERVES_ANY_THREAD = False  # Windows cancels a thread's reads and writes when that thread ends

    def __init__(self, handle: Handle, *, blocking: bool) -> None:
        super().__init__()
        self._reading: _winapi.Overlapped | None = None
        self._writing: _winapi.Overlapped | None = None
        self._pipe = handle
        self._blocking = blocking
        self._outbox: deque[memoryview] = deque()
        self._peer: Handle | None = None
        self._is_heard = True

    @classmethod
    def pair(cls) -> tuple["Channel", Handle]:
        """Return a non-blocking end, and the other end to hand to a new process."""
        name, overlapped = (
            rf"\\.\pipe\sturdyloader-{secrets.token_hex()}",
            _winapi.FILE_FLAG_OVERLAPPED,
        )
        mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE | overlapped
        near = Handle(
            _winapi.CreateNamedPipe(name, mode, _REJECT_REMOTE_CLIENTS, 1, _BUFFER, _BUFFER, 0, 0)
        )
        access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
        far = Handle(_winapi.CreateFile(name, access, 0, 0, _winapi.OPEN_EXISTING, overlapped, 0))
        return cls(near, blocking=False), far

    def meet(self, pid: int) -> None:
        """Learn which process has the other end, before sending it handles."""
        try:
            self._peer = Handle(_winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid))
        except OSError:  # it has ended already
            self._is_heard = False

    def let_go_of(self, far_end: Handle) -> None:
        far_end.close()

    @property
    def has_unsent(self) -> bool:
        return self._writing is not None

    def send(self, message: Any, handles: Sequence[Handle] = ()) -> None:
        """Send `message` with copies of `handles`. If the peer is gone it is dropped."""
        data = framing.frame(message)
        if handles and self._is_heard:
            assert self._peer is not None
            try:
                copies = [duplicate(each.fileno(), self._peer.fileno()) for each in handles]
                data = b"".join([*map(framing.handle_frame, copies), data])
            except PermissionError:  # it is ending
                self._is_heard = False
        if self._is_heard:
            whole = memoryview(data)
            self._outbox.extend(whole[at : at + _BUFFER] for at in range(0, len(data), _BUFFER))
            self.flush()

    def flush(self) -> None:
        try:
            while self._writing is None or self._is_complete(self._writing):
                self._writing = None
                if not self._outbox:
                    return
                self._writing, _ = _winapi.WriteFile(
                    self._pipe.fileno(), self._outbox.popleft(), overlapped=True
                )
        except BrokenPipeError:
            self._writing, self._is_heard = None, False
            self._outbox.clear()

    def hang_up(self) -> None:
        """Tell the peer that nothing more will be sent or read."""
        self.close()

    def close(self) -> None:
        self.ended, self._is_heard, self._peer = True, False, None
        self._outbox.clear()
        for operation in filter(None, (self._reading, self._writing)):
            try:
                operation.cancel()
                operation.GetOverlappedResult(True)
            except OSError:  # not contextlib's: at exit, a finalizer may outlast that module
                pass
        self._reading = self._writing = None
        self._pipe.close()

    def __del__(self) -> None:
        if hasattr(self, "_outbox"):
            self.close()

    def _is_complete(self, operation: _winapi.Overlapped) -> bool:
        return operation.GetOverlappedResult(self._blocking)[1] != _INCOMPLETE

    def _begin_reading(self) -> _winapi.Overlapped:
        if self._reading is None:
            self._reading, _ = _winapi.ReadFile(self._pipe.fileno(), framing.CHUNK, overlapped=True)
        return self._reading

    def _read(self) -> int:
        if self.ended:
            return 0
        try:
            if not self._is_complete(reading := self._begin_reading()):
                return 0
        except BrokenPipeError:
            self._reading, self.ended = None, True
            return 0
        data, self._reading = reading.getbuffer() or b"", None
        self._absorb(memoryview(data))
        return len(data)

    def _claim(self, number: int) -> Handle:
        return Handle(number)

    def events(self) -> list[int]:
        """Return what signals that there is something to do, or nothing if there is already."""
        try:
            return [each.event for each in (self._begin_reading(), self._writing) if each]
        except BrokenPipeError:
            return []


class Waker:
    """Lets another thread or a finalizer end a `wait`."""

    def __init__(self) -> None:
        self.event = Handle(api.CreateEvent(None, False, False, None))

    def wake(self) -> None:
        api.SetEvent(self.event.fileno())


def wait(channels: Iterable[Channel], waker: Waker | None, seconds: float) -> list[Channel]:
    """Wait at most `seconds`, and return the channels that can be read or flushed."""
    watched = {channel: channel.events() for channel in channels if not channel.ended}
    events = [waker.event.fileno()] if waker else []
    events += [event for each in watched.values() for event in each]
    if not events and not watched:
        time.sleep(max(seconds, 0))
    elif all(watched.values()):
        limit = math.ceil(1000 * max(seconds, 0))
        if len(events) > _MOST_EVENTS:  # the rest are looked at that often
            limit = min(limit, 1)
        _winapi.WaitForMultipleObjects(events[:_MOST_EVENTS], False, limit)
    return [channel for channel, own in watched.items() if not own or any(map(_is_set, own))]


def _is_set(event: int) -> bool:
    return _winapi.WaitForSingleObject(event, 0) == _winapi.WAIT_OBJECT_0
