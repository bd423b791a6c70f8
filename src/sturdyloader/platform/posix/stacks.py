"""faulthandler writes the stacks to a nameless file, on a crash or on a signal."""

import contextlib
import faulthandler
import os
from collections.abc import Callable, Sequence

from sturdyloader.platform.handles import Handle
from sturdyloader.platform.posix import signals
from sturdyloader.platform.posix.memory import create_file

_LONGEST = 1 << 16


class StackLog:
    """The trainer makes it. The worker opens it from `handles`."""

    def __init__(self, handles: Sequence[Handle] = ()) -> None:
        self.handles = list(handles) or [Handle(create_file())]
        (self._file,) = self.handles

    def start_recording(self) -> None:
        signals.stop_reporting_stacks()  # starting twice would not win back a replaced handler
        faulthandler.enable(self._file.fileno())
        faulthandler.register(signals.STACK_REQUEST, self._file.fileno())
        signals.widen_signal_stack()  # again, as faulthandler may have just installed its own

    resume_recording = start_recording  # after imports, which may have taken faulthandler over

    def stop_recording(self) -> None:
        signals.stop_reporting_stacks()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._file.fileno(), text.encode(errors="replace"))

    def request(self, send_signal: Callable[[int], None], *, last: bool) -> None:
        """Have the worker write its stacks. It need not survive the `last` request."""
        send_signal(signals.STACK_REQUEST)
        if last:
            send_signal(signals.CONTINUE)  # so that a stopped one can answer

    def read(self) -> str:
        return os.pread(self._file.fileno(), _LONGEST, 0).decode(errors="replace")

    def clear(self) -> None:
        os.ftruncate(self._file.fileno(), 0)
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)  # the worker shares this position

    def close(self) -> None:
        self._file.close()
