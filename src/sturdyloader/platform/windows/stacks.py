"""faulthandler writes the stacks to a pipe, on a crash or when an event is set."""

import _winapi
import contextlib
import ctypes
import faulthandler
import msvcrt
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

from sturdyloader.platform.handles import Handle
from sturdyloader.platform.windows import api

_LONGEST = 1 << 16
_NO_WAIT = 1
_ONLY_ONCE = 8


class StackLog:
    """The trainer makes it. The worker opens it from `handles`."""

    def __init__(self, handles: Sequence[Handle] = ()) -> None:
        if not handles:
            self._reader, writer = map(Handle, _winapi.CreatePipe(None, _LONGEST))
            # A crashing worker must not wait for room.
            _winapi.SetNamedPipeHandleState(writer.fileno(), _NO_WAIT, None, None)
            events = (Handle(api.CreateEvent(None, False, False, None)) for _ in range(2))
            handles = writer, *events
        self.handles = list(handles)
        self._writer, self._request, self._last_request = handles

    def start_recording(self) -> None:
        self._descriptor = msvcrt.open_osfhandle(
            self._writer.detach(), os.O_WRONLY | os.O_NOINHERIT
        )
        self.resume_recording()
        threading.Thread(target=self._answer, name="sturdyloader-stacks", daemon=True).start()
        # That thread needs the GIL, which stuck code may hold. So at the last request Windows
        # calls C's raise(SIGABRT) on a thread of its own, and faulthandler reports that crash.
        api.RegisterWaitForSingleObject(
            ctypes.byref(ctypes.c_void_p()),
            self._last_request.fileno(),
            ctypes.CDLL("ucrtbase")["raise"],
            int(signal.SIGABRT),
            _winapi.INFINITE,
            _ONLY_ONCE,
        )

    def resume_recording(self) -> None:
        """After imports, which may have taken faulthandler over."""
        faulthandler.disable()
        faulthandler.enable(self._descriptor)

    def stop_recording(self) -> None:
        faulthandler.disable()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._descriptor, text.encode(errors="replace"))

    def request(self, send_signal: Callable[[int], None], *, last: bool) -> None:
        """Have the worker write its stacks. It need not survive the `last` request."""
        api.SetEvent((self._last_request if last else self._request).fileno())

    def read(self) -> str:
        return self._peek().decode(errors="replace")

    def clear(self) -> None:
        if waiting := len(self._peek()):
            _winapi.ReadFile(self._reader.fileno(), waiting)

    def close(self) -> None:
        for handle in (self._reader, *self.handles):
            handle.close()

    def _peek(self) -> bytes:
        found: Any = _winapi.PeekNamedPipe(self._reader.fileno(), _LONGEST)
        return bytes(found[0])

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _winapi.WaitForSingleObject(self._request.fileno(), _winapi.INFINITE)
                faulthandler.dump_traceback(self._descriptor)
