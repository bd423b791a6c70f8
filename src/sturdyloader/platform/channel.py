"""Private two-ended channels that carry whole messages and descriptors, and waiting on them."""

import array
import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from sturdyloader.platform.handles import Handle, close_in_children

_HEADER = struct.Struct("=Q")
_HANDLE_FRAME = _HEADER.pack(0)  # no pickle is empty, so length 0 can announce a descriptor
_HANDLE_SPACE = socket.CMSG_SPACE(16 * array.array("i").itemsize)
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_CONGESTED = (errno.ETOOMANYREFS, errno.ENOBUFS)  # until the peers have read what is under way
_TRUNCATED = int(socket.MSG_CTRUNC)

Received = tuple[Any, list[Handle]]


class Channel:
    """One end. A message that its sender did not finish is never seen.

    A non-blocking end queues what it cannot send yet; call `flush` when `wait` reports it.
    """

    def __init__(self, handle: Handle, *, blocking: bool) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, handle.detach())
        self._socket.setblocking(blocking)
        close_in_children(self)
        self._outbox: deque[tuple[memoryview, Handle | None]] = deque()
        self._chunk = memoryview(bytearray(1 << 16))
        self._inbox = bytearray()
        self._arrived_handles: deque[Handle] = deque()
        self._attached: list[Handle] = []
        self._messages: deque[Received] = deque()
        self.ended = False

    @classmethod
    def pair(cls) -> tuple["Channel", Handle]:
        """Return a non-blocking end, and the other end to hand to a new process."""
        near, far = (Handle(end.detach()) for end in socket.socketpair())
        return cls(near, blocking=False), far

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Any, handles: Sequence[Handle] = ()) -> None:
        """Send `message` with copies of `handles`. If the peer is gone it is dropped."""
        body = pickle.dumps(message, 5)
        frame, sent = _HEADER.pack(len(body)) + body, 0
        if handles:
            self._outbox.extend([(memoryview(_HANDLE_FRAME), each.duplicate()) for each in handles])
        elif not self._outbox:
            try:
                if (sent := self._socket.send(frame, _SEND_FLAGS)) == len(frame):
                    return
            except OSError:
                pass  # `flush` meets it again, and knows what to do
        self._outbox.append((memoryview(frame)[sent:], None))
        self.flush()

    def flush(self) -> None:
        while self._outbox:
            data, handle = self._outbox[0]
            try:
                if handle is None:
                    sent = self._socket.send(data, _SEND_FLAGS)
                else:
                    rights = array.array("i", [handle.fileno()])
                    extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
                    sent = self._socket.sendmsg([data], extra, _SEND_FLAGS)
            except BlockingIOError:
                return
            except ConnectionError:
                self._outbox.clear()
                return
            except OSError as error:
                if error.errno not in _CONGESTED:
                    raise
                time.sleep(0.001)  # polling would report the channel as writable at once
                if self._socket.getblocking():
                    continue
                return
            if sent == len(data):
                self._outbox.popleft()
            else:
                self._outbox[0] = data[sent:], None

    def receive(self) -> Received | None:
        """On a blocking end: wait for the next message, or return None once the peer is gone."""
        while not self._messages and not self.ended:
            self._read()
        return self._messages.popleft() if self._messages else None

    def take_arrived(self, *, to_the_end: bool = False) -> list[Received]:
        """Return the messages that one read completes, or with `to_the_end` all there are."""
        while (count := self._read()) and (to_the_end or count == len(self._chunk)):
            if self._messages and not to_the_end:
                break
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def peer_has_gone(self) -> bool:
        """Check for the end without reading."""
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(0))

    def hang_up(self) -> None:
        """Tell the peer that nothing more will be sent or read."""
        self._outbox.clear()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.ended = True
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()

    def _read(self) -> int:
        if self.ended:
            return 0
        try:
            count, extra, flags, _ = self._socket.recvmsg_into(
                [self._chunk], _HANDLE_SPACE, _RECEIVE_FLAGS
            )
        except BlockingIOError:
            return 0
        except ConnectionError:
            count, extra, flags = 0, [], 0
        for _, _, rights in extra:
            self._arrived_handles.extend(map(Handle, array.array("i", rights)))
        if flags & _TRUNCATED:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self.ended = count == 0
        whole = count > _HEADER.size and _HEADER.unpack_from(self._chunk)[0] == count - _HEADER.size
        if whole and not self._inbox:  # the usual case: exactly one message
            self._messages.append((pickle.loads(self._chunk[_HEADER.size : count]), self._attached))
            self._attached = []
        else:
            self._inbox += self._chunk[:count]
            self._parse()
        return count

    def _parse(self) -> None:
        inbox = self._inbox
        while len(inbox) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(inbox)[0]
            if len(inbox) < end:
                return
            if end == _HEADER.size:
                self._attached.append(self._arrived_handles.popleft())
            else:
                with memoryview(inbox)[_HEADER.size : end] as body:
                    self._messages.append((pickle.loads(body), self._attached))
                self._attached = []
            del inbox[:end]


class Waker:
    """Lets another thread, a finalizer or a signal end a `wait`."""

    def __init__(self) -> None:
        self._reader, self.writer = map(Handle, os.pipe())
        os.set_blocking(self._reader.fileno(), False)
        os.set_blocking(self.writer.fileno(), False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # a full pipe has woken the reader already
            os.write(self.writer.fileno(), b"\0")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader.fileno(), 4096)


def wait(channels: Iterable[Channel], waker: Waker | None, seconds: float) -> list[Channel]:
    """Wait at most `seconds`, and return the channels that can be read or flushed."""
    poller = select.poll()
    watched = {}
    for channel in channels:
        if not channel.ended:
            watched[descriptor := channel.fileno()] = channel
            poller.register(descriptor, select.POLLIN | (select.POLLOUT * channel.has_unsent))
    if waker is not None:
        poller.register(waker.fileno(), select.POLLIN)
    ready = []
    for descriptor, _ in poller.poll(max(seconds, 0) * 1000):
        if descriptor in watched:
            ready.append(watched[descriptor])
        elif waker is not None:
            waker.clear()
    return ready
