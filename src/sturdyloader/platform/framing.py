"""Whole messages on a stream of bytes.

A frame is a length and a pickle. Each handle that belongs to a message is announced before it.
"""

import abc
import contextlib
import pickle
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from sturdyloader.platform.handles import Handle

CHUNK = 1 << 16

_HEADER = struct.Struct("=Q")
_HANDLE = 1 << 63

Received = tuple[Any, list[Handle]]


def frame(message: Any) -> bytes:
    body = pickle.dumps(message, 5)
    return _HEADER.pack(len(body)) + body


def handle_frame(number: int = 0) -> bytes:
    return _HEADER.pack(_HANDLE | number)


class Reader(abc.ABC):
    """A message that its sender did not finish is never seen."""

    def __init__(self) -> None:
        self._inbox = bytearray()
        self._attached: list[Handle] = []
        self._messages: deque[Received] = deque()
        self._decode: Callable[[Any], Any] = pickle.loads
        self.ended = False

    def receive(self) -> Received | None:
        """On a blocking end: wait for the next message, or return None once the peer is gone."""
        while not self._messages and not self.ended:
            self._read()
        return self._messages.popleft() if self._messages else None

    @contextlib.contextmanager
    def first_message(self) -> Iterator[Received | None]:
        """Like `receive`. Meanwhile no other message is unpickled, as that imports modules."""
        self._decode = bytes
        received = self.receive()
        yield received and (pickle.loads(received[0]), received[1])
        self._decode = pickle.loads
        self._messages = deque((pickle.loads(data), handles) for data, handles in self._messages)

    def take_arrived(self, *, to_the_end: bool = False) -> list[Received]:
        """Return the messages that one read completes, or with `to_the_end` all there are."""
        while (count := self._read()) and (to_the_end or count == CHUNK):
            if self._messages and not to_the_end:
                break
        messages = list(self._messages)
        self._messages.clear()
        return messages

    @abc.abstractmethod
    def _read(self) -> int:
        """Give `_absorb` up to `CHUNK` bytes, and return how many. Set `ended` at the end."""

    @abc.abstractmethod
    def _claim(self, number: int) -> Handle:
        """Return the handle that a frame has announced."""

    def _absorb(self, data: memoryview) -> None:
        size = len(data) - _HEADER.size
        if size > 0 and not self._inbox and _HEADER.unpack_from(data)[0] == size:
            self._complete(data[_HEADER.size :])  # the usual case: exactly one message
            return
        inbox = self._inbox
        inbox += data
        while len(inbox) >= _HEADER.size:
            (header,), end = _HEADER.unpack_from(inbox), _HEADER.size
            if header & _HANDLE:
                self._attached.append(self._claim(header ^ _HANDLE))
            elif len(inbox) < (end := end + header):
                return
            else:
                with memoryview(inbox)[_HEADER.size : end] as body:
                    self._complete(body)
            del inbox[:end]

    def _complete(self, body: memoryview) -> None:
        self._messages.append((self._decode(body), self._attached))
        self._attached = []
